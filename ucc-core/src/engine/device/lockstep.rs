//! Compares the ranks' plans, to tell whether a sender may wait for a free slot of its ring.

use std::cell::LazyCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use ucc_plan::{Collective, Input, Plan, Repeat, Round, Shape};

/// Beyond this many ranks, making all their plans takes too long.
const MOST_COMPARED_RANKS: usize = 256;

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
