//! Making and cutting spans.

use crate::{Area, Extent, Length, Span, Start};

impl Span {
    /// What a message carries when it only signals.
    pub const EMPTY: Self = Self::fixed(Area::Scratch, 0, 0);

    /// A span that is the same in every call.
    pub const fn fixed(area: Area, offset: usize, bytes: usize) -> Self {
        Self { area, start: Start::At(offset), length: Length::Bytes(bytes) }
    }

    /// A block of a vector call.
    pub const fn block(area: Area, index: usize) -> Self {
        Self { area, start: Start::Block(index), length: Length::Block(area, index) }
    }

    /// Where the span lies, unless that depends on a call's counts.
    pub fn fixed_extent(self) -> Option<Extent> {
        match (self.start, self.length) {
            (Start::At(offset), Length::Bytes(bytes)) => Some(Extent { offset, bytes }),
            _ => None,
        }
    }

    /// The length of a fixed span.
    ///
    /// # Panics
    /// If the span is a block of a vector call.
    pub fn bytes(self) -> usize {
        self.known_extent().bytes
    }

    /// A part of a fixed span.
    ///
    /// # Panics
    /// If the span is a block of a vector call.
    pub fn slice(self, part: Extent) -> Self {
        Self::fixed(self.area, self.known_extent().offset + part.offset, part.bytes)
    }

    /// Both spans as one, if `next` begins where this one ends in every call.
    pub fn joined(self, next: Self) -> Option<Self> {
        let (first, second) = (self.fixed_extent()?, next.fixed_extent()?);
        (self.area == next.area && first.offset + first.bytes == second.offset)
            .then(|| Self::fixed(self.area, first.offset, first.bytes + second.bytes))
    }

    fn known_extent(self) -> Extent {
        self.fixed_extent().expect("a plan cannot measure or cut a block of a vector call")
    }
}
