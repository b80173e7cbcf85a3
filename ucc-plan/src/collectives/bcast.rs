//! Broadcast. No algorithm writes the root's buffer.

use crate::Collective::Bcast;
use crate::compose::{Blocks, Builder, Call, Case, Pipeline, RecursiveKnomial, Score, Tree};
use crate::{Algorithm, Area};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Bcast, "knomial", "down a k-nomial tree", |plan, call| {
        let tree = Tree::knomial(call.rooted_team(), call.radix());
        down(plan, call, &[tree], call.pipeline_or(call.working_set(), 2));
    })
    .numbered(0)
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Bcast, "sag_knomial", "scatter, then allgather by k-ing", scatter_allgather)
        .numbered(1)
        .scored(|case| {
            Score::Good.when(!case.one_node() && !case.cheaper_than_a_round(case.bytes))
        }),
    Algorithm::new(Bcast, "dbt", "down a double binary tree", |plan, call| {
        let trees = Tree::double_binary(call.rooted_team());
        down(plan, call, &trees, call.pipeline_or(call.working_share(4), 1));
    })
    .numbered(2),
    Algorithm::new(Bcast, "direct", "the root sends to all others at once", |plan, call| {
        down(plan, call, &[Tree::flat(call.rooted_team())], call.pipeline_or(usize::MAX, 1));
    })
    .scored(|case| {
        let is_near = case.few_ranks() && (case.one_node() || case.size() <= 2);
        Score::Best.when(is_near && !two_shot_wins(case))
    }),
    Algorithm::new(Bcast, "two_shot", "each rank gets a block, and sends it to all", two_shot)
        .scored(|case| Score::Best.when(two_shot_wins(case))),
];

/// Directly, the root's link carries the vector `n - 1` times. Two shots take the time of two.
fn two_shot_wins(case: &Case) -> bool {
    let saved = case.bytes.saturating_mul(case.size().saturating_sub(3));
    case.one_gpu_node() && !case.cheaper_than_a_round(saved)
}

/// The root takes no block, so no rank sends or receives more than the vector.
fn two_shot(plan: &mut Builder, call: &Call) {
    let team = call.rooted_team();
    if team.size() == 1 {
        return;
    }
    let blocks = Blocks::split(call.buffer(Area::Dst), team.size() - 1, plan.element_bytes());
    let block = |member: usize| blocks.of(member - 1);
    if team.me() == 0 {
        for member in team.others_ahead() {
            plan.send(team.rank(member), block(member));
        }
        return;
    }
    let takers = team.others_ahead().filter(|&member| member != 0);
    plan.recv(team.rank(0), block(team.me())).round();
    plan.multicast(takers.map(|member| team.rank(member)), block(team.me()));
    for giver in team.others_behind().filter(|&member| member != 0) {
        plan.recv(team.rank(giver), block(giver));
    }
}

/// Passes an equal part of the call's buffer down each tree, a fragment at a time.
pub fn down(plan: &mut Builder, call: &Call, trees: &[Tree], pipeline: Pipeline) {
    Tree::share(trees, plan, call.block_bytes(), |plan, tree, share| {
        plan.pipelined(share.bytes, pipeline, |plan, part| {
            tree.broadcast(plan, &[call.buffer(Area::Dst).slice(share).slice(part)]);
        });
    });
}

fn scatter_allgather(plan: &mut Builder, call: &Call) {
    let knomial = RecursiveKnomial::new(call.rooted_team(), call.radix());
    let pipeline = call.pipeline_or(call.working_sets(call.size()), 2);
    plan.pipelined(call.block_bytes(), pipeline, |plan, part| {
        let fragment = call.buffer(Area::Dst).slice(part);
        let blocks = Blocks::split(fragment, knomial.core_size(), plan.element_bytes());
        knomial.scatter_allgather(plan, &|places| blocks.range(places));
    });
}
