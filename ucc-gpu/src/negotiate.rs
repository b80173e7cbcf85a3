//! How a message in device memory reaches its receiver, for both kinds of post.
//!
//! The sender chooses a path, and sends a descriptor as its request to send. The receiver imports
//! the memory that it describes, or else has the bytes sent through the host.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use ucc_base::{Error, ErrorKind, Result};
use ucc_core::accelerator::{Port, TaskId};
use ucc_proto::endpoint::{Endpoint, Token};
use ucc_proto::transport::MIN_PACKET_BYTES;

use crate::batch::Source;
use crate::chunks::{Ring, SLOTS};
use crate::flags::{Flags, FlagsHandle, Reader};
use crate::hal::{CopyOp, KeepAlive, MemoryHandle, Region, Space};
use crate::memory_lease::MappingReader;
use crate::resources::{CallResources, Kind, Location};
use crate::round::Message;

/// The first flag of a sender's lease: the devices of its own process that have imported its memory.
pub const IMPORTERS: usize = 0;

/// What a sender tells its receiver.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BufferDescriptor {
    /// 0 if the bytes can only come through the host.
    is_readable: u64,
    memory: MemoryHandle,
    /// Set for another process, whose mapping is one of its readers.
    memory_lease: FlagsHandle,
    /// The size of the ring that the bytes go through, or 0 if they are described whole.
    ring_bytes: u64,
    /// The sender's lease on its buffers, which it revokes if its call fails.
    lease: FlagsHandle,
    /// The flags that the two ends signal through, and the first that is this message's.
    pub flags: FlagsHandle,
    pub first_flag: u32,
    /// The tag of the host chunks, if a stream-ordered post stages the message.
    pub channel: u32,
    /// The sender's [`DeviceId`](crate::hal::DeviceId).
    pub device: u64,
    seal: u64,
}

const _: () = assert!(size_of::<BufferDescriptor>() <= MIN_PACKET_BYTES);

impl BufferDescriptor {
    /// That of a message which goes through the host.
    pub fn new(call: &CallResources) -> Self {
        Self { device: call.device.id.0 as u64, ..Self::zeroed() }
    }

    pub fn is_readable(&self) -> bool {
        self.is_readable != 0
    }

    /// Lets a receiver in this process check that no transport has changed the descriptor.
    pub fn sealed(self, message: &Message) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let (unsealed, key) = (Self { seal: 0, ..self }, message.envelope.key);
        Self {
            seal: KEY.hash_one((bytemuck::bytes_of(&unsealed), key.team, key.call, key.tag)),
            ..self
        }
    }

    /// The descriptor that a probe has matched, if it has matched one.
    ///
    /// A user's transport is safe code that can change any byte. So from there no memory is
    /// believed, and flags only if they are sealed.
    pub fn received(endpoint: &Endpoint, message: &Message, token: Token) -> Option<Self> {
        let sent = bytemuck::try_pod_read_unaligned(endpoint.descriptor(message.peer, token));
        let sent: Self = sent.ok()?;
        if endpoint.is_trusted(message.peer) {
            return Some(sent);
        }
        let is_intact = sent.sealed(message).seal == sent.seal;
        let flags = if is_intact { sent.flags } else { FlagsHandle::default() };
        Some(Self { is_readable: 0, flags, ..sent })
    }
}

/// How the bytes of a send become readable for its receiver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendPath {
    /// They do not: they go through pinned memory and the endpoint.
    Host,
    InPlace,
    /// By one of [`SendStaging::copies`].
    Copied,
    Ring(Ring),
}

/// The shareable memory that the sends of one round go through. Sends of the same bytes share it.
#[derive(Default)]
pub struct SendStaging {
    /// They must be done before their receivers read.
    pub copies: Vec<CopyOp>,
    rings: Vec<Ring>,
}

impl SendStaging {
    /// Chooses the path of a send, and describes it. `may_wait` says that the sender can always
    /// wait for a free slot of a ring. Otherwise it can only if the ranks' rounds are aligned.
    pub fn choose_path(
        &mut self,
        send: &Message,
        (lease, may_wait): (&Flags, bool),
        call: &mut CallResources,
    ) -> (SendPath, BufferDescriptor) {
        let unreadable = BufferDescriptor { lease: lease.handle(), ..BufferDescriptor::new(call) };
        let readable = BufferDescriptor { is_readable: 1, ..unreadable };
        if !call.job.members.is_near(send.rank) {
            return (SendPath::Host, unreadable);
        } else if send.bytes == 0 {
            return (SendPath::InPlace, readable);
        }
        let in_place = call.export(send.span().0, send.rank).map(|it| (SendPath::InPlace, it));
        let shared = in_place.or_else(|| {
            let (path, address) = self.stage(send.span(), may_wait, call).ok()?;
            Some((path, call.export(address, send.rank)?))
        });
        let Some((path, (memory, memory_lease))) = shared else {
            return (SendPath::Host, unreadable);
        };
        let ring_bytes = if let SendPath::Ring(ring) = path { ring.bytes as u64 } else { 0 };
        (path, BufferDescriptor { memory, memory_lease, ring_bytes, ..readable })
    }

