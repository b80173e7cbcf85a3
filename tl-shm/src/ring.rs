//! The ring of packets from one context to another: one writer, one reader.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::compiler_fence;

use ucc_base::copy::{LINE, Method, copy, prefetch, prefetch_for_writing};
use ucc_proto::transport::Header;

use crate::sync::{AtomicU32, AtomicU64, Plain};

pub const SLOTS: usize = 16;
const SLOT_BYTES: usize = 512;
pub const INLINE_BYTES: usize = SLOT_BYTES - size_of::<AtomicU64>() - size_of::<Header>();
/// The payload that shares a line with the header.
pub const FIRST_LINE_BYTES: usize = LINE - (SLOT_BYTES - INLINE_BYTES);
const NO_CELL: u16 = u16::MAX;

/// The word that publishes a packet shares a cache line with its header and first 16 bytes, so a
/// small message costs one cache miss.
#[repr(C, align(128))]
struct Slot {
    /// From the low end: the packet's number plus 1 (16 bits), its cell (16), its length (16),
    /// and how many packets its writer has released from the ring the other way (16).
    state: AtomicU64,
    header: Plain<Header>,
    inline: Plain<[u8; INLINE_BYTES]>,
}

/// All zeros is an empty ring.
#[repr(C)]
pub struct Ring {
    slots: [Slot; SLOTS],
    /// How many packets the reader has released. The writer looks only when it runs out of room.
    released: AtomicU32,
}

/// Where a packet's bytes are.
pub enum Payload<'a> {
    Inline(&'a [u8]),
    /// `note` takes the place of inline bytes.
    Cell {
        cell: u16,
        bytes: usize,
        note: [u32; 2],
    },
}

impl Ring {
    #[inline(always)]
    fn slot(&self, number: u32) -> &Slot {
        &self.slots[number as usize % SLOTS]
    }

    /// Writes and publishes a packet. A cell's bytes are published with it, and so is `credit`: see
    /// [`credit_in`](Self::credit_in).
    ///
    /// # Safety
    /// The caller is the only writer, `number` is its next packet, and the reader has released
    /// packet `number - SLOTS`.
    #[inline(always)]
    pub unsafe fn write(&self, number: u32, header: &Header, payload: Payload, credit: u32) {
        let slot = self.slot(number);
        let (cell, bytes) = match payload {
            Payload::Cell { cell, bytes, note } => {
                // SAFETY: the slot is the writer's until it is published.
                unsafe { slot.inline.for_writing().cast::<[u32; 2]>().write_unaligned(note) };
                (cell, bytes)
            }
            Payload::Inline(data) => {
                // SAFETY: the slot is the writer's until it is published.
                unsafe {
                    let to = (&mut *slot.inline.for_writing())[..data.len()].as_mut_ptr();
                    // The first line goes last and at once, or a polling reader takes it twice.
                    let (first, rest) = data.split_at(data.len().min(FIRST_LINE_BYTES));
                    if !rest.is_empty() {
                        copy(rest.as_ptr(), to.add(first.len()), rest.len(), Method::Vector);
                        compiler_fence(Release);
                    }
                    copy(first.as_ptr(), to, first.len(), Method::Vector);
                }
                (NO_CELL, data.len())
            }
        };
        // SAFETY: as above.
        unsafe {
            // Word by word, as the caller stored them: wider loads would stall.
            for (index, word) in header.iter().enumerate() {
                slot.header.for_writing().cast::<u64>().add(index).write_volatile(*word);
            }
        }
        let stamp = number.wrapping_add(1) as u16;
        let [stamp, cell, bytes, credit] =
            [stamp, cell, bytes as u16, credit as u16].map(u64::from);
        slot.state.store(stamp | cell << 16 | bytes << 32 | credit << 48, Release);
    }

    /// The packet of this number, if it has been published.
    ///
    /// # Safety
    /// The caller is the only reader, `number` is its next packet, and it lets go of the result
    /// before it releases that packet.
    #[inline(always)]
    pub unsafe fn read(&self, number: u32) -> Option<(&Header, Payload<'_>)> {
        let slot = self.slot(number);
        let state = slot.state.load(Acquire);
        if state as u16 != number.wrapping_add(1) as u16 {
            return None;
        }
        let (cell, bytes) = ((state >> 16) as u16, usize::from((state >> 32) as u16));
        // SAFETY: the writer leaves a published slot alone until it is released.
        let (header, inline) =
            unsafe { (&*slot.header.for_reading(), &*slot.inline.for_reading()) };
        Some(match cell {
            NO_CELL => (header, Payload::Inline(&inline[..bytes.min(INLINE_BYTES)])),
            _ => {
                let note = bytemuck::pod_read_unaligned(&inline[..8]);
                (header, Payload::Cell { cell, bytes, note })
            }
        })
    }

    /// The low bits of the count of released packets that came with a packet that has been read.
    /// Ranks that talk both ways learn of room from it, and save two cache misses.
    #[inline(always)]
    pub fn credit_in(&self, number: u32) -> u16 {
        (self.slot(number).state.load(Acquire) >> 48) as u16
    }

    /// Asks for the first line of a slot.
    #[inline(always)]
    pub fn expect(&self, number: u32) {
        prefetch(std::ptr::from_ref(self.slot(number)).cast());
    }

    /// Asks for the further lines of a slot, so that they come together with the first and not
    /// after it.
    #[inline(always)]
    pub fn prefetch(&self, number: u32, inline_bytes: usize) {
        self.further_lines(number, inline_bytes).for_each(prefetch);
    }

    /// Starts to take a free slot's lines back from the reader's cache. Between chiplets that takes
    /// as long as the packet's own way, and it can pass while the next call is being made.
    #[inline(always)]
    pub fn prefetch_for_write(&self, number: u32, inline_bytes: usize) {
        prefetch_for_writing(std::ptr::from_ref(self.slot(number)).cast());
        self.further_lines(number, inline_bytes).for_each(prefetch_for_writing);
    }

    #[inline(always)]
    fn further_lines(&self, number: u32, inline_bytes: usize) -> impl Iterator<Item = *const u8> {
        let start = std::ptr::from_ref(self.slot(number)).cast::<u8>();
        let count = (inline_bytes + LINE - 1 - FIRST_LINE_BYTES) / LINE;
        (0..count).map(move |line| start.wrapping_add((line + 1) * LINE))
    }

    /// Gives the first `count` packets back to the writer.
    #[inline(always)]
    pub fn release(&self, count: u32) {
        self.released.store(count, Release);
    }

    #[inline(always)]
    pub fn released(&self) -> u32 {
        self.released.load(Acquire)
    }
}

#[cfg(test)]
impl Default for Ring {
    fn default() -> Self {
        let slot = |_| Slot {
            state: AtomicU64::new(0),
            header: Plain::new(Header::default()),
            inline: Plain::new([0; INLINE_BYTES]),
        };
        Self { slots: std::array::from_fn(slot), released: AtomicU32::new(0) }
    }
}
