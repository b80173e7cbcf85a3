//! Packets that came before their receive.

use super::credit::PACKET_OVERHEAD_BYTES;
use super::wire::Head;
use super::{Channel, Endpoint, Envelope, Key, Kind, Outcomes, Peer};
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

impl Endpoint {
    /// The messages of `team` from `peer` that no receive has claimed.
    pub fn unexpected(&mut self, team: u64, peer: PeerId) -> Vec<Envelope> {
        let packets = self.peers[peer.0].early.range(Key::all_of(team));
        packets.map(|packet| packet.head.envelope).collect()
    }

    /// Drops them, for a team that has no send or receive under way.
    pub fn drop_unexpected(&mut self, team: u64, peer: PeerId) {
        let Peer { early, early_fragments, early_bytes, .. } = &mut self.peers[peer.0];
        let mut forget = |packet: &Early| {
            *early_bytes -= packet.held_bytes();
            self.outcomes.backlog.bytes -= packet.held_bytes();
        };
        early.remove_range(Key::all_of(team), &mut forget);
        early_fragments.remove_range((team, 0)..=(team, u32::MAX), forget);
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
        match head.kind() {
            Kind::Fragment => self.early_fragments.push((head.team(), head.ticket), packet),
            _ => self.early.push(head.envelope.key, packet),
        }
    }
}

impl Channel<'_> {
    /// Replays the stored packets of the oldest message with this key, whose receive is posted.
    #[inline(never)]
    pub(super) fn claim_early(&mut self, key: Key) {
        let posted = self.peer.posted.len();
        let mut next = self.peer.early.pop(key);
        while let Some(packet) = next {
            self.peer.early_bytes -= packet.held_bytes();
            self.outcomes.backlog.bytes -= packet.held_bytes();
            let Early { head, payload } = packet;
            let sequel = self.peer.accept(self.id, &head, &payload, None, self.outcomes);
            self.follow(&head, sequel);
            self.outcomes.recycle(payload);
            let wants_more = self.peer.posted.len() == posted;
            next = wants_more
                .then(|| self.peer.early_fragments.pop((head.team(), head.ticket)))
                .flatten();
        }
    }
}

impl Outcomes {
    pub(super) fn recycle(&mut self, payload: Vec<u8>) {
        if self.spare_payloads.len() < SPARE_PAYLOADS {
            self.spare_payloads.push(payload);
        }
    }
}
