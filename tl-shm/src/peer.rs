//! One context's books on another: the ring each way, and what its packets hold.

use std::time::Duration;

use ucc_base::copy::Method;
use ucc_base::process::Process;
use ucc_proto::transport::{Header, SendPattern};

use crate::arrivals::Arrivals;
use crate::cells::{self, CellSet, Cells};
use crate::ring::{Payload, SLOTS};
use crate::segment::Segment;
use crate::shared_memory::Imports;
use crate::tuner::{Boards, Label, Tuner};
use crate::way::Way;

/// A cell that the endpoint is draining.
#[derive(Clone, Copy)]
pub struct OpenCell {
    label: Label,
    bytes: usize,
    fill_nanoseconds: u32,
    is_first_use: bool,
}

impl OpenCell {
    #[inline(always)]
    pub fn of(payload: &Payload, mapped: &CellSet) -> Option<Self> {
        let Payload::Cell { cell, bytes, note: [label, fill_nanoseconds] } = *payload else {
            return None;
        };
        Some(Self {
            label: label.into(),
            bytes,
            fill_nanoseconds,
            is_first_use: !mapped.contains(cell),
        })
    }

    /// How to drain it. If it is being timed, the clock starts.
    #[inline(always)]
    pub fn begin(&self, tuner: &mut Tuner) -> Method {
        if self.label.is_timed() {
            if self.is_first_use {
                tuner.spoil_sample();
            }
            tuner.start_timing();
        }
        self.label.way.drain()
    }
}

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
    /// Whether the last message to it was sent beside many with other bytes.
    pub is_one_of_many: bool,
    /// Whether the last cell to it was streamed.
    pub streams_cells: bool,
    /// The ring from the peer, in its segment. It is looked up at first use.
    pub inbound: Option<usize>,
    pub received: u32,
    /// The length of the last inline packet. The next is likely to be as long.
    pub last_inline_bytes: usize,
    /// The cells of its segment that have been read before.
    pub mapped_cells: CellSet,
    pub process: Process,
    pub is_readable: bool,
    /// The rendezvous sends to it that hold a lease.
    pub exposed: usize,
    pub tuner: Tuner,
    pub open_cell: Option<OpenCell>,
    pub imports: Imports,
}

impl Peer {
    pub fn new(
        segment: Segment,
        outbound: usize,
        process: Process,
        is_readable: bool,
        tuner: Tuner,
    ) -> Self {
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
            streams_cells: false,
            inbound: None,
            received: 0,
            last_inline_bytes: 0,
            mapped_cells: CellSet::default(),
            process,
            is_readable,
            exposed: 0,
            tuner,
            open_cell: None,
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
        // A credit that is older than what is known wraps round to more than is in flight.
        let released = match self.credit.wrapping_sub(self.reclaimed as u16) {
            fresh if (SLOTS / 2..=self.in_flight()).contains(&fresh.into()) => {
                self.reclaimed.wrapping_add(fresh.into())
            }
            _ => ring.released(),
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

    /// Decides how to send a message.
    #[inline]
    pub fn choose(
        &mut self,
        own: &Segment,
        token: u64,
        bytes: usize,
        pattern: SendPattern,
    ) -> Label {
        self.inbound(token);
        match self.tuner_with_boards(own) {
            Some((tuner, boards)) => tuner.choose(boards, bytes, pattern),
            None => Label::fixed(Way::VECTOR),
        }
    }

    #[inline(always)]
    fn tuner_with_boards<'a>(
        &'a mut self,
        own: &'a Segment,
    ) -> Option<(&'a mut Tuner, Boards<'a>)> {
        let theirs = self.segment.advice(self.inbound?);
        Some((&mut self.tuner, Boards { own: own.advice(self.outbound), theirs }))
    }

    /// Accounts for a cell that has been drained.
    #[inline(always)]
    pub fn note_cell(&mut self, own: &Segment, cell: OpenCell, arrivals: &mut Arrivals) {
        let OpenCell { label, bytes, fill_nanoseconds, .. } = cell;
        if label.is_timed()
            && let Some((tuner, boards)) = self.tuner_with_boards(own)
        {
            tuner.note_cell(boards, label, bytes, Duration::from_nanos(fill_nanoseconds.into()));
        }
        if label.has(Label::LAST) {
            let way = if label.way == Way::SINGLE_COPY { Way::VECTOR } else { label.way };
            arrivals.count(way, self.process.pid());
        }
    }

    /// Accounts for a single copy that has been timed.
    pub fn note_read(&mut self, own: &Segment, label: Label, bytes: usize) {
        let awaits_answer = self.exposed > 0;
        if let Some((tuner, boards)) = self.tuner_with_boards(own) {
            tuner.note_read(boards, label, bytes, awaits_answer);
        }
    }

    /// Accounts for a rendezvous with the peer that has ended.
    pub fn note_unexposed(&mut self, own: &Segment) {
        self.exposed -= 1;
        if let Some((tuner, boards)) = self.tuner_with_boards(own) {
            tuner.note_answer(boards);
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
        let tuner = Tuner::new(crate::way::WaySet(!0), false, false);
        let mut peer = Peer::new(theirs, 0, Process::new(std::process::id()), false, tuner);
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
