//! Large messages, which UCX moves from the sender's buffer into the receiver's.
//!
//! The sender starts a tagged send for each piece and puts the first tag in its RTS. The receiver
//! posts a receive for each piece when it has room. To stop a transfer, either side closes the bulk
//! endpoint. Transfers of other teams on it fail too, and the protocol repeats them as packets.
//!
//! UCX crashes, at either end, if an endpoint is closed while it is being connected. So none is used
//! before it is connected, and a closed one has no successor: only generation 0 has transfers.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucc_proto::transport::{MemoryRange, Pieces, RemoteKey};

use crate::packet::BULK_TAG;
use crate::ucx::{Endpoint, Place, Request, Worker};

/// A reduction needs room for two pieces, and each piece costs a handshake.
const PIECE_BYTES: usize = 4 << 20;
const MOST_PIECES: usize = 256;
/// A closed endpoint's requests end after a few rounds of local progress.
const STOP_TIME: Duration = Duration::from_secs(1);

/// What a [`RemoteKey`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct RndvDescriptor {
    first_tag: u64,
    bytes: u64,
    /// How many pieces the sender has started. If that is not all, the receiver asks for packets.
    started: u64,
    generation: u32,
    is_on_device: u32,
}

impl RndvDescriptor {
    pub fn of(key: &RemoteKey) -> Self {
        bytemuck::cast(*key)
    }

    fn tags(&self) -> impl Iterator<Item = u64> {
        (0..self.started as usize).map(|piece| self.tag(piece))
    }

    pub fn tag(&self, piece: usize) -> u64 {
        self.first_tag.wrapping_add(piece as u64) | BULK_TAG
    }
}

/// The size of all pieces but the last, which is not so small that UCX would send it eagerly.
fn piece_bytes(bytes: usize) -> usize {
    let pieces = bytes.div_ceil(PIECE_BYTES).clamp(1, MOST_PIECES);
    bytes.div_ceil(pieces).next_multiple_of(4096)
}

/// What the transfers with all peers share.
pub(crate) struct Transfers {
    next_tag: u64,
    /// Each piece that involves device memory holds a clone.
    on_device: Arc<()>,
}

impl Transfers {
    pub fn new() -> Self {
        // A random start keeps two senders from using the same tags.
        Self { next_tag: ucc_base::host::unique_token(), on_device: Arc::default() }
    }

    pub fn involve_devices(&self) -> bool {
        Arc::strong_count(&self.on_device) > 1
    }

    fn piece(&self, request: Request, bytes: usize, is_on_device: bool) -> Piece {
        Piece { bytes, request, _on_device: is_on_device.then(|| self.on_device.clone()) }
    }
}

struct Piece {
    bytes: usize,
    request: Request,
    _on_device: Option<Arc<()>>,
}

/// The transfers with one peer.
#[derive(Default)]
pub(crate) struct Bulk {
    pub generation: u32,
    endpoint: Option<Endpoint>,
    is_connected: bool,
    /// A flush, which ends when the endpoint is connected.
    connecting: Option<Request>,
    /// Both by tag.
    sends: FxHashMap<u64, Piece>,
    receives: FxHashMap<u64, Piece>,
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

    /// Whether a part of the message is still being sent.
    pub fn is_sending(&self, worker: &Worker, rndv: &RndvDescriptor) -> bool {
        let mut pieces = rndv.tags().filter_map(|tag| self.sends.get(&tag));
        pieces.any(|piece| worker.test(&piece.request).is_pending())
    }

    pub fn forget_send(&mut self, worker: &Worker, rndv: &RndvDescriptor) {
        let pieces = rndv.tags().filter_map(|tag| self.sends.remove(&tag));
        pieces.for_each(|piece| worker.release(piece.request));
    }

    /// Whether the piece has come whole. Once that is known, the piece is forgotten.
    pub fn test_receive(&mut self, worker: &Worker, tag: u64) -> Poll<bool> {
        let Entry::Occupied(entry) = self.receives.entry(tag) else { return Poll::Ready(false) };
        worker.test_receive(&entry.get().request).map(|outcome| {
            let piece = entry.remove();
            worker.release(piece.request);
            outcome.is_ok_and(|(_, bytes)| bytes == piece.bytes)
        })
    }

