//! The sending half of the protocol.

use super::credit::Allowance;
use super::wire::{Head, SHORT_TICKET};
use super::{Channel, Completion, Endpoint, Envelope, Kind, ProtocolEvent, Token};
use crate::transport::{Choice, MIN_PACKET_BYTES, Offer, PeerId, Protocol, SendPattern, Sent};
use ucc_base::Error;

/// A message that has not wholly left.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    /// The header of its next packet.
    pub head: Head,
    pub owner: Token,
    pub offer: Option<Offer>,
    pub manner: Manner,
    pub data: *const u8,
    pub bytes_left: usize,
    pub version: u64,
    pub choice: Choice,
}

/// What the bytes of an [`Outgoing`] are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// The message itself.
    Plain,
    /// The engine's description of it, which goes with its offer.
    Described,
    /// The same, but it may not leave yet.
    Withheld,
    /// The message, in device memory that only the transport's offer can reach.
    OnDevice,
}

/// What helps a transport to choose: see [`Transport::send`] and [`Transport::protocol`].
///
/// [`Transport::send`]: crate::transport::Transport::send
/// [`Transport::protocol`]: crate::transport::Transport::protocol
#[derive(Clone, Copy, Default)]
pub struct SendHints {
    pub version: u64,
    pub pattern: SendPattern,
}

/// A packet that is not part of a message.
pub(super) struct Control {
    pub head: Head,
    /// The step that is done once this has left.
    pub owner: Option<(Token, Completion)>,
    payload: Vec<u8>,
}

/// How far a send got.
enum Step {
    /// It stays at the head of the outbox.
    Blocked,
    /// It is in the hands of the receiver, or of the transport.
    Parked,
    Finished,
}

impl Endpoint {
    /// A version for bytes that go to several peers: see [`Transport::send`].
    ///
    /// [`Transport::send`]: crate::transport::Transport::send
    pub fn new_version(&mut self) -> u64 {
        self.last_version += 1;
        self.last_version
    }

    pub fn last_version(&self) -> u64 {
        self.last_version
    }

    /// Starts a send. If it is not finished on return, its owner is reported when it is.
    ///
    /// # Safety
    /// `data` is host memory of that length, unchanged until the send is done or cancelled.
    #[inline(never)]
    pub unsafe fn send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        (data, bytes): (*const u8, usize),
        SendHints { version, pattern }: SendHints,
        owner: Token,
    ) -> bool {
        if self.peers[to.0].credit.is_spent() && self.peers[to.0].outbox.is_empty() {
            self.look_for_credit(to);
        }
        let mut channel = self.channel(to);
        let Channel { peer, link, .. } = &mut channel;
        link.counters.count_sent(bytes);
        let Protocol { is_rendezvous: waits, choice } = match bytes > MIN_PACKET_BYTES {
            true => link.transport.protocol(to, data, bytes, pattern),
            false => Protocol::default(),
        };
        let kind = if waits { Kind::Rts } else { Kind::Eager };
        let ticket = if bytes > MIN_PACKET_BYTES { peer.new_ticket() } else { SHORT_TICKET };
        let mut send = Outgoing {
            head: Head::new(kind, envelope, ticket, bytes),
            owner,
            offer: if waits { link.transport.offer(to, data, bytes, choice) } else { None },
            manner: Manner::Plain,
            data,
            bytes_left: bytes,
            version,
            choice,
        };
        // Messages start in order, so that equal keys match in order.
        let is_first = peer.outbox.is_empty();
        match if is_first { channel.advance(&mut send) } else { Step::Blocked } {
            Step::Finished => return true,
            Step::Parked => {}
            Step::Blocked => channel.peer.outbox.push(envelope.key.team, send),
        }
        self.activate(to);
        false
    }

    /// Sends as packets what was offered for speed alone and is still unread, among the first `most`
    /// offers to each peer. A short message then waits no longer for a late receiver.
    #[cold]
    pub fn recall_rendezvous(&mut self, most: usize) {
        let mut offers = std::mem::take(&mut self.outcomes.unanswered);
        for index in 0..self.active.len() {
            let mut channel = self.channel(self.active[index]);
            let sends = channel.peer.offered.values().take(most);
            offers.extend(sends.filter_map(|send| Some((send.head, send.offer?, send.bytes_left))));
            for (head, offer, bytes) in offers.drain(..) {
                // The packets are unexpected, so they need credit.
                let has_credit = !channel.peer.credit.is_spent()
                    || matches!(channel.renew_credit(), Allowance::Eager);
                if has_credit && channel.link.transport.recall(&offer) {
                    channel.peer.credit.spend(bytes);
                    channel.on_reply(&head.with_kind(Kind::Cts), 0);
                }
            }
        }
        self.outcomes.unanswered = offers;
    }

    /// The oldest send for which `peer` has no room, or has not answered about credit.
    pub fn held_back_send(&self, peer: PeerId) -> Option<Token> {
        let first = self.peers[peer.0].outbox.values().next();
        first.filter(|send| send.manner != Manner::Withheld).map(|send| send.owner)
    }

    /// Tells `to` something that it should read at once. Only poison queues behind others, and
    /// `false` means that this was dropped.
    #[cold]
    pub fn send_control(
        &mut self,
        to: PeerId,
        kind: Kind,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        let mut channel = self.channel(to);
        if channel.peer.lost.is_some() {
            return false;
        }
        let has_room = kind == Kind::Abort || channel.peer.control.is_empty();
        if has_room {
            let payload = payload[..payload.len().min(MIN_PACKET_BYTES)].to_vec();
            let head = Head::new(kind, envelope, 0, 0);
            channel.queue_control(Control { head, owner: None, payload });
        }
        channel.link.transport.alert(to);
        self.activate(to);
        has_room
    }
}

