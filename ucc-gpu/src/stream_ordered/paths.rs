//! The path of every message of a stream-ordered post, as its two ends agree on it.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use ucc_base::{Error, ErrorKind, Result};

use super::counters::{self, Awaited, FIRST_MESSAGE, MessageHeader, PeerFlags, RoundSteps, STEPS};
use super::handshake::Handshake;
use crate::batch::Source;
use crate::chunks::{DeviceChunks, Ring};
use crate::flags::{FLAG_BYTES, Flags};
use crate::hal::CopyOp;
use crate::negotiate::{BufferDescriptor, Import, SendPath, SendStaging};
use crate::resources::{Arena, CallResources};
use crate::round::{Message, ResolvedRound};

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
    /// The other end's step that stands in for that flag, unless it goes in chunks or in a graph.
    pub step: Option<Awaited>,
    /// Where its receiver finds it.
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
        Self { flags, flag: self.flag.map(|flag| flag + skipped * FLAG_BYTES), step: None, ..*self }
    }
}

/// The messages of all rounds, in order.
pub struct Paths {
    /// The rank's counter, and the flags of its sends. They are also its lease.
    pub sent: Flags,
    pub peers: PeerFlags,
    /// For each round.
    pub steps: Vec<RoundSteps>,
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
        let steps = counters::number(rounds, call.device_chunks());
        sent.get(STEPS).store(steps.last().map_or(1, |last| last.done), SeqCst);
        let done = rounds.iter().zip(&steps).flat_map(|(it, at)| it.recvs.iter().map(|_| at.done));
        let done = Vec::from_iter(done);
        let (peers, outbound, inbound, imports, copies) = Default::default();
        let mut paths =
            Self { sent, peers, steps, sends: outbound, recvs: inbound, imports, copies };

        let ours = paths.describe_sends(rounds, call)?;
        let theirs = handshake.exchange(&sends, &ours, &recvs)?;
        for ((recv, descriptor), done) in recvs.iter().zip(&theirs).zip(done) {
            paths.import(recv, descriptor, done, call)?;
        }
        let is_accepted = handshake.answer(&recvs, |step| paths.recvs[step].flag.is_some())?;
        for ((path, is_accepted), ours) in paths.sends.iter_mut().zip(is_accepted).zip(&ours) {
            if !is_accepted {
                (path.flag, path.ring) = (None, None);
            } else if path.ring.is_none() && !call.is_captured {
                let header = MessageHeader { flags: &paths.sent, first: ours.first_flag as usize };
                let (rank, (receiver, done)) = (path.message.rank, header.done());
                let flags = call.device.flags.open(&receiver).ok_or_else(|| {
                    Error::new(
                        ErrorKind::NoResource,
                        format!("cannot map the flags of rank {rank}"),
                    )
                })?;
                path.step = Some(paths.peers.step((rank, &flags), done, call)?);
            }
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
        for (round, steps) in rounds.iter().zip(&self.steps) {
            // A round with one message waits for nobody but its receiver in any case.
            let may_wait = round.sends.len() + round.recvs.len() == 1;
            let mut staging = SendStaging::default();
            call.reset_arena(Arena::Shared);
            for send in &round.sends {
                let (path, mut descriptor) = staging.choose_path(send, (sent, may_wait), call);
                (descriptor.flags, descriptor.first_flag) = (sent.handle(), first as u32);
                descriptor.channel = CHANNELS.fetch_add(1, SeqCst);
                descriptors.push(descriptor);
                MessageHeader { flags: sent, first }.set_ready(steps.ready);
                let flags = first + MessageHeader::FLAGS..first + flag_count(send, call);
                self.sends.push(MessagePath {
                    message: *send,
                    flags: Some((sent.clone(), flags.start)),
                    flag: Some(address + flags.start * FLAG_BYTES),
                    step: None,
                    source: None,
                    ring: if let SendPath::Ring(ring) = path { Some(ring) } else { None },
                    channel: descriptor.channel,
                });
                first = flags.end;
                flags.step_by(FLAGS_PER_MESSAGE).for_each(|it| sent.get(it).store(EMPTY, SeqCst));
            }
            self.copies.push(staging.copies);
        }
        Ok(descriptors)
    }

    /// Adds a receive, and maps its memory and its flags if that can be done. It is read by step `done`.
    fn import(
        &mut self,
        recv: &Message,
        descriptor: &BufferDescriptor,
        done: u32,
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
            let flag = call.address_of(flags).ok()? + (first + MessageHeader::FLAGS) * FLAG_BYTES;
            Some((flag, Import::new(descriptor, recv, call)?))
        });
        let (flag, import) = in_place.unzip();
        let source = import.as_ref().map(Import::source);
        let ring = source.and_then(|Source { start, ring_bytes }| {
            Some(Ring { span: recv.span(), address: start.address, bytes: ring_bytes? })
        });
        let mut step = None;
        if let (Some(flags), Some(_)) = (&flags, flag) {
            self.peers.hold(flags);
            if ring.is_none() && !call.is_captured {
                let header = MessageHeader { flags, first };
                header.set_done(self.sent.handle(), done);
                step = Some(self.peers.step((recv.rank, flags), header.ready(), call)?);
            }
        }
        let (message, channel) = (*recv, descriptor.channel);
        let flags = flags.map(|flags| (flags, first + MessageHeader::FLAGS));
        self.recvs.push(MessagePath { message, flags, flag, step, source, ring, channel });
        self.imports.extend(import);
        Ok(())
    }
}

/// A message has a header, and flags for as many chunks as it could go in.
fn flag_count(message: &Message, call: &CallResources) -> usize {
    MessageHeader::FLAGS + call.device_chunks().count(message.bytes).max(1) * FLAGS_PER_MESSAGE
}

/// Their replays could share one queue of the device, where each would wait for the one behind it.
pub fn capture_refusal() -> Error {
    let message = "a call cannot be captured in a graph while two of its ranks share a GPU context";
    Error::new(ErrorKind::NotSupported, message)
}
