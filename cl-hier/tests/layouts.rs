//! Hierarchical plans pass the verifier on irregular layouts, and are chosen where they win.

use ucc_cl_hier::algorithms;
use ucc_cl_hier::scale::Job;
use ucc_plan::Collective::{self, *};
use ucc_plan::verify::{Scenario, sweep};
use ucc_plan::{Algorithm, Params, Topology};

fn sweep_all(topology: &Topology, variants: std::ops::Range<usize>) {
    for algorithm in algorithms() {
        sweep(algorithm, topology, variants.clone()).unwrap_or_else(|fault| panic!("{fault}"));
    }
}

fn verify(scenario: &Scenario, algorithm: &Algorithm, params: &Params) {
    if let Err(fault) = scenario.verify(&scenario.plans(algorithm, params)) {
        panic!("{} {}: {fault}\n{scenario:?}", algorithm.collective, algorithm.name);
    }
}

/// Every way to put `size` ranks on nodes.
fn all_layouts(size: usize) -> Vec<Vec<u64>> {
    let extend = |layout: Vec<u64>| {
        let new_node = layout.iter().max().map_or(0, |last| last + 1);
        (0..=new_node).map(move |node| [&layout[..], &[node]].concat())
    };
    (0..size).fold(vec![Vec::new()], |layouts, _| layouts.into_iter().flat_map(extend).collect())
}

#[test]
fn all_pass_on_every_layout_of_up_to_7_ranks() {
    let layouts: Vec<_> = (2..=7).flat_map(all_layouts).collect();
    assert_eq!(layouts.len(), 2 + 5 + 15 + 52 + 203 + 877);
    for (index, layout) in layouts.into_iter().enumerate() {
        sweep_all(&Topology::new(layout), 4 * index..4 * index + 4);
    }
}

#[test]
fn all_pass_on_larger_uneven_and_interleaved_layouts() {
    for size in 8..=64_u64 {
        let node_of: [fn(u64, u64) -> u64; 5] = [
            |rank, size| rank / (2 + size % 7),
            |rank, size| rank % (2 + size % 9),
            |rank, size| u64::from(rank == size / 3),
            |rank, _| (rank + 3).ilog2().into(),
            |rank, size| (rank * rank + rank / 3) % (3 + size % 5),
        ];
        for (index, node_of) in node_of.into_iter().enumerate() {
            let variant = size as usize * 6 + index;
            let topology = Topology::new((0..size).map(|rank| node_of(rank, size)));
            sweep_all(&topology, variant..variant + 1);
        }
    }
}

#[test]
fn layouts_that_users_reported_pass_from_every_root() {
    for layout in [&[0, 0, 0, 1][..], &[0, 1, 0, 1, 2], &[0, 1, 2], &[0, 1, 2, 0, 1, 2, 2]] {
        let topology = Topology::new(layout.iter().copied());
        for (algorithm, root) in
            algorithms().iter().flat_map(|a| (0..layout.len()).map(move |r| (a, r)))
        {
            for (count, in_place) in
                [1, 7, 65_537, 700_001].into_iter().flat_map(|c| [(c, false), (c, true)])
            {
                let scenario = Scenario::new(algorithm.collective, topology.clone());
                let scenario = scenario.count(count).root(root).in_place(|_| in_place);
                verify(&scenario, algorithm, &Params::default());
            }
        }
    }
}

#[test]
fn counts_pass_beyond_32_bits() {
    let params = Params { fragment_bytes: Some(1 << 30), ..Params::default() };
    for algorithm in algorithms() {
        let scenario = Scenario::new(algorithm.collective, Topology::new([0, 1, 0, 1, 1]));
        verify(&scenario.count((1 << 32) + 17), algorithm, &params);
    }
}

#[test]
fn long_vectors_are_pipelined_in_bounded_scratch() {
    for algorithm in algorithms().iter().filter(|algorithm| algorithm.collective.moves_data()) {
        let job = Job::new(algorithm.collective, (1 << 36) + 1, 5, 4);
        let cost = job.cost(algorithm, &Params::default());
        assert!(cost.scratch_bytes <= 16 << 20, "{algorithm:?}: {cost:?}");
        assert!(cost.rounds > 1000 || algorithm.name == "node_split", "{algorithm:?}: {cost:?}");
    }
}

#[test]
fn defaults_are_hierarchical_only_where_nodes_are_shared() {
    for collective in Collective::ALL {
        for (nodes, ranks_per_node) in [(1, 8), (8, 1), (2, 4)] {
            for bytes in [0, 8, 1 << 24] {
                let chosen = Job::new(collective, bytes, nodes, ranks_per_node).default_algorithm();
                let hierarchical = algorithms().iter().any(|known| std::ptr::eq(known, chosen));
                let has_one = !matches!(collective, Gather | Gatherv | Scatter | Scatterv);
                assert_eq!(hierarchical, has_one && nodes == 2, "{chosen:?}");
            }
        }
    }
    assert_eq!(Job::new(Allreduce, 8, 2, 4).default_algorithm().name, "rab");
    assert_eq!(Job::new(Allreduce, 1 << 20, 2, 4).default_algorithm().name, "split_rail");
}

#[test]
fn names_differ_from_the_flat_ones() {
    for algorithm in algorithms() {
        let all = ucc_plan::algorithms().iter().chain(algorithms());
        let namesakes = all.filter(|other| {
            other.collective == algorithm.collective && other.answers_to(algorithm.name)
        });
        assert_eq!(namesakes.count(), 1, "{algorithm:?}");
    }
}

#[test]
fn the_nodes_part_of_an_alltoall_is_one_batch() {
    for collective in [Alltoall, Alltoallv] {
        let mut job = Job::new(collective, 1 << 20, 9, 8);
        job.topology.accelerated = true;
        let plan = job.plan(job.default_algorithm(), &Params::default(), 11);
        let [round] = &plan.lanes[1].stages[0].rounds[..] else { panic!("{plan:?}") };
        let peers: Vec<_> = round.sends.iter().map(|send| send.peer).collect();
        assert_eq!(peers, [12, 13, 14, 15, 8, 9, 10]);
    }
}

#[test]
fn alltoall_offsets_do_not_wrap_at_720_ranks() {
    let job = Job::new(Alltoall, 4 << 22, 90, 8);
    let plan = job.plan(job.default_algorithm(), &Params::default(), 3);
    let rounds = plan.lanes.iter().flat_map(|lane| &lane.stages).flat_map(|stage| &stage.rounds);
    let sends: Vec<_> = rounds.flat_map(|round| &round.sends).collect();
    assert_eq!(sends.len(), 719);
    assert!(sends.iter().all(|send| send.span.fixed_extent().unwrap().offset == send.peer << 24));
}
