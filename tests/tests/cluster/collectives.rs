//! Every collective and algorithm gives the reference's result.

use ucc::*;
use ucc_tests::{Case, Ranks, force_each};

use crate::{
    HUGE, LARGE, PULLED, SHARED_MEMORY, ZERO_COPY, assert_silent, carried_by,
    connect_for_zero_copy, on_nodes, over_tcp, with,
};

#[test]
#[ignore = "needs UCX"]
fn the_defaults_on_irregular_nodes() {
    for nodes in [&[0, 1][..], &[0, 0, 0, 1], &[0, 1, 0, 1, 2]] {
        let job = on_nodes(nodes).run(|context| {
            Case::all(&[0, 1000, if nodes.len() == 2 { 70_001 } else { 9001 }])
                .try_for_each(|case| case.check(context.world()).map(drop))
        });
        job.inspect(assert_silent);
    }
}

#[test]
#[ignore = "needs UCX"]
fn every_flat_algorithm() {
    for (nodes, counts) in [(&[0, 1, 2][..], &[1, 40_001][..]), (&[0, 1, 0, 2], &[0, 700])] {
        let job = on_nodes(nodes).env("UCC_CLS", "basic").run_bare(|_| {
            assert_eq!(force_each("basic", &[], &Vec::from_iter(Case::all(counts)))?, [""; 0]);
            Ok(())
        });
        job.inspect(assert_silent);
    }
}

#[test]
#[ignore = "needs UCX"]
fn every_hierarchical_algorithm_on_irregular_nodes() {
    for nodes in [&[0, 0, 1, 1][..], &[0, 0, 0, 1], &[0, 1, 0, 1, 2]] {
        let job = on_nodes(nodes).run_bare(|_| {
            let unused = force_each("hier", &[], &Vec::from_iter(Case::all(&[7, 35_001])))?;
            assert!(unused.is_empty() || nodes != [0, 0, 1, 1], "{unused:?}");
            Ok(())
        });
        job.inspect(assert_silent);
    }
}

#[test]
#[ignore = "needs UCX"]
fn threads_as_ranks_with_whatever_ucx_picks_on_one_machine() {
    let job = over_tcp(Ranks::new(3)).env("UCC_TLS", "ucp").env("UCX_TLS", "tcp,sm,self");
    let job = job.run_threads(|context| {
        Case::all(&[3, 35_001]).try_for_each(|case| case.check(context.world()).map(drop))
    });
    job.inspect(assert_silent);
}

#[test]
#[ignore = "needs UCX"]
fn sizes_on_both_sides_of_each_limit() {
    let others = [PULLED, ZERO_COPY, SHARED_MEMORY].map(|way| (way, "auto"));
    for (way, eager_max) in
        [(PULLED, "0"), (PULLED, "inf"), (SHARED_MEMORY, "0")].into_iter().chain(others)
    {
        let job = with(way, over_tcp(Ranks::new(2))).env("UCC_TLS", "ucp");
        let job = job.env("UCC_TL_UCP_EAGER_MAX", eager_max);
        let job = job.env("UCC_FAST_PATHS", if eager_max == "inf" { "^all" } else { "all" });
        let job = job.env("UCC_TUNE", "allreduce:inf:@knomial").run(|context| {
            if way != PULLED {
                connect_for_zero_copy(context)?;
            }
            let limits =
                [448, 1 << 10, 8128, 8191, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 262_016];
            for count in limits.into_iter().flat_map(|limit| [limit, limit + 1]) {
                for collective in [Collective::Bcast, Collective::Allreduce] {
                    let case = Case { datatype: Datatype::Uint8, ..Case::new(collective, count) };
                    Case { in_place: count % 2 == 0, ..case }.check(context.world())?;
                }
            }
            let (me, mut sum) = (context.world().rank() as u32, Vec::from_iter(0..HUGE as u32));
            context.world().run(Allreduce::in_place(&mut sum, Op::Sum))?;
            let mut copy = if me == 0 { sum } else { vec![0; HUGE] };
            context.world().run(Bcast::new(&mut copy, 0))?;
            assert!(copy.iter().zip(0..).all(|(&sum, index)| sum == 2 * index));
            assert_eq!(carried_by(context, "shm"), None);
            Ok(())
        });
        job.inspect(assert_silent);
    }
}

#[test]
#[ignore = "needs UCX"]
fn one_round_uses_shared_memory_and_ucx() {
    let job =
        on_nodes(&[0, 0, 1, 1]).env("UCC_CLS", "basic").env("UCC_TUNE", "alltoall:inf:@pairwise");
    job.run(|context| {
        let sent = || ["shm", "ucp"].map(|name| carried_by(context, name).unwrap().bytes_sent);
        let before = sent();
        let block = |from: usize, to: usize| vec![(4 * from + to) as u32; LARGE];
        let (me, mut received) = (context.world().rank(), vec![0; 4 * LARGE]);
        let blocks = Vec::from_iter((0..4).flat_map(|to| block(me, to)));
        context.world().run(Alltoall::new(&blocks, &mut received))?;
        assert!(received == Vec::from_iter((0..4).flat_map(|from| block(from, me))));
        assert_eq!(sent(), [before[0] + 4 * LARGE as u64, before[1] + 8 * LARGE as u64]);
        Ok(())
    });
}

#[test]
#[ignore = "needs UCX"]
fn many_calls_in_flight_in_each_ranks_own_order() {
    on_nodes(&[0, 1, 2]).run(|context| {
        Case::check_together(Case::all(&[0, 700, 40_000, 9000, 1]), context.world())
    });
}
