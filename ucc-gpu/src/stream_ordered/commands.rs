//! A call as a list of submissions, which can be enqueued any number of times.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use ucc_base::{Error, Result, logging};
use ucc_core::Direction;
use ucc_core::accelerator::Port;
use ucc_proto::endpoint::{Envelope, Sink, Token};
use ucc_proto::transport::PeerId;

use super::counters::{self, Awaited, COUNTER, Count, STEPS, Until};
use super::paths::Paths;
use super::pins::Pins;
use super::sequence::{End, Sequence};
use crate::batch::Batch;
use crate::flags::{FLAG_BYTES, Flags};
use crate::hal::{CopyOp, Flow, StreamInfo, StreamMemOp};
use crate::negotiate::{Import, fail_for};
use crate::resources::CallResources;

/// The flags that a stream shares with its own host. The first is the number of the last run that
/// has ended.
const ENDED: usize = 0;
pub const FIRST_PROXY_OP: usize = 1;
/// The values of a proxy operation's flag. It is 0 while the host is at it.
pub const REQUESTED: u32 = 1;
pub const DONE: u32 = 2;

/// An operation on the flag at a device's address, for any run.
#[derive(Clone, Copy)]
pub enum MemOp {
    Write(usize, Count),
    Wait(usize, Until),
}

impl MemOp {
    pub fn set(flag: usize, value: u32) -> Self {
        Self::Write(flag, Count { first: value, per_run: 0 })
    }

    fn at(self, run: u32) -> StreamMemOp {
        match self {
            Self::Write(flag, count) => StreamMemOp::Write { flag, value: count.at(run) },
            Self::Wait(flag, Until::Bits(bits)) => StreamMemOp::Wait { flag, bits },
            Self::Wait(flag, Until::AtLeast(count)) => {
                StreamMemOp::WaitAtLeast { flag, value: count.at(run) }
            }
        }
    }
}

pub enum Command {
    MemOps(Vec<MemOp>),
    Copies(Vec<CopyOp>),
    /// An index into [`Encoded::batches`].
    Batch(usize),
    Results(usize),
    /// Tells a rank in this process that this run's submissions so far have been made. It holds its
    /// wait back until then, since its stream may share a queue of the device with this one.
    HostSignal(Flags, usize),
    HostWait(Awaited),
}

/// What the stream asks of the host.
#[derive(Clone, Copy)]
pub enum ProxyOp {
    Send { to: PeerId, envelope: Envelope, data: usize, bytes: usize },
    Recv { from: PeerId, envelope: Envelope, data: usize, bytes: usize },
    Reduce { batch: usize },
}

/// What the encoder writes.
pub struct Encoded {
    pub commands: Vec<Command>,
    pub batches: Vec<Batch>,
    /// In the order in which the stream asks for them.
    pub proxy_ops: Vec<ProxyOp>,
    /// What the stream waits for at each step.
    pub waits: FxHashMap<u32, Vec<Awaited>>,
    pub own: Flags,
    pub own_address: usize,
    /// The device's address of the rank's counter.
    pub counter: usize,
}

impl Encoded {
    /// The device's address of one of the rank's own flags.
    pub fn own_flag(&self, index: usize) -> usize {
        self.own_address + index * FLAG_BYTES
    }
}

pub struct CommandList {
    encoded: Encoded,
    paths: Paths,
    /// One import of each lease that is read in place. The paths keep the others.
    senders: Vec<Import>,
    pins: Pins,
    sequence: Arc<Sequence>,
    call: CallResources,
    /// 1 more than the rank whose host the posting thread waits for, or 0.
    awaited_host: AtomicUsize,
    failure: OnceLock<Error>,
}

impl CommandList {
    pub fn new(
        encoded: Encoded,
        mut paths: Paths,
        call: CallResources,
        sequence: Arc<Sequence>,
    ) -> Self {
        let pins = Pins::new(&mut paths.imports);
        let mut leases = FxHashSet::default();
        let senders = paths.imports.extract_if(.., |it| leases.insert(it.lease.handle())).collect();
        let (awaited_host, failure) = Default::default();
        Self { encoded, paths, senders, pins, sequence, call, awaited_host, failure }
    }

