//! Sends packets that are too long for a slot, in cells of the pool.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use ucc_base::copy::{LINE, Method, PAGE, copy, prefetch_for_writing};
use ucc_proto::transport::{Header, MIN_PACKET_BYTES, PeerId, Sent};

use super::{Shm, peer_in};
use crate::cells::{self, Filled, Origin};
use crate::ring::{INLINE_BYTES, Payload, SLOTS};
use crate::tuner::Label;

/// Streamed cells that may be on their way to one peer.
const STREAMED_WINDOW: usize = 8;
/// Other cells are filled faster once they have left their reader's private cache.
const CACHED_WINDOW: usize = SLOTS - 2;

impl Shm {
    #[inline(never)]
    pub(super) fn send_in_cell(
        &mut self,
        id: PeerId,
        header: &Header,
        payload: &[u8],
        version: u64,
        label: Label,
    ) -> Sent {
        let peer = peer_in(&mut self.peers, id);
        let large = payload.len() > cells::SMALL_BYTES;
        let streams = label.way.fill() == Method::Streaming;
        let window = if streams { STREAMED_WINDOW } else { CACHED_WINDOW };
        if large && peer.large_cells >= window {
            peer.reclaim(&self.own, &mut self.cells);
            if peer.large_cells >= window {
                return Sent::NoRoom;
            }
        }
        self.own.ring(peer.outbound).prefetch_for_write(peer.sent, 0);
        let mut piece = &payload[..payload.len().min(cells::LARGE_BYTES)];
        let mut filled = self.fill(id, piece, piece.len() < payload.len(), version, label);
        // Peers that are not reading may hold every cell. A peer that has read all it was sent still
        // gets the next bytes, in a small cell or inline, so it never waits for the others.
        if filled.is_none() && peer_in(&mut self.peers, id).large_cells > 0 {
            return Sent::NoRoom;
        } else if filled.is_none() && large {
            piece = &payload[..cells::SMALL_BYTES];
            filled = self.fill(id, piece, false, 0, label);
        }
        let peer = peer_in(&mut self.peers, id);
        let Some(Filled { cell, nanoseconds }) = filled else {
            peer.publish(&self.own, header, Payload::Inline(&payload[..MIN_PACKET_BYTES]));
            return Sent::Taken(MIN_PACKET_BYTES);
        };
        peer.cells[peer.sent as usize % SLOTS] = Some(cell);
        peer.large_cells += usize::from(cells::is_large(cell));
        peer.streams_cells = streams;
        let label = label.with(Label::LAST, payload.len() - piece.len() <= INLINE_BYTES);
        let note = [label.into(), nanoseconds];
        peer.publish(&self.own, header, Payload::Cell { cell, bytes: piece.len(), note });
        Sent::Taken(piece.len())
    }

    /// Finds a cell that has these bytes, or copies them to a free one.
    #[inline(always)]
    fn fill(
        &mut self,
        id: PeerId,
        piece: &[u8],
        is_stream: bool,
        version: u64,
        label: Label,
    ) -> Option<Filled> {
        let is_streamed = label.way.fill() == Method::Streaming;
        let origin =
            Origin { version, address: piece.as_ptr().addr(), bytes: piece.len(), is_streamed };
        if let Some(shared) = (version != 0).then(|| self.cells.share(origin)).flatten() {
            return Some(shared);
        }
        let cell = self.take_cell(id, piece.len() > cells::SMALL_BYTES, is_stream)?;
        let (offset, _) = cells::extent(cell)?;
        // Page faults come before the clock starts, or they would count against the way.
        for page in self.cells.new_pages(cell, piece.len()) {
            // SAFETY: the cell is free, and the piece reaches into this page of it.
            unsafe { self.own.cell_at(offset + page * PAGE).write_volatile(0) };
        }
        // Another peer's message, which shares the cell, may be timed.
        let start = (label.is_timed() || version != 0).then(Instant::now);
        // SAFETY: the cell is free, and of the piece's class.
        unsafe { copy(piece.as_ptr(), self.own.cell_at(offset), piece.len(), label.way.fill()) };
        let nanoseconds = start.map_or(0, |start| {
            // The last stores may still wait for their lines, and no other work hides that.
            if label.is_timed() && label.is_alone() {
                fence(SeqCst);
            }
            start.elapsed().as_nanos().try_into().unwrap_or(u32::MAX)
        });
        let filled = Filled { cell, nanoseconds };
        if version != 0 {
            self.cells.note_origin(filled, origin);
        }
        Some(filled)
    }

    fn take_cell(&mut self, id: PeerId, large: bool, is_stream: bool) -> Option<u16> {
        let peer = peer_in(&mut self.peers, id);
        let home = cells::home(large, peer.outbound, self.readers.len());
        let at_home = self.cells.take(home.clone()).or_else(|| {
            peer.reclaim(&self.own, &mut self.cells);
            self.cells.take(home)
        });
        // A reader keeps each cell mapped that it has seen, so only a pipeline gets more than its own.
        if large && peer.large_cells > 0 && (!is_stream || peer.is_one_of_many) {
            return at_home;
        }
        at_home.or_else(|| self.cells.take(cells::all(large))).or_else(|| {
            let busy = self.peers.iter_mut().flatten().filter(|peer| peer.in_flight() > 0);
            busy.for_each(|peer| peer.reclaim(&self.own, &mut self.cells));
            self.cells.take(cells::all(large))
        })
    }

    /// Starts to take back the lines of the small cell that the next packet to a peer would get.
    #[inline(never)]
    pub(super) fn prefetch_cell(&mut self, id: PeerId, bytes: usize) {
        let peer = peer_in(&mut self.peers, id);
        let next = self.cells.first_free(cells::home(false, peer.outbound, self.readers.len()));
        if let Some((offset, _)) = next.and_then(cells::extent).filter(|_| !peer.streams_cells) {
            let cell = self.own.cell_at(offset);
            (0..bytes).step_by(LINE).for_each(|at| prefetch_for_writing(cell.wrapping_add(at)));
        }
    }
}
