//! One context's books on another: the ring each way, and what its packets hold.

use std::time::Instant;

use ucc_core::transport::Header;

use crate::cells::{self, CellSet, Cells};
use crate::distance::{Distance, time_load};
use crate::process::Process;
use crate::read_cost::ReadCost;
use crate::ring::{Payload, SLOTS};
use crate::segment::Segment;
use crate::shared_memory::Imports;

pub struct Peer {
    pub segment: Segment,
    /// The ring to the peer, in this context's segment.
    pub outbound: usize,
    pub sent: u32,
    /// Packets that are known to be released, and whose cells are back in the pool.
    reclaimed: u32,
    /// The low bits of the latest count of released packets that is known.
    credit: u16,
    /// `sent` when the last credit came, and how many in a row came soon after the one before.
    sent_at_credit: u32,
    prompt_credits: usize,
    pub cells: [Option<u16>; SLOTS],
    pub large_cells: usize,
    /// Whether the last offer to it was made beside many with other bytes.
    pub is_one_of_many: bool,
    pub distance: Distance,
    /// Whether a cell has been sent since the distance was last measured.
    pub wants_distance: bool,
    /// The ring from the peer, in its segment. It is looked up at first use.
    pub inbound: Option<usize>,
    pub received: u32,
    /// The length of the last inline packet. The next is likely to be as long.
    pub last_inline_bytes: usize,
    /// The cells of its segment that have been read before.
    pub mapped_cells: CellSet,
    pub process: Process,
    pub is_readable: bool,
    pub read_cost: ReadCost,
    /// When the core was given a cell that is being timed.
    pub drain_start: Option<Instant>,
    pub imports: Imports,
}

impl Peer {
    pub fn new(segment: Segment, outbound: usize, process: Process, is_readable: bool) -> Self {
        Self {
            segment,
            outbound,
            sent: 0,
            reclaimed: 0,
            credit: 0,
            sent_at_credit: 0,
            prompt_credits: 0,
            cells: [None; SLOTS],
            large_cells: 0,
            is_one_of_many: false,
            distance: Distance::default(),
            wants_distance: false,
            inbound: None,
            received: 0,
            last_inline_bytes: 0,
            mapped_cells: CellSet::default(),
            process,
            is_readable,
            read_cost: ReadCost::default(),
            drain_start: None,
            imports: Imports::default(),
        }
    }

    #[inline(always)]
    pub fn inbound(&mut self, token: u64) -> Option<usize> {
        if self.inbound.is_none() {
            self.inbound = self.segment.find_ring(token);
        }
        self.inbound
    }

    /// As [`inbound`](Self::inbound), to look for packets: an unused ring is left untouched.
    #[inline(always)]
    pub fn used_inbound(&mut self, token: u64) -> Option<usize> {
        if self.inbound.is_none() {
            self.inbound = self.segment.find_used_ring(token);
        }
        self.inbound
    }

    #[inline(always)]
    pub fn in_flight(&self) -> usize {
        self.sent.wrapping_sub(self.reclaimed) as usize
    }

    /// Takes in the credit of a packet, unless the packet may be so old that its 16 bits have come
    /// round. It was written after the packet a whole ring before it had been read.
    #[inline(always)]
    pub fn note_credit(&mut self, credit: u16) {
        const SOON: u32 = (1 << 15) / SLOTS as u32;
        let is_prompt = self.sent.wrapping_sub(self.sent_at_credit) < SOON;
        self.sent_at_credit = self.sent;
        self.prompt_credits = if is_prompt { self.prompt_credits + 1 } else { 0 };
        if self.prompt_credits > SLOTS {
            self.credit = credit;
        }
    }

    /// Takes back the slots and cells that the peer has released.
    pub fn reclaim(&mut self, own: &Segment, pool: &mut Cells) {
        let ring = own.ring(self.outbound);
        let released = if std::mem::take(&mut self.wants_distance) {
            let (released, latency) = time_load(|| ring.released());
            // Only a count that has changed came from the peer's cache.
            if released != self.reclaimed {
                self.distance.note(latency);
            }
            released
        } else {
            // A credit that is older than what is known wraps round to more than is in flight.
            match self.credit.wrapping_sub(self.reclaimed as u16) {
                fresh if (SLOTS / 2..=self.in_flight()).contains(&fresh.into()) => {
                    self.reclaimed.wrapping_add(fresh.into())
                }
                _ => ring.released(),
            }
        };
        // An unused credit must not look new when the count has come round again.
        self.credit = released as u16;
        let released = released.wrapping_sub(self.reclaimed) as usize;
        for _ in 0..released.min(self.in_flight()) {
            if let Some(cell) = self.cells[self.reclaimed as usize % SLOTS].take() {
                self.large_cells -= usize::from(cells::is_large(cell));
                pool.put_back(cell);
            }
            self.reclaimed = self.reclaimed.wrapping_add(1);
        }
    }

    /// Publishes a packet, for which there must be a free slot.
    #[inline(always)]
    pub fn publish(&mut self, own: &Segment, header: &Header, payload: Payload) {
        assert!(self.in_flight() < SLOTS);
        // SAFETY: this context alone writes the ring, in order, and the slot has been released.
        unsafe { own.ring(self.outbound).write(self.sent, header, payload, self.received) };
        if self.sent == 0 {
            own.mark_used(self.outbound);
        }
        self.sent = self.sent.wrapping_add(1);
        self.segment.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_credit_of_a_packet_that_waited_long_frees_nothing() {
        let (own, _) = Segment::create(1).unwrap();
        let (theirs, _) = Segment::create(3).unwrap();
        let mut peer = Peer::new(theirs, 0, Process::new(std::process::id()), false);
        let mut pool = Cells::new();
        (0..=SLOTS).for_each(|_| peer.note_credit(0));
        peer.sent = 16;
        peer.note_credit(12);
        peer.reclaim(&own, &mut pool);
        assert_eq!(peer.in_flight(), 4);

        (peer.reclaimed, peer.sent) = (0x1_000c, 0x1_001c);
        own.ring(0).release(peer.reclaimed);
        peer.note_credit(0x18);
        peer.reclaim(&own, &mut pool);
        assert_eq!(peer.in_flight(), SLOTS);
    }
}
