//! How far a peer's core is, which decides how many cells it is sent ahead, and how they are
//! written where there is no fast string move.
//!
//! Between cores that share a cache, ordinary stores are two to three times as fast as streaming
//! ones. Between chiplets or sockets they are half as fast, because each must first take its line
//! back from the reader. Ranks move, most of all in virtual machines, so it is measured as they run.

use std::time::{Duration, Instant};

/// A line from a core that shares a cache comes in 20 to 70 ns, and from any other in over 100.
const FAR: Duration = Duration::from_nanos(85);
/// It takes this many readings in a row to change the verdict, since an interrupt can spoil one.
const READINGS: u8 = 2;

#[derive(Default)]
pub struct Distance {
    is_far: bool,
    contrary_readings: u8,
}

impl Distance {
    #[inline]
    pub fn is_far(&self) -> bool {
        self.is_far
    }

    /// Takes in how long a line that the peer had written took to come.
    pub fn note(&mut self, latency: Duration) {
        self.contrary_readings =
            if (latency >= FAR) == self.is_far { 0 } else { self.contrary_readings + 1 };
        if self.contrary_readings == READINGS {
            *self = Self { is_far: !self.is_far, contrary_readings: 0 };
        }
    }
}

/// Times one load, less the cost of the clock.
#[inline]
pub fn time_load<T>(load: impl FnOnce() -> T) -> (T, Duration) {
    let before = Instant::now();
    let value = load();
    let after = Instant::now();
    let clock_cost = after.elapsed();
    (value, (after - before).saturating_sub(clock_cost))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stray_reading_does_not_change_the_verdict() {
        let mut distance = Distance::default();
        let verdicts = [30, 900, 30, 130, 140, 30, 130, 30, 25].map(|nanoseconds| {
            distance.note(Duration::from_nanos(nanoseconds));
            distance.is_far()
        });
        assert_eq!(verdicts, [false, false, false, false, true, true, true, true, false]);
    }
}
