//! Allreduce. A building block's input may be its output.

use super::{allgather, reduce, reduce_scatter};
use crate::Collective::Allreduce;
use crate::compose::{Blocks, Builder, Call, Case, Group, Pipeline, RecursiveKnomial, Score, Tree};
use crate::{Algorithm, Area, Span};

/// GPUs that read each other in place need no scratch for two shots, and each fragment costs them
/// its signals. This only bounds the staging of those that cannot.
pub(super) const IN_PLACE_FRAGMENT: usize = 256 << 20;

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Allreduce, "knomial", "recursive k-ing with any radix", |plan, call| {
        whole_vectors(plan, call, call.radix());
    })
    .numbered(0)
    .scored(|case| Score::Good.when(!case.few_ranks() && is_short(case))),
    Algorithm::new(Allreduce, "sra_knomial", "scatter-reduce, allgather by k-ing", |plan, call| {
        let pipeline = call.pipeline_or(call.working_sets(call.size()), 2);
        in_fragments(plan, call, pipeline, |plan, input, output| {
            sra_knomial(plan, call.team(), input, output, call.radix());
        });
    })
    .numbered(1)
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Allreduce, "dbt", "up and down a double binary tree", double_tree).numbered(3),
    Algorithm::new(Allreduce, "ring", "reduce-scatter and allgather round a ring", |plan, call| {
        let pipeline = call.pipeline_or(call.working_sets(call.size()), 1);
        in_fragments(plan, call, pipeline, |plan, input, output| {
            ring(plan, call.team(), input, output);
        });
    })
    .numbered(4)
    .scored(|case| Score::Good.when(!case.few_ranks() && ring_wins(case))),
    Algorithm::new(Allreduce, "direct", "one shot: every rank reduces all vectors", one_shot)
        .also_called("one_shot")
        .in_rank_order()
        .scored(|case| Score::Best.when(case.few_ranks() && one_shot_wins(case))),
    Algorithm::new(Allreduce, "two_shot", "each rank reduces a block for all", |plan, call| {
        let in_place = call.case(0).one_gpu_node().then_some(IN_PLACE_FRAGMENT);
        let pipeline = call.pipeline_or(in_place.unwrap_or(call.working_sets(call.size())), 1);
        in_fragments(plan, call, pipeline, |plan, input, output| {
            two_shot(plan, call.team(), input, output, owners(&call.case(output.bytes())));
        });
    })
    .in_rank_order()
    .scored(|case| Score::Good.when(case.few_ranks() || case.in_rank_order)),
    Algorithm::new(
        Allreduce,
        "gather",
        "rank 0 gathers by a tree, reduces, bcasts",
        |plan, call| {
            let pipeline = call.pipeline_or(call.working_share(call.size()), 1);
            let tree = Tree::knomial(call.team(), call.radix());
            in_fragments(plan, call, pipeline, |plan, input, output| {
                reduce::gather(plan, call.team(), input, output, call.radix());
                tree.broadcast(plan, &[output]);
            });
        },
    )
    .in_rank_order()
    .scored(|case| Score::Best.when(gather_wins(case))),
];

/// Whether the whole vector can go to several peers in each round of a logarithmic algorithm.
pub fn is_short(case: &Case) -> bool {
    case.cheaper_than_a_round(case.bytes.saturating_mul(8))
}

/// One shot takes in `n - 1` vectors. Over a network the first costs little more than its
/// reduction, since two shots would carry as much.
fn one_shot_wins(case: &Case) -> bool {
    let first = if case.one_node() { case.bytes } else { case.bytes / 4 };
    let others = case.bytes.saturating_mul(case.size().saturating_sub(2));
    case.size() == 1 || case.cheaper_than_a_round(first.saturating_add(others))
}

/// Where partial results may not travel, a tree still spares a short vector a message to each rank.
pub(super) fn gather_wins(case: &Case) -> bool {
    case.in_rank_order && !case.few_ranks() && is_short(case)
}

