//! Collectives that take one step among the leaders and one within each node.

use ucc_plan::Algorithm;
use ucc_plan::Collective::{Barrier, Bcast, Fanin, Fanout, Reduce};
use ucc_plan::collectives::{barrier, bcast, reduce};
use ucc_plan::compose::{Builder, Call, Case, Score, Tree};

use crate::layout::{Leaders, shares_nodes};

pub const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Bcast, "2step", "a tree over the leaders feeds each node", |plan, call| {
        bcast::down(plan, call, &data_trees(call), call.pipeline_or(call.working_share(4), 2));
    })
    .numbered(0)
    .scored(score),
    Algorithm::new(Reduce, "2step", "each node feeds a tree over the leaders", |plan, call| {
        reduce::up(plan, call, &data_trees(call), call.pipeline_or(call.working_share(4), 2));
    })
    .numbered(0)
    .scored(score),
    Algorithm::new(Barrier, "2step", "node fanin, leaders' barrier, node fanout", node_barrier)
        .scored(score),
    Algorithm::new(Fanin, "2step", "each node signals a tree over the leaders", |plan, call| {
        shallow_tree(call).fan_in(plan);
    })
    .scored(score),
    Algorithm::new(Fanout, "2step", "a tree over the leaders signals each node", |plan, call| {
        shallow_tree(call).fan_out(plan);
    })
    .scored(score),
];

fn score(case: &Case) -> u32 {
    Score::Hierarchical.when(shares_nodes(case))
}

fn shallow_tree(call: &Call) -> Tree {
    let [tree] = Leaders::new(call).trees(|leaders| [Tree::knomial(leaders, call.radix())]);
    tree
}

/// A shallow tree for a short vector. For a long one, two trees that load every link evenly.
fn data_trees(call: &Call) -> Vec<Tree> {
    let short = call.case(call.block_bytes()).cheaper_than_a_round(call.block_bytes());
    if short || call.topology.nodes().len() == 2 {
        vec![shallow_tree(call)]
    } else {
        Leaders::new(call).trees(Tree::double_binary).into()
    }
}

fn node_barrier(plan: &mut Builder, call: &Call) {
    let leaders = Leaders::new(call);
    leaders.node_tree.fan_in(plan);
    if let Some(group) = leaders.group() {
        barrier::dissemination(plan, group, call.radix());
    }
    leaders.node_tree.fan_out(plan);
}
