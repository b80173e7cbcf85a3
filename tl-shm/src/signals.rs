//! What travels beside the rings: alerts to a segment's owner, and its revocations.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU32, AtomicU64, fence};

/// A bit for each peer that wants its packets read. All zeros is none.
#[repr(C)]
pub struct Alerts<const WORDS: usize> {
    is_any_set: AtomicU32,
    bits: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Alerts<WORDS> {
    pub fn raise(&self, peer: usize) {
        self.bits[peer / 64].fetch_or(1 << (peer % 64), Release);
        // A plain store could hide another peer's, and with it that peer's bit.
        self.is_any_set.fetch_or(1, Release);
    }

    /// Calls `each` with every peer that has raised an alert since the last call.
    #[inline(always)]
    pub fn take(&self, mut each: impl FnMut(usize)) {
        if self.is_any_set.load(Relaxed) == 0 || self.is_any_set.swap(0, Acquire) == 0 {
            return;
        }
        for (index, word) in self.bits.iter().enumerate() {
            let bits = word.swap(0, Acquire);
            (0..64).filter(|bit| bits >> bit & 1 == 1).for_each(|bit| each(index * 64 + bit));
        }
    }
}

/// A word for each lease: a number that changes when a message that holds it is revoked, above a bit
/// that says that its receiver has begun to read.
#[repr(transparent)]
pub struct Leases<const COUNT: usize>([AtomicU32; COUNT]);

const CLAIMED: u32 = 1;

fn number_in(word: u32) -> u16 {
    (word >> 1) as u16
}

/// The next number, unclaimed.
fn revoked(word: u32) -> u32 {
    (word | CLAIMED).wrapping_add(1)
}

impl<const COUNT: usize> Leases<COUNT> {
    #[inline(always)]
    pub fn number(&self, lease: u16) -> u16 {
        number_in(self.0[usize::from(lease)].load(Relaxed))
    }

    /// Afterwards the owner may write to the message's buffer.
    #[inline]
    pub fn revoke(&self, lease: u16) {
        _ = self.0[usize::from(lease)].fetch_update(Relaxed, Relaxed, |word| Some(revoked(word)));
        // A reader that sees any later write to the buffer must also see this.
        fence(SeqCst);
    }

    /// Whether what was read before this call may be damaged. The lease may be none at all.
    #[inline]
    pub fn is_revoked(&self, lease: u16, number: u16) -> bool {
        fence(Acquire);
        self.0.get(usize::from(lease)).is_none_or(|word| number_in(word.load(Relaxed)) != number)
    }

    /// For the receiver. Of this and [`recall`](Self::recall), only the first succeeds.
    #[inline]
    pub fn claim(&self, lease: u16, number: u16) -> bool {
        let claim = |word| (number_in(word) == number).then_some(word | CLAIMED);
        let word = self.0.get(usize::from(lease));
        word.is_some_and(|word| word.fetch_update(Relaxed, Relaxed, claim).is_ok())
    }

    /// For the owner: revokes a lease that its receiver has not claimed.
    pub fn recall(&self, lease: u16) -> bool {
        let recall = |word| (word & CLAIMED == 0).then(|| revoked(word));
        self.0[usize::from(lease)].fetch_update(Relaxed, Relaxed, recall).is_ok()
    }

    /// Makes a lease ready for its next message, once the receiver has answered the last.
    #[inline]
    pub fn unclaim(&self, lease: u16) {
        let word = &self.0[usize::from(lease)];
        word.store(word.load(Relaxed) & !CLAIMED, Relaxed);
    }
}

#[cfg(test)]
impl<const WORDS: usize> Default for Alerts<WORDS> {
    fn default() -> Self {
        Self { is_any_set: AtomicU32::new(0), bits: std::array::from_fn(|_| AtomicU64::new(0)) }
    }
}

#[cfg(test)]
impl<const COUNT: usize> Default for Leases<COUNT> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU32::new(0)))
    }
}