/// How many ranks reduce a block. Each costs every rank two messages, which among many ranks a
/// block of under 1 KiB is not worth.
pub(super) fn owners(case: &Case) -> usize {
    if case.few_ranks() { case.size() } else { (case.bytes >> 10).clamp(1, case.size()) }
}

/// A ring has no extras, who cost k-ing two more transfers of the vector, but many rounds.
fn ring_wins(case: &Case) -> bool {
    case.suits_a_ring() && !case.size().is_power_of_two()
}

fn one_shot(plan: &mut Builder, call: &Call) {
    whole_vectors(plan, call, call.size());
}

fn whole_vectors(plan: &mut Builder, call: &Call, radix: usize) {
    in_fragments(plan, call, call.pipeline_or(call.working_set(), 1), |plan, input, output| {
        knomial(plan, call.team(), input, output, radix);
    });
}

/// Calls `body` with the input and the output of each fragment.
pub fn in_fragments(
    plan: &mut Builder,
    call: &Call,
    pipeline: Pipeline,
    body: impl Fn(&mut Builder, Span, Span),
) {
    let (input, output) = (call.buffer(call.input_area()), call.buffer(Area::Dst));
    plan.pipelined(call.block_bytes(), pipeline, |plan, part| {
        body(plan, input.slice(part), output.slice(part));
    });
}

/// Members exchange whole vectors with `radix - 1` others in each of `log(n)` rounds.
pub fn knomial(plan: &mut Builder, group: Group, input: Span, output: Span, radix: usize) {
    let knomial = RecursiveKnomial::new(group, radix);
    if let Some(proxy) = knomial.proxy() {
        plan.round().send(proxy, [input]).round().recv(proxy, [output]);
        return;
    }
    knomial.allreduce(plan, input, output);
    if let Some(extra) = knomial.extra() {
        plan.round().send(extra, [output]);
    }
}

/// A member's part shrinks `radix` times in each of `log(n)` rounds, and grows back in as many.
pub fn sra_knomial(plan: &mut Builder, group: Group, input: Span, output: Span, radix: usize) {
    let knomial = RecursiveKnomial::new(group, radix);
    let [input, output] = split(plan, [input, output], knomial.core_size());
    knomial.scatter_reduce(plan, &|places| input.range(places), &|places| output.range(places));
    knomial.allgather(plan, &|places| output.range(places));
}

/// `2(n - 1)` rounds, each of one block between neighbours.
pub fn ring(plan: &mut Builder, group: Group, input: Span, output: Span) {
    let [input, output] = split(plan, [input, output], group.size());
    reduce_scatter::ring(plan, group, &input, output.block(group.me()));
    allgather::ring(plan, group, &output);
}

/// Each of the first `owners` members reduces a block in one round, and sends it to all in the next.
fn two_shot(plan: &mut Builder, group: Group, input: Span, output: Span, owners: usize) {
    let [input, output] = split(plan, [input, output], owners);
    let own = output.of(group.me());
    reduce_scatter::direct(plan, group, &input, &own);
    allgather::direct(plan, group, &own, &output, group.size());
}

fn split(plan: &Builder, vectors: [Span; 2], parts: usize) -> [Blocks; 2] {
    vectors.map(|vector| Blocks::split(vector, parts, plan.element_bytes()))
}

fn double_tree(plan: &mut Builder, call: &Call) {
    let (input, output) = (call.buffer(call.input_area()), call.buffer(Area::Dst));
    let window = call.fragment_or(call.working_share(4));
    Tree::share(&Tree::double_binary(call.team()), plan, call.block_bytes(), |plan, tree, half| {
        // Apart, each direction keeps all levels busy. Together, a pass would wait for its echo.
        plan.windowed(window, |plan| {
            tree.reduce(plan, input.slice(half), Some(output.slice(half)))
        });
        plan.windowed(window, |plan| tree.broadcast(plan, &[output.slice(half)]));
    });
}
