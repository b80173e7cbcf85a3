//! Decides when a wait has lasted too long. It is given the time, and `stalls` acts on its answers.

use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);
/// The pause after a tick is longer by this many times what the tick took.
const PAUSE_PER_SCAN: u32 = 10;
/// A tick counts as at most this long for each task and wait, since it may have been descheduled.
const MOST_PER_ENTRY: Duration = Duration::from_nanos(500);
/// How often the peers of a stalled task are checked, and when they are first probed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Polls between two readings of the clock.
const POLLS_PER_READING: u32 = 8;
/// After this many idle polls, about 200 µs, the receiver of a rendezvous counts as late.
const POLLS_BEFORE_RECALL: u32 = 2304;
/// While other tasks are running, one in this many small calls polls for them.
const CALLS_PER_POLL: u32 = 32;

/// Counts a context's polls.
pub(super) struct Watchdog {
    stall_time: Duration,
    polls: u32,
    idle_polls: u32,
    calls: u32,
    next_tick: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Due {
    /// Send as packets what has waited for a rendezvous.
    Recall,
    /// Look for stalled tasks.
    Tick,
}

impl Watchdog {
    pub fn new(stall_time: Duration) -> Self {
        Self { stall_time, polls: 0, idle_polls: 0, calls: 0, next_tick: Duration::ZERO }
    }

    #[inline(always)]
    pub fn idle_polls(&self) -> u32 {
        self.idle_polls
    }

    #[inline(always)]
    pub fn reset_idle(&mut self) {
        self.idle_polls = 0;
    }

    /// Says no now and then, so that a steady flow on one transport does not starve the others.
    #[inline(always)]
    pub fn may_skip_transports(&self) -> bool {
        !self.polls.is_multiple_of(POLLS_PER_READING)
    }

    /// Says no now and then, so that a loop of inline calls does not starve the running tasks.
    pub fn may_skip_poll(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        !self.calls.is_multiple_of(CALLS_PER_POLL)
    }

    #[inline(always)]
    pub fn note_poll(&mut self, moved: bool, clock: impl FnOnce() -> Duration) -> Option<Due> {
        self.polls = self.polls.wrapping_add(1);
        self.idle_polls = if moved { 0 } else { self.idle_polls.saturating_add(1) };
        if self.idle_polls == POLLS_BEFORE_RECALL {
            return Some(Due::Recall);
        }
        (!self.may_skip_transports() && clock() >= self.next_tick).then_some(Due::Tick)
    }

    /// The pause grows with the scan, so ticks take a small share of the time at any size.
    pub fn end_tick(&mut self, clock: Duration, took: Duration, scanned: usize) {
        self.next_tick = clock + TICK + PAUSE_PER_SCAN * took.min(MOST_PER_ENTRY * scanned as u32);
    }

    /// For how long a task has stalled, if that is too long and has not been reported.
    pub fn unreported_age(&self, timer: &Timer, now: Instant) -> Option<Duration> {
        let stall = timer.stall.filter(|stall| !stall.is_reported)?;
        Some(now - stall.since).filter(|&age| age >= self.stall_time)
    }
}

/// A task's timeout, and its present stall.
#[derive(Default)]
pub(super) struct Timer {
    timeout: Option<Duration>,
    /// Whether a thread has blocked to wait for this run.
    is_awaited: bool,
    deadline: Option<Instant>,
    stall: Option<Stall>,
}

/// A time in which no step has completed. The durations count from its start.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    next_check: Duration,
    next_probe: Duration,
    is_reported: bool,
}

impl Timer {
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// It applies from the next [`restart`](Self::restart) on.
    #[inline(always)]
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    #[inline(always)]
    pub fn set_awaited(&mut self, is_awaited: bool) {
        self.is_awaited = is_awaited;
    }

