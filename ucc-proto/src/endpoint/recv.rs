//! The receiving half of the protocol.

use super::wire::Head;
use super::{
    Channel, Completion, Endpoint, Envelope, Kind, Outcomes, Peer, ProtocolEvent, Sink, Token,
};
use crate::transport::{CHUNK_MULTIPLE, Offer, PeerId};
use ucc_base::copy::Method;
use ucc_base::{Error, ErrorKind, Result};

/// Packets read in one go, so that sending gets its turn and the peer has something to work on.
const BURST: usize = 4;

/// A posted receive.
pub(super) struct Incoming {
    pub envelope: Envelope,
    pub owner: Token,
    pub sink: Sink,
    pub bytes: usize,
    pub received: usize,
    /// Set once a message has matched.
    pub ticket: Option<u32>,
    /// The start of an element that a packet's end cut in two. Only custom types have such sizes.
    /// For a held receive, all that has come.
    pub partial: Vec<u8>,
}

/// What a packet leaves to do once the transport has it back.
pub(super) enum Sequel {
    Nothing,
    /// Act on a reply, whose sender has this many of the bytes.
    Reply(usize),
    /// Answer the offer that matched this posted receive.
    Answer(usize, Option<Offer>),
    /// Act on a packet about credit.
    Credit,
}

impl Endpoint {
    /// Posts a receive. Its owner is reported when it is done.
    ///
    /// # Safety
    /// The sink's pointers are valid for `bytes` until the receive is done or cancelled.
    #[inline(never)]
    pub unsafe fn recv(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        sink: Sink,
        bytes: usize,
        owner: Token,
    ) {
        let mut channel = self.channel(from);
        channel.link.counters.count_received(bytes);
        let partial = Vec::new();
        let recv = Incoming { envelope, owner, sink, bytes, received: 0, ticket: None, partial };
        channel.peer.posted.push(recv);
        if !channel.peer.early.is_empty() {
            channel.claim_early(envelope.key);
            self.grant_refused();
        }
        self.activate(from);
    }
}

impl Channel<'_> {
    #[inline]
    pub(super) fn read_while_busy(&mut self) -> bool {
        let mut packets = 0;
        while packets < BURST && self.peer.is_busy() && self.read_one() {
            packets += 1;
        }
        packets > 0
    }

    /// Acts on the peer's next packet, if there is one.
    #[inline(always)]
    pub(super) fn read_one(&mut self) -> bool {
        let Some(packet) = self.link.transport.receive(self.id) else { return false };
        let head = Head::from_header(packet.header);
        let sequel = self.peer.accept(self.id, &head, packet.payload, packet.method, self.outcomes);
        self.link.transport.release(self.id);
        self.follow(&head, sequel);
        true
    }

    #[inline(always)]
    pub(super) fn follow(&mut self, head: &Head, sequel: Sequel) {
        match sequel {
            Sequel::Nothing => {}
            Sequel::Reply(received) => self.on_reply(head, received),
            Sequel::Answer(index, offer) => self.answer(index, head, offer),
            Sequel::Credit => self.on_credit(head.kind()),
        }
    }
}

