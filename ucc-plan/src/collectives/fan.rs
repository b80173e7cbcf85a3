//! Fanin and fanout.

use crate::Algorithm;
use crate::Collective::{Fanin, Fanout};
use crate::compose::{Score, Tree};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Fanin, "knomial", "up a k-nomial tree", |plan, call| {
        Tree::knomial(call.rooted_team(), call.radix()).fan_in(plan);
    })
    .numbered(0)
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Fanin, "direct", "every rank signals the root", |plan, call| {
        Tree::flat(call.rooted_team()).fan_in(plan);
    })
    .scored(|case| Score::Best.when(case.few_ranks())),
    Algorithm::new(Fanout, "knomial", "down a k-nomial tree", |plan, call| {
        Tree::knomial(call.rooted_team(), call.radix()).fan_out(plan);
    })
    .numbered(0)
    .scored(|_| Score::Fallback.always()),
    Algorithm::new(Fanout, "direct", "the root signals every rank", |plan, call| {
        Tree::flat(call.rooted_team()).fan_out(plan);
    })
    .scored(|case| Score::Best.when(case.few_ranks())),
];
