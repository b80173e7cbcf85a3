//! The request cache keeps the finalized requests of short calls for the next call like them.
//!
//! A client makes and frees a request for each call, which would cost as much as a short call's
//! messages do.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use ucc::internals::cache_slot;

/// The most requests in a cache.
pub const SLOTS: usize = 64;

/// All of a call's arguments but its pointers: kinds, flags, root and both counts.
pub type ArgsKey = [u64; 5];

/// Which calls a request can serve again.
#[derive(Clone, Copy)]
pub struct CacheKey {
    args: ArgsKey,
    /// The team's address, which no other team has in the same generation.
    team: usize,
    generation: u64,
    slot: usize,
}

impl PartialEq for CacheKey {
    /// Word by word: the wide loads of a derived one would wait for the narrow stores before them.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        // `Iterator::all` is not always inlined.
        for (own, other) in self.args.iter().zip(&other.args) {
            if own != other {
                return false;
            }
        }
        (self.team, self.generation) == (other.team, other.generation)
    }
}

/// What a cache holds.
pub trait Cached {
    fn key(&self) -> &CacheKey;

    /// Disposes of an entry that is evicted.
    fn retire(self: Box<Self>);
}

/// A direct-mapped cache of boxes, which any thread may use.
pub struct RequestCache<T> {
    slots: [AtomicPtr<T>; SLOTS],
    /// Counts the calls of [`clear`](Self::clear).
    generation: AtomicU64,
}

impl<T> Default for RequestCache<T> {
    fn default() -> Self {
        Self { slots: [const { AtomicPtr::new(null_mut()) }; SLOTS], generation: AtomicU64::new(0) }
    }
}

impl<T: Cached> RequestCache<T> {
    #[inline(always)]
    pub fn key(&self, args: ArgsKey, team: usize) -> CacheKey {
        let [kinds, _, root, src_count, dst_count] = args;
        let slot = cache_slot::<SLOTS>(kinds ^ team as u64, root, [src_count, dst_count]);
        CacheKey { args, team, generation: self.generation.load(Relaxed), slot }
    }

    /// Takes the entry in the key's slot, which may have another key.
    #[inline(always)]
    pub fn take(&self, key: &CacheKey) -> Option<Box<T>> {
        self.swap(key.slot, null_mut())
    }

    /// Stores an entry, and evicts the one that had its slot.
    #[inline(always)]
    pub fn put(&self, entry: Box<T>) {
        let CacheKey { generation, slot, .. } = *entry.key();
        self.replace(slot, Box::into_raw(entry));
        // Its team may have been destroyed, also just now, and must not be kept alive.
        if self.generation.load(SeqCst) != generation {
            self.replace(slot, null_mut());
        }
    }

    /// Evicts all entries, and those that are stored later with an older key.
    pub fn clear(&self) {
        self.generation.fetch_add(1, SeqCst);
        (0..SLOTS).for_each(|slot| self.replace(slot, null_mut()));
    }

    #[inline(always)]
    fn replace(&self, slot: usize, entry: *mut T) {
        if let Some(old) = self.swap(slot, entry) {
            old.retire();
        }
    }

    #[inline(always)]
    fn swap(&self, slot: usize, entry: *mut T) -> Option<Box<T>> {
        let old = NonNull::new(self.slots[slot % SLOTS].swap(entry, SeqCst))?;
        // SAFETY: a slot holds a box, and whoever swaps it out owns it.
        Some(unsafe { Box::from_raw(old.as_ptr()) })
    }
}
