//! Keeps the finalized requests of short calls as they are, for the next call that is like them.
//!
//! A client makes and frees a request for each call, which would cost as much as a short call's
//! messages do.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// The most requests on a shelf.
pub const PLACES: usize = 64;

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

/// What a shelf holds.
pub trait Item {
    fn label(&self) -> &Label;

    /// Disposes of an item that the shelf has no more room or use for.
    fn retire(self: Box<Self>);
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

impl<T: Item> Shelf<T> {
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

    /// Puts an item down where its label finds it, in place of the one that lay there.
    #[inline(always)]
    pub fn put(&self, item: Box<T>) {
        let Label { era, place, .. } = *item.label();
        self.replace(place, Box::into_raw(item));
        // Its team may have been destroyed, also just now, and must not be kept alive.
        if self.era.load(SeqCst) != era {
            self.replace(place, null_mut());
        }
    }

    /// Retires all items, and those that are put down later under an older label.
    pub fn clear(&self) {
        self.era.fetch_add(1, SeqCst);
        (0..PLACES).for_each(|place| self.replace(place, null_mut()));
    }

    #[inline(always)]
    fn replace(&self, place: usize, item: *mut T) {
        if let Some(old) = self.swap(place, item) {
            old.retire();
        }
    }

    #[inline(always)]
    fn swap(&self, place: usize, item: *mut T) -> Option<Box<T>> {
        let old = NonNull::new(self.places[place % PLACES].swap(item, SeqCst))?;
        // SAFETY: a place holds a box, and whoever swaps it out owns it.
        Some(unsafe { Box::from_raw(old.as_ptr()) })
    }
}
