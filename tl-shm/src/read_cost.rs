//! Whether to read a peer's large message with the kernel's one copy, or have it sent in two.
//!
//! The one copy wins on bytes that the sender has not written lately. It loses by half on bytes that
//! are dirty in a far core's cache, and by more at unlucky alignments. Only a clock can tell.

use std::time::Duration;

/// Sending in cells costs a fill and a drain, which take about as long, and some handshakes.
const PUSH_COST_IN_FILLS: f32 = 2.2;
/// Slow reads in a row before they are given up. The first may only have found the cache cold.
const SLOW_READS: u8 = 2;
/// Messages that are sent in cells before reading is tried again.
const PAUSE: u8 = 48;

#[derive(Default)]
pub struct ReadCost {
    /// Seconds for each byte of the last two timed fills of a cell for this peer.
    fills: Option<[f32; 2]>,
    has_asked_for_fills: bool,
    slow_reads: u8,
    pause_left: u8,
}

impl ReadCost {
    /// Decides for one message.
    pub fn prefers_cells(&mut self) -> bool {
        // The peer does the same, which gives this side its first fills to time.
        let is_first = !std::mem::replace(&mut self.has_asked_for_fills, true);
        let is_paused = self.pause_left > 0;
        self.pause_left -= u8::from(is_paused);
        is_first || is_paused
    }

    pub fn note_fill(&mut self, bytes: usize, time: Duration) {
        let cost = time.as_secs_f32() / bytes as f32;
        self.fills = Some([self.fills.map_or(cost, |[_, last]| last), cost]);
    }

    pub fn note_read(&mut self, bytes: usize, time: Duration) {
        let Some([older, newer]) = self.fills else { return };
        let is_slow = time.as_secs_f32() > PUSH_COST_IN_FILLS * older.min(newer) * bytes as f32;
        self.slow_reads = if is_slow { self.slow_reads + 1 } else { 0 };
        if self.slow_reads == SLOW_READS {
            (self.slow_reads, self.pause_left) = (0, PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 messages are read, if a read takes that many times as long as a fill.
    fn reads_at(fills: u64) -> usize {
        let mut cost = ReadCost::default();
        let mut is_read = |_: &u32| {
            let reads = !cost.prefers_cells();
            match reads {
                true => cost.note_read(1 << 20, Duration::from_micros(64 * fills)),
                false => cost.note_fill(1 << 15, Duration::from_micros(2)),
            }
            reads
        };
        (0..1000).filter(&mut is_read).count()
    }

    #[test]
    fn fast_reads_are_kept_and_slow_ones_only_sampled() {
        assert_eq!(reads_at(2), 999);
        assert_eq!(reads_at(3), 40);
    }
}
