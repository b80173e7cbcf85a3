//! What UCX has to work with, and how this context uses it for each peer.

use ucc_base::Result;
use ucc_base::config::{Config, core};

use crate::buffer::HEADROOM;
use crate::settings::{PEER_FAILURE, ZERO_COPY};

/// The size of UCX's buffers for TCP, as this library sets it.
pub(crate) const TCP_SEGMENT_BYTES: usize = 256 << 10;

/// The kinds of transport that a context has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fabric {
    pub has_tcp: bool,
    pub has_rdma: bool,
    /// EFA's.
    pub has_srd: bool,
    pub has_shared_memory: bool,
    /// Cross-memory attach: `process_vm_readv`.
    pub has_cma: bool,
}

impl Fabric {
    /// From a context's resources, such as `tcp/eth0`.
    pub fn of(resources: &[String]) -> Self {
        let has = |starts: &[&str]| {
            resources.iter().any(|resource| starts.iter().any(|start| resource.starts_with(start)))
        };
        Self {
            has_tcp: has(&["tcp/"]),
            has_rdma: has(&["rc_", "dc_", "ud_", "srd/"]),
            has_srd: has(&["srd/"]),
            has_shared_memory: has(&["posix/", "sysv/"]),
            has_cma: has(&["cma/"]),
        }
    }
}

/// What the settings make of a fabric.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub fabric: Fabric,
    pub has_peer_failure: bool,
    /// Whether UCX reaches the processes of this machine through its shared memory.
    pub shares_memory: bool,
    zero_copy: Option<bool>,
}

/// How messages go to one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Route {
    /// The longest payload of a packet, and of a pulled fragment. Either fits one of UCX's
    /// segments, or it would be put together in a buffer of its own.
    pub packet_bytes: usize,
    pub fragment_bytes: usize,
    pub is_zero_copy: bool,
    pub is_shared_memory: bool,
    pub is_tcp: bool,
}

impl Policy {
    pub fn new(config: &Config, mut fabric: Fabric, is_set: impl Fn(&str) -> bool) -> Result<Self> {
        let has_peer_failure = config.get(&PEER_FAILURE)?.unwrap_or(!fabric.has_srd);
        // Where this library's own shared memory has failed, UCX's would fail too.
        let (all, basic) = (config.get(&core::TLS)?, config.get(&core::CL_BASIC_TLS)?);
        let is_preferred = !all.allows("shm") || !basic.allows("shm") && basic.allows("ucp");
        let serves_node = is_preferred && config.get(&core::ESTIMATED_NUM_PPN)? > 1;
        let is_asked_for = is_set("MM_ERROR_HANDLING") || !has_peer_failure && is_set("TLS");
        let shares_memory = fabric.has_shared_memory && (serves_node || is_asked_for);
        // By another scheme the sender may write to the receiver, which no lease can stop.
        fabric.has_cma &= !is_set("RNDV_SCHEME");
        Ok(Self { fabric, has_peer_failure, shares_memory, zero_copy: config.get(&ZERO_COPY)? })
    }

    /// Whether any peer's [route](Self::route) may be zero-copy.
    pub fn may_zero_copy(&self) -> bool {
        self.route(true, true).is_zero_copy || self.route(false, false).is_zero_copy
    }

    /// For a peer on this machine or another, whose memory this process may or may not read.
    pub fn route(&self, is_local: bool, is_readable: bool) -> Route {
        let Fabric { has_rdma, has_srd, has_cma, .. } = self.fabric;
        let is_shared_memory = is_local && self.shares_memory;
        let is_direct = if is_shared_memory { has_cma && is_readable } else { has_rdma };
        let (packet_bytes, fragment_bytes) = match (is_shared_memory, has_rdma, has_srd) {
            (false, false, _) => (64 << 10, TCP_SEGMENT_BYTES - 2 * HEADROOM),
            (false, _, true) => ((4 << 10) - 2 * HEADROOM, (4 << 10) - 2 * HEADROOM),
            _ => ((8 << 10) - HEADROOM, (8 << 10) - HEADROOM),
        };
        let is_zero_copy = self.zero_copy.unwrap_or(is_direct);
        let is_tcp = !is_shared_memory && !has_rdma;
        Route { packet_bytes, fragment_bytes, is_zero_copy, is_shared_memory, is_tcp }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(resources: &str, settings: &[(&str, &str)]) -> Policy {
        let mut config = Config::default();
        settings.iter().for_each(|(name, value)| _ = config.set(name, value));
        let fabric = Fabric::of(&Vec::from_iter(resources.split(' ').map(String::from)));
        Policy::new(&config, fabric, |_| false).unwrap()
    }

    #[test]
    fn each_fabric_keeps_its_fastest_way() {
        let efa = policy("tcp/eth0 srd/rdmap0:1 ud_verbs/rdmap0:1", &[]);
        assert!(!efa.has_peer_failure && efa.route(false, false).is_zero_copy);
        let infiniband = policy("tcp/ib0 rc_mlx5/mlx5_0:1 ud_mlx5/mlx5_0:1", &[]);
        assert!(infiniband.has_peer_failure && infiniband.route(false, false).is_zero_copy);

        let node = "tcp/eth0 posix/memory cma/memory";
        assert!(!policy(node, &[("ESTIMATED_NUM_PPN", "2")]).may_zero_copy());
        assert!(policy(node, &[("CL_BASIC_TLS", "ucp"), ("ESTIMATED_NUM_PPN", "2")]).shares_memory);
        let alone = policy(node, &[("TLS", "ucp"), ("ESTIMATED_NUM_PPN", "2")]);
        let ways = [(true, true), (true, false), (false, false)].map(|(is_local, is_readable)| {
            let route = alone.route(is_local, is_readable);
            (route.is_shared_memory, route.is_zero_copy)
        });
        assert_eq!(ways, [(true, true), (true, false), (false, false)]);
        let is_set = |name: &str| ["MM_ERROR_HANDLING", "RNDV_SCHEME"].contains(&name);
        let by_put = Policy::new(&Config::default(), alone.fabric, is_set).unwrap();
        assert!(by_put.shares_memory && !by_put.may_zero_copy());
    }
}
