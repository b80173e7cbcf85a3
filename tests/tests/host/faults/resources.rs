//! Transports and resources that fail on one rank: its pairs fall back, or all get the cause.

use ucc::bootstrap::Job;
use ucc::transport::{Reach, TransportEntry};
use ucc::*;
use ucc_tests::{Ranks, datagram_transport};

use super::system::{forbid, leave_descriptors, limit};
use super::{COUNTS, assert_one_warning, assert_says, sum};

fn sum_all(context: &Context) -> Result<()> {
    COUNTS.into_iter().try_for_each(|count| sum(context.world(), count))
}

fn forbid_reading_links() {
    #[cfg(target_arch = "x86_64")]
    forbid(libc::SYS_readlink);
    forbid(libc::SYS_readlinkat);
}

/// Ways to break shared memory on a rank, each with the cause that the others must hear.
const BREAKAGES: [(fn(), &str); 3] = [
    (|| limit(libc::RLIMIT_FSIZE, 1 << 20), "limit on file size"),
    (|| forbid(libc::SYS_memfd_create), "cannot create shared memory"),
    (forbid_reading_links, "cannot map the shared memory"),
];

#[test]
fn the_others_keep_shared_memory_when_one_rank_has_none() {
    for (break_it, cause) in BREAKAGES {
        let job = Ranks::new(3).run_bare(|me| {
            (me == 1).then(break_it);
            let context = Context::builder().transport(datagram_transport()).build()?;
            sum_all(&context)?;
            context.world().run(Alltoall::new([0; 3], [0; 3]))?;
            let mut used = context.counters();
            used.retain(|(name, counters)| *name != "self" && *counters != Default::default());
            let names = Vec::from_iter(used.iter().map(|(name, _)| *name));
            assert_eq!(names, if me == 1 { &["datagram"][..] } else { &["shm", "datagram"] });
            Ok(())
        });
        let warning =
            ["some ranks fall back to datagram, and the rest keep shm", "rank 1: ", cause];
        job.inspect(|outputs| assert_one_warning(outputs, &warning));
    }
}

#[test]
fn all_get_the_cause_when_no_transport_is_left() {
    for (break_it, cause) in BREAKAGES {
        Ranks::new(3).env("UCC_TLS", "shm").run_bare(|me| {
            (me == 1).then(break_it);
            let parts = ["no transport connects", "rank 1: ", cause];
            assert_says(&Context::from_env().unwrap_err(), ErrorKind::Transport, &parts);
            Ok(())
        });
    }
}

#[test]
fn a_users_transport_that_fails_gives_way_to_shared_memory() {
    let job = Ranks::new(3).run_bare(|_| {
        let open = |_: &Config| Err(Error::new(ErrorKind::NoResource, "no such adapter"));
        let broken = TransportEntry::new("broken", Reach::Node, open);
        sum_all(&Context::builder().transport(broken).build()?)
    });
    job.inspect(|outputs| assert_one_warning(outputs, &["fall back to shm", "no such adapter"]));
}

#[test]
fn refused_reads_cost_one_warning_and_no_error() {
    let job = Ranks::new(3).run_bare(|me| {
        (me > 0).then(|| forbid(libc::SYS_process_vm_readv));
        sum_all(&Context::from_env()?)
    });
    job.inspect(|outputs| assert_one_warning(outputs, &["may not read each other's memory"]));
}

#[test]
fn reads_that_are_refused_only_later_go_on_as_packets() {
    Ranks::new(2).run(|context| {
        forbid(libc::SYS_process_vm_readv);
        let (world, count) = (context.world(), COUNTS[2]);
        let mut all = vec![9; 2 * count];
        world.run(Allgather::new(vec![world.rank(); count], &mut all))?;
        assert!(all == [vec![0; count], vec![1; count]].concat());
        Ok(())
    });
}

#[test]
fn descriptors_that_run_out_in_set_up_fail_every_rank_with_the_cause() {
    Ranks::new(3).env("UCC_TLS", "shm").run_bare(|me| {
        let mut oob = Job::from_env()?.connect()?;
        // Enough for its own memory, and not for a peer's.
        (me == 1).then(|| leave_descriptors(1));
        let error = Context::builder().build_with(&mut oob).unwrap_err();
        assert_says(&error, ErrorKind::Transport, &["rank 1: ", "Too many open files"]);
        Ok(())
    });
    Ranks::new(1).run_bare(|_| {
        leave_descriptors(0);
        let error = Job::local(1, 2, "no descriptors")?.connect().err().unwrap();
        assert_says(&error, ErrorKind::NoResource, &["Too many open files"]);
        Ok(())
    });
}

#[test]
fn a_connected_rank_needs_no_more_descriptors() {
    Ranks::new(2).run(|context| {
        let mut shared = SharedBuffer::from_slice(&vec![1; COUNTS[2]])?;
        leave_descriptors(0);
        let error = SharedBuffer::<u8>::zeroed(1).unwrap_err();
        assert_says(&error, ErrorKind::NoResource, &["Too many open files"]);
        context.world().run(Allreduce::in_place(&mut shared, Op::Sum))?;
        assert!(shared.iter().all(|&value| value == 2));
        sum_all(context)
    });
}

#[test]
fn a_job_past_the_limits_is_refused() {
    let error = Job::local(0, raw::MAX_TEAM_SIZE + 1, "large").unwrap_err();
    assert_says(&error, ErrorKind::InvalidArgument, &["1 to 1048576 ranks"]);
    let error = run_threads(launch::MAX_RANKS + 1, |_| Ok(())).unwrap_err();
    assert_says(&error, ErrorKind::InvalidArgument, &["1 to 4096 ranks"]);
    let error = run_threads(1025, |_| Ok(())).unwrap_err();
    assert_says(&error, ErrorKind::NoResource, &["at most 1024 threads"]);
}

#[test]
fn threads_past_the_limit_on_descriptors_are_refused() {
    Ranks::new(1).run_bare(|_| {
        let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        // SAFETY: the pointer is to a live `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let error = run_threads(100, |_| Ok(())).unwrap_err();
        assert_says(&error, ErrorKind::NoResource, &["100 threads", "ulimit -n"]);
        run_threads(8, |context| context.world().barrier()).map(drop)
    });
}

#[test]
fn a_request_past_the_limit_is_refused_until_another_is_dropped() {
    Ranks::new(1).run(|context| {
        let world = context.world();
        let mut requests =
            Vec::from_iter((0..raw::MAX_REQUESTS).map(|_| world.persistent(Barrier::new())));
        assert!(requests.iter().all(Result::is_ok));
        for outcome in [world.barrier(), world.run(SendTo::new([1], 0, 0))] {
            assert_says(&outcome.unwrap_err(), ErrorKind::NoResource, &["at most 262144 requests"]);
        }
        requests.pop();
        sum(world, 2)
    });
}
