//! Keeps the finalized requests of short calls as they are, for the next call that is like them.
//!
//! A client makes and frees a request for each call, which would cost as much as a short call's
//! messages do.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

const PLACES: usize = 64;

/// All of a call's arguments but its buffers, as words.
pub type Likeness = [u64; 5];

/// Which calls a request can serve again.
#[derive(Clone, Copy)]
pub struct Label {
    likeness: Likeness,
    /// The team's address, which no other team has in the same era.
    team: usize,
    era: u64,
    place: usize,
}

impl PartialEq for Label {
    /// Word by word: the wide loads of a derived one would wait for the narrow stores before them.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (0..self.likeness.len()).all(|word| self.likeness[word] == other.likeness[word])
            && (self.team, self.era) == (other.team, other.era)
    }
}

/// Boxes that any thread may put down and take.
pub struct Shelf<T> {
    places: [AtomicPtr<T>; PLACES],
    /// Counts the calls of [`clear`](Self::clear).
    era: AtomicU64,
}

impl<T> Default for Shelf<T> {
    fn default() -> Self {
        Self { places: [const { AtomicPtr::new(null_mut()) }; PLACES], era: AtomicU64::new(0) }
    }
}

impl<T> Shelf<T> {
    #[inline(always)]
    pub fn label(&self, likeness: Likeness, team: usize) -> Label {
        let [kinds, _, root, src_count, dst_count] = likeness;
        let counts = src_count.wrapping_add(dst_count.wrapping_mul(3));
        let mixed = kinds ^ counts.rotate_left(36) ^ root << 24 ^ team as u64;
        let place = (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2())) as usize;
        Label { likeness, team, era: self.era.load(Relaxed), place }
    }

    /// Takes what lies in the label's place, which may have another label.
    #[inline(always)]
    pub fn take(&self, label: &Label) -> Option<Box<T>> {
        self.swap(label.place, null_mut())
    }

    /// Puts an item down where `label` finds it, and returns the one that lay there.
    #[inline(always)]
    pub fn put(&self, item: Box<T>, label: impl FnOnce(&T) -> &Label) -> Option<Box<T>> {
        let Label { era, place, .. } = *label(&item);
        let displaced = self.swap(place, Box::into_raw(item));
        // Its team may have been destroyed, also just now, and must not be kept alive.
        if self.era.load(SeqCst) != era {
            drop(self.swap(place, null_mut()));
        }
        displaced
    }

    /// Drops all items. Those that are put down later under an older label are dropped too.
    pub fn clear(&self) {
        self.era.fetch_add(1, SeqCst);
        (0..PLACES).for_each(|place| drop(self.swap(place, null_mut())));
    }

    #[inline(always)]
    fn swap(&self, place: usize, item: *mut T) -> Option<Box<T>> {
        let old = NonNull::new(self.places[place % PLACES].swap(item, SeqCst))?;
        // SAFETY: a place holds a box, and whoever swaps it out owns it.
        Some(unsafe { Box::from_raw(old.as_ptr()) })
    }
}
