//! Who is in a team, and what all its ranks know alike.

use ucc_plan::Topology;

use crate::{Error, Result};
use ucc_proto::transport::PeerId;

/// The outcome of one wire-up, or a part of it.
#[derive(Debug)]
pub struct TeamMembers {
    /// This rank.
    pub rank: usize,
    /// Each rank's context.
    pub peers: Vec<PeerId>,
    /// Equal for ranks that are threads of one process.
    pub processes: Vec<u64>,
    pub(crate) topology: Topology,
    pub(crate) routes: Routes,
}

/// The transports that the ranks agreed on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Routes {
    pub within_node: Option<&'static str>,
    /// For the pairs on a node that the first has failed.
    pub within_node_otherwise: Option<&'static str>,
    pub between_nodes: Option<&'static str>,
    pub device: Option<&'static str>,
    /// Whether each rank has a core, so that a receive may spin for its packet.
    pub may_spin: bool,
}

impl TeamMembers {
    /// A team of these ranks, in this order, or `None` if this rank is not among them.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Self>> {
        let size = self.peers.len();
        let mut is_listed = vec![false; size];
        for &rank in ranks {
            let problem = match is_listed.get_mut(rank) {
                None => format!("rank {rank} is not among the {size} to make a team from"),
                Some(true) => format!("rank {rank} is listed twice for a new team"),
                Some(listed) => {
                    *listed = true;
                    continue;
                }
            };
            return Err(Error::invalid(problem));
        }
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank) else { return Ok(None) };
        let mut topology =
            Topology::new(ranks.iter().map(|&rank| self.topology.node_of(rank) as u64));
        topology.oversubscribed = self.topology.oversubscribed;
        topology.accelerated = self.topology.accelerated;
        topology.cache_bytes = self.topology.cache_bytes;
        let peers = ranks.iter().map(|&rank| self.peers[rank]).collect();
        let processes = ranks.iter().map(|&rank| self.processes[rank]).collect();
        Ok(Some(Self { rank, peers, processes, topology, routes: self.routes }))
    }

    /// Whether `rank` may try to read this one's device memory in place.
    pub fn is_near(&self, rank: usize) -> bool {
        let shares_node = self.topology.node_of(rank) == self.topology.node_of(self.rank);
        rank == self.rank || self.routes.device.is_some() && shares_node
    }

    /// Whether `rank` is in this process.
    pub fn shares_process(&self, rank: usize) -> bool {
        self.processes[rank] == self.processes[self.rank]
    }

    /// A member's rank. Only errors need it.
    pub fn rank_of(&self, peer: PeerId) -> usize {
        self.peers.iter().position(|&member| member == peer).unwrap_or(self.rank)
    }

    /// The transports that carry this team's packets.
    pub fn packet_transports(&self) -> Vec<&'static str> {
        let nodes = self.topology.nodes().len();
        let within = [self.routes.within_node, self.routes.within_node_otherwise];
        let within = within.into_iter().flatten().filter(|_| nodes < self.peers.len());
        let between = self.routes.between_nodes.filter(|_| nodes > 1);
        let mut names: Vec<_> = within.chain(between).collect();
        names.dedup();
        if self.peers.len() == 1 {
            names.push("self");
        }
        names
    }

    /// Those, and the one for device memory.
    pub fn transports(&self) -> Vec<&'static str> {
        let mut names = self.packet_transports();
        names.extend(self.routes.device);
        names
    }
}
