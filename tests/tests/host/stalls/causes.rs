//! One rank holds the others up, or fails them.

use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::{Ranks, die};

use super::*;

#[test]
fn every_timeout_names_a_rank_that_is_stuck_in_another_team_on_another_node() {
    let job = Ranks::on_nodes(&[0, 0, 1, 1, 2, 2, 3, 3]).expect_death(7);
    let job = job.env("UCC_TIMEOUT", "3s").env("UCC_STALL_TIME", "1s").run_bare(|me| {
        let context = connect()?;
        let (world, pair) =
            (context.world(), context.world().split(Some(me as u64 / 2), 0)?.unwrap());
        introduce(&context);
        world.barrier()?;
        sleep_ms(if me == 7 { 600_000 } else { 0 });
        let error = pair.barrier().and_then(|()| world.barrier()).unwrap_err();
        let (culprit, text) = (error.culprit().expect("it is known"), error.to_string());
        assert_eq!((error.kind(), culprit.world_rank()), (ErrorKind::TimedOut, 7), "{text}");
        assert!(
            text.contains(&format!("{culprit}, which is outside the library; its last call, "))
        );
        assert!(text.contains(" s ago, was barrier on team"), "{text}");
        if me == 6 {
            assert!(
                text.contains("rank 0 (world rank 6) waits for rank 1 (world rank 7)"),
                "{text}"
            );
            assert_eq!(error.rank(), Some(1));
        }
        sleep_ms(1000);
        Ok(())
    });
    job.inspect(|outputs| assert_one_warning(outputs, &["stalled for", name_in(&outputs[7])]));
}

#[test]
fn a_stopped_rank_is_read_by_its_neighbour_and_named_without_one() {
    let cases = [([0, 1, 1], "is stopped; its last call"), ([0, 0, 1], "does not answer")];
    for (nodes, state) in cases {
        Ranks::on_nodes(&nodes).expect_death(2).run_bare(|me| {
            let context = connect()?;
            context.world().barrier()?;
            (me == 2).then(stop);
            if me == 0 {
                let receive = RecvFrom::new([0], 2, 0).timeout(Duration::from_secs(2));
                let error = context.world().run(receive).unwrap_err();
                assert_eq!(error.culprit().map(Culprit::world_rank), Some(2), "{error}");
                assert!(error.to_string().contains(state), "{error}");
            }
            sleep_ms(4000 * me as u64);
            Ok(())
        });
    }
}

#[test]
fn a_later_timeout_gets_past_a_rank_that_has_timed_out_itself() {
    Ranks::new(3).expect_death(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (first, second) = (world.subset(&[0, 1])?, world.subset(&[1, 2])?);
        world.barrier()?;
        let (team, seconds) = [(&first, 3), (&second, 1), (&None, 0)][me];
        if let Some(team) = team {
            let error = team.run(Barrier::new().timeout(Duration::from_secs(seconds))).unwrap_err();
            assert_eq!(error.culprit().map(Culprit::world_rank), Some(2), "{error}");
        }
        sleep_ms([0, 4000, 600_000][me]);
        Ok(())
    });
}

#[test]
fn a_standing_receive_is_no_stall_and_hides_none() {
    let job = Ranks::new(2).env("UCC_STALL_TIME", "300ms").run(|context| {
        let world = context.world();
        if world.rank() == 1 {
            for (pause, tag) in [(2500, 1), (1500, 2), (0, 0)] {
                sleep_ms(pause);
                world.run(SendTo::new([0], 0, tag))?;
            }
            return Ok(());
        }
        let mut standing = world.post(RecvFrom::new([0], 1, 0))?;
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(800) {
            standing.test();
            sleep_ms(1);
        }
        world.run(RecvFrom::new([0], 1, 1))?;
        world.run(RecvFrom::new([0], 1, 2))?;
        standing.wait().map(drop)
    });
    job.inspect(|outputs| {
        let warnings = warnings(outputs);
        let has_tag =
            |(line, tag): (&&str, u32)| line.contains(&format!("in a receive with tag {tag}"));
        assert!(warnings.len() == 2 && warnings.iter().zip(1..).all(has_tag), "{warnings:#?}");
    });
}

#[test]
fn a_rank_that_dies_in_a_sub_team_is_named_by_its_world_rank() {
    Ranks::new(4).expect_death(3).run(|context| {
        let me = context.world().rank();
        let pair = context.world().split(Some(me as u64 / 2), 0)?.unwrap();
        context.world().barrier()?;
        (me == 3).then(|| die());
        if let (2, Err(error)) = (me, pair.barrier()) {
            assert_eq!(
                (error.rank(), error.culprit().map(Culprit::world_rank)),
                (Some(1), Some(3))
            );
            assert!(error.to_string().contains("rank 1 is world rank 3 (process "), "{error}");
        } else {
            assert!(me < 2);
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_leaves_for_lack_of_memory_is_reported_as_that() {
    // With one arena no memory is reserved ahead, and large fragments need much scratch.
    let job = Ranks::new(3).env("MALLOC_ARENA_MAX", 1).env("UCC_TUNE", "reduce:inf:@dbt");
    job.env("UCC_TL_SHM_DBT_PIPELINE", "thresh=0:fragsize=8M").run(|context| {
        let (world, src, mut dst) = (context.world(), vec![0u64; 2 << 20], vec![0; 2 << 20]);
        if world.rank() == 1 {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            let most = pages.split(' ').next().unwrap().parse::<u64>().unwrap() * 4096 + (2 << 20);
            // SAFETY: the pointer is to a live value.
            unsafe {
                libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: most, rlim_max: most })
            };
        }
        let outcome = world.run(Reduce::new(&src, &mut dst, Op::Sum, 0));
        let error = outcome.and_then(|()| world.barrier()).unwrap_err();
        let expected =
            if world.rank() == 1 { "cannot allocate" } else { "rank 1 has run out of memory" };
        assert!(error.to_string().contains(expected), "{error}");
        Ok(())
    });
}

#[test]
fn a_rank_that_tests_a_stalled_call_in_a_loop_passes_the_blame_on() {
    let job = Ranks::new(3).expect_death(2).env("UCC_STALL_TIME", "1s").run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (first, second) = (world.subset(&[0, 1])?, world.subset(&[1, 2])?);
        introduce(context);
        world.barrier()?;
        sleep_ms(if me == 2 { 600_000 } else { 0 });
        let (team, seconds) = if me == 0 { (first, 3) } else { (second, 4) };
        let mut barrier =
            team.unwrap().post(Barrier::new().timeout(Duration::from_secs(seconds)))?;
        while !barrier.test() {
            sleep_ms(1);
        }
        let error = barrier.wait().unwrap_err();
        assert_eq!(error.culprit().map(Culprit::world_rank), Some(2), "{error}");
        Ok(())
    });
    job.inspect(|outputs| assert_one_warning(outputs, &[name_in(&outputs[2])]));
}

