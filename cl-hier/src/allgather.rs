//! Allgather and allgatherv. A block enters each other node once.

use ucc_plan::Collective::{Allgather, Allgatherv};
use ucc_plan::collectives::allgather;
use ucc_plan::compose::{Blocks, Builder, Call, Case, Score};
use ucc_plan::{Algorithm, Area};

use crate::layout::{Rails, in_block_fragments, rail_count, shares_nodes, tiny_blocks};

pub const ALGORITHMS: &[Algorithm] = &[
    GAB.scored(|case| Score::BestHierarchical.when(shares_nodes(case) && gab_wins(case))),
    SPLIT_RAIL.scored(|case| Score::Hierarchical.when(shares_nodes(case) && !tiny_blocks(case))),
    GAB.for_vector(Allgatherv).numbered(0),
    SPLIT_RAIL.for_vector(Allgatherv).scored(|case| Score::Hierarchical.when(shares_nodes(case))),
];

const GAB: Algorithm = Algorithm::new(
    Allgather,
    "gab",
    "node gather, leaders' allgather, node bcast",
    |plan, call| {
        over_rails(plan, call, 1);
    },
);

const SPLIT_RAIL: Algorithm =
    Algorithm::new(Allgather, "split_rail", "along each rail, then in each node", |plan, call| {
        over_rails(plan, call, rail_count(call.topology));
    });

/// Short blocks of consecutive ranks travel as one message.
fn gab_wins(case: &Case) -> bool {
    let consecutive = |node: &Vec<usize>| node[node.len() - 1] - node[0] < node.len();
    case.block_bytes() <= 1 << 10 && case.topology.nodes().iter().all(consecutive)
}

/// With one rail, its drivers are the leaders.
fn over_rails(plan: &mut Builder, call: &Call, rail_count: usize) {
    let rails = Rails::new(call, rail_count);
    in_block_fragments(plan, call, call.working_set(), |plan, part| {
        let (own, blocks) =
            (call.own_block(Area::Src, Area::Dst, part), call.block_parts(Area::Dst, part));
        if let Some(rail) = rails.group() {
            plan.round().copy(own, blocks.block(call.rank));
            for rider in rails.riders() {
                plan.recv(rider, [blocks.block(rider)]);
            }
            let by_node = rails.by_node(rails.node.me()).map(|ranks| blocks.pick(ranks));
            allgather::bruck(plan, rail, &Blocks::listed(by_node), call.radix());
        } else {
            plan.round().send(rails.driver(), [own]);
        }
        let by_rail = Blocks::listed(rails.for_drivers(|rail| match rail_count {
            1 => blocks.range(0..call.size()),
            _ => blocks.pick(rails.by_node(rail).flatten()),
        }));
        let gathered = by_rail.of(rails.node.me());
        allgather::direct(plan, rails.node, &gathered, &by_rail, rails.node.size());
    });
}
