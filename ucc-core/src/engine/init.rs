//! Turns a call into an operation: validation, selection and the plan cache.

use std::rc::Rc;
use std::time::Duration;

use ucc_plan::{Area, Lane, Length, Message, Repeat, Round, Span, Stage, Start};

use super::operation::Planned;
use super::teams::PlanKey;
use super::{Engine, OperationId, TeamSlot};
use crate::call::{Call, Direction, Memory, Transfer};
use crate::select::Query;
use crate::signature::Signature;
use crate::{Error, ErrorKind, Reducer, Result, Route, validate};

/// Call numbers from here up carry a user's tag. Those below count the team's calls.
const TAGGED_CALLS: u32 = 1 << 31;
/// The call number of all sends and receives.
pub(super) const TRANSFER_CALL: u32 = u32::MAX;
/// The call number of the chunks that a stream has the host send.
pub(super) const STAGED_CALL: u32 = u32::MAX - 1;
/// A team that goes through more shapes than this starts its cache afresh.
const CACHED_PLANS: usize = 512;

impl Engine {
    #[inline]
    pub fn init(&mut self, slot: TeamSlot, call: &Call) -> Result<OperationId> {
        let id = self.next_free();
        let team = self.team_mut(slot);
        // A refused call takes its number too. If other ranks accept theirs, they then get an
        // error, and not the data of this rank's next call.
        let number = call.tag.map_or(team.next_call, |tag| TAGGED_CALLS | u32::from(tag));
        if call.tag.is_none() {
            team.next_call = (number + 1) % TAGGED_CALLS;
        }
        let prepared = self.prepare(id, slot, number, call);
        if call.tag.is_none() {
            self.team_mut(slot).remember(number, *prepared.as_ref().unwrap_or(&Signature::REFUSED));
        }
        prepared?;
        self.claim(id, slot);
        if self.traces {
            self.trace(id);
        }
        Ok(id)
    }

    #[inline(always)]
    fn prepare(
        &mut self,
        id: OperationId,
        slot: TeamSlot,
        number: u32,
        call: &Call,
    ) -> Result<Signature> {
        let team = self.teams[slot.0].as_mut().expect("a team outlives its users");
        let operation = &mut *self.operations[id.0 as usize];
        let job = &mut operation.job;
        let roster = &*team.roster;
        let checked = validate::check(call, roster.rank, roster.peers.len(), &mut job.blocks)?;
        let is_vector = call.collective.is_vector();
        let holder = |is_used, buffer, blocks| match is_used {
            true => self.devices.holder(buffer, is_vector.then_some(blocks)),
            false => Ok(None),
        };
        let device = holder(checked.uses_dst, &call.dst, &job.blocks.dst[..])?.or(holder(
            checked.uses_src,
            &call.src,
            &job.blocks.src[..],
        )?);
        let on_device = device.is_some()
            || checked.uses_src && call.src.memory == Memory::Device
            || checked.uses_dst && call.dst.memory == Memory::Device;
        let reduces = call.collective.reduces();
        job.reducer = if reduces { Some(Reducer::new(checked.datatype, &call.op)?) } else { None };

        let key =
            PlanKey { shape: checked.shape, selection_bytes: checked.selection_bytes, on_device };
        let planned = match &team.last_plan {
            Some((last, planned)) if *last == key => planned,
            _ => team.plan_for(key, &self.selector)?,
        };
        if !Rc::ptr_eq(&job.planned, planned) {
            let previous = std::mem::replace(&mut job.planned, Rc::clone(planned));
            if previous.signature == Signature::TRANSFER {
                job.spare_transfers = Some(previous);
            }
        }
        job.signature = job.planned.signature;
        if reduces {
            job.signature = job.signature.with_reduction(&call.op, checked.datatype);
        }
        (job.team_id, job.call) = (team.id, number);
        job.bases[Area::Src as usize] = call.src.base;
        job.bases[Area::Dst as usize] = call.dst.base;
        operation.is_blocking = call.is_blocking;
        operation.timeout = call.timeout.or(self.default_timeout);
        operation.device = device;
        if device.is_none() {
            operation.lend_scratch()?;
        }
        Ok(operation.job.signature)
    }

