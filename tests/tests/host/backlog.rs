//! Very many calls in flight, and senders that run ahead of their receivers.

use std::time::Duration;

use ucc::*;
use ucc_tests::in_flight::*;
use ucc_tests::{Case, Ranks};

#[test]
fn a_late_rank_holds_up_calls_by_the_hundred_thousand_and_costs_one_warning() {
    let job = Ranks::new(2)
        .rank_env(0, "UCC_STALL_TIME", "200ms")
        .run(|context| check_many_sums(120_000, Duration::from_millis(2000), context.world()));
    job.inspect(|outputs| {
        let warnings = Vec::from_iter(outputs[0].lines().filter(|line| line.contains("WARN")));
        let is_right = |line: &str| line.contains("rank 0 waits for rank 1 in in-place allreduce");
        assert!(matches!(warnings[..], [only] if is_right(only)), "{}", warnings.len());
    });
}

#[test]
fn a_disagreement_is_found_among_many_calls_that_only_receive() {
    Ranks::new(2).run(|context| {
        let (world, other) = (context.world(), 1 - context.world().rank());
        let post = |_| world.post(Bcast::new([0], other));
        for request in (0..20_000).map(post).collect::<Result<Vec<_>>>()? {
            assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Mismatch);
        }
        Ok(())
    });
}

#[test]
fn a_slow_receiver_keeps_a_bounded_backlog_of_messages_of_any_size() {
    for (calls, bytes) in [(60_000, 0), (10_000, 4000), (2000, 32 << 10)] {
        let job = Ranks::new(2).env("UCC_UNEXPECTED_MAX", "4M");
        job.run(|context| check_flood(calls, bytes, 24 << 10, context.world()));
    }
}

#[test]
fn messages_past_the_backlog_are_received_in_any_order() {
    Ranks::new(2).env("UCC_UNEXPECTED_MAX", "1M").run(|context| {
        let sizes = [(25_000, 0), (25_000, 1), (500, 3000), (600, 40_000)];
        sizes.into_iter().try_for_each(|it| check_reverse_order(it.0, it.1, context.world()))
    });
}

#[test]
fn every_collective_with_no_eager_message_at_all() {
    Ranks::new(3).env(NO_UNEXPECTED.0, NO_UNEXPECTED.1).run(|context| {
        let world = context.world();
        spend_credit(world)?;
        if world.rank() == 0 {
            let mut send = world.post(SendTo::new([0u8; 0], 0, 0))?;
            assert!(!(0..100).any(|_| send.test()));
            world.run(RecvFrom::new([0u8; 0], 0, 0))?;
        }
        Case::all(&[0, 1, 700, 9000]).try_for_each(|case| case.check(world).map(drop))?;
        check_one_tag(&[3], world)
    });
}

/// Both ranks send before they receive, which needs eager messages.
#[test]
fn short_sends_do_not_wait_once_the_backlog_is_gone_or_if_it_is_anothers() {
    Ranks::new(3).env("UCC_UNEXPECTED_MAX", "1M").run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let send_first = |other: usize| {
            (0..5000).try_for_each(|_| {
                world.run(SendTo::new([me; 400], other, 1))?;
                world.run(RecvFrom::new([0usize; 400], other, 1))
            })
        };
        let mut flood = Vec::new();
        if me == 2 {
            let post = |tag| world.post(SendTo::new(vec![0u8; 4096], 0, tag));
            flood = [2; 4000].into_iter().chain([3]).map(post).collect::<Result<_>>()?;
        } else {
            if me == 0 {
                world.run(RecvFrom::new([0u8; 4096], 2, 3))?;
            }
            send_first(1 - me)?;
        }
        if me == 0 {
            (0..4000).try_for_each(|_| world.run(RecvFrom::new([0u8; 4096], 2, 2)))?;
        }
        flood.into_iter().try_for_each(|send| send.wait().map(drop))?;
        if me == 1 { Ok(()) } else { send_first(2 - me) }
    });
}

#[test]
fn ten_thousand_teams_fail_one_by_one_with_their_calls_in_flight() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        let teams = (0..10_000).map(|_| world.duplicate()).collect::<Result<Vec<_>>>()?;
        let post = |team: &Team| team.post(RecvFrom::new([0u8], 1 - world.rank(), 0));
        let recvs = teams.iter().map(post).collect::<Result<Vec<_>>>()?;
        world.barrier()?;
        teams.iter().skip(world.rank()).step_by(2).for_each(|team| team.abort("enough"));
        for recv in recvs {
            assert_eq!(recv.wait().unwrap_err().kind(), ErrorKind::Aborted);
        }
        world.barrier()
    });
}

#[test]
fn blocking_sends_may_run_past_the_limit_while_their_receiver_waits_for_a_later_one() {
    let job = Ranks::new(2).env("UCC_UNEXPECTED_MAX", "1M").run(|context| {
        let world = context.world();
        for (count, bytes) in [(40_000, 1), (200, 64 << 10)] {
            let mut data = vec![0u8; bytes];
            if world.rank() == 1 {
                world.run(RecvFrom::new([0], 0, 1))?;
            }
            for index in 0..count {
                if world.rank() == 0 {
                    world.run(SendTo::new(vec![index as u8; bytes], 1, 0))?;
                } else {
                    world.run(RecvFrom::new(&mut data, 0, 0))?;
                    assert!(data == vec![index as u8; bytes]);
                }
            }
            if world.rank() == 0 {
                world.run(SendTo::new([0], 1, 1))?;
            }
        }
        Ok(())
    });
    job.inspect(|outputs| assert_eq!(outputs[1].matches("UCC_UNEXPECTED_MAX").count(), 1));
}

#[test]
fn a_send_that_times_out_for_lack_of_credit_names_the_setting() {
    Ranks::new(2).env("UCC_UNEXPECTED_MAX", "1M").run(|context| {
        let world = context.world();
        if world.rank() == 1 {
            let mut receive = world.post(RecvFrom::new([0], 0, 1))?;
            while !receive.test() {}
            return Ok(());
        }
        let send = || world.run(SendTo::new([0u8; 4096], 1, 0).timeout(Duration::from_secs(2)));
        let error = (0..10_000).find_map(|_| send().err()).unwrap();
        assert!(error.to_string().contains("UCC_UNEXPECTED_MAX"), "{error}");
        Ok(())
    });
}

#[test]
fn a_team_is_known_as_closed_however_many_close_after_it() {
    Ranks::new(2).env("UCC_UNEXPECTED_MAX", "1M").run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let mut teams = (0..5000).map(|_| world.duplicate()).collect::<Result<Vec<_>>>()?;
        teams.truncate([5000, 0][me]);
        world.barrier()?;
        if me == 0 {
            assert_eq!(teams[2000].barrier().unwrap_err().kind(), ErrorKind::PeerLost);
            // These are dropped on arrival, so they never use up the credit.
            (0..5000).try_for_each(|_| teams[0].run(SendTo::new([0u8; 4096], 1, 0)))?;
        }
        // Polling, unlike waiting, never lifts the limit.
        let mut barrier = world.post(Barrier::new())?;
        while !barrier.test() {}
        barrier.wait().map(drop)
    });
}
