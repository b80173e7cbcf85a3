//! The sender's pool of cells, which hold the bytes of packets too large for a slot.
//!
//! One pool serves all of a sender's rings, so a node's memory grows with its ranks and not with
//! their pairs. Only the sender keeps these books: a cell is free once its packets are released.

use std::ops::Range;

use ucc_base::copy::PAGE;

/// Most packets of a wide collective are small, and each needs a cell.
const SMALL: Class = Class { first: 0, count: 256, bytes: 4 << 10 };
const LARGE: Class = Class { first: SMALL.count, count: 64, bytes: 32 << 10 };

const _: () = assert!(LARGE.bytes <= u16::MAX as usize, "a slot has 16 bits for the length");

pub const SMALL_BYTES: usize = SMALL.bytes;
pub const LARGE_BYTES: usize = LARGE.bytes;
pub const LARGE_TOTAL_BYTES: usize = LARGE.count * LARGE.bytes;
pub const TOTAL_BYTES: usize = SMALL.count * SMALL.bytes + LARGE.count * LARGE.bytes;

struct Class {
    first: usize,
    count: usize,
    bytes: usize,
}

/// A cell's offset in the pool and its size. A number from a peer may be no cell at all.
#[inline(always)]
pub fn extent(cell: u16) -> Option<(usize, usize)> {
    match usize::from(cell) {
        cell if cell < LARGE.first => Some((cell * SMALL.bytes, SMALL.bytes)),
        cell if cell < LARGE.first + LARGE.count => {
            Some((SMALL.count * SMALL.bytes + (cell - LARGE.first) * LARGE.bytes, LARGE.bytes))
        }
        _ => None,
    }
}

#[inline(always)]
pub fn is_large(cell: u16) -> bool {
    usize::from(cell) >= LARGE.first
}

/// What a cell that several peers may want is a copy of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub version: u64,
    pub address: usize,
    pub bytes: usize,
    /// A reader that has asked for the other kind of store gets a cell of its own.
    pub is_streamed: bool,
}

/// A cell that has its bytes.
#[derive(Clone, Copy)]
pub struct Filled {
    pub cell: u16,
    /// How long the copy took, if it was timed.
    pub nanoseconds: u32,
}

/// A set of cells, with whole words for each class.
#[derive(Clone, Copy, Default)]
pub struct CellSet([u64; (SMALL.count + LARGE.count) / 64]);

impl CellSet {
    #[inline(always)]
    pub fn contains(&self, cell: u16) -> bool {
        self.0.get(usize::from(cell / 64)).is_some_and(|word| word >> (cell % 64) & 1 == 1)
    }

    /// Adds a cell, and says whether it is new.
    #[inline(always)]
    pub fn insert(&mut self, cell: u16) -> bool {
        let bit = 1 << (cell % 64);
        self.0
            .get_mut(usize::from(cell / 64))
            .is_some_and(|word| std::mem::replace(word, *word | bit) & bit == 0)
    }

    #[inline]
    fn first_in(&self, cells: Range<usize>) -> Option<usize> {
        let mut cell = cells.start;
        while cell < cells.end {
            match self.0[cell / 64] >> (cell % 64) {
                0 => cell = cell / 64 * 64 + 64,
                bits => {
                    return Some(cell + bits.trailing_zeros() as usize)
                        .filter(|&it| it < cells.end);
                }
            }
        }
        None
    }
}

/// The cells that a reader gets while they last. If it got all in turn, every rank of a wide node
/// would come to map every other's whole pool.
pub fn home(large: bool, reader: usize, readers: usize) -> Range<usize> {
    let class = if large { LARGE } else { SMALL };
    let share = (class.count >> readers.next_power_of_two().ilog2()).max(1);
    let start = class.first + reader * share % class.count;
    start..start + share
}

/// All cells of one size.
pub fn all(large: bool) -> Range<usize> {
    home(large, 0, 1)
}

pub struct Cells {
    /// A bit for each cell.
    free: CellSet,
    packets: Vec<u16>,
    /// How many of each cell's pages the sender has written.
    used_pages: Vec<u8>,
    shareable: Vec<(Origin, Filled)>,
}

impl Cells {
    pub fn new() -> Self {
        let total = SMALL.count + LARGE.count;
        Self {
            free: CellSet([u64::MAX; _]),
            packets: vec![0; total],
            used_pages: vec![0; total],
            shareable: Vec::with_capacity(total),
        }
    }

    pub fn has_small(&self) -> bool {
        self.first_free(all(false)).is_some()
    }

    /// The cell that [`take`](Self::take) would give.
    #[inline]
    pub fn first_free(&self, among: Range<usize>) -> Option<u16> {
        self.free.first_in(among).map(|cell| cell as u16)
    }

    /// The first free one of these cells, now held by one packet.
    #[inline]
    pub fn take(&mut self, among: Range<usize>) -> Option<u16> {
        let cell = self.free.first_in(among)?;
        self.free.0[cell / 64] &= !(1 << (cell % 64));
        self.packets[cell] = 1;
        Some(cell as u16)
    }

    /// The pages that a fill of `bytes` is the first to write. They then count as written.
    #[inline]
    pub fn new_pages(&mut self, cell: u16, bytes: usize) -> Range<usize> {
        let used = &mut self.used_pages[usize::from(cell)];
        let before = *used;
        *used = before.max(bytes.div_ceil(PAGE) as u8);
        before.into()..(*used).into()
    }

    pub fn note_origin(&mut self, filled: Filled, origin: Origin) {
        self.shareable.push((origin, filled));
    }

    /// The cell that already has these bytes, now held by one more packet.
    pub fn share(&mut self, origin: Origin) -> Option<Filled> {
        let &(_, filled) = self.shareable.iter().rfind(|(known, _)| *known == origin)?;
        self.packets[usize::from(filled.cell)] += 1;
        Some(filled)
    }

    /// One packet that held the cell has been released.
    #[inline]
    pub fn put_back(&mut self, cell: u16) {
        let packets = &mut self.packets[usize::from(cell)];
        *packets -= 1;
        if *packets == 0 {
            self.free.insert(cell);
            self.shareable.retain(|&(_, known)| known.cell != cell);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn homes_tile_their_class_and_a_full_one_gives_nothing() {
        assert_eq!([home(false, 0, 63), home(false, 62, 63)], [0..4, 248..252]);
        assert_eq!([home(true, 1, 2), home(true, 700, 1024)], [288..320, 316..317]);
        let mut pool = Cells::new();
        assert_eq!([(); 3].map(|()| pool.take(63..65)), [Some(63), Some(64), None]);
        pool.put_back(64);
        assert_eq!([pool.first_free(63..64), pool.first_free(63..65)], [None, Some(64)]);
        assert_eq!(pool.take(63..65), Some(64));
    }

    #[test]
    fn a_longer_fill_of_a_used_cell_has_new_pages() {
        let mut pool = Cells::new();
        let pages = [4097, 16 << 10, 5000, 32 << 10, 32 << 10].map(|it| pool.new_pages(256, it));
        assert_eq!(pages, [0..2, 2..4, 4..4, 4..8, 8..8]);
        assert_eq!(pool.new_pages(257, 8192), 0..2);
    }
}
