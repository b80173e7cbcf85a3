//! Messages whose bytes the engine moves itself, because they are not in host memory.
//!
//! On the wire they are ordinary offers, so the other end may be an ordinary send or receive.

use super::recv::Incoming;
use super::send::{Manner, Outgoing};
use super::wire::Head;
use super::{Channel, Completion, Endpoint, Envelope, Kind, Outcomes, Peer, Sink, Token};
use crate::transport::PeerId;
use ucc_base::Error;

/// A message that has been offered.
#[derive(Clone, Copy)]
pub struct SendHandle {
    to: PeerId,
    head: Head,
}

impl Endpoint {
    /// Offers a message with the engine's own description of it, and reports `owner` at the answer.
    /// One that is not ready keeps its place in line until [`mark_ready`](Self::mark_ready).
    ///
    /// # Safety
    /// `description` stays in place until the answer, or until the team is cancelled.
    pub unsafe fn send_descriptor(
        &mut self,
        to: PeerId,
        (envelope, bytes): (Envelope, usize),
        description: &[u8],
        is_ready: bool,
        owner: Token,
    ) -> SendHandle {
        let peer = &mut self.peers[to.0];
        let ticket =
            SendHandle { to, head: Head::new(Kind::Rts, envelope, peer.new_ticket(), bytes) };
        let manner = if is_ready { Manner::Described } else { Manner::Withheld };
        let (data, bytes_left) = (description.as_ptr(), description.len());
        self.enqueue(
            to,
            Outgoing {
                head: ticket.head,
                owner,
                offer: None,
                manner,
                data,
                bytes_left,
                version: 0,
                choice: 0,
            },
        );
        ticket
    }

    /// As [`send_descriptor`](Self::send_descriptor), if the transport can read this device memory by itself.
    ///
    /// # Safety
    /// The bytes stay as they are until the answer, or until the team is cancelled.
    pub unsafe fn send_from_device(
        &mut self,
        to: PeerId,
        (envelope, bytes): (Envelope, usize),
        data: *const u8,
        owner: Token,
    ) -> Option<SendHandle> {
        let Channel { peer, link, .. } = self.channel(to);
        let offer = Some(
            link.transport
                .reaches_devices()
                .then(|| link.transport.offer(to, data, bytes, 0))??,
        );
        let head = Head::new(Kind::Rts, envelope, peer.new_ticket(), bytes);
        let manner = Manner::OnDevice;
        self.enqueue(
            to,
            Outgoing { head, owner, offer, manner, data, bytes_left: bytes, version: 0, choice: 0 },
        );
        Some(SendHandle { to, head })
    }

    pub fn mark_ready(&mut self, ticket: SendHandle) {
        let mut channel = self.channel(ticket.to);
        let mut outbox = channel.peer.outbox.values_mut();
        if let Some(send) = outbox.find(|send| send.head.ticket == ticket.head.ticket) {
            send.manner = Manner::Described;
        }
        drop(outbox);
        channel.flush();
    }

    /// Sends the next piece of a message whose receiver wants packets, and then reports `owner`.
    ///
    /// # Safety
    /// As for [`send`](Self::send). All pieces but the last are multiples of 64 bytes.
    pub unsafe fn send_fragment(
        &mut self,
        ticket: SendHandle,
        data: *const u8,
        bytes: usize,
        owner: Token,
    ) {
        self.channel(ticket.to).link.counters.bytes_sent += bytes as u64;
        let skipped = self.take_fetched(ticket.to, ticket.head.ticket, bytes);
        let (data, bytes) = (data.wrapping_add(skipped), bytes - skipped);
        let (head, manner) = (ticket.head.with_kind(Kind::Fragment), Manner::Plain);
        self.enqueue(
            ticket.to,
            Outgoing {
                head,
                owner,
                offer: None,
                manner,
                data,
                bytes_left: bytes,
                version: 0,
                choice: 0,
            },
        );
    }

    fn enqueue(&mut self, to: PeerId, send: Outgoing) {
        let mut channel = self.channel(to);
        channel.peer.outbox.push(send.head.team(), send);
        channel.flush();
        self.activate(to);
    }

