//! A task: the state of one request.

mod prepare;
mod reuse;

use std::rc::Rc;
use std::time::Instant;

pub use reuse::Bindings;
use ucc_base::copy::Copier;
use ucc_base::{Error, ErrorKind, Result};
use ucc_proto::endpoint::{Endpoint, Token};

use super::call_cache::CachedCall;
use super::numbering::Series;
use super::teams::{TeamSlot, TeamTable};
use super::watchdog::Timer;
use crate::accelerator::{DeviceId, DeviceJob, TaskId};
use crate::callback::{Notify, PendingCallbacks};
use crate::exec::{Job, Lanes};

#[derive(Default)]
enum State {
    /// Free, not yet posted, or succeeded.
    #[default]
    Idle,
    Running(Role),
    Failed(Error),
}

/// What a running task means for the others.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Role {
    #[default]
    Plain,
    /// Its caller is known to do nothing but wait.
    Blocking,
    /// It only receives, perhaps for hours.
    Receiver,
    /// The accelerator runs it.
    Offloaded,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "reached through pointers")] [u8; 64]);

/// A slot of the task table. Later requests reuse it with its allocations.
#[derive(Default)]
pub(crate) struct Task {
    job: Job,
    lanes: Lanes,
    timer: Timer,
    series: Series,
    /// Its role when the host runs it.
    role: Role,
    /// The cached call that the job is set up for, also while the slot is free.
    cached_call: Option<Rc<CachedCall>>,
    device: Option<DeviceId>,
    /// Whether the accelerator has seen it, and must hear of its release.
    was_offloaded: bool,
    state: State,
    team: TeamSlot,
    notify: Option<Notify>,
    /// Whether its request may lie in a cache for long.
    is_cached: bool,
    scratch: Vec<CacheLine>,
}

impl Task {
    #[inline(always)]
    pub fn team(&self) -> TeamSlot {
        self.team
    }

    #[inline(always)]
    pub(super) fn job(&self) -> &Job {
        &self.job
    }

    /// The device that holds its buffers, or some of them.
    #[inline(always)]
    pub fn device(&self) -> Option<DeviceId> {
        self.device
    }

    pub(super) fn timer(&self) -> &Timer {
        &self.timer
    }

