//! Large messages that UCX moves from the sender's buffer into the receiver's.
//!
//! The sender starts a tagged send for each piece, and the receiver posts a receive for each when it
//! has room. UCX cannot cancel a send, so a sender that gives up has its receiver discard the
//! pieces. If the peer does not answer, the endpoint is closed. Other teams' transfers on it then
//! fail too, and the protocol repeats them as packets.
//!
//! UCX crashes, at either end, if an endpoint is closed while it is being connected. So none is used
//! before it is connected, and a closed one has no successor.

use std::collections::hash_map::Entry;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};
use std::task::Poll;

use rustc_hash::{FxHashMap, FxHashSet};
use ucc_proto::transport::MemoryRange;

use crate::descriptor::{Descriptor, piece_of};
use crate::lease::Lease;
use crate::ucx::{Endpoint, Request, Worker};

/// Each piece that involves device memory holds a strong reference.
#[derive(Default)]
pub(crate) struct DevicePieces(Arc<()>);

impl DevicePieces {
    #[inline]
    pub fn exist(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

struct Piece {
    bytes: usize,
    request: Request,
    _on_device: Option<Arc<()>>,
}

/// Which end of a message this rank is.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// The transfers with one peer.
pub(crate) struct Rendezvous {
    endpoint: Option<Endpoint>,
    is_connected: bool,
    is_closed: bool,
    /// A flush, which ends when the endpoint is connected.
    connecting: Option<Request>,
    /// Revoked on closing, which does not keep a peer on this machine from reading the buffers.
    lease: Lease,
    /// For each side, by tag.
    pieces: [FxHashMap<u64, Piece>; 2],
    /// The first tags of the peer's messages that have been discarded.
    discarded: FxHashSet<u64>,
    on_device: Weak<()>,
}

impl Rendezvous {
    pub fn new(lease: Lease, on_device: &DevicePieces) -> Self {
        let on_device = Arc::downgrade(&on_device.0);
        let (endpoint, is_connected, is_closed, connecting, pieces, discarded) = Default::default();
        Self { endpoint, is_connected, is_closed, connecting, lease, pieces, discarded, on_device }
    }

    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn has_failed(&self, worker: &Worker) -> bool {
        self.endpoint.as_ref().is_some_and(|endpoint| worker.failure_of(endpoint).is_some())
    }

    /// Makes the endpoint if there has been none, and says whether it is open.
    pub fn open(&mut self, connect: impl FnOnce() -> Option<Endpoint>) -> bool {
        if !self.is_closed && self.endpoint.is_none() {
            self.endpoint = connect();
        }
        !self.is_closed && self.endpoint.is_some()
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

    fn keep(&mut self, side: Side, tag: u64, request: Request, bytes: usize, is_on_device: bool) {
        let _on_device = self.on_device.upgrade().filter(|_| is_on_device);
        self.pieces[side as usize].insert(tag, Piece { bytes, request, _on_device });
    }

    /// Starts to send a message, if the endpoint is ready.
    ///
    /// # Safety
    /// The bytes stay as they are while the message [is moving](Self::is_moving).
    pub unsafe fn send(
        &mut self,
        worker: &Worker,
        mut descriptor: Descriptor,
        from: MemoryRange,
    ) -> Option<Descriptor> {
        self.is_ready(worker).then_some(())?;
        (descriptor.lease, descriptor.offered) = (self.lease.address(), 0);
        while let Some(piece) = piece_of(&from, descriptor.offered as usize) {
            let tag = descriptor.tag(descriptor.offered as usize);
            // SAFETY: the caller's contract.
            match unsafe { worker.send_tagged(self.endpoint.as_ref()?, tag, piece) } {
                Ok(Some(it)) => self.keep(Side::Send, tag, it, piece.bytes, piece.is_on_device),
                Ok(None) => {}
                Err(_) => break,
            }
            descriptor.offered += 1;
        }
        Some(descriptor)
    }

    /// Starts to receive a piece. If that fails, so does its test.
    ///
    /// # Safety
    /// The bytes are UCX's to write while the message [is moving](Self::is_moving).
    pub unsafe fn receive(
        &mut self,
        worker: &Worker,
        (descriptor, piece): (&Descriptor, usize),
        to: MemoryRange,
    ) {
        let tag = descriptor.tag(piece);
        if !self.is_closed && !self.discarded.contains(&descriptor.first_tag)
            // SAFETY: the caller's contract.
            && let Ok(request) = unsafe { worker.receive_tagged(Some(tag), to) }
        {
            let is_on_device = to.is_on_device || descriptor.is_on_device();
            self.keep(Side::Receive, tag, request, to.bytes, is_on_device);
        }
    }

    /// Whether the piece has come whole. Once that is known, the piece is forgotten.
    pub fn test_receive(&mut self, worker: &Worker, tag: u64) -> Poll<bool> {
        let Entry::Occupied(entry) = self.pieces[Side::Receive as usize].entry(tag) else {
            return Poll::Ready(false);
        };
        worker.test_receive(&entry.get().request).map(|outcome| {
            let piece = entry.remove();
            worker.release(piece.request);
            outcome == Ok(piece.bytes)
        })
    }

    fn requests(&self, side: Side, of: &Descriptor) -> impl Iterator<Item = &Request> {
        let pieces = &self.pieces[side as usize];
        of.tags().filter_map(|tag| pieces.get(&tag)).map(|piece| &piece.request)
    }

    /// Whether UCX may still use the message's buffer.
    pub fn is_moving(&self, worker: &Worker, side: Side, descriptor: &Descriptor) -> bool {
        self.requests(side, descriptor).any(|request| worker.test(request).is_pending())
    }

    /// Ends the receives of a message that have not begun.
    pub fn cancel(&mut self, worker: &Worker, descriptor: &Descriptor) {
        self.discarded.remove(&descriptor.first_tag);
        self.requests(Side::Receive, descriptor).for_each(|request| worker.cancel(request));
    }

    /// Ends the peer's sends of a message, where they have found no receive.
    pub fn discard(&mut self, worker: &Worker, descriptor: &Descriptor) {
        for tag in descriptor.tags() {
            if discard_one(worker, Some(tag)) {
                self.discarded.insert(descriptor.first_tag);
            }
        }
    }

    pub fn forget(&mut self, worker: &Worker, side: Side, descriptor: &Descriptor) {
        let pieces = descriptor.tags().filter_map(|tag| self.pieces[side as usize].remove(&tag));
        pieces.for_each(|piece| worker.release(piece.request));
    }

    /// Makes all transfers fail in later progress, or at least lets no new one start.
    pub fn close(&mut self, worker: &Worker) {
        self.is_closed = true;
        self.lease.revoke();
        let receives = self.pieces[Side::Receive as usize].values();
        receives.for_each(|piece| worker.cancel(&piece.request));
        let endpoint = self.endpoint.take_if(|_| worker.can_close());
        endpoint.into_iter().for_each(|endpoint| worker.close(endpoint));
    }

    /// Gives back the requests that are left, before the worker is dropped.
    pub fn abandon(&mut self, worker: &Worker) {
        let pieces = self.pieces.iter_mut().flat_map(|pieces| pieces.drain());
        let requests = pieces.map(|(_, piece)| piece.request).chain(self.connecting.take());
        requests.for_each(|request| worker.release(request));
    }
}

/// Ends a send with this tag, or any, that has found no receive. Says whether there was one.
pub(crate) fn discard_one(worker: &Worker, tag: Option<u64>) -> bool {
    let nothing = MemoryRange { address: null_mut(), bytes: 0, is_on_device: false };
    worker.has_unexpected(tag)
        // SAFETY: there is no byte to write.
        && unsafe { worker.receive_tagged(tag, nothing) }.map(|it| worker.release(it)).is_ok()
}

#[test]
fn a_peer_without_device_pieces_lets_any_thread_poll() {
    let on_device = DevicePieces::default();
    let _peer = Rendezvous::new(crate::lease::Lessor::new(1, false).lease(), &on_device);
    assert!(!on_device.exist());
}
