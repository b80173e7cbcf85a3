//! Receives whose bytes the transport brings in by itself, a piece at a time: [`Access::Fetch`].
//!
//! A piece goes straight to its place, unless it is to be reduced. If one fails, the rest of the
//! message comes as packets, so an error here is never the call's.
//!
//! [`Access::Fetch`]: crate::transport::Access::Fetch

use std::collections::VecDeque;
use std::task::Poll;

use super::wire::Head;
use super::{Channel, Completion, Endpoint, Kind, Sink, Token};
use crate::transport::{Access, Offer, PeerId};

/// Pieces under way at once, so that one travels while another is reduced.
const DEPTH: usize = 2;
/// The most fetches that one poll looks at. They take turns.
const FETCHES_PER_POLL: usize = 64;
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
    /// For a held receive: its place in device memory, and the step to report at the end.
    on_device: Option<(*mut u8, Token)>,
}

impl Fetch {
    fn new(peer: PeerId, head: Head, offer: Offer, piece_bytes: usize) -> Self {
        let (room, on_device) = (Vec::new(), None);
        Self { peer, head, offer, piece_bytes, started: 0, finished: 0, room, on_device }
    }

    fn room_for(&mut self, piece: usize) -> *mut u8 {
        self.room.as_mut_ptr().wrapping_add(piece % DEPTH * self.piece_bytes)
    }
}

/// The fetches under way. Their receives stay among the posted ones.
#[derive(Default)]
pub(super) struct Fetches {
    running: VecDeque<Fetch>,
    spare_rooms: Vec<Vec<u8>>,
    /// For a peer's ticket: the bytes that it fetched, and that the engine will push all the same.
    pub fetched_already: Vec<(PeerId, Head, usize)>,
}

impl Endpoint {
    /// Moves the fetches on, and says whether any did move.
    #[inline]
    pub(super) fn poll_fetches(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.outcomes.fetches.running.len().min(FETCHES_PER_POLL) {
            let Some(fetch) = self.outcomes.fetches.running.pop_front() else { break };
            moved |= self.channel(fetch.peer).advance_fetch(fetch);
        }
        moved
    }

    /// Whether [`get_to_device`](Self::get_to_device) may take a held receive that has matched.
    pub fn can_get_to_device(&mut self, from: PeerId, owner: Token) -> bool {
        self.descriptor(from, owner).len() == size_of::<Offer>()
            && self.channel(from).link.transport.reaches_devices()
    }

    /// Fetches a held receive into device memory, and then reports `owner`. If that fails, the
    /// receive is reported as matched once more, with an empty description.
    ///
    /// # Safety
    /// `to` is valid for the receive's bytes until then, or until the team is cancelled.
    pub unsafe fn get_to_device(&mut self, from: PeerId, to: *mut u8, owner: Token) {
        let mut channel = self.channel(from);
        let Some(index) = channel.peer.posted.find_held(owner) else { return };
        let recv = &mut channel.peer.posted[index];
        let offer = bytemuck::pod_read_unaligned(&recv.partial);
        recv.partial.clear();
        match channel.link.transport.access(from, &offer, recv.bytes) {
            Access::Fetch { piece_bytes } => {
                let fetch = Fetch::new(from, recv.head(), offer, piece_bytes);
                channel.advance_fetch(Fetch { on_device: Some((to, owner)), ..fetch });
            }
            _ => channel.outcomes.done.push((recv.owner, Completion::Matched)),
        }
    }

    /// How many of a push's first `bytes` the receiver has from a fetch that broke off.
    pub(super) fn take_fetched(&mut self, to: PeerId, ticket: u32, bytes: usize) -> usize {
        let mut skipped = 0;
        self.outcomes.fetches.fetched_already.retain_mut(|(peer, head, left)| {
            if (*peer, head.ticket) == (to, ticket) {
                skipped = bytes.min(*left);
                *left -= skipped;
            }
            *left > 0
        });
        skipped
    }

    /// Stops the fetches of `team` from `peer`, before their receives are dropped.
    pub(super) fn cancel_fetches(&mut self, team: u64, peer: PeerId) {
        let Channel { link, outcomes, .. } = self.channel(peer);
        let fetched = &mut outcomes.fetches.fetched_already;
        fetched.retain(|(to, head, _)| (*to, head.envelope.key.team) != (peer, team));
        outcomes.fetches.running.retain(|fetch| {
            let is_hit = (fetch.peer, fetch.head.team()) == (peer, team);
            if is_hit {
                link.transport.cancel_fetch(peer, &fetch.offer);
            }
            !is_hit
        });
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
                return self.reply(head, Kind::Cts, None);
            }
        }
        self.advance_fetch(Fetch { room, ..Fetch::new(self.id, *head, offer, piece_bytes) });
    }

    /// Keeps the fetch unless it has ended, and says whether it moved.
    #[inline(never)]
    fn advance_fetch(&mut self, mut fetch: Fetch) -> bool {
        let finished_before = fetch.finished;
        if self.run_fetch(&mut fetch).is_pending() {
            let moved = fetch.finished > finished_before;
            self.outcomes.fetches.running.push_back(fetch);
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
        let Some(index) = self.peer.posted.find_matched(&fetch.head) else {
            transport.cancel_fetch(self.id, &fetch.offer);
            return Poll::Ready(());
        };
        let recv = &mut self.peer.posted[index];
        let (bytes, step) = (recv.bytes, fetch.piece_bytes);
        let (pieces, length_of) = (bytes.div_ceil(step), |piece| step.min(bytes - piece * step));
        while fetch.finished < pieces {
            while fetch.started < pieces.min(fetch.finished + DEPTH) {
                let piece = fetch.started;
                let to = match (recv.sink, fetch.on_device) {
                    (Sink::Copy { to, .. }, _) | (_, Some((to, _))) => {
                        to.wrapping_add(piece * step)
                    }
                    _ => fetch.room_for(piece),
                };
                // SAFETY: the room is reserved, and `Endpoint::recv` vouches for the sink. Every
                // way out of a fetch has seen its pieces end, or cancels them.
                unsafe { transport.fetch(self.id, &fetch.offer, piece, to, length_of(piece)) };
                fetch.started += 1;
            }
            let piece = fetch.finished;
            if !std::task::ready!(transport.poll_fetch(self.id, &fetch.offer, piece)) {
                transport.cancel_fetch(self.id, &fetch.offer);
                match fetch.on_device {
                    Some(_) => self.outcomes.done.push((recv.owner, Completion::Matched)),
                    None => self.ask_for_rest(&fetch.head, piece * step),
                }
                return Poll::Ready(());
            }
            fetch.finished += 1;
            if fetch.on_device.is_some() {
                continue;
            } else if let Sink::Copy { .. } = recv.sink {
                recv.received += length_of(piece);
                continue;
            }
            // SAFETY: the transport has filled this part of the room.
            let data =
                unsafe { std::slice::from_raw_parts(fetch.room_for(piece), length_of(piece)) };
            if let Err(error) = recv.take(data, None) {
                transport.cancel_fetch(self.id, &fetch.offer);
                self.peer.fail_recv(self.id, index, error, self.outcomes);
                return Poll::Ready(());
            }
        }
        let mut owner = self.peer.posted.remove(index).map(|recv| recv.owner);
        if let Some((_, landed)) = fetch.on_device {
            self.link.counters.messages_received += 1;
            self.link.counters.bytes_received += bytes as u64;
            owner = Some(landed);
        }
        self.reply(&fetch.head, Kind::Fin, owner.map(|it| (it, Completion::Received)));
        Poll::Ready(())
    }
}
