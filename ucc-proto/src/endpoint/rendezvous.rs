//! The receiver's side of a rendezvous: it reads the sender's memory, or asks for packets.

use super::wire::Head;
use super::{Channel, Completion, Kind, Sink};
use crate::transport::{Access, Offer};
use ucc_base::copy::PAGE;
use ucc_base::{Error, ErrorKind, Result};

/// A reduction reads a peer's memory in pieces that stay in cache until they are used.
const BOUNCE_BYTES: usize = 128 << 10;

impl Channel<'_> {
    /// Answers the offer that matched this posted receive.
    #[inline(never)]
    pub(super) fn answer(&mut self, index: usize, head: &Head, offer: Option<Offer>) {
        let Some(offer) = offer else { return self.reply(head, Kind::Cts, None) };
        let bytes = self.peer.posted[index].bytes;
        let read = match self.link.transport.access(self.id, &offer, bytes) {
            Access::Recalled => return,
            Access::Push => return self.reply(head, Kind::Cts, None),
            Access::Fetch { piece_bytes } => return self.fetch(index, head, offer, piece_bytes),
            Access::Mapped(from) => self.read_mapped(index, from).map(|()| true),
            Access::Read { page_offset } => self.read_offer(index, &offer, page_offset),
        };
        let is_revoked = self.link.transport.end_read(self.id, &offer, bytes);
        match read {
            Ok(_) if is_revoked => {
                let error = Error::new(ErrorKind::Aborted, "it gave up the call");
                self.peer.fail_recv(self.id, index, error, self.outcomes)
            }
            Ok(false) => self.ask_for_rest(head, self.peer.posted[index].received),
            Ok(true) => {
                let owner =
                    self.peer.posted.remove(index).map(|recv| (recv.owner, Completion::Received));
                self.reply(head, Kind::Fin, owner);
            }
            Err(error) => self.peer.fail_recv(self.id, index, error, self.outcomes),
        }
    }

    fn read_mapped(&mut self, index: usize, from: *const u8) -> Result<()> {
        let recv = &self.peer.posted[index];
        // SAFETY: the transport has mapped that many bytes, and `Endpoint::recv` vouches for the sink.
        unsafe {
            match recv.sink {
                Sink::Copy { to, .. } => self.outcomes.copier.copy(from, to, recv.bytes),
                sink => sink.put(0, from, recv.bytes, None)?,
            }
        }
        Ok(())
    }

    /// `Ok(false)` means that a read failed. Packets then bring the rest, or the peer is found gone.
    fn read_offer(&mut self, index: usize, offer: &Offer, page_offset: usize) -> Result<bool> {
        let recv = &mut self.peer.posted[index];
        let transport = &mut self.link.transport;
        if let Sink::Copy { to, .. } = recv.sink {
            // SAFETY: the contract of `Endpoint::recv`.
            return Ok(unsafe { transport.read(self.id, offer, 0, to, recv.bytes) }.is_ok());
        }
        let bounce = &mut self.outcomes.bounce;
        bounce.resize(BOUNCE_BYTES + PAGE, 0);
        let start = page_offset.wrapping_sub(bounce.as_ptr().addr()) % PAGE;
        while recv.received < recv.bytes {
            let piece = &mut bounce[start..][..BOUNCE_BYTES.min(recv.bytes - recv.received)];
            let to = piece.as_mut_ptr();
            // SAFETY: `piece` is writable for its length.
            match unsafe { transport.read(self.id, offer, recv.received, to, piece.len()) } {
                Ok(()) => recv.take(piece, None)?,
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }
}
