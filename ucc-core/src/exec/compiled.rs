//! A plan that is ready to run, and a team's cache of them.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;
use ucc_base::{Error, Op, Reducer, Result};
use ucc_plan::{
    Area, Capacity, Lane, Length, Message, Plan, Repeat, Round, Shape, Span, Stage, Start,
};
use ucc_proto::signature::Signature;

use super::inline::InlineProgram;
use super::pattern::Traffic;
use super::program::Program;
use crate::accelerator::SharedPlan;
use crate::call::{Direction, Transfer};
use crate::members::TeamMembers;
use crate::select::{Choice, Query, Selector};

/// A team that goes through more shapes than this starts its cache afresh.
const CACHED_PLANS: usize = 512;
/// About a microsecond: the time in which ranks that call together hear from each other.
const EAGER_SPINS: u32 = 160;

/// All that a compiled plan depends on, apart from its team.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PlanKey {
    shape: Shape,
    selection_bytes: usize,
    on_device: bool,
    has_inline_op: bool,
    accumulates: bool,
}

impl PlanKey {
    /// `reducer` is that of a collective that reduces.
    #[inline(always)]
    pub fn new(
        shape: Shape,
        selection_bytes: usize,
        on_device: bool,
        reducer: Option<&Reducer>,
    ) -> Self {
        let has_inline_op = InlineProgram::supports(reducer.map(Reducer::op));
        let accumulates = reducer.is_some_and(Reducer::accumulates);
        Self { shape, selection_bytes, on_device, has_inline_op, accumulates }
    }
}

/// A plan with its programs, and the choice that led to it.
#[derive(Default)]
pub(crate) struct CompiledPlan {
    pub(super) plan: Plan,
    pub(super) program: Program,
    pub(super) inline: Option<InlineProgram>,
    /// How often a receive looks for its packet before it is posted.
    pub(super) spins: u32,
    pub signature: Signature,
    /// `None` for a group of transfers.
    origin: Option<(Shape, Choice)>,
    /// The accelerator's copy, made when it is first needed.
    shared: OnceCell<Arc<SharedPlan>>,
}

impl CompiledPlan {
    /// Selects an algorithm, and checks its plan against the buffers that validation has found.
    #[inline(never)]
    pub fn new(
        PlanKey { shape, selection_bytes: bytes, on_device, accumulates, .. }: PlanKey,
        op: Option<&Op>,
        sides: [Capacity; 2],
        members: &TeamMembers,
        selector: &Selector,
    ) -> Result<Self> {
        let topology = &members.topology;
        let transports = &match on_device || topology.accelerated {
            true => members.transports(),
            false => members.packet_transports(),
        };
        let query = Query { shape: &shape, bytes, on_device, topology, transports };
        let choice = selector.select(&query)?;
        let plan = choice.algorithm.plan(&shape, topology, members.rank, &choice.params);
        plan.check_bounds(sides, members.rank).map_err(|span| {
            let (name, collective) = (choice.algorithm.name, shape.collective);
            Error::invalid(format!("the {name} {collective} has a bug: {span:?} is out of bounds"))
        })?;
        let mut program = Program::default();
        let traffic = Traffic::of(shape.collective, topology);
        program.compile(&plan, accumulates, &members.peers, traffic);
        Ok(Self {
            inline: InlineProgram::new(&program, op).filter(|_| !on_device),
            spins: if members.routes.may_spin { EAGER_SPINS } else { 0 },
            signature: Signature::new(&shape, choice.id),
            origin: Some((shape, choice)),
            shared: OnceCell::new(),
            plan,
            program,
        })
    }

    /// Makes `this` one round of transfers. It never spins: receives are often posted long before
    /// their sends.
    pub(super) fn set_transfers(
        this: &mut Rc<Self>,
        transfers: &[Transfer],
        members: &TeamMembers,
    ) {
        if Rc::get_mut(this).is_none_or(|this| this.signature != Signature::TRANSFER) {
            let stage = Stage { rounds: vec![Round::default()], repeat: Repeat::Once };
            let plan = Plan { lanes: vec![Lane { stages: vec![stage] }], scratch_bytes: 0 };
            *this = Rc::new(Self { plan, signature: Signature::TRANSFER, ..Self::default() });
        }
        let this = Rc::get_mut(this).expect("it has just been made unique");
        this.shared.take();
        let round = &mut this.plan.lanes[0].stages[0].rounds[0];
        round.sends.clear();
        round.recvs.clear();
        for &Transfer { direction, peer, tag, data, bytes, .. } in transfers {
            let (area, messages) = match direction {
                Direction::Send => (Area::Src, &mut round.sends),
                Direction::Recv => (Area::Dst, &mut round.recvs),
            };
            // The bases are null, so an offset is an address.
            let (start, length) = (Start::At(data.expose_provenance()), Length::Bytes(bytes));
            messages.push(Message { peer, tag, span: Span { area, start, length } });
        }
        let traffic = Traffic::of_transfers(&members.topology);
        this.program.compile(&this.plan, false, &members.peers, traffic);
    }

    /// The sends and then the receives of a group of transfers, each with whether it is a send.
    #[inline]
    pub fn transfers(&self) -> impl Iterator<Item = (bool, &Message)> {
        let round = self.origin.is_none().then(|| &self.plan.lanes[0].stages[0].rounds[0]);
        let (sends, recvs) = round.map_or((&[][..], &[][..]), |it| (&it.sends, &it.recvs));
        sends.iter().map(|it| (true, it)).chain(recvs.iter().map(|it| (false, it)))
    }

    /// The scratch of a run on the host.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.program.scratch_bytes
    }

    /// Whether it starts with steps that can run inline.
    pub fn is_short(&self) -> bool {
        self.inline.is_some()
    }

    /// The names of its layer and its algorithm.
    pub fn names(&self) -> (&'static str, &'static str) {
        self.origin.map_or(("basic", "direct"), |(_, it)| (it.layer, it.algorithm.name))
    }

    /// The copy for the accelerator.
    pub fn share(&self, members: &Arc<TeamMembers>) -> Arc<SharedPlan> {
        let share = || {
            let (origin, team) = (self.origin, Arc::clone(members));
            let compare = move || {
                origin.is_some_and(|(shape, choice)| {
                    ucc_plan::rounds_are_aligned(shape, team.peers.len(), |shape, rank| {
                        choice.algorithm.plan(shape, &team.topology, rank, &choice.params)
                    })
                })
            };
            let rounds_are_aligned = LazyLock::new(Box::new(compare) as _);
            Arc::new(SharedPlan { plan: self.plan.clone(), rounds_are_aligned })
        };
        Arc::clone(self.shared.get_or_init(share))
    }
}

#[derive(Default)]
pub(crate) struct PlanCache {
    plans: FxHashMap<PlanKey, Rc<CompiledPlan>>,
    /// Spares the hash for repeated calls that the call cache does not take, such as allgatherv.
    last: Option<(PlanKey, Rc<CompiledPlan>)>,
}

impl PlanCache {
    #[inline(always)]
    pub fn get_or_compile(
        &mut self,
        key: PlanKey,
        compile: impl FnOnce() -> Result<CompiledPlan>,
    ) -> Result<&Rc<CompiledPlan>> {
        if self.last.as_ref().is_none_or(|last| last.0 != key) {
            if !self.plans.contains_key(&key) {
                if self.plans.len() == CACHED_PLANS {
                    self.plans.clear();
                }
                self.plans.insert(key, Rc::new(compile()?));
            }
            self.last = Some((key, Rc::clone(&self.plans[&key])));
        }
        Ok(&self.last.as_ref().expect("it has just been set").1)
    }
}
