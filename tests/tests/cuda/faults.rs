//! Dead and late peers and faulted GPUs end in errors, and release the streams.

use std::time::Duration;

use ucc::*;
use ucc_fake_cuda::{FakeCuda, fail, fault_gpu};
use ucc_tests::{Case, Ranks, die};

use crate::rig::{POSTS, Post, Rig, alltoall};
use crate::{GpuRanks, ranks};

/// Each way to post, with memory read in place and staged.
fn ways() -> impl Iterator<Item = (Post, &'static str)> {
    POSTS.into_iter().flat_map(|post| [(post, "all"), (post, "shm")])
}

#[test]
fn a_dead_peer_is_named_and_the_stream_goes_on_unpolled() {
    for (post, transports) in ways() {
        for warm_ups in 0..2 {
            ranks(3).env("UCC_TLS", transports).expect_death(2).run(|context| {
                let rig = Rig::new(context)?;
                let mut call = rig.load(&Case::new(Collective::Allreduce, 50_000))?;
                (0..warm_ups).try_for_each(|_| rig.run(&mut call, post).map(drop))?;
                // A rank that has yet to see its barrier end would get the error there.
                let met = rig.team.barrier();
                if rig.team.rank() == 2 {
                    die();
                }
                let error = met.and_then(|()| rig.run(&mut call, post)).unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
                rig.stream.synchronize()?;

                let survivors = rig.team.subset(&[0, 1])?.unwrap();
                Rig { team: &survivors, ..rig }.check(&alltoall(100), post).map(drop)
            });
        }
    }
}

#[test]
fn a_rank_that_ends_its_last_call_and_exits_is_no_fault() {
    ranks(3).env("UCC_TUNE", "scatter:@direct").run(|context| {
        let rig = Rig::new(context)?;
        let mut call = rig.load(&Case::new(Collective::Scatter, 100))?;
        rig.run(&mut call, Post::OnStream)?;
        if rig.team.rank() == 2 {
            std::thread::sleep(Duration::from_millis(500));
        }
        rig.run(&mut call, Post::OnStream).map(drop)
    });
}

/// The late rank comes when the other has timed out and refilled its buffers.
#[test]
fn after_a_timeout_nothing_writes_the_buffers_and_a_late_reader_fails() {
    for (post, transports) in ways() {
        ranks(2).env("UCC_TLS", transports).run(|context| {
            let team = context.world().duplicate()?;
            let rig = Rig { team: &team, ..Rig::new(context)? };
            let mut call = rig.load(&alltoall(50_000))?;
            let [src, dst] = &call.buffers;
            let mut timed = call.prepared.call(src.start, dst.start, Memory::Device);
            // The first call opens the GPU, which may take long.
            Rig::new(context)?.check(&alltoall(1), post)?;
            timed.timeout = Some(Duration::from_secs(1));
            // SAFETY: the buffers stay with the request.
            call.request = unsafe { team.raw().init(&timed) }?;
            rig.run(&mut call, post)?;

            let marker = vec![0x77; call.buffers[0].bytes];
            context.world().barrier()?;
            if team.rank() == 0 {
                let error = rig.run(&mut call, post).unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)), "{error}");
                call.buffers.iter().try_for_each(|buffer| rig.write(buffer, &marker))?;
            } else {
                std::thread::sleep(Duration::from_millis(1500));
                assert_eq!(rig.run(&mut call, post).unwrap_err().kind(), ErrorKind::TimedOut);
                rig.stream.synchronize()?;
            }
            context.world().barrier()?;
            assert!(
                team.rank() == 1 || call.buffers.iter().all(|it| rig.read(it).unwrap() == marker)
            );
            Ok(())
        });
    }
}

#[test]
fn an_abort_releases_every_stream() {
    let abort = |context: &Context| {
        let team = context.world().duplicate()?;
        let rig = Rig { team: &team, ..Rig::new(context)? };
        let mut call = rig.load(&Case::new(Collective::Allreduce, 1000))?;
        rig.run(&mut call, Post::OnStream)?;
        context.world().barrier()?;
        if team.rank() == 0 {
            std::thread::sleep(Duration::from_millis(50));
            team.abort("enough");
        }
        let error = rig.run(&mut call, Post::OnStream).unwrap_err();
        assert!(error.to_string().contains("enough"), "{error}");
        rig.stream.synchronize()?;
        context.world().barrier()
    };
    ranks(3).run(abort);
    ranks(3).run_threads(abort);
}

