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
pub(super) const PING_INTERVAL: Duration = Duration::from_millis(500);
/// Polls between two readings of the clock.
const POLLS_PER_READING: u32 = 8;
/// After this many idle polls, about 200 µs, the receiver of a rendezvous counts as late.
const POLLS_BEFORE_RECALL: u32 = 2304;
/// While other tasks are running, one in this many small calls polls for them.
const CALLS_PER_POLL: u32 = 32;
/// Enough checks for a cycle to settle.
const REPORT_RETRIES: u32 = 30;
/// A blocked task is first checked for a deadlock after this long. The pause doubles, up to a limit.
const FIRST_DEADLOCK_CHECK: Duration = Duration::from_secs(3);
const LONGEST_DEADLOCK_PAUSE: Duration = Duration::from_secs(60);
/// The search for a timeout's cause starts this early, or in its last quarter, while ranks that time
/// out together still wait. The error is held back for it by at most the second time.
const LAST_STRETCH: Duration = Duration::from_millis(400);
const LONGEST_DELAY: Duration = Duration::from_secs(3);
/// A thread that has not polled for so long was elsewhere, or stopped.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// A program that spends less than this on each poll, apart from the pauses, does nothing else. That
/// is judged over the second time.
const SPIN_ITERATION: Duration = Duration::from_micros(50);
const SPIN_WINDOW: Duration = Duration::from_millis(300);

/// Counts a context's polls.
pub(super) struct Watchdog {
    stall_time: Duration,
    polls: u32,
    idle_polls: u32,
    calls: u32,
    next_tick: Duration,
    last_pings: Option<Instant>,
    /// The bits of `polls` that are 0 when the clock is read.
    reading_mask: u32,
    always_yields: bool,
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
        Self {
            stall_time,
            polls: 0,
            idle_polls: 0,
            calls: 0,
            next_tick: Duration::ZERO,
            last_pings: None,
            reading_mask: POLLS_PER_READING - 1,
            always_yields: false,
        }
    }

    #[inline(always)]
    pub fn idle_polls(&self) -> u32 {
        self.idle_polls
    }

    pub fn polls(&self) -> u32 {
        self.polls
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
        (self.polls & self.reading_mask == 0 && clock() >= self.next_tick).then_some(Due::Tick)
    }

    /// A stalled task's polls may be far apart, and other ranks rely on its ticks.
    pub fn set_stalled(&mut self, has_stalled: bool) {
        self.reading_mask =
            if has_stalled || self.always_yields { 0 } else { POLLS_PER_READING - 1 };
    }

    /// So may all those of a thread that yields after each.
    pub fn expect_yields(&mut self) {
        (self.always_yields, self.reading_mask) = (true, 0);
    }

    /// The pause grows with the scan, so ticks take a small share of the time at any size.
    pub fn end_tick(&mut self, clock: Duration, took: Duration, scanned: usize) {
        self.next_tick = clock + TICK + PAUSE_PER_SCAN * took.min(MOST_PER_ENTRY * scanned as u32);
    }

    /// Says whether it is time for a round of pings, and sets the next.
    pub fn take_pings(&mut self, now: Instant) -> bool {
        let is_due = self.last_pings.is_none_or(|last| now - last >= PING_INTERVAL);
        is_due.then(|| self.last_pings = Some(now)).is_some()
    }

    /// For how long a task has been waited for, if that is too long and has not been reported.
    pub fn unreported_age(
        &self,
        timer: &Timer,
        only_receives: bool,
        now: Instant,
    ) -> Option<Duration> {
        timer
            .waited_for(only_receives, now)
            .filter(|&age| age >= self.stall_time && !timer.is_reported())
    }
}

/// How a context is being polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attention {
    /// Again, after a long gap.
    Returned,
    Present,
    /// By a program that does nothing else, and has no other way to wait.
    Spinning,
}

/// Tells a program that waits by polling from one that polls as it works.
#[derive(Default)]
pub(crate) struct Pace {
    waits_by_polling: bool,
    last_tick: Option<Instant>,
    /// When the window began, and the count of polls then.
    window: Option<(Instant, u32)>,
    paused: Duration,
    /// For how many more windows it counts as spinning, since it may be descheduled in one.
    spinning: u32,
}

impl Pace {
    /// Says that the program has no call that blocks, and nothing else to poll.
    pub fn set_waits_by_polling(&mut self) {
        self.waits_by_polling = true;
    }

    #[inline]
    pub(super) fn waits_by_polling(&self) -> bool {
        self.waits_by_polling
    }

    /// Counts time for which the library has held a poll's caller.
    pub fn note_pause(&mut self, time: Duration) {
        self.paused += time;
    }

    pub(super) fn note_tick(&mut self, now: Instant, polls: u32) -> Attention {
        let has_returned = self.last_tick.replace(now).is_none_or(|last| now - last > LONGEST_GAP);
        let (start, polls_before) = *self.window.get_or_insert((now, polls));
        if now - start >= SPIN_WINDOW {
            let own_time = (now - start).saturating_sub(std::mem::take(&mut self.paused));
            let is_tight = own_time < SPIN_ITERATION * polls.wrapping_sub(polls_before);
            self.spinning = if is_tight { 3 } else { self.spinning.saturating_sub(1) };
            self.window = Some((now, polls));
        }
        match has_returned {
            true => Attention::Returned,
            false if self.waits_by_polling && self.spinning > 0 => Attention::Spinning,
            false => Attention::Present,
        }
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
    retries: u32,
    /// Since when a thread has been blocked on it, and after how much of that it is next checked.
    blocked: Option<(Instant, Duration)>,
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

    /// Gives the present run a timeout that counts from `now`.
    pub fn restart_timeout(&mut self, timeout: Duration, now: Instant) {
        (self.timeout, self.deadline) = (Some(timeout), now.checked_add(timeout));
    }

    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.stall = None;
    }

