//! The transport: rings and cells for packets, and direct reads for offers.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use ucc_core::config::Config;
use ucc_core::copy::{LINE, Stores, copy, has_fast_string_move, prefetch_for_writing};
use ucc_core::transport::{
    Access, Doorbell, Event, Header, MIN_PACKET_BYTES, Offer, Packet, PeerId, Pushing, SHORT_BYTES,
    Sent, Transport,
};
use ucc_core::{Error, ErrorKind, Result, host};

use crate::cells::{self, Cells, Origin};
use crate::peer::Peer;
use crate::process::Process;
use crate::ring::{FIRST_LINE_BYTES, INLINE_BYTES, Payload, SLOTS};
use crate::segment::{LEASES, MAX_PEERS, Segment};
use crate::settings;
use crate::shared_memory::{self, Location};

/// Large cells that may be on their way to one peer. More would only leave the cache.
const FAR_WINDOW: usize = 8;
/// Between near cores, a cell is filled faster once it has left its reader's private cache.
const NEAR_WINDOW: usize = SLOTS - 2;
/// Below this, the round trip of an offer costs more than the copy that a mapped read saves.
const MAPPED_MIN_BYTES: usize = 8 << 10;
/// From here on, claiming a cell's lines before they are written costs more than it saves.
const CLAIM_MAX_BYTES: usize = 3 << 10;
const LEASE_BITS: u32 = LEASES.ilog2();
/// How many looks at a ring take as long as one call of `receive`.
const LOOKS_PER_SPIN: u32 = 16;
/// One in so many packets has the fill and the drain of its cell timed.
const PACKETS_PER_TIMING: u32 = 7;
/// In a grant's `lease`: its sender would rather read than ask for cells.
const WANTS_TO_READ: u16 = 1 << 15;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Address {
    token: u64,
    /// Where the owner has its token, for a trial read.
    token_address: u64,
    pid: u32,
    fd: u32,
}

/// What an [`Offer`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Grant {
    address: u64,
    /// With `offset` and `fd`, the place in a shared buffer. Otherwise 0.
    inode: u64,
    offset: u64,
    fd: u32,
    /// Under the sender's [`Pushing`], which starts at bit [`LEASE_BITS`], and [`WANTS_TO_READ`].
    lease: u16,
    lease_number: u16,
}

pub struct Shm {
    own: Arc<Segment>,
    file: File,
    token: u64,
    peers: Vec<Option<Box<Peer>>>,
    /// The reader of each ring.
    readers: Vec<PeerId>,
    cells: Cells,
    free_leases: VecDeque<u16>,
    /// For reads at an unlucky alignment.
    detour: Vec<u8>,
    eager_max: usize,
    single_copy: bool,
    streams: Option<bool>,
    refused_read: Option<String>,
}

#[inline(always)]
fn peer_in(peers: &mut [Option<Box<Peer>>], id: PeerId) -> &mut Peer {
    peers[id.0].as_mut().expect("the core routes only to connected peers")
}

/// How to write the cells that a peer reads.
#[inline(always)]
fn stores_to(peer: &Peer, streams: Option<bool>) -> Stores {
    let streams = streams.unwrap_or(peer.distance.is_far() && !has_fast_string_move());
    if streams { Stores::Streaming } else { Stores::Cached }
}

