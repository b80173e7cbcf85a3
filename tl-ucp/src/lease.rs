//! A word that processes on this machine read, to know that something of this one's still holds.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ucc_base::process::Process;

/// It holds its context's key until it is revoked or dropped.
pub(crate) struct Lease(Box<AtomicU64>);

impl Lease {
    pub fn new(key: u64) -> Self {
        Self(Box::new(key.into()))
    }

    pub fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    pub fn revoke(&self) {
        self.0.store(0, SeqCst);
    }

    /// Whether a lease of `process` holds, or `None` if its memory may not be read.
    pub fn holds(process: &Process, address: u64, key: u64) -> Option<bool> {
        let mut word = 0u64;
        // SAFETY: the word is writable.
        match unsafe { process.read(address as usize, (&raw mut word).cast(), size_of::<u64>()) } {
            Ok(()) => Some(word == key),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Some(false),
            Err(_) => process.has_ended().then_some(false),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the word is live. A plain store could be left out, since it is about to be freed.
        unsafe { self.0.as_ptr().write_volatile(0) };
    }
}
