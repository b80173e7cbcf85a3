//! Alltoall and alltoallv.

use crate::Collective::{Alltoall, Alltoallv};
use crate::compose::{Builder, Call, Case, Group, Score};
use crate::{Algorithm, Area, Extent, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    PAIRWISE.numbered(0),
    Algorithm::new(Alltoall, "bruck", "Bruck's algorithm with any radix", bruck)
        .numbered(1)
        .scored(|case| Score::Best.when(bruck_wins(case))),
    DIRECT,
    PAIRWISE.for_vector(Alltoallv).numbered(0),
    DIRECT.for_vector(Alltoallv),
];

const DIRECT: Algorithm =
    Algorithm::new(Alltoall, "direct", "every rank sends to all others at once", |plan, call| {
        pairwise(plan, call, call.team(), call.size(), |_| true);
    })
    .scored(|case| Score::Good.when(case.one_node()));

const PAIRWISE: Algorithm =
    Algorithm::new(Alltoall, "pairwise", "a window of peers in each round", |plan, call| {
        pairwise(plan, call, call.team(), call.window(), |_| true);
    })
    .scored(|_| Score::Fallback.always());

/// Whether fewer messages are worth sending each block several times. A GPU takes a node's
/// messages as one batch, so there they are not.
pub fn bruck_wins(case: &Case) -> bool {
    let one_batch = case.one_node() && case.topology.accelerated;
    let longest_block = if case.one_node() { 64 } else { 1 << 10 };
    case.size() > 32 && case.block_bytes() <= longest_block && !one_batch
}

/// Exchanges the call's blocks with those ranks of `group` that are `wanted`, `window` members in
/// a round. Two ranks must want each other or not, and a rank that wants itself copies its block.
pub fn pairwise(
    plan: &mut Builder,
    call: &Call,
    group: Group,
    window: usize,
    wanted: impl Fn(usize) -> bool,
) {
    if call.shape.in_place {
        return swap(plan, call, group, window, wanted);
    }
    let (src, dst) = (call.blocks(Area::Src), call.blocks(Area::Dst));
    plan.round();
    if wanted(call.rank) {
        plan.copy(src.block(call.rank), dst.block(call.rank));
    }
    for distance in 1..group.size() {
        let (taker, giver) =
            (group.rank(group.ahead(distance)), group.rank(group.behind(distance)));
        if wanted(taker) {
            plan.send(taker, [src.block(taker)]);
        }
        if wanted(giver) {
            plan.recv(giver, [dst.block(giver)]);
        }
        if distance.is_multiple_of(window) {
            plan.round();
        }
    }
}

/// In place, a block can only be replaced once it has gone, so two ranks swap theirs at the same
/// turn (the sum of their numbers), a fragment at a time through scratch.
fn swap(
    plan: &mut Builder,
    call: &Call,
    group: Group,
    window: usize,
    wanted: impl Fn(usize) -> bool,
) {
    let (blocks, size) = (call.blocks(Area::Dst), group.size());
    let fragment = call.fragment_or(call.working_share(window.min(size - 1)));
    for first in (0..size).step_by(window) {
        let turns = first..size.min(first + window);
        let partners = turns.map(|turn| group.rank((turn + size - group.me()) % size));
        plan.windowed(fragment, |plan| {
            let mut arrivals = Vec::new();
            for peer in partners.filter(|&peer| peer != call.rank && wanted(peer)) {
                let block = blocks.block(peer);
                let slot = plan.scratch_for(block);
                plan.send(peer, [block]).recv(peer, [slot]);
                arrivals.push((slot, block));
            }
            plan.round();
            for (slot, block) in arrivals {
                plan.copy(slot, block);
            }
        });
    }
}

fn bruck(plan: &mut Builder, call: &Call) {
    let radix = call.radix_or(8);
    let strides: Vec<_> = call.team().strides(radix).collect();
    let fragment = call.working_share((strides.len() + 1) * call.size());
    plan.pipelined(call.block_bytes(), call.pipeline_or(fragment, 1), |plan, part| {
        bruck_fragment(plan, call, part, radix, &strides);
    });
}

/// Block `i` has `i` ranks to travel, and makes one hop for each digit of `i`. The highest digit
/// goes first, so blocks move in runs, and a run stays where it arrived until its next hop.
fn bruck_fragment(plan: &mut Builder, call: &Call, part: Extent, radix: usize, strides: &[usize]) {
    let (team, size) = (call.team(), call.size());
    let run = |buffer: Span, first: usize, blocks: usize| {
        buffer.slice(Extent { offset: first * part.bytes, bytes: blocks * part.bytes })
    };
    let (rotated, outbox) = (plan.scratch(size * part.bytes), plan.scratch(size * part.bytes));
    let mut filled = 0;
    plan.round();
    for blocks in call.block_parts(call.input_area(), part).arc(call.rank, size, size) {
        plan.copy(blocks, rotated.slice(Extent { offset: filled, bytes: blocks.bytes() }));
        filled += blocks.bytes();
    }

    // Where the run that starts with each block is.
    let mut places = vec![rotated; size];
    for &stride in strides.iter().rev() {
        let inbox = plan.scratch(size * part.bytes);
        let (mut packed, mut parcels) = (0, Vec::new());
        plan.round();
        for hop in team.hops(stride, radix) {
            let parcel_start = packed;
            for first in (hop..size).step_by(stride * radix) {
                let blocks = stride.min(size - first);
                plan.copy(run(places[first - hop], hop, blocks), run(outbox, packed, blocks));
                places[first] = run(inbox, packed, blocks);
                packed += blocks;
            }
            parcels.push((hop, parcel_start, packed - parcel_start));
        }
        plan.round();
        for (hop, first, blocks) in parcels {
            plan.send(team.ahead(hop), [run(outbox, first, blocks)])
                .recv(team.behind(hop), [run(inbox, first, blocks)]);
        }
    }

    let output = call.block_parts(Area::Dst, part);
    plan.round();
    for (distance, &place) in places.iter().enumerate() {
        plan.copy(run(place, 0, 1), output.block(team.behind(distance)));
    }
}
