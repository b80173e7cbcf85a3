//! The state of one request.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ucc_plan::{Algorithm, Area, BlockTable, Knobs, Plan, Shape};

use super::recipes::Recipe;
use super::teams::TeamState;
use super::{Engine, OperationId, TeamSlot};
use crate::accelerator::{DeviceId, SharedPlan};
use crate::signature::Signature;
use crate::{Callback, Error, Reducer, Result};

/// The most requests that a context holds at one time, running or not.
pub const MAX_REQUESTS: usize = 1 << 18;

/// Whom to tell when an operation ends.
pub(crate) enum Notify {
    Callback(Callback),
    Waker(Waker),
    /// Nobody. What kept its buffers alive is dropped.
    Release(Box<dyn Send>),
    /// Nobody. A later poll has replaced this waker.
    DropWaker(Waker),
    /// Nobody. Its custom reduction is dropped.
    DropReducer(Reducer),
}

impl Notify {
    /// It runs the user's code, so no lock may be held. It never unwinds: the thread may be in the
    /// middle of another call.
    #[inline]
    pub fn fire(self, outcome: Result<()>) {
        crate::unwind::contain(|| match self {
            Self::Callback(callback) => callback.call(outcome),
            Self::Waker(waker) => waker.wake(),
            Self::Release(kept) => drop(kept),
            Self::DropWaker(waker) => drop(waker),
            Self::DropReducer(reducer) => drop(reducer),
        })
    }
}

#[derive(Default)]
pub(super) enum State {
    #[default]
    Free,
    Ready,
    Running,
    Succeeded,
    Failed(Error),
}

/// A plan with the choice that led to it.
#[derive(Default)]
pub(super) struct Planned {
    pub plan: Plan,
    pub program: super::program::Program,
    pub sprint: super::sprint::Sprint,
    pub signature: Signature,
    pub layer: &'static str,
    pub algorithm: &'static str,
    /// What a collective's plan was made from.
    pub origin: Option<(Shape, &'static Algorithm, Knobs)>,
    /// The accelerator's copy, made when it is first needed.
    pub shared: OnceCell<Arc<SharedPlan>>,
}

/// What stays the same while an operation runs.
#[derive(Clone)]
pub(super) struct Job {
    pub planned: Rc<Planned>,
    /// The plan of the slot's last group of transfers, kept while collectives use the slot.
    pub spare_transfers: Option<Rc<Planned>>,
    pub team_id: u64,
    pub call: u64,
    pub signature: Signature,
    /// The bases of the source, the destination and the scratch.
    pub bases: [*mut u8; 3],
    pub blocks: BlockTable,
    pub reducer: Option<Reducer>,
}

impl Job {
    #[inline(always)]
    pub fn set_plan(&mut self, planned: &Rc<Planned>) {
        if !Rc::ptr_eq(&self.planned, planned) {
            let previous = std::mem::replace(&mut self.planned, Rc::clone(planned));
            if previous.signature == Signature::TRANSFER {
                self.spare_transfers = Some(previous);
            }
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "reached through pointers")] [u8; 64]);

/// A slot that is reused by later requests, with its allocations.
pub(super) struct Operation {
    pub state: State,
    pub team: TeamSlot,
    pub job: Job,
    /// The recipe that the slot is set up for, also while it is free.
    pub recipe: Option<Rc<Recipe>>,
    /// Whether its request may lie idle for long, to be renewed.
    pub is_kept: bool,
    /// The device that holds its buffers, or some of them.
    pub device: Option<DeviceId>,
    /// Whether it is running on the accelerator.
    pub is_offloaded: bool,
    /// Whether the accelerator has seen it, and must hear of its release.
    pub was_offloaded: bool,
    pub positions: Vec<super::host::Position>,
    /// Whether the plan starts with short steps, and the call may take them.
    pub may_sprint: bool,
    pub lanes_left: usize,
    pub notify: Option<Notify>,
    pub is_blocking: bool,
    /// How often a lane may look for messages on the spot, each time that it is driven.
    pub spins: u32,
    pub timeout: Option<Duration>,
    pub deadline: Option<Instant>,
    /// Cleared whenever a step is done.
    pub stall: Option<super::watch::Stall>,
    scratch: Vec<CacheLine>,
}

impl Operation {
    fn new() -> Self {
        let job = Job {
            planned: Rc::default(),
            spare_transfers: None,
            team_id: 0,
            call: 0,
            signature: Signature::default(),
            bases: [std::ptr::null_mut(); 3],
            blocks: BlockTable::default(),
            reducer: None,
        };
        Self {
            state: State::Free,
            team: TeamSlot(0),
            job,
            recipe: None,
            is_kept: false,
            device: None,
            is_offloaded: false,
            was_offloaded: false,
            positions: Vec::new(),
            may_sprint: false,
            lanes_left: 0,
            notify: None,
            is_blocking: false,
            spins: 0,
            timeout: None,
            deadline: None,
            stall: None,
            scratch: Vec::new(),
        }
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running)
    }

    /// Takes the slot that [`Engine::next_free`] gave, which is this one, out of `free`.
    #[inline(always)]
    pub fn claim(&mut self, slot: TeamSlot, team: &mut TeamState, free: &mut Vec<OperationId>) {
        free.pop();
        team.users += 1;
        (self.team, self.state) = (slot, State::Ready);
    }

    /// Starts the timeout and the watch for stalls afresh.
    #[inline]
    pub fn restart_clock(&mut self) {
        self.stall = None;
        self.deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.capacity() * size_of::<CacheLine>()
    }

