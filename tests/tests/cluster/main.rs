//! Jobs on several nodes, over real UCX and TCP.
//!
//! `UCC_TEST_UCX_PREFIX` names the UCX to test. Without it, `UCC_TL_UCP_LIBRARY` or the loader does.

mod backlog;
mod collectives;
mod devices;
mod faults;
mod links;
mod set_up;
mod shortage;
mod shrink;
mod spared;

use std::time::Duration;

use ucc::transport::Counters;
use ucc::{Allreduce, Collective, Context, Op};
use ucc_tests::{Case, Ranks};

/// Counts of 4-byte elements that go by rendezvous, in one piece and in several.
const LARGE: usize = 300_001;
const HUGE: usize = 3_300_001;

/// Makes a job's ranks use TCP on loopback wherever they use UCX.
fn over_tcp(job: Ranks) -> Ranks {
    with_its_ucx(job.env("UCX_TLS", "tcp"))
}

/// Gives a job the UCX under test, and loopback as its only network.
fn with_its_ucx(job: Ranks) -> Ranks {
    let job = job.env("UCX_NET_DEVICES", "lo").watchdog(Duration::from_secs(60));
    match std::env::var("UCC_TEST_UCX_PREFIX") {
        Ok(prefix) if !prefix.is_empty() => job.env("UCC_TL_UCP_LIBRARY", prefix),
        _ => job,
    }
}

/// A job with a rank on each of these pretended nodes.
fn on_nodes(nodes: &[usize]) -> Ranks {
    over_tcp(Ranks::on_nodes(nodes))
}

/// The ways in which large messages go, as variables for [`with`].
const PULLED: &[(&str, &str)] = &[];
const ZERO_COPY: &[(&str, &str)] = &[("UCC_TL_UCP_ZERO_COPY", "y")];
/// As on EFA.
const NO_PEER_FAILURE: &[(&str, &str)] =
    &[("UCC_TL_UCP_ZERO_COPY", "y"), ("UCC_TL_UCP_PEER_FAILURE", "n")];
/// The receiver reads the sender's memory without its help, as by RDMA.
const SHARED_MEMORY: &[(&str, &str)] =
    &[("UCC_TLS", "ucp"), ("UCC_NODE_ID", "0"), ("UCX_TLS", "sm,self")];

fn with(way: &[(&str, &str)], job: Ranks) -> Ranks {
    way.iter().fold(job, |job, (name, value)| job.env(name, value))
}

fn path_count(context: &Context, path: &str) -> u64 {
    context.path_counters().into_iter().find(|(name, _)| name == path).unwrap().1
}

/// Makes large calls until they go from buffer to buffer, which needs an endpoint to be connected.
fn connect_for_zero_copy(context: &Context) -> ucc::Result<()> {
    let (world, mut is_connected) = (context.world(), [0]);
    while is_connected == [0] {
        let before = path_count(context, "ucp.pull");
        Case::new(Collective::Alltoall, 40_000).check(world)?;
        is_connected = [u8::from(path_count(context, "ucp.pull") == before)];
        world.run(Allreduce::in_place(&mut is_connected, Op::Min))?;
    }
    assert!(path_count(context, "ucp.zero_copy") > 0);
    Ok(())
}

fn carried_by(context: &Context, transport: &str) -> Option<Counters> {
    context
        .counters()
        .into_iter()
        .find(|(name, _)| *name == transport)
        .map(|(_, counters)| counters)
}

/// Neither this library nor UCX has had anything to warn of.
fn assert_silent(outputs: &[String]) {
    for output in outputs {
        assert!(
            !["WARN", "ERROR"].iter().any(|word| output.to_uppercase().contains(word)),
            "{output}"
        );
    }
}
