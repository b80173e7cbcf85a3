//! Reduce.

use super::{allreduce, reduce_scatter};
use crate::Collective::Reduce;
use crate::compose::{
    Blocks, Builder, Call, Case, Group, Pipeline, RecursiveKnomial, Score, Term, Tree,
    knomial_links,
};
use crate::{Accumulation, Algorithm, Area, Span};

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
    Algorithm::new(Reduce, "direct", "the root reduces all vectors", direct)
        .in_rank_order()
        .scored(|case| Score::Good.when(case.few_ranks() || case.in_rank_order)),
    Algorithm::new(Reduce, "two_shot", "each rank reduces a block for the root", two_shot)
        .in_rank_order()
        .scored(|case| Score::Best.when(case.in_rank_order && sharing_wins(case))),
    Algorithm::new(Reduce, "gather", "the root gathers by a tree, and reduces", |plan, call| {
        let pipeline = call.pipeline_or(call.working_share(call.size()), 1);
        allreduce::in_fragments(plan, call, pipeline, |plan, input, output| {
            gather(plan, call.rooted_team(), input, output, call.radix());
        });
    })
    .in_rank_order()
    .scored(|case| Score::Best.when(allreduce::gather_wins(case))),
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

fn direct(plan: &mut Builder, call: &Call) {
    let (root, size) = (call.shape.root, call.size());
    if call.shape.accumulation == Accumulation::Pairwise {
        let pipeline = call.pipeline_or(call.working_sets(size), 1);
        return up(plan, call, &[Tree::flat(call.rooted_team())], pipeline);
    }
    let pipeline = call.pipeline_or(call.working_sets(if size > 2 { 1 } else { size }), 1);
    allreduce::in_fragments(plan, call, pipeline, |plan, input, output| {
        let term = |rank| if rank == root { Term::Local(input) } else { Term::Peer(rank) };
        match call.rank == root {
            true => plan.round().reduce((0..size).map(|rank| (term(rank), 1)), output),
            false => plan.round().send(root, [input]),
        };
    });
}

fn two_shot(plan: &mut Builder, call: &Call) {
    let (team, root) = (call.team(), call.shape.root);
    let pipeline = call.pipeline_or(call.working_sets(call.size()), 1);
    allreduce::in_fragments(plan, call, pipeline, |plan, input, output| {
        let owners = allreduce::owners(&call.case(output.bytes()));
        let [input, output] =
            [input, output].map(|vector| Blocks::split(vector, owners, plan.element_bytes()));
        let mut own = output.of(call.rank);
        if call.rank != root {
            own.iter_mut().for_each(|block| *block = plan.scratch_for(*block));
        }
        reduce_scatter::direct(plan, team, &input, &own);
        plan.round();
        match call.rank == root {
            true => team.others_behind().for_each(|owner| _ = plan.recv(owner, output.of(owner))),
            false => _ = plan.send(root, own),
        }
    });
}

/// Passes every member's `input` up a k-nomial tree as it is. Member 0 reduces them all into its
/// `output`, in the order of their team ranks.
pub(super) fn gather(plan: &mut Builder, group: Group, input: Span, output: Span, radix: usize) {
    let ((parent, subtrees), me) = (knomial_links(group, radix), group.me());
    let members = subtrees.last().map_or(1, |last| last.end - me);
    let mut store = Blocks::strided(input, input.bytes());
    if members > 1 {
        store = store.in_scratch(plan, members);
        plan.round().copy(input, store.block(0));
    }
    for subtree in subtrees {
        plan.recv(group.rank(subtree.start), store.range(subtree.start - me..subtree.end - me));
    }
    if let Some(parent) = parent {
        plan.round().send(group.rank(parent), store.range(0..members));
        return;
    }
    let mut by_rank = Vec::from_iter(0..members);
    by_rank.sort_by_key(|&member| group.rank(member));
    let terms = by_rank.into_iter().map(|member| (Term::Local(store.block(member)), 1));
    plan.round().reduce(terms, output);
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