#[test]
fn ranks_that_disagree_get_both_calls() {
    for post in POSTS {
        ranks(2).run(|context| {
            let rig = Rig::new(context)?;
            let error = rig.check(&alltoall(100 << rig.team.rank()), post).unwrap_err();
            assert!(
                ["400 bytes", "800 bytes"].iter().all(|size| error.to_string().contains(size)),
                "{error}"
            );
            rig.stream.synchronize()
        });
    }
}

#[test]
fn stand_in_a_gpu_fault_reaches_every_rank() {
    for (post, transports) in ways() {
        ranks(2).env("UCC_TLS", transports).run(|context| {
            let team = context.world().duplicate()?;
            let rig = Rig { team: &team, ..Rig::new(context)? };
            let mut call = rig.load(&alltoall(1000))?;
            rig.run(&mut call, post)?;
            context.world().barrier()?;
            if team.rank() == 1 {
                fault_gpu();
            }
            let posted = match post {
                Post::HostDriven => call.request.post(),
                // SAFETY: the stream and the buffers outlive the wait.
                Post::OnStream => unsafe { call.request.post_on(rig.stream.raw()) },
            };
            assert!(rig.stream.synchronize().is_ok() || team.rank() == 1);
            let error = posted.and_then(|()| call.request.wait()).unwrap_err();
            assert!(error.rank() == Some(1) && error.to_string().contains("(700)"), "{error}");
            context.world().barrier()
        });
    }
}

/// The driver then answers even a question about a pointer or a stream with the fault.
#[test]
fn stand_in_a_fault_before_the_call_reaches_every_rank() {
    for (post, is_new) in POSTS.into_iter().flat_map(|post| [(post, false), (post, true)]) {
        ranks(2).run(|context| {
            let team = context.world().duplicate()?;
            let rig = Rig { team: &team, ..Rig::new(context)? };
            let mut call = rig.load(&alltoall(1000))?;
            rig.run(&mut call, post)?;
            context.world().barrier()?;
            if team.rank() == 1 {
                fault_gpu();
                rig.read(&call.buffers[0]).unwrap_err();
            }
            let mut run = || {
                if is_new {
                    let [src, dst] = &call.buffers;
                    let again = call.prepared.call(src.start, dst.start, Memory::Unknown);
                    // SAFETY: the buffers stay with the request.
                    call.request = unsafe { team.raw().init(&again) }?;
                }
                match post {
                    Post::HostDriven => call.request.post()?,
                    // SAFETY: the stream and the buffers outlive the wait.
                    Post::OnStream => unsafe { call.request.post_on(rig.stream.raw()) }?,
                }
                call.request.wait()
            };
            let error = run().unwrap_err();
            assert!(error.rank() == Some(1) && error.to_string().contains("(700)"), "{error}");
            context.world().barrier()
        });
    }
}

#[test]
fn stand_in_a_failed_driver_call_or_allocation_fails_the_team_with_its_cause() {
    let failures =
        [("cuMemcpyBatchAsync", 999), ("cuMemAlloc", 2), ("cuStreamCreateWithPriority", 2)];
    for ((name, code), post) in
        failures.into_iter().flat_map(|failure| POSTS.map(|post| (failure, post)))
    {
        Ranks::new(2).on(&FakeCuda::new()).run(|context| {
            let team = context.world().duplicate()?;
            let rig = Rig { team: &team, ..Rig::new(context)? };
            let mut call = rig.load(&Case { in_place: true, ..alltoall(1000) })?;
            if team.rank() == 0 {
                fail(name, 1, code);
            }
            let error = rig.run(&mut call, post).unwrap_err();
            assert!(error.rank() == Some(0) && error.to_string().contains(name), "{error}");
            rig.stream.synchronize()?;
            context.world().barrier()
        });
    }
}
