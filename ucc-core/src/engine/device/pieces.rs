//! A large send that cannot be shared goes piece by piece through a ring of shareable memory.
//!
//! Its offer states the ring's size. The receiver takes the pieces of all such arrivals of a round
//! side by side, once the round's other work is submitted, and frees each slot that it has read.

use std::cell::LazyCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ucc_plan::{Collective, Input, Plan, Repeat, Round, Shape};

use super::supplies::{Arena, Place, Supplies};
use crate::Reducer;
use crate::device::{Descriptor, Policy, Space, Transfer};

/// One slot is read while the other is filled.
pub(super) const SLOTS: usize = 2;
/// Beyond this many ranks, making all their plans takes too long.
const MOST_COMPARED_RANKS: usize = 256;

/// The size of a call's pieces, which is the same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    pub bytes: usize,
}

impl Pieces {
    pub fn new(policy: &Policy, reducer: Option<&Reducer>) -> Self {
        let element_bytes = reducer.map_or(1, Reducer::element_bytes).max(1);
        Self { bytes: policy.piece_bytes.next_multiple_of(element_bytes) }
    }

    pub fn count(self, bytes: usize) -> usize {
        bytes.div_ceil(self.bytes)
    }

    pub fn nth(self, index: usize) -> Part {
        Part::Piece { at: index * self.bytes, bytes: self.bytes }
    }

    /// The size of a ring whose slots are reused.
    pub fn ring_bytes(self, bytes: usize) -> usize {
        bytes.min(SLOTS * self.bytes)
    }
}

/// Which of a round's work is meant.
#[derive(Clone, Copy)]
pub(super) enum Part {
    /// The steps that read nothing from a ring.
    Whole,
    /// One piece of each of the others.
    Piece { at: usize, bytes: usize },
}

impl Part {
    /// The bytes of a step that belong to this part, if any do.
    pub fn of(self, is_in_pieces: bool, length: usize) -> Option<Range<usize>> {
        let range = match self {
            Self::Whole if !is_in_pieces => 0..length,
            Self::Piece { at, bytes } if is_in_pieces => at..length.min(at + bytes),
            _ => return None,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// Where a receiver finds a message.
#[derive(Clone, Copy)]
pub(super) struct Arrived {
    pub start: Place,
    /// Set if it comes in pieces.
    pub ring_bytes: Option<usize>,
}

impl Arrived {
    pub fn at(self, offset: usize) -> Place {
        let offset = self.ring_bytes.map_or(offset, |ring_bytes| offset % ring_bytes);
        Place { address: self.start.address + offset, ..self.start }
    }
}

/// Shareable memory that the bytes of a send pass through.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    /// The address and the size of the send.
    pub span: (usize, usize),
    pub address: usize,
    pub bytes: usize,
}

impl Ring {
    pub fn new(
        span: (usize, usize),
        bytes: usize,
        supplies: &mut Supplies,
        arena: &mut Arena,
    ) -> Option<Self> {
        let address = supplies.room(arena, Space::Device, bytes, span.0).ok()?.address;
        Some(Self { span, address, bytes })
    }

    pub fn describe(&self, supplies: &mut Supplies, same_process: bool) -> Option<Descriptor> {
        supplies.export(self.address, same_process)
    }

    /// The copy that puts a piece in its slot, if the send has such a piece.
    pub fn fill(&self, piece: Part) -> Option<Transfer> {
        let range = piece.of(true, self.span.1)?;
        let (to, from) = (self.address + range.start % self.bytes, self.span.0 + range.start);
        Some(Transfer { to, from, bytes: range.len(), local: true })
    }
}

/// Whether every message of a call leaves and arrives in the same round of the ranks' plans.
///
/// A sender that waits for a free slot, on a stream or in a ring with several readers, makes one
/// receiver wait for its other peers. Plans do not allow for that. But if the ranks go in step, the
/// earliest piece of the earliest round can always move, so no cycle of waits can form.
#[derive(Default)]
pub(in crate::engine) struct Lockstep(Option<LazyCell<bool, Box<dyn FnOnce() -> bool>>>);

impl Lockstep {
    /// `plan` makes any rank's plan. It is called only when the answer is first needed.
    pub fn new(shape: Shape, ranks: usize, plan: impl Fn(&Shape, usize) -> Plan + 'static) -> Self {
        let compare = move || {
            let balance = (0..ranks).try_fold(0_u64, |sum, rank| {
                let of = |in_place| balance(&plan(&Shape { in_place, ..shape }, rank), rank);
                let balance = match shape.collective {
                    Collective::Alltoall | Collective::Alltoallv | Collective::Allreduce => {
                        of(shape.in_place)
                    }
                    collective if collective.has_root() && rank != shape.root => of(false),
                    // That rank chooses for itself.
                    _ => Some(of(false)).filter(|&balance| balance == of(true))?,
                };
                Some(sum.wrapping_add(balance))
            });
            balance == Some(0)
        };
        Self((ranks <= MOST_COMPARED_RANKS).then(|| LazyCell::new(Box::new(compare) as _)))
    }

    pub fn holds(&self) -> bool {
        self.0.as_ref().is_some_and(|answer| **answer)
    }
}

/// Adds a hash of each send with its round, and takes away that of each arrival.
fn balance(plan: &Plan, rank: usize) -> u64 {
    let arrivals = |round: &Round| -> Vec<(usize, u32)> {
        let inputs = round.reduces.iter().flat_map(|reduce| &reduce.inputs);
        let inputs = inputs.filter_map(|input| match *input {
            Input::Peer { peer, tag } => Some((peer, tag)),
            Input::Local(_) => None,
        });
        round.recvs.iter().map(|recv| (recv.peer, recv.tag)).chain(inputs).collect()
    };
    let talks = |round: &&Round| !round.sends.is_empty() || !arrivals(round).is_empty();
    let stages = plan.lanes.iter().enumerate().flat_map(|(lane_index, lane)| {
        let stages = lane.stages.iter().filter(|stage| stage.rounds.iter().any(|it| talks(&it)));
        stages.enumerate().map(move |(index, stage)| ((lane_index, index), stage))
    });
    let mut sum = 0_u64;
    for (position, stage) in stages {
        let repeat = match stage.repeat {
            Repeat::Once => (1, 0),
            Repeat::Shifted { times, bytes } => (times, bytes),
            Repeat::Windowed { bytes } => (0, bytes),
        };
        for (index, round) in stage.rounds.iter().filter(talks).enumerate() {
            let hash = |from: usize, to: usize, tag: u32| {
                let mut hasher = DefaultHasher::new();
                (position, repeat, index, from, to, tag).hash(&mut hasher);
                hasher.finish()
            };
            for send in &round.sends {
                sum = sum.wrapping_add(hash(rank, send.peer, send.tag));
            }
            for (peer, tag) in arrivals(round) {
                sum = sum.wrapping_sub(hash(peer, rank, tag));
            }
        }
    }
    sum
}