    /// Whether the task is about to time out, or has stalled since it was last due.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let (is_expiring, first) = (self.last_stretch(now).is_some(), CHECK_INTERVAL);
        // Its waits must be on show by the time that ranks with the same timeout look for the cause.
        let next_check = self.timeout.map_or(first, |timeout| first.min(timeout / 4));
        let fresh = Stall {
            since: now,
            next_check,
            next_probe: first,
            is_reported: false,
            retries: 0,
            blocked: None,
        };
        let stall = self.stall.get_or_insert(fresh);
        let is_due = is_expiring || now - stall.since >= stall.next_check;
        if is_due {
            stall.next_check = now - stall.since + CHECK_INTERVAL;
        }
        is_due
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn stalled_for(&self, now: Instant) -> Duration {
        self.stall.map_or(Duration::ZERO, |stall| now - stall.since)
    }

    pub fn note_blocked(&mut self, is_blocked: bool, now: Instant) {
        if let Some(stall) = &mut self.stall {
            stall.blocked =
                is_blocked.then(|| stall.blocked.unwrap_or((now, FIRST_DEADLOCK_CHECK)));
        }
    }

    /// For how long it has been both stalled and blocked, if it is.
    pub fn blocked_for(&self, now: Instant) -> Option<Duration> {
        Some(now - self.stall?.blocked?.0)
    }

    /// For how long it has stalled. A receive may stand for hours, so it counts only while blocked.
    pub fn waited_for(&self, only_receives: bool, now: Instant) -> Option<Duration> {
        if only_receives { self.blocked_for(now) } else { Some(self.stalled_for(now)) }
    }

    /// Says whether it is time to look for a deadlock, and sets the next.
    pub fn take_deadlock_check(&mut self, now: Instant) -> bool {
        let Some(Stall { blocked: Some((since, next)), .. }) = &mut self.stall else {
            return false;
        };
        let (age, is_due) = (now - *since, now - *since >= *next);
        is_due.then(|| *next = age + age.min(LONGEST_DEADLOCK_PAUSE)).is_some()
    }

    /// When the last stretch before its deadline began, if it has.
    pub fn last_stretch(&self, now: Instant) -> Option<Instant> {
        Some(self.deadline? - LAST_STRETCH.min(self.timeout? / 4)).filter(|&start| now >= start)
    }

    /// Whether its timeout's error may be held back no longer. The search for the cause starts late
    /// if the program was elsewhere at the deadline.
    pub fn is_overdue(&self, search_start: Option<Instant>, now: Instant) -> bool {
        let since = self.deadline.max(search_start);
        since.is_some_and(|since| now.saturating_duration_since(since) >= LONGEST_DELAY)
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

    /// Takes back a report that found no clear cause. The next check tries again.
    pub fn retry_report(&mut self) {
        if let Some(stall) = &mut self.stall {
            (stall.is_reported, stall.retries) = (false, stall.retries + 1);
        }
    }

    pub fn is_last_report(&self) -> bool {
        self.stall.is_some_and(|stall| stall.retries >= REPORT_RETRIES)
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
        assert_eq!(watchdog.unreported_age(&timer, false, start + ms(299)), None);
        assert_eq!(watchdog.unreported_age(&timer, false, start + ms(300)), Some(ms(300)));
        timer.note_report();
        assert_eq!(watchdog.unreported_age(&timer, false, start + ms(900)), None);
        timer.note_progress();
        assert!(!timer.is_due(start + ms(749)) && timer.is_due(start + ms(750)));
        assert_eq!(timer.expired(start + ms(999)), None);
        assert_eq!(timer.expired(start + ms(1000)), Some(ms(1000)));
    }

    #[test]
    fn a_receive_stalls_and_is_checked_for_a_deadlock_only_while_it_is_blocked() {
        let (start, watchdog, mut timer) =
            (Instant::now(), Watchdog::new(ms(2000)), Timer::default());
        let (mut checks, mut first_report) = (Vec::new(), None);
        for time in (0..40_000).step_by(100) {
            let now = start + ms(time);
            timer.is_due(now);
            timer.note_blocked(time >= 10_000, now);
            checks.extend(timer.take_deadlock_check(now).then_some(time));
            first_report =
                first_report.or(watchdog.unreported_age(&timer, true, now).map(|_| time));
        }
        assert_eq!((first_report, checks), (Some(12_000), vec![13_000, 16_000, 22_000, 34_000]));
    }

    #[test]
    fn only_a_loop_that_does_nothing_but_poll_is_spinning() {
        let attention = |polls, paused| {
            let (start, mut pace) = (Instant::now(), Pace::default());
            pace.set_waits_by_polling();
            assert_eq!(pace.note_tick(start, 0), Attention::Returned);
            pace.note_pause(ms(paused));
            pace.note_tick(start + ms(500), polls)
        };
        let all = [attention(100_000, 0), attention(500, 499), attention(500, 400)];
        assert_eq!(all, [Attention::Spinning, Attention::Spinning, Attention::Present]);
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
