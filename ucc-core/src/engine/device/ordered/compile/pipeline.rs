//! The part of a script for messages that go in [pieces](crate::engine::device::pieces).
//!
//! Each piece has the words of a message, and is signalled like one. Where a stream may not wait for
//! a free slot, the ring is as long as the send, and all pieces are staged before the first wait.

use super::{Action, FULL, SENDER_ANNOUNCES, WORDS_PER_MESSAGE, Way, Writer};
use crate::Result;
use crate::device::{Signal, Transfer};
use crate::engine::device::pieces::{Arrived, Pieces};
use crate::engine::device::steps::Steps;
use crate::engine::device::work::Work;

impl Way {
    /// How many pieces it goes in. One that goes whole has none.
    pub(super) fn pieces(&self, pieces: Pieces) -> usize {
        self.ring.map_or(0, |_| pieces.count(self.end.bytes))
    }

    fn slots(&self, pieces: Pieces) -> usize {
        self.ring.map_or(0, |ring| pieces.count(ring.bytes))
    }

    fn piece(&self, index: usize) -> Self {
        let skipped = index * WORDS_PER_MESSAGE;
        let words = self.words.clone().map(|(words, first)| (words, first + skipped));
        Self { words, word: self.word.map(|word| word + skipped * 4), ..*self }
    }
}

/// Piece `index` of each message that is `wanted`.
fn pieces_of(ways: &[Way], index: usize, wanted: impl Fn(&Way) -> bool) -> Vec<Way> {
    ways.iter().filter(|way| wanted(way)).map(|way| way.piece(index)).collect()
}

impl Writer<'_> {
    /// Stages the pieces that need no slot to be freed.
    pub(super) fn fill_rings(&mut self, sends: &[Way]) {
        let pieces = self.outline.pieces;
        for index in 0..sends.iter().map(|way| way.slots(pieces)).max().unwrap_or(0) {
            self.stage(&pieces_of(sends, index, |way| index < way.slots(pieces)), index);
        }
    }

    /// Reads the arrivals' pieces and refills the sends' slots, in turns. Returns the pieces that
    /// are still to be waited for.
    pub(super) fn pipeline(
        &mut self,
        steps: &Steps,
        (sends, arrivals): (&[Way], &[Way]),
        arrived: impl Fn(usize) -> Arrived + Copy,
    ) -> Result<Vec<Way>> {
        let (pieces, mut unread) = (self.outline.pieces, Vec::new());
        let turns = sends.iter().chain(arrivals).map(|way| way.pieces(pieces)).max();
        for index in 0..turns.unwrap_or(0) {
            let exists = |way: &Way| index < way.pieces(pieces);
            let is_replaced = |way: &Way| index + way.slots(pieces) < way.pieces(pieces);
            unread.extend(pieces_of(sends, index, |way| exists(way) && !is_replaced(way)));
            let (read, replaced) =
                (pieces_of(arrivals, index, exists), pieces_of(sends, index, is_replaced));
            if !read.is_empty() {
                self.reach_position(&read, FULL);
                self.meet(&[], &read, SENDER_ANNOUNCES);
                self.signal_each(&read, |word| Signal::Wait { word, bits: FULL });
                self.read_piece(steps, arrived, index)?;
            }
            if !read.is_empty() || !replaced.is_empty() {
                self.hand_back(&replaced, &read);
            }
            // All rings that are reused have equally many slots.
            if let Some(next) = replaced.first().map(|way| index + way.slots(pieces)) {
                self.stage(&pieces_of(sends, next, is_replaced), next);
            }
        }
        Ok(unread)
    }

    fn stage(&mut self, ways: &[Way], index: usize) {
        let piece = self.outline.pieces.nth(index);
        let mut copies: Vec<Transfer> =
            ways.iter().filter_map(|way| way.ring?.fill(piece)).collect();
        // Bytes that go to several ranks have one ring.
        copies.sort_unstable_by_key(|copy| copy.to);
        copies.dedup_by_key(|copy| copy.to);
        self.script.actions.push(Action::Copies(copies));
        self.signal_each(ways, |word| Signal::Write { word, value: FULL });
        self.meet(ways, &[], SENDER_ANNOUNCES);
    }

    fn read_piece(
        &mut self,
        steps: &Steps,
        arrived: impl Fn(usize) -> Arrived + Copy,
        index: usize,
    ) -> Result<()> {
        let (mut work, part) = (Work::default(), self.outline.pieces.nth(index));
        let (supplies, arena) = (&mut self.script.supplies, &mut self.piece_arena);
        arena.reset();
        work.add_reads(steps, arrived, part, self.outline.flow, supplies)?;
        work.add_folds(steps, arrived, part, self.outline.arithmetic(), supplies, arena)?;
        self.add_work(work);
        Ok(())
    }
}
