//! Reduce_scatter and reduce_scatterv. A building block writes no input block but its own.

use super::allreduce::IN_PLACE_FRAGMENT;
use crate::Collective::{ReduceScatter, ReduceScatterv};
use crate::compose::{Blocks, Builder, Call, Group, RecursiveKnomial, Score, Term};
use crate::{Accumulation, Algorithm, Area, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    RING.numbered(0),
    Algorithm::new(ReduceScatter, "knomial", "recursive k-ing with any radix", knomial)
        .numbered(1)
        .scored(|case| Score::Good.when(!case.few_ranks() && case.block_bytes() <= 4 << 10)),
    DIRECT,
    RING.for_vector(ReduceScatterv).numbered(0),
    DIRECT.for_vector(ReduceScatterv),
];

const DIRECT: Algorithm =
    Algorithm::new(ReduceScatter, "direct", "each rank reduces its own block", |plan, call| {
        let write = |plan: &mut Builder| {
            direct(plan, call.team(), &call.blocks(call.input_area()), &[own_block(call)]);
        };
        match call.fragment_or(direct_fragment(call)) {
            0 => write(plan),
            fragment => plan.windowed(fragment, write),
        }
    })
    .in_rank_order()
    .scored(|_| Score::Fallback.always());

const RING: Algorithm =
    Algorithm::new(ReduceScatter, "ring", "partial results go round a ring", |plan, call| {
        plan.windowed(call.fragment_or(call.working_set()), |plan| {
            ring(plan, call.team(), &call.blocks(call.input_area()), own_block(call));
        });
    })
    .scored(|case| Score::Best.when(!case.few_ranks() && case.suits_a_ring()));

/// A bound on what must be staged, or 0 for none. Shared memory is reduced where it lies, but what
/// a network brings must land somewhere.
fn direct_fragment(call: &Call) -> usize {
    match call.topology.nodes().len() {
        1 if !call.stages_inputs() => 0,
        1 if call.topology.accelerated && !call.shape.collective.is_vector() => {
            call.share_of(IN_PLACE_FRAGMENT, call.size())
        }
        1 => call.working_set(),
        _ => call.share_of(call.working_sets(call.size()), call.size()),
    }
}

fn own_block(call: &Call) -> Span {
    call.own_block(Area::Dst, Area::Dst, call.whole_block())
}

/// In one round, each member reduces its spans of every member's `input` into its `outputs`.
/// That is in the members' order, unless inputs are combined as they arrive.
pub fn direct(plan: &mut Builder, group: Group, input: &Blocks, outputs: &[Span]) {
    plan.round();
    for taker in group.others_ahead() {
        plan.send(group.rank(taker), input.of(taker));
    }
    let givers: Vec<_> = match plan.accumulation {
        Accumulation::Pairwise => [group.me()].into_iter().chain(group.others_behind()).collect(),
        _ => (0..group.size()).collect(),
    };
    for (own, &output) in input.of(group.me()).into_iter().zip(outputs) {
        let term = |giver| match giver == group.me() {
            true => Term::Local(own),
            false => Term::Peer(group.rank(giver)),
        };
        plan.reduce(givers.iter().map(|&giver| (term(giver), group.weight([giver]))), output);
    }
}

/// A block's sum starts just after its owner and goes once round: `n - 1` rounds of one block.
pub fn ring(plan: &mut Builder, group: Group, input: &Blocks, output: Span) {
    let size = group.size();
    if size == 1 {
        plan.round().copy(input.block(0), output);
        return;
    }
    let slots: Vec<_> = (2..size.min(4)).map(|_| plan.scratch_for(input.block(0))).collect();
    let (mut sum, mut weight_behind) = (input.block(group.behind(1)), 0);
    for distance in 2..=size {
        let own = input.block(group.behind(distance));
        let next = match distance == size {
            true => output,
            false => Span { length: own.length, ..slots[distance % 2] },
        };
        plan.round().send(group.rank(group.ahead(1)), [sum]);
        weight_behind += group.weight([group.behind(distance - 1)]);
        let neighbour = (group.rank(group.behind(1)), weight_behind);
        plan.accumulate((own, group.weight([group.me()])), [neighbour], next);
        sum = next;
    }
}

fn knomial(plan: &mut Builder, call: &Call) {
    let knomial = RecursiveKnomial::new(call.team(), call.radix());
    let pipeline = call.pipeline_or(call.working_share(call.size()), 1);
    plan.pipelined(call.block_bytes(), pipeline, |plan, part| {
        let input = call.block_parts(call.input_area(), part);
        let work = input.in_scratch(plan, call.size());
        let output = call.own_block(Area::Dst, Area::Dst, part);
        knomial.scatter_reduce(plan, &|places| input.range(knomial.members(places)), &|places| {
            work.range(knomial.members(places))
        });
        if let Some(proxy) = knomial.proxy() {
            plan.round().recv(proxy, [output]);
            return;
        }
        plan.round().copy(work.block(call.rank), output);
        if let Some(extra) = knomial.extra() {
            plan.send(extra, [work.block(extra)]);
        }
    });
}
