//! A call as a list of submissions, which can be enqueued any number of times.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustc_hash::FxHashSet;
use ucc_base::lock::{LEAF, Mutex};
use ucc_base::{Error, Result, logging};
use ucc_core::Direction;
use ucc_core::accelerator::Port;
use ucc_proto::endpoint::{Envelope, Sink, Token};
use ucc_proto::transport::PeerId;

use super::paths::Paths;
use crate::batch::Batch;
use crate::flags::{FLAG_BYTES, Flags, Reader};
use crate::hal::{CopyOp, Flow, StreamInfo, StreamMemOp};
use crate::negotiate::Import;
use crate::resources::CallResources;

/// The flags that a stream shares with its own host. The first is 1 more than the index of the
/// waits that the stream is at, or 0 outside the call.
pub const POSITION: usize = 0;
/// The number of the last run that has ended.
const ENDED: usize = 1;
pub const FIRST_PROXY_OP: usize = 2;
/// The values of a proxy operation's flag. It is 0 while the host is at it.
pub const REQUESTED: u32 = 1;
pub const DONE: u32 = 2;

/// A flag that a peer's stream or host writes.
#[derive(Clone)]
pub struct Awaited {
    pub rank: usize,
    pub flags: Flags,
    pub index: usize,
    /// What a stream waits for in it.
    pub bits: u32,
}

pub enum Command {
    MemOps(Vec<StreamMemOp>),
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
    /// What the stream waits for at each position.
    pub waits: Vec<Vec<Awaited>>,
    pub own: Flags,
    pub own_address: usize,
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
    /// Keep the senders in this process from ending a failed call while reads are on the stream.
    pins: Mutex<Vec<Reader>, LEAF>,
    call: CallResources,
    /// 1 more than the rank whose host the posting thread waits for, or 0.
    awaited_host: AtomicUsize,
    failure: OnceLock<Error>,
}

impl CommandList {
    pub fn new(encoded: Encoded, mut paths: Paths, call: CallResources) -> Self {
        let mut leases = FxHashSet::default();
        let senders = paths.imports.extract_if(.., |it| leases.insert(it.lease.handle())).collect();
        let (pins, awaited_host, failure) = Default::default();
        Self { encoded, paths, senders, pins, call, awaited_host, failure }
    }

    pub fn call(&self) -> &CallResources {
        &self.call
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
                    Command::MemOps(ops) => call.device.hal.mem_ops(on, ops)?,
                    Command::Copies(ops) => call.device.hal.copy(on, ops, Flow::CopyEngine)?,
                    Command::Batch(index) => {
                        let pins = Import::pin_all(self.senders.iter(), port)?;
                        // A graph's buffers outlive its replays in any case.
                        if !call.is_captured {
                            *self.pins.lock() = pins;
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
    pub unsafe fn end_run(&self, on: &StreamInfo, run: u32, first: &[StreamMemOp]) -> Result<()> {
        let write = |index, value| StreamMemOp::Write { flag: self.encoded.own_flag(index), value };
        let ops = [first, &[write(POSITION, 0), write(ENDED, run)]].concat();
        // SAFETY: the caller's contract.
        unsafe { self.call.device.hal.mem_ops(on, &ops) }
    }

    fn wait_for_host(&self, awaited: &Awaited, run: u32, port: &dyn Port) -> Result<()> {
        let flag = awaited.flags.get(awaited.index);
        let mut has_signalled = || flag.load(SeqCst).wrapping_sub(run) as i32 >= 0;
        if has_signalled() {
            return Ok(());
        }
        self.awaited_host.store(awaited.rank + 1, SeqCst);
        let outcome = port.wait_until(self.call.job.task, &mut has_signalled);
        self.awaited_host.store(0, SeqCst);
        outcome
    }

    /// Fails the team if a sender has revoked its lease.
    pub fn check_senders(&self, port: &dyn Port) -> Result<()> {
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

    /// The stream is through all runs that have been posted.
    pub fn unpin(&self) {
        self.pins.lock().clear();
    }

    /// Whether a rank in this process may still read this one's buffers.
    pub fn has_readers(&self) -> bool {
        self.paths.sent.has_readers()
    }

    /// Keeps the rank's own flags from being used again, since a stream was left in the call.
    pub fn abandon_flags(&self) {
        self.encoded.own.revoke();
    }

    /// The stream's position, and the number of its last run that has ended. Every replay of a
    /// graph writes the same number, which is cleared to tell it from the next.
    pub fn observe(&self) -> (u32, u32) {
        let ended = self.encoded.own.get(ENDED);
        let run = ended.load(SeqCst);
        let run = if self.call.is_captured && run != 0 { ended.swap(0, SeqCst) } else { run };
        (self.position(), run)
    }

    fn position(&self) -> u32 {
        self.encoded.own.get(POSITION).load(SeqCst)
    }

    /// The flags that the stream is at, and that it cannot pass yet.
    fn awaited(&self) -> impl Iterator<Item = &Awaited> {
        let position = self.position();
        let waits = (position as usize).checked_sub(1).and_then(|at| self.encoded.waits.get(at));
        // A flag that the stream has passed looks the same, so it must not have moved meanwhile.
        waits.into_iter().flatten().filter(move |awaited| {
            awaited.flags.get(awaited.index).load(SeqCst) & awaited.bits == 0
                && self.position() == position
        })
    }

    /// The ranks that the stream or the posting thread waits for.
    pub fn awaited_ranks(&self) -> Vec<usize> {
        let host = self.awaited_host.load(SeqCst).checked_sub(1);
        self.awaited().map(|awaited| awaited.rank).chain(host).collect()
    }

    /// Lets the stream through its present waits. Peers' streams are theirs to release.
    pub fn release_stream(&self) {
        for awaited in self.awaited() {
            awaited.flags.get(awaited.index).fetch_or(awaited.bits, SeqCst);
        }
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
