//! Allgather and allgatherv. Except in [`direct`], a member's own block is in its place already.

use crate::Collective::{Allgather, Allgatherv};
use crate::compose::{Blocks, Builder, Call, Case, Group, RecursiveKnomial, Score};
use crate::{Algorithm, Area, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    KNOMIAL.numbered(0),
    RING.numbered(1),
    BRUCK.numbered(3),
    DIRECT.numbered(5),
    BATCHED.numbered(6),
    RING.for_vector(Allgatherv).numbered(0),
    KNOMIAL.for_vector(Allgatherv).numbered(1),
    BRUCK.for_vector(Allgatherv),
    DIRECT.for_vector(Allgatherv),
];

const DIRECT: Algorithm =
    Algorithm::new(Allgather, "direct", "every rank sends to all others at once", |plan, call| {
        direct(plan, call.team(), &[own_block(call)], &call.blocks(Area::Dst), call.size());
    })
    .also_called("linear")
    .scored(|case| Score::Best.when(case.few_ranks() || case.one_node() && long_blocks(case)));

const BATCHED: Algorithm =
    Algorithm::new(Allgather, "batched", "direct, to a window of peers a round", |plan, call| {
        direct(plan, call.team(), &[own_block(call)], &call.blocks(Area::Dst), call.window());
    });

const RING: Algorithm =
    Algorithm::new(Allgather, "ring", "blocks go round a ring of neighbours", |plan, call| {
        let blocks = place_own_block(plan, call);
        ring(plan, call.team(), &blocks);
    })
    .scored(|case| Score::Good.when(case.suits_a_ring()));

const KNOMIAL: Algorithm =
    Algorithm::new(Allgather, "knomial", "recursive k-ing with any radix", |plan, call| {
        let blocks = place_own_block(plan, call);
        knomial(plan, call.team(), &blocks, call.radix());
    });

const BRUCK: Algorithm =
    Algorithm::new(Allgather, "bruck", "Bruck's algorithm with any radix", |plan, call| {
        let blocks = place_own_block(plan, call);
        bruck(plan, call.team(), &blocks, call.radix());
    })
    .scored(|_| Score::Fallback.always());

fn long_blocks(case: &Case) -> bool {
    !case.cheaper_than_a_round(case.block_bytes())
}

fn own_block(call: &Call) -> Span {
    call.own_block(Area::Src, Area::Dst, call.whole_block())
}

fn place_own_block(plan: &mut Builder, call: &Call) -> Blocks {
    let blocks = call.blocks(Area::Dst);
    plan.round().copy(own_block(call), blocks.block(call.rank));
    blocks
}

/// Each member sends its `own` spans to all others, `window` of them in a round.
pub fn direct(plan: &mut Builder, group: Group, own: &[Span], blocks: &Blocks, window: usize) {
    plan.round();
    for (&from, to) in own.iter().zip(blocks.of(group.me())) {
        plan.copy(from, to);
    }
    for first in (1..group.size()).step_by(window) {
        let distances = first..group.size().min(first + window);
        let takers = distances.clone().map(|distance| group.rank(group.ahead(distance)));
        plan.multicast(takers, own.iter().copied());
        for giver in distances.map(|distance| group.behind(distance)) {
            plan.recv(group.rank(giver), blocks.of(giver));
        }
        plan.round();
    }
}

/// Each member passes on the block that it received last: `n - 1` rounds of one block.
pub fn ring(plan: &mut Builder, group: Group, blocks: &Blocks) {
    for step in 0..group.size() - 1 {
        plan.round()
            .send(group.rank(group.ahead(1)), blocks.of(group.behind(step)))
            .recv(group.rank(group.behind(1)), blocks.of(group.behind(step + 1)));
    }
}

/// Members exchange all they have with `radix - 1` others in each of `log(n)` rounds.
pub fn knomial(plan: &mut Builder, group: Group, blocks: &Blocks, radix: usize) {
    let knomial = RecursiveKnomial::new(group, radix);
    if let Some(proxy) = knomial.proxy() {
        plan.round().send(proxy, blocks.of(group.me()));
    } else if let Some(extra) = knomial.extra() {
        plan.round().recv(extra, blocks.of(group.me() + 1));
    }
    knomial.allgather(plan, &|places| blocks.range(knomial.members(places)));
}

/// Each member's run of blocks grows `radix` times in each of `log(n)` rounds, whatever `n` is.
/// Runs wrap round the buffer, which saves the usual rotation at the end.
pub fn bruck(plan: &mut Builder, group: Group, blocks: &Blocks, radix: usize) {
    let size = group.size();
    for stride in group.strides(radix) {
        plan.round();
        for hop in group.hops(stride, radix) {
            let length = stride.min(size - hop);
            plan.send(group.rank(group.behind(hop)), blocks.arc(group.me(), length, size))
                .recv(group.rank(group.ahead(hop)), blocks.arc(group.ahead(hop), length, size));
        }
    }
}
