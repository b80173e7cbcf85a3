//! The commands of messages that go through [rings](crate::chunks).
//!
//! Each chunk has the flags of a message, and is signalled like one. Where a stream may not wait for
//! a free slot, the ring is as long as the send, and all chunks are staged before the first wait.

use ucc_base::Result;

use super::{Command, Encoder, FULL, MessagePath, SENDER_FLAG};
use crate::batch::{Batch, Sources};
use crate::resources::Arena;
use crate::round::ResolvedRound;

/// Chunk `index` of each message that is `wanted`.
fn chunks_of(
    paths: &[MessagePath],
    index: usize,
    wanted: impl Fn(&MessagePath) -> bool,
) -> Vec<MessagePath> {
    paths.iter().filter(|path| wanted(path)).map(|path| path.chunk(index)).collect()
}

impl Encoder<'_> {
    /// Stages the chunks that need no slot to be freed.
    pub(super) fn fill_rings(&mut self, sends: &[MessagePath]) {
        let chunks = self.call.device_chunks();
        for index in 0..sends.iter().map(|path| path.slots(chunks)).max().unwrap_or(0) {
            self.stage(&chunks_of(sends, index, |path| index < path.slots(chunks)), index);
        }
    }

    /// Reads the receives' chunks and refills the sends' slots, in turns. Returns the chunks that
    /// are still to be waited for.
    pub(super) fn pipeline(
        &mut self,
        round: &ResolvedRound,
        [sends, recvs]: [&[MessagePath]; 2],
        source: Sources,
    ) -> Result<Vec<MessagePath>> {
        let (chunks, mut unread) = (self.call.device_chunks(), Vec::new());
        let turns = sends.iter().chain(recvs).map(|path| path.chunks(chunks)).max();
        for index in 0..turns.unwrap_or(0) {
            let exists = |path: &MessagePath| index < path.chunks(chunks);
            let is_replaced = |path: &MessagePath| index + path.slots(chunks) < path.chunks(chunks);
            unread.extend(chunks_of(sends, index, |path| exists(path) && !is_replaced(path)));
            let (read, replaced) =
                (chunks_of(recvs, index, exists), chunks_of(sends, index, is_replaced));
            if !read.is_empty() {
                self.reach(self.position + 1, &read, FULL);
                self.sync_hosts(&[], &read, SENDER_FLAG);
                self.await_peers();
                let (mut batch, part) = (Batch::default(), chunks.nth(index));
                self.call.reset_arena(Arena::Chunk(0));
                batch.add_copies(round, part, source, self.call)?;
                batch.add_reductions(round, part, source, self.call)?;
                self.add_batch(batch);
            }
            if !read.is_empty() || !replaced.is_empty() {
                self.release_buffers(self.position + 1, &replaced, &read);
            }
            // All rings that are reused have equally many slots.
            if let Some(next) = replaced.first().map(|path| index + path.slots(chunks)) {
                self.stage(&chunks_of(sends, next, is_replaced), next);
            }
        }
        Ok(unread)
    }

    fn stage(&mut self, paths: &[MessagePath], index: usize) {
        let chunk = self.call.device_chunks().nth(index);
        let mut copies = Vec::from_iter(paths.iter().filter_map(|path| path.ring?.fill(chunk)));
        // Bytes that go to several ranks have one ring.
        copies.sort_unstable_by_key(|copy| copy.to);
        copies.dedup_by_key(|copy| copy.to);
        self.out.commands.push(Command::Copies(copies));
        self.write_each(paths, FULL);
        self.sync_hosts(paths, &[], SENDER_FLAG);
    }
}
