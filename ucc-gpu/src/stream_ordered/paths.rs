//! The path of every message of a stream-ordered post, as its two ends agree on it.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use ucc_base::{Error, ErrorKind, Result};

use super::handshake::Handshake;
use crate::batch::Source;
use crate::chunks::{DeviceChunks, Ring};
use crate::flags::{FLAG_BYTES, Flags};
use crate::hal::CopyOp;
use crate::negotiate::{BufferDescriptor, IMPORTERS, Import, SendPath, SendStaging};
use crate::resources::{Arena, CallResources};
use crate::round::{Message, ResolvedRound};

const FIRST_MESSAGE: usize = IMPORTERS + 1;
/// A message, or a chunk of one, has a flag for the streams, and one for each end's host.
const FLAGS_PER_MESSAGE: usize = 3;
pub const SENDER_FLAG: usize = 1;
pub const RECEIVER_FLAG: usize = 2;
/// The values of the streams' flag.
pub const FULL: u32 = 1;
pub const EMPTY: u32 = 2;

/// How one message travels.
#[derive(Clone)]
pub struct MessagePath {
    pub message: Message,
    /// The sender's flags and the message's first, if both ends can reach them.
    pub flags: Option<(Flags, usize)>,
    /// The device's address of that flag, if the message is read in place.
    pub flag: Option<usize>,
    /// Where its receiver finds it then.
    pub source: Option<Source>,
    /// Set if it is read there in chunks.
    pub ring: Option<Ring>,
    /// Otherwise the tag of its host chunks.
    pub channel: u32,
}

impl MessagePath {
    /// How many device chunks it goes in. One that goes whole has none.
    pub fn chunks(&self, chunks: DeviceChunks) -> usize {
        self.ring.map_or(0, |_| chunks.count(self.message.bytes))
    }

    pub fn slots(&self, chunks: DeviceChunks) -> usize {
        self.ring.map_or(0, |ring| chunks.count(ring.bytes))
    }

    /// The same with the flags of one chunk.
    pub fn chunk(&self, index: usize) -> Self {
        let skipped = index * FLAGS_PER_MESSAGE;
        let flags = self.flags.clone().map(|(flags, first)| (flags, first + skipped));
        Self { flags, flag: self.flag.map(|flag| flag + skipped * FLAG_BYTES), ..*self }
    }
}

/// The messages of all rounds, in order.
pub struct Paths {
    /// The flags of this rank's sends. They are also its lease.
    pub sent: Flags,
    pub sends: Vec<MessagePath>,
    pub recvs: Vec<MessagePath>,
    pub imports: Vec<Import>,
    /// For each round, the copies that make its sends shareable.
    pub copies: Vec<Vec<CopyOp>>,
}

impl Paths {
    pub fn negotiate(
        rounds: &[ResolvedRound],
        call: &mut CallResources,
        handshake: &mut Handshake,
    ) -> Result<Self> {
        let sends = Vec::from_iter(rounds.iter().flat_map(|round| &round.sends).copied());
        let recvs = Vec::from_iter(rounds.iter().flat_map(|round| &round.recvs).copied());
        let flags: usize = sends.iter().map(|it| flag_count(it, call)).sum();
        let sent = call.device.flags.take(FIRST_MESSAGE + flags)?;
        let (outbound, inbound, imports, copies) = Default::default();
        let mut paths = Self { sent, sends: outbound, recvs: inbound, imports, copies };

        let ours = paths.describe_sends(rounds, call)?;
        let theirs = handshake.exchange(&sends, &ours, &recvs)?;
        for (recv, descriptor) in recvs.iter().zip(&theirs) {
            paths.import(recv, descriptor, call)?;
        }
        let is_accepted = handshake.answer(&recvs, |step| paths.recvs[step].flag.is_some())?;
        for (path, _) in paths.sends.iter_mut().zip(is_accepted).filter(|it| !it.1) {
            (path.flag, path.ring) = (None, None);
        }
        Ok(paths)
    }