impl Shm {
    pub fn open(config: &Config) -> Result<Self> {
        let token = host::unique_token() | 1;
        let (own, file) = Segment::create(token).map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("cannot create shared memory: {error}"))
        })?;
        let eager_max = config.get(&settings::EAGER_MAX)?;
        Ok(Self {
            own: Arc::new(own),
            file,
            token,
            peers: Vec::new(),
            readers: Vec::new(),
            cells: Cells::new(),
            free_leases: (0..LEASES as u16).rev().collect(),
            detour: Vec::new(),
            eager_max: eager_max.map_or(host::private_cache_bytes() / 4, |bytes| bytes.0),
            single_copy: config.get(&settings::SINGLE_COPY)?,
            streams: config.get(&settings::STREAMING_STORES)?,
            refused_read: None,
        })
    }

    /// Sends a short message as one packet, or not at all.
    #[inline(never)]
    fn send_whole(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> bool {
        const { assert!(SHORT_BYTES <= cells::SMALL_BYTES) };
        let is_sure = payload.len() <= INLINE_BYTES
            || self.cells.has_small() && payload.len() <= self.eager_max;
        is_sure && matches!(self.send(id, header, payload, 0), Ok(Sent::Taken(_)))
    }

    #[inline(never)]
    fn send_in_cell(&mut self, id: PeerId, header: &Header, payload: &[u8], version: u64) -> Sent {
        let peer = peer_in(&mut self.peers, id);
        let large = payload.len() > cells::SMALL_BYTES;
        let is_far = self.streams.unwrap_or(peer.distance.is_far());
        let stores = stores_to(peer, self.streams);
        let window = if is_far { FAR_WINDOW } else { NEAR_WINDOW };
        if large && peer.large_cells >= window {
            peer.reclaim(&self.own, &mut self.cells);
            if peer.large_cells >= window {
                return Sent::NoRoom;
            }
        }
        let piece = &payload[..payload.len().min(cells::LARGE_BYTES)];
        let origin = Origin { version, address: piece.as_ptr().addr(), bytes: piece.len() };
        let is_timed = piece.len() == cells::LARGE_BYTES
            && version == 0
            && peer.sent.is_multiple_of(PACKETS_PER_TIMING);
        self.own.ring(peer.outbound).claim(peer.sent, 0);
        let start = is_timed.then(Instant::now);
        let shared = if version == 0 { None } else { self.cells.share(origin) };
        let is_stream = piece.len() < payload.len();
        let Some(cell) = shared.or_else(|| self.copy_to_cell(id, piece, is_stream, origin, stores))
        else {
            return self.send_without_cell(id, header, payload);
        };
        let peer = peer_in(&mut self.peers, id);
        if let Some(start) = start {
            peer.read_cost.note_fill(piece.len(), start.elapsed());
        }
        peer.cells[peer.sent as usize % SLOTS] = Some(cell);
        peer.large_cells += usize::from(large);
        peer.wants_distance = true;
        peer.publish(&self.own, header, Payload::Cell { cell, bytes: piece.len() });
        Sent::Taken(piece.len())
    }

    /// Starts to take back the lines of the small cell that the next packet to a peer would get.
    #[inline(never)]
    fn claim_cell(&mut self, id: PeerId, bytes: usize) {
        let peer = peer_in(&mut self.peers, id);
        let next = self.cells.first_free(cells::home(false, peer.outbound, self.readers.len()));
        if let Some((offset, _)) = next.and_then(cells::extent)
            && stores_to(peer, self.streams) == Stores::Cached
        {
            let cell = self.own.cell_at(offset);
            (0..bytes).step_by(LINE).for_each(|at| prefetch_for_writing(cell.wrapping_add(at)));
        }
    }

    fn take_cell(&mut self, id: PeerId, large: bool, is_stream: bool) -> Option<u16> {
        let peer = peer_in(&mut self.peers, id);
        let home = cells::home(large, peer.outbound, self.readers.len());
        let at_home = self.cells.take(home.clone()).or_else(|| {
            peer.reclaim(&self.own, &mut self.cells);
            self.cells.take(home)
        });
        // A reader keeps each cell mapped that it has seen, so only a pipeline gets more than its own.
        if large && peer.large_cells > 0 && (!is_stream || peer.is_one_of_many) {
            return at_home;
        }
        at_home.or_else(|| self.cells.take(cells::all(large))).or_else(|| {
            let busy = self.peers.iter_mut().flatten().filter(|peer| peer.in_flight() > 0);
            busy.for_each(|peer| peer.reclaim(&self.own, &mut self.cells));
            self.cells.take(cells::all(large))
        })
    }

    fn copy_to_cell(
        &mut self,
        id: PeerId,
        piece: &[u8],
        is_stream: bool,
        origin: Origin,
        stores: Stores,
    ) -> Option<u16> {
        let cell = self.take_cell(id, piece.len() > cells::SMALL_BYTES, is_stream)?;
        let (offset, _) = cells::extent(cell)?;
        // SAFETY: the cell is free, and of the piece's class.
        unsafe { copy(piece.as_ptr(), self.own.cell_at(offset), piece.len(), stores) };
        if origin.version != 0 {
            self.cells.note_origin(cell, origin);
        }
        Some(cell)
    }

    /// Peers that are not reading may hold every cell. A peer that has read all it was sent still
    /// gets the next bytes, in a small cell or inline, so it never waits for the others.
    #[cold]
    fn send_without_cell(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> Sent {
        let peer = peer_in(&mut self.peers, id);
        if peer.large_cells > 0 {
            Sent::NoRoom
        } else if payload.len() > cells::SMALL_BYTES {
            self.send_in_cell(id, header, &payload[..cells::SMALL_BYTES], 0)
        } else {
            peer.publish(&self.own, header, Payload::Inline(&payload[..MIN_PACKET_BYTES]));
            Sent::Taken(MIN_PACKET_BYTES)
        }
    }

    /// Tries a direct read, which Yama and container profiles often refuse.
    fn is_readable(&mut self, process: &Process, address: &Address) -> bool {
        let mut token = 0u64;
        // SAFETY: `token` is writable for its size.
        let read = unsafe {
            process.read_directly(
                address.token_address as usize,
                (&raw mut token).cast(),
                size_of::<u64>(),
            )
        };
        if let Err(error) = &read {
            self.refused_read = Some(format!(
                "large messages take two copies, since ranks may not read each other's memory: \
                 {error}. UCC_TL_SHM_SINGLE_COPY=n accepts that"
            ));
        }
        read.is_ok() && token == address.token
    }
}

impl Transport for Shm {
    fn address(&self) -> Vec<u8> {
        let address = Address {
            token: self.token,
            token_address: self.own.front().token.as_ptr().addr() as u64,
            pid: std::process::id(),
            fd: self.file.as_raw_fd() as u32,
        };
        bytemuck::bytes_of(&address).to_vec()
    }

    fn connect(&mut self, id: PeerId, address: &[u8]) -> Result<()> {
        if self.peers.get(id.0).is_some_and(Option::is_some) {
            return Ok(());
        }
        let address: Address = bytemuck::try_pod_read_unaligned(address)
            .map_err(|_| Error::new(ErrorKind::Transport, "its address is malformed"))?;
        let outbound = self.readers.len();
        if outbound == MAX_PEERS {
            let message = format!("a context can talk to at most {MAX_PEERS} others on its node");
            return Err(Error::new(ErrorKind::NoResource, message));
        }
        let segment = Segment::attach(address.pid, address.fd, address.token).map_err(|error| {
            let message =
                format!("cannot map the shared memory of process {}: {error}", address.pid);
            Error::new(ErrorKind::Transport, message)
        })?;
        let process = Process::new(address.pid);
        let is_readable = self.single_copy && self.is_readable(&process, &address);
        self.own.assign_ring(outbound, address.token);
        self.readers.push(id);
        self.peers.resize_with(self.peers.len().max(id.0 + 1), || None);
        self.peers[id.0] = Some(Box::new(Peer::new(segment, outbound, process, is_readable)));
        Ok(())
    }

    fn take_warning(&mut self) -> Option<String> {
        self.refused_read.take()
    }

    fn send(&mut self, id: PeerId, header: &Header, payload: &[u8], version: u64) -> Result<Sent> {
        let peer = peer_in(&mut self.peers, id);
        if peer.in_flight() == SLOTS {
            peer.reclaim(&self.own, &mut self.cells);
            if peer.in_flight() == SLOTS {
                return Ok(Sent::NoRoom);
            }
        }
        if payload.len() > INLINE_BYTES {
            return Ok(self.send_in_cell(id, header, payload, version));
        }
        peer.publish(&self.own, header, Payload::Inline(payload));
        Ok(Sent::Taken(payload.len()))
    }

    fn receive(&mut self, id: PeerId) -> Option<Packet<'_>> {
        let peer = peer_in(&mut self.peers, id);
        let inbound = peer.used_inbound(self.token)?;
        let ring = peer.segment.ring(inbound);
        ring.prefetch(peer.received, peer.last_inline_bytes);
        // SAFETY: this context alone reads the ring, in order, and `release` needs `&mut self`.
        let (header, payload) = unsafe { ring.read(peer.received)? };
        if let Payload::Inline(bytes) = payload {
            peer.last_inline_bytes = bytes.len();
        }
        let payload = peer.segment.bytes_of(payload, &mut peer.mapped_cells);
        if payload.len() == cells::LARGE_BYTES {
            ring.expect(peer.received.wrapping_add(1));
            peer.drain_start = peer.received.is_multiple_of(PACKETS_PER_TIMING).then(Instant::now);
        }
        Some(Packet::new(header, payload))
    }

    fn release(&mut self, id: PeerId) {
        let peer = peer_in(&mut self.peers, id);
        if let Some(inbound) = peer.inbound {
            peer.received = peer.received.wrapping_add(1);
            peer.segment.ring(inbound).release(peer.received);
        }
        if let Some(start) = peer.drain_start.take() {
            peer.read_cost.note_drain(cells::LARGE_BYTES, start.elapsed());
        }
    }

    fn send_short(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> bool {
        let peer = peer_in(&mut self.peers, id);
        if peer.in_flight() == SLOTS || payload.len() > INLINE_BYTES {
            return self.send_whole(id, header, payload);
        }
        peer.publish(&self.own, header, Payload::Inline(payload));
        true
    }

    fn receive_short(
        &mut self,
        id: PeerId,
        header: &Header,
        bytes: usize,
        spins: u32,
        take: &mut dyn FnMut(&[u8]),
    ) -> bool {
        let peer = peer_in(&mut self.peers, id);
        let Some(inbound) = peer.inbound else { return false };
        let (ring, number) = (peer.segment.ring(inbound), peer.received);
        let inline_bytes = if bytes > INLINE_BYTES { 0 } else { bytes };
        let is_one_line = bytes <= FIRST_LINE_BYTES;
        let mut looks = if is_one_line { spins.saturating_mul(LOOKS_PER_SPIN) } else { spins };
        let packet = loop {
            ring.prefetch(number, inline_bytes);
            // SAFETY: this context alone reads the ring, in order, and is done before it releases.
            match unsafe { ring.read(number) } {
                Some(packet) => break packet,
                None if looks == 0 => return false,
                None => looks -= 1,
            }
            if !is_one_line {
                // Each look takes lines away from a writer that needs them all at once.
                std::hint::spin_loop();
            }
        };
        // A rank that has heard from a peer is likely to tell it as much next.
        if peer.in_flight() < SLOTS {
            self.own.ring(peer.outbound).claim(peer.sent, inline_bytes);
        }
        let (theirs, payload) = (packet.0, peer.segment.bytes_of(packet.1, &mut peer.mapped_cells));
        if payload.len() != bytes || (0..header.len()).any(|word| theirs[word] != header[word]) {
            return false;
        }
        let credit = ring.credit_in(number);
        take(payload);
        ring.release(number.wrapping_add(1));
        peer.received = number.wrapping_add(1);
        peer.note_credit(credit);
        if (INLINE_BYTES + 1..CLAIM_MAX_BYTES).contains(&bytes) {
            self.claim_cell(id, bytes);
        }
        true
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        let alerts = &self.own.front().alerts;
        alerts.take(|ring| events.extend(self.readers.get(ring).copied().map(Event::Alerted)));
        false
    }

    fn alert(&mut self, id: PeerId) {
        let peer = peer_in(&mut self.peers, id);
        if let Some(ring) = peer.inbound(self.token) {
            peer.segment.alert(ring);
        }
    }

    fn check(&mut self, id: PeerId) -> Result<()> {
        let peer = peer_in(&mut self.peers, id);
        let pid = peer.process.pid();
        let cause = if peer.segment.front().is_closed.load(Acquire) != 0 {
            format!("its process ({pid}) has closed the context")
        } else if peer.process.has_ended() {
            format!("its process ({pid}) has ended")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::PeerLost, cause))
    }

    fn awaits_receiver(&self, _: PeerId, data: *const u8, bytes: usize) -> bool {
        // Two messages to every peer should fit the pool.
        let fits_pool = bytes <= cells::SMALL_BYTES
            || bytes.saturating_mul(2 * self.readers.len()) <= cells::LARGE_TOTAL_BYTES
            || self.eager_max == usize::MAX;
        !fits_pool
            || bytes > self.eager_max
            || bytes >= MAPPED_MIN_BYTES && shared_memory::locate(data, bytes).is_some()
    }

    fn offer(
        &mut self,
        id: PeerId,
        data: *const u8,
        bytes: usize,
        pushing: Pushing,
    ) -> Option<Offer> {
        let lease = self.free_leases.pop_back()?;
        let location =
            shared_memory::locate(data, bytes).unwrap_or(Location { inode: 0, fd: 0, offset: 0 });
        let peer = peer_in(&mut self.peers, id);
        peer.is_one_of_many = pushing == Pushing::Spread;
        let wish = pushing == Pushing::Possible && peer.read_cost.tell_wish_to_read();
        Some(bytemuck::cast(Grant {
            address: data.expose_provenance() as u64,
            inode: location.inode,
            offset: location.offset as u64,
            fd: location.fd,
            lease: lease | (pushing as u16) << LEASE_BITS | if wish { WANTS_TO_READ } else { 0 },
            lease_number: self.own.front().leases.number(lease),
        }))
    }

    fn withdraw(&mut self, offer: &Offer, revoke: bool) {
        let Grant { lease, .. } = bytemuck::cast(*offer);
        let lease = lease % LEASES as u16;
        if revoke {
            self.own.front().leases.revoke(lease);
            // It is used last, so that its number does not come round under a late reader.
            self.free_leases.push_front(lease);
        } else {
            self.free_leases.push_back(lease);
        }
    }

    fn access(&mut self, id: PeerId, offer: &Offer, bytes: usize, reduces: bool) -> Access {
        let peer = peer_in(&mut self.peers, id);
        let Grant { inode, offset, fd, lease, .. } = bytemuck::cast(*offer);
        let location = Location { inode, fd, offset: offset as usize };
        if let Some(address) =
            (inode != 0).then(|| peer.imports.map(peer.process.pid(), location, bytes)).flatten()
        {
            return Access::Mapped(address);
        }
        let is = |pushing: Pushing| (lease & !WANTS_TO_READ) >> LEASE_BITS == pushing as u16;
        // The kernel's copy cannot bypass the cache, as that of a long result should.
        let wants_cells = !peer.is_readable
            || reduces
            || is(Pushing::Welcome)
            || is(Pushing::Possible)
                && (Stores::for_block(bytes) == Stores::Streaming
                    || peer.read_cost.prefers_cells(lease & WANTS_TO_READ != 0));
        if wants_cells { Access::Push } else { Access::Read }
    }

    unsafe fn read(
        &mut self,
        id: PeerId,
        offer: &Offer,
        offset: usize,
        to: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let Grant { address, .. } = bytemuck::cast(*offer);
        let (peer, start) = (peer_in(&mut self.peers, id), Instant::now());
        // SAFETY: the caller's contract.
        let read = unsafe {
            peer.process.read((address as usize).wrapping_add(offset), to, bytes, &mut self.detour)
        };
        peer.read_cost.note_read(bytes, start.elapsed());
        read.map_err(|error| {
            Error::new(ErrorKind::Transport, format!("cannot read its memory: {error}"))
        })
    }

    fn is_revoked(&mut self, id: PeerId, offer: &Offer) -> bool {
        let Grant { lease, lease_number, .. } = bytemuck::cast(*offer);
        let leases = &peer_in(&mut self.peers, id).segment.front().leases;
        leases.is_revoked(lease % LEASES as u16, lease_number)
    }

    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        Some(self.own.clone())
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.own.front().is_closed.store(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_past_the_limit_is_refused() {
        let mut shm = Shm::open(&Config::default()).unwrap();
        let address = shm.address();
        (0..MAX_PEERS).for_each(|peer| shm.connect(PeerId(peer), &address).unwrap());
        let error = shm.connect(PeerId(MAX_PEERS), &address).unwrap_err();
        assert!(error.to_string().contains("at most 1024 others"), "{error}");
    }
}