impl Channel<'_> {
    /// Sends as much of one message as there is room for.
    #[inline(always)]
    fn advance(&mut self, send: &mut Outgoing) -> Step {
        if self.peer.credit.is_spent() && send.head.kind() == Kind::Eager {
            match self.renew_credit() {
                Allowance::Eager => {}
                Allowance::NotYet => return Step::Blocked,
                Allowance::Rendezvous => {
                    let (envelope, ticket) = (send.head.envelope, self.peer.new_ticket());
                    send.head = Head::new(Kind::Rts, envelope, ticket, send.bytes_left);
                }
            }
        }
        if send.head.kind() == Kind::Rts {
            return self.make_offer(send);
        }
        loop {
            // SAFETY: the contract of `Endpoint::send`.
            let rest = unsafe { bytes_at(send.data, send.bytes_left) };
            let header = send.head.as_header();
            let sent =
                self.link.transport.send_as(self.id, &header, rest, send.version, send.choice);
            let (taken, is_queued) = match sent {
                Ok(Sent::Taken(taken)) => (taken, false),
                Ok(Sent::Queued(taken)) => (taken, true),
                Ok(Sent::NoRoom) => return Step::Blocked,
                Err(error) => return self.fail_send(&send.head, error),
            };
            if send.head.kind() == Kind::Eager {
                self.peer.credit.spend(send.bytes_left);
            }
            if taken < send.bytes_left {
                send.data = send.data.wrapping_add(taken);
                send.bytes_left -= taken;
                send.head = send.head.with_kind(Kind::Fragment);
            } else if is_queued {
                self.peer.flushing.push((send.head.team(), Some((send.owner, Completion::Sent))));
                return Step::Parked;
            } else {
                return Step::Finished;
            }
        }
    }

    #[inline(never)]
    fn make_offer(&mut self, send: &Outgoing) -> Step {
        let payload = match send.manner {
            Manner::Plain | Manner::OnDevice => {
                send.offer.as_ref().map_or(&[][..], bytemuck::bytes_of)
            }
            // SAFETY: the contract of `Endpoint::send_descriptor`.
            Manner::Described => unsafe { bytes_at(send.data, send.bytes_left) },
            Manner::Withheld => return Step::Blocked,
        };
        match self.link.transport.send(self.id, &send.head.as_header(), payload, 0) {
            Ok(Sent::NoRoom) => Step::Blocked,
            Ok(_) => {
                self.peer.offered.push((send.head.team(), send.head.ticket), *send);
                Step::Parked
            }
            Err(error) => self.fail_send(&send.head, error),
        }
    }

    /// The send stays where it is until the engine cancels its team.
    #[cold]
    fn fail_send(&mut self, head: &Head, error: Error) -> Step {
        let team = head.team();
        self.outcomes.notices.push(ProtocolEvent::Failed { peer: self.id, team, error });
        Step::Blocked
    }

    /// Sends what has had to wait, and says whether anything left.
    #[inline(never)]
    pub(super) fn flush(&mut self) -> bool {
        let mut moved = self.flush_control();
        while let Some(&mut mut send) = self.peer.outbox.front_mut() {
            let bytes_before = send.bytes_left;
            match self.advance(&mut send) {
                Step::Finished => self.outcomes.done.push((send.owner, Completion::Sent)),
                Step::Parked => {}
                Step::Blocked => {
                    moved |= send.bytes_left != bytes_before;
                    self.peer.outbox.front_mut().into_iter().for_each(|front| *front = send);
                    break;
                }
            }
            self.peer.outbox.pop_front();
            moved = true;
        }
        if !self.peer.flushing.is_empty() && self.link.transport.is_flushed(self.id) {
            self.outcomes.done.extend(self.peer.flushing.drain(..).filter_map(|(_, owner)| owner));
            moved = true;
        }
        moved
    }

    fn queue_control(&mut self, control: Control) {
        self.peer.control.push(control.head.team(), control);
        self.flush_control();
    }

    fn flush_control(&mut self) -> bool {
        let mut moved = false;
        while let Some(Control { head, owner, payload }) = self.peer.control.front_mut() {
            match self.link.transport.send(self.id, &head.as_header(), payload, 0) {
                Ok(Sent::NoRoom) => break,
                Ok(Sent::Queued(_)) => self.peer.flushing.push((head.team(), *owner)),
                // If the peer is unreachable, whatever still needs it finds that out.
                Ok(Sent::Taken(_)) | Err(_) => self.outcomes.done.extend(*owner),
            }
            if head.kind() == Kind::Abort {
                self.link.transport.alert(self.id);
            }
            self.peer.control.pop_front();
            moved = true;
        }
        moved
    }

    /// Answers an offer. `owner` is done only once the answer has left, since its rank may make no
    /// further call.
    pub(super) fn reply(&mut self, offer: &Head, kind: Kind, owner: Option<(Token, Completion)>) {
        let head = offer.with_kind(kind);
        self.queue_control(Control { head, owner, payload: Vec::new() });
    }

    /// Asks for an offer's bytes from `offset` on as packets.
    pub(super) fn ask_for_rest(&mut self, offer: &Head, offset: usize) {
        let (head, payload) = (offer.with_kind(Kind::Cts), offset.to_ne_bytes().to_vec());
        self.queue_control(Control { head, owner: None, payload });
    }

    /// Acts on the receiver's answer to an offer, of which it has `received` bytes.
    pub(super) fn on_reply(&mut self, reply: &Head, received: usize) {
        // Without it, the send was cancelled.
        let Some(mut send) = self.peer.offered.pop((reply.team(), reply.ticket)) else {
            return;
        };
        if let Some(offer) = send.offer.take() {
            self.link.transport.withdraw(self.id, &offer, reply.kind() == Kind::Cts);
        }
        if reply.kind() == Kind::Fin {
            if send.manner == Manner::OnDevice {
                self.link.counters.messages_sent += 1;
                self.link.counters.bytes_sent += send.bytes_left as u64;
            }
            let what =
                if send.manner == Manner::Plain { Completion::Sent } else { Completion::Accepted };
            self.outcomes.done.push((send.owner, what));
        } else if send.manner != Manner::Plain {
            if received > 0 {
                self.outcomes.fetches.fetched_already.push((self.id, send.head, received));
            }
            self.outcomes.done.push((send.owner, Completion::DataRequested));
        } else {
            let received = received.min(send.bytes_left);
            send.data = send.data.wrapping_add(received);
            send.bytes_left -= received;
            send.head = send.head.with_kind(Kind::Fragment);
            self.peer.outbox.push(send.head.team(), send);
            self.flush();
        }
    }
}

/// # Safety
/// `data` is readable for `bytes`, and may be null if that is 0.
#[inline]
pub(super) unsafe fn bytes_at<'a>(data: *const u8, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller's contract.
    if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, bytes) } }
}
