//! Allreduce. Two fragments are under way, so that one crosses the network while a node works on
//! the other.

use ucc_plan::Collective::Allreduce;
use ucc_plan::collectives::{allgather, allreduce, reduce_scatter};
use ucc_plan::compose::{Blocks, Builder, Call, Group, Score};
use ucc_plan::{Algorithm, Span};

use crate::layout::{Leaders, Rails, node, rail_count, shares_nodes};

pub const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Allreduce, "rab", "node reduce, leaders' allreduce, node bcast", rab)
        .numbered(0)
        .scored(|case| Score::Hierarchical.when(shares_nodes(case))),
    Algorithm::new(
        Allreduce,
        "split_rail",
        "each rail allreduces a part of the vector",
        split_rail,
    )
    .numbered(1)
    .scored(|case| {
        let long = !case.cheaper_than_a_round(case.bytes);
        Score::BestHierarchical.when(long && rail_count(case.topology) > 1)
    }),
];

/// Up to this many nodes, each sends a long vector's blocks straight to their owners.
const FEW_NODES: usize = 32;

fn rab(plan: &mut Builder, call: &Call) {
    let (leaders, alone) = (Leaders::new(call), node(call).size() == 1);
    let pipeline = call.pipeline_or(call.working_set(), 2);
    allreduce::in_fragments(plan, call, pipeline, |plan, mut input, output| {
        if !alone {
            leaders.node_tree.reduce(plan, input, Some(output));
            input = output;
        }
        if let Some(group) = leaders.group() {
            across_nodes(plan, call, group, input, output);
        }
        leaders.node_tree.broadcast(plan, &[output]);
    });
}

fn split_rail(plan: &mut Builder, call: &Call) {
    let rails = Rails::new(call, rail_count(call.topology));
    let pipeline = call.pipeline_or(call.working_sets(rails.count), 2);
    allreduce::in_fragments(plan, call, pipeline, |plan, input, output| {
        let [input, output] =
            [input, output].map(|vector| Blocks::split(vector, rails.count, plan.element_bytes()));
        let own = output.of(rails.node.me());
        reduce_scatter::direct(plan, rails.node, &input, &own);
        if let Some(rail) = rails.group() {
            across_nodes(plan, call, rail, own[0], own[0]);
        }
        allgather::direct(plan, rails.node, &own, &output, rails.node.size());
    });
}

fn across_nodes(plan: &mut Builder, call: &Call, group: Group, input: Span, output: Span) {
    if allreduce::is_short(&call.case(output.bytes())) {
        allreduce::knomial(plan, group, input, output, call.radix());
    } else {
        let radix = call.radix_or(if group.size() <= FEW_NODES { group.size() } else { 8 });
        allreduce::sra_knomial(plan, group, input, output, radix);
    }
}
