//! Every flat algorithm passes the verifier, and the defaults have the form that transports want.

use ucc_plan::Collective::{self, *};
use ucc_plan::verify::{Scenario, sweep};
use ucc_plan::{Algorithm, BlockTable, Params, Plan, Topology, algorithms, default_algorithm};

fn node(size: usize) -> Topology {
    Topology::new(vec![0; size])
}

fn sweep_all(sizes: impl Iterator<Item = usize>, variants: usize) {
    for size in sizes {
        for (index, algorithm) in algorithms().iter().enumerate() {
            let first = size * variants + index;
            sweep(algorithm, &node(size), first..first + variants)
                .unwrap_or_else(|fault| panic!("{fault}"));
        }
    }
}

fn verified(scenario: &Scenario, algorithm: &Algorithm, params: &Params) -> Vec<Plan> {
    let plans = scenario.plans(algorithm, params);
    if let Err(fault) = scenario.verify(&plans) {
        panic!("{} {}: {fault}\n{params:?}\n{scenario:?}", algorithm.collective, algorithm.name);
    }
    plans
}

fn default_plans(scenario: Scenario, topology: &Topology, bytes: usize) -> Vec<Plan> {
    let algorithm = default_algorithm(algorithms(), bytes, &scenario.shape(0), topology).unwrap();
    verified(&scenario, algorithm, &Params::default())
}

fn rounds(plan: &Plan) -> usize {
    plan.lanes.iter().flat_map(|lane| &lane.stages).map(|stage| stage.rounds.len()).sum()
}

#[test]
fn all_pass_at_1_to_12_ranks() {
    sweep_all(1..=12, 140);
}

#[test]
fn all_pass_at_13_to_32_ranks() {
    sweep_all(13..=32, 14);
}

#[test]
fn all_pass_at_33_to_64_ranks() {
    sweep_all(33..=64, 3);
}

#[test]
fn reductions_pass_with_every_radix_at_15_and_28_ranks() {
    for algorithm in algorithms().iter().filter(|algorithm| algorithm.collective.reduces()) {
        for (size, radix) in [15, 28].into_iter().flat_map(|n| (2..=n).map(move |k| (n, k))) {
            let scenario =
                Scenario::new(algorithm.collective, node(size)).count(1000).root(radix - 1);
            verified(&scenario, algorithm, &Params { radix: Some(radix), ..Params::default() });
        }
    }
}

#[test]
fn counts_pass_beyond_32_bits() {
    let params = Params { fragment_bytes: Some(1 << 30), ..Params::default() };
    for algorithm in algorithms() {
        for in_place in [false, true] {
            let scenario = Scenario::new(algorithm.collective, node(5)).count((1 << 32) + 17);
            verified(&scenario.root(3).in_place(|_| in_place), algorithm, &params);
        }
    }
}

#[test]
fn default_fragments_pass() {
    for algorithm in algorithms() {
        for (topology, in_place) in [(node(2), true), (node(3), false), (Topology::new(0..7), true)]
        {
            let scenario = Scenario::new(algorithm.collective, topology).count((1 << 20) + 3);
            verified(&scenario.root(1).in_place(|_| in_place), algorithm, &Params::default());
        }
    }
}

#[test]
fn a_thousand_fragments_pass() {
    let params =
        Params { fragment_bytes: Some(4096), pipeline_depth: Some(2), ..Params::default() };
    let scenario = Scenario::new(Allreduce, node(4)).count((1 << 20) + 3);
    for algorithm in algorithms().iter().filter(|algorithm| scenario.suits(algorithm)) {
        verified(&scenario, algorithm, &params);
    }
}

#[test]
fn neither_scratch_nor_plan_grows_with_the_count() {
    for (algorithm, in_place) in algorithms().iter().flat_map(|a| [(a, false), (a, true)]) {
        let scenario = Scenario::new(algorithm.collective, node(11)).count((1 << 40) + 1);
        for plan in scenario.in_place(|_| in_place).plans(algorithm, &Params::default()) {
            assert!(plan.scratch_bytes <= 4 << 20, "{algorithm:?}: {}", plan.scratch_bytes);
            assert!(rounds(&plan) <= 64, "{algorithm:?}: {} rounds", rounds(&plan));
        }
    }
}

#[test]
fn placement_changes_no_message_where_ranks_may_differ() {
    let sends = |plan: &Plan| {
        let rounds =
            plan.lanes.iter().flat_map(|lane| &lane.stages).flat_map(|stage| &stage.rounds);
        rounds.flat_map(|round| &round.sends).map(|send| (send.peer, send.tag)).collect::<Vec<_>>()
    };
    let must_agree = [Allreduce, Alltoall, Alltoallv];
    for algorithm in algorithms().iter().filter(|a| !must_agree.contains(&a.collective)) {
        let [apart, in_place] = [false, true].map(|in_place| {
            let scenario = Scenario::new(algorithm.collective, node(6)).count(9);
            scenario.in_place(|_| in_place).plans(algorithm, &Params::default())
        });
        assert!(apart.iter().map(sends).eq(in_place.iter().map(sends)), "{algorithm:?}");
    }
}

