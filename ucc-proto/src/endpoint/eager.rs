//! The fast paths: an eager message of one packet, between ranks that are in step. They use no
//! queue and report no completion. If one returns `false`, nothing has happened.

use ucc_base::Result;
use ucc_base::copy::Method;

use super::links::Path;
use super::send::bytes_at;
use super::wire::{Head, SHORT_ID};
use super::{Channel, Endpoint, Envelope, Kind, Sink};
use crate::transport::PeerId;

/// Which fast paths may run. At first all may.
#[derive(Clone, Copy)]
pub struct FastPaths {
    /// [`Endpoint::send_short`].
    pub short_send: bool,
    /// [`Endpoint::recv_short`].
    pub short_recv: bool,
    /// [`Endpoint::try_recv_eager`].
    pub eager_recv: bool,
}

impl Endpoint {
    /// Switches the fast paths on or off.
    pub fn set_fast_paths(&mut self, fast_paths: FastPaths) {
        self.fast_paths = fast_paths;
    }

    /// Sends a message of at most [`SHORT_BYTES`](crate::transport::SHORT_BYTES) at once.
    ///
    /// # Safety
    /// `data` is readable for `bytes`, and no other send is in flight.
    #[inline(always)]
    pub unsafe fn send_short(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: *const u8,
        bytes: usize,
    ) -> bool {
        let is_on = self.fast_paths.short_send;
        let Channel { peer, link, .. } = self.channel(to);
        if !is_on || peer.credit.is_spent() {
            return false;
        }
        let header = Head::new(Kind::Eager, envelope, SHORT_ID, bytes).as_header();
        // SAFETY: the caller's contract.
        let is_sent = link.transport.send_short(to, &header, unsafe { bytes_at(data, bytes) });
        if is_sent {
            peer.credit.spend(bytes);
            link.traffic.count_sent(Path::Short, bytes);
        }
        is_sent
    }

    /// Gives a short message to `take` if it is the peer's next packet, within `spins` looks. No
    /// posted receive may have this key.
    #[inline(always)]
    pub fn recv_short(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        bytes: usize,
        spins: u32,
        take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        let is_on = self.fast_paths.short_recv;
        let Channel { peer, link, .. } = self.channel(from);
        let header = Head::new(Kind::Eager, envelope, SHORT_ID, bytes).as_header();
        let is_received = is_on
            && peer.unexpected.is_empty()
            && link.transport.receive_short(from, &header, bytes, spins, take);
        if is_received {
            link.traffic.count_received(Path::Short, bytes);
        }
        is_received
    }

    /// Receives a message if it is the peer's next packet. Each look that finds nothing uses up one
    /// of `spins`.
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
        let is_on = self.fast_paths.eager_recv;
        let Channel { peer, link, .. } = self.channel(from);
        if !is_on || !peer.posted.is_empty() || !peer.unexpected.is_empty() {
            return Ok(false);
        }
        let packet = loop {
            match link.transport.receive(from) {
                Some(packet) => break packet,
                None if *spins == 0 || !link.is_near => return Ok(false),
                None => *spins -= 1,
            }
        };
        let head = Head::new(Kind::Eager, envelope, SHORT_ID, bytes);
        if !head.is_apart_from_id(packet.header) || packet.payload.len() != bytes {
            return Ok(false);
        }
        // SAFETY: the caller's contract.
        unsafe { sink.put(0, packet.payload.as_ptr(), bytes, packet.method)? };
        link.transport.release(from);
        link.traffic.count_received(Path::EagerRecv, bytes);
        Ok(true)
    }
}
