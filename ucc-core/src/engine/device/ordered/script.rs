//! A call as a list of submissions, which can be enqueued any number of times.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::super::station::ENQUEUING;
use super::super::supplies::{Arena, Supplies};
use super::super::words::Words;
use super::super::work::{Work, submit_copies};
use crate::device::{Flow, Region, Signal, Target, Transfer};
use crate::endpoint::Envelope;
use crate::transport::{Counters, PeerId};
use crate::{Context, Error, ErrorKind, Reducer, Result};

/// The values of a message's word.
pub(super) const FULL: u32 = 1;
pub(super) const EMPTY: u32 = 2;
/// The values of a chore's word. It is 0 while the host is at it.
pub(super) const WANTED: u32 = 1;
pub(super) const SERVED: u32 = 2;

/// The rank's own words. The first is 1 more than the index of the waits that the stream is at, or
/// 0 outside the call.
pub(super) const POSITION: usize = 0;
/// The number of the last run that has ended.
pub(super) const ENDED: usize = 1;
pub(super) const FIRST_CHORE: usize = 2;

/// A word that a peer's stream or thread writes.
#[derive(Clone)]
pub(super) struct Awaited {
    pub rank: usize,
    pub peer: PeerId,
    pub words: Words,
    pub index: usize,
    /// What a stream waits for in it.
    pub bits: u32,
}

pub(super) enum Action {
    Signals(Vec<Signal>),
    Copies(Vec<Transfer>),
    /// An index into [`Script::works`].
    Work(usize),
    Results(usize),
    /// Tells a rank in this process that this run's submissions so far have been made. It holds its
    /// wait back until then, since its stream may share a queue of the device with this one.
    Announce(Words, usize),
    Meet(Awaited),
}

/// What the stream asks of the host.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    Send { to: PeerId, envelope: Envelope, data: usize, bytes: usize },
    Recv { from: PeerId, envelope: Envelope, data: usize, bytes: usize },
    Fold { work: usize },
}

pub(super) struct Script {
    pub actions: Vec<Action>,
    /// The signals that end the last round.
    pub last_signals: Vec<Signal>,
    pub works: Vec<Work>,
    /// In the order in which the stream asks for them.
    pub chores: Vec<Chore>,
    pub waits: Vec<Vec<Awaited>>,
    /// The words of this rank's messages. They also hold its lease.
    pub sent: Words,
    pub own: Words,
    pub own_address: usize,
    /// The senders whose memory is read in place.
    pub leases: Vec<(usize, Words)>,
    pub reducer: Option<Reducer>,
    pub buffers: Vec<(usize, u64)>,
    /// What one run reads in place.
    pub counters: Counters,
    /// 1 more than the rank whose announcement the posting thread waits for, or 0.
    pub meeting: AtomicUsize,
    pub supplies: Supplies,
    pub _memory: ([Arena; 3], Vec<Region>),
}

impl Script {
    /// Puts run number `run` on the stream. After an error, the run still needs its end.
    ///
    /// # Safety
    /// The stream is live, and the script and the call's buffers last until the run has ended.
    pub unsafe fn enqueue(&self, context: &Context, on: &Target, run: u32) -> Result<()> {
        let device = &*self.supplies.station.device;
        for action in &self.actions {
            match action {
                // SAFETY: the caller's contract.
                Action::Signals(signals) => unsafe { device.signal(on, signals) }?,
                Action::Copies(transfers) => {
                    // SAFETY: the caller's contract.
                    unsafe { submit_copies(device, on, transfers, Flow::CopyEngine) }?
                }
                Action::Work(index) => {
                    let enqueuing = ENQUEUING.read();
                    if let Some(rank) = self.revoked_sender() {
                        drop(enqueuing);
                        return Err(failure_of(context, rank));
                    }
                    // SAFETY: the caller's contract.
                    unsafe { self.works[*index].submit(device, on, self.reducer.as_ref()) }?;
                }
                // SAFETY: the caller's contract.
                Action::Results(index) => unsafe { self.works[*index].submit_results(device, on) }?,
                Action::Announce(words, index) => words.get(*index).store(run, SeqCst),
                Action::Meet(awaited) => self.meet(context, awaited, run)?,
            }
        }
        // SAFETY: the caller's contract.
        unsafe { self.enqueue_end(on, run, &self.last_signals) }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_end(&self, on: &Target, run: u32, before: &[Signal]) -> Result<()> {
        let write =
            |index: usize, value| Signal::Write { word: self.own_address + index * 4, value };
        let signals = [before, &[write(POSITION, 0), write(ENDED, run)]].concat();
        // SAFETY: the caller's contract.
        unsafe { self.supplies.station.device.signal(on, &signals) }
    }

    pub fn revoked_sender(&self) -> Option<usize> {
        self.leases.iter().find(|(_, words)| words.is_revoked()).map(|(rank, _)| *rank)
    }

    fn meet(&self, context: &Context, awaited: &Awaited, run: u32) -> Result<()> {
        let has_come =
            || awaited.words.get(awaited.index).load(SeqCst).wrapping_sub(run) as i32 >= 0;
        let shared = context.shared();
        let mut outcome = Ok(());
        self.meeting.store(awaited.rank + 1, SeqCst);
        while outcome.is_ok() && !has_come() {
            shared.poll_or_pause();
            let loss = shared.lock().endpoint.loss(awaited.peer).cloned();
            if self.sent.is_revoked() {
                outcome = Err(Error::new(ErrorKind::Aborted, "its team has failed"));
            } else if let Some(cause) = loss.filter(|_| !has_come()) {
                let rank = awaited.rank;
                outcome = Err(Error::at_rank(
                    cause.kind(),
                    rank,
                    format!("rank {rank} is gone: {cause}"),
                ));
            }
        }
        self.meeting.store(0, SeqCst);
        outcome
    }
}

/// The sender's report of its failure has been sent before, so it gets the chance to come first.
fn failure_of(context: &Context, rank: usize) -> Error {
    context.progress();
    Error::at_rank(ErrorKind::Aborted, rank, format!("rank {rank} gave up the call"))
}

impl Drop for Script {
    fn drop(&mut self) {
        let mut store = self.supplies.fleet.words.lock();
        store.give_back(self.sent.clone());
        store.give_back(self.own.clone());
    }
}