#[test]
fn every_call_has_one_default() {
    let topologies =
        [1, 2, 5, 32, 33, 300].into_iter().flat_map(|n| [node(n), Topology::new(0..n as u64)]);
    for (mut topology, collective) in
        topologies.flat_map(|t| Collective::ALL.map(|c| (t.clone(), c)))
    {
        let shape = Scenario::new(collective, topology.clone()).shape(0);
        for (turn, bytes) in (0..48).map(|bits| (1 << bits) - 1).chain([usize::MAX]).enumerate() {
            (topology.oversubscribed, topology.accelerated) = (turn % 2 == 1, turn % 3 == 2);
            let mut scores: Vec<_> =
                algorithms().iter().map(|a| a.default_score(bytes, &shape, &topology)).collect();
            scores.sort_unstable_by(|a, b| b.cmp(a));
            assert!(scores[0] > scores[1], "{collective} of {bytes} bytes on {topology:?}");
        }
    }
}

#[test]
fn names_and_numbers_are_unique_and_follow_ucc() {
    for (index, first) in algorithms().iter().enumerate() {
        for second in algorithms()[..index].iter().filter(|a| a.collective == first.collective) {
            assert!(!second.answers_to(first.name) && !first.answers_to(second.name));
            assert!(first.ucc_number.is_none() || first.ucc_number != second.ucc_number);
        }
    }
    for (collective, number, name) in [
        (Allgather, 0, "knomial"),
        (Allgather, 5, "LINEAR"),
        (Allgatherv, 0, "ring"),
        (Allreduce, 1, "sra_knomial"),
        (Allreduce, 4, "ring"),
        (Alltoall, 1, "bruck"),
        (Bcast, 1, "sag_knomial"),
        (Reduce, 2, "srg"),
        (Scatterv, 0, "linear"),
    ] {
        let mut known = algorithms().iter().filter(|a| a.collective == collective);
        assert!(known.find(|a| a.ucc_number == Some(number)).unwrap().answers_to(name));
    }
}

#[test]
fn alltoall_on_a_gpu_node_is_one_batch_and_two_in_place() {
    for (size, collective) in [2, 8, 72].into_iter().flat_map(|n| [(n, Alltoall), (n, Alltoallv)]) {
        let mut topology = node(size);
        topology.accelerated = true;
        for (count, in_place) in [(1, false), (1 << 30, false), (1 << 10, true)] {
            let scenario = Scenario::new(collective, topology.clone()).count(count);
            for plan in default_plans(scenario.in_place(|_| in_place), &topology, count * size) {
                assert_eq!((plan.lanes.len(), rounds(&plan)), (1, 1 + usize::from(in_place)));
            }
        }
    }
}

#[test]
fn allreduce_fragments_follow_the_cache_unless_rounds_are_dear() {
    let passes = |adjust: fn(&mut Topology)| {
        let mut topology = node(4);
        adjust(&mut topology);
        let scenario = Scenario::new(Allreduce, topology.clone()).count(4 << 20);
        default_plans(scenario, &topology, 16 << 20)[0].lanes[0].stages[0]
            .passes(&BlockTable::default())
    };
    assert_eq!(passes(|topology| topology.cache_bytes = 512 << 10), 16);
    assert_eq!(passes(|topology| topology.cache_bytes = 1 << 20), 8);
    assert_eq!(passes(|topology| topology.oversubscribed = true), 4);
    assert_eq!(passes(|topology| topology.accelerated = true), 1);
}

#[test]
fn no_rank_of_a_double_tree_sends_more_than_the_vector() {
    let dbt = algorithms().iter().find(|a| a.collective == Bcast && a.name == "dbt").unwrap();
    for size in 1..=64 {
        for plan in Scenario::new(Bcast, node(size)).count(100).plans(dbt, &Params::default()) {
            let stages = plan.lanes.iter().flat_map(|lane| &lane.stages);
            let sends = stages.flat_map(|stage| &stage.rounds).flat_map(|round| &round.sends);
            assert!(sends.map(|send| send.span.bytes()).sum::<usize>() <= 100, "{size} ranks");
        }
    }
}

#[test]
fn on_a_gpu_node_the_choice_ignores_the_processors_cache() {
    let choose = |bytes: usize, cache_bytes| {
        let mut topology = node(8);
        (topology.accelerated, topology.cache_bytes) = (true, cache_bytes);
        let scenario = Scenario::new(Allreduce, topology.clone()).count(bytes / 4);
        let plan = &default_plans(scenario, &topology, bytes)[0];
        (rounds(plan), plan.lanes[0].stages[0].passes(&BlockTable::default()))
    };
    for cache_bytes in [256 << 10, 32 << 20] {
        let chosen = [128 << 10, 256 << 10, 256 << 20].map(|bytes| choose(bytes, cache_bytes));
        assert_eq!(chosen, [(1, 1), (2, 1), (2, 1)]);
    }
}

#[test]
fn no_rank_sends_more_than_the_vector_of_a_long_bcast_on_a_gpu_node() {
    for size in 4..=40 {
        let mut topology = node(size);
        topology.accelerated = true;
        let scenario = Scenario::new(Bcast, topology.clone()).count(64 << 20);
        for plan in default_plans(scenario, &topology, 64 << 20) {
            let stages = plan.lanes.iter().flat_map(|lane| &lane.stages);
            let sends = stages.flat_map(|stage| &stage.rounds).flat_map(|round| &round.sends);
            assert!(sends.map(|send| send.span.bytes()).sum::<usize>() <= 64 << 20, "{size} ranks");
        }
    }
}
