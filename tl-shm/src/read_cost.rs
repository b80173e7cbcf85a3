//! Whether to read a peer's large message with the kernel's one copy, or have it sent in two.
//!
//! The one copy wins on bytes that the sender has not written lately. It loses by half on bytes that
//! are dirty in a far core's cache, and by more at unlucky alignments. Only a clock can tell.

use std::time::Duration;

/// What waiting for each other adds to the two copies of cells.
const HANDSHAKES: f32 = 1.2;
/// Both ways are tried once in so many messages. Ranks that exchange count alike, so they try the
/// same way at the same time.
const PERIOD: u32 = 32;
/// Each way is tried twice in a row, since the first may only find the cache cold.
const TRIALS: u32 = 2;

/// Seconds for each byte, which one slow sample does not spoil.
#[derive(Clone, Copy, Default)]
struct Cost(Option<[f32; 2]>);

impl Cost {
    fn note(&mut self, bytes: usize, time: Duration) {
        let cost = time.as_secs_f32() / bytes as f32;
        self.0 = Some([self.0.map_or(cost, |[_, last]| last), cost]);
    }

    fn get(self) -> Option<f32> {
        self.0.map(|[older, newer]| older.min(newer))
    }
}

#[derive(Default)]
pub struct ReadCost {
    read: Cost,
    fill: Cost,
    drain: Cost,
    messages: u32,
    /// Whether a message has come since this side last told its wish.
    has_news: bool,
}

impl ReadCost {
    fn wants_to_read(&self) -> bool {
        let turn = self.messages % PERIOD;
        let cells = self.drain.get().map(|drain| drain + self.fill.get().unwrap_or(drain));
        match (self.read.get(), cells) {
            _ if turn < TRIALS => false,
            (Some(read), Some(cells)) if turn >= 2 * TRIALS => read <= HANDSHAKES * cells,
            _ => true,
        }
    }

    /// What goes with an offer to the peer. If one of two ranks reads while the other asks for
    /// cells, the first does both copies in turn, so either's wish to read holds for both.
    pub fn tell_wish_to_read(&mut self) -> bool {
        std::mem::take(&mut self.has_news) && self.wants_to_read()
    }

    /// Decides for one message, whose offer came with the peer's wish.
    pub fn prefers_cells(&mut self, peer_wants_to_read: bool) -> bool {
        let reads = peer_wants_to_read || self.wants_to_read();
        (self.messages, self.has_news) = (self.messages.wrapping_add(1), true);
        !reads
    }

    pub fn note_read(&mut self, bytes: usize, time: Duration) {
        self.read.note(bytes, time);
    }

    pub fn note_fill(&mut self, bytes: usize, time: Duration) {
        self.fill.note(bytes, time);
    }

    pub fn note_drain(&mut self, bytes: usize, time: Duration) {
        self.drain.note(bytes, time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 exchanges go by reads, if each side's read takes so many times as long as a
    /// fill or a drain.
    fn reads_at(slowness: [u64; 2]) -> usize {
        let mut sides = [(); 2].map(|()| ReadCost::default());
        let is_read = |_: &u32| {
            let wishes = sides.each_mut().map(ReadCost::tell_wish_to_read);
            let reads = [0, 1].map(|side| !sides[side].prefers_cells(wishes[1 - side]));
            assert_eq!(reads[0], reads[1]);
            for (side, slowness) in sides.iter_mut().zip(slowness) {
                if reads[0] {
                    side.note_read(1 << 20, Duration::from_micros(64 * slowness));
                } else {
                    side.note_fill(1 << 15, Duration::from_micros(2));
                    side.note_drain(1 << 15, Duration::from_micros(2));
                }
            }
            reads[0]
        };
        (0..320).filter(is_read).count()
    }

    #[test]
    fn the_faster_way_is_kept_and_the_other_only_sampled() {
        assert_eq!(reads_at([1, 1]), 300);
        assert_eq!(reads_at([3, 3]), 20);
    }

    #[test]
    fn ranks_that_differ_both_read() {
        assert_eq!(reads_at([1, 3]), 300);
    }

    #[test]
    fn a_rank_that_only_sends_has_no_wish() {
        let mut sender = ReadCost::default();
        (0..TRIALS).for_each(|_| assert!(sender.prefers_cells(false)));
        assert_eq!([(); 2].map(|()| sender.tell_wish_to_read()), [true, false]);
    }
}
