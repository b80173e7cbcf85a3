//! Runs plans on device memory.
//!
//! A plain post ([`plain`]) is driven by the host round by round. A stream-ordered post
//! ([`ordered`]) settles every message with its peer first, and then enqueues the whole plan. Both
//! read a peer's memory in place where they can, and otherwise stage it.

mod lender;
mod lockstep;
mod ordered;
mod pieces;
mod plain;
mod pool;
mod queue;
mod station;
mod steps;
mod supplies;
mod words;
mod work;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use ucc_plan::{Collective, Extent};

pub(super) use lockstep::Lockstep;
pub(crate) use ordered::post_on;

use super::operation::Operation;
use super::{Engine, OperationId, TeamSlot};
use crate::device::{DeviceDriver, DeviceId, Flow, Presence, Space};
use crate::endpoint::{Completion, Token};
use crate::roster::Roster;
use crate::transport::{Caller, Counters};
use crate::{Buffer, Error, ErrorKind, Memory, Result, Route, Staging};
use station::Fleet;

/// Marks the [`Token::lane`] of a step of this module.
pub(super) const DEVICE_LANE: u32 = 1 << 31;
/// The lane of a stream-ordered post, which has only one.
const STREAM_LANE: u32 = !DEVICE_LANE;

fn token(id: OperationId, lane: u32, step: usize) -> Token {
    Token { task: id.0, lane: DEVICE_LANE | lane, step: step as u32 }
}

/// The engine's state for devices.
pub(crate) struct Devices {
    fleet: Option<Arc<Fleet>>,
    /// Whether memory of unknown kind could be a device's.
    may_find_memory: bool,
    /// The running plain posts.
    plain: VecDeque<OperationId>,
    /// The operations that have had a program since they were made, by team.
    programs: BTreeSet<(u64, OperationId)>,
    /// The programs that are on a stream or in a graph.
    ordered: Vec<OperationId>,
    /// False on the thread that serves streams, which a driver call could block behind them.
    may_call_driver: bool,
    /// What was read in place.
    counters: Counters,
}

/// What an operation has once it has run on a device. It stays with the slot.
#[derive(Default)]
pub(super) struct DeviceState {
    plain: plain::Plain,
    tally: ordered::Tally,
    program: Option<ordered::Program>,
    /// Set from the first run of a request on.
    staging: Option<Staging>,
}

