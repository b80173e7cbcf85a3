//! The sends of a round that go through [rings](crate::chunks).
//!
//! The two hosts count a message's chunks in shared flags. A ring is refilled whatever else the
//! round waits for, so a receiver needs no more of its sender than that it has reached the round.

use std::sync::atomic::Ordering::SeqCst;

use ucc_base::Result;

use super::ProgressContext;
use crate::chunks::{Ring, SLOTS};
use crate::flags::{FlagPool, Flags, FlagsHandle};
use crate::hal::CopyOp;
use crate::stream::FenceValue;

/// How many chunks of a message its sender has staged, and its receiver has read.
pub struct RingCounts(pub Flags);

impl RingCounts {
    const STAGED: usize = 0;
    const READ: usize = 1;

    pub fn staged(&self) -> usize {
        self.0.get(Self::STAGED).load(SeqCst) as usize
    }

    pub fn set_read(&self, chunks: usize) {
        self.0.get(Self::READ).store(chunks as u32, SeqCst);
    }
}

struct RingSender {
    ring: Ring,
    /// The steps that read it.
    readers: Vec<(usize, RingCounts)>,
    enqueued: usize,
    staged: usize,
    /// The end of the last copy into each slot.
    fences: [FenceValue; SLOTS],
}

#[derive(Default)]
pub struct RingSenders {
    senders: Vec<RingSender>,
    copies: Vec<CopyOp>,
}

impl RingSenders {
    /// Returns where the receiver finds its [`RingCounts`].
    pub fn add_reader(&mut self, step: usize, ring: Ring, pool: &FlagPool) -> Result<FlagsHandle> {
        let flags = pool.take(RingCounts::READ + 1)?;
        let (handle, reader) = (flags.handle(), (step, RingCounts(flags)));
        match self.senders.iter_mut().find(|sender| sender.ring == ring) {
            Some(sender) => sender.readers.push(reader),
            None => {
                let (readers, fences) = (vec![reader], Default::default());
                self.senders.push(RingSender { ring, readers, enqueued: 0, staged: 0, fences });
            }
        }
        Ok(handle)
    }

    /// Stops waiting for a receiver that wants packets instead.
    pub fn remove_reader(&mut self, step: usize, context: &ProgressContext) {
        for sender in &mut self.senders {
            for (_, counts) in sender.readers.extract_if(.., |reader| reader.0 == step) {
                context.call.device.flags.free(counts.0);
            }
        }
    }

    /// Announces the chunks that are staged, and stages the next of each ring that has a free slot.
    pub fn advance(&mut self, context: &mut ProgressContext) -> Result<()> {
        if self.senders.is_empty() {
            return Ok(());
        }
        let chunks = context.call.device_chunks();
        let stream = &mut context.call.device.streams().download;
        self.copies.clear();
        for RingSender { ring, readers, enqueued, staged, fences } in &mut self.senders {
            let flags = |index| readers.iter().map(move |(_, counts)| counts.0.get(index));
            while staged < enqueued && stream.has_reached(fences[*staged % SLOTS])? {
                (*staged, context.moved) = (*staged + 1, true);
                flags(RingCounts::STAGED).for_each(|flag| flag.store(*staged as u32, SeqCst));
            }
            let read = flags(RingCounts::READ).map(|flag| flag.load(SeqCst)).min();
            if read.is_some_and(|read| *enqueued < read as usize + SLOTS)
                && let Some(copy) = ring.fill(chunks.nth(*enqueued))
            {
                self.copies.push(copy);
                fences[*enqueued % SLOTS] = stream.next_fence();
                *enqueued += 1;
            }
        }
        if !self.copies.is_empty() {
            // SAFETY: see `ProgressContext`.
            unsafe { stream.copy(&self.copies) }?;
            context.moved = true;
        }
        Ok(())
    }

    /// Whether no copy is under way.
    pub fn are_idle(&self) -> bool {
        self.senders.iter().all(|sender| sender.staged == sender.enqueued)
    }

    /// Ends a round whose receivers have all answered.
    pub fn finish(&mut self, context: &ProgressContext) {
        for (_, counts) in self.senders.drain(..).flat_map(|sender| sender.readers) {
            context.call.device.flags.free(counts.0);
        }
    }

    /// After a failure the flags are not used again, since a late receiver may still write them.
    pub fn abandon(&mut self) {
        self.senders.clear();
    }
}
