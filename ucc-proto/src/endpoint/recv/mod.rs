//! The receiving half of the protocol.

mod external;
mod get;
mod matching;
mod open;
mod rendezvous;
mod unexpected;

pub(super) use get::Gets;
pub(super) use matching::Posted;
pub(super) use open::Wildcards;
use ucc_base::copy::Method;
use ucc_base::{Error, ErrorKind, Result};
pub(super) use unexpected::Unexpected;

use super::completion::Done;
use super::links::Path;
use super::wire::Head;
use super::{
    Channel, Completion, Endpoint, Envelope, Kind, Peer, ProtocolEvent, Shared, Sink, Token,
};
use crate::transport::{CHUNK_MULTIPLE, PeerId, RemoteKey};

/// Packets read in one go, so that sending gets its turn and the peer has something to work on.
const BURST: usize = 4;

pub struct PostedRecv {
    envelope: Envelope,
    token: Token,
    /// `None` from `mprobe` until `mrecv`.
    sink: Option<Sink>,
    bytes: usize,
    received: usize,
    /// Set once a message has matched.
    message_id: Option<u32>,
    /// With a sink: the start of an element that a packet's end cut in two, which happens only to
    /// custom types. Without: all that has come.
    kept: Vec<u8>,
    /// Whether `kept` is the payload of an RTS, and not data.
    keeps_rts: bool,
    /// Whether a shorter message may match it.
    is_open: bool,
}

/// What a packet leaves to do once it is released to the transport.
enum NextAction {
    Nothing,
    /// Complete this posted receive.
    Finish(usize),
    /// Answer the RTS that matched this posted receive.
    Answer(usize, Option<RemoteKey>),
    /// Act on a FIN or CTS, whose sender has this many of the bytes.
    Reply(usize),
    Credit,
    Ping,
    Pong(bool),
    /// Offer the message, which is now unexpected, to the receives from any peer.
    Offer,
}

impl Endpoint {
    /// Posts a receive, which completes as [`Completion::Received`].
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
        token: Token,
    ) {
        self.post(from, PostedRecv::new(envelope, token, Some(sink), bytes));
    }

    #[inline(always)]
    fn post(&mut self, from: PeerId, recv: PostedRecv) {
        let (mut channel, key) = (self.channel(from), recv.envelope.key);
        channel.peer.posted.push(recv);
        if !channel.peer.unexpected.is_empty() {
            channel.match_unexpected(key);
            self.grant_refused();
        }
        self.activate(from);
    }
}

impl Channel<'_> {
    #[inline]
    pub fn read_while_busy(&mut self) -> bool {
        let mut packets = 0;
        while packets < BURST && self.peer.is_busy() && self.read_one() {
            packets += 1;
        }
        packets > 0
    }

    /// Acts on the peer's next packet, if there is one.
    #[inline(always)]
    pub fn read_one(&mut self) -> bool {
        let Some(packet) = self.link.transport.receive(self.id) else { return false };
        let head = Head::from_header(packet.header);
        let next = self.peer.accept(self.id, &head, packet.payload, packet.method, self.shared);
        self.link.transport.release(self.id);
        self.follow(&head, next);
        true
    }

    #[inline(always)]
    fn follow(&mut self, head: &Head, next: NextAction) {
        match next {
            NextAction::Nothing => {}
            NextAction::Finish(index) => {
                let done = self.finish_recv(index);
                self.shared.completions.push(done);
            }
            NextAction::Answer(index, key) => self.answer(index, head, key),
            NextAction::Reply(received) => self.on_reply(head, received),
            NextAction::Credit => self.on_credit(head.kind()),
            NextAction::Ping => self.on_ping(head),
            NextAction::Pong(is_quiet) => self.on_pong(is_quiet),
            NextAction::Offer => self.match_wildcard(head.envelope.key),
        }
    }

    #[inline(always)]
    fn finish_recv(&mut self, index: usize) -> Done {
        let recv = self.peer.posted.remove(index);
        self.link.traffic.count_received(Path::General, recv.bytes);
        (recv.token, Completion::Received)
    }
}

