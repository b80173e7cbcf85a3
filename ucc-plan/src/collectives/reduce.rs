//! Reduce.

use crate::Collective::Reduce;
use crate::compose::{Blocks, Builder, Call, Case, Pipeline, RecursiveKnomial, Score, Tree};
use crate::{Algorithm, Area};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Reduce, "knomial", "up a k-nomial tree", |plan, call| {
        let tree = Tree::knomial(call.rooted_team(), call.radix());
        up(plan, call, &[tree], call.pipeline_or(call.working_set(), 2));
    })
    .numbered(0)
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Reduce, "dbt", "up a double binary tree", |plan, call| {
        let trees = Tree::double_binary(call.rooted_team());
        up(plan, call, &trees, call.pipeline_or(call.working_share(4), 1));
    })
    .numbered(1),
    Algorithm::new(Reduce, "srg", "scatter-reduce by k-ing, then gather", scatter_reduce_gather)
        .numbered(2)
        .scored(|case| Score::Best.when(sharing_wins(case))),
    Algorithm::new(Reduce, "direct", "the root reduces all vectors", |plan, call| {
        let pipeline = call.pipeline_or(call.working_sets(call.size()), 1);
        up(plan, call, &[Tree::flat(call.rooted_team())], pipeline);
    })
    .scored(|case| Score::Good.when(case.few_ranks())),
];

/// A root on its own takes in `n - 1` vectors, and with help about two. Ranks that wait for a
/// core on its node are no help.
fn sharing_wins(case: &Case) -> bool {
    let saved = case.bytes.saturating_mul(case.size().min(8).saturating_sub(3));
    !(case.cheaper_than_a_round(saved / 2) || case.one_node() && case.topology.oversubscribed)
}

/// Reduces an equal part of the call's vector up each tree, a fragment at a time.
pub fn up(plan: &mut Builder, call: &Call, trees: &[Tree], pipeline: Pipeline) {
    Tree::share(trees, plan, call.block_bytes(), |plan, tree, share| {
        plan.pipelined(share.bytes, pipeline, |plan, part| {
            let fragment = |area| call.buffer(area).slice(share).slice(part);
            let output = tree.is_root().then(|| fragment(Area::Dst));
            tree.reduce(plan, fragment(call.input_area()), output);
        });
    });
}

fn scatter_reduce_gather(plan: &mut Builder, call: &Call) {
    let knomial = RecursiveKnomial::new(call.rooted_team(), call.radix());
    let pipeline = call.pipeline_or(call.working_sets(call.size().min(8)), 1);
    plan.pipelined(call.block_bytes(), pipeline, |plan, part| {
        let work = match call.rank == call.shape.root {
            true => call.buffer(Area::Dst).slice(part),
            false => plan.scratch(part.bytes),
        };
        let [input, work] = [call.buffer(call.input_area()).slice(part), work]
            .map(|vector| Blocks::split(vector, knomial.core_size(), plan.element_bytes()));
        knomial.scatter_reduce(plan, &|places| input.range(places), &|places| work.range(places));
        knomial.gather(plan, &|places| work.range(places));
    });
}
