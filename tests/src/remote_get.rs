//! A transport that gets large messages as a network adapter would, among threads.

use std::collections::HashMap;
use std::task::Poll;

use ucc::Result;
use ucc::internals::transport::*;

/// Less than a chunk of staging in the tests, and no divisor of one.
const PIECE_BYTES: usize = 23 * CHUNK_MULTIPLE * 2;

/// A transport called `remote_get`, for ranks in one process. It takes device memory, and moves a
/// piece that involves some by `copy(to, from, bytes)`. If `fails_every` is not 0, every so many
/// pieces one fails.
pub fn remote_get_transport(
    copy: unsafe fn(*mut u8, *const u8, usize),
    fails_every: usize,
) -> TransportEntry {
    let open = move |_: &_| {
        let packets = crate::datagram::open(|_| {})?;
        Ok(Box::new(RemoteGet { packets, copy, fails_every, tries: 0, pieces: HashMap::new() })
            as _)
    };
    TransportEntry::built_in("remote_get", Reach::Network, open)
}

struct RemoteGet {
    packets: Box<dyn Transport>,
    copy: unsafe fn(*mut u8, *const u8, usize),
    fails_every: usize,
    tries: usize,
    /// For each piece under way: where it goes, whether that is on a device, its size, and whether
    /// it has been polled.
    pieces: HashMap<(RemoteKey, usize), (usize, bool, usize, bool)>,
}

impl Transport for RemoteGet {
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
}

// SAFETY: a piece that is reported as arrived has been copied.
unsafe impl Link for RemoteGet {
    fn protocol(&mut self, _: PeerId, _: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol { is_rendezvous: bytes > PIECE_BYTES, choice: 0 }
    }

    unsafe fn expose(&mut self, _: PeerId, from: MemoryRange, _: Choice) -> Option<RemoteKey> {
        static KEYS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let number = KEYS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        (from.bytes > PIECE_BYTES).then_some([
            from.address as u64,
            number,
            from.is_on_device.into(),
            0,
        ])
    }

    fn reaches_devices(&self) -> bool {
        true
    }

    fn access(&mut self, _: PeerId, key: &RemoteKey, _: usize) -> Access {
        Access::Get(Pieces { bytes: PIECE_BYTES, are_on_device: key[2] == 1 })
    }

    unsafe fn start_get(&mut self, _: PeerId, key: &RemoteKey, piece: usize, to: MemoryRange) {
        self.pieces.insert((*key, piece), (to.address as usize, to.is_on_device, to.bytes, false));
    }

    fn poll_get(&mut self, _: PeerId, key: &RemoteKey, piece: usize, _: Caller) -> Poll<bool> {
        let (to, to_device, bytes, was_polled) =
            self.pieces.remove(&(*key, piece)).expect("it was started");
        if !was_polled {
            self.pieces.insert((*key, piece), (to, to_device, bytes, true));
            return Poll::Pending;
        }
        self.tries += 1;
        let fails = self.tries.is_multiple_of(self.fails_every);
        if !fails {
            let from = key[0] as usize + piece * PIECE_BYTES;
            let on_host = |to, from, bytes| {
                // SAFETY: as below.
                unsafe { std::ptr::copy(from, to, bytes) }
            };
            let copy = if to_device || key[2] == 1 { self.copy } else { on_host };
            // SAFETY: the contract of `start_get`, and no test frees memory that is being read.
            unsafe { copy(to as *mut u8, from as *const u8, bytes) };
        }
        Poll::Ready(!fails)
    }

    fn cancel_get(&mut self, _: PeerId, key: &RemoteKey) {
        self.pieces.retain(|(of, _), _| of != key);
    }
}

impl Drop for RemoteGet {
    fn drop(&mut self) {
        assert!(self.pieces.is_empty() || std::thread::panicking(), "a piece was forgotten");
    }
}
