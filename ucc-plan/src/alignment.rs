//! Compares the ranks' plans, to tell whether a sender may wait for a free slot of a ring buffer.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::{Collective, Plan, Repeat, Round, Shape};

/// Beyond this many ranks, making all their plans takes too long.
const MOST_COMPARED_RANKS: usize = 256;

/// Whether every message of a call is sent and received in the same round of the ranks' plans.
/// `plan` makes any rank's plan.
///
/// A sender that waits for a free slot makes one receiver wait for its other peers, which plans do
/// not allow for. With aligned rounds the earliest chunk of the earliest round can always move, so
/// no cycle of waits can form.
pub fn rounds_are_aligned(
    shape: Shape,
    ranks: usize,
    plan: impl Fn(&Shape, usize) -> Plan,
) -> bool {
    let add = |sum: u64, rank| {
        let of = |in_place| balance(&plan(&Shape { in_place, ..shape }, rank), rank);
        let balance = match shape.collective {
            Collective::Alltoall | Collective::Alltoallv | Collective::Allreduce => {
                of(shape.in_place)
            }
            collective if collective.has_root() && rank != shape.root => of(false),
            // Each rank chooses for itself whether it is in place.
            _ => Some(of(false)).filter(|&balance| balance == of(true))?,
        };
        Some(sum.wrapping_add(balance))
    };
    ranks <= MOST_COMPARED_RANKS && (0..ranks).try_fold(0, add) == Some(0)
}

/// Adds a hash of each send with its round, and takes away that of each arrival.
fn balance(plan: &Plan, rank: usize) -> u64 {
    let talks = |round: &&Round| !round.sends.is_empty() || round.arrivals().next().is_some();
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
            for arrival in round.arrivals() {
                sum = sum.wrapping_sub(hash(arrival.peer, rank, arrival.tag));
            }
        }
    }
    sum
}
