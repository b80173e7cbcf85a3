//! A transport that fetches large messages as a network adapter would, among threads.

use std::collections::HashMap;
use std::task::Poll;

use ucc::Result;
use ucc::internals::transport::*;

/// Less than a chunk of staging in the tests, and no divisor of one.
const PIECE_BYTES: usize = 23 * CHUNK_MULTIPLE * 2;

/// A transport called `fetching`, for ranks in one process. It takes device memory, and moves a
/// piece by `copy(to, from, bytes)`. If `fails_every` is not 0, every so many pieces one fails.
pub fn fetching_transport(
    copy: unsafe fn(*mut u8, *const u8, usize),
    fails_every: usize,
) -> TransportEntry {
    let open = move |_: &_| {
        let packets = crate::datagram::open(|_| {})?;
        Ok(Box::new(Fetching { packets, copy, fails_every, tries: 0, pieces: HashMap::new() }) as _)
    };
    // SAFETY: a piece that is reported as fetched has been copied.
    unsafe { TransportEntry::built_in("fetching", Reach::Network, open) }
}

struct Fetching {
    packets: Box<dyn Transport>,
    copy: unsafe fn(*mut u8, *const u8, usize),
    fails_every: usize,
    tries: usize,
    /// For each piece under way: where it goes, its size, and whether it has been polled.
    pieces: HashMap<(Offer, usize), (usize, usize, bool)>,
}

impl Transport for Fetching {
    fn address(&self) -> Vec<u8> {
        self.packets.address()
    }

    fn connect(&mut self, peer: PeerId, address: &[u8]) -> Result<()> {
        self.packets.connect(peer, address)
    }

    fn send(
        &mut self,
        peer: PeerId,
        header: &Header,
        payload: &[u8],
        version: u64,
    ) -> Result<Sent> {
        self.packets.send(peer, header, payload, version)
    }

    fn receive(&mut self, peer: PeerId) -> Option<Packet<'_>> {
        self.packets.receive(peer)
    }

    fn release(&mut self, peer: PeerId) {
        self.packets.release(peer);
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        self.packets.progress(events)
    }

    fn protocol(&mut self, _: PeerId, _: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol::rendezvous_if(bytes > PIECE_BYTES)
    }

    fn offer(&mut self, _: PeerId, data: *const u8, bytes: usize, _: Choice) -> Option<Offer> {
        static OFFERS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let number = OFFERS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        (bytes > PIECE_BYTES).then_some([data as u64, number, 0, 0])
    }

    fn reaches_devices(&self) -> bool {
        true
    }

    fn access(&mut self, _: PeerId, _: &Offer, _: usize) -> Access {
        Access::Fetch { piece_bytes: PIECE_BYTES }
    }

    unsafe fn fetch(&mut self, _: PeerId, offer: &Offer, piece: usize, to: *mut u8, bytes: usize) {
        self.pieces.insert((*offer, piece), (to as usize, bytes, false));
    }

    fn poll_fetch(&mut self, _: PeerId, offer: &Offer, piece: usize) -> Poll<bool> {
        let (to, bytes, was_polled) = self.pieces.remove(&(*offer, piece)).expect("it was started");
        if !was_polled {
            self.pieces.insert((*offer, piece), (to, bytes, true));
            return Poll::Pending;
        }
        self.tries += 1;
        let fails = self.tries.is_multiple_of(self.fails_every);
        if !fails {
            let from = offer[0] as usize + piece * PIECE_BYTES;
            // SAFETY: the contract of `fetch`, and no test withdraws an offer that is being read.
            unsafe { (self.copy)(to as *mut u8, from as *const u8, bytes) };
        }
        Poll::Ready(!fails)
    }

    fn cancel_fetch(&mut self, _: PeerId, offer: &Offer) {
        self.pieces.retain(|(of, _), _| of != offer);
    }
}

impl Drop for Fetching {
    fn drop(&mut self) {
        assert!(self.pieces.is_empty() || std::thread::panicking(), "a piece was forgotten");
    }
}
