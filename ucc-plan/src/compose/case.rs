//! What default scores are computed from.

use crate::Topology;

/// Up to here, a message to every rank of a node costs less than further rounds do.
const SMALL_NODE: usize = 32;
/// The same over a network.
const SMALL_NETWORK: usize = 4;
const LONGEST_RING: usize = 256;
/// What a round is worth on a GPU: its signals and its submission, at the rate of a link.
const ACCELERATED_ROUND: usize = 1 << 20;

/// A call, as far as all ranks are sure to agree on it.
#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    /// The size of the whole vector, or 0 where ranks do not all know it.
    pub bytes: usize,
    /// The team.
    pub topology: &'a Topology,
    /// Whether only algorithms that keep the rank order compete.
    pub in_rank_order: bool,
}

impl Case<'_> {
    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// The mean size of a rank's block.
    pub fn block_bytes(&self) -> usize {
        self.bytes / self.size()
    }

    /// Whether all ranks share a node.
    pub fn one_node(&self) -> bool {
        self.topology.nodes().len() == 1
    }

    /// Whether they also have GPUs, which read each other's memory over a link each.
    pub fn one_gpu_node(&self) -> bool {
        self.one_node() && self.topology.accelerated
    }

    /// Whether a rank may as well talk to all others at once.
    pub fn few_ranks(&self) -> bool {
        self.size() <= if self.one_node() { SMALL_NODE } else { SMALL_NETWORK }
    }

    /// Whether a ring's even load on the network is worth its round for each rank.
    pub fn suits_a_ring(&self) -> bool {
        let long_blocks = !self.cheaper_than_a_round(self.block_bytes());
        long_blocks && !self.one_node() && self.size() <= LONGEST_RING
    }

    /// Whether moving `bytes` more takes less time than another round would.
    pub fn cheaper_than_a_round(&self, bytes: usize) -> bool {
        let Topology { accelerated, oversubscribed, cache_bytes, .. } = *self.topology;
        match (accelerated, oversubscribed) {
            (true, _) => bytes <= ACCELERATED_ROUND,
            (false, true) => bytes <= cache_bytes / 2,
            (false, false) => bytes <= cache_bytes / 16,
        }
    }
}

/// The default scores, from the weakest claim to the strongest.
#[derive(Clone, Copy, Debug)]
pub enum Score {
    /// What runs when nothing suits better. Each collective has one.
    Fallback = 10,
    /// Better than the fallback.
    Good = 20,
    /// The best of the flat algorithms.
    Best = 30,
    /// Better than any flat algorithm.
    Hierarchical = 50,
    /// The better of two hierarchical algorithms.
    BestHierarchical = 60,
}

impl Score {
    /// This score if `condition` holds, and otherwise 0.
    pub const fn when(self, condition: bool) -> u32 {
        if condition { self as u32 } else { 0 }
    }

    /// This score, always.
    pub const fn always(self) -> u32 {
        self as u32
    }
}
