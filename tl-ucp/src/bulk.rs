//! Large messages, which UCX moves from the sender's buffer into the receiver's.
//!
//! The sender starts a tagged send for each piece and offers the first tag. The receiver posts a
//! receive for each piece when it has room. To stop a transfer, either side closes the bulk
//! endpoint. Transfers of other teams on it fail too, and the core repeats them as packets.
//!
//! UCX crashes, at either end, if an endpoint is closed while it is being connected. So none is used
//! before it is connected, and a closed one has no successor: only generation 0 has transfers.

use std::task::Poll;
use std::time::{Duration, Instant};

use ucc_proto::transport::Offer;

use crate::packet::BULK_TAG;
use crate::peer::Peer;
use crate::tuning::RENDEZVOUS_BYTES;
use crate::ucx::{Endpoint, Place, Request, Worker};

/// A reduction needs room for two pieces, and each piece costs a handshake.
const PIECE_BYTES: usize = 4 << 20;
const MOST_PIECES: usize = 256;
/// A closed endpoint's requests end after a few rounds of local progress.
const STOP_TIME: Duration = Duration::from_secs(1);

/// What an [`Offer`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    pub first_tag: u64,
    pub peer: u64,
    generation: u64,
    bytes: u64,
}

impl Terms {
    pub fn of(offer: &Offer) -> Self {
        bytemuck::cast(*offer)
    }

    pub fn tag(&self, piece: usize) -> u64 {
        self.first_tag.wrapping_add(piece as u64) | BULK_TAG
    }
}

/// The size of all pieces but the last, which is not so small that UCX would send it eagerly.
pub(crate) fn piece_bytes(bytes: usize) -> usize {
    let pieces = bytes.div_ceil(PIECE_BYTES).clamp(1, MOST_PIECES);
    bytes.div_ceil(pieces).next_multiple_of(4096)
}

struct Piece {
    tag: u64,
    /// For a send, the first tag of its message.
    message: Option<u64>,
    bytes: usize,
    request: Request,
}

/// The transfers with one peer.
#[derive(Default)]
pub(crate) struct Bulk {
    pub generation: u32,
    endpoint: Option<Endpoint>,
    is_connected: bool,
    /// A flush, which ends when the endpoint is connected.
    connecting: Option<Request>,
    pieces: Vec<Piece>,
}

impl Bulk {
    pub fn has_failed(&self, worker: &Worker) -> bool {
        self.endpoint.as_ref().is_some_and(|endpoint| worker.failure_of(endpoint).is_some())
    }

    /// Whether the endpoint may be sent on. The first call starts to find out.
    fn is_ready(&mut self, worker: &Worker) -> bool {
        if let (false, Some(endpoint)) = (self.is_connected, &self.endpoint) {
            match self.connecting.take().map_or_else(|| worker.flush(endpoint), |it| Ok(Some(it))) {
                Ok(Some(flush)) => match worker.test(&flush) {
                    Poll::Pending => self.connecting = Some(flush),
                    Poll::Ready(outcome) => {
                        worker.release(flush);
                        self.is_connected = outcome.is_ok();
                    }
                },
                outcome => self.is_connected = outcome.is_ok(),
            }
        }
        self.is_connected
    }

    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Whether a part of the message is still being sent.
    pub fn is_sending(&self, worker: &Worker, terms: &Terms) -> bool {
        let mut pieces = self.pieces.iter().filter(|piece| piece.message == Some(terms.first_tag));
        pieces.any(|piece| worker.test(&piece.request).is_pending())
    }

    pub fn forget_send(&mut self, worker: &Worker, terms: &Terms) {
        let pieces = self.pieces.extract_if(.., |piece| piece.message == Some(terms.first_tag));
        pieces.for_each(|piece| worker.release(piece.request));
    }

    /// Whether the piece has come whole. Once that is known, the piece is forgotten.
    pub fn test_receive(&mut self, worker: &Worker, tag: u64) -> Poll<bool> {
        let is_it = |piece: &Piece| piece.tag == tag && piece.message.is_none();
        let Some(index) = self.pieces.iter().position(is_it) else { return Poll::Ready(false) };
        worker.test_receive(&self.pieces[index].request).map(|outcome| {
            let piece = self.pieces.swap_remove(index);
            worker.release(piece.request);
            outcome.is_ok_and(|(_, bytes)| bytes == piece.bytes)
        })
    }

    pub fn is_current(&self, terms: &Terms) -> bool {
        terms.generation == u64::from(self.generation)
    }

