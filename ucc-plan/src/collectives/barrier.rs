//! Barrier.

use crate::Collective::Barrier;
use crate::compose::{Builder, Group, RecursiveKnomial, Score};
use crate::{Algorithm, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Barrier, "knomial", "recursive k-ing with any radix", |plan, call| {
        knomial(plan, call.team(), call.radix());
    })
    .numbered(0),
    Algorithm::new(Barrier, "dissemination", "signals at growing distances", |plan, call| {
        dissemination(plan, call.team(), call.radix());
    })
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Barrier, "direct", "every rank signals all others at once", |plan, call| {
        dissemination(plan, call.team(), call.size().max(2));
    })
    .scored(|case| Score::Best.when(case.few_ranks() && case.size() <= 16)),
];

/// After each of `log(n)` rounds, a member has heard from `radix` times as many behind it.
pub fn dissemination(plan: &mut Builder, group: Group, radix: usize) {
    for stride in group.strides(radix) {
        plan.round();
        for hop in group.hops(stride, radix) {
            plan.send(group.rank(group.ahead(hop)), [Span::EMPTY])
                .recv(group.rank(group.behind(hop)), [Span::EMPTY]);
        }
    }
}

/// An allgather of nothing.
fn knomial(plan: &mut Builder, group: Group, radix: usize) {
    let knomial = RecursiveKnomial::new(group, radix);
    if let Some(proxy) = knomial.proxy() {
        plan.round().send(proxy, [Span::EMPTY]);
    } else if let Some(extra) = knomial.extra() {
        plan.round().recv(extra, [Span::EMPTY]);
    }
    knomial.allgather(plan, &|_| vec![Span::EMPTY]);
}
