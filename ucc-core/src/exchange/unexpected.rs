//! Packets that came before their receive.

use super::credit::PACKET_OVERHEAD_BYTES;
use super::wire::Head;
use super::{Channel, Envelope, Exchange, Key, Kind, Outcomes, Peer};
use crate::transport::PeerId;

const SPARE_PAYLOADS: usize = 32;

/// A packet that came before its receive.
pub(super) struct Early {
    head: Head,
    payload: Vec<u8>,
}

impl Early {
    fn held_bytes(&self) -> usize {
        self.payload.capacity() + PACKET_OVERHEAD_BYTES
    }
}

impl Exchange {
    /// The messages of `team` from `peer` that no receive has claimed.
    pub fn unclaimed(&mut self, team: u64, peer: PeerId) -> Vec<Envelope> {
        let packets = self.peers[peer.0].early.range(Key::all_of(team));
        packets.map(|packet| packet.head.envelope).collect()
    }

    /// Drops them, for a team that has no send or receive under way.
    pub fn drop_unclaimed(&mut self, team: u64, peer: PeerId) {
        let Peer { early, early_bytes, .. } = &mut self.peers[peer.0];
        early.remove_range(Key::all_of(team), |packet| {
            *early_bytes -= packet.held_bytes();
            self.outcomes.backlog.bytes -= packet.held_bytes();
        });
    }
}

impl Peer {
    /// Copies a packet out of the transport, so that it holds no room that later ones need.
    pub(super) fn queue_unexpected(&mut self, head: &Head, bytes: &[u8], outcomes: &mut Outcomes) {
        let mut payload = outcomes.spare_payloads.pop().unwrap_or_default();
        payload.clear();
        payload.extend_from_slice(bytes);
        let packet = Early { head: *head, payload };
        self.early_bytes += packet.held_bytes();
        outcomes.backlog.bytes += packet.held_bytes();
        self.early.push(head.envelope.key, packet);
    }
}

impl Channel<'_> {
    /// Replays the stored packets of the oldest message with this key, whose receive is posted.
    #[inline(never)]
    pub(super) fn claim_early(&mut self, key: Key) {
        let posted = self.peer.posted.len();
        // Fragments without their start are left from a receive that failed.
        let mut packets = std::iter::from_fn(|| self.take_early(key));
        let mut next = packets.find(|packet| packet.head.kind() != Kind::More);
        while let Some(Early { head, payload }) = next {
            let sequel = self.peer.accept(self.id, &head, &payload, self.outcomes);
            self.follow(&head, sequel);
            self.outcomes.recycle(payload);
            // A team's eager messages leave one after another, so a message's fragments are next.
            let continues =
                |it: &Early| it.head.kind() == Kind::More && it.head.ticket == head.ticket;
            let has_more = self.peer.posted.len() == posted
                && head.kind() != Kind::Offer
                && self.peer.early.get(key).is_some_and(continues);
            next = if has_more { self.take_early(key) } else { None };
        }
    }

    fn take_early(&mut self, key: Key) -> Option<Early> {
        let packet = self.peer.early.pop(key)?;
        self.peer.early_bytes -= packet.held_bytes();
        self.outcomes.backlog.bytes -= packet.held_bytes();
        Some(packet)
    }
}

impl Outcomes {
    pub(super) fn recycle(&mut self, payload: Vec<u8>) {
        if self.spare_payloads.len() < SPARE_PAYLOADS {
            self.spare_payloads.push(payload);
        }
    }
}