    /// Makes one operation, of one round, from a group of sends and receives.
    pub fn init_transfers(
        &mut self,
        slot: TeamSlot,
        transfers: &[Transfer],
        timeout: Option<Duration>,
    ) -> Result<OperationId> {
        let id = self.next_free();
        let team = self.team(slot);
        let team_id = team.id;
        let mut device = None;
        for transfer in transfers {
            check_transfer(transfer, team.roster.peers.len())?;
            if transfer.bytes > 0 {
                device = device.or(self.devices.holder_at(transfer.data, transfer.memory)?);
            }
        }
        let timeout = timeout.or(self.default_timeout);
        let operation = self.operation_mut(id);
        let job = &mut operation.job;
        if let Some(spare) = job.spare_transfers.take() {
            job.planned = spare;
        }
        let round = own_round(&mut job.planned);
        for transfer in transfers {
            let is_send = transfer.direction == Direction::Send;
            // The bases are null, so an offset is an address.
            let start = Start::At(transfer.data.expose_provenance());
            let area = if is_send { Area::Src } else { Area::Dst };
            let span = Span { area, start, length: Length::Bytes(transfer.bytes) };
            let steps = if is_send { &mut round.sends } else { &mut round.recvs };
            steps.push(Message { peer: transfer.peer, tag: transfer.tag, span });
        }
        (job.team_id, job.call, job.signature) = (team_id, TRANSFER_CALL, Signature::TRANSFER);
        job.bases = [std::ptr::null_mut(); 3];
        operation.device = device;
        operation.is_blocking = false;
        operation.timeout = timeout;
        self.claim(id, slot);
        Ok(id)
    }

    /// How an operation runs.
    pub fn route(&self, id: OperationId) -> Route {
        let operation = self.operation(id);
        let planned = &operation.job.planned;
        let transports = self.team(operation.team).roster.packet_transports();
        let Planned { layer, algorithm, .. } = **planned;
        let mut route =
            Route { layer, algorithm, transports, flow: None, staging: Default::default() };
        self.add_device_route(operation, &mut route);
        route
    }

    #[cold]
    pub(super) fn trace(&self, id: OperationId) {
        let operation = self.operation(id);
        let roster = &self.team(operation.team).roster;
        let (rank, size) = (roster.rank, roster.peers.len());
        let (call, route) = (operation.job.signature, self.route(id));
        log::info!(target: crate::logging::TRACE_TARGET, "rank {rank} of {size}: {call}: {route}");
    }
}

impl super::teams::TeamState {
    #[inline(never)]
    fn plan_for(
        &mut self,
        key: PlanKey,
        selector: &crate::select::Selector,
    ) -> Result<&Rc<Planned>> {
        let planned = match self.plans.get(&key) {
            Some(planned) => Rc::clone(planned),
            None => {
                let roster = &self.roster;
                let choice = selector.select(&Query {
                    shape: &key.shape,
                    bytes: key.selection_bytes,
                    on_device: key.on_device,
                    topology: &roster.topology,
                    transports: &roster.transports(),
                })?;
                let planned = Rc::new(Planned {
                    plan: choice.algorithm.plan(
                        &key.shape,
                        &roster.topology,
                        roster.rank,
                        &choice.knobs,
                    ),
                    signature: Signature::new(&key.shape, choice.id),
                    layer: choice.layer,
                    algorithm: choice.algorithm.name,
                });
                if self.plans.len() == CACHED_PLANS {
                    self.plans.clear();
                }
                self.plans.insert(key, Rc::clone(&planned));
                planned
            }
        };
        Ok(&self.last_plan.insert((key, planned)).1)
    }
}

/// Empties the plan of the slot's last group of transfers, or makes one.
fn own_round(planned: &mut Rc<Planned>) -> &mut Round {
    if Rc::get_mut(planned).is_none_or(|planned| planned.signature != Signature::TRANSFER) {
        let stage = Stage { rounds: vec![Round::default()], repeat: Repeat::Once };
        let plan = ucc_plan::Plan { lanes: vec![Lane { stages: vec![stage] }], scratch_bytes: 0 };
        let signature = Signature::TRANSFER;
        *planned = Rc::new(Planned { plan, signature, layer: "basic", algorithm: "direct" });
    }
    let plan = &mut Rc::get_mut(planned).expect("it has just been made unique").plan;
    let round = &mut plan.lanes[0].stages[0].rounds[0];
    round.sends.clear();
    round.recvs.clear();
    round
}

fn check_transfer(transfer: &Transfer, size: usize) -> Result<()> {
    let Transfer { peer, bytes, .. } = *transfer;
    let problem = if peer >= size {
        format!("rank {peer} is not in a team of {size}")
    } else if bytes > 0 && transfer.data.is_null() {
        format!("the buffer is null but has {bytes} bytes")
    } else {
        return Ok(());
    };
    let name = if transfer.direction == Direction::Send { "send" } else { "receive" };
    Err(Error::new(ErrorKind::InvalidArgument, format!("{name}: {problem}")))
}
