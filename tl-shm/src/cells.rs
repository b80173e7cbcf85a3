//! The sender's pool of cells, which hold the bytes of packets too large for a slot.
//!
//! One pool serves all of a sender's rings, so a node's memory grows with its ranks and not with
//! their pairs. Only the sender keeps these books: a cell is free once its packets are released.

/// Most packets of a wide collective are small, and each needs a cell.
const SMALL: Class = Class { first: 0, count: 256, bytes: 4 << 10 };
const LARGE: Class = Class { first: SMALL.count, count: 64, bytes: 32 << 10 };

const _: () = assert!(LARGE.bytes <= u16::MAX as usize, "a slot has 16 bits for the length");

pub const SMALL_BYTES: usize = SMALL.bytes;
pub const LARGE_BYTES: usize = LARGE.bytes;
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
}

pub struct Cells {
    /// Small, then large. The last freed is the first reused, so few cells are ever touched.
    free: [Vec<u16>; 2],
    packets: Vec<u16>,
    shareable: Vec<(Origin, u16)>,
}

impl Cells {
    pub fn new() -> Self {
        let list = |class: Class| {
            (class.first..class.first + class.count).rev().map(|cell| cell as u16).collect()
        };
        let total = SMALL.count + LARGE.count;
        Self {
            free: [list(SMALL), list(LARGE)],
            packets: vec![0; total],
            shareable: Vec::with_capacity(total),
        }
    }

    pub fn has_small(&self) -> bool {
        !self.free[0].is_empty()
    }

    /// A free cell, now held by one packet.
    #[inline]
    pub fn take(&mut self, large: bool) -> Option<u16> {
        let cell = self.free[usize::from(large)].pop()?;
        self.packets[usize::from(cell)] = 1;
        Some(cell)
    }

    pub fn note_origin(&mut self, cell: u16, origin: Origin) {
        self.shareable.push((origin, cell));
    }

    /// The cell that already has these bytes, now held by one more packet.
    pub fn share(&mut self, origin: Origin) -> Option<u16> {
        let &(_, cell) = self.shareable.iter().rfind(|(known, _)| *known == origin)?;
        self.packets[usize::from(cell)] += 1;
        Some(cell)
    }

    /// One packet that held the cell has been released.
    #[inline]
    pub fn put_back(&mut self, cell: u16) {
        let packets = &mut self.packets[usize::from(cell)];
        *packets -= 1;
        if *packets == 0 {
            self.free[usize::from(is_large(cell))].push(cell);
            self.shareable.retain(|&(_, known)| known != cell);
        }
    }
}