#[test]
fn a_timeout_that_is_noticed_late_still_has_its_cause() {
    Ranks::on_nodes(&[0, 1]).expect_death(1).run_bare(|me| {
        let context = connect()?;
        sleep_ms(600_000 * me as u64);
        let barrier = context.world().post(Barrier::new().timeout(Duration::from_millis(200)))?;
        sleep_ms(1500);
        let error = barrier.wait().unwrap_err();
        assert_eq!(error.culprit().map(Culprit::world_rank), Some(1), "{error}");
        Ok(())
    });
}

#[test]
fn a_timeout_that_is_too_long_for_one_packet_reaches_the_others_with_its_cause() {
    Ranks::new(11).expect_death(10).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let team = world.reorder(&Vec::from_iter((1..11).chain([0])))?;
        let (mut sums, mut bytes) = ([1.0f64; 1000], [[0u8]; 10]);
        world.run(Allreduce::in_place(&mut sums, Op::Sum))?;
        sleep_ms(if me == 10 { 600_000 } else { 0 });
        let error = if me == 0 {
            let receives = bytes.iter_mut().zip(0..).map(|(to, rank)| RecvFrom::new(to, rank, 7));
            team.run(Vec::from_iter(receives).timeout(Duration::from_secs(2)))
        } else {
            team.run(RecvFrom::new([0u8], 9, 0))
        };
        let text = error.unwrap_err().to_string();
        assert!(text.starts_with("timed out") && text.contains("is world rank 10 ("), "{text}");
        assert!(text.contains("allreduce of 8000 bytes (sum of float64) on team"), "{text}");
        Ok(())
    });
}

#[test]
fn ranks_that_disagree_have_no_culprit() {
    Ranks::new(3).run(|context| {
        let team = context.world().reorder(&[1, 2, 0])?;
        let op = if team.rank() == 2 { Op::Max } else { Op::Sum };
        let error = team.run(Allreduce::in_place([1], op)).unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Mismatch, None), "{error}");
        assert_eq!(error.to_string().matches(" is world rank ").count(), 2, "{error}");
        Ok(())
    });
}

#[test]
fn a_rank_that_cannot_be_asked_is_not_blamed() {
    Ranks::on_nodes(&[0, 1]).env("UCC_STATUS_NETWORK", "n").expect_death(1).run_bare(|me| {
        let context = connect()?;
        sleep_ms(600_000 * me as u64);
        let barrier = Barrier::new().timeout(Duration::from_millis(500));
        let error = context.world().run(barrier).unwrap_err();
        assert_eq!((error.rank(), error.culprit()), (Some(1), None), "{error}");
        assert!(error.to_string().contains("the search ends at world rank 1 ("), "{error}");
        Ok(())
    });
}

#[test]
fn the_job_warns_once_after_its_first_ranks_have_gone() {
    let job = Ranks::new(9).env("UCC_STALL_TIME", "1s").run(|context| {
        introduce(context);
        context.world().barrier()?;
        let Some(team) = context.world().subset(&[5, 6, 7, 8])? else { return Ok(()) };
        sleep_ms(if team.rank() == 2 { 3500 } else { 500 });
        team.barrier()
    });
    job.inspect(|outputs| assert_one_warning(outputs, &[name_in(&outputs[7])]));
}

#[test]
fn a_rank_that_leaves_on_an_error_in_a_sub_team_passes_the_blame_on() {
    for (nodes, dies) in [([0; 4], true), ([0, 0, 0, 1], false)] {
        Ranks::on_nodes(&nodes).expect_death(3).run_bare(|me| {
            let context = connect()?;
            let (world, pair) = (context.world(), context.world().subset(&[2, 3])?);
            world.barrier()?;
            (me == 3 && dies).then(|| die());
            sleep_ms(if me == 3 { 600_000 } else { 0 });
            let error = match pair {
                Some(pair) => pair.run(Barrier::new().timeout(Duration::from_secs(2))),
                None => world.subset(&[me, 2])?.unwrap().barrier(),
            };
            let error = error.unwrap_err();
            assert_eq!(error.culprit().map(Culprit::world_rank), Some(3), "{error}");
            assert_eq!(error.rank(), Some(1), "{error}");
            Ok(())
        });
    }
}
