//! What an algorithm may know about a call and its team.

use crate::Collective;

/// A call without its pointers and vector counts. Calls of one shape share a plan.
///
/// With `n` ranks and blocks of `count` elements, a plan finds its data here:
///
/// | Collective | Source | Destination | In place |
/// |---|---|---|---|
/// | allgather(v) | 1 block | `n` blocks | the input is the rank's destination block |
/// | allreduce | 1 block | 1 block | the input is the destination |
/// | alltoall(v) | `n` blocks | `n` blocks | the input is the destination |
/// | bcast | none | 1 block, the root's input too | never |
/// | gather(v) | 1 block | `n` blocks at the root | the root's input is its destination block |
/// | reduce | 1 block | 1 block at the root | the root's input is the destination |
/// | reduce_scatter(v) | `n` blocks | 1 block | the destination has the `n` input blocks, and the result replaces the rank's own; the others are kept |
/// | scatter(v) | `n` blocks at the root | 1 block | the root has no destination |
///
/// A plan never writes its source. Vector collectives name their blocks by
/// [`Start::Block`](crate::Start::Block); on a side with one block, any index means that block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The operation.
    pub collective: Collective,
    /// Elements in one block. It is 0 for vector collectives and those without data.
    pub count: usize,
    /// The size of an element, at least 1. Collectives that do not reduce count bytes and have 1,
    /// since their ranks may name the same bytes by different datatypes.
    pub element_bytes: usize,
    /// The root, or 0 if the collective has none.
    pub root: usize,
    /// Whether this rank's call is in place. Ranks may differ, so it never changes which messages
    /// travel, except in alltoall(v) and allreduce, where all ranks must agree on it. For rooted
    /// collectives it is set at the root alone.
    pub in_place: bool,
    /// What its reductions need.
    pub accumulation: Accumulation,
}

impl Shape {
    /// An out-of-place call from root 0, whose reductions are pairwise.
    #[inline]
    pub const fn new(collective: Collective, count: usize, element_bytes: usize) -> Self {
        let accumulation = Accumulation::Pairwise;
        Self { collective, count, element_bytes, root: 0, in_place: false, accumulation }
    }
}

/// What a call's datatype and operation, and the user's settings, need of its reductions.
/// Each kind needs all that those before it do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Accumulation {
    /// Nothing: the host combines each input with the result so far as it arrives.
    #[default]
    Pairwise,
    /// A step takes all its inputs at once, to keep its sums in registers. The host may stage
    /// them in scratch, so a plan must know a bound on their length.
    AtOnce,
    /// By default, one step reduces all ranks' inputs in rank order, so that it rounds once.
    RoundOnce,
    /// No algorithm may do otherwise.
    Reproducible,
}

/// What a user may tune. `None`, or a value too small to mean anything, leaves the choice to the
/// algorithm. All ranks must pass the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Params {
    /// The radix of trees, recursive k-ing and Bruck's algorithms.
    pub radix: Option<usize>,
    /// How many peers a windowed exchange serves in one round.
    pub window: Option<usize>,
    /// How much of the vector, or of each rank's block, one pass takes.
    pub fragment_bytes: Option<usize>,
    /// How many fragments are under way at once.
    pub pipeline_depth: Option<usize>,
}

/// Where a team's ranks run. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    node_of: Vec<usize>,
    nodes: Vec<Vec<usize>>,
    /// Whether a round within a node goes through the kernel: some node has more ranks than cores,
    /// or its ranks talk over the network.
    pub oversubscribed: bool,
    /// Whether some rank can use a GPU, where each round costs a submission.
    pub accelerated: bool,
    /// The smallest private cache (L2) of any rank's core.
    pub cache_bytes: usize,
}

impl Topology {
    /// Groups ranks by the label of their node. Nodes are numbered by their lowest rank.
    pub fn new(node_labels: impl IntoIterator<Item = u64>) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let (mut node_of, mut nodes) = (Vec::new(), Vec::<Vec<usize>>::new());
        for (rank, label) in node_labels.into_iter().enumerate() {
            let node = *numbers.entry(label).or_insert(nodes.len());
            if node == nodes.len() {
                nodes.push(Vec::new());
            }
            nodes[node].push(rank);
            node_of.push(node);
        }
        Self { node_of, nodes, oversubscribed: false, accelerated: false, cache_bytes: 512 << 10 }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.node_of.len()
    }

    /// The node that `rank` runs on.
    pub fn node_of(&self, rank: usize) -> usize {
        self.node_of[rank]
    }

    /// Each node's ranks, in rising order.
    pub fn nodes(&self) -> &[Vec<usize>] {
        &self.nodes
    }
}
