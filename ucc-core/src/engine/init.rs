//! Turns a call into an operation: validation, selection and the plan cache.

use std::rc::Rc;
use std::time::Duration;

use ucc_plan::{Area, Lane, Length, Message, Repeat, Round, Span, Stage, Start};

use super::numbering::TRANSFER_CALL;
use super::operation::{Operation, Planned};
use super::pattern::Traffic;
use super::program::Program;
use super::recipes::{Arguments, Recipe};
use super::sprint::Sprint;
use super::teams::{PlanKey, TeamState};
use super::{Engine, OperationId, TeamSlot};
use crate::call::{Buffer, Call, Direction, Elements, Memory, Transfer};
use crate::locate::Located;
use crate::select::{Query, Selector};
use crate::signature::Signature;
use crate::{Collective, Error, ErrorKind, Op, Reducer, Result, Route, logging, validate};

/// A team that goes through more shapes than this starts its cache afresh.
const CACHED_PLANS: usize = 512;
/// About a microsecond: the time in which ranks that call together hear from each other.
const EXPRESS_SPINS: u32 = 160;

impl Engine {
    #[inline(always)]
    pub fn init(&mut self, slot: TeamSlot, call: &Call, device: Located) -> Result<OperationId> {
        let (id, room) = (self.next_free(), self.check_room());
        let team = self.teams[slot.0].as_mut().expect("a team outlives its users");
        let operation = &mut *self.operations[id.0 as usize];
        let job = &mut operation.job;
        (job.team_id, job.call) = (team.id, team.calls.next(call.tag));
        job.bases[Area::Src as usize] = call.src.base;
        job.bases[Area::Dst as usize] = call.dst.base;
        operation.is_blocking = call.is_blocking;
        operation.timeout = call.timeout.or(self.default_timeout);

        let (sides, blocks) = ([&call.src, &call.dst], &mut job.blocks);
        let recipe = team.recipes.find(call);
        let prepared = match recipe
            .filter(|it| matches!(device, Ok(None)) && it.serves(sides, &team.roster, blocks))
        {
            Some(recipe) if operation.recipe.as_ref().is_some_and(|it| Rc::ptr_eq(it, recipe)) => {
                Ok(())
            }
            Some(recipe) => follow(operation, recipe),
            None => prepare(team, operation, device, &self.selector, call),
        };
        if let Err(error) = room.and(prepared) {
            // A refused call keeps its number. If other ranks accept theirs, they then get an
            // error, and not the data of this rank's next call.
            if call.has_fallback && call.tag.is_none() && error.kind() == ErrorKind::NotSupported {
                team.calls.take_back(operation.job.call);
            } else {
                team.calls.remember_refusal(operation.job.call);
            }
            operation.recipe = None;
            return Err(self.refuse(slot, error));
        }
        team.calls.remember(operation.job.call, operation.job.signature);
        operation.claim(slot, team, &mut self.free_operations);
        if self.traces {
            self.trace(id);
        }
        Ok(id)
    }

    /// Makes one operation, of one round, from a group of sends and receives.
    pub fn init_transfers(
        &mut self,
        slot: TeamSlot,
        transfers: &[Transfer],
        timeout: Option<Duration>,
        device: Located,
    ) -> Result<OperationId> {
        self.check_room()?;
        let id = self.next_free();
        let team = self.teams[slot.0].as_ref().expect("a team outlives its users");
        let team_id = team.id;
        transfers.iter().try_for_each(|it| check_transfer(it, team.roster.peers.len()))?;
        let device = match device {
            Ok(device) => device,
            Err(cause) => return Err(self.refuse(slot, cause)),
        };
        let timeout = timeout.or(self.default_timeout);
        let operation = &mut *self.operations[id.0 as usize];
        let job = &mut operation.job;
        if let Some(spare) = job.spare_transfers.take() {
            job.planned = spare;
        }
        let planned = own_plan(&mut job.planned);
        planned.shared.take();
        let round = &mut planned.plan.lanes[0].stages[0].rounds[0];
        round.sends.clear();
        round.recvs.clear();
        for transfer in transfers {
            let is_send = transfer.direction == Direction::Send;
            // The bases are null, so an offset is an address.
            let start = Start::At(transfer.data.expose_provenance());
            let area = if is_send { Area::Src } else { Area::Dst };
            let span = Span { area, start, length: Length::Bytes(transfer.bytes) };
            let steps = if is_send { &mut round.sends } else { &mut round.recvs };
            steps.push(Message { peer: transfer.peer, tag: transfer.tag, span });
        }
        planned.program.compile(
            &planned.plan,
            &team.roster.peers,
            Traffic::of_transfers(&team.roster.topology),
        );
        (job.team_id, job.call, job.signature) = (team_id, TRANSFER_CALL, Signature::TRANSFER);
        job.bases = [std::ptr::null_mut(); 3];
        operation.device = device;
        operation.is_blocking = false;
        // Receives are often posted long before their sends.
        (operation.spins, operation.may_sprint) = (0, false);
        operation.timeout = timeout;
        self.claim(id, slot);
        Ok(id)
    }

    /// How an operation runs.
    pub fn route(&self, id: OperationId) -> Route {
        let operation = self.operation(id);
        let planned = &operation.job.planned;
        let members = &self.team(operation.team).roster;
        let transports = members.packet_transports();
        let Planned { layer, algorithm, .. } = **planned;
        let mut route =
            Route { layer, algorithm, transports, flow: None, staging: Default::default() };
        if operation.device.is_some() || operation.was_offloaded {
            let collective = operation.job.signature.collective();
            self.accelerator().describe(id, collective, members, &mut route);
        }
        route
    }

