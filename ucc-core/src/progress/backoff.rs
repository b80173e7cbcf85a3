//! How a thread with nothing to do waits: it spins, then yields, then sleeps.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::host;
use ucc_proto::transport::Doorbell;

/// Idle polls before the first yield: some tens of microseconds.
const SPINS: u32 = 2048;
/// A yield costs the caller's other work as much as many polls do, so with enough cores it is rare.
/// It divides `u32::MAX`, at which the count of idle polls stops.
const POLLS_PER_YIELD: u32 = 51;
/// Idle time before the first sleep.
const PATIENCE: Duration = Duration::from_millis(10);
/// Under a CPU quota, idle polls before the first sleep: about a tenth of a millisecond.
const POLLS_UNDER_QUOTA: u32 = 256;
const NAP: Duration = Duration::from_micros(200);
/// After this much idle time, naps get longer.
const LONG_WAIT: Duration = Duration::from_millis(100);
const LONG_NAP: Duration = Duration::from_millis(1);
/// The most wake-ups of a core in one long nap. With more ranks on it, each sleeps longer, or their
/// waking would leave no time to those that work.
const NAPS_PER_CORE: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(32);

#[derive(Default)]
pub(crate) struct Backoff {
    /// The most on any machine, rounded up.
    ranks_per_core: AtomicU32,
    /// Whether a quota is scarcer than cores. A yield then returns at once, and spends the others' time.
    is_under_quota: AtomicBool,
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

    pub fn note_quota(&self) {
        self.is_under_quota.store(true, Relaxed);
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

    /// Whether to yield after so many idle polls, for a thread that has other work and never sleeps.
    #[inline]
    pub fn is_yield_due(&self, idle_polls: u32) -> bool {
        let spins = self.spins();
        idle_polls >= spins && (spins == 1 || idle_polls.is_multiple_of(POLLS_PER_YIELD))
    }

    /// Pauses a thread whose last `idle_polls` polls, at least [`spins`](Self::spins), found nothing.
    #[cold]
    pub fn pause(&self, idle_polls: u32) {
        let now = host::coarse_clock().as_millis() as u64;
        if idle_polls <= self.spins() + 1 {
            self.idle_since.store(now, Relaxed);
        }
        let idle = Duration::from_millis(now.saturating_sub(self.idle_since.load(Relaxed)));
        let nap = if idle >= LONG_WAIT {
            (LONG_NAP * (self.ranks_per_core.load(Relaxed) / NAPS_PER_CORE))
                .clamp(LONG_NAP, LONGEST_NAP)
        } else {
            NAP
        };
        let spares_quota = idle_polls > POLLS_UNDER_QUOTA && self.is_under_quota.load(Relaxed);
        if idle < PATIENCE && !spares_quota { std::thread::yield_now() } else { self.sleep(nap) }
    }

    /// As [`pause`](Self::pause), for a thread that will wait thousands of times. On a loaded machine
    /// each yield would cost it a time slice, so once one has, it naps for a while.
    #[cold]
    pub fn pause_often(&self, idle_polls: u32) {
        let (now, start) = (host::coarse_clock().as_millis() as u64, Instant::now());
        if now < self.slow_yields_until.load(Relaxed) {
            return self.sleep(NAP);
        }
        self.pause(idle_polls);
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
