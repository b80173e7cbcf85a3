//! Packets for which no receive is posted.

use ucc_base::keyed_queue::KeyedQueue;
use ucc_base::{Error, ErrorKind};

use crate::endpoint::credit::PACKET_OVERHEAD_BYTES;
use crate::endpoint::wire::Head;
use crate::endpoint::{Channel, Endpoint, Envelope, Key, Kind, Peer, ProtocolEvent, Shared};
use crate::transport::PeerId;

/// One peer's unexpected messages, copied out of the transport so that later ones have room.
#[derive(Default)]
pub struct Unexpected {
    first_packets: KeyedQueue<Key, (Head, Vec<u8>)>,
    /// By [`Head::message`].
    fragments: KeyedQueue<(u64, u32), (Head, Vec<u8>)>,
    bytes: usize,
}

fn held_bytes(payload: &Vec<u8>) -> usize {
    payload.capacity() + PACKET_OVERHEAD_BYTES
}

impl Unexpected {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first_packets.is_empty()
    }

    pub(super) fn has(&mut self, key: Key) -> bool {
        self.first_packets.get(key).is_some()
    }

    /// The memory that they hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Endpoint {
    /// The unexpected messages of `team` from `peer`.
    pub fn unexpected(&mut self, team: u64, peer: PeerId) -> Vec<Envelope> {
        let packets = self.peers[peer.0].unexpected.first_packets.range(Key::all_of(team));
        packets.map(|(head, _)| head.envelope).collect()
    }

    /// Drops them, for a team that has no send or receive in flight.
    pub fn drop_unexpected(&mut self, team: u64, peer: PeerId) {
        let Unexpected { first_packets, fragments, bytes } = &mut self.peers[peer.0].unexpected;
        let mut forget = |(_, payload): &(Head, Vec<u8>)| {
            *bytes -= held_bytes(payload);
            self.shared.backlog.bytes -= held_bytes(payload);
        };
        first_packets.remove_range(Key::all_of(team), &mut forget);
        fragments.remove_range(Head::messages_of(team), forget);
    }
}

impl Peer {
    #[inline(never)]
    pub(super) fn accept_unexpected(
        &mut self,
        peer: PeerId,
        head: &Head,
        payload: &[u8],
        shared: &mut Shared,
    ) {
        let (envelope, team) = (head.envelope, head.team());
        let event = match head.kind() {
            Kind::Abort => ProtocolEvent::Aborted { peer, team, report: payload.to_vec() },
            // Its messages and answers came before this, so what still waits would for ever.
            Kind::TeamClosed if self.sends.has_waiting(team) || self.posted.has_waiting(team) => {
                let error = Error::new(ErrorKind::PeerLost, "it has closed the team");
                ProtocolEvent::Failed { peer, team, error }
            }
            Kind::Probe => ProtocolEvent::Unexpected { peer, envelope, is_probe: true },
            kind @ (Kind::Eager | Kind::Rts | Kind::Fragment) => {
                let (queue, payload) = (&mut self.unexpected, shared.payloads.take(payload));
                queue.bytes += held_bytes(&payload);
                shared.backlog.bytes += held_bytes(&payload);
                match kind {
                    Kind::Fragment => queue.fragments.push(head.message(), (*head, payload)),
                    _ => queue.first_packets.push(envelope.key, (*head, payload)),
                }
                ProtocolEvent::Unexpected { peer, envelope, is_probe: false }
            }
            _ => return,
        };
        shared.completions.report(event);
    }
}

impl Channel<'_> {
    /// Replays the packets of the oldest unexpected message with this key, whose receive is posted.
    #[inline(never)]
    pub(super) fn match_unexpected(&mut self, key: Key) {
        let mut packet = self.peer.unexpected.first_packets.pop(key);
        while let Some((head, payload)) = packet {
            self.peer.unexpected.bytes -= held_bytes(&payload);
            self.shared.backlog.bytes -= held_bytes(&payload);
            let next = self.peer.accept(self.id, &head, &payload, None, self.shared);
            self.follow(&head, next);
            self.shared.payloads.give(payload);
            let is_posted = self.peer.posted.find_matched(&head);
            packet = is_posted.and_then(|_| self.peer.unexpected.fragments.pop(head.message()));
        }
    }
}
