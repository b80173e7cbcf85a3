//! The common case of the protocol, with no queue involved: a message of one packet, between ranks
//! that are in step. Anything else goes the general way.

use super::wire::{Head, SHORT_TICKET};
use super::{Channel, Endpoint, Envelope, Kind, Sink};
use crate::transport::PeerId;
use ucc_base::Result;
use ucc_base::copy::Method;

impl Endpoint {
    /// Sends a message of at most [`SHORT_BYTES`](crate::transport::SHORT_BYTES) at once,
    /// or returns `false`.
    ///
    /// # Safety
    /// `data` is readable for `bytes`, and no other send is under way.
    #[inline(always)]
    pub unsafe fn send_short(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: *const u8,
        bytes: usize,
    ) -> bool {
        let Channel { peer, link, .. } = self.channel(to);
        if peer.credit.is_spent() {
            return false;
        }
        let header = Head::new(Kind::Eager, envelope, SHORT_TICKET, bytes).as_header();
        // SAFETY: the caller's contract.
        let is_sent =
            link.transport.send_short(to, &header, unsafe { super::send::bytes_at(data, bytes) });
        if is_sent {
            peer.credit.spend(bytes);
            link.counters.count_sent(bytes);
        }
        is_sent
    }

    /// Gives a short message to `take` if it is the peer's next packet, within `spins` looks. No
    /// other receive may be posted.
    #[inline(always)]
    pub fn recv_short(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        bytes: usize,
        spins: u32,
        take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        let Channel { peer, link, .. } = self.channel(from);
        let header = Head::new(Kind::Eager, envelope, SHORT_TICKET, bytes).as_header();
        let is_received = peer.early.is_empty()
            && link.transport.receive_short(from, &header, bytes, spins, take);
        if is_received {
            link.counters.count_received(bytes);
        }
        is_received
    }

    /// Receives a message on the spot if it is the peer's next packet, and says whether it did.
    /// Each look that finds nothing uses up one of `spins`.
    ///
    /// # Safety
    /// The sink's pointers are valid for `bytes`.
    #[inline(always)]
    pub unsafe fn try_recv_eager(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        sink: Sink,
        bytes: usize,
        spins: &mut u32,
    ) -> Result<bool> {
        let Channel { peer, link, .. } = self.channel(from);
        if !peer.posted.is_empty() || !peer.early.is_empty() {
            return Ok(false);
        }
        let packet = loop {
            match link.transport.receive(from) {
                Some(packet) => break packet,
                None if *spins == 0 || !link.is_near => return Ok(false),
                None => *spins -= 1,
            }
        };
        if !Head::new(Kind::Eager, envelope, SHORT_TICKET, bytes)
            .is_apart_from_ticket(packet.header)
            || packet.payload.len() != bytes
        {
            return Ok(false);
        }
        // SAFETY: the caller's contract.
        unsafe { sink.put(0, packet.payload.as_ptr(), bytes, packet.method)? };
        link.transport.release(from);
        link.counters.count_received(bytes);
        Ok(true)
    }
}
