//! The part of a script for messages that go through the host, chunk by chunk.

use super::{Action, Chore, Way, Writer};
use crate::Result;
use crate::device::{Space, Transfer};
use crate::endpoint::{Envelope, Key};
use crate::engine::device::steps::End;
use crate::engine::device::supplies::{Kind, Place};
use crate::engine::numbering::STAGED_CALL;
use crate::signature::Signature;

/// The offset and size of each chunk. An empty message has one too.
pub(super) fn chunks(bytes: usize, chunk_bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes.max(1)).step_by(chunk_bytes).map(move |at| (at, chunk_bytes.min(bytes - at)))
}

/// A staged message on the host.
pub(super) struct Landing {
    pub at: Place,
    first_chore: usize,
}

impl Writer<'_> {
    /// Where the bytes of a staged message are on the host: in place if they are host memory.
    fn on_host(&mut self, end: End) -> Result<Place> {
        let supplies = &mut self.script.supplies;
        match supplies.place_on_host(&end)? {
            Some(place) => Ok(place),
            None => {
                supplies.room(&mut self.arena, Space::Pinned, end.bytes, end.address.unwrap_or(0))
            }
        }
    }

    fn envelope(&self, way: &Way, bytes: usize) -> Envelope {
        let mut signature = Signature::TRANSFER;
        signature.bytes = bytes as u64;
        Envelope {
            key: Key { team: self.outline.team_id, call: STAGED_CALL, tag: way.channel },
            signature,
        }
    }

    /// Has the host receive a staged message.
    pub(super) fn land(&mut self, way: &Way) -> Result<Landing> {
        let (at, first_chore) = (self.on_host(way.end)?, self.script.chores.len());
        let from = self.outline.roster.peers[way.end.rank];
        for (offset, bytes) in chunks(way.end.bytes, self.chunk_bytes) {
            self.ask(Chore::Recv {
                from,
                envelope: self.envelope(way, bytes),
                data: at.address + offset,
                bytes,
            });
        }
        Ok(Landing { at, first_chore })
    }

    /// Waits for each chunk, and copies it on to the device.
    pub(super) fn upload(&mut self, end: End, landing: &Landing) {
        for (chunk, (offset, bytes)) in chunks(end.bytes, self.chunk_bytes).enumerate() {
            self.await_chore(landing.first_chore + chunk);
            if let (Some(to), Kind::Staging) = (end.address, landing.at.kind) {
                self.copy(landing.at.address + offset, to + offset, bytes);
            }
        }
    }

    /// Copies the staged sends to the host chunk by chunk, and has it send each chunk.
    pub(super) fn download(&mut self, sends: &[Way]) -> Result<()> {
        let staged: Vec<&Way> = sends.iter().filter(|way| way.word.is_none()).collect();
        let span = |way: &Way| (way.end.address, way.end.bytes);
        // Bytes that go to several ranks are copied once.
        for ways in staged.chunk_by(|left, right| span(left) == span(right)) {
            let (end, at) = (ways[0].end, self.on_host(ways[0].end)?);
            for (offset, bytes) in chunks(end.bytes, self.chunk_bytes) {
                if let (Some(from), Kind::Staging) = (end.address, at.kind) {
                    self.copy(from + offset, at.address + offset, bytes);
                }
                for way in ways {
                    let (to, envelope) =
                        (self.outline.roster.peers[way.end.rank], self.envelope(way, bytes));
                    self.ask(Chore::Send { to, envelope, data: at.address + offset, bytes });
                }
            }
        }
        Ok(())
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) {
        self.script.actions.push(Action::Copies(vec![Transfer { to, from, bytes, local: false }]));
    }
}
