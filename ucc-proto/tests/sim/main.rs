//! Drives endpoints through a simulated network, with no process, thread or clock.
//!
//! A seed decides everything. `UCC_TEST_SIM_SEEDS=17..18` chooses the seeds.

mod simulation;

use std::collections::BTreeSet;
use std::ops::Range;

use simulation::{Dice, run};

/// What the default seeds must reach, so that the simulation cannot lose a case unnoticed.
const CASES: &str = "full queue, partial packet, queued packet, credit refused, mapped, read, \
    failed read, get, failed get, cancelled get, push, recalled, revoked, short send, short recv, \
    eager recv, withheld, accepted descriptor, fragments, get to device, unexpected, mismatch, \
    aborted, lost, at most, from any";

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("UCC_TEST_SIM_SEEDS").ok()?;
    let parsed = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    Some(parsed.expect("UCC_TEST_SIM_SEEDS is a range such as 0..100"))
}

fn run_seed(seed: u64) -> Vec<&'static str> {
    std::panic::catch_unwind(|| run(Dice::new(seed, &[]))).unwrap_or_else(|_| {
        panic!("repeat this failure with UCC_TEST_SIM_SEEDS={seed}..{}", seed + 1)
    })
}

#[test]
fn each_message_arrives_once_or_its_team_fails() {
    let seen: BTreeSet<_> = chosen_seeds().unwrap_or(0..1500).flat_map(run_seed).collect();
    if chosen_seeds().is_none() {
        assert_eq!(seen, CASES.split(", ").collect());
    }
}

#[test]
fn a_seed_gives_the_same_run_again() {
    (0..20).for_each(|seed| assert_eq!(run_seed(seed), run_seed(seed)));
}