    #[cold]
    pub fn trace(&self, id: OperationId) {
        if !self.traces {
            return;
        }
        let operation = self.operation(id);
        let roster = &self.team(operation.team).roster;
        let (rank, size) = (roster.rank, roster.peers.len());
        let (call, route) = (operation.job.signature, self.route(id));
        logging::defer!(target: logging::TRACE_TARGET, Info, "rank {rank} of {size}: {call}: {route}");
    }
}

/// Sets a slot up for a recipe.
#[inline(never)]
fn follow(operation: &mut Operation, recipe: &Rc<Recipe>) -> Result<()> {
    let job = &mut operation.job;
    job.set_plan(&recipe.planned);
    job.signature = recipe.signature;
    job.reducer.clone_from(&recipe.reducer);
    (operation.device, operation.recipe) = (None, Some(Rc::clone(recipe)));
    (operation.may_sprint, operation.spins) = (recipe.may_sprint, recipe.spins);
    operation.lend_scratch()
}

/// Validates a call that no recipe covers, and finds its device, reducer and plan.
#[inline(never)]
fn prepare(
    team: &mut TeamState,
    operation: &mut Operation,
    device: Located,
    selector: &Selector,
    call: &Call,
) -> Result<()> {
    operation.recipe = None;
    operation.spins = if team.roster.topology.crowded { 0 } else { EXPRESS_SPINS };
    let job = &mut operation.job;
    let checked =
        validate::check(call, team.roster.rank, team.roster.peers.len(), &mut job.blocks)?;
    let is_vector = call.collective.is_vector();
    operation.device = device?;
    let on_device = operation.device.is_some()
        || checked.uses_src && call.src.memory == Memory::Device
        || checked.uses_dst && call.dst.memory == Memory::Device;
    let reduces = call.collective.reduces();
    let reducer = if reduces { Some(Reducer::new(checked.datatype, &call.op)?) } else { None };

    let key = PlanKey { shape: checked.shape, selection_bytes: checked.selection_bytes, on_device };
    job.set_plan(match &team.last_plan {
        Some((last, planned)) if *last == key => planned,
        _ => team.plan_for(key, selector)?,
    });
    (job.signature, job.reducer) = (job.planned.signature, reducer);
    if reduces {
        job.signature = job.signature.with_reduction(&call.op, checked.datatype);
    }
    let is_plain = !reduces || !matches!(call.op, Op::Avg | Op::Custom(_));
    operation.may_sprint = operation.device.is_none() && is_plain && !job.planned.sprint.is_empty();

    // A call that is in place only because its pointers are equal says nothing about others.
    let is_typical = !on_device && (call.in_place || !checked.shape.in_place);
    if let Some(arguments) = Arguments::of(call).filter(|_| {
        is_typical && (!is_vector || call.collective == Collective::Alltoallv && !call.in_place)
    }) {
        let bytes = |is_used, buffer: &Buffer| match buffer.elements {
            Elements::Count(count) if is_used => count * buffer.datatype.bytes(),
            _ => 0,
        };
        let recipe = Recipe {
            arguments,
            bytes: [bytes(checked.uses_src, &call.src), bytes(checked.uses_dst, &call.dst)],
            datatypes: [call.src.datatype, call.dst.datatype],
            planned: Rc::clone(&job.planned),
            signature: job.signature,
            reducer: job.reducer.clone(),
            may_sprint: operation.may_sprint,
            spins: operation.spins,
        };
        if recipe.admits([call.src.base, call.dst.base]) {
            team.recipes.add(Rc::clone(operation.recipe.insert(Rc::new(recipe))));
        }
    }
    if operation.device.is_none() { operation.lend_scratch() } else { Ok(()) }
}

impl TeamState {
    #[inline(never)]
    fn plan_for(&mut self, key: PlanKey, selector: &Selector) -> Result<&Rc<Planned>> {
        let planned = match self.plans.get(&key) {
            Some(planned) => Rc::clone(planned),
            None => {
                let roster = &self.roster;
                let choice = selector.select(&Query {
                    shape: &key.shape,
                    bytes: key.selection_bytes,
                    on_device: key.on_device,
                    topology: &roster.topology,
                    transports: &if key.on_device || roster.topology.accelerated {
                        roster.transports()
                    } else {
                        roster.packet_transports()
                    },
                })?;
                let plan =
                    choice.algorithm.plan(&key.shape, &roster.topology, roster.rank, &choice.knobs);
                let mut program = Program::default();
                program.compile(
                    &plan,
                    &roster.peers,
                    Traffic::of(key.shape.collective, &roster.topology),
                );
                let planned = Rc::new(Planned {
                    origin: Some((key.shape, choice.algorithm, choice.knobs)),
                    shared: Default::default(),
                    sprint: Sprint::new(&program),
                    plan,
                    program,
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

/// The plan of the slot's last group of transfers, or a new one of one round.
fn own_plan(planned: &mut Rc<Planned>) -> &mut Planned {
    if Rc::get_mut(planned).is_none_or(|planned| planned.signature != Signature::TRANSFER) {
        let stage = Stage { rounds: vec![Round::default()], repeat: Repeat::Once };
        let plan = ucc_plan::Plan { lanes: vec![Lane { stages: vec![stage] }], scratch_bytes: 0 };
        let signature = Signature::TRANSFER;
        let (layer, algorithm) = ("basic", "direct");
        *planned = Rc::new(Planned { plan, signature, layer, algorithm, ..Planned::default() });
    }
    Rc::get_mut(planned).expect("it has just been made unique")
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