    /// Posts a receive that reports `owner` as soon as a message matches, and then waits to be told
    /// to [`mrecv`](Self::mrecv) it or to [`mreply`](Self::mreply).
    pub fn mprobe(&mut self, from: PeerId, envelope: Envelope, bytes: usize, owner: Token) {
        let counters = self.channel(from).link.counters;
        // SAFETY: this sink has no pointer.
        unsafe { self.recv(from, envelope, Sink::Held { is_offer: false }, bytes, owner) };
        // The bytes may never pass through the link.
        self.channel(from).link.counters = counters;
    }

    /// What came with the offer that a held receive has matched. It is empty for plain data.
    pub fn descriptor(&self, from: PeerId, owner: Token) -> &[u8] {
        match self.peers[from.0].held(owner) {
            Some(recv @ Incoming { sink: Sink::Held { is_offer: true }, .. }) => &recv.partial,
            _ => &[],
        }
    }

    /// Turns a held receive that has matched into an ordinary one.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv), with `to` as the sink.
    pub unsafe fn mrecv(&mut self, from: PeerId, to: *mut u8, owner: Token) {
        let mut channel = self.channel(from);
        let Some(index) = channel.peer.posted.find_held(owner) else { return };
        let recv = &mut channel.peer.posted[index];
        channel.link.counters.messages_received += 1;
        channel.link.counters.bytes_received += recv.bytes as u64;
        let is_offer = matches!(recv.sink, Sink::Held { is_offer: true });
        let (head, held) = (recv.head(), std::mem::take(&mut recv.partial));
        (recv.sink, recv.owner) = (Sink::cached(to), owner);
        if is_offer {
            channel.answer(index, &head, bytemuck::try_pod_read_unaligned(&held).ok());
        } else {
            channel.peer.deliver(
                from,
                index,
                &head.with_kind(Kind::Fragment),
                &held,
                None,
                channel.outcomes,
            );
        }
        channel.outcomes.recycle(held);
    }

    /// Ends a held receive by answering its offer, and reports `owner` once the answer has left.
    pub fn mreply(&mut self, from: PeerId, answer: Kind, owner: Token) {
        let mut channel = self.channel(from);
        let index = channel.peer.posted.find_held(owner);
        if let Some(recv) = index.and_then(|index| channel.peer.posted.remove(index)) {
            channel.reply(&recv.head(), answer, Some((owner, Completion::Replied)));
            channel.outcomes.recycle(recv.partial);
        }
    }

    /// How many bytes a receive that was held, and is not done, has stored.
    pub fn received_bytes(&self, from: PeerId, owner: Token) -> usize {
        self.peers[from.0].held(owner).map_or(0, |recv| recv.received)
    }

    /// Why `peer` is taken to have gone, if it is.
    pub fn loss(&self, peer: PeerId) -> Option<&Error> {
        self.peers[peer.0].lost.as_ref()
    }
}

impl Peer {
    fn held(&self, owner: Token) -> Option<&Incoming> {
        self.posted.find_held(owner).map(|index| &self.posted[index])
    }
}

impl Incoming {
    pub(super) fn head(&self) -> Head {
        Head::new(Kind::Rts, self.envelope, self.ticket.unwrap_or(0), self.bytes)
    }

    /// Keeps a packet for a held receive.
    #[cold]
    pub(super) fn keep(&mut self, kind: Kind, payload: &[u8], outcomes: &mut Outcomes) {
        if kind != Kind::Fragment {
            self.sink = Sink::Held { is_offer: kind == Kind::Rts };
            self.partial = outcomes.spare_payloads.pop().unwrap_or_default();
            self.partial.clear();
            outcomes.done.push((self.owner, Completion::Matched));
        } else if let Sink::Held { is_offer: is_offer @ true } = &mut self.sink {
            // The sender has recalled its offer.
            *is_offer = false;
            self.partial.clear();
        }
        self.partial.extend_from_slice(payload);
    }

    /// Whether the sender has nothing more to do for it.
    pub(super) fn is_held_whole(&self) -> bool {
        matches!(self.sink, Sink::Held { is_offer: false })
            && self.ticket.is_some()
            && self.partial.len() >= self.bytes
    }
}
