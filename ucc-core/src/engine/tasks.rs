//! A context's tasks. A task is the state of one request.

use std::rc::Rc;
use std::time::Instant;

use ucc_base::keyed_queue::KeyedQueue;
use ucc_base::{Error, ErrorKind, Result};
use ucc_plan::Area;

use super::TeamSlot;
use super::call_cache::CachedCall;
use super::numbering::Series;
use super::watchdog::Timer;
use crate::accelerator::{DeviceId, TaskId};
use crate::callback::{Notify, PendingCallbacks};
use crate::exec::{Job, Lanes};

/// The most requests that a context holds at one time, running or not.
pub const MAX_REQUESTS: usize = 1 << 18;
/// The most scratch that a task may hold while its request lies in a cache.
const CACHED_SCRATCH_BYTES: usize = 64 << 10;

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
    Offloaded { is_blocking: bool },
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "reached through pointers")] [u8; 64]);

/// A slot of the table. Later requests reuse it with its allocations.
#[derive(Default)]
pub(crate) struct Task {
    pub(super) job: Job,
    pub(super) lanes: Lanes,
    pub(super) timer: Timer,
    pub(super) series: Series,
    /// Its role when the host runs it.
    pub(super) role: Role,
    /// The cached call that the job is set up for, also while the slot is free.
    pub(super) cached_call: Option<Rc<CachedCall>>,
    /// The device that holds its buffers, or some of them.
    pub device: Option<DeviceId>,
    /// Whether the accelerator has seen it, and must hear of its release.
    pub(super) was_offloaded: bool,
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
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    #[inline(always)]
    pub(super) fn check_idle(&self) -> Result<()> {
        #[cold]
        fn refusal() -> Error {
            Error::invalid("the request is still running")
        }
        if self.is_running() { Err(refusal()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn is_offloaded(&self) -> bool {
        matches!(self.state, State::Running(Role::Offloaded { .. }))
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

    /// Records the outcome of a task that is not among the running.
    #[inline(always)]
    pub(super) fn set_outcome(&mut self, outcome: Result<()>) {
        self.state = outcome.map_or_else(State::Failed, |()| State::Idle);
    }

    /// Says whom to tell when it ends. A waker that this replaces is dropped outside the lock.
    #[inline]
    pub(super) fn set_notify(&mut self, notify: Notify, callbacks: &mut PendingCallbacks) {
        if let Some(Notify::Waker(old)) = self.notify.replace(notify) {
            callbacks.push(Notify::DropWaker(old), Ok(()));
        }
    }

    /// Notes that a thread does nothing but wait for this run.
    #[inline(always)]
    pub fn note_waiter(&mut self) {
        self.timer.is_awaited = true;
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.capacity() * size_of::<CacheLine>()
    }

    /// Gives the job the scratch that its plan needs.
    #[inline]
    pub(super) fn provide_scratch(&mut self) -> Result<()> {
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
        self.job.bases[Area::Scratch as usize] = self.scratch.as_mut_ptr().cast();
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct TaskTable {
    /// Boxed, because posted receives point at a task's reducer.
    #[allow(clippy::vec_box)]
    slots: Vec<Box<Task>>,
    free: Vec<TaskId>,
    /// Free slots with little scratch, which are used once the others have run out.
    spare: Vec<TaskId>,
    /// By team, call and slot.
    running: KeyedQueue<(u64, u64, u32), TaskId>,
    blocking: usize,
    receivers: usize,
    /// The running tasks on the accelerator, and the tasks of graphs.
    offloaded: usize,
}

impl TaskTable {
    /// Refuses a request too many, which is far more often a leak than a need.
    #[inline(always)]
    pub(super) fn check_room(&self) -> Result<()> {
        #[cold]
        fn refusal() -> Error {
            let message =
                format!("a context holds at most {MAX_REQUESTS} requests: free some first");
            Error::new(ErrorKind::NoResource, message)
        }
        let held = self.slots.len() - self.free.len() - self.spare.len();
        if held < MAX_REQUESTS { Ok(()) } else { Err(refusal()) }
    }

    /// A free slot. It stays free until [`claim`](Self::claim), so a refused call needs no undoing.
    #[inline(always)]
    pub(super) fn next_free(&mut self) -> TaskId {
        self.free.last().copied().unwrap_or_else(|| self.add_slot())
    }

    #[cold]
    fn add_slot(&mut self) -> TaskId {
        let id = self.spare.pop().unwrap_or_else(|| {
            self.slots.push(Box::default());
            TaskId(self.slots.len() as u32 - 1)
        });
        self.free.push(id);
        id
    }

    #[inline(always)]
    pub(super) fn claim(&mut self, id: TaskId, team: TeamSlot) {
        self[id].team = team;
        let claimed = self.free.pop();
        debug_assert_eq!(claimed, Some(id));
    }

    /// Frees the slot of a task that is not running.
    #[inline(always)]
    pub(super) fn release(&mut self, id: TaskId) {
        let task = &mut self[id];
        task.state = State::Idle;
        // A cached request's slot would hide the one with the large scratch from the next call.
        if std::mem::take(&mut task.is_cached) { &mut self.spare } else { &mut self.free }.push(id);
    }

    /// Lets a task lie in a request cache, unless it needs much scratch. A large scratch that its
    /// slot happens to have moves to a free one.
    pub(super) fn mark_cached(&mut self, id: TaskId) -> bool {
        if self[id].job.compiled().scratch_bytes() > CACHED_SCRATCH_BYTES {
            return false;
        }
        if self[id].scratch_bytes() > CACHED_SCRATCH_BYTES {
            let (scratch, free) = (std::mem::take(&mut self[id].scratch), self.next_free());
            (self[free].scratch, self[free].cached_call) = (scratch, None);
            self[id].provide_scratch().expect("a little memory is left");
        }
        self[id].is_cached = true;
        true
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, id: TaskId, role: Role) {
        let task = &mut *self.slots[id.0 as usize];
        task.state = State::Running(role);
        task.timer.restart(Instant::now);
        self.running.push((task.job.team_id, task.job.call, id.0), id);
        self.count(role, 1);
    }

    /// Ends a running task, and returns whom to tell.
    #[inline(always)]
    pub(super) fn finish(&mut self, id: TaskId, outcome: Result<()>) -> Option<Notify> {
        let task = &mut *self.slots[id.0 as usize];
        let State::Running(role) = task.state else { unreachable!("only a running task ends") };
        self.running.pop((task.job.team_id, task.job.call, id.0));
        task.set_outcome(outcome);
        let notify = task.notify.take();
        self.count(role, -1);
        notify
    }

    #[inline(always)]
    fn count(&mut self, role: Role, change: isize) {
        let add = |count: &mut usize, applies: bool| {
            *count = count.wrapping_add_signed(if applies { change } else { 0 });
        };
        add(
            &mut self.blocking,
            matches!(role, Role::Blocking | Role::Offloaded { is_blocking: true }),
        );
        add(&mut self.receivers, role == Role::Receiver);
        add(&mut self.offloaded, matches!(role, Role::Offloaded { .. }));
    }

    /// Counts the task of a graph, which the accelerator polls also while it is not running.
    pub(super) fn count_graphs(&mut self, change: isize) {
        self.count(Role::Offloaded { is_blocking: false }, change);
    }

    #[inline(always)]
    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    pub fn has_blocking(&self) -> bool {
        self.blocking > 0
    }

    /// Whether the accelerator has running tasks or graphs to poll.
    #[inline(always)]
    pub fn has_offloaded(&self) -> bool {
        self.offloaded > 0
    }

    /// Whether some tasks are in flight, and all of them only receive on the host.
    pub(super) fn has_only_receivers(&self) -> bool {
        self.receivers > 0 && self.receivers == self.running.len() && self.offloaded == 0
    }

    pub(super) fn running(&self) -> impl Iterator<Item = TaskId> {
        self.running.values().copied()
    }

    /// The running tasks that `select` picks.
    pub(super) fn select_running(
        &mut self,
        mut select: impl FnMut(&mut Task) -> bool,
    ) -> Vec<TaskId> {
        self.running.values().copied().filter(|id| select(&mut self.slots[id.0 as usize])).collect()
    }

    pub(super) fn running_of_team(&mut self, team: u64) -> Vec<TaskId> {
        self.running.range((team, 0, 0)..=(team, u64::MAX, u32::MAX)).map(|id| *id).collect()
    }

    pub(super) fn running_of_call(&mut self, team: u64, call: u64) -> Option<TaskId> {
        self.running.range((team, call, 0)..=(team, call, u32::MAX)).next().copied()
    }
}

ucc_base::impl_index!(TaskTable[id: TaskId] -> Task = slots[id.0 as usize]);
