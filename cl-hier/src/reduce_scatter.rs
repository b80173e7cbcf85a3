//! Reduce_scatter and reduce_scatterv. A node sends one partial result for each remote block.

use ucc_plan::Collective::{ReduceScatter, ReduceScatterv};
use ucc_plan::collectives::reduce_scatter;
use ucc_plan::compose::{Blocks, Builder, Call, Score};
use ucc_plan::{Algorithm, Area, Extent};

use crate::layout::{Rails, in_block_fragments, rail_count, shares_nodes, tiny_blocks};

pub const ALGORITHMS: &[Algorithm] = &[
    SPLIT_RAIL.scored(|case| Score::Hierarchical.when(shares_nodes(case) && !tiny_blocks(case))),
    SPLIT_RAIL
        .for_vector(ReduceScatterv)
        .scored(|case| Score::Hierarchical.when(shares_nodes(case))),
];

const SPLIT_RAIL: Algorithm =
    Algorithm::new(ReduceScatter, "split_rail", "in each node, then along each rail", split_rail);

fn split_rail(plan: &mut Builder, call: &Call) {
    let rails = Rails::new(call, rail_count(call.topology));
    // A driver keeps a fragment for each rank on its rail, and the first rail has the most.
    let slots = rails.by_node(0).flatten().count();
    let fragment = call.share_of(call.working_sets(8), slots).min(call.working_set());
    in_block_fragments(plan, call, fragment, |plan, part| reduce_part(plan, call, &rails, part));
}

fn reduce_part(plan: &mut Builder, call: &Call, rails: &Rails, part: Extent) {
    let input = call.block_parts(call.input_area(), part);
    let output = call.own_block(Area::Dst, Area::Dst, part);
    let by_rail =
        Blocks::listed(rails.for_drivers(|rail| {
            rails.by_node(rail).flatten().map(|rank| input.block(rank)).collect()
        }));
    let mut node_sums = by_rail.of(rails.node.me());
    if rails.node.size() > 1 {
        node_sums.iter_mut().for_each(|block| *block = plan.scratch_for(*block));
        reduce_scatter::direct(plan, rails.node, &by_rail, &node_sums);
    }
    let Some(rail) = rails.group() else {
        plan.round().recv(rails.driver(), [output]);
        return;
    };

    let mut node_sums = node_sums.into_iter();
    let nodes = rails.by_node(rails.node.me());
    let by_node =
        Blocks::listed(nodes.map(|ranks| node_sums.by_ref().take(ranks.count()).collect()));
    let mut results = by_node.of(rail.me());
    results[0] = output;
    reduce_scatter::direct(plan, rail, &by_node, &results);
    plan.round();
    for (rider, &result) in rails.riders().zip(&results[1..]) {
        plan.send(rider, [result]);
    }
}
