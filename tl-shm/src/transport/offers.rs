//! Rendezvous: which messages wait for their receiver, and how it reads them.

use ucc_base::copy::PAGE;
use ucc_proto::transport::{Access, Offer, PeerId, Protocol, Role, SendPattern};

use super::{Shm, peer_in};
use crate::cells;
use crate::shared_memory::{self, Location};
use crate::tuner::Label;
use crate::way::Way;

/// Below this, the round trip of an offer costs more than the copy that a mapped read saves.
const MAPPED_MIN_BYTES: usize = 8 << 10;
/// The most different messages that a sender can keep moving through cells at one time.
const FEW_MESSAGES: u8 = 8;

/// What an [`Offer`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Grant {
    pub address: u64,
    /// With `offset` and `fd`, the place in a shared buffer. Otherwise 0.
    inode: u64,
    /// Outside a shared buffer, the message's [`Label`].
    offset: u64,
    fd: u32,
    lease: u16,
    lease_number: u16,
}

impl Grant {
    fn label(&self) -> Label {
        if self.inode == 0 { (self.offset as u32).into() } else { Label::fixed(Way::SINGLE_COPY) }
    }
}

fn locate(data: *const u8, bytes: usize) -> Option<Location> {
    (bytes >= MAPPED_MIN_BYTES).then(|| shared_memory::locate(data, bytes)).flatten()
}

impl Shm {
    #[inline]
    pub(super) fn choose_protocol(
        &mut self,
        id: PeerId,
        (data, bytes): (*const u8, usize),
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
        if needs_single_copy && peer.tuner.allows_single_copy() {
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

    /// Without an offer, the receiver asks for cells.
    pub(super) fn make_offer(
        &mut self,
        id: PeerId,
        data: *const u8,
        bytes: usize,
        label: Label,
    ) -> Option<Offer> {
        let lease = (label.way == Way::SINGLE_COPY).then(|| self.free_leases.pop_back())??;
        peer_in(&mut self.peers, id).offers += 1;
        let (inode, fd, offset) = match locate(data, bytes) {
            Some(Location { inode, fd, offset }) => (inode, fd, offset as u64),
            None => (0, 0, u32::from(label).into()),
        };
        let (address, lease_number) =
            (data.expose_provenance() as u64, self.own.front().leases.number(lease));
        Some(bytemuck::cast(Grant { address, inode, offset, fd, lease, lease_number }))
    }

    pub(super) fn recall_offer(&mut self, grant: Grant) -> bool {
        grant.label().has(Label::RECALLABLE) && self.own.front().leases.recall(grant.lease)
    }

    pub(super) fn withdraw_offer(&mut self, id: PeerId, grant: Grant, revoke: bool) {
        peer_in(&mut self.peers, id).note_withdrawal(&self.own);
        let leases = &self.own.front().leases;
        if revoke {
            leases.revoke(grant.lease);
            // It is used last, so that its number does not come round under a late reader.
            self.free_leases.push_front(grant.lease);
        } else {
            if grant.label().has(Label::RECALLABLE) {
                leases.unclaim(grant.lease);
            }
            self.free_leases.push_back(grant.lease);
        }
    }

    pub(super) fn access_offer(&mut self, id: PeerId, grant: Grant, bytes: usize) -> Access {
        let peer = peer_in(&mut self.peers, id);
        let Grant { address, inode, offset, fd, lease, lease_number } = grant;
        let location = Location { inode, fd, offset: offset as usize };
        if let Some(address) =
            (inode != 0).then(|| peer.imports.map(peer.process.pid(), location, bytes)).flatten()
        {
            self.arrivals.count_mapped(peer.process.pid());
            return Access::Mapped(address);
        }
        let (label, leases) = (grant.label(), &peer.segment.front().leases);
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

    /// Says whether the offer was revoked.
    pub(super) fn end_offer_read(&mut self, id: PeerId, grant: Grant, bytes: usize) -> bool {
        let peer = peer_in(&mut self.peers, id);
        if grant.label().is_timed() {
            peer.note_read(&self.own, grant.label(), bytes);
        }
        peer.segment.front().leases.is_revoked(grant.lease, grant.lease_number)
    }
}
