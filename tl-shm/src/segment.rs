//! The memory that a context shares with its peers. The owner writes packets into it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;
use rustix::thread::futex;
use ucc_base::memfd::{self, Mapping};
use ucc_proto::transport::Doorbell;

use crate::advice::Advice;
use crate::cells;
use crate::ring::{Payload, Ring};
use crate::signals::{Alerts, Leases};

/// The most contexts on its node that one context can talk to.
pub const MAX_PEERS: usize = 1024;
/// The most messages that can be read directly at one time. Further ones go as packets.
pub const LEASES: usize = 512;

/// What peers read often and anyone writes seldom, so it stays in their caches.
#[repr(C, align(4096))]
pub struct SegmentHeader {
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
    header: SegmentHeader,
    /// Whether each ring has had a packet. Its reader leaves it alone until then, so that a pair
    /// that never talks takes no memory.
    is_used: [AtomicBool; MAX_PEERS],
    /// The token of each ring's reader.
    readers: [AtomicU64; MAX_PEERS],
    /// Apart from the rings, whose lines keep moving between cores and take their neighbours along.
    advice: [Advice; MAX_PEERS],
    rings: [Ring; MAX_PEERS],
}

const CELLS_OFFSET: usize = size_of::<Layout>();
const SEGMENT_BYTES: usize = CELLS_OFFSET + cells::TOTAL_BYTES;

/// This process's own segments, by token. Ranks that are its threads share one mapping of each,
/// since one for each pair would pass the kernel's limit on mappings at 256 ranks.
static OWN_SEGMENTS: RwLock<BTreeMap<u64, Weak<Mapping>>> = RwLock::new(BTreeMap::new());

pub struct Segment {
    /// The mapping's, which spares each packet a load.
    base: *mut u8,
    mapping: Arc<Mapping>,
}

// SAFETY: the pointer is the mapping's, which may be shared.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    fn new(mapping: Arc<Mapping>) -> Self {
        Self { base: mapping.base(), mapping }
    }

    pub fn create(token: u64) -> io::Result<(Self, File)> {
        let file = memfd::create(c"ucc-shm", SEGMENT_BYTES)?;
        let segment = Self::new(Arc::new(Mapping::new(&file)?));
        segment.header().token.store(token, Release);
        let mut segments = OWN_SEGMENTS.write();
        segments.retain(|_, mapping| mapping.strong_count() > 0);
        segments.insert(token, Arc::downgrade(&segment.mapping));
        Ok((segment, file))
    }

    pub fn attach(pid: u32, fd: u32, token: u64) -> io::Result<Self> {
        if let Some(mapping) = OWN_SEGMENTS.read().get(&token).and_then(Weak::upgrade) {
            return Ok(Self::new(mapping));
        }
        let file = memfd::open_or_ask(pid, fd, c"ucc-shm")?;
        let segment = Self::new(Arc::new(Mapping::new(&file)?));
        segment.mapping.prefault(0, offset_of!(Layout, readers) + 1);
        if segment.mapping.bytes() != SEGMENT_BYTES || segment.header().token.load(Acquire) != token
        {
            return Err(io::Error::other("the process with that number is another one"));
        }
        Ok(segment)
    }

    #[inline(always)]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and large enough, and every field may be shared.
        unsafe { &*self.base.cast() }
    }

    #[inline(always)]
    pub fn header(&self) -> &SegmentHeader {
        &self.layout().header
    }

    #[inline(always)]
    pub fn ring(&self, index: usize) -> &Ring {
        &self.layout().rings[index]
    }

    /// The advice to the reader of a ring.
    #[inline(always)]
    pub fn advice(&self, ring: usize) -> &Advice {
        &self.layout().advice[ring]
    }

    /// The address of a byte of the cells.
    #[inline(always)]
    pub fn cell_at(&self, offset: usize) -> *mut u8 {
        self.base.wrapping_add(CELLS_OFFSET + offset)
    }

    /// The bytes of a packet that was read from one of this segment's rings.
    #[inline(always)]
    pub fn bytes_of<'a>(&'a self, payload: Payload<'a>, mapped: &mut cells::CellSet) -> &'a [u8] {
        match payload {
            Payload::Inline(bytes) => bytes,
            Payload::Cell { cell, bytes, .. } => {
                let (offset, capacity) = cells::extent(cell).unwrap_or_default();
                if mapped.insert(cell) {
                    self.mapping.prefault(CELLS_OFFSET + offset, capacity);
                }
                // SAFETY: the range is inside the cell, which stays as it is until the release.
                unsafe { std::slice::from_raw_parts(self.cell_at(offset), bytes.min(capacity)) }
            }
        }
    }

    pub fn assign_ring(&self, index: usize, reader: u64) {
        self.layout().readers[index].store(reader, Release);
    }

    /// Says that a ring has had its first packet.
    #[cold]
    pub fn mark_used(&self, ring: usize) {
        self.layout().is_used[ring].store(true, Release);
    }

    /// The ring that the owner last assigned to `reader`.
    pub fn find_ring(&self, reader: u64) -> Option<usize> {
        self.assigned_ring(reader).inspect(|&index| self.prefault_ring(index))
    }

    /// As [`find_ring`](Self::find_ring), once the ring has had a packet.
    #[cold]
    pub fn find_used_ring(&self, reader: u64) -> Option<usize> {
        let is_used = |&index: &usize| self.layout().is_used[index].load(Acquire);
        self.assigned_ring(reader).filter(is_used).inspect(|&index| self.prefault_ring(index))
    }

    fn assigned_ring(&self, reader: u64) -> Option<usize> {
        let tokens = self.layout().readers.iter().map(|token| token.load(Acquire));
        let assigned = tokens.take_while(|&token| token != 0).enumerate();
        assigned.filter(|&(_, token)| token == reader).last().map(|(index, _)| index)
    }

    fn prefault_ring(&self, index: usize) {
        let offset = offset_of!(Layout, rings) + index * size_of::<Ring>();
        self.mapping.prefault(offset, size_of::<Ring>());
    }

    /// Asks the owner to read from the peer that it has assigned this ring to.
    pub fn alert(&self, ring: usize) {
        self.header().alerts.raise(ring);
        self.wake();
    }

    /// Wakes the owner if it sleeps. With no fence here a wake-up can be missed, which costs one
    /// short sleep. A fence would cost every packet a cache miss.
    #[inline(always)]
    pub fn wake(&self) {
        let word = &self.header().is_sleeping;
        if word.load(Relaxed) != 0 {
            wake_sleepers(word);
        }
    }
}

impl Doorbell for Segment {
    fn sleep(&self, timeout: Duration) {
        let word = &self.header().is_sleeping;
        word.store(1, Relaxed);
        // Any outcome is as good as a spurious wake-up.
        let _ = futex::wait(word, futex::Flags::empty(), 1, timeout.try_into().ok().as_ref());
        word.store(0, Relaxed);
    }
}

#[cold]
fn wake_sleepers(word: &AtomicU32) {
    word.store(0, Relaxed);
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