    /// Adds each send as if its receiver were to read it in place.
    fn describe_sends(
        &mut self,
        rounds: &[ResolvedRound],
        call: &mut CallResources,
    ) -> Result<Vec<BufferDescriptor>> {
        static CHANNELS: AtomicU32 = AtomicU32::new(0);
        let (sent, address) = (&self.sent, call.address_of(&self.sent)?);
        let (mut descriptors, mut first) = (Vec::new(), FIRST_MESSAGE);
        for round in rounds {
            // A round with one message waits for nobody but its receiver in any case.
            let may_wait = round.sends.len() + round.recvs.len() == 1;
            let mut staging = SendStaging::default();
            call.reset_arena(Arena::Shared);
            for send in &round.sends {
                let (path, mut descriptor) = staging.choose_path(send, (sent, may_wait), call);
                (descriptor.flags, descriptor.first_flag) = (sent.handle(), first as u32);
                descriptor.channel = CHANNELS.fetch_add(1, SeqCst);
                descriptors.push(descriptor);
                self.sends.push(MessagePath {
                    message: *send,
                    flags: Some((sent.clone(), first)),
                    flag: Some(address + first * FLAG_BYTES),
                    source: None,
                    ring: if let SendPath::Ring(ring) = path { Some(ring) } else { None },
                    channel: descriptor.channel,
                });
                let flags = first..first + flag_count(send, call);
                first = flags.end;
                flags.step_by(FLAGS_PER_MESSAGE).for_each(|it| sent.get(it).store(EMPTY, SeqCst));
            }
            self.copies.push(staging.copies);
        }
        Ok(descriptors)
    }

    /// Adds a receive, and maps its memory and its flags if that can be done.
    fn import(
        &mut self,
        recv: &Message,
        descriptor: &BufferDescriptor,
        call: &CallResources,
    ) -> Result<()> {
        let (members, first) = (&call.job.members, descriptor.first_flag as usize);
        let is_in_process = members.shares_process(recv.rank);
        let shares_context = is_in_process && descriptor.device == call.device.id.0 as u64;
        if call.is_captured && shares_context && recv.rank != members.rank {
            return Err(capture_refusal());
        }
        let needs_flags = is_in_process || descriptor.is_readable();
        let flags = needs_flags.then(|| call.device.flags.open(&descriptor.flags)).flatten();
        let flags = flags.filter(|flags| first + flag_count(recv, call) <= flags.len());
        if is_in_process && flags.is_none() {
            let message = "cannot map the flags of a rank in this process";
            return Err(Error::new(ErrorKind::NoResource, message));
        }
        let in_place = flags.as_ref().filter(|_| descriptor.is_readable()).and_then(|flags| {
            let flag = call.address_of(flags).ok()? + first * FLAG_BYTES;
            Some((flag, Import::new(descriptor, recv, call)?))
        });
        let (flag, import) = in_place.unzip();
        let source = import.as_ref().map(Import::source);
        let ring = source.and_then(|Source { start, ring_bytes }| {
            Some(Ring { span: recv.span(), address: start.address, bytes: ring_bytes? })
        });
        let (flags, channel) = (flags.map(|flags| (flags, first)), descriptor.channel);
        self.recvs.push(MessagePath { message: *recv, flags, flag, source, ring, channel });
        self.imports.extend(import);
        Ok(())
    }
}

/// A message has flags for as many chunks as it could go in.
fn flag_count(message: &Message, call: &CallResources) -> usize {
    call.device_chunks().count(message.bytes).max(1) * FLAGS_PER_MESSAGE
}

/// Their replays could share one queue of the device, where each would wait for the one behind it.
pub fn capture_refusal() -> Error {
    let message = "a call cannot be captured in a graph while two of its ranks share a GPU context";
    Error::new(ErrorKind::NotSupported, message)
}
