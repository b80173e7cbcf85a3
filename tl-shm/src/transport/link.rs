//! What the transport adds to packets: the short paths, and rendezvous by direct reads.

use ucc_base::Result;
use ucc_base::copy::{Method, PAGE};
use ucc_base::memfd::FileServer;
use ucc_proto::transport::{
    Access, Choice, Header, Link, MemoryRange, PeerId, Protocol, RemoteKey, Role, SendPattern, Sent,
};

use super::{Shm, peer_in};
use crate::cells;
use crate::peer::OpenCell;
use crate::ring::{FIRST_LINE_BYTES, INLINE_BYTES, Payload, SLOTS};
use crate::shared_memory::{self, Location};
use crate::tuner::Label;
use crate::way::Way;

/// From here on, prefetching a cell's lines before they are written costs more than it saves.
const PREFETCH_MAX_BYTES: usize = 3 << 10;
/// How many looks at a ring take as long as one call of `receive`.
const LOOKS_PER_SPIN: u32 = 16;
/// Below this, the round trip of a rendezvous costs more than the copy that a mapped read saves.
const MAPPED_MIN_BYTES: usize = 8 << 10;
/// The most different messages that a sender can keep moving through cells at one time.
const FEW_MESSAGES: u8 = 8;

/// What a [`RemoteKey`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RndvDescriptor {
    address: u64,
    /// With `offset` and `fd`, the place in a shared buffer. Otherwise 0.
    inode: u64,
    /// Outside a shared buffer, the message's [`Label`].
    offset: u64,
    fd: u32,
    lease: u16,
    lease_number: u16,
}

impl RndvDescriptor {
    fn label(&self) -> Label {
        if self.inode == 0 { (self.offset as u32).into() } else { Label::fixed(Way::SINGLE_COPY) }
    }
}

fn locate(data: *const u8, bytes: usize) -> Option<Location> {
    (bytes >= MAPPED_MIN_BYTES).then(|| shared_memory::locate(data, bytes)).flatten()
}

