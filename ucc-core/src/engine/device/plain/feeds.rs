//! The sends of a round that go in [pieces](super::super::pieces).
//!
//! The two hosts count a message's pieces in shared words. A ring is refilled whatever else the
//! round waits for, so a receiver needs no more of its sender than that it has reached the round.

use std::sync::atomic::Ordering::SeqCst;

use super::sends::Offer;
use super::turn::{Result, Turn};
use crate::device::Transfer;
use crate::engine::device::pieces::{Ring, SLOTS};
use crate::engine::device::queue::Mark;
use crate::engine::device::supplies::Arena;
use crate::engine::device::words::Words;

/// The words of a message: how many pieces the sender has staged, and the receiver has read.
pub(super) const STAGED: usize = 0;
pub(super) const READ: usize = 1;

struct Feed {
    ring: Ring,
    /// The steps that read it, with their words.
    readers: Vec<(usize, Words)>,
    enqueued: usize,
    staged: usize,
    /// The end of the last copy into each slot.
    marks: [Mark; SLOTS],
}

#[derive(Default)]
pub(super) struct Feeds {
    feeds: Vec<Feed>,
    copies: Vec<Transfer>,
}

impl Feeds {
    /// Finds a ring for a send, unless there is no room for one.
    pub fn offer(
        &mut self,
        step: usize,
        span: (usize, usize),
        same_process: bool,
        arena: &mut Arena,
        turn: &mut Turn,
    ) -> Option<Offer> {
        let ring_bytes = turn.pieces().ring_bytes(span.1);
        // The readers of one ring wait for each other, unless no slot is reused.
        let may_share = || ring_bytes == span.1 || turn.is_in_lockstep();
        let known = self.feeds.iter().position(|feed| feed.ring.span == span && may_share());
        let (index, supplies) = (known.unwrap_or(self.feeds.len()), &mut turn.run.supplies);
        if known.is_none() {
            let ring = Ring::new(span, ring_bytes, supplies, arena)?;
            let (readers, marks) = Default::default();
            self.feeds.push(Feed { ring, readers, enqueued: 0, staged: 0, marks });
        }
        let feed = &mut self.feeds[index];
        let export = supplies.export(feed.ring.address, same_process)?;
        let words = supplies.fleet.words.lock().take(READ + 1).ok()?;
        [STAGED, READ].into_iter().for_each(|word| words.get(word).store(0, SeqCst));
        let (lease, progress) = (turn.run.lease.name(), words.name());
        feed.readers.push((step, words));
        Some(Offer { export, lease, ring_bytes: ring_bytes as u64, progress })
    }

    /// Stops waiting for a receiver that wants packets instead.
    pub fn excuse(&mut self, step: usize, turn: &Turn) {
        for feed in &mut self.feeds {
            for (_, words) in feed.readers.extract_if(.., |reader| reader.0 == step) {
                turn.run.supplies.fleet.words.lock().give_back(words);
            }
        }
    }

    /// Announces the pieces that are staged, and stages the next of each ring that has a free slot.
    pub fn serve(&mut self, turn: &mut Turn) -> Result<()> {
        if self.feeds.is_empty() {
            return Ok(());
        }
        let (pieces, station) = (turn.pieces(), &turn.run.supplies.station);
        // Not the main queue, so that staging overlaps with this rank's own reads.
        let queue = &mut station.queues.lock().download;
        self.copies.clear();
        for Feed { ring, readers, enqueued, staged, marks } in &mut self.feeds {
            while staged < enqueued && queue.has_reached(marks[*staged % SLOTS])? {
                (*staged, turn.moved) = (*staged + 1, true);
                readers.iter().for_each(|(_, words)| words.get(STAGED).store(*staged as _, SeqCst));
            }
            let read = readers.iter().map(|(_, words)| words.get(READ).load(SeqCst)).min();
            if read.is_some_and(|read| *enqueued < read as usize + SLOTS)
                && let Some(copy) = ring.fill(pieces.nth(*enqueued))
            {
                self.copies.push(copy);
                marks[*enqueued % SLOTS] = queue.next_mark();
                *enqueued += 1;
            }
        }
        if !self.copies.is_empty() {
            // SAFETY: see `Turn`.
            unsafe { queue.copy(&self.copies) }?;
            queue.mark();
            turn.moved = true;
        }
        Ok(())
    }

    /// Whether no copy is under way.
    pub fn are_idle(&self) -> bool {
        self.feeds.iter().all(|feed| feed.staged == feed.enqueued)
    }

    /// Ends a round whose receivers have all answered.
    pub fn finish(&mut self, turn: &Turn) {
        for (_, words) in self.feeds.drain(..).flat_map(|feed| feed.readers) {
            turn.run.supplies.fleet.words.lock().give_back(words);
        }
    }

    /// After a failure the words are not used again, since a late receiver may still write them.
    pub fn abandon(&mut self) {
        self.feeds.clear();
    }
}
