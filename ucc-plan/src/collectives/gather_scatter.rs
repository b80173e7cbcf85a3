//! Gather, scatter and their vector forms: the same routes in opposite directions.
//!
//! In the vector forms only the root knows the counts, so no other rank can pass blocks on.

use crate::Collective::{Gather, Gatherv, Scatter, Scatterv};
use crate::compose::{Builder, Call, Case, Score, knomial_links};
use crate::{Algorithm, Area, Extent, Span};

pub(super) const ALGORITHMS: &[Algorithm] = &[
    Algorithm::new(Gather, "knomial", "up a k-nomial tree", |plan, call| {
        over_tree(plan, call, gather);
    })
    .numbered(0)
    .scored(tree_score),
    DIRECT_GATHER,
    DIRECT_GATHER.for_vector(Gatherv).numbered(0),
    Algorithm::new(Scatter, "knomial", "down a k-nomial tree", |plan, call| {
        over_tree(plan, call, scatter);
    })
    .scored(tree_score),
    DIRECT_SCATTER,
    DIRECT_SCATTER.for_vector(Scatterv).numbered(0),
];

const DIRECT_GATHER: Algorithm =
    Algorithm::new(Gather, "direct", "every rank sends to the root", |plan, call| {
        gather(plan, call, call.whole_block(), call.size());
    })
    .also_called("linear")
    .scored(|_| Score::Fallback.always());

const DIRECT_SCATTER: Algorithm =
    Algorithm::new(Scatter, "direct", "the root sends to every rank", |plan, call| {
        scatter(plan, call, call.whole_block(), call.size());
    })
    .also_called("linear")
    .scored(|_| Score::Fallback.always());

/// A tree spares the root messages but no bytes, so it only pays for short blocks.
fn tree_score(case: &Case) -> u32 {
    Score::Good.when(case.size() > 32 && case.block_bytes() <= 1 << 10)
}

fn over_tree(plan: &mut Builder, call: &Call, flow: fn(&mut Builder, &Call, Extent, usize)) {
    let pipeline = call.pipeline_or(call.working_share(call.size()), 1);
    plan.pipelined(call.block_bytes(), pipeline, |plan, part| flow(plan, call, part, call.radix()));
}

fn gather(plan: &mut Builder, call: &Call, part: Extent, radix: usize) {
    let own = call.own_block(Area::Src, Area::Dst, part);
    let relay = Relay::new(plan, call, own, Area::Dst, part, radix);
    plan.round().copy(own, relay.own_place);
    for (child, spans) in relay.children {
        plan.recv(child, spans);
    }
    if let Some((parent, spans)) = relay.parent {
        plan.round().send(parent, spans);
    }
}

fn scatter(plan: &mut Builder, call: &Call, part: Extent, radix: usize) {
    let own = call.own_block(Area::Dst, Area::Src, part);
    let relay = Relay::new(plan, call, own, Area::Src, part, radix);
    if let Some((parent, spans)) = relay.parent {
        plan.round().recv(parent, spans);
    }
    plan.round().copy(relay.own_place, own);
    for (child, spans) in relay.children.into_iter().rev() {
        plan.send(child, spans);
    }
}

/// Where a rank keeps the blocks of its subtree, and which of them travel to or from whom.
struct Relay {
    own_place: Span,
    parent: Option<(usize, Vec<Span>)>,
    children: Vec<(usize, Vec<Span>)>,
}

impl Relay {
    fn new(
        plan: &mut Builder,
        call: &Call,
        own: Span,
        root_area: Area,
        part: Extent,
        radix: usize,
    ) -> Self {
        let (group, blocks) = (call.rooted_team(), call.block_parts(root_area, part));
        let (parent, subtrees) = knomial_links(group, radix);
        let (me, parent) = (group.me(), parent.map(|parent| group.rank(parent)));
        let subtree = me..subtrees.last().map_or(me + 1, |last| last.end);
        let store = match parent {
            None => None,
            Some(parent) if subtrees.is_empty() => {
                return Self {
                    own_place: own,
                    parent: Some((parent, vec![own])),
                    children: vec![],
                };
            }
            Some(_) => Some(plan.scratch(subtree.len() * part.bytes)),
        };
        // Every rank cuts messages as the root's buffer is cut, so that both ends agree.
        let places = |members: std::ops::Range<usize>| {
            let mut spans = blocks.arc(group.rank(members.start), members.len(), group.size());
            if let Some(store) = store {
                let mut offset = (members.start - me) * part.bytes;
                for span in &mut spans {
                    *span = store.slice(Extent { offset, bytes: span.bytes() });
                    offset += span.bytes();
                }
            }
            spans
        };
        let children = subtrees.into_iter().map(|below| (group.rank(below.start), places(below)));
        Self {
            own_place: places(me..me + 1)[0],
            parent: parent.map(|parent| (parent, places(subtree))),
            children: children.collect(),
        }
    }
}