    #[inline(always)]
    pub fn restart(&mut self, now: impl FnOnce() -> Instant) {
        (self.stall, self.is_awaited) = (None, false);
        self.deadline = self.timeout.and_then(|timeout| now().checked_add(timeout));
    }

    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.stall = None;
    }

    /// Whether the task has timed out, or has stalled since it was last due.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let (has_expired, first) = (self.expired(now).is_some(), CHECK_INTERVAL);
        let fresh = Stall { since: now, next_check: first, next_probe: first, is_reported: false };
        let stall = self.stall.get_or_insert(fresh);
        let is_due = has_expired || now - stall.since >= stall.next_check;
        if is_due {
            stall.next_check = now - stall.since + CHECK_INTERVAL;
        }
        is_due
    }

    /// The timeout, if it has run out.
    pub fn expired(&self, now: Instant) -> Option<Duration> {
        self.timeout.filter(|_| self.deadline.is_some_and(|end| now >= end))
    }

    /// Whether a thread has been blocked on it for so long that flow control may be the cause.
    pub fn is_blocked(&self, now: Instant) -> bool {
        self.is_awaited && self.stall.is_some_and(|stall| now - stall.since >= PROBE_INTERVAL)
    }

    /// The age of the stall, if it is time to probe the peers.
    pub fn probe_age(&self, now: Instant) -> Option<Duration> {
        self.stall.and_then(|stall| Some(now - stall.since).filter(|&age| age >= stall.next_probe))
    }

    /// The pause doubles with each probe, up to [`PROBE_INTERVAL`] unless the task `backs_off`.
    pub fn note_probe(&mut self, age: Duration, backs_off: bool) {
        let pause = if backs_off { age } else { age.min(PROBE_INTERVAL) };
        self.stall.iter_mut().for_each(|stall| stall.next_probe = age + pause);
    }

    pub fn is_reported(&self) -> bool {
        self.stall.is_some_and(|stall| stall.is_reported)
    }

    pub fn note_report(&mut self) {
        self.stall.iter_mut().for_each(|stall| stall.is_reported = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// The times, within five seconds of ticks, at which a stalled task probes.
    fn probe_times(backs_off: bool) -> Vec<u64> {
        let (start, mut timer) = (Instant::now(), Timer::default());
        let probes = |&time: &u64| {
            let age = timer.is_due(start + ms(time)).then(|| timer.probe_age(start + ms(time)));
            age.flatten().map(|age| timer.note_probe(age, backs_off)).is_some()
        };
        (0..5000).step_by(10).filter(probes).collect()
    }

    #[test]
    fn probes_slow_down_to_one_a_second_or_without_end() {
        assert_eq!(probe_times(false), [100, 200, 400, 800, 1600, 2600, 3600, 4600]);
        assert_eq!(probe_times(true), [100, 200, 400, 800, 1600, 3200]);
    }

    #[test]
    fn progress_ends_a_stall_but_not_the_timeout() {
        let (start, watchdog) = (Instant::now(), Watchdog::new(ms(300)));
        let mut timer = Timer { timeout: Some(ms(1000)), ..Timer::default() };
        timer.restart(|| start);
        assert!(!timer.is_due(start) && timer.is_due(start + ms(100)));
        assert_eq!(watchdog.unreported_age(&timer, start + ms(299)), None);
        assert_eq!(watchdog.unreported_age(&timer, start + ms(300)), Some(ms(300)));
        timer.note_report();
        assert_eq!(watchdog.unreported_age(&timer, start + ms(900)), None);
        timer.note_progress();
        assert!(!timer.is_due(start + ms(999)) && timer.is_due(start + ms(1000)));
        assert_eq!(timer.expired(start + ms(1000)), Some(ms(1000)));
    }

    #[test]
    fn ticks_pause_for_longer_after_a_long_scan_and_a_recall_comes_once() {
        let mut watchdog = Watchdog::new(Duration::MAX);
        watchdog.end_tick(ms(0), ms(3), 2000);
        let mut poll = |polls, clock| {
            Vec::from_iter((0..polls).filter_map(|_| watchdog.note_poll(false, || ms(clock))))
        };
        assert_eq!(poll(10_000, 19), [Due::Recall]);
        assert_eq!(poll(POLLS_PER_READING, 20), [Due::Tick]);
    }
}