impl Devices {
    pub fn new(driver: Option<Arc<dyn DeviceDriver>>) -> Self {
        Self {
            may_find_memory: driver.as_ref().is_some_and(|it| it.presence() != Presence::Absent),
            fleet: driver.map(|driver| Arc::new(Fleet::new(driver))),
            plain: VecDeque::new(),
            programs: BTreeSet::new(),
            ordered: Vec::new(),
            may_call_driver: true,
            counters: Counters::default(),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !(self.plain.is_empty() && self.ordered.is_empty())
    }

    /// The name and counters of reading in place, once that has happened.
    pub fn counters(&self) -> Option<(&'static str, Counters)> {
        let fleet = self.fleet.as_ref().filter(|_| self.counters != Counters::default())?;
        Some((fleet.driver.name(), self.counters))
    }

    /// The operations that must hear of their team's failure even if they are not running.
    pub(super) fn programs_of(&self, team: u64) -> impl Iterator<Item = OperationId> {
        let all = (team, OperationId(0))..=(team, OperationId(u32::MAX));
        self.programs.range(all).map(|&(_, id)| id)
    }

    fn count(&mut self, moved: Counters) {
        self.counters.messages_sent += moved.messages_sent;
        self.counters.bytes_sent += moved.bytes_sent;
        self.counters.messages_received += moved.messages_received;
        self.counters.bytes_received += moved.bytes_received;
    }

    fn fleet(&self) -> Result<Arc<Fleet>> {
        let missing = || Error::new(ErrorKind::NotSupported, "this context has no GPU component");
        self.fleet.clone().ok_or_else(missing)
    }

    #[inline(always)]
    fn is_host(&self, declared: Memory) -> bool {
        declared == Memory::Host || declared == Memory::Unknown && !self.may_find_memory
    }

    /// The device that holds one side of a call, whose blocks are given if it has any.
    #[inline]
    pub fn holder(&self, buffer: &Buffer, blocks: Option<&[Extent]>) -> Result<Option<DeviceId>> {
        if self.is_host(buffer.memory) {
            return Ok(None);
        }
        self.find_holder(buffer, blocks)
    }

    #[inline(never)]
    fn find_holder(&self, buffer: &Buffer, blocks: Option<&[Extent]>) -> Result<Option<DeviceId>> {
        let Some(blocks) = blocks else {
            let is_empty = matches!(buffer.elements, crate::Elements::Count(0));
            return if is_empty { Ok(None) } else { self.holder_at(buffer.base, buffer.memory) };
        };
        // Displacements from null are addresses, perhaps of different kinds of memory.
        let looks = if buffer.base.is_null() { usize::MAX } else { 1 };
        for block in blocks.iter().filter(|block| block.bytes > 0).take(looks) {
            if let Some(id) =
                self.holder_at(buffer.base.wrapping_add(block.offset), buffer.memory)?
            {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    #[inline]
    pub fn holder_at(&self, data: *mut u8, declared: Memory) -> Result<Option<DeviceId>> {
        let fleet = self.fleet.as_ref().filter(|_| !self.is_host(declared));
        match fleet.map_or(Ok(None), |fleet| fleet.driver.locate(data as usize))? {
            Some(found) => Ok((found.space == Space::Device).then_some(found.device)),
            None if declared == Memory::Device => {
                self.fleet()?;
                let message = format!("{data:p} is declared as device memory, but no GPU knows it");
                Err(Error::new(ErrorKind::InvalidArgument, message))
            }
            None => Ok(None),
        }
    }
}

impl Fleet {
    fn flow_of(&self, operation: &Operation) -> Flow {
        match operation.job.signature.collective() {
            Some(Collective::Alltoall | Collective::Alltoallv) => self.policy.alltoall_flow,
            _ => self.policy.other_flow,
        }
    }
}

impl Roster {
    /// Whether `rank` may try to read this one's device memory in place.
    fn is_near(&self, rank: usize) -> bool {
        let shares_node = self.topology.node_of(rank) == self.topology.node_of(self.rank);
        rank == self.rank || self.routes.device.is_some() && shares_node
    }

    fn shares_process(&self, rank: usize) -> bool {
        self.processes[rank] == self.processes[self.rank]
    }
}

impl Operation {
    fn device_state(&mut self) -> &mut DeviceState {
        self.device_state.get_or_insert_default()
    }
}

impl Engine {
    #[inline]
    pub(super) fn caller(&self) -> Caller {
        if self.devices.may_call_driver { Caller::Program } else { Caller::Proxy }
    }

    /// Notes what the protocol has reported. It calls no driver.
    #[inline(never)]
    pub(super) fn device_step_done(&mut self, owner: Token, event: Completion) {
        let operation = &mut *self.operations[owner.task as usize];
        operation.stall = None;
        let (state, step) = (operation.device_state(), owner.step as usize);
        match (owner.lane & !DEVICE_LANE, event, &state.program) {
            (STREAM_LANE, Completion::Sent | Completion::Received, Some(program)) => {
                program.chore_done(step)
            }
            (STREAM_LANE, ..) => state.tally.note(event, step),
            (lane, ..) => state.plain.note(lane, event, step),
        }
    }

    /// Moves device operations on, and says whether any did move.
    #[inline(never)]
    pub(super) fn poll_devices(&mut self) -> bool {
        self.poll_programs() | (self.devices.may_call_driver && self.poll_plain_runs())
    }

    /// Tells the device operations of a failed team. Those whose device may still touch their
    /// buffers go on running until it has stopped; for an operation like that, this returns true.
    pub(super) fn winds_down(&mut self, id: OperationId, error: &Error) -> bool {
        let Some(state) = &mut self.operations[id.0 as usize].device_state else { return false };
        let plain = state.plain.fail();
        state.program.as_mut().is_some_and(|program| program.fail(error)) || plain
    }

    /// Drops what a request has held between its posts.
    #[inline(never)]
    pub(super) fn release_device_state(&mut self, id: OperationId) {
        self.devices.programs.remove(&(self.operation(id).job.team_id, id));
        let state = self.operation_mut(id).device_state();
        (state.program, state.staging) = (None, None);
    }

    /// Completes the route of an operation that runs on a device.
    pub(super) fn add_device_route(&self, operation: &Operation, route: &mut Route) {
        let staging = operation.device_state.as_ref().and_then(|state| state.staging);
        let Some(fleet) = &self.devices.fleet else { return };
        if operation.device.is_none() && staging.is_none() {
            return;
        }
        let roster = &self.team(operation.team).roster;
        route.flow = Some(fleet.flow_of(operation));
        route.staging = staging.unwrap_or_default();
        let others = (0..roster.peers.len()).filter(|&rank| rank != roster.rank);
        if others.clone().any(|rank| roster.is_near(rank)) {
            if !route.staging.through_host && others.clone().all(|rank| roster.is_near(rank)) {
                route.transports.clear();
            }
            route.transports.insert(0, fleet.driver.name());
        }
    }

    /// Records what a run has staged, and traces it if that is news.
    fn note_staging(&mut self, id: OperationId, staging: Staging) {
        let before = self.operation_mut(id).device_state().staging.replace(staging);
        if self.traces && staging != before.unwrap_or_default() {
            self.trace(id);
        }
    }

    /// Fails an operation's team for a cause on this rank's device.
    #[cold]
    fn fail_on_device(&mut self, id: OperationId, cause: &Error) {
        let operation = self.operation(id);
        let (slot, call) = (operation.team, operation.job.signature);
        let rank = self.team(slot).roster.rank;
        let error = match cause.rank() {
            Some(_) => cause.clone(),
            None => Error::at_rank(
                cause.kind(),
                rank,
                format!("{call} failed on rank {rank}'s GPU: {cause}"),
            ),
        };
        self.fail_team(slot, error);
    }

    /// Passes on why a call was refused. If that is a faulted device, this rank cannot try again, so
    /// the team fails: its peers would wait in vain.
    #[cold]
    pub(super) fn refuse(&mut self, slot: TeamSlot, cause: Error) -> Error {
        if cause.kind() != ErrorKind::Transport {
            return cause;
        }
        let rank = self.team(slot).roster.rank;
        let error =
            Error::at_rank(cause.kind(), rank, format!("rank {rank}'s GPU has failed: {cause}"));
        self.fail_team(slot, error.clone());
        error
    }

    /// Fails an operation's team because `rank` has taken its buffers back.
    #[cold]
    fn fail_revoked(&mut self, id: OperationId, rank: usize) {
        let team = self.team(self.operation(id).team);
        let (peer, team) = (team.roster.peers[rank], team.id);
        self.on_failed(peer, team, &Error::new(ErrorKind::Aborted, "it gave up the call"));
        self.settle();
    }
}
