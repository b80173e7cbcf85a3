//! What the defaults cost on large teams.

use ucc_cl_hier::scale::{Job, cluster};
use ucc_plan::Collective::{self, *};
use ucc_plan::verify::Scenario;
use ucc_plan::{Algorithm, Params, Topology};

fn named(collective: Collective, name: &str) -> &'static Algorithm {
    let mut all = ucc_plan::algorithms().iter().chain(ucc_cl_hier::algorithms());
    all.find(|known| known.collective == collective && known.name == name).unwrap()
}

#[test]
fn costs_match_a_count_by_hand() {
    let cost = Job::new(Alltoallv, 100, 3, 2).cost(named(Alltoallv, "direct"), &Params::default());
    assert_eq!((cost.rounds, cost.messages, cost.network_messages), (1, 30, 24));
    assert_eq!((cost.network_bytes, cost.busiest_node_bytes, cost.network_peers), (2400, 800, 4));

    let params = Params { fragment_bytes: Some(400), ..Params::default() };
    let cost = Job::new(Allreduce, 1000, 2, 2).cost(named(Allreduce, "ring"), &params);
    assert_eq!((cost.rounds, cost.messages, cost.network_bytes), (3 * 6, 3 * 6 * 4, 2 * 1500));
    let cost = Job::new(Bcast, 1000, 2, 2).cost(named(Bcast, "direct"), &params);
    assert_eq!((cost.rounds, cost.messages, cost.network_bytes), (3, 9, 2000));
}

#[test]
fn two_nodes_of_four_move_each_byte_across_once() {
    for bytes in [8, 100_003, 64 << 20] {
        for (collective, blocks) in [
            (Allreduce, 1),
            (Bcast, 1),
            (Reduce, 1),
            (Allgather, 4),
            (Allgatherv, 4),
            (ReduceScatter, 4),
        ] {
            let job = Job::new(collective, bytes, 2, 4);
            let cost = job.cost(job.default_algorithm(), &Params::default());
            assert_eq!(cost.busiest_node_bytes, blocks * bytes, "{collective}");
        }
    }
}

#[test]
fn short_calls_take_logarithmic_rounds_at_4096_ranks() {
    for (nodes, ranks_per_node) in [(4096, 1), (512, 8), (32, 128), (1, 4096), (585, 7)] {
        for collective in Collective::ALL {
            let job = Job::new(collective, 8, nodes, ranks_per_node);
            let (algorithm, size) = (job.default_algorithm(), job.topology.size());
            let ranks = (0..10).chain((10..size).step_by(509)).chain([size / 2, size - 1]);
            let cost = job.cost_of_ranks(algorithm, &Params::default(), ranks);
            assert!(cost.rounds <= 12, "{algorithm:?} on {nodes} nodes: {cost:?}");
            if !collective.is_vector() {
                assert!(cost.network_peers <= 64, "{algorithm:?} on {nodes} nodes: {cost:?}");
            }
        }
    }
}

/// A rank of a chain has few rounds too, so this also bounds the longest chain of messages.
fn verify_logarithmic(topology: Topology, algorithms: &[(Collective, &str)]) {
    for &(collective, name) in algorithms {
        let scenario = Scenario::new(collective, topology.clone()).count(3).root(777);
        let plans = scenario.plans(named(collective, name), &Params::default());
        let report = scenario.verify(&plans).unwrap_or_else(|fault| panic!("{name}: {fault}"));
        let trees = if name == "dbt" { 2 } else { 1 };
        assert!(report.depth <= 10 * trees + 2, "{collective} {name}: {report:?}");
    }
}

#[test]
fn logarithmic_flat_algorithms_pass_at_1024_ranks() {
    let algorithms = ucc_plan::algorithms().iter().filter(|algorithm| {
        let linear =
            ["direct", "two_shot", "ring", "pairwise", "batched"].contains(&algorithm.name);
        !linear && !matches!(algorithm.collective, Allgatherv | Alltoall)
    });
    let names: Vec<_> =
        algorithms.map(|algorithm| (algorithm.collective, algorithm.name)).collect();
    assert!(names.len() >= 18);
    verify_logarithmic(cluster(1024, 1), &names);
}

#[test]
fn algorithms_that_move_a_million_blocks_pass_at_1024_ranks() {
    verify_logarithmic(cluster(1024, 1), &[(Alltoall, "bruck"), (Allgatherv, "bruck")]);
}

#[test]
fn logarithmic_hierarchical_algorithms_pass_at_1024_ranks() {
    let mut names = vec![(Allreduce, "rab"), (Allreduce, "split_rail"), (Allgather, "gab")];
    names.extend([Barrier, Bcast, Fanin, Fanout, Reduce].map(|collective| (collective, "2step")));
    verify_logarithmic(cluster(128, 8), &names);
    verify_logarithmic(Topology::new((0..1024).map(|rank| rank / 10)), &names);
}
