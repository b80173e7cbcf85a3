//! Sets a free task up for a call: from the call cache, or by validation, selection and the plan
//! cache.

use std::rc::Rc;

use ucc_base::{Reducer, Result};
use ucc_plan::Capacity;
use ucc_proto::transport::PeerId;

use super::{Role, Task};
use crate::accelerator::DeviceId;
use crate::call::{Call, Direction, Memory, Transfer, validate};
use crate::engine::call_cache::CachedCall;
use crate::engine::fast_paths::FastPath;
use crate::engine::numbering::Series;
use crate::engine::teams::{TeamSlot, TeamState};
use crate::exec::{CompiledPlan, PlanKey};
use crate::locate::Located;
use crate::select::Selector;

impl Task {
    /// After `Ok`, the call has its place in the team's order.
    #[inline(always)]
    pub(in crate::engine) fn set_call(
        &mut self,
        (slot, team): (TeamSlot, &mut TeamState),
        call: &Call,
        device: Located,
        selector: &Selector,
        call_cache: &mut FastPath,
    ) -> Result<()> {
        self.job.bind([call.src.base, call.dst.base]);
        let cached = team.cached_call(call).filter(|cached| {
            matches!(device, Ok(None))
                && cached.matches([&call.src, &call.dst], team.members(), self.job.blocks_mut())
        });
        if let Some(cached) = cached {
            call_cache.hits += 1;
            if !self.cached_call.as_ref().is_some_and(|it| Rc::ptr_eq(it, cached)) {
                self.load_cached(cached).inspect_err(|_| self.cached_call = None)?;
            }
        } else {
            self.prepare(team, device, selector, call, call_cache.is_on)
                .inspect_err(|_| self.cached_call = None)?;
        }
        self.series = team.calls().add(call.tag, self.job.signature());
        self.join(slot, team, if call.is_blocking { Role::Blocking } else { Role::Plain });
        Ok(())
    }

    /// Makes it one round of sends and receives.
    pub(in crate::engine) fn set_transfers(
        &mut self,
        (slot, team): (TeamSlot, &mut TeamState),
        transfers: &[Transfer],
        device: Option<DeviceId>,
    ) {
        self.job.set_transfers(transfers, team.members());
        (self.cached_call, self.series, self.device) = (None, Series::Transfers, device);
        let sends = transfers.iter().any(|transfer| transfer.direction == Direction::Send);
        self.join(slot, team, if sends { Role::Plain } else { Role::Receiver });
    }

    /// See [`Job::open_receive`](crate::exec::Job::open_receive).
    pub(in crate::engine) fn open_receive(&mut self, senders: Option<&[PeerId]>) {
        self.job.open_receive(senders);
    }

    /// Makes it a copy of `original` for a graph.
    pub(in crate::engine) fn set_fork(&mut self, original: &Self, team: &mut TeamState) {
        (self.job, self.cached_call, self.was_offloaded) = (original.job.clone(), None, true);
        self.timer.set_timeout(original.timer.timeout());
        self.join(original.team, team, Role::Plain);
    }

    #[inline(always)]
    fn join(&mut self, slot: TeamSlot, team: &mut TeamState, role: Role) {
        (self.team, self.role) = (slot, role);
        self.job.set_team(team.id());
        team.add_user();
    }

    #[inline(never)]
    fn load_cached(&mut self, cached: &Rc<CachedCall>) -> Result<()> {
        cached.load(&mut self.job);
        (self.device, self.cached_call) = (None, Some(Rc::clone(cached)));
        self.provide_scratch()
    }

    /// Validates a call that is not in the call cache, and finds its reducer and plan.
    #[inline(never)]
    fn prepare(
        &mut self,
        team: &mut TeamState,
        device: Located,
        selector: &Selector,
        call: &Call,
        may_cache: bool,
    ) -> Result<()> {
        self.cached_call = None;
        let (job, members) = (&mut self.job, team.members());
        let mut checked =
            validate::check(call, members.rank, members.peers.len(), job.blocks_mut())?;
        self.device = device?;
        let on_device = self.device.is_some()
            || checked.uses_src && call.src.memory == Memory::Device
            || checked.uses_dst && call.dst.memory == Memory::Device;
        let op = call.collective.reduces().then_some(&call.op);
        let reducer = op.map(|op| Reducer::new(checked.datatype, op)).transpose()?;
        if let Some(reducer) = &reducer {
            checked.shape.accumulation = selector.accumulation(reducer, &members.topology);
        }

        let key = PlanKey::new(checked.shape, checked.selection_bytes, on_device, reducer.as_ref());
        let compiled = team.plan(key, |members| {
            let sides = match call.collective.is_vector() {
                true => [job.blocks().src.len(), job.blocks().dst.len()].map(Capacity::Blocks),
                false => checked.bytes(call).map(Capacity::Bytes),
            };
            CompiledPlan::new(key, op, sides, members, selector)
        })?;
        let plain = compiled.signature.with_longer_receives(call.allows_longer_receives());
        job.load(
            compiled,
            op.map_or(plain, |op| plain.with_reduction(op, checked.datatype)),
            reducer,
        );

        // A call that is in place only because its pointers are equal says nothing about others.
        if may_cache && !on_device && (call.in_place || !checked.shape.in_place) {
            self.cached_call = team.cache_call(call, checked.bytes(call), job);
        }
        if self.device.is_none() { self.provide_scratch() } else { Ok(()) }
    }
}
