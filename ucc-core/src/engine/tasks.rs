//! A context's tasks: which slots are free, and which tasks run.

use ucc_base::keyed_queue::KeyedQueue;
use ucc_base::{Error, ErrorKind, Result};

use super::task::{Role, Task};
use super::teams::TeamTable;
use crate::accelerator::TaskId;
use crate::callback::Notify;

/// The most requests that a context holds at one time, running or not.
pub const MAX_REQUESTS: usize = 1 << 18;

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
    pub(super) fn claim(&mut self, id: TaskId) {
        let claimed = self.free.pop();
        debug_assert_eq!(claimed, Some(id));
    }

    /// A task and the next free slot, with that slot's id.
    pub(super) fn with_next_free(&mut self, id: TaskId) -> ([&mut Box<Task>; 2], TaskId) {
        let free = self.next_free();
        let pair = self.slots.get_disjoint_mut([id.0 as usize, free.0 as usize]);
        (pair.expect("a task is no free slot"), free)
    }

    /// Frees the slot of a task that is not running.
    #[inline(always)]
    pub(super) fn release(&mut self, id: TaskId) {
        // A cached request's slot would hide the one with the large scratch from the next call.
        if self[id].release() { &mut self.spare } else { &mut self.free }.push(id);
    }

    /// See [`Task::begin`].
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        id: TaskId,
        teams: &TeamTable,
        is_offloaded: bool,
    ) -> Result<()> {
        let task = &mut self[id];
        let (role, key) = (task.begin(teams, is_offloaded)?, task.job().call_envelope().key);
        self.running.push((key.team, key.call, id.0), id);
        self.count(role, 1);
        Ok(())
    }

    /// Ends a running task, and returns whom to tell.
    #[inline(always)]
    pub(super) fn finish(&mut self, id: TaskId, outcome: Result<()>) -> Option<Notify> {
        let task = &mut self[id];
        let ((role, notify), key) = (task.finish(outcome), task.job().call_envelope().key);
        self.running.pop((key.team, key.call, id.0));
        self.count(role, -1);
        notify
    }

    #[inline(always)]
    fn count(&mut self, role: Role, change: isize) {
        let add = |count: &mut usize, applies: bool| {
            *count = count.wrapping_add_signed(if applies { change } else { 0 });
        };
        add(&mut self.receivers, role == Role::Receiver);
        add(&mut self.offloaded, role == Role::Offloaded);
    }

    /// Counts the task of a graph, which the accelerator polls also while it is not running.
    pub(super) fn count_graphs(&mut self, change: isize) {
        self.count(Role::Offloaded, change);
    }

    #[inline(always)]
    pub fn running_count(&self) -> usize {
        self.running.len()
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