    pub fn is_current(&self, rndv: &RndvDescriptor) -> bool {
        rndv.generation == self.generation
    }

    pub fn close(&mut self, worker: &Worker) {
        self.receives.values().for_each(|piece| worker.cancel(&piece.request));
        if let Some(endpoint) = self.endpoint.take() {
            worker.close(endpoint);
        }
    }

    /// Ends every transfer, and says whether UCX has let go of all their buffers.
    pub fn stop(&mut self, worker: &Worker) -> bool {
        if self.sends.len() + self.receives.len() > 0 || self.has_failed(worker) {
            self.close(worker);
        }
        let start = Instant::now();
        for piece in self.sends.values().chain(self.receives.values()) {
            while worker.test(&piece.request).is_pending() {
                if !worker.progress() && start.elapsed() > STOP_TIME {
                    return false;
                }
            }
        }
        self.abandon(worker);
        true
    }

    pub fn abandon(&mut self, worker: &Worker) {
        let pieces = self.sends.drain().chain(self.receives.drain());
        pieces.for_each(|(_, piece)| worker.release(piece.request));
        self.connecting.take().into_iter().for_each(|flush| worker.release(flush));
    }

    /// Makes the endpoint if there is none yet, and says whether transfers may start.
    pub fn open(&mut self, connect: impl FnOnce() -> Option<Endpoint>) -> bool {
        if self.generation == 0 && self.endpoint.is_none() {
            self.endpoint = connect();
        }
        self.generation == 0 && self.endpoint.is_some()
    }

    /// Starts to send a message.
    ///
    /// # Safety
    /// The bytes stay as they are until the receiver has them, or the transfers are stopped.
    pub unsafe fn send(
        &mut self,
        worker: &Worker,
        all: &mut Transfers,
        from: MemoryRange,
    ) -> Option<RemoteKey> {
        self.is_ready(worker).then_some(())?;
        let (endpoint, step) = (self.endpoint.as_ref()?, piece_bytes(from.bytes));
        let mut rndv = RndvDescriptor {
            first_tag: all.next_tag,
            bytes: from.bytes as u64,
            started: 0,
            generation: self.generation,
            is_on_device: from.is_on_device.into(),
        };
        for offset in (0..from.bytes).step_by(step) {
            let (tag, bytes) = (rndv.tag(rndv.started as usize), step.min(from.bytes - offset));
            let piece = (from.address.wrapping_add(offset).cast_const(), bytes, Place::of(&from));
            all.next_tag = all.next_tag.wrapping_add(1);
            // SAFETY: the caller's contract.
            let Ok(request) = (unsafe { worker.send(endpoint, tag, piece) }) else { break };
            self.sends.extend(request.map(|it| (tag, all.piece(it, bytes, from.is_on_device))));
            rndv.started += 1;
        }
        Some(bytemuck::cast(rndv))
    }

    /// The pieces of a message of this length, if its sender has started them all.
    pub fn pieces(&self, rndv: &RndvDescriptor, bytes: usize) -> Option<Pieces> {
        let pieces = Pieces { bytes: piece_bytes(bytes), are_on_device: rndv.is_on_device != 0 };
        let is_whole = rndv.bytes == bytes as u64
            && rndv.started == rndv.bytes.div_ceil(pieces.bytes.max(1) as u64);
        (is_whole && self.is_current(rndv)).then_some(pieces)
    }

    /// Starts to receive a piece. If that fails, so does its test.
    ///
    /// # Safety
    /// The bytes are UCX's to write until the piece is tested done, or the transfers are stopped.
    pub unsafe fn receive(
        &mut self,
        worker: &Worker,
        all: &Transfers,
        (rndv, piece): (RndvDescriptor, usize),
        to: MemoryRange,
    ) {
        let (tag, place) = (rndv.tag(piece), (to.address, to.bytes, Place::of(&to)));
        if self.is_current(&rndv) && self.endpoint.is_some()
            // SAFETY: the caller's contract.
            && let Ok(request) = unsafe { worker.receive((tag, u64::MAX), place) }
        {
            let is_on_device = to.is_on_device || rndv.is_on_device != 0;
            self.receives.insert(tag, all.piece(request, to.bytes, is_on_device));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuning::RENDEZVOUS_BYTES;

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
