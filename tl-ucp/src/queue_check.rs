//! Finds out whether a dead peer has blocked this context's queue in UCX's shared memory.
//!
//! All peers write to that one queue. One that is killed between taking a slot and filling it leaves
//! a hole, and UCX never reads past that. An answer to a ping that follows the death shows that there
//! is none.

use std::time::{Duration, Instant};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct QueueCheck {
    last_scan: Option<Instant>,
    /// How many peers had ended at the last pings, which carry this number.
    ended: u64,
    unanswered_since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// The living peers are to be pinged with this number.
    NewDeath(u64),
    Blocked,
}

impl QueueCheck {
    /// A scan asks the kernel about each peer, so it is seldom made.
    pub fn is_due(&self, now: Instant) -> bool {
        self.last_scan.is_none_or(|last| now - last >= SCAN_INTERVAL)
    }

    /// Takes the number of peers that have `ended`.
    pub fn scan(&mut self, now: Instant, timeout: Duration, ended: u64) -> Option<Finding> {
        self.last_scan = Some(now);
        if ended > self.ended {
            (self.ended, self.unanswered_since) = (ended, Some(now));
            return Some(Finding::NewDeath(ended));
        }
        self.unanswered_since.take_if(|since| now - *since > timeout).map(|_| Finding::Blocked)
    }

    pub fn on_pong(&mut self, number: u64) {
        self.unanswered_since.take_if(|_| number == self.ended);
    }
}

#[test]
fn only_an_answer_after_the_latest_death_clears_the_queue() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let scan =
        |check: &mut QueueCheck, at, ended| check.scan(start + at * second, 4 * second, ended);
    let mut check = QueueCheck::default();
    assert_eq!(scan(&mut check, 0, 0), None);
    assert_eq!(scan(&mut check, 10, 1), Some(Finding::NewDeath(1)));
    check.on_pong(1);
    assert_eq!(scan(&mut check, 20, 1), None);
    assert_eq!(scan(&mut check, 30, 2), Some(Finding::NewDeath(2)));
    check.on_pong(1);
    assert_eq!(scan(&mut check, 33, 2), None);
    assert_eq!(scan(&mut check, 35, 2), Some(Finding::Blocked));
}
