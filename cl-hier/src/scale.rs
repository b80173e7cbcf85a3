//! What a call would cost on a cluster, counted from the plans that its ranks would run.
//!
//! ```
//! use ucc_cl_hier::scale::Job;
//! use ucc_plan::{Collective, Params};
//!
//! let job = Job::new(Collective::Allreduce, 1 << 20, 2, 4);
//! let cost = job.cost(job.default_algorithm(), &Params::default());
//! assert_eq!(cost.busiest_node_bytes, 1 << 20);
//! ```

use ucc_plan::Collective::{self, *};
use ucc_plan::{Algorithm, BlockTable, Extent, Message, Params, Plan, Repeat, Shape, Topology};

/// A call and the team that makes it.
#[derive(Clone, Debug)]
pub struct Job {
    /// The call, which all ranks make alike.
    pub shape: Shape,
    /// The team.
    pub topology: Topology,
    /// The size of a block. A vector collective is taken to have equal ones.
    pub block_bytes: usize,
}

/// What plans add up to. Repeated stages count once for each pass, and sums saturate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The most rounds with messages in any lane of any rank.
    pub rounds: usize,
    /// All messages.
    pub messages: usize,
    /// The messages between nodes.
    pub network_messages: usize,
    /// The bytes between nodes.
    pub network_bytes: usize,
    /// The most bytes that leave one node.
    pub busiest_node_bytes: usize,
    /// The most ranks on other nodes that one rank talks to: its network connections.
    pub network_peers: usize,
    /// The most scratch that one rank needs.
    pub scratch_bytes: usize,
}

/// `nodes` nodes of `ranks_per_node` consecutive ranks.
pub fn cluster(nodes: usize, ranks_per_node: usize) -> Topology {
    Topology::new((0..nodes as u64).flat_map(|node| std::iter::repeat_n(node, ranks_per_node)))
}

impl Job {
    /// An out-of-place call from root 0 on a [`cluster`] of at least one rank. `block_bytes` is
    /// the vector of an allreduce, bcast or reduce, and otherwise one rank's block.
    pub fn new(
        collective: Collective,
        block_bytes: usize,
        nodes: usize,
        ranks_per_node: usize,
    ) -> Self {
        let block_bytes = if collective.moves_data() { block_bytes } else { 0 };
        let count = if collective.is_vector() { 0 } else { block_bytes };
        let shape = Shape::new(collective, count, 1);
        Self { shape, topology: cluster(nodes, ranks_per_node), block_bytes }
    }

    /// The size that selection goes by.
    pub fn collective_bytes(&self) -> usize {
        match self.shape.collective {
            Allreduce | Bcast | Reduce => self.block_bytes,
            Alltoallv | Gatherv | Scatterv => 0,
            _ => self.block_bytes.saturating_mul(self.topology.size()),
        }
    }

    /// The algorithm, flat or hierarchical, that runs when no setting says otherwise.
    pub fn default_algorithm(&self) -> &'static Algorithm {
        let all = ucc_plan::algorithms().iter().chain(crate::algorithms());
        ucc_plan::default_algorithm(all, self.collective_bytes(), &self.shape, &self.topology)
            .expect("every collective has a fallback")
    }

    /// The plan of one rank.
    pub fn plan(&self, algorithm: &Algorithm, params: &Params, rank: usize) -> Plan {
        let is_bystander = self.shape.collective.has_root() && rank != self.shape.root;
        let shape = Shape { in_place: self.shape.in_place && !is_bystander, ..self.shape };
        algorithm.plan(&shape, &self.topology, rank, params)
    }

    /// Builds every rank's plan, one at a time, and counts.
    pub fn cost(&self, algorithm: &Algorithm, params: &Params) -> Cost {
        self.cost_of_ranks(algorithm, params, 0..self.topology.size())
    }

    /// The same for some ranks' plans.
    pub fn cost_of_ranks(
        &self,
        algorithm: &Algorithm,
        params: &Params,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Cost {
        let mut total = Cost::default();
        let mut node_bytes = vec![0; self.topology.nodes().len()];
        for rank in ranks {
            let leaving_node = &mut node_bytes[self.topology.node_of(rank)];
            self.count(&self.plan(algorithm, params, rank), rank, &mut total, leaving_node);
        }
        Cost { busiest_node_bytes: node_bytes.into_iter().max().unwrap_or(0), ..total }
    }

    /// Adds a rank's plan to `cost`, and its network bytes also to those that leave its node.
    fn count(&self, plan: &Plan, rank: usize, cost: &mut Cost, leaving_node: &mut usize) {
        let block = vec![Extent { offset: 0, bytes: self.block_bytes }];
        let table = BlockTable { src: block.clone(), dst: block };
        let is_remote =
            |end: &Message| self.topology.node_of(end.peer) != self.topology.node_of(rank);
        cost.scratch_bytes = cost.scratch_bytes.max(plan.scratch_bytes);
        let mut connected = vec![false; self.topology.size()];
        for lane in &plan.lanes {
            let mut lane_rounds = 0;
            for stage in &lane.stages {
                let passes = stage.passes(&table);
                for round in &stage.rounds {
                    let mut ends = round.sends.iter().copied().chain(round.arrivals()).peekable();
                    lane_rounds += ends.peek().map_or(0, |_| passes);
                    ends.filter(is_remote).for_each(|end| connected[end.peer] = true);
                    for send in &round.sends {
                        let (messages, bytes) =
                            traffic(send.span.whole_bytes(&table), stage.repeat);
                        cost.messages = cost.messages.saturating_add(messages);
                        if is_remote(send) {
                            cost.network_messages = cost.network_messages.saturating_add(messages);
                            cost.network_bytes = cost.network_bytes.saturating_add(bytes);
                            *leaving_node = leaving_node.saturating_add(bytes);
                        }
                    }
                }
            }
            cost.rounds = cost.rounds.max(lane_rounds);
        }
        cost.network_peers = cost.network_peers.max(connected.iter().filter(|&&it| it).count());
    }
}

/// The messages and bytes of one send step over all passes.
fn traffic(span_bytes: usize, repeat: Repeat) -> (usize, usize) {
    match repeat {
        Repeat::Once => (1, span_bytes),
        Repeat::Shifted { times, .. } => (times, span_bytes.saturating_mul(times)),
        Repeat::Windowed { bytes } => (span_bytes.div_ceil(bytes).max(1), span_bytes),
    }
}
