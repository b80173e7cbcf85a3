//! A buffer as a block for each member of a group.

use std::ops::Range;

use super::Builder;
use crate::{Area, Extent, Span};

/// Long vectors are cut at cache lines, which keeps vector loads aligned.
const CACHE_LINE: usize = 64;

/// Says which bytes belong to which member of a group.
#[derive(Clone, Debug)]
pub struct Blocks(Layout);

#[derive(Clone, Debug)]
enum Layout {
    /// `adjacent` is stated, not derived, because both ends of a message must cut it alike.
    Strided {
        first: Span,
        stride: usize,
        adjacent: bool,
    },
    Split {
        whole: Span,
        parts: usize,
        unit: usize,
    },
    Table(Area),
    Listed(Vec<Vec<Span>>),
}

impl Blocks {
    /// Equal blocks that begin `stride` bytes apart.
    pub fn strided(first: Span, stride: usize) -> Self {
        Self(Layout::Strided { first, stride, adjacent: first.bytes() == stride })
    }

    /// `whole` in `parts` nearly equal blocks, of which the first is a longest.
    /// Members beyond them have none.
    pub fn split(whole: Span, parts: usize, element_bytes: usize) -> Self {
        let by_lines =
            CACHE_LINE.is_multiple_of(element_bytes) && whole.bytes() / parts >= 8 * CACHE_LINE;
        let unit = if by_lines { CACHE_LINE } else { element_bytes };
        Self(Layout::Split { whole, parts, unit })
    }

    /// The blocks of a vector call.
    pub fn table(area: Area) -> Self {
        Self(Layout::Table(area))
    }

    /// Any number of spans for each member.
    pub fn listed(members: impl IntoIterator<Item = Vec<Span>>) -> Self {
        Self(Layout::Listed(members.into_iter().collect()))
    }

    /// Scratch for `members` strided blocks, which is cut into messages as they are.
    pub(crate) fn in_scratch(&self, plan: &mut Builder, members: usize) -> Self {
        let Layout::Strided { first, adjacent, .. } = self.0 else {
            panic!("only strided blocks have a size that a plan knows");
        };
        let stride = first.bytes();
        let first = plan.scratch(members * stride).slice(Extent { offset: 0, bytes: stride });
        Self(Layout::Strided { first, stride, adjacent })
    }

    /// The block of a member that has exactly one.
    pub fn block(&self, member: usize) -> Span {
        match &self.0 {
            &Layout::Strided { first, stride, .. } => {
                first.slice(Extent { offset: member * stride, bytes: first.bytes() })
            }
            &Layout::Table(area) => Span::block(area, member),
            Layout::Split { .. } | Layout::Listed(_) => self.of(member)[0],
        }
    }

    /// The spans of one member, as they were given.
    pub fn of(&self, member: usize) -> Vec<Span> {
        match &self.0 {
            Layout::Listed(lists) => lists[member].clone(),
            _ => self.range(member..member + 1),
        }
    }

    /// The blocks of `members`, in as few spans as hold them in every call.
    pub fn range(&self, members: Range<usize>) -> Vec<Span> {
        match &self.0 {
            _ if members.is_empty() => Vec::new(),
            &Layout::Strided { first, stride, adjacent: true } => {
                let (offset, bytes) = (members.start * stride, members.len() * stride);
                vec![first.slice(Extent { offset, bytes })]
            }
            Layout::Strided { .. } | Layout::Table(_) => {
                members.map(|member| self.block(member)).collect()
            }
            &Layout::Split { parts, .. } if members.start >= parts => Vec::new(),
            &Layout::Split { whole, parts, unit } => {
                let units = whole.bytes().div_ceil(unit);
                let start_of = |part: usize| {
                    whole.bytes().min(unit * (part * (units / parts) + part.min(units % parts)))
                };
                let (offset, end) = (start_of(members.start), start_of(members.end.min(parts)));
                vec![whole.slice(Extent { offset, bytes: end - offset })]
            }
            Layout::Listed(lists) => join_adjacent(lists[members].iter().flatten().copied()),
        }
    }

    /// The blocks of any `members` that have one each, in as few spans as hold them in that order.
    pub fn pick(&self, members: impl IntoIterator<Item = usize>) -> Vec<Span> {
        join_adjacent(members.into_iter().map(|member| self.block(member)))
    }

    /// The blocks of `length` members from `start`, going round a group of `size`.
    pub(crate) fn arc(&self, start: usize, length: usize, size: usize) -> Vec<Span> {
        let (start, end) = (start % size, start % size + length);
        let mut spans = self.range(start..end.min(size));
        spans.extend(self.range(0..end.saturating_sub(size)));
        spans
    }
}

fn join_adjacent(spans: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut joined: Vec<Span> = Vec::new();
    for span in spans {
        match joined.last_mut().and_then(|last| Some((last.joined(span)?, last))) {
            Some((both, last)) => *last = both,
            None => joined.push(span),
        }
    }
    joined
}
