//! Alltoall and alltoallv.

use ucc_plan::Algorithm;
use ucc_plan::Collective::{Alltoall, Alltoallv};
use ucc_plan::collectives::alltoall;
use ucc_plan::compose::{Builder, Call, Score};

use crate::layout::{node, shares_nodes};

pub const ALGORITHMS: &[Algorithm] = &[
    NODE_SPLIT
        .numbered(0)
        .scored(|case| Score::Hierarchical.when(shares_nodes(case) && !alltoall::bruck_wins(case))),
    NODE_SPLIT
        .for_vector(Alltoallv)
        .numbered(0)
        .scored(|case| Score::Hierarchical.when(shares_nodes(case))),
];

const NODE_SPLIT: Algorithm =
    Algorithm::new(Alltoall, "node_split", "the node and the network side by side", node_split);

/// The node's lane is one round, which a GPU's copy engine takes as one batch.
fn node_split(plan: &mut Builder, call: &Call) {
    let own_node = call.topology.node_of(call.rank);
    let is_remote = |peer| call.topology.node_of(peer) != own_node;
    alltoall::pairwise(plan, call, call.team(), call.window(), is_remote);
    let node = node(call);
    alltoall::pairwise(plan.lane(), call, node, node.size(), |_| true);
}
