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

use std::time::Duration;

use ucc::Context;
use ucc::transport::Counters;
use ucc_tests::Ranks;

/// Counts of 4-byte elements that go by rendezvous, in one piece and in several.
const LARGE: usize = 300_001;
const HUGE: usize = 3_300_001;

/// Makes a job's ranks use TCP on loopback wherever they use UCX.
fn over_tcp(job: Ranks) -> Ranks {
    let job =
        job.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo").watchdog(Duration::from_secs(60));
    match std::env::var("UCC_TEST_UCX_PREFIX") {
        Ok(prefix) if !prefix.is_empty() => job.env("UCC_TL_UCP_LIBRARY", prefix),
        _ => job,
    }
}

/// A job with a rank on each of these pretended nodes.
fn on_nodes(nodes: &[usize]) -> Ranks {
    over_tcp(Ranks::on_nodes(nodes))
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
