//! Ranks that are killed, exit or walk away.

use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::{Ranks, die};

use super::system::{leave_descriptors, signal_after, sleep_ms};
use super::{COUNTS, assert_lost, assert_says, sum};

#[test]
fn a_rank_that_ends_before_between_or_during_calls_is_named_and_the_rest_go_on() {
    for (way, count) in
        ["before", "exit", "during"].into_iter().flat_map(|way| COUNTS.map(|n| (way, n)))
    {
        let victim = count % 3;
        Ranks::new(4).expect_death(victim).run(|context| {
            let world = context.world();
            let dies = world.rank() == victim;
            match way {
                "before" if dies => die(),
                "during" if dies => {
                    signal_after(libc::SIGKILL, Duration::from_millis(3), Duration::ZERO)
                }
                _ => {}
            }
            let error = loop {
                if let Err(error) = sum(world, count) {
                    break error;
                }
                if dies && way == "exit" {
                    std::process::exit(0);
                }
            };
            assert_lost(&error, victim);
            assert_lost(&world.barrier().unwrap_err(), victim);
            let survivors = Vec::from_iter((0..4).filter(|&rank| rank != victim));
            sum(&world.subset(&survivors)?.unwrap(), count)
        });
    }
}

#[test]
fn a_death_is_reported_within_a_second() {
    Ranks::new(3).expect_death(1).run(|context| {
        let teams = [(); 3].map(|()| context.world().duplicate().unwrap());
        context.world().barrier()?;
        if context.world().rank() == 1 {
            die();
        }
        for (team, count) in teams.iter().zip(COUNTS) {
            let start = Instant::now();
            assert_lost(&sum(team, count).unwrap_err(), 1);
            assert!(start.elapsed() < Duration::from_secs(1), "{:?}", start.elapsed());
        }
        Ok(())
    });
}

#[test]
fn a_dead_receiver_is_named_by_a_rank_that_only_sends() {
    for count in COUNTS {
        Ranks::new(2).expect_death(1).run(|context| {
            if context.world().rank() == 1 {
                die();
            }
            let mut calls = (0..1000).map(|_| context.world().run(Bcast::new(vec![7; count], 0)));
            assert_lost(&calls.find_map(Result::err).unwrap(), 1);
            Ok(())
        });
    }
}

#[test]
fn a_rank_without_a_free_descriptor_still_notices_a_death() {
    Ranks::new(2).expect_death(1).run(|context| {
        if context.world().rank() == 1 {
            die();
        }
        leave_descriptors(0);
        assert_lost(&context.world().barrier().unwrap_err(), 1);
        Ok(())
    });
}

#[test]
fn a_rank_that_exits_after_its_last_call_is_no_fault() {
    for count in COUNTS {
        Ranks::new(3).expect_death(0).run(|context| {
            let (world, me) = (context.world(), context.world().rank());
            // Rank 1 waits through several checks, and rank 2 comes when rank 0 may have gone.
            sleep_ms(if me == 2 { 350 } else { 0 });
            let mut data = vec![me as u32 + 7; count];
            world.run(Bcast::new(&mut data, 0))?;
            assert!(data == vec![7; count]);
            match world.subset(&[1, 2])? {
                Some(rest) => sum(&rest, count).map(|()| assert!(world.failure().is_none())),
                None => std::process::exit(0),
            }
        });
    }
}

#[test]
fn a_rank_that_has_dropped_the_team_is_named() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        let (first, second) = (world.duplicate()?, world.duplicate()?);
        if world.rank() == 0 {
            for outcome in [first.barrier(), second.run(RecvFrom::new([0], 1, 0))] {
                let parts = ["rank 1 is gone", "closed the team"];
                assert_says(&outcome.unwrap_err(), ErrorKind::PeerLost, &parts);
            }
        }
        drop((first, second));
        world.barrier()
    });
}

#[test]
fn a_failure_reaches_a_rank_that_its_finder_could_not_tell() {
    Ranks::new(3).expect_death(0).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (team, rest) = (world.duplicate()?, world.subset(&[1, 2])?);
        if me == 0 {
            // More than the way to rank 2 holds, so the news queues behind them and dies here.
            let _sends = Vec::from_iter((0..40).map(|_| world.post(SendTo::new([0], 2, 0))));
            team.abort("enough");
            die();
        }
        let error = team.run(RecvFrom::new([0], 3 - me, 0)).unwrap_err();
        assert_says(&error, ErrorKind::Aborted, &["rank 0 aborted the team: enough"]);
        rest.unwrap().barrier()
    });
}

#[test]
fn an_abort_from_another_thread_ends_calls_of_every_size_in_flight() {
    Ranks::new(3).run(|context| {
        let world = context.world();
        for (count, delay) in COUNTS.into_iter().zip([0, 3, 20]) {
            let team = world.duplicate()?;
            let error = std::thread::scope(|scope| {
                if world.rank() == 2 {
                    scope.spawn(|| (sleep_ms(delay), team.abort("enough")));
                }
                std::iter::repeat_with(|| sum(&team, count)).find_map(Result::err).unwrap()
            });
            assert_says(&error, ErrorKind::Aborted, &["rank 2 aborted"]);
            sum(world, count)?;
        }
        Ok(())
    });
}
