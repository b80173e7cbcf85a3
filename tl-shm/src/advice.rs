//! What a receiver publishes about the ways that it wants.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How a context wants to get each class of message from one peer. It is only a hint.
#[repr(C, align(128))]
pub struct Advice([AtomicU8; Advice::ENTRIES]);

impl Advice {
    pub const ENTRIES: usize = 128;

    #[inline(always)]
    pub fn get(&self, index: usize) -> u8 {
        self.0[index].load(Relaxed)
    }

    /// Leaves the line in the reader's cache unless the value changes.
    pub fn set(&self, index: usize, value: u8) {
        if self.get(index) != value {
            self.0[index].store(value, Relaxed);
        }
    }
}

#[cfg(test)]
impl Default for Advice {
    fn default() -> Self {
        Self([const { AtomicU8::new(0) }; _])
    }
}
