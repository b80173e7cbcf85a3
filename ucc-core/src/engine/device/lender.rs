//! Lets streams be served while the holder of the engine's lock is in the driver.
//!
//! A driver call can block until a stream has ended, and that stream can be waiting for the engine.
//! So a plain post lends the engine out for as long as it may call the driver, and borrows it back
//! for each step of the protocol.

use std::ptr::NonNull;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::engine::Engine;

#[derive(Default)]
pub(super) struct Lender(Mutex<Option<Lent>>);

struct Lent(NonNull<Engine>);

// SAFETY: it stands for a `&mut Engine`, and the engine is `Send`.
unsafe impl Send for Lent {}

impl Lender {
    /// Runs `work`, during which any thread can [`borrow`](Self::borrow) the engine.
    ///
    /// # Safety
    /// `work` clones, drops or changes what the engine's `Rc`s share only while it borrows it.
    pub unsafe fn lend<T>(&self, engine: &mut Engine, work: impl FnOnce() -> T) -> T {
        struct TakeBack<'a>(&'a Lender);

        impl Drop for TakeBack<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = None;
            }
        }

        *self.0.lock() = Some(Lent(NonNull::from(engine)));
        let _take_back = TakeBack(self);
        work()
    }

    /// The engine, if it is lent. The borrower must not call the driver.
    pub fn borrow(&self) -> Option<MappedMutexGuard<'_, Engine>> {
        // SAFETY: `lend` holds the only other reference, and cannot return while this guard lives.
        MutexGuard::try_map(self.0.lock(), |lent| Some(unsafe { lent.as_mut()?.0.as_mut() })).ok()
    }
}
