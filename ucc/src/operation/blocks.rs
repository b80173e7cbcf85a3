//! Checks a buffer's blocks and gives their raw form.

use std::cell::Cell;

use super::{input, output};
use crate::{Blocks, Buffer, BufferMut, Error, Result, raw};

impl<B: Buffer, C: AsRef<[usize]>> Blocks<B, C> {
    pub(super) fn input(&self) -> Result<raw::Buffer<'_>> {
        let displacements = self.displacements.as_ref().map(C::as_ref);
        divide("source", input(&self.buffer), self.counts.as_ref(), displacements)
    }
}

impl<B: BufferMut, C: AsRef<[usize]>> Blocks<B, C> {
    /// The buffer as a whole, and as blocks. They are checked only if the rank uses them.
    pub(super) fn output(&mut self, used: bool) -> Result<[raw::Buffer<'_>; 2]> {
        // `as_ref` is the caller's code, so it is asked once: the lists checked are the lists used.
        let counts = self.counts.as_ref();
        let displacements = self.displacements.as_ref().map(C::as_ref);
        let whole = output(&mut self.buffer);
        if !used {
            return Ok([whole, raw::Buffer::NONE]);
        }
        let blocks = divide("destination", whole, counts, displacements)?;
        if let Some((first, second)) = displacements.and_then(|starts| overlap(counts, starts)) {
            return Err(Error::invalid(format!("destination blocks {first} and {second} overlap")));
        }
        Ok([whole, blocks])
    }
}

/// The input of a vector collective: [`Blocks`], or [`InPlace`](crate::InPlace).
pub trait BlockSource {
    fn blocks(&self) -> Result<Option<raw::Buffer<'_>>>;
}

impl<B: Buffer, C: AsRef<[usize]>> BlockSource for Blocks<B, C> {
    fn blocks(&self) -> Result<Option<raw::Buffer<'_>>> {
        self.input().map(Some)
    }
}

impl BlockSource for crate::InPlace {
    fn blocks(&self) -> Result<Option<raw::Buffer<'_>>> {
        Ok(None)
    }
}

pub(super) fn length(whole: &raw::Buffer) -> usize {
    if let raw::Elements::Count(count) = whole.elements { count } else { 0 }
}

/// Cuts a whole buffer into blocks, none of which may leave it.
fn divide<'a>(
    name: &str,
    whole: raw::Buffer<'a>,
    counts: &'a [usize],
    displacements: Option<&'a [usize]>,
) -> Result<raw::Buffer<'a>> {
    let (length, mut end) = (length(&whole), 0usize);
    for (block, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
        // The raw tier refuses lists of the wrong length.
        let start = displacements.map_or(end, |starts| starts.get(block).copied().unwrap_or(0));
        end = start.saturating_add(count);
        if end > length {
            return Err(Error::invalid(format!(
                "{name} block {block} has {count} elements from {start} on, \
                 but the buffer has {length}"
            )));
        }
    }
    Ok(with_counts(whole, counts, displacements))
}

pub(super) fn with_counts<'a>(
    whole: raw::Buffer<'a>,
    counts: &'a [usize],
    displacements: Option<&'a [usize]>,
) -> raw::Buffer<'a> {
    let (counts, displacements) =
        (raw::Counts::Usize(counts), displacements.map(raw::Counts::Usize));
    whole.with_elements(raw::Elements::Blocks { counts, displacements })
}

/// Two blocks that share an element, if any do.
fn overlap(counts: &[usize], starts: &[usize]) -> Option<(usize, usize)> {
    thread_local!(static ORDER: Cell<Vec<usize>> = const { Cell::new(Vec::new()) });
    let mut order = ORDER.try_with(Cell::take).unwrap_or_default();
    order.clear();
    order.extend((0..counts.len().min(starts.len())).filter(|&block| counts[block] > 0));
    order.sort_unstable_by_key(|&block| starts[block]);
    let mut neighbours = order.windows(2).map(|pair| (pair[0], pair[1]));
    let found = neighbours.find(|&(low, high)| starts[low] + counts[low] > starts[high]);
    let _ = ORDER.try_with(|spare| spare.set(order));
    found
}
