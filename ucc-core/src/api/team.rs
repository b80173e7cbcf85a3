//! The team: the ranks that call collectives together.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ucc_plan::Topology;

use super::context::block_on;
use super::request::{run_to_end, run_with_wait};
use super::{Context, Request};
use crate::call::{Buffer, Call, Direction, Memory, Transfer};
use crate::engine::TeamSlot;
use crate::members::TeamMembers;
use crate::{Collective, Datatype, Error, ErrorKind, Result, host};

/// Ranks that call collectives together. Calls match in the order in which they are made, and may
/// be posted in any order.
///
/// An error at run time fails the team on every rank, for good. A refused argument does not.
pub struct Team {
    context: Context,
    slot: TeamSlot,
    members: Arc<TeamMembers>,
}

impl Team {
    pub(crate) fn new(context: Context, id: u64, members: TeamMembers) -> Self {
        let members = Arc::new(members);
        let slot = context.shared().lock().teams.add(id, Arc::clone(&members));
        Self { context, slot, members }
    }

    /// This rank's position.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.peers.len()
    }

    /// The context that the team belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Where the ranks run.
    #[doc(hidden)] // Not API.
    pub fn topology(&self) -> &Topology {
        &self.members.topology
    }

    /// Checks a call and makes its request, which can be posted any number of times.
    ///
    /// # Safety
    /// While the request runs, the call's buffers are valid as it describes them, nothing else
    /// writes them, and nothing reads the destination. Dropping a request does not stop it.
    #[inline]
    pub unsafe fn init(&self, call: &Call) -> Result<Request> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_call(call, &self.members);
        let id = self.context.shared().lock().init(self.slot, call, device)?;
        Ok(Request::new(self.context.clone(), id))
    }

    /// Gives a collective that the caller has refused its place in the team's order. Ranks that
    /// accepted theirs then get an error, and not the next call's data.
    #[cold]
    #[doc(hidden)] // Not API.
    pub fn skip_call(&self, tag: Option<u16>) {
        let fanin = Call::new(Collective::Fanin, Buffer::NONE, Buffer::NONE);
        // SAFETY: the call has no buffers.
        drop(unsafe { self.init(&Call { root: usize::MAX, tag, ..fanin }) });
    }

    /// Makes one request of a group of sends and receives, which all run side by side.
    ///
    /// # Safety
    /// As for [`init`](Self::init).
    pub unsafe fn init_transfers(
        &self,
        transfers: &[Transfer],
        timeout: Option<Duration>,
    ) -> Result<Request> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_transfers(transfers);
        let id =
            self.context.shared().lock().init_transfers(self.slot, transfers, timeout, device)?;
        Ok(Request::new(self.context.clone(), id))
    }

    /// Makes the request of a receive into host memory whose message may be shorter than `bytes`.
    /// Without a `source` it takes one of any other rank, which [`Request::source`] then names.
    /// Receives that name that rank go first.
    ///
    /// # Safety
    /// As for [`init`](Self::init).
    #[doc(hidden)] // Not API.
    pub unsafe fn init_open_receive(
        &self,
        source: Option<usize>,
        tag: u32,
        (data, bytes): (*mut u8, usize),
        timeout: Option<Duration>,
    ) -> Result<Request> {
        self.context.check_owner()?;
        if source.is_none() && self.size() == 1 {
            return Err(Error::invalid("receive: a team of 1 has no other rank to receive from"));
        }
        let peer = source.unwrap_or(self.rank());
        let receive = Transfer::new(Direction::Recv, peer, tag, data, bytes, Memory::Host);
        let mut engine = self.context.shared().lock();
        let id = engine.init_open_receive(self.slot, receive, source.is_none(), timeout)?;
        Ok(Request::new(self.context.clone(), id))
    }

    /// Runs a call to its end. It never returns or unwinds while anything uses the buffers.
    ///
    /// # Safety
    /// As for [`init`](Self::init), until it returns.
    #[inline]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_call(call, &self.members);
        run_to_end(&self.context, |engine| engine.init(self.slot, call, device))
    }

    /// As [`run`](Self::run), for a caller with work of its own to poll while it waits. The outer
    /// error is a refusal, as from [`init`](Self::init).
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    #[doc(hidden)] // Not API.
    pub unsafe fn run_polling(&self, call: &Call, poll: impl FnMut()) -> Result<Result<()>> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_call(call, &self.members);
        run_with_wait(
            &self.context,
            |engine| engine.init(self.slot, call, device),
            |engine, id| engine.wait_polling(id, poll),
        )
    }

    /// As [`run_polling`](Self::run_polling), for a group of sends and receives.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[doc(hidden)] // Not API.
    pub unsafe fn run_transfers_polling(
        &self,
        transfers: &[Transfer],
        poll: impl FnMut(),
    ) -> Result<()> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_transfers(transfers);
        run_with_wait(
            &self.context,
            |engine| engine.init_transfers(self.slot, transfers, None, device),
            |engine, id| engine.wait_polling(id, poll),
        )?
    }

    /// Runs a group of sends and receives to its end, as [`run`](Self::run) does a call.
    ///
    /// # Safety
    /// As for [`init`](Self::init), until it returns.
    pub unsafe fn run_transfers(
        &self,
        transfers: &[Transfer],
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.context.check_owner()?;
        let device = self.context.shared().locator.device_of_transfers(transfers);
        run_to_end(&self.context, |engine| {
            engine.init_transfers(self.slot, transfers, timeout, device)
        })
    }

    /// Makes a team of these ranks, in this order, or returns `None` if this one is not listed.
    ///
    /// It sends no message, so only the members need call it, and it works on a failed team: the
    /// survivors can carry on without a lost rank.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Self>> {
        self.context.check_owner()?;
        self.labelled_subset(ranks, "")
    }

    /// As [`subset`](Self::subset). Only calls with the same label match.
    pub(super) fn labelled_subset(&self, ranks: &[usize], label: &str) -> Result<Option<Self>> {
        let digest = host::digest((ranks, label));
        Ok(self.members.subset(ranks)?.map(|members| {
            let id = self.context.shared().lock().teams.derive_id(Some(self.slot), digest);
            Self::new(self.context.clone(), id, members)
        }))
    }

    /// Whether another rank's transport now finds it gone.
    pub(super) fn has_lost(&self, rank: usize) -> bool {
        let (peer, mut engine) = (self.members.peers[rank], self.context.shared().lock());
        engine.endpoint.check(peer);
        engine.process_completions();
        engine.endpoint.loss(peer).is_some()
    }

    /// Makes a team for each colour, ordered by key and then by rank. All ranks call it, and those
    /// without a colour get `None`.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let mut entries = vec![[0u64; 3]; self.size()];
        entries[self.rank()] = [color.is_some().into(), color.unwrap_or(0), key as u64];
        let all = Buffer::new(
            entries.as_mut_ptr().cast(),
            3 * self.size(),
            Datatype::Uint64,
            Memory::Host,
        );
        let mut call = Call::new(Collective::Allgather, Buffer::NONE, all);
        call.in_place = true;
        // SAFETY: `entries` is what the call describes, and outlives it.
        unsafe { self.run(&call)? };
        let Some(color) = color else { return Ok(None) };
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| entries[rank][..2] == [1, color]).collect();
        ranks.sort_by_key(|&rank| entries[rank][2] as i64);
        self.subset(&ranks)
    }

    /// Fails the team on every rank. Running calls end with an error, also on other threads.
    pub fn abort(&self, reason: &str) {
        let rank = self.rank();
        let message = format!("rank {rank} aborted the team: {reason}");
        self.fail(Error::at_rank(ErrorKind::Aborted, rank, message));
    }

    /// As [`abort`](Self::abort), with any error.
    #[doc(hidden)] // Not API.
    pub fn fail(&self, error: Error) {
        if !self.context.is_inherited() {
            self.context.shared().lock().fail_team(self.slot, error);
            // The abort packets may have had to queue.
            self.context.wake_progress_thread();
        }
    }

    /// The error that has failed the team, if this rank knows of one.
    pub fn failure(&self) -> Option<Error> {
        self.context.shared().lock().teams[self.slot].check().err()
    }

    /// Drops the team, and returns any error that has reached this rank by now. That tells a rank
    /// which only sent in its last call that the others called something else.
    pub fn close(self) -> Result<()> {
        self.context.check_owner()?;
        self.context.shared().lock().check_unmatched(self.slot)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            self.context.shared().lock().release_team(self.slot);
        }
    }
}

/// A team whose ranks are still finding each other.
pub struct PendingTeam(Option<Pin<Box<dyn Future<Output = Result<Team>>>>>);

// SAFETY: the future holds a `Box<dyn Oob + Send>`, a context and plain data. It fails the auto
// trait only because it borrows that box as a `dyn Oob`, and it holds no lock while pending.
unsafe impl Send for PendingTeam {}

impl PendingTeam {
    pub(crate) fn new(wiring: impl Future<Output = Result<Team>> + 'static) -> Self {
        Self(Some(Box::pin(wiring)))
    }

    /// Goes on with the set-up without waiting. It gives the team, or the error, once.
    pub fn poll(&mut self) -> Poll<Result<Team>> {
        let Some(wiring) = &mut self.0 else {
            return Poll::Ready(Err(Error::invalid("the team's set-up has ended")));
        };
        let outcome = wiring.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop()));
        if outcome.is_ready() {
            self.0 = None;
        }
        outcome
    }

    /// Waits for the set-up to end.
    pub fn wait(mut self) -> Result<Team> {
        block_on(|| self.poll())
    }
}
