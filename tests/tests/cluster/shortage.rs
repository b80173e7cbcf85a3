//! A rank that cannot make its connections is not taken for gone.

use ucc::*;

use super::on_nodes;

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_runs_out_of_descriptors_is_reported_as_that_on_every_rank() {
    // Debian's UCX now and then fails an assertion of its own once `accept` has failed.
    let prefix = std::env::var("UCC_TEST_OPENMPI_PREFIX").expect("scripts/test sets it");
    on_nodes(&Vec::from_iter(0..8)).env("UCC_TL_UCP_LIBRARY", prefix).run(|context| {
        let world = context.world();
        if world.rank() == 1 {
            let most = ucc_tests::usage::descriptors() as u64 + 3;
            // SAFETY: the pointer is to a live value.
            unsafe {
                libc::setrlimit(
                    libc::RLIMIT_NOFILE,
                    &libc::rlimit { rlim_cur: most, rlim_max: most },
                )
            };
        }
        let call = |_| world.run(Alltoall::in_place([0u8; 8]));
        let error = (0..100).try_for_each(call).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::NoResource, Some(1)), "{error}");
        assert!(
            error.to_string().contains("rank 1 has run out of file descriptors (ulimit -n is ")
        );
        Ok(())
    });
}
