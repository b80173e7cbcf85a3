//! The library's locks and their order, which debug builds assert.
//!
//! A thread takes locks in the order of the ranks below, and never holds two of one rank. A call of
//! the GPU driver can block until a stream has ended, and that stream can be waiting for the proxy
//! thread. So the driver is never called under a lock that the proxy takes: those from [`MONITORS`] on.

use std::cell::Cell;

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

/// A context's running host-driven GPU posts.
pub const HOST_DRIVEN: u8 = 0;
/// The library's own streams on one GPU.
pub const STREAMS: u8 = 1;
/// One GPU's memory pool, or the process's exported allocations.
pub const POOL: u8 = 2;
/// A cache of the driver's objects: mappings, registrations or kernels.
pub const DRIVER: u8 = 3;
/// A context's calls that are on a stream or in a graph.
pub const MONITORS: u8 = 4;
/// A context's engine.
pub const ENGINE: u8 = 5;
/// A lock under which no other is taken.
pub const LEAF: u8 = 6;

/// A mutex with a place in the order. In release builds it is a plain one.
pub type Mutex<T, const RANK: u8> = lock_api::Mutex<Ranked<RANK>, T>;
/// The guard of a [`Mutex`].
pub type Guard<'a, T, const RANK: u8> = lock_api::MutexGuard<'a, Ranked<RANK>, T>;
/// A [`Guard`] for a part of the value.
pub type MappedGuard<'a, T, const RANK: u8> = lock_api::MappedMutexGuard<'a, Ranked<RANK>, T>;

// A bit for each rank that the thread holds.
thread_local!(static HELD: Cell<u8> = const { Cell::new(0) });

/// The raw lock of a [`Mutex`].
pub struct Ranked<const RANK: u8>(parking_lot::RawMutex);

// SAFETY: it only adds assertions to another raw mutex.
unsafe impl<const RANK: u8> RawMutex for Ranked<RANK> {
    const INIT: Self = Self(parking_lot::RawMutex::INIT);
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        assert_none_from(RANK, "a lock is taken out of order");
        self.0.lock();
        toggle(RANK);
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        assert_none_from(RANK, "a lock is taken out of order");
        self.0.try_lock().then(|| toggle(RANK)).is_some()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        toggle(RANK);
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

#[inline(always)]
fn toggle(rank: u8) {
    if cfg!(debug_assertions) {
        HELD.set(HELD.get() ^ 1 << rank);
    }
}

#[inline(always)]
#[track_caller]
fn assert_none_from(rank: u8, problem: &str) {
    debug_assert!(HELD.get() >> rank == 0, "{problem}: rank {} is held", HELD.get().ilog2());
}

/// Asserts that this thread holds no lock that forbids a call of the GPU driver.
#[inline(always)]
#[track_caller]
pub fn assert_may_call_driver() {
    assert_none_from(MONITORS, "the GPU driver is called under a lock");
}

/// Runs the user's transport or reduction, which may use a GPU or another context under our locks.
#[inline(always)]
pub(crate) fn unchecked<T>(user_code: impl FnOnce() -> T) -> T {
    if !cfg!(debug_assertions) {
        return user_code();
    }
    let (held, value) = (HELD.take(), user_code());
    HELD.set(held);
    value
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "out of order: rank 5 is held")]
    fn an_earlier_lock_cannot_follow_a_later_one() {
        let (monitors, engine) = (Mutex::<(), MONITORS>::new(()), Mutex::<(), ENGINE>::new(()));
        drop((monitors.lock(), engine.lock()));
        drop((engine.lock(), monitors.lock()));
    }

    #[test]
    fn the_driver_is_refused_only_under_the_locks_of_the_proxy() {
        let (pool, engine) = (Mutex::<(), POOL>::new(()), Mutex::<(), ENGINE>::new(()));
        let is_allowed = || std::panic::catch_unwind(assert_may_call_driver).is_ok();
        let (_pool, mut engine) = (pool.lock(), engine.lock());
        assert!(Guard::unlocked(&mut engine, is_allowed) && unchecked(is_allowed));
        assert!(!is_allowed());
    }
}
