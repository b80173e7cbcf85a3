//! Algorithms that claim the rank order keep it, and calls that need it get one of them.

use ucc_plan::Accumulation::{Reproducible, RoundOnce};
use ucc_plan::verify::{FaultKind, Scenario, sweep_reproducible};
use ucc_plan::{Algorithm, Collective, Params, Topology, algorithms};

fn prove_all(topology: &Topology, variants: usize) {
    let claiming = algorithms().iter().filter(|algorithm| algorithm.keeps_rank_order);
    assert_eq!(claiming.clone().count(), 8);
    for (index, algorithm) in claiming.enumerate() {
        let first = topology.size() * variants + index;
        sweep_reproducible(algorithm, topology, first..first + variants)
            .unwrap_or_else(|fault| panic!("{fault}"));
    }
}

#[test]
fn the_order_holds_at_1_to_64_ranks() {
    for size in 1..=64 {
        prove_all(&Topology::new(vec![0; size]), if size <= 12 { 28 } else { 3 });
    }
}

#[test]
fn the_order_holds_on_uneven_and_interleaved_nodes() {
    let layouts: [fn(u64, u64) -> u64; 5] = [
        |rank, size| rank / (2 + size % 7),
        |rank, size| rank % (2 + size % 9),
        |rank, size| u64::from(rank == size / 3),
        |rank, _| (rank + 3).ilog2().into(),
        |rank, size| (rank * rank + rank / 3) % (3 + size % 5),
    ];
    for size in 2..=64 {
        for (index, node_of) in layouts.into_iter().enumerate() {
            let topology = Topology::new((0..size).map(|rank| node_of(rank, size)));
            // The large teams take the layouts in turn.
            if size <= 16 || index as u64 == size % 5 {
                prove_all(&topology, 3);
            }
        }
    }
}

#[test]
fn the_others_would_fail_the_proof() {
    let is_other = |it: &&Algorithm| it.collective.reduces() && !it.keeps_rank_order;
    for algorithm in algorithms().iter().filter(is_other) {
        let scenario = Scenario::new(algorithm.collective, Topology::new(0..9)).count(90);
        let plans = scenario.plans(algorithm, &Params::default());
        let scenario = scenario.accumulation(Reproducible);
        assert!(!scenario.suits(algorithm));
        assert_eq!(scenario.verify(&plans).unwrap_err().kind, FaultKind::NotInRankOrder);
    }
}

#[test]
fn every_call_that_needs_the_order_has_one_default_that_keeps_it() {
    let sizes = [1, 2, 5, 32, 33, 300].into_iter();
    let topologies = sizes.flat_map(|n| [Topology::new(vec![0; n]), Topology::new(0..n as u64)]);
    for mut topology in topologies {
        for collective in Collective::ALL.into_iter().filter(|it| it.reduces()) {
            for (turn, bytes) in (0..48).map(|bits| (1 << bits) - 1).enumerate() {
                (topology.oversubscribed, topology.accelerated) = (turn % 2 == 1, turn % 3 == 2);
                let accumulation = [RoundOnce, Reproducible][turn / 6 % 2];
                let call = Scenario::new(collective, topology.clone()).accumulation(accumulation);
                let score = |it: &Algorithm| it.default_score(bytes, &call.shape(0), &topology);
                let mut ranked = Vec::from_iter(algorithms());
                ranked.sort_by_key(|it| std::cmp::Reverse(score(it)));
                let is_clear = score(ranked[0]) > score(ranked[1]);
                assert!(is_clear && ranked[0].keeps_rank_order, "{bytes} bytes of {call:?}");
            }
        }
    }
}
