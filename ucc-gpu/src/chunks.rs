//! A large send that peers cannot map goes chunk by chunk through a ring in shareable memory.
//!
//! Its descriptor states the ring's size. The receiver takes the chunks of all such messages of a
//! round side by side, once the round's other work is submitted, and frees each slot that it has read.

use std::ops::Range;

use crate::hal::CopyOp;

/// One slot is read while the other is filled.
pub const SLOTS: usize = 2;

/// The size of a call's device chunks, which is the same on all ranks.
#[derive(Clone, Copy)]
pub struct DeviceChunks {
    pub bytes: usize,
}

impl DeviceChunks {
    pub fn count(self, bytes: usize) -> usize {
        bytes.div_ceil(self.bytes)
    }

    pub fn nth(self, index: usize) -> Part {
        Part::Chunk { at: index * self.bytes, bytes: self.bytes }
    }
}

/// Which of a round's work is meant.
#[derive(Clone, Copy)]
pub enum Part {
    /// The steps that read nothing from a ring.
    Whole,
    /// One chunk of each of the others.
    Chunk { at: usize, bytes: usize },
}

impl Part {
    /// The bytes of a step that belong to this part, if any do.
    pub fn of(self, is_chunked: bool, length: usize) -> Option<Range<usize>> {
        let range = match self {
            Self::Whole if !is_chunked => 0..length,
            Self::Chunk { at, bytes } if is_chunked => at..length.min(at + bytes),
            _ => return None,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// Shareable memory that the bytes of a send pass through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ring {
    /// The address and the size of the send.
    pub span: (usize, usize),
    pub address: usize,
    pub bytes: usize,
}

impl Ring {
    /// The copy that puts a chunk in its slot, if the send has such a chunk.
    pub fn fill(&self, chunk: Part) -> Option<CopyOp> {
        let range = chunk.of(true, self.span.1)?;
        let (to, from) = (self.address + range.start % self.bytes, self.span.0 + range.start);
        Some(CopyOp { to, from, bytes: range.len(), local: true })
    }
}
