//! Turns a call into a task, or gives a task another call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucc_base::{ErrorKind, Result, logging};
use ucc_proto::endpoint::Token;
use ucc_proto::signature::Signature;
use ucc_status::Shortage;

use super::{Bindings, Engine, TeamSlot};
use crate::accelerator::TaskId;
use crate::call::{Call, Elements, Transfer, validate};
use crate::locate::Located;
use crate::members::TeamMembers;
use crate::route::Route;

impl Engine {
    #[inline(always)]
    pub fn init(&mut self, slot: TeamSlot, call: &Call, device: Located) -> Result<TaskId> {
        let (id, room) = (self.tasks.next_free(), self.tasks.check_room());
        let (team, task) = (&mut self.teams[slot], &mut self.tasks[id]);
        task.timer_mut().set_timeout(call.timeout.or(self.default_timeout));
        let (selector, call_cache) = (&self.selector, &mut self.fast_paths.call_cache);
        if let Err(error) =
            room.and_then(|()| task.set_call((slot, team), call, device, selector, call_cache))
        {
            let is_counted = !(call.is_from_mpi && error.kind() == ErrorKind::NotSupported);
            if is_counted {
                let mut series = team.calls().add(call.tag, Signature::REFUSED);
                team.calls().refuse(&mut series);
            }
            if error.kind() == ErrorKind::NoResource && self.tasks.check_room().is_ok() {
                self.recorder.tell(&team.members().peers, Shortage::Memory);
            }
            let error = self.refuse(slot, error);
            is_counted.then(|| self.compare_unexpected(slot));
            return Err(error);
        }
        self.tasks.claim(id);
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
        let size = self.teams[slot].members().peers.len();
        transfers.iter().try_for_each(|transfer| validate::check_transfer(transfer, size))?;
        let device = device.map_err(|cause| self.refuse(slot, cause))?;
        let id = self.tasks.next_free();
        self.tasks[id].set_transfers((slot, &mut self.teams[slot]), transfers, device);
        self.tasks[id].timer_mut().set_timeout(timeout.or(self.default_timeout));
        self.tasks.claim(id);
        Ok(id)
    }

    /// Makes a task of one receive on the host, whose message may be shorter. With `is_from_any`, its
    /// peer is ignored.
    pub fn init_open_receive(
        &mut self,
        slot: TeamSlot,
        receive: Transfer,
        is_from_any: bool,
        timeout: Option<Duration>,
    ) -> Result<TaskId> {
        let id = self.init_transfers(slot, &[receive], timeout, Ok(None))?;
        self.tasks[id].open_receive(is_from_any.then_some(&self.teams[slot].members().peers));
        Ok(id)
    }

    /// The rank whose message a receive from any has taken.
    pub fn source(&self, id: TaskId) -> Option<usize> {
        let peer = self.endpoint.source(Token { task: id.0, lane: 0, step: 0 })?;
        self.members_of(id).peers.iter().position(|&member| member == peer)
    }

    /// Gives a running task a timeout that counts from now.
    pub fn restart_timeout(&mut self, id: TaskId, timeout: Duration) {
        self.tasks[id].timer_mut().restart_timeout(timeout, Instant::now());
    }

    /// See [`Request::rebind`](crate::Request::rebind). After an error nothing has changed.
    #[inline]
    pub fn rebind(
        &mut self,
        id: TaskId,
        call: Option<&Call>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let task = &mut self.tasks[id];
        call.map_or(Ok(()), |call| task.rebind(call, &mut self.callbacks))?;
        task.timer_mut().set_timeout(timeout.or(self.default_timeout));
        Ok(())
    }

    /// Says whether a task that is not running can be reused, and is short enough to gain by it.
    pub fn prepare_reuse(&mut self, id: TaskId) -> bool {
        let ([task, free], _) = self.tasks.with_next_free(id);
        self.fast_paths.request_cache.is_on && task.mark_cached(free)
    }

    /// Binds a task to a new call's buffers, and says whether it could.
    #[inline(always)]
    pub fn bind<'a>(
        &mut self,
        id: TaskId,
        bindings: Bindings,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
    ) -> bool {
        self.tasks[id].bind(bindings, blocks, &self.teams)
    }

    /// Makes a bound task its team's next untagged call.
    #[inline(always)]
    pub fn renumber(&mut self, id: TaskId) {
        self.tasks[id].renumber(&mut self.teams);
        self.fast_paths.request_cache.hits += 1;
        self.trace(id);
    }

    pub(super) fn members_of(&self, id: TaskId) -> &Arc<TeamMembers> {
        self.teams[self.tasks[id].team()].members()
    }

    /// How a task runs.
    pub fn route(&self, id: TaskId) -> Route {
        let (task, members) = (&self.tasks[id], self.members_of(id));
        let (layer, algorithm) = task.job().compiled().names();
        let (transports, staging) = (members.packet_transports(), Default::default());
        let mut route = Route { layer, algorithm, transports, flow: None, staging };
        if task.uses_accelerator() {
            self.accelerator().describe(
                id,
                task.job().signature().collective(),
                members,
                &mut route,
            );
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
        let (call, route) = (self.tasks[id].job().signature(), self.route(id));
        logging::defer!(target: logging::TRACE_TARGET, Info, "rank {rank} of {size}: {call}: {route}");
    }
}
