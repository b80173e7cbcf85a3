//! Ranks that die, stop, come late, disagree or leave early.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::usage::{descriptors, threads};
use ucc_tests::{Case, die};

use crate::{
    HUGE, LARGE, NO_PEER_FAILURE, PULLED, SHARED_MEMORY, ZERO_COPY, assert_silent,
    connect_for_zero_copy, on_nodes, with,
};

const MARKER: u32 = 0xabad_cafe;

fn process_ids(team: &Team) -> Result<Vec<i32>> {
    let mut ids = vec![0; team.size()];
    team.run(Allgather::new([std::process::id() as i32], &mut ids)).map(|()| ids)
}

fn signal(process: i32, signal: i32) {
    // SAFETY: takes no pointer.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

fn stop_self() {
    // SAFETY: takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
}

fn await_stop(process: i32) {
    let status = || std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    while !status().contains("(stopped)") {
        sleep(Duration::from_millis(5));
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_killed_rank_is_named_and_the_others_carry_on() {
    let moments = ["before any call", "between calls", "in a transfer"];
    for (moment, way) in moments.into_iter().flat_map(|it| [(it, PULLED), (it, SHARED_MEMORY)]) {
        with(way, on_nodes(&[0, 1, 2])).expect_death(2).run(|context| {
            let world = context.world();
            if moment != "before any call" {
                Case::new(Collective::Alltoall, 40_000).check(world)?;
            }
            let blocks = || Alltoall::new(vec![1u32; 3 * HUGE], vec![0; 3 * HUGE]);
            if world.rank() == 2 {
                let _request = (moment == "in a transfer").then(|| world.post(blocks()));
                die();
            }
            let error = world.run(blocks()).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
            let survivors = world.subset(&[0, 1])?.unwrap();
            Case::new(Collective::Allreduce, LARGE).check(&survivors).map(drop)
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_that_is_only_received_from_is_missed() {
    for messages in [0, 1] {
        on_nodes(&[0, 1]).expect_death(0).run(|context| {
            let world = context.world();
            if world.rank() == 0 {
                (0..messages).try_for_each(|_| world.run(SendTo::new([7], 1, 0)))?;
                sleep(Duration::from_millis(300));
                die();
            }
            (0..messages).try_for_each(|_| world.run(RecvFrom::new([0], 0, 0)))?;
            let error = world.run(RecvFrom::new([0], 0, 0)).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(0)), "{error}");
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_stopped_rank_is_not_taken_for_dead() {
    let job = on_nodes(&[0, 1, 2]).env("UCC_TL_UCP_PEER_TIMEOUT", "2s").run(|context| {
        // Rank 2 first connects to rank 1 while that is stopped, and rank 0 fills its socket.
        let (world, pair) = (context.world(), context.world().subset(&[0, 1])?);
        let ids = pair.as_ref().map(process_ids).transpose()?;
        if world.rank() == 1 {
            stop_self();
        } else if let Some(ids) = ids {
            await_stop(ids[1]);
            world.run(SendTo::new([0], 2, 0))?;
            std::thread::spawn(move || {
                sleep(Duration::from_secs(4));
                signal(ids[1], libc::SIGCONT);
            });
        } else {
            world.run(RecvFrom::new([0], 0, 0))?;
        }
        for sender in [0, 2] {
            for tag in 0..100 {
                let mut data = vec![tag * u32::from(world.rank() == sender); 10_000];
                if world.rank() == sender {
                    world.run(SendTo::new(&data, 1, tag))?;
                } else if world.rank() == 1 {
                    world.run(RecvFrom::new(&mut data, sender, tag))?;
                    assert!(data == [tag; 10_000]);
                }
            }
        }
        world.barrier()
    });
    job.inspect(assert_silent);
}

#[test]
#[ignore = "needs UCX"]
fn after_a_timeout_a_late_rank_fails_and_buffers_are_left_alone() {
    for way in [PULLED, ZERO_COPY, NO_PEER_FAILURE, SHARED_MEMORY] {
        with(way, on_nodes(&[0, 1])).run(|context| {
            let (world, side) = (context.world(), context.world().duplicate()?);
            if way != PULLED {
                connect_for_zero_copy(context)?;
            }
            let (mut src, mut dst) = (vec![1; 2 * LARGE], vec![0; 2 * LARGE]);
            if world.rank() == 0 {
                let call = Alltoall::new(&src, &mut dst).timeout(Duration::from_millis(300));
                let error = world.run(call).unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)), "{error}");
                src.fill(MARKER);
                dst.fill(MARKER);
                side.barrier()?;
                side.barrier()?;
                assert!(dst.iter().all(|&word| word == MARKER));
            } else {
                side.barrier()?;
                let error = world.run(Alltoall::new(&src, &mut dst)).unwrap_err();
                assert!(error.to_string().contains("timed out"), "{error}");
                side.barrier()?;
                assert!(!dst.contains(&MARKER));
            }
            Case::new(Collective::Alltoall, LARGE).check(&side).map(drop)
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_transfer_that_has_begun_is_stopped_and_another_teams_survives() {
    [PULLED, ZERO_COPY, SHARED_MEMORY].into_iter().for_each(stop_a_transfer_from_a_stopped_rank);
}

fn stop_a_transfer_from_a_stopped_rank(way: &[(&str, &str)]) {
    with(way, on_nodes(&[0, 1])).env("UCC_TUNE", "allreduce:inf:@knomial").run(|context| {
        let (world, side) = (context.world(), context.world().duplicate()?);
        for round in 0..3 {
            let doomed = world.duplicate()?;
            Case::new(Collective::Alltoall, 40_000).check(world)?;
            let ids = process_ids(world)?;
            let sum = side.post(Allreduce::in_place(Vec::from_iter(0..HUGE as u32), Op::Sum))?;
            // Each round, more of the sum has been made by the time that it is interrupted.
            let mut data = vec![1u32; 4 * HUGE];
            let pause = Instant::now() + Duration::from_millis(4 * round);
            while Instant::now() < pause {
                context.progress();
            }
            if world.rank() == 0 {
                let send = doomed.post(SendTo::new(data, 1, 0))?;
                stop_self();
                assert!(send.wait().is_err() || way == SHARED_MEMORY);
            } else {
                await_stop(ids[0]);
                let call = RecvFrom::new(&mut data, 0, 0).timeout(Duration::from_millis(200));
                // A receiver that reads by itself needs nothing of the sender.
                match doomed.run(call) {
                    Ok(()) if way == SHARED_MEMORY => doomed.abort("it has come"),
                    outcome => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut),
                }
                data.fill(MARKER);
                signal(ids[0], libc::SIGCONT);
                world.run(RecvFrom::new([0], 0, 0))?;
                assert!(data.iter().all(|&word| word == MARKER));
            }
            if world.rank() == 0 {
                world.run(SendTo::new([0], 1, 0))?;
            }
            assert!(sum.wait()?.dst.iter().zip(0..).all(|(&sum, index)| sum == 2 * index));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_stopped_receiver_does_not_take_a_buffer_that_was_given_back() {
    with(SHARED_MEMORY, on_nodes(&[0, 1])).run(|context| {
        let (world, side) = (context.world(), context.world().duplicate()?);
        connect_for_zero_copy(context)?;
        let (ids, mut data) = (process_ids(world)?, vec![1u32; LARGE]);
        if world.rank() == 1 {
            stop_self();
            assert!(world.run(RecvFrom::new(&mut data, 0, 0)).is_err());
        } else {
            await_stop(ids[1]);
            // These fill the receiver's queue, so that the news of the failure stays behind.
            let send = SendTo::new(&data, 1, 0).timeout(Duration::from_millis(200));
            std::thread::scope(|scope| {
                let failed = scope.spawn(|| world.run(send).unwrap_err().kind());
                sleep(Duration::from_millis(50));
                let fillers =
                    Vec::from_iter((0..600).map(|tag| side.post(SendTo::new([0], 1, tag))));
                assert_eq!(failed.join().unwrap(), ErrorKind::TimedOut);
                std::mem::forget(fillers);
            });
            data.fill(MARKER);
            signal(ids[1], libc::SIGCONT);
        }
        side.barrier()
    });
}

#[test]
#[ignore = "needs UCX"]
fn ranks_that_disagree_get_both_calls() {
    on_nodes(&[0, 1, 1]).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        for count in [4, LARGE] {
            let mut data = vec![1u32; if me == 0 { 2 * count } else { count }];
            let error =
                world.duplicate()?.run(Allreduce::in_place(&mut data, Op::Sum)).unwrap_err();
            let shows =
                |bytes: usize| error.to_string().contains(&format!("allreduce of {bytes} bytes"));
            assert!(
                error.kind() == ErrorKind::Mismatch && shows(4 * count) && shows(8 * count),
                "{error}"
            );
        }
        // Both only receive, so nothing but a probe can tell them.
        if let Some(pair) = world.subset(&[0, 1])? {
            let error = pair.run(Bcast::new([0], 1 - me)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
        world.barrier()
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_may_leave_before_the_others_have_read_its_messages() {
    for way_out in ["drop", "exit"] {
        let job = on_nodes(&[0, 1, 2, 3]).run_bare(|me| {
            let context = Context::from_env()?;
            sleep(Duration::from_millis(100) * me as u32);
            for (number, count) in (1..).zip([1, 30_000, 0, 30_000, 500, 30_000, 30_000, 30_000]) {
                let mut data = vec![if me == 0 { number } else { 0 }; count];
                context.world().run(Bcast::new(&mut data, 0))?;
                assert!(data == vec![number; count]);
            }
            if way_out == "exit" {
                std::mem::forget(context);
            }
            Ok(())
        });
        job.inspect(assert_silent);
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_that_aborts_and_leaves_is_heard_whatever_the_protocol() {
    for threshold in ["inf", "0"] {
        on_nodes(&[0, 1]).env("UCX_RNDV_THRESH", threshold).run(|context| {
            let world = context.world();
            (0..3).try_for_each(|_| world.barrier())?;
            if world.rank() == 0 {
                sleep(Duration::from_millis(100));
                world.abort("out of coffee");
            } else {
                // The abort finds this rank out of the library.
                sleep(Duration::from_millis(400));
                let error = world.barrier().unwrap_err();
                assert!(error.to_string().contains("out of coffee"), "{error}");
            }
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn closing_does_not_wait_for_a_stopped_rank_and_leaves_nothing() {
    on_nodes(&[0, 1]).expect_death(1).run_bare(|me| {
        let mut left_by_first = None;
        for round in 0..4 {
            let context = Context::from_env()?;
            Case::new(Collective::Alltoall, 40_000).check(context.world())?;
            let ids = process_ids(context.world())?;
            if round == 3 && me == 1 {
                stop_self();
            } else if round == 3 {
                await_stop(ids[1]);
                context.world().run(SendTo::new([1], 1, 0))?;
            }
            drop(context);
            let left = (descriptors(), threads());
            assert_eq!(left, *left_by_first.get_or_insert(left));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs UCX"]
fn an_eager_sender_is_held_back_without_holding_back_others() {
    on_nodes(&[0, 1, 2]).run(|context| {
        let (world, messages, count) = (context.world(), 1000, 8000);
        let ids = process_ids(world)?;
        match world.rank() {
            0 => {
                await_stop(ids[1]);
                let send = |tag| world.post(SendTo::new(vec![tag; count], 1, tag));
                let mut sends = (0..messages).map(send).collect::<Result<Vec<_>>>()?;
                let end = Instant::now() + Duration::from_millis(500);
                while Instant::now() < end {
                    context.progress();
                }
                let left: usize = sends.iter_mut().map(|send| usize::from(send.test())).sum();
                assert!(left * count * 4 <= 1 << 20, "{left} messages have left");
                world.run(SendTo::new(vec![0; LARGE], 2, 0))?;
                signal(ids[1], libc::SIGCONT);
                sends.into_iter().try_for_each(|send| send.wait().map(drop))
            }
            1 => {
                // One that waited in a call would come to read the packets.
                stop_self();
                (0..messages).try_for_each(|tag| {
                    let data = world.post(RecvFrom::new(vec![0; count], 0, tag))?.wait()?.buffer;
                    assert!(data == vec![tag; count]);
                    Ok(())
                })
            }
            _ => world.run(RecvFrom::new(vec![0; LARGE], 0, 0)).map(drop),
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn large_calls_that_fail_again_and_again_crash_nobody() {
    for (warm_up_calls, way) in [(0, PULLED), (0, ZERO_COPY), (3, ZERO_COPY), (3, SHARED_MEMORY)] {
        with(way, on_nodes(&[0, 1, 2])).run(|context| {
            let world = context.world();
            let sum = |team: &Team, count| {
                let mut data = vec![1u32; count];
                team.run(Allreduce::in_place(&mut data, Op::Sum)).map(|()| data[count - 1])
            };
            (0..warm_up_calls).for_each(|_| assert_eq!(sum(world, 300_000).unwrap(), 3));
            for round in 0..20 {
                let team = world.subset(&[0, 1, 2])?.unwrap();
                let count = 300_000 + usize::from(world.rank() == round % 3);
                assert_eq!(sum(&team, count).unwrap_err().kind(), ErrorKind::Mismatch);
            }
            assert_eq!(sum(world, 300_000)?, 3);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_forked_child_does_not_hide_its_parents_death() {
    on_nodes(&[0, 1]).env("UCC_TIMEOUT", "8s").expect_death(1).run(|context| {
        let world = context.world();
        process_ids(world)?;
        // SAFETY: the child only makes system calls.
        let child = if world.rank() == 1 { unsafe { libc::fork() } } else { -1 };
        if child == 0 {
            // SAFETY: as above. It lets go of the test's pipes, and outlives the timeout.
            unsafe {
                libc::close(1);
                libc::close(2);
                libc::sleep(12);
                libc::_exit(0);
            }
        }
        let mut children = [child];
        world.run(Allreduce::in_place(&mut children, Op::Max))?;
        if world.rank() == 1 {
            sleep(Duration::from_millis(200));
            die();
        }
        let error = world.barrier().unwrap_err();
        assert!(children[0] > 0, "the fork failed");
        // SAFETY: takes no pointer.
        unsafe { libc::kill(children[0], libc::SIGKILL) };
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
        Ok(())
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_spawned_helper_does_not_hide_its_parents_death() {
    for by_system in [false, true] {
        on_nodes(&[0, 1]).env("UCC_TIMEOUT", "5s").expect_death(1).run(|context| {
            let world = context.world();
            world.barrier()?;
            // The helper outlives the timeout, unless rank 0 has ended by then.
            let helper =
                format!("timeout 9 tail -s 0.1 --pid {} -f /dev/null", process_ids(world)?[0]);
            if world.rank() == 1 && by_system {
                let command = std::ffi::CString::new(helper + " &").unwrap();
                // SAFETY: it is a C string.
                assert_eq!(unsafe { libc::system(command.as_ptr()) }, 0);
                die();
            } else if world.rank() == 1 {
                assert!(std::process::Command::new("sh").args(["-c", &helper]).spawn().is_ok());
                die();
            }
            let error = world.barrier().unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_that_closes_its_context_is_missed_in_shared_memory() {
    with(SHARED_MEMORY, on_nodes(&[0, 1])).run_bare(|me| {
        let context = Context::from_env()?;
        let ids = process_ids(context.world())?;
        if me == 0 {
            let error = context.world().barrier().unwrap_err();
            assert_eq!(error.rank(), Some(1), "{error}");
            await_stop(ids[1]);
            signal(ids[1], libc::SIGCONT);
        } else {
            drop(context);
            stop_self();
        }
        Ok(())
    });
}
