//! Trees over a group, and data flowing up and down them.

use std::ops::Range;

use super::{Builder, Group};
use crate::{Extent, Span};

/// One rank's place in a tree. Its root is member 0 of the group that it was made from.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    parent: Option<usize>,
    /// Each with the weight of its subtree. Those with the least work below them come first.
    children: Vec<(usize, usize)>,
}

impl Tree {
    /// The k-nomial tree, `log(n)` deep.
    pub fn knomial(group: Group, radix: usize) -> Self {
        let (parent, subtrees) = knomial_links(group, radix);
        let child = |subtree: Range<usize>| (group.rank(subtree.start), group.weight(subtree));
        let children = subtrees.into_iter().map(child).collect();
        Self { parent: parent.map(|parent| group.rank(parent)), children }
    }

    /// The tree in which all others are children of the root.
    pub fn flat(group: Group) -> Self {
        Self::knomial(group, group.size())
    }

    /// Two binary trees below the root. A rank with children in one is a leaf of the other, so
    /// with half the data on each, no rank sends more than the whole.
    pub fn double_binary(group: Group) -> [Self; 2] {
        let last = group.size() - 1;
        // Leaves are at odd places, so the second tree swaps odd and even.
        let second = if last.is_multiple_of(2) {
            Self::binary(group, |place| last + 1 - place, |member| last + 1 - member)
        } else {
            Self::binary(group, |place| place % last + 1, |member| (member + last - 2) % last + 1)
        };
        [Self::binary(group, |place| place, |member| member), second]
    }

    /// The in-order tree over places `1..n`, where a place's height is its trailing zeros.
    fn binary(
        group: Group,
        member_at: impl Fn(usize) -> usize,
        place_of: impl Fn(usize) -> usize,
    ) -> Self {
        let last = group.size() - 1;
        if last == 0 {
            return Self::default();
        }
        let rank_at = |place| group.rank(member_at(place));
        let child_at = |place: usize| {
            let reach = (1 << place.trailing_zeros()) - 1;
            let subtree = place - reach..=last.min(place + reach);
            (rank_at(place), group.weight(subtree.map(&member_at)))
        };
        let top = 1 << last.ilog2();
        if group.me() == 0 {
            return Self { parent: None, children: vec![child_at(top)] };
        }
        let place = place_of(group.me());
        let bit = 1 << place.trailing_zeros();
        let is_left_child = place & (2 * bit) == 0 && place + bit <= last;
        let parent = match place {
            _ if place == top => group.rank(0),
            _ if is_left_child => rank_at(place + bit),
            _ => rank_at(place - bit),
        };
        let lower_bits = || (0..place.trailing_zeros()).rev().map(|height| 1 << height);
        let left = lower_bits().map(|lower| place - lower).next();
        let right = lower_bits().map(|lower| place + lower).find(|&child| child <= last);
        Self {
            parent: Some(parent),
            children: right.into_iter().chain(left).map(child_at).collect(),
        }
    }

    /// This tree with `below`, whose root is this rank, hung from it.
    pub fn grafted(self, below: &Self) -> Self {
        Self { parent: self.parent, children: [&below.children[..], &self.children].concat() }
    }

    /// Whether this rank is the root.
    pub fn is_root(&self) -> bool {
        self.parent.is_none()
    }

    /// Passes the root's `spans` down to every rank.
    pub fn broadcast(&self, plan: &mut Builder, spans: &[Span]) {
        if let Some(parent) = self.parent {
            plan.round().recv(parent, spans.iter().copied());
        }
        plan.round()
            .multicast(self.children.iter().rev().map(|child| child.0), spans.iter().copied());
    }

    /// Reduces every rank's `input` up to the root's `output`. Other ranks keep their partial
    /// result in their `output`, or in scratch if they have none.
    pub fn reduce(&self, plan: &mut Builder, input: Span, output: Option<Span>) {
        let mut sum = input;
        if self.is_root() || !self.children.is_empty() {
            sum = output.unwrap_or_else(|| plan.scratch_for(input));
            plan.round().accumulate((input, 1), self.children.iter().copied(), sum);
        }
        if let Some(parent) = self.parent {
            plan.round().send(parent, [sum]);
        }
    }

    /// Tells the root that every rank has come.
    pub fn fan_in(&self, plan: &mut Builder) {
        plan.round();
        for &(child, _) in &self.children {
            plan.recv(child, [Span::EMPTY]);
        }
        if let Some(parent) = self.parent {
            plan.round().send(parent, [Span::EMPTY]);
        }
    }

    /// Tells every rank that the root has come.
    pub fn fan_out(&self, plan: &mut Builder) {
        self.broadcast(plan, &[Span::EMPTY]);
    }

    /// Gives each of `trees` a lane and an equal part of `total_bytes`.
    pub fn share(
        trees: &[Self],
        plan: &mut Builder,
        total_bytes: usize,
        mut body: impl FnMut(&mut Builder, &Self, Extent),
    ) {
        let element_bytes = plan.element_bytes();
        let share = (total_bytes / element_bytes).div_ceil(trees.len()) * element_bytes;
        for (index, tree) in trees.iter().enumerate() {
            if index > 0 {
                plan.lane();
            }
            let offset = total_bytes.min(index * share);
            body(plan, tree, Extent { offset, bytes: share.min(total_bytes - offset) });
        }
    }
}

/// This member's parent in the k-nomial tree, and the members under each child, smallest first.
pub(crate) fn knomial_links(group: Group, radix: usize) -> (Option<usize>, Vec<Range<usize>>) {
    let (me, size, radix) = (group.me(), group.size(), radix.max(2));
    let mut subtrees = Vec::new();
    for stride in group.strides(radix) {
        let digit = me / stride % radix;
        if digit != 0 {
            return (Some(me - digit * stride), subtrees);
        }
        let children = group.hops(stride, radix).map(|hop| me + hop).filter(|&child| child < size);
        subtrees.extend(children.map(|child| child..size.min(child + stride)));
    }
    (None, subtrees)
}
