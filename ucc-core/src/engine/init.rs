//! Turns a call into a task: from the call cache, or by validation, selection and the plan cache.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ucc_base::{ErrorKind, Reducer, Result, logging};
use ucc_plan::{Area, Capacity};
use ucc_proto::signature::Signature;

use super::call_cache::CachedCall;
use super::numbering::Series;
use super::tasks::{Role, Task};
use super::teams::TeamState;
use super::{Engine, TeamSlot};
use crate::accelerator::TaskId;
use crate::call::{Call, Direction, Memory, Transfer, validate};
use crate::exec::{CompiledPlan, PlanKey};
use crate::locate::Located;
use crate::members::TeamMembers;
use crate::route::Route;
use crate::select::Selector;

impl Engine {
    #[inline(always)]
    pub fn init(&mut self, slot: TeamSlot, call: &Call, device: Located) -> Result<TaskId> {
        let (id, room) = (self.tasks.next_free(), self.tasks.check_room());
        let (team, task) = (&mut self.teams[slot], &mut self.tasks[id]);
        let job = &mut task.job;
        job.team_id = team.id;
        job.bases[Area::Src as usize] = call.src.base;
        job.bases[Area::Dst as usize] = call.dst.base;
        task.role = if call.is_blocking { Role::Blocking } else { Role::Plain };
        task.timer.timeout = call.timeout.or(self.default_timeout);

        let cached = team.call_cache.find(call).filter(|cached| {
            matches!(device, Ok(None))
                && cached.matches([&call.src, &call.dst], &team.members, &mut job.blocks)
        });
        let call_cache = &mut self.fast_paths.call_cache;
        let prepared = if let Some(cached) = cached {
            call_cache.hits += 1;
            let is_loaded = task.cached_call.as_ref().is_some_and(|it| Rc::ptr_eq(it, cached));
            if is_loaded { Ok(()) } else { load_cached(task, cached) }
        } else {
            prepare(team, task, device, &self.selector, call, call_cache.is_on)
        };
        if let Err(error) = room.and(prepared) {
            if !(call.has_fallback && error.kind() == ErrorKind::NotSupported) {
                let mut series = team.calls.add(call.tag, Signature::REFUSED);
                team.calls.refuse(&mut series);
            }
            task.cached_call = None;
            return Err(self.refuse(slot, error));
        }
        task.series = team.calls.add(call.tag, task.job.signature);
        team.add_user();
        self.tasks.claim(id, slot);
        self.trace(id);
        Ok(id)
    }

    /// Makes one task, of one round, from a group of sends and receives.
    pub fn init_transfers(
        &mut self,
        slot: TeamSlot,
        transfers: &[Transfer],
        timeout: Option<Duration>,
        device: Located,
    ) -> Result<TaskId> {
        self.tasks.check_room()?;
        let size = self.teams[slot].members.peers.len();
        transfers.iter().try_for_each(|transfer| validate::check_transfer(transfer, size))?;
        let device = device.map_err(|cause| self.refuse(slot, cause))?;
        let id = self.claim_uncached(slot);
        let (team, task) = (&self.teams[slot], &mut self.tasks[id]);
        task.job.set_transfers(transfers, &team.members);
        (task.job.team_id, task.series, task.device) = (team.id, Series::Transfers, device);
        let sends = transfers.iter().any(|transfer| transfer.direction == Direction::Send);
        task.role = if sends { Role::Plain } else { Role::Receiver };
        task.timer.timeout = timeout.or(self.default_timeout);
        Ok(id)
    }

    /// Takes a slot for a job that the caller sets up.
    pub(super) fn claim_uncached(&mut self, slot: TeamSlot) -> TaskId {
        let id = self.tasks.next_free();
        self.teams[slot].add_user();
        self.tasks.claim(id, slot);
        self.tasks[id].cached_call = None;
        id
    }

    pub(super) fn members_of(&self, id: TaskId) -> &Arc<TeamMembers> {
        &self.teams[self.tasks[id].team()].members
    }

    /// How a task runs.
    pub fn route(&self, id: TaskId) -> Route {
        let (task, members) = (&self.tasks[id], self.members_of(id));
        let (layer, algorithm) = task.job.compiled().names();
        let (transports, staging) = (members.packet_transports(), Default::default());
        let mut route = Route { layer, algorithm, transports, flow: None, staging };
        if task.device.is_some() || task.was_offloaded {
            self.accelerator().describe(id, task.job.signature.collective(), members, &mut route);
        }
        route
    }

    /// Logs a task's route, if calls are traced.
    #[inline(always)]
    pub fn trace(&self, id: TaskId) {
        if self.traces {
            self.log_route(id);
        }
    }

    #[cold]
    fn log_route(&self, id: TaskId) {
        let (rank, size) = (self.members_of(id).rank, self.members_of(id).peers.len());
        let (call, route) = (self.tasks[id].job.signature, self.route(id));
        logging::defer!(target: logging::TRACE_TARGET, Info, "rank {rank} of {size}: {call}: {route}");
    }
}

#[inline(never)]
fn load_cached(task: &mut Task, cached: &Rc<CachedCall>) -> Result<()> {
    cached.load(&mut task.job);
    (task.device, task.cached_call) = (None, Some(Rc::clone(cached)));
    task.provide_scratch()
}

/// Validates a call that is not in the call cache, and finds its reducer and plan.
#[inline(never)]
fn prepare(
    team: &mut TeamState,
    task: &mut Task,
    device: Located,
    selector: &Selector,
    call: &Call,
    may_cache: bool,
) -> Result<()> {
    task.cached_call = None;
    let (job, members) = (&mut task.job, &team.members);
    let checked = validate::check(call, members.rank, members.peers.len(), &mut job.blocks)?;
    task.device = device?;
    let on_device = task.device.is_some()
        || checked.uses_src && call.src.memory == Memory::Device
        || checked.uses_dst && call.dst.memory == Memory::Device;
    let op = call.collective.reduces().then_some(&call.op);
    let reducer = op.map(|op| Reducer::new(checked.datatype, op)).transpose()?;

    let key = PlanKey::new(checked.shape, checked.selection_bytes, on_device, op);
    let compiled = team.plans.get_or_compile(key, || {
        let sides = match call.collective.is_vector() {
            true => [job.blocks.src.len(), job.blocks.dst.len()].map(Capacity::Blocks),
            false => checked.bytes(call).map(Capacity::Bytes),
        };
        CompiledPlan::new(key, op, sides, members, selector)
    })?;
    job.set_plan(compiled);
    job.signature =
        op.map_or(compiled.signature, |op| compiled.signature.with_reduction(op, checked.datatype));
    job.reducer = reducer;

    // A call that is in place only because its pointers are equal says nothing about others.
    if may_cache && !on_device && (call.in_place || !checked.shape.in_place) {
        task.cached_call = team.call_cache.add(call, checked.bytes(call), job);
    }
    if task.device.is_none() { task.provide_scratch() } else { Ok(()) }
}