    /// Finds shareable memory for bytes that peers cannot map, and returns its address.
    fn stage(
        &mut self,
        span @ (from, bytes): (usize, usize),
        may_wait: bool,
        call: &mut CallResources,
    ) -> Result<(SendPath, usize)> {
        let chunk_bytes = call.device_chunks().bytes;
        if bytes <= chunk_bytes {
            if let Some(copy) = self.copies.iter().find(|copy| (copy.from, copy.bytes) == span) {
                return Ok((SendPath::Copied, copy.to));
            }
            let to = call.alloc_staging(Space::Device, span)?.address;
            self.copies.push(CopyOp { to, from, bytes, local: true });
            return Ok((SendPath::Copied, to));
        }
        let is_aligned = || *call.job.plan.rounds_are_aligned;
        // The readers of one ring wait for each other, unless no slot is reused.
        let may_share = |ring: &&Ring| ring.span == span && (ring.bytes == bytes || is_aligned());
        if let Some(&ring) = self.rings.iter().find(may_share) {
            return Ok((SendPath::Ring(ring), ring.address));
        }
        let reuses_slots = bytes > SLOTS * chunk_bytes && (may_wait || is_aligned());
        let bytes = if reuses_slots { SLOTS * chunk_bytes } else { bytes };
        let address = call.alloc_staging(Space::Device, (from, bytes))?.address;
        let ring = Ring { span, address, bytes };
        self.rings.push(ring);
        Ok((SendPath::Ring(ring), address))
    }
}

/// A sender's memory, mapped for as long as this lives.
pub struct Import {
    task: TaskId,
    pub rank: usize,
    is_in_process: bool,
    is_local: bool,
    pub lease: Flags,
    region: Region,
    ring_bytes: Option<usize>,
}

impl Import {
    /// Maps what a descriptor names, unless the bytes have to come through the host.
    pub fn new(of: &BufferDescriptor, recv: &Message, call: &CallResources) -> Option<Self> {
        let (device, rank) = (&call.device, recv.rank);
        let lease = of.is_readable().then(|| device.flags.open(&of.lease))??;
        if lease.is_revoked() {
            return None;
        }
        let ring_bytes = Some(of.ring_bytes as usize).filter(|&bytes| bytes > 0);
        let region = match ring_bytes.unwrap_or(recv.bytes) {
            0 => Region { address: 0, keep_alive: None },
            bytes => map(of, bytes, (rank, &lease), call)?,
        };
        let (task, is_in_process) = (call.job.task, call.job.members.shares_process(rank));
        if is_in_process {
            lease.get(IMPORTERS).fetch_or(device.bit, SeqCst);
        }
        let is_local = device.hal.is_local(&of.memory);
        Some(Self { task, rank, is_in_process, is_local, lease, region, ring_bytes })
    }

    /// Leaves it to the caller to keep the mapping open.
    pub fn take_mapping(&mut self) -> Option<KeepAlive> {
        self.region.keep_alive.take()
    }

    pub fn source(&self) -> Source {
        let start =
            Location { address: self.region.address, kind: Kind::Peer { is_local: self.is_local } };
        Source { start, ring_bytes: self.ring_bytes }
    }

    /// Fails the team if the sender has revoked its lease: what was read may be garbage.
    pub fn check(&self, port: &dyn Port) -> Result<()> {
        if self.lease.is_revoked() { Err(self.fail(port)) } else { Ok(()) }
    }

    /// Checks the imports before reads of them are enqueued. Until the result is dropped, senders
    /// in this process cannot end a failed call and free the memory. For others the mapping keeps it.
    pub fn pin_all<'a>(
        all: impl Iterator<Item = &'a Self>,
        port: &dyn Port,
    ) -> Result<Vec<Reader>> {
        let pin = |import: &Self| match import.is_in_process {
            true => Some(import.lease.add_reader().ok_or_else(|| import.fail(port))),
            false => import.check(port).err().map(Err),
        };
        all.filter_map(pin).collect()
    }

    fn fail(&self, port: &dyn Port) -> Error {
        fail_for(self.rank, self.task, port)
    }
}

/// Fails the team, since `rank` has failed.
pub fn fail_for(rank: usize, task: TaskId, port: &dyn Port) -> Error {
    port.fail(task, Some(rank), &Error::new(ErrorKind::Aborted, "it gave up the call"))
}

fn map(
    of: &BufferDescriptor,
    bytes: usize,
    (rank, lease): (usize, &Flags),
    call: &CallResources,
) -> Option<Region> {
    let (device, exporter) = (&call.device, (call.job.members.processes[rank], of.device));
    if device.refusals.is_refused(exporter) {
        return None;
    }
    let reader = || MappingReader::new(&device.flags.open(&of.memory_lease)?);
    let is_leased = of.memory_lease != FlagsHandle::default();
    let reader = if is_leased { Some(Box::new(reader()?) as _) } else { None };
    // SAFETY: a readable descriptor has come unchanged from its sender's `export`.
    let region = unsafe { device.hal.import(&of.memory, bytes, reader, call.may_free) };
    match &region {
        Ok(Some(_)) => device.refusals.note_mapping(exporter),
        // A sender that has failed may have freed the memory, which says nothing about later calls.
        Err(error) if !lease.is_revoked() => device.refusals.note_refusal(exporter, rank, error),
        _ => {}
    }
    region.ok()?
}