    pub fn call(&self) -> &CallResources {
        &self.call
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    /// Counts what one run reads, and lets read, in place.
    pub fn count_run(&self) {
        let Paths { sends, recvs, .. } = &self.paths;
        for (direction, paths) in [(Direction::Send, sends), (Direction::Recv, recvs)] {
            let in_place = paths.iter().filter(|path| path.flag.is_some());
            in_place.for_each(|path| self.call.device.tasks.count(direction, path.message.bytes));
        }
    }

    /// Puts run number `run` on the stream. After an error, the run still needs its end.
    ///
    /// # Safety
    /// The stream is live, and the list and the call's buffers last until the run has ended.
    pub unsafe fn enqueue(&self, on: &StreamInfo, run: u32, port: &dyn Port) -> Result<()> {
        let device = &self.call.device;
        let is_ordered = self.call.is_captured || self.call.has_pool_blocks();
        let mut end = is_ordered.then(|| self.sequence.lock());
        // SAFETY: the caller's contract. The pins hold the flags of the earlier call.
        unsafe {
            match end.as_deref().and_then(Option::as_ref) {
                Some(End::InCapture(marker)) => marker.wait(on)?,
                Some(End::OnStream { stream, ended, run: earlier, flags })
                    if *stream != on.identity && !ended.is_met(*earlier) =>
                {
                    self.pins.add_earlier(flags.hold(), run, self.ended());
                    device.mem_ops(on, &[MemOp::Wait(ended.address, ended.until).at(*earlier)])?;
                }
                _ => {}
            }
            let submitted = self.submit(on, run, port);
            // What a failed run has enqueued still uses the blocks.
            if let Some(end) = &mut end {
                **end = Some(match self.call.is_captured {
                    true => End::InCapture(submitted.clone().and_then(|()| device.hal.mark(on))?),
                    false => self.end_on(on, run),
                });
            }
            submitted
        }
    }

    fn end_on(&self, stream: &StreamInfo, run: u32) -> End {
        let (own, rank) = (&self.encoded.own, self.call.job.members.rank);
        let (address, until) = (self.encoded.own_flag(ENDED), Until::AtLeast(Count::RUN));
        let ended = Awaited { rank, flags: own.clone(), index: ENDED, address, until };
        End::OnStream { stream: stream.identity, ended, run, flags: own.hold() }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn submit(&self, on: &StreamInfo, run: u32, port: &dyn Port) -> Result<()> {
        let (call, Encoded { commands, batches, .. }) = (&self.call, &self.encoded);
        // The last memory operations share a submission with the end.
        let (commands, last) = match &commands[..] {
            [commands @ .., Command::MemOps(last)] => (commands, &last[..]),
            commands => (commands, &[][..]),
        };
        for command in commands {
            // SAFETY: the caller's contract.
            unsafe {
                match command {
                    Command::MemOps(ops) => self.mem_ops(on, run, ops.iter().copied())?,
                    Command::Copies(ops) => call.device.hal.copy(on, ops, Flow::CopyEngine)?,
                    Command::Batch(index) => {
                        let readers = Import::pin_all(self.senders.iter(), port)?;
                        // A graph's buffers outlive its replays in any case.
                        if !call.is_captured {
                            self.pins.set_readers(readers);
                        }
                        batches[*index].submit(call, on)?;
                    }
                    Command::Results(index) => batches[*index].submit_results(call, on)?,
                    Command::HostSignal(flags, index) => flags.get(*index).store(run, SeqCst),
                    Command::HostWait(awaited) => self.wait_for_host(awaited, run, port)?,
                }
            }
        }
        // SAFETY: the caller's contract.
        unsafe { self.end_run(on, run, last) }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn end_run(&self, on: &StreamInfo, run: u32, first: &[MemOp]) -> Result<()> {
        let reset = self.call.is_captured.then(|| MemOp::set(self.encoded.counter, 0));
        let ended = MemOp::Write(self.encoded.own_flag(ENDED), Count::RUN);
        // SAFETY: the caller's contract.
        unsafe { self.mem_ops(on, run, first.iter().copied().chain(reset).chain([ended])) }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn mem_ops(
        &self,
        on: &StreamInfo,
        run: u32,
        ops: impl Iterator<Item = MemOp>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.call.device.mem_ops(on, &Vec::from_iter(ops.map(|op| op.at(run)))) }
    }

    fn wait_for_host(&self, awaited: &Awaited, run: u32, port: &dyn Port) -> Result<()> {
        let mut has_signalled = || awaited.is_met(run);
        if has_signalled() {
            return Ok(());
        }
        self.awaited_host.store(awaited.rank + 1, SeqCst);
        let outcome = port.wait_until(self.call.job.task, &mut has_signalled);
        self.awaited_host.store(0, SeqCst);
        outcome
    }

    /// Fails the team if a sender has revoked its lease, or a stream may have passed a wait early.
    pub fn check_peers(&self, port: &dyn Port) -> Result<()> {
        let Paths { sent, peers, .. } = &self.paths;
        if let Some(rank) = peers.iter().chain([sent]).find_map(counters::raised_by) {
            return Err(fail_for(rank, self.call.job.task, port));
        }
        self.senders.iter().try_for_each(|import| import.check(port))
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Revokes the lease, before the monitor can see the failure and release the stream.
    pub fn fail(&self, error: &Error) {
        self.paths.sent.revoke();
        if self.failure.set(error.clone()).is_ok() && self.call.is_captured {
            // No request is there to report it.
            logging::defer!(
                Error,
                "a call in a graph has failed, and its replays give no valid data: {error}"
            );
        }
    }

    /// Whether a rank in this process may still read this one's buffers.
    pub fn has_readers(&self) -> bool {
        self.paths.sent.has_readers()
    }

    /// Keeps the rank's own flags from being used again, since a stream was left in the call.
    pub fn abandon_flags(&self) {
        self.encoded.own.revoke();
    }

    /// The stream's step, or 0 outside the call, and the number of its last run that has ended. Every
    /// replay of a graph writes the same number, which is cleared to tell it from the next.
    pub fn observe(&self) -> (u32, u32) {
        let (flag, run) = (self.encoded.own.get(ENDED), self.ended());
        let run = if self.call.is_captured && run != 0 { flag.swap(0, SeqCst) } else { run };
        (self.position().0, run)
    }

    fn ended(&self) -> u32 {
        self.encoded.own.get(ENDED).load(SeqCst)
    }

    /// The stream's step, and the run that it belongs to.
    fn position(&self) -> (u32, u32) {
        let ended = if self.call.is_captured { 0 } else { self.ended() };
        let [steps, count] = [STEPS, COUNTER].map(|index| self.paths.sent.get(index).load(SeqCst));
        match count.wrapping_sub(ended.wrapping_mul(steps)).wrapping_sub(1) {
            past if (past as i32) < 0 => (0, ended),
            past => (past % steps + 1, ended.wrapping_add(past / steps + 1)),
        }
    }

    /// The flags that the stream is at, and that it cannot pass yet.
    fn awaited(&self) -> impl Iterator<Item = &Awaited> {
        let position @ (step, run) = self.position();
        let waits = self.encoded.waits.get(&step).into_iter().flatten();
        // A message's flag that the stream has passed looks the same, so it must not have moved.
        waits.filter(move |awaited| !awaited.is_met(run) && self.position() == position)
    }

    /// The ranks that the stream or the posting thread waits for.
    pub fn awaited_ranks(&self) -> Vec<usize> {
        let host = self.awaited_host.load(SeqCst).checked_sub(1);
        self.awaited().map(|awaited| awaited.rank).chain(host).collect()
    }

    /// Lets the stream through all its waits, up to the end of `run`. Streams overwrite the flags, so
    /// this is repeated until it is there.
    pub fn release_stream(&self, run: u32) {
        let rank = self.call.job.members.rank;
        self.encoded.waits.values().flatten().for_each(|awaited| awaited.release(run, rank));
        (0..self.proxy_ops()).for_each(|index| self.complete(index));
    }

    pub fn proxy_ops(&self) -> usize {
        self.encoded.proxy_ops.len()
    }

    pub fn is_requested(&self, op: usize) -> bool {
        op < self.proxy_ops() && self.encoded.own.get(FIRST_PROXY_OP + op).load(SeqCst) == REQUESTED
    }

    pub fn complete(&self, op: usize) {
        self.encoded.own.get(FIRST_PROXY_OP + op).store(DONE, SeqCst);
    }

    /// Starts a proxy operation. Unless it completes at once, the endpoint reports it as step `op`.
    ///
    /// # Safety
    /// It [is requested](Self::is_requested), so the stream waits for it and its memory is valid.
    pub unsafe fn start_proxy_op(&self, op: usize, port: &dyn Port) -> Result<()> {
        let task = self.call.job.task;
        let token = Token { task: task.0, lane: 0, step: op as u32 };
        self.encoded.own.get(FIRST_PROXY_OP + op).store(0, SeqCst);
        // SAFETY: the caller's contract.
        let is_done = unsafe {
            match self.encoded.proxy_ops[op] {
                ProxyOp::Send { to, envelope, data, bytes } => {
                    let data = (data as *const u8, bytes);
                    port.endpoint(task)?.send(to, envelope, data, Default::default(), token)
                }
                ProxyOp::Recv { from, envelope, data, bytes } => {
                    let sink = Sink::cached(data as *mut u8);
                    port.endpoint(task)?.recv(from, envelope, sink, bytes, token);
                    false
                }
                ProxyOp::Reduce { batch } => {
                    self.encoded.batches[batch].reduce_on_host(&self.call).map(|()| true)?
                }
            }
        };
        if is_done {
            self.complete(op);
        }
        Ok(())
    }
}

impl Drop for CommandList {
    fn drop(&mut self) {
        self.call.device.flags.free(self.paths.sent.clone());
        self.call.device.flags.free(self.encoded.own.clone());
    }
}
