//! How a thread with nothing to do waits: it spins, then yields, then sleeps.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::host;
use ucc_proto::transport::Doorbell;

/// Idle polls before the first yield: some tens of microseconds.
const SPINS: u32 = 2048;
/// Idle time before the first sleep.
const PATIENCE: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(200);
/// After this much idle time, naps get longer.
const LONG_WAIT: Duration = Duration::from_millis(100);
const LONG_NAP: Duration = Duration::from_millis(1);
/// The most wake-ups of a core in one long nap. With more ranks on it, each sleeps longer, or their
/// waking would leave no time to those that work.
const NAPS_PER_CORE: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(32);

/// The most that an idle thread may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MaxBackoff {
    /// Its caller may have other things to poll.
    Yield,
    /// Its caller has marked a call as blocking, but may be polling for another library too.
    Nap,
    Sleep,
}

#[derive(Default)]
pub(crate) struct Backoff {
    /// The most on any machine, rounded up.
    ranks_per_core: AtomicU32,
    /// The coarse clock, in milliseconds, when the present idle spell stopped spinning.
    idle_since: AtomicU64,
    /// Until then a yield is known to give the core to another program for long.
    slow_yields_until: AtomicU64,
    doorbell: OnceLock<Arc<dyn Doorbell>>,
}

impl Backoff {
    pub fn note_ranks_per_core(&self, ranks_per_core: u32) {
        self.ranks_per_core.fetch_max(ranks_per_core, Relaxed);
    }

    pub fn set_doorbell(&self, doorbell: Arc<dyn Doorbell>) {
        self.doorbell.get_or_init(|| doorbell);
    }

    /// Idle polls that are worth making without a pause. With too few cores, the rank that is
    /// waited for needs this one's.
    #[inline]
    pub fn spins(&self) -> u32 {
        if self.ranks_per_core.load(Relaxed) > 1 { 1 } else { SPINS }
    }

    /// Pauses a thread whose last `idle_polls` polls, at least [`spins`](Self::spins), found nothing.
    #[cold]
    pub fn pause(&self, idle_polls: u32, most: impl FnOnce() -> MaxBackoff) {
        let now = host::coarse_clock().as_millis() as u64;
        if idle_polls <= self.spins() + 1 {
            self.idle_since.store(now, Relaxed);
        }
        let idle = Duration::from_millis(now.saturating_sub(self.idle_since.load(Relaxed)));
        let rest = if idle < PATIENCE { MaxBackoff::Yield } else { most() };
        let nap = if rest == MaxBackoff::Sleep && idle >= LONG_WAIT {
            (LONG_NAP * (self.ranks_per_core.load(Relaxed) / NAPS_PER_CORE))
                .clamp(LONG_NAP, LONGEST_NAP)
        } else {
            NAP
        };
        if rest == MaxBackoff::Yield { std::thread::yield_now() } else { self.sleep(nap) }
    }

    /// As [`pause`](Self::pause), for a thread that will wait thousands of times. On a loaded machine
    /// each yield would cost it a time slice, so once one has, it naps for a while.
    #[cold]
    pub fn pause_often(&self, idle_polls: u32) {
        let (now, start) = (host::coarse_clock().as_millis() as u64, Instant::now());
        if now < self.slow_yields_until.load(Relaxed) {
            return self.sleep(NAP);
        }
        self.pause(idle_polls, || MaxBackoff::Sleep);
        if start.elapsed() > LONG_NAP
            && now < self.idle_since.load(Relaxed) + PATIENCE.as_millis() as u64
        {
            self.slow_yields_until.store(now + LONG_WAIT.as_millis() as u64, Relaxed);
        }
    }

    fn sleep(&self, nap: Duration) {
        let doorbell = self.doorbell.get().filter(|doorbell| !doorbell.is_broken());
        doorbell.map_or_else(|| std::thread::sleep(nap), |doorbell| doorbell.sleep(nap));
    }
}
