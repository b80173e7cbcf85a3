//! A large send that cannot be shared goes piece by piece through a ring of shareable memory.
//!
//! Its offer states the ring's size. The receiver takes the pieces of all such arrivals of a round
//! side by side, once the round's other work is submitted, and frees each slot that it has read.

use std::ops::Range;

use super::supplies::{Arena, Place, Supplies};
use crate::Reducer;
use crate::device::{Policy, Space, Transfer};

/// One slot is read while the other is filled.
pub(super) const SLOTS: usize = 2;

/// The size of a call's pieces, which is the same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    pub bytes: usize,
}

impl Pieces {
    pub fn new(policy: &Policy, reducer: Option<&Reducer>) -> Self {
        let element_bytes = reducer.map_or(1, Reducer::element_bytes).max(1);
        Self { bytes: policy.piece_bytes.next_multiple_of(element_bytes) }
    }

    pub fn count(self, bytes: usize) -> usize {
        bytes.div_ceil(self.bytes)
    }

    pub fn nth(self, index: usize) -> Part {
        Part::Piece { at: index * self.bytes, bytes: self.bytes }
    }

    /// The size of a ring whose slots are reused.
    pub fn ring_bytes(self, bytes: usize) -> usize {
        bytes.min(SLOTS * self.bytes)
    }
}

/// Which of a round's work is meant.
#[derive(Clone, Copy)]
pub(super) enum Part {
    /// The steps that read nothing from a ring.
    Whole,
    /// One piece of each of the others.
    Piece { at: usize, bytes: usize },
}

impl Part {
    /// The bytes of a step that belong to this part, if any do.
    pub fn of(self, is_in_pieces: bool, length: usize) -> Option<Range<usize>> {
        let range = match self {
            Self::Whole if !is_in_pieces => 0..length,
            Self::Piece { at, bytes } if is_in_pieces => at..length.min(at + bytes),
            _ => return None,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// Where a receiver finds a message.
#[derive(Clone, Copy)]
pub(super) struct Arrived {
    pub start: Place,
    /// Set if it comes in pieces.
    pub ring_bytes: Option<usize>,
}

impl Arrived {
    pub fn at(self, offset: usize) -> Place {
        let offset = self.ring_bytes.map_or(offset, |ring_bytes| offset % ring_bytes);
        self.start.plus(offset)
    }
}

/// Shareable memory that the bytes of a send pass through.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    /// The address and the size of the send.
    pub span: (usize, usize),
    pub address: usize,
    pub bytes: usize,
}

impl Ring {
    pub fn new(
        span: (usize, usize),
        bytes: usize,
        supplies: &mut Supplies,
        arena: &mut Arena,
    ) -> Option<Self> {
        let address = supplies.room(arena, Space::Device, bytes, span.0).ok()?.address;
        Some(Self { span, address, bytes })
    }

    /// The copy that puts a piece in its slot, if the send has such a piece.
    pub fn fill(&self, piece: Part) -> Option<Transfer> {
        let range = piece.of(true, self.span.1)?;
        let (to, from) = (self.address + range.start % self.bytes, self.span.0 + range.start);
        Some(Transfer { to, from, bytes: range.len(), local: true })
    }
}