// SAFETY: a mapped address is checked against its mapping, and the kernel checks a direct read. The
// peer never writes here, and a lease tells it that what it has read was revoked.
unsafe impl Link for Shm {
    #[inline]
    fn send_as(
        &mut self,
        id: PeerId,
        header: &Header,
        payload: &[u8],
        version: u64,
        choice: Choice,
    ) -> Result<Sent> {
        let peer = peer_in(&mut self.peers, id);
        if peer.in_flight() == SLOTS {
            peer.reclaim(&self.own, &mut self.cells);
            if peer.in_flight() == SLOTS {
                return Ok(Sent::NoRoom);
            }
        }
        if payload.len() > INLINE_BYTES {
            return Ok(self.send_in_cell(id, header, payload, version, choice.into()));
        }
        peer.publish(&self.own, header, Payload::Inline(payload));
        Ok(Sent::Taken(payload.len()))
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
        take: &mut dyn FnMut(&[u8], Method),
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
            self.own.ring(peer.outbound).prefetch_for_write(peer.sent, inline_bytes);
        }
        let cell = OpenCell::of(&packet.1, &peer.mapped_cells);
        let (theirs, payload) = (packet.0, peer.segment.bytes_of(packet.1, &mut peer.mapped_cells));
        if payload.len() != bytes || (0..header.len()).any(|word| theirs[word] != header[word]) {
            return false;
        }
        let credit = ring.credit_in(number);
        take(payload, cell.map_or(Method::Vector, |cell| cell.begin(&mut peer.tuner)));
        ring.release(number.wrapping_add(1));
        peer.received = number.wrapping_add(1);
        peer.note_credit(credit);
        if let Some(cell) = cell {
            peer.note_cell(&self.own, cell, &mut self.arrivals);
            if bytes < PREFETCH_MAX_BYTES {
                self.prefetch_cell(id, bytes);
            }
        }
        true
    }

    fn protocol(
        &mut self,
        id: PeerId,
        data: *const u8,
        bytes: usize,
        pattern: SendPattern,
    ) -> Protocol {
        let rendezvous = |label: Label| Protocol { is_rendezvous: true, choice: label.into() };
        if locate(data, bytes).is_some() {
            return rendezvous(Label::fixed(Way::SINGLE_COPY));
        }
        // Two messages to every peer should fit the pool.
        let fits_pool = bytes <= cells::SMALL_BYTES
            || bytes.saturating_mul(2 * self.readers.len()) <= cells::LARGE_TOTAL_BYTES;
        let may_be_eager = match self.eager_max {
            Some(usize::MAX) => true,
            most => fits_pool && most.is_none_or(|most| bytes <= most),
        };
        let peer = peer_in(&mut self.peers, id);
        peer.is_one_of_many = !pattern.is_shared && pattern.messages > FEW_MESSAGES;
        // Cells would move only while the sender attends to this peer.
        let needs_single_copy = !may_be_eager && (pattern.may_be_away || peer.is_one_of_many);
        if needs_single_copy && peer.tuner.has_single_copy() {
            return rendezvous(Label::fixed(Way::SINGLE_COPY));
        }
        let label = peer.choose(&self.own, self.token, bytes, pattern);
        // A user's send that can be buffered is, since its receive may be posted much later.
        let may_wait = self.eager_max.is_none() && pattern.role != Role::Transfer;
        if !may_be_eager {
            rendezvous(label)
        } else if label.way == Way::SINGLE_COPY && may_wait && bytes > cells::SMALL_BYTES {
            rendezvous(label.with(Label::RECALLABLE, true))
        } else {
            Protocol { is_rendezvous: false, choice: label.into() }
        }
    }

    unsafe fn expose(
        &mut self,
        id: PeerId,
        from: MemoryRange,
        choice: Choice,
    ) -> Option<RemoteKey> {
        let (label, data, bytes) = (Label::from(choice), from.address, from.bytes);
        let lease = (label.way == Way::SINGLE_COPY).then(|| self.free_leases.pop_back())??;
        peer_in(&mut self.peers, id).exposed += 1;
        let (inode, fd, offset) = match locate(data, bytes) {
            Some(Location { inode, fd, offset }) => (inode, fd, offset as u64),
            None => (0, 0, u32::from(label).into()),
        };
        let (address, lease_number) =
            (data.expose_provenance() as u64, self.own.header().leases.number(lease));
        Some(bytemuck::cast(RndvDescriptor { address, inode, offset, fd, lease, lease_number }))
    }

    fn recall(&mut self, key: &RemoteKey) -> bool {
        let rndv: RndvDescriptor = bytemuck::cast(*key);
        rndv.label().has(Label::RECALLABLE) && self.own.header().leases.recall(rndv.lease)
    }

    fn unexpose(&mut self, id: PeerId, key: &RemoteKey, revoke: bool) {
        let rndv: RndvDescriptor = bytemuck::cast(*key);
        peer_in(&mut self.peers, id).note_unexposed(&self.own);
        let leases = &self.own.header().leases;
        if revoke {
            leases.revoke(rndv.lease);
            // It is used last, so that its number does not come round under a late reader.
            self.free_leases.push_front(rndv.lease);
        } else {
            if rndv.label().has(Label::RECALLABLE) {
                leases.unclaim(rndv.lease);
            }
            self.free_leases.push_back(rndv.lease);
        }
    }

    fn access(&mut self, id: PeerId, key: &RemoteKey, bytes: usize) -> Access {
        let rndv: RndvDescriptor = bytemuck::cast(*key);
        let peer = peer_in(&mut self.peers, id);
        let RndvDescriptor { address, inode, offset, fd, lease, lease_number } = rndv;
        let location = Location { inode, fd, offset: offset as usize };
        if let Some(address) =
            (inode != 0).then(|| peer.imports.map(peer.process.pid(), location, bytes)).flatten()
        {
            self.arrivals.count_mapped(peer.process.pid());
            return Access::Mapped(address);
        }
        let (label, leases) = (rndv.label(), &peer.segment.header().leases);
        if label.is_timed() {
            peer.tuner.start_timing();
        }
        if label.has(Label::RECALLABLE) && !leases.claim(lease, lease_number) {
            return Access::Recalled;
        } else if !peer.is_readable {
            return Access::Push;
        }
        self.arrivals.count(Way::SINGLE_COPY, peer.process.pid());
        Access::Read { page_offset: address as usize % PAGE }
    }

    unsafe fn read(&mut self, id: PeerId, key: &RemoteKey, offset: usize, to: MemoryRange) -> bool {
        let RndvDescriptor { address, .. } = bytemuck::cast(*key);
        let (process, from) =
            (&peer_in(&mut self.peers, id).process, address.wrapping_add(offset as u64) as usize);
        // SAFETY: the caller's contract.
        unsafe { process.read(from, to.address, to.bytes) }.is_ok()
    }

    fn end_read(&mut self, id: PeerId, key: &RemoteKey, bytes: usize) -> bool {
        let rndv: RndvDescriptor = bytemuck::cast(*key);
        let peer = peer_in(&mut self.peers, id);
        if rndv.label().is_timed() {
            peer.note_read(&self.own, rndv.label(), bytes);
        }
        peer.segment.header().leases.is_revoked(rndv.lease, rndv.lease_number)
    }

    fn prepare_second_try(&mut self) {
        self.server = self.server.take().or_else(|| FileServer::start().ok());
    }

    fn take_warning(&mut self) -> Option<String> {
        self.refused_read.take()
    }

    fn way_counts(&self) -> Vec<(&'static str, u64)> {
        self.arrivals.counts()
    }
}
