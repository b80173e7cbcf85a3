//! The engine's lock, and the wait loops.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ucc_base::lock::{ENGINE, Guard};
use ucc_base::{Result, logging};
use ucc_proto::transport::Caller;

use super::Shared;
use crate::accelerator::{DeviceId, TaskId};
use crate::engine::Engine;

/// Polls between two chances for other threads to take the lock.
const POLLS_PER_UNLOCK: u32 = 64;
/// A call between ranks that are in step ends within this many polls.
const POLLS_IN_STEP: u32 = 32;
/// With more tasks than this running, a rank waits again each time that its queues are full.
const MANY_TASKS: usize = 4096;

impl Shared {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked { shared: self, engine: self.engine.lock() }
    }

    /// Locks the engine for a thread that must not run the user's code. The callbacks that become
    /// due wait for the next [`lock`](Self::lock).
    pub(super) fn lock_quietly(&self) -> Guard<'_, Engine, ENGINE> {
        self.engine.lock()
    }

    /// Polls on the proxy thread, and leaves the callbacks to the next `progress`.
    pub(super) fn poll_quietly(&self) -> u32 {
        let mut engine = self.lock_quietly();
        let idle_polls = self.poll(&mut engine, Caller::Proxy);
        self.is_busy.store(engine.is_busy() || !engine.callbacks.is_empty(), Relaxed);
        idle_polls
    }

    #[inline(always)]
    fn poll(&self, engine: &mut Guard<Engine, ENGINE>, caller: Caller) -> u32 {
        let mut moved = engine.poll_endpoint(caller);
        if engine.tasks.has_offloaded() {
            moved |= self.poll_accelerator(engine, caller);
        }
        engine.end_poll(moved)
    }

    #[inline(never)]
    fn poll_accelerator(&self, engine: &mut Guard<Engine, ENGINE>, caller: Caller) -> bool {
        let Some(accelerator) = &self.components.accelerator else { return false };
        Guard::unlocked(engine, || accelerator.progress(self, caller))
            | engine.process_completions()
    }
}

/// The locked engine. Dropping it writes the deferred log and runs the pending callbacks, with the
/// lock released.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    engine: Guard<'a, Engine, ENGINE>,
}

impl Locked<'_> {
    /// Moves everything as far as it goes without waiting. Returns how many polls in a row have
    /// found nothing to do. The lock is released while the accelerator works.
    #[inline]
    pub fn poll(&mut self) -> u32 {
        self.shared.poll(&mut self.engine, Caller::Program)
    }

    /// Gives the failed tasks that still wait for a device one chance to end.
    pub fn poll_accelerator_or_yield(&mut self) {
        if !self.shared.poll_accelerator(&mut self.engine, Caller::Program) {
            Guard::unlocked(&mut self.engine, std::thread::yield_now);
        }
    }

    /// Waits for a task to end.
    #[inline]
    pub fn wait(&mut self, id: TaskId) -> Result<()> {
        self.tasks[id].set_awaited(true);
        self.wait_until(|engine| engine.tasks[id].outcome())
    }

    /// As [`wait`](Self::wait), but gives up after `limit`.
    pub fn wait_for(&mut self, id: TaskId, limit: Duration) -> Option<Result<()>> {
        self.tasks[id].set_awaited(true);
        let (start, mut polls) = (Instant::now(), 0u32);
        let outcome = self.wait_until(|engine| {
            // Reading the clock takes longer than a poll.
            polls = polls.wrapping_add(1);
            let is_late = polls.is_multiple_of(8) && start.elapsed() >= limit;
            engine.tasks[id].outcome().map(Some).or(is_late.then_some(None))
        });
        self.tasks[id].set_awaited(false);
        outcome
    }

    /// As [`wait`](Self::wait), but never sleeps, and calls `poll_other` between its own polls.
    #[inline]
    pub fn wait_polling(&mut self, id: TaskId, mut poll_other: impl FnMut()) -> Result<()> {
        let (mut polls, mut idle_polls) = (0u32, 0);
        loop {
            if let Some(outcome) = self.tasks[id].outcome() {
                return outcome;
            }
            if self.shared.backoff.is_yield_due(idle_polls) {
                self.unlocked(std::thread::yield_now);
            }
            if polls > POLLS_IN_STEP {
                self.unlocked(&mut poll_other);
            }
            (polls, idle_polls) = (polls.saturating_add(1), self.poll());
        }
    }

    /// Polls until `outcome` gives a value: it spins, then yields, then sleeps.
    #[inline]
    pub fn wait_until<T>(&mut self, mut outcome: impl FnMut(&Engine) -> Option<T>) -> T {
        if let Some(value) = outcome(&self.engine) {
            return value;
        }
        let (backoff, _waiter) = (&self.shared.backoff, Waiter::new(&self.shared.waiters));
        let (spins, mut polls) = (backoff.spins(), 0u32);
        loop {
            let idle_polls = self.poll();
            if let Some(value) = outcome(&self.engine) {
                return value;
            }
            polls = polls.wrapping_add(1);
            if idle_polls >= spins && self.tasks.running_count() > MANY_TASKS {
                self.unlocked(|| backoff.pause_often(idle_polls));
            } else if idle_polls >= spins {
                self.unlocked(|| backoff.pause(idle_polls));
            } else if polls.is_multiple_of(POLLS_PER_UNLOCK) {
                self.unlocked(std::hint::spin_loop);
            }
        }
    }

    /// As [`Engine::start`], and gives a task on a device to the accelerator.
    #[inline(always)]
    pub fn post(&mut self, id: TaskId) -> Result<bool> {
        let has_succeeded = self.engine.start(id)?;
        if !has_succeeded && let Some(device) = self.tasks[id].device() {
            self.offload(id, device);
        }
        Ok(has_succeeded)
    }

    #[inline(never)]
    fn offload(&mut self, id: TaskId, device: DeviceId) {
        let (shared, job) = (self.shared, self.engine.device_job(id));
        let accelerator = shared.components.accelerator.as_ref().expect("it has found the device");
        // SAFETY: the request's maker vouches for the buffers.
        Guard::unlocked(&mut self.engine, || unsafe { accelerator.post(job, device, shared) });
    }

    /// Runs `action` with the lock released.
    #[inline]
    pub fn unlocked<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.before_unlock();
        Guard::unlocked(&mut self.engine, action)
    }

    #[inline(always)]
    fn before_unlock(&mut self) {
        self.shared.is_busy.store(self.engine.is_busy(), Relaxed);
        if !self.callbacks.is_empty() || logging::may_have_deferred() {
            self.run_callbacks();
        }
    }

    #[inline(never)]
    fn run_callbacks(&mut self) {
        // The log comes first, since a callback may end the process.
        if logging::has_deferred() {
            Guard::unlocked(&mut self.engine, logging::flush);
        }
        while let Some((notify, outcome)) = self.callbacks.begin() {
            Guard::unlocked(&mut self.engine, || notify.run(outcome));
            self.callbacks.end();
        }
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.before_unlock();
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// Counts a thread as waiting until it returns or unwinds. It is made and dropped under the
/// engine's lock, so it needs no atomic addition.
struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    #[inline(always)]
    fn new(waiters: &'a AtomicUsize) -> Self {
        waiters.store(waiters.load(Relaxed) + 1, Relaxed);
        Self(waiters)
    }
}

impl Drop for Waiter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(self.0.load(Relaxed) - 1, Relaxed);
    }
}