impl Peer {
    #[inline(always)]
    fn accept(
        &mut self,
        id: PeerId,
        head: &Head,
        payload: &[u8],
        method: Option<Method>,
        shared: &mut Shared,
    ) -> NextAction {
        let kind = head.kind();
        let index = match kind {
            Kind::Eager | Kind::Rts => self.posted.take_unmatched(head.envelope.key),
            Kind::Fragment => self.posted.find_matched(head),
            Kind::Fin | Kind::Cts => {
                return NextAction::Reply(bytemuck::try_pod_read_unaligned(payload).unwrap_or(0));
            }
            Kind::CreditRequest | Kind::CreditGranted | Kind::CreditRefused => {
                return NextAction::Credit;
            }
            Kind::Ping => return NextAction::Ping,
            Kind::Pong => return NextAction::Pong(payload == [1]),
            Kind::Probe | Kind::Abort | Kind::TeamClosed | Kind::Unknown => None,
        };
        let Some(index) = index else {
            self.accept_unexpected(id, head, payload, shared);
            return if shared.wildcards.is_empty() {
                NextAction::Nothing
            } else {
                NextAction::Offer
            };
        };
        let recv = &mut self.posted[index];
        let fits =
            head.envelope.signature == recv.envelope.signature && head.has_length(recv.bytes);
        if !fits && !recv.shorten_to(head, shared) {
            let (ours, theirs) = (self.posted.remove(index).envelope, head.envelope.signature);
            shared.completions.report(ProtocolEvent::Mismatch { peer: id, ours, theirs });
            return NextAction::Nothing;
        }
        let next = match recv.sink {
            None => recv.keep(kind, payload, shared),
            Some(_) if kind == Kind::Rts => {
                NextAction::Answer(index, bytemuck::try_pod_read_unaligned(payload).ok())
            }
            Some(sink) => match recv.take_packet(sink, payload, method) {
                Ok(true) => return NextAction::Finish(index),
                Ok(false) => NextAction::Nothing,
                Err(error) => {
                    self.fail_recv(id, index, error, shared);
                    return NextAction::Nothing;
                }
            },
        };
        self.posted.mark_matched(index, head.message_id);
        next
    }

    #[cold]
    fn fail_recv(&mut self, id: PeerId, index: usize, error: Error, shared: &mut Shared) {
        shared.completions.fail(id, self.posted.remove(index).envelope.key.team, error);
    }
}

impl PostedRecv {
    #[inline(always)]
    fn new(envelope: Envelope, token: Token, sink: Option<Sink>, bytes: usize) -> Self {
        let (received, message_id, kept, keeps_rts, is_open) = Default::default();
        Self { envelope, token, sink, bytes, received, message_id, kept, keeps_rts, is_open }
    }

    /// Makes a receive into host memory as short as its message, if its call allows that.
    #[cold]
    fn shorten_to(&mut self, head: &Head, shared: &mut Shared) -> bool {
        let (theirs, expected) = (head.envelope.signature, self.bytes);
        let sent = theirs.bytes as usize;
        let is_new = self.sink.is_some() && self.message_id.is_none();
        let is_open = self.is_open && self.envelope.signature.for_message(sent) == theirs;
        let is_allowed = is_open || self.envelope.signature.takes_shorter(theirs);
        let may_shorten = is_new && is_allowed && sent < expected && head.has_length(sent);
        if may_shorten {
            (self.envelope.signature, self.bytes) = (theirs, sent);
            if !is_open {
                shared.completions.report(ProtocolEvent::Shortened { sent, expected });
            }
        }
        may_shorten
    }

    /// Takes the payload of a packet, and says whether it was the last.
    #[inline(always)]
    fn take_packet(&mut self, sink: Sink, payload: &[u8], method: Option<Method>) -> Result<bool> {
        self.take(sink, payload, method)?;
        if self.received < self.bytes && !payload.len().is_multiple_of(CHUNK_MULTIPLE) {
            return Err(Error::new(ErrorKind::Transport, "its message was cut short"));
        }
        Ok(self.received == self.bytes)
    }

    /// Gives the message's next bytes to its sink.
    #[inline(always)]
    fn take(&mut self, sink: Sink, piece: &[u8], method: Option<Method>) -> Result<()> {
        if piece.len() > self.bytes - self.received {
            return Err(Error::new(ErrorKind::Mismatch, "it sent more than the receive can hold"));
        }
        let offset = self.received;
        self.received += piece.len();
        // SAFETY: `Endpoint::recv` vouches for the sink.
        let element = unsafe { sink.element_bytes() };
        if element.is_power_of_two() && element <= CHUNK_MULTIPLE {
            // SAFETY: as above, and the piece ends within the receive.
            return unsafe { sink.put(offset, piece.as_ptr(), piece.len(), method) };
        }
        self.take_whole_elements(sink, piece, element)
    }

    #[cold]
    fn take_whole_elements(&mut self, sink: Sink, piece: &[u8], element: usize) -> Result<()> {
        self.kept.extend_from_slice(piece);
        let (offset, whole) =
            (self.received - self.kept.len(), self.kept.len() / element * element);
        // SAFETY: `Endpoint::recv` vouches for the sink, and `take` has checked the end.
        let outcome = unsafe { sink.put(offset, self.kept.as_ptr(), whole, None) };
        self.kept.drain(..whole);
        outcome
    }
}
