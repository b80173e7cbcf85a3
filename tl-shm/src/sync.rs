//! What the protocol shares between processes. `tests/loom.rs` puts loom's models in its place.

use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// Plain memory, whose turns the protocol's atomics give out.
#[repr(transparent)]
pub struct Plain<T>(UnsafeCell<T>);

impl<T> Plain<T> {
    #[cfg(test)]
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn for_reading(&self) -> *const T {
        self.0.get()
    }

    #[inline(always)]
    pub fn for_writing(&self) -> *mut T {
        self.0.get()
    }
}
