//! The receiver's side of a rendezvous: it reads the sender's memory, or asks for packets.

use ucc_base::copy::{Method, PAGE, string_move_stalls};
use ucc_base::{Error, ErrorKind, Result};

use crate::endpoint::wire::Head;
use crate::endpoint::{Channel, Kind, Sink};
use crate::transport::{Access, MemoryRange, RemoteKey};

/// A reduction, or a copy at an unlucky alignment, reads a peer's memory in pieces that stay in
/// cache until they are used.
const BOUNCE_BYTES: usize = 128 << 10;

impl Channel<'_> {
    /// Answers the RTS that matched this posted receive.
    #[inline(never)]
    pub(super) fn answer(&mut self, index: usize, rts: &Head, key: Option<RemoteKey>) {
        let (bytes, sink) = (self.peer.posted[index].bytes, self.peer.posted[index].sink);
        let (Some(key), Some(sink)) = (key, sink) else { return self.send_cts(rts, 0) };
        let is_read = match self.link.transport.access(self.id, &key, bytes) {
            Access::Recalled => return,
            Access::Push => return self.send_cts(rts, 0),
            Access::Get(pieces) => return self.get_to_host(index, rts, key, pieces),
            // SAFETY: the link has mapped that many bytes, and `Endpoint::recv` vouches for the sink.
            Access::Mapped(from) => unsafe {
                match sink {
                    Sink::Copy { to, .. } => {
                        self.shared.copier.copy(from, to, bytes);
                        Ok(true)
                    }
                    _ => sink.put(0, from, bytes, None).map(|()| true),
                }
            },
            Access::Read { page_offset } => self.read(index, sink, &key, page_offset),
        };
        let is_revoked = self.link.transport.end_read(self.id, &key, bytes);
        let error = match is_read {
            Ok(_) if is_revoked => Error::new(ErrorKind::Aborted, "it gave up the call"),
            Ok(true) => return self.send_fin(index, rts),
            Ok(false) => return self.send_cts(rts, self.peer.posted[index].received),
            Err(error) => error,
        };
        self.peer.fail_recv(self.id, index, error, self.shared)
    }

    /// Ends a receive that has read all its bytes directly.
    pub(super) fn send_fin(&mut self, index: usize, rts: &Head) {
        let done = self.finish_recv(index);
        self.queue_control(rts.with_kind(Kind::Fin), &[], Some(done));
    }

    /// `Ok(false)` means that a read failed. Packets then bring the rest, or the peer is found gone.
    fn read(&mut self, index: usize, sink: Sink, key: &RemoteKey, in_page: usize) -> Result<bool> {
        let (recv, transport) = (&mut self.peer.posted[index], &mut self.link.transport);
        if let Sink::Copy { to, .. } = sink
            && (recv.bytes < PAGE || !string_move_stalls(in_page, to.addr()))
        {
            let to = MemoryRange::on_host(to, recv.bytes);
            // SAFETY: the contract of `Endpoint::recv`.
            return Ok(unsafe { transport.read(self.id, key, 0, to) });
        }
        let bounce = &mut self.shared.bounce_buffer;
        bounce.resize(BOUNCE_BYTES + PAGE, 0);
        let start = in_page.wrapping_sub(bounce.as_ptr().addr()) % PAGE;
        while recv.received < recv.bytes {
            let piece = &mut bounce[start..][..BOUNCE_BYTES.min(recv.bytes - recv.received)];
            let to = MemoryRange::on_host(piece.as_mut_ptr(), piece.len());
            // SAFETY: `piece` is writable for its length.
            if !unsafe { transport.read(self.id, key, recv.received, to) } {
                return Ok(false);
            }
            recv.take(sink, piece, Some(Method::for_block(recv.bytes)))?;
        }
        Ok(true)
    }
}