impl Peer {
    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        id: PeerId,
        head: &Head,
        payload: &[u8],
        method: Option<Method>,
        outcomes: &mut Outcomes,
    ) -> Sequel {
        let index = match head.kind() {
            Kind::Eager | Kind::Rts => self.posted.take_unmatched(head.envelope.key),
            Kind::Fragment => self.posted.find_matched(head),
            Kind::Fin | Kind::Cts => {
                return Sequel::Reply(bytemuck::try_pod_read_unaligned(payload).unwrap_or(0));
            }
            Kind::CreditRequest | Kind::CreditGranted | Kind::CreditRefused => {
                return Sequel::Credit;
            }
            Kind::Probe | Kind::Abort | Kind::TeamClosed | Kind::Unknown => None,
        };
        let Some(index) = index else {
            self.keep_for_later(id, head, payload, outcomes);
            return Sequel::Nothing;
        };
        self.deliver(id, index, head, payload, method, outcomes)
    }

    /// Gives a packet to the posted receive that its message has matched.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        id: PeerId,
        index: usize,
        head: &Head,
        payload: &[u8],
        method: Option<Method>,
        outcomes: &mut Outcomes,
    ) -> Sequel {
        let (kind, recv) = (head.kind(), &mut self.posted[index]);
        if head.envelope.signature != recv.envelope.signature || !head.has_length(recv.bytes) {
            let (ours, theirs) = (recv.envelope, head.envelope.signature);
            outcomes.notices.push(ProtocolEvent::Mismatch { peer: id, ours, theirs });
            self.posted.remove(index);
            return Sequel::Nothing;
        }
        if matches!(recv.sink, Sink::Held { .. }) {
            recv.keep(kind, payload, outcomes);
            self.posted.mark_matched(index, head.ticket);
            return Sequel::Nothing;
        }
        if kind == Kind::Rts {
            self.posted.mark_matched(index, head.ticket);
            return Sequel::Answer(index, bytemuck::try_pod_read_unaligned(payload).ok());
        }
        match recv.take(payload, method) {
            Ok(()) if recv.received < recv.bytes => {
                self.posted.mark_matched(index, head.ticket);
                if !payload.len().is_multiple_of(CHUNK_MULTIPLE) {
                    let error = Error::new(ErrorKind::Transport, "its message was cut short");
                    self.fail_recv(id, index, error, outcomes);
                }
            }
            Ok(()) => {
                outcomes.done.push((recv.owner, Completion::Received));
                self.posted.remove(index);
            }
            Err(error) => self.fail_recv(id, index, error, outcomes),
        }
        Sequel::Nothing
    }

    #[cold]
    pub(super) fn fail_recv(
        &mut self,
        id: PeerId,
        index: usize,
        error: Error,
        outcomes: &mut Outcomes,
    ) {
        if let Some(recv) = self.posted.remove(index) {
            outcomes.notices.push(ProtocolEvent::Failed {
                peer: id,
                team: recv.envelope.key.team,
                error,
            });
        }
    }

    /// Acts on a packet for which no receive is posted.
    #[inline(never)]
    fn keep_for_later(
        &mut self,
        peer: PeerId,
        head: &Head,
        payload: &[u8],
        outcomes: &mut Outcomes,
    ) {
        let envelope = head.envelope;
        match head.kind() {
            Kind::Abort => {
                let (team, report) = (envelope.key.team, payload.to_vec());
                outcomes.notices.push(ProtocolEvent::Aborted { peer, team, report });
            }
            Kind::TeamClosed => {
                let team = envelope.key.team;
                // Its messages and replies came before this, so what still waits would for ever.
                if self.needs_more_of(team) {
                    let error = Error::new(ErrorKind::PeerLost, "it has closed the team");
                    outcomes.notices.push(ProtocolEvent::Failed { peer, team, error });
                }
            }
            Kind::Probe => {
                outcomes.notices.push(ProtocolEvent::Unexpected { peer, envelope, is_probe: true })
            }
            Kind::Eager | Kind::Rts | Kind::Fragment => {
                self.queue_unexpected(head, payload, outcomes);
                outcomes.notices.push(ProtocolEvent::Unexpected {
                    peer,
                    envelope,
                    is_probe: false,
                });
            }
            _ => {}
        }
    }
}

impl Incoming {
    /// Takes the message's next bytes.
    #[inline(always)]
    pub(super) fn take(&mut self, piece: &[u8], method: Option<Method>) -> Result<()> {
        if piece.len() > self.bytes - self.received {
            return Err(Error::new(ErrorKind::Mismatch, "it sent more than the receive can hold"));
        }
        let offset = self.received;
        self.received += piece.len();
        // SAFETY: `Endpoint::recv` vouches for the sink.
        let element = unsafe { self.sink.element_bytes() };
        if element.is_power_of_two() && element <= CHUNK_MULTIPLE {
            // SAFETY: as above, and the piece ends within the receive.
            return unsafe { self.sink.put(offset, piece.as_ptr(), piece.len(), method) };
        }
        self.take_whole_elements(offset, piece, element)
    }

    #[cold]
    fn take_whole_elements(&mut self, offset: usize, piece: &[u8], element: usize) -> Result<()> {
        let offset = offset - self.partial.len();
        self.partial.extend_from_slice(piece);
        let whole = self.partial.len() / element * element;
        // SAFETY: `Endpoint::recv` vouches for the sink, and `take` has checked the end.
        let outcome = unsafe { self.sink.put(offset, self.partial.as_ptr(), whole, None) };
        self.partial.drain(..whole);
        outcome
    }
}
