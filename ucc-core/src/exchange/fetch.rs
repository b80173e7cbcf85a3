//! Receives whose bytes the transport brings in by itself, a piece at a time: [`Access::Fetch`].
//!
//! A piece goes straight to its place, unless it is to be reduced. If one fails, the rest of the
//! message comes as packets, so an error here is never the call's.
//!
//! [`Access::Fetch`]: crate::transport::Access::Fetch

use std::task::Poll;

use super::wire::Head;
use super::{Channel, Exchange, Kind, Sink};
use crate::transport::{Offer, PeerId};

/// Pieces under way at once, so that one travels while another is reduced.
const DEPTH: usize = 2;
const SPARE_ROOMS: usize = 2;

struct Fetch {
    peer: PeerId,
    head: Head,
    offer: Offer,
    piece_bytes: usize,
    started: usize,
    finished: usize,
    /// Its capacity holds the pieces that cannot go straight to their place.
    room: Vec<u8>,
}

impl Fetch {
    fn room_for(&mut self, piece: usize) -> *mut u8 {
        self.room.as_mut_ptr().wrapping_add(piece % DEPTH * self.piece_bytes)
    }
}

/// The fetches under way. Their receives stay among the posted ones.
#[derive(Default)]
pub(super) struct Fetches {
    running: Vec<Fetch>,
    spare_rooms: Vec<Vec<u8>>,
}

impl Exchange {
    /// Moves the fetches on, and says whether any did move.
    #[inline]
    pub(super) fn poll_fetches(&mut self) -> bool {
        let mut moved = false;
        for index in (0..self.outcomes.fetches.running.len()).rev() {
            let fetch = self.outcomes.fetches.running.swap_remove(index);
            moved |= self.channel(fetch.peer).advance_fetch(fetch);
        }
        moved
    }

    /// Stops the fetches of `team` from `peer`, before their receives are dropped.
    pub(super) fn cancel_fetches(&mut self, team: u64, peer: PeerId) {
        let Channel { link, outcomes, .. } = self.channel(peer);
        let is_hit = |fetch: &mut Fetch| fetch.peer == peer && fetch.head.envelope.key.team == team;
        for fetch in outcomes.fetches.running.extract_if(.., is_hit) {
            link.transport.cancel_fetch(peer, &fetch.offer);
        }
    }
}

impl Channel<'_> {
    /// Starts to fetch the offer that matched this posted receive.
    pub(super) fn fetch(&mut self, index: usize, head: &Head, offer: Offer, piece_bytes: usize) {
        let recv = &self.peer.posted[index];
        let mut room = Vec::new();
        if !matches!(recv.sink, Sink::Copy { .. }) {
            room = self.outcomes.fetches.spare_rooms.pop().unwrap_or_default();
            if room.try_reserve_exact(recv.bytes.min(DEPTH * piece_bytes)).is_err() {
                return self.reply(head, Kind::Push, None);
            }
        }
        let (peer, head) = (self.id, *head);
        self.advance_fetch(Fetch { peer, head, offer, piece_bytes, started: 0, finished: 0, room });
    }

    /// Keeps the fetch unless it has ended, and says whether it moved.
    #[inline(never)]
    fn advance_fetch(&mut self, mut fetch: Fetch) -> bool {
        let finished_before = fetch.finished;
        if self.run_fetch(&mut fetch).is_pending() {
            let moved = fetch.finished > finished_before;
            self.outcomes.fetches.running.push(fetch);
            return moved;
        }
        let spares = &mut self.outcomes.fetches.spare_rooms;
        if fetch.room.capacity() > 0 && spares.len() < SPARE_ROOMS {
            spares.push(fetch.room);
        }
        true
    }

    fn run_fetch(&mut self, fetch: &mut Fetch) -> Poll<()> {
        let transport = &mut self.link.transport;
        let mut posted = self.peer.posted.iter();
        let Some(index) = posted.position(|recv| recv.ticket == Some(fetch.head.ticket)) else {
            transport.cancel_fetch(self.id, &fetch.offer);
            return Poll::Ready(());
        };
        let recv = &mut self.peer.posted[index];
        let (bytes, step) = (recv.bytes, fetch.piece_bytes);
        let (pieces, length_of) = (bytes.div_ceil(step), |piece| step.min(bytes - piece * step));
        while fetch.finished < pieces {
            while fetch.started < pieces.min(fetch.finished + DEPTH) {
                let piece = fetch.started;
                let to = match recv.sink {
                    Sink::Copy { to, .. } => to.wrapping_add(piece * step),
                    _ => fetch.room_for(piece),
                };
                // SAFETY: the room is reserved, and `Exchange::recv` vouches for the sink. Every
                // way out of a fetch has seen its pieces end, or cancels them.
                unsafe { transport.fetch(self.id, &fetch.offer, piece, to, length_of(piece)) };
                fetch.started += 1;
            }
            let piece = fetch.finished;
            if !std::task::ready!(transport.poll_fetch(self.id, &fetch.offer, piece)) {
                transport.cancel_fetch(self.id, &fetch.offer);
                self.ask_for_rest(&fetch.head, piece * step);
                return Poll::Ready(());
            }
            fetch.finished += 1;
            if let Sink::Copy { .. } = recv.sink {
                recv.received += length_of(piece);
                continue;
            }
            // SAFETY: the transport has filled this part of the room.
            let data =
                unsafe { std::slice::from_raw_parts(fetch.room_for(piece), length_of(piece)) };
            if let Err(error) = recv.take(data) {
                transport.cancel_fetch(self.id, &fetch.offer);
                self.peer.fail_recv(self.id, index, error, self.outcomes);
                return Poll::Ready(());
            }
        }
        let owner = self.peer.posted.remove(index).map(|recv| recv.owner);
        self.reply(&fetch.head, Kind::Done, owner);
        Poll::Ready(())
    }
}
