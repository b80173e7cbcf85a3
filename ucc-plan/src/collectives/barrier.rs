//! Barrier.

use super::allgather;
use crate::Collective::Barrier;
use crate::compose::{Blocks, Builder, Group, Score};
use crate::{Algorithm, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Barrier, "knomial", "recursive k-ing with any radix", |plan, call| {
        // An allgather of nothing.
        allgather::knomial(plan, call.team(), &Blocks::strided(Span::EMPTY, 0), call.radix());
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