    /// Leaves the slot's scratch to a free slot, in place of what that had.
    pub fn pass_scratch_to(&mut self, free: &mut Self) {
        (free.scratch, free.recipe) = (std::mem::take(&mut self.scratch), None);
    }

    /// Gives the job the scratch that its plan needs.
    #[inline]
    pub fn lend_scratch(&mut self) -> Result<()> {
        let bytes = self.job.planned.plan.scratch_bytes;
        if bytes > self.scratch_bytes() {
            let lines = bytes.div_ceil(size_of::<CacheLine>());
            self.scratch = Vec::new();
            self.scratch.try_reserve_exact(lines).map_err(|_| {
                let message = format!("cannot allocate {bytes} bytes of scratch memory");
                Error::new(crate::ErrorKind::NoResource, message)
            })?;
        }
        self.job.bases[Area::Scratch as usize] = self.scratch.as_mut_ptr().cast();
        Ok(())
    }
}

impl Engine {
    /// Refuses a request too many, which is far more often a leak than a need.
    #[inline(always)]
    pub(super) fn check_room(&self) -> Result<()> {
        #[cold]
        fn refusal() -> Error {
            let message =
                format!("a context holds at most {MAX_REQUESTS} requests: free some first");
            Error::new(crate::ErrorKind::NoResource, message)
        }
        let held = self.operations.len() - self.free_operations.len() - self.spare_operations.len();
        if held < MAX_REQUESTS { Ok(()) } else { Err(refusal()) }
    }

    /// A free slot. It stays free until [`Operation::claim`], so a refused call needs no undoing.
    #[inline(always)]
    pub(super) fn next_free(&mut self) -> OperationId {
        self.free_operations.last().copied().unwrap_or_else(|| self.add_operation())
    }

    /// Takes the free slot for a job that was set up without a recipe.
    pub(super) fn claim(&mut self, id: OperationId, slot: TeamSlot) {
        let team = self.teams[slot.0].as_mut().expect("a team outlives its users");
        let operation = &mut self.operations[id.0 as usize];
        operation.recipe = None;
        operation.claim(slot, team, &mut self.free_operations);
    }

    #[cold]
    fn add_operation(&mut self) -> OperationId {
        let id = self.spare_operations.pop().unwrap_or_else(|| {
            self.operations.push(Box::new(Operation::new()));
            OperationId(self.operations.len() as u32 - 1)
        });
        self.free_operations.push(id);
        id
    }

    #[inline(always)]
    pub(super) fn operation(&self, id: OperationId) -> &Operation {
        &self.operations[id.0 as usize]
    }

    #[inline(always)]
    pub(super) fn operation_mut(&mut self, id: OperationId) -> &mut Operation {
        &mut self.operations[id.0 as usize]
    }

    /// `None` while the operation runs. One that was never posted counts as done.
    #[inline]
    pub fn outcome(&self, id: OperationId) -> Option<Result<()>> {
        match &self.operation(id).state {
            State::Running => None,
            State::Failed(error) => Some(Err(error.clone())),
            State::Free | State::Ready | State::Succeeded => Some(Ok(())),
        }
    }

    #[inline]
    pub fn is_running(&self, id: OperationId) -> bool {
        self.operation(id).is_running()
    }

    pub fn team_of(&self, id: OperationId) -> TeamSlot {
        self.operation(id).team
    }

    #[inline]
    pub fn set_notify(&mut self, id: OperationId, notify: Notify) {
        // Dropping a waker runs the user's code.
        if let Some(Notify::Waker(old)) = self.operation_mut(id).notify.replace(notify) {
            self.fired.push_back((Notify::DropWaker(old), Ok(())));
        }
    }

    /// Lets a running operation free its own slot when it ends.
    #[cold]
    pub fn abandon(&mut self, id: OperationId) {
        self.set_notify(id, Notify::Release(Box::new(())));
    }

    #[inline]
    pub(super) fn finish(&mut self, id: OperationId, outcome: Result<()>) {
        let operation = &mut self.operations[id.0 as usize];
        self.running.remove(id, operation);
        operation.state =
            outcome.as_ref().map_or_else(|e| State::Failed(e.clone()), |()| State::Succeeded);
        if let Some(notify) = operation.notify.take() {
            let is_detached = matches!(notify, Notify::Release(_));
            self.fired.push_back((notify, outcome));
            if is_detached {
                self.release(id);
            }
        }
    }

    /// Frees the slot of an operation that is not running.
    #[inline(always)]
    pub fn release(&mut self, id: OperationId) {
        let operation = &mut *self.operations[id.0 as usize];
        let team = operation.team;
        // A recipe has no custom operation.
        if operation.was_offloaded || operation.recipe.is_none() {
            self.release_extras(id);
        }
        let operation = self.operation_mut(id);
        operation.state = State::Free;
        if std::mem::take(&mut operation.is_kept) {
            // On top it would bury the slot with the large scratch, and the next call make another.
            self.spare_operations.push(id);
        } else {
            self.free_operations.push(id);
        }
        self.release_team(team);
    }

    #[inline(never)]
    fn release_extras(&mut self, id: OperationId) {
        if std::mem::take(&mut self.operation_mut(id).was_offloaded)
            && let Some(held) = self.accelerator().release(id)
        {
            self.fired.push_back((Notify::Release(held), Ok(())));
        }
        // A custom operation's destructor is the user's code, so it runs outside the lock.
        let reducer = &mut self.operation_mut(id).job.reducer;
        if let Some(custom) = reducer.take_if(|it| matches!(it.op(), crate::Op::Custom(_))) {
            self.fired.push_back((Notify::DropReducer(custom), Ok(())));
        }
    }
}
