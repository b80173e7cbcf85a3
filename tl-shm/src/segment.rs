//! The memory that a context shares with its peers. The owner writes packets into it.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use ucc_core::transport::Doorbell;

use crate::cells;
use crate::mapping::{self, Mapping};
use crate::ring::{Payload, Ring};
use crate::signals::{Alerts, Leases};

/// The most contexts on its node that one context can talk to.
pub const MAX_PEERS: usize = 1024;
/// The most offers that can be read directly at one time. Further ones go as packets.
pub const LEASES: usize = 512;

/// What peers read often and anyone writes seldom, so it stays in their caches.
#[repr(C, align(4096))]
pub struct Front {
    pub token: AtomicU64,
    pub is_closed: AtomicU32,
    is_sleeping: AtomicU32,
    /// By the ring that the owner has assigned to the peer.
    pub alerts: Alerts<{ MAX_PEERS / 64 }>,
    pub leases: Leases<LEASES>,
}

/// All zeros is a valid value. Most of it is never touched, and takes no memory.
#[repr(C)]
struct Layout {
    front: Front,
    /// The token of each ring's reader.
    readers: [AtomicU64; MAX_PEERS],
    rings: [Ring; MAX_PEERS],
}

const CELLS_OFFSET: usize = size_of::<Layout>();
const SEGMENT_BYTES: usize = CELLS_OFFSET + cells::TOTAL_BYTES;

pub struct Segment(Mapping);

impl Segment {
    pub fn create(token: u64) -> io::Result<(Self, File)> {
        let file = mapping::create_file(c"ucc-shm", SEGMENT_BYTES)?;
        let segment = Self(Mapping::new(&file)?);
        segment.front().token.store(token, Release);
        Ok((segment, file))
    }

    pub fn attach(pid: u32, fd: u32, token: u64) -> io::Result<Self> {
        let segment = Self(Mapping::new(&mapping::open_file_of(pid, fd)?)?);
        segment.0.prefault(0, offset_of!(Layout, readers) + 1);
        if segment.0.bytes() != SEGMENT_BYTES || segment.front().token.load(Acquire) != token {
            return Err(io::Error::other("the process with that number is another one"));
        }
        Ok(segment)
    }

    #[inline(always)]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and large enough, and every field may be shared.
        unsafe { &*self.0.base().cast() }
    }

    #[inline(always)]
    pub fn front(&self) -> &Front {
        &self.layout().front
    }

    #[inline(always)]
    pub fn ring(&self, index: usize) -> &Ring {
        &self.layout().rings[index]
    }

    /// The address of a byte of the cells.
    #[inline(always)]
    pub fn cell_at(&self, offset: usize) -> *mut u8 {
        self.0.base().wrapping_add(CELLS_OFFSET + offset)
    }

    /// The bytes of a packet that was read from one of this segment's rings.
    #[inline(always)]
    pub fn bytes_of<'a>(&'a self, payload: Payload<'a>, mapped: &mut cells::CellSet) -> &'a [u8] {
        match payload {
            Payload::Inline(bytes) => bytes,
            Payload::Cell { cell, bytes } => {
                let (offset, capacity) = cells::extent(cell).unwrap_or_default();
                if mapped.insert(cell) {
                    self.0.prefault(CELLS_OFFSET + offset, capacity);
                }
                // SAFETY: the range is inside the cell, which stays as it is until the release.
                unsafe { std::slice::from_raw_parts(self.cell_at(offset), bytes.min(capacity)) }
            }
        }
    }

    pub fn assign_ring(&self, index: usize, reader: u64) {
        self.layout().readers[index].store(reader, Release);
    }

    /// The ring that the owner last assigned to `reader`.
    pub fn find_ring(&self, reader: u64) -> Option<usize> {
        let tokens = self.layout().readers.iter().map(|token| token.load(Acquire));
        let assigned = tokens.take_while(|&token| token != 0).enumerate();
        let (index, _) = assigned.filter(|&(_, token)| token == reader).last()?;
        self.0.prefault(offset_of!(Layout, rings) + index * size_of::<Ring>(), size_of::<Ring>());
        Some(index)
    }

    /// Asks the owner to read from the peer that it has assigned this ring to.
    pub fn alert(&self, ring: usize) {
        self.front().alerts.raise(ring);
        self.wake();
    }

    /// Wakes the owner if it sleeps. With no fence here a wake-up can be missed, which costs one
    /// short sleep. A fence would cost every packet a cache miss.
    #[inline(always)]
    pub fn wake(&self) {
        let word = &self.front().is_sleeping;
        if word.load(Relaxed) != 0 {
            word.store(0, Relaxed);
            futex(word, libc::FUTEX_WAKE, i32::MAX, None);
        }
    }
}

impl Doorbell for Segment {
    fn sleep(&self, timeout: Duration) {
        let word = &self.front().is_sleeping;
        word.store(1, Relaxed);
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        futex(word, libc::FUTEX_WAIT, 1, Some(&timeout));
        word.store(0, Relaxed);
    }
}

#[cold]
fn futex(word: &AtomicU32, operation: i32, value: i32, timeout: Option<&libc::timespec>) {
    let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid for the call. Any outcome is as good as a spurious wake-up.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
