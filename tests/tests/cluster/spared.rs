//! One team fails during large transfers, and the others go on.

use std::time::Duration;

use ucc::*;
use ucc_tests::die;

use crate::{
    NO_PEER_FAILURE, PULLED, SHARED_MEMORY, ZERO_COPY, connect_for_zero_copy, on_nodes, path_count,
    with,
};

const RANKS: usize = 4;

/// The last rank fails a team after `delay`, by dying or by an abort.
fn fail_one_team(way: &[(&str, &str)], dies: bool, delay: Duration) {
    let job = with(way, on_nodes(&Vec::from_iter(0..RANKS)));
    let job = if dies { job.expect_death(RANKS - 1) } else { job };
    job.run(|context| {
        let world = context.world();
        let doomed = world.duplicate()?;
        let others = world.subset(&Vec::from_iter(0..RANKS - usize::from(dies)))?;
        if way != PULLED {
            connect_for_zero_copy(context)?;
        }
        let (src, mut dst) = (vec![0u32; RANKS << 19], vec![0; RANKS << 19]);
        doomed.run(Alltoall::new(&src, &mut dst))?;
        world.barrier()?;
        std::thread::scope(|scope| {
            if world.rank() == RANKS - 1 {
                scope.spawn(|| {
                    std::thread::sleep(delay);
                    if dies { die() } else { doomed.abort("on purpose") }
                });
            }
            while doomed.run(Alltoall::new(&src, &mut dst)).is_ok() {}
        });
        let (others, count) = (others.unwrap(), 50_000);
        let mut blocks = vec![0; others.size() * count];
        let outcome = others.run(Allgather::new(vec![others.rank() as u32; count], &mut blocks));
        // A kill in the midst of a write blocks UCX's queue for good. That must be an error, not a hang.
        if way == SHARED_MEMORY
            && dies
            && let Err(error) = &outcome
        {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            return Ok(());
        }
        outcome?;
        assert!(blocks.chunks(count).zip(0..).all(|(block, rank)| block == vec![rank; count]));
        assert_eq!(path_count(context, "ucp.zero_copy") == 0, way == PULLED);
        Ok(())
    });
}

/// `UCC_TEST_RUNS` says how often, for each way and each kind of failure.
#[test]
#[ignore = "needs UCX"]
fn a_team_that_fails_in_large_transfers_spares_the_others() {
    let runs = std::env::var("UCC_TEST_RUNS").map_or(2, |runs| runs.parse().unwrap());
    for run in 0..runs {
        for way in [PULLED, ZERO_COPY, NO_PEER_FAILURE, SHARED_MEMORY] {
            for dies in [true, false] {
                fail_one_team(way, dies, Duration::from_micros(10_000 + 777 * run));
            }
        }
    }
}