    pub fn close(&mut self, worker: &Worker) {
        for piece in self.pieces.iter().filter(|piece| piece.message.is_none()) {
            worker.cancel(&piece.request);
        }
        if let Some(endpoint) = self.endpoint.take() {
            worker.close(endpoint);
        }
    }

    /// Ends every transfer, and says whether UCX has let go of all their buffers.
    pub fn stop(&mut self, worker: &Worker) -> bool {
        if !self.is_idle() || self.has_failed(worker) {
            self.close(worker);
        }
        let start = Instant::now();
        while self.pieces.iter().any(|piece| worker.test(&piece.request).is_pending()) {
            if !worker.progress() && start.elapsed() > STOP_TIME {
                return false;
            }
        }
        self.abandon(worker);
        true
    }

    pub fn abandon(&mut self, worker: &Worker) {
        self.pieces.drain(..).for_each(|piece| worker.release(piece.request));
        self.connecting.take().into_iter().for_each(|flush| worker.release(flush));
    }
}

impl Peer {
    fn open_bulk(&mut self, worker: &Worker) -> Option<()> {
        (self.bulk.generation == 0 && self.reach(worker)).then_some(())?;
        if self.bulk.endpoint.is_none() {
            self.bulk.endpoint = Some(self.new_endpoint(worker).ok()?);
        }
        Some(())
    }

    /// Starts to send a message, under tags from `next_tag` on.
    ///
    /// # Safety
    /// The bytes stay as they are until the receiver has them, or the transfers are stopped.
    pub unsafe fn offer(
        &mut self,
        worker: &Worker,
        (id, next_tag): (usize, &mut u64),
        (data, bytes, place): (*const u8, usize, Place),
    ) -> Option<Offer> {
        (bytes >= RENDEZVOUS_BYTES).then(|| self.open_bulk(worker))??;
        self.bulk.is_ready(worker).then_some(())?;
        let terms = Terms {
            first_tag: *next_tag,
            peer: id as u64,
            generation: self.bulk.generation.into(),
            bytes: bytes as u64,
        };
        let (endpoint, step) = (self.bulk.endpoint.as_ref()?, piece_bytes(bytes));
        for (index, offset) in (0..bytes).step_by(step).enumerate() {
            let (tag, bytes) = (terms.tag(index), step.min(bytes - offset));
            *next_tag = next_tag.wrapping_add(1);
            // SAFETY: the caller's contract.
            match unsafe { worker.send(endpoint, tag, (data.wrapping_add(offset), bytes, place)) } {
                Ok(Some(request)) => {
                    self.bulk.pieces.push(Piece {
                        tag,
                        message: Some(terms.first_tag),
                        bytes,
                        request,
                    });
                }
                Ok(None) => {}
                // The receiver refuses such terms, and asks for packets.
                Err(_) => return Some(bytemuck::cast(Terms { bytes: 0, ..terms })),
            }
        }
        Some(bytemuck::cast(terms))
    }

    /// Whether a message of this length can be fetched on these terms.
    pub fn can_fetch(&mut self, worker: &Worker, terms: &Terms, bytes: usize) -> bool {
        terms.bytes == bytes as u64
            && self.bulk.is_current(terms)
            && self.open_bulk(worker).is_some()
    }

    /// Starts to receive a piece. If that fails, so does its test.
    ///
    /// # Safety
    /// The bytes are UCX's to write until the piece is tested done, or the transfers are stopped.
    pub unsafe fn fetch(
        &mut self,
        worker: &Worker,
        terms: &Terms,
        piece: usize,
        to: (*mut u8, usize, Place),
    ) {
        let tag = terms.tag(piece);
        if self.bulk.is_current(terms) && self.bulk.endpoint.is_some() {
            // SAFETY: the caller's contract.
            if let Ok(request) = unsafe { worker.receive((tag, u64::MAX), to) } {
                self.bulk.pieces.push(Piece { tag, message: None, bytes: to.1, request });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_piece_is_small_enough_to_be_sent_eagerly() {
        for bytes in
            [RENDEZVOUS_BYTES, 4 << 20, (4 << 20) + 1, (1 << 30) - 1, (1 << 30) + 1, 1 << 40]
        {
            let step = piece_bytes(bytes);
            let pieces = bytes.div_ceil(step);
            assert!(pieces <= MOST_PIECES && bytes - (pieces - 1) * step >= RENDEZVOUS_BYTES);
        }
    }
}
