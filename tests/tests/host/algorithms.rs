//! Every algorithm of the registry, on real processes, against the reference.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use ucc::{Allgather, Collective, Datatype};
use ucc_tests::{Case, Ranks, configured, datagram_transport, force_each, force_each_with};

#[test]
fn every_flat_algorithm_at_every_team_size_and_radix() {
    for size in [2, 3, 4, 5, 7, 8] {
        Ranks::new(size).run_bare(|_| {
            let cases = Vec::from_iter(Case::all(&[0, 1, 7, 1500]));
            for radix in ["auto", "2", "3", "5"] {
                let window = if radix == "auto" { radix } else { "2" };
                let settings = [
                    ("UCC_TL_SHM_KN_RADIX", radix),
                    ("UCC_TL_SHM_ALLGATHER_BATCHED_NUM_POSTS", window),
                    ("UCC_TL_SHM_ALLTOALL_PAIRWISE_NUM_POSTS", window),
                    ("UCC_TL_SHM_ALLTOALLV_PAIRWISE_NUM_POSTS", window),
                ];
                assert_eq!(force_each("basic", &settings, &cases)?, [""; 0]);
            }
            Ok(())
        });
    }
}

#[test]
fn every_flat_algorithm_with_long_messages() {
    Ranks::new(3).run_bare(|_| {
        assert_eq!(force_each("basic", &[], &Vec::from_iter(Case::all(&[100_003])))?, [""; 0]);
        Ok(())
    });
}

#[test]
fn every_flat_algorithm_with_random_calls() {
    Ranks::new(6).run_bare(|_| {
        let types = [Datatype::Uint8, Datatype::Int16, Datatype::Uint32, Datatype::Int64];
        let counts = prop_oneof![3 => 0..40usize, 1 => 0..5000usize];
        let collectives = prop::sample::select(Collective::ALL.to_vec());
        let parts = (collectives, counts, 0..4usize, 0..6usize, any::<(bool, u64)>());
        let strategy = parts.prop_map(|(collective, count, index, root, (in_place, seed))| Case {
            collective,
            count,
            datatype: types[index],
            root,
            in_place,
            seed,
        });
        // The fixed seed gives every rank the same calls.
        let mut runner = TestRunner::deterministic();
        let cases = (0..400).map(|_| strategy.new_tree(&mut runner).unwrap().current());
        assert_eq!(force_each("basic", &[], &Vec::from_iter(cases))?, [""; 0]);
        Ok(())
    });
}

#[test]
fn every_hierarchical_algorithm_on_irregular_nodes() {
    for nodes in [&[0, 0, 1, 1][..], &[0, 0, 0, 1], &[0, 1, 0, 1, 2], &[0, 1, 2]] {
        Ranks::on_nodes(nodes).env("UCC_CLS", "basic,hier").run_bare(|_| {
            let from = |root| Case { root, ..Case::new(Collective::Bcast, 7) };
            let cases = Case::all(&[1, 7, 65_537]).chain((0..nodes.len()).map(from));
            let joined = |builder: ucc::ContextBuilder| builder.transport(datagram_transport());
            let unused = force_each_with("hier", &[], &Vec::from_iter(cases), joined)?;
            assert!(unused.is_empty() || nodes != [0, 0, 1, 1], "{unused:?}");
            Ok(())
        });
    }
}

#[test]
fn the_defaults_from_one_rank_up() {
    for size in [1, 2, 3, 4, 9] {
        Ranks::new(size).run(|context| {
            let counts = [0, 1, 1000, if size < 9 { 70_001 } else { 3001 }];
            Case::all(&counts).try_for_each(|case| case.check(context.world()).map(drop))
        });
    }
}

#[test]
fn the_defaults_with_threads_as_ranks() {
    Ranks::new(4).run_threads(|context| {
        Case::all(&[0, 5, 70_001]).try_for_each(|case| case.check(context.world()).map(drop))
    });
}

#[test]
fn the_higher_score_owns_a_boundary() {
    let rules = "allreduce:0-4k:90:@ring#allreduce:4k-inf:80:@knomial";
    Ranks::new(2).env("UCC_TL_SHM_TUNE", rules).run(|context| {
        for (count, expected) in [(4095, "ring"), (4096, "ring"), (4097, "knomial")] {
            let case =
                Case { datatype: Datatype::Uint8, ..Case::new(Collective::Allreduce, count) };
            assert_eq!(case.check(context.world())?.algorithm, expected, "{count} bytes");
        }
        Ok(())
    });
}

#[test]
fn a_bad_setting_is_named_and_an_idle_one_does_no_harm() {
    Ranks::new(2).run_bare(|_| {
        let radix = "UCC_TL_UCP_ALLREDUCE_KN_RADIX";
        let error = configured(&[(radix, ":")])?.build().unwrap_err();
        assert!(error.to_string().contains(radix), "{error}");
        let context = configured(&[("UCC_TL_UCP_NPOLLS", "0")])?.build()?;
        Case::new(Collective::ReduceScatter, 100).check(context.world()).map(drop)
    });
}

#[test]
#[ignore = "needs 10 GiB of memory"]
fn counts_beyond_32_bits() {
    const COUNT: usize = (1 << 32) + 4099;
    const MARKS: [usize; 5] = [0, (1 << 31) - 1, 1 << 31, 1 << 32, COUNT - 1];
    Ranks::new(2).watchdog(std::time::Duration::from_secs(600)).run(|context| {
        let world = context.world();
        let mut data = vec![0u8; COUNT + 1];
        if world.rank() == 0 {
            MARKS.iter().zip(1..).for_each(|(&index, mark)| data[index] = mark);
        }
        world.run(ucc::Bcast::new(&mut data[..COUNT], 0))?;
        assert_eq!((MARKS.map(|index| data[index]), data[COUNT]), ([1, 2, 3, 4, 5], 0));
        world.run(ucc::Reduce::in_place(&mut data[..COUNT], ucc::Op::Sum, 1))?;
        let mut last = [0; 2];
        world.run(Allgather::new([data[COUNT - 1]], &mut last))?;
        assert_eq!(last, [5, 10]);
        Ok(())
    });
}