    #[inline(always)]
    pub(super) fn timer_mut(&mut self) -> &mut Timer {
        &mut self.timer
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    #[inline(always)]
    pub(super) fn is_offloaded(&self) -> bool {
        matches!(self.state, State::Running(Role::Offloaded))
    }

    #[inline(always)]
    pub(super) fn is_transfer(&self) -> bool {
        matches!(self.series, Series::Transfers)
    }

    /// Whether it is a receive from any rank.
    pub(super) fn is_from_any(&self) -> bool {
        false
    }

    pub(super) fn only_receives(&self) -> bool {
        self.role == Role::Receiver
    }

    /// Whether a thread is known to do nothing but wait for it.
    pub(super) fn is_blocked(&self) -> bool {
        self.role == Role::Blocking || self.timer.is_awaited()
    }

    /// Whether the accelerator runs it, has run it, or will.
    pub(super) fn uses_accelerator(&self) -> bool {
        self.device.is_some() || self.was_offloaded
    }

    /// `None` while the task runs. One that was never posted counts as done.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        match &self.state {
            State::Idle => Some(Ok(())),
            State::Running(_) => None,
            State::Failed(error) => Some(Err(error.clone())),
        }
    }

    #[inline(always)]
    pub(super) fn check_idle(&self) -> Result<()> {
        #[cold]
        fn refusal() -> Error {
            Error::invalid("the request is still running")
        }
        if self.is_running() { Err(refusal()) } else { Ok(()) }
    }

    /// Takes the number of its next run. A running task stays filed under the one that began it.
    #[inline(always)]
    pub(super) fn number_run(&mut self, teams: &mut TeamTable) -> u64 {
        let use_tag = |tag| teams[self.team].calls().use_tag(tag, self.job.signature());
        let number = self.series.advance().unwrap_or_else(use_tag);
        if !self.is_running() {
            self.job.set_run(number);
        }
        number
    }

    /// Counts a run that this rank does not start.
    pub(super) fn refuse_run(&mut self, teams: &mut TeamTable) {
        teams[self.team].calls().refuse(&mut self.series);
    }

    /// As [`Job::run_inline`], with its contract.
    #[inline(always)]
    pub(super) unsafe fn run_inline(
        &mut self,
        endpoint: &mut Endpoint,
        after_sends: impl FnMut(),
    ) -> Option<usize> {
        // SAFETY: the caller's contract.
        let rest = unsafe { self.job.run_inline(endpoint, after_sends) };
        if rest.is_none() {
            self.state = State::Idle;
        }
        rest
    }

    /// Marks it as running, or as failed if its team has, and returns its role.
    #[inline(always)]
    pub(super) fn begin(&mut self, teams: &TeamTable, is_offloaded: bool) -> Result<Role> {
        self.check_idle()?;
        teams[self.team].check().inspect_err(|error| self.state = State::Failed(error.clone()))?;
        let role = if is_offloaded { Role::Offloaded } else { self.role };
        self.state = State::Running(role);
        self.timer.restart(Instant::now);
        Ok(role)
    }

    /// Gets ready for a run on the host, and returns its number of lanes.
    #[inline(always)]
    pub(super) fn reset_lanes(&mut self) -> u32 {
        self.lanes.reset(&self.job)
    }

    /// See [`Lanes::advance`].
    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        token: Token,
        first_step: Option<usize>,
        io: (&mut Endpoint, &mut Copier),
        is_only_task: bool,
    ) -> Result<bool> {
        self.lanes.advance(&self.job, token, first_step, io, is_only_task)
    }

    /// What the accelerator needs for a run.
    pub(super) fn offload(&mut self, id: TaskId, teams: &TeamTable) -> DeviceJob {
        self.was_offloaded = true;
        self.job.for_device(id, teams[self.team].members())
    }

    /// Ends a run. Returns the role that it had, and whom to tell.
    #[inline(always)]
    pub(super) fn finish(&mut self, outcome: Result<()>) -> (Role, Option<Notify>) {
        let State::Running(role) = self.state else { unreachable!("only a running task ends") };
        self.state = outcome.map_or_else(State::Failed, |()| State::Idle);
        (role, self.notify.take())
    }

    /// Says whom to tell when it ends. A waker that this replaces is dropped outside the lock.
    #[inline]
    pub(super) fn set_notify(&mut self, notify: Notify, callbacks: &mut PendingCallbacks) {
        if let Some(Notify::Waker(old)) = self.notify.replace(notify) {
            callbacks.push(Notify::DropWaker(old), Ok(()));
        }
    }

    /// Notes whether a thread does nothing but wait for this run.
    #[inline(always)]
    pub fn set_awaited(&mut self, is_awaited: bool) {
        self.timer.set_awaited(is_awaited);
    }

    /// Whether [`drop_user_state`](Self::drop_user_state) may find any. A cached call has no custom
    /// reduction.
    #[inline(always)]
    pub(super) fn may_hold_user_state(&self) -> bool {
        self.was_offloaded || self.cached_call.is_none()
    }

    /// Leaves its custom reduction to be dropped outside the lock, and says whether the accelerator
    /// has seen it.
    pub(super) fn drop_user_state(&mut self, callbacks: &mut PendingCallbacks) -> bool {
        if let Some(custom) = self.job.take_custom_reducer() {
            callbacks.push(Notify::DropReducer(custom), Ok(()));
        }
        std::mem::take(&mut self.was_offloaded)
    }

    /// Makes it a free slot, and says whether its request has lain in a cache.
    #[inline(always)]
    pub(super) fn release(&mut self) -> bool {
        self.state = State::Idle;
        std::mem::take(&mut self.is_cached)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.capacity() * size_of::<CacheLine>()
    }

    /// Gives the job the scratch that its plan needs.
    #[inline]
    fn provide_scratch(&mut self) -> Result<()> {
        let bytes = self.job.compiled().scratch_bytes();
        if bytes > self.scratch_bytes() {
            self.scratch = Vec::new();
            self.scratch.try_reserve_exact(bytes.div_ceil(size_of::<CacheLine>())).map_err(
                |_| {
                    let message = format!("cannot allocate {bytes} bytes of scratch memory");
                    Error::new(ErrorKind::NoResource, message)
                },
            )?;
        }
        self.job.set_scratch(self.scratch.as_mut_ptr().cast());
        Ok(())
    }
}
