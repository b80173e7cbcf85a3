//! Each fast path runs when it should, and all collectives are right with and without them.

use std::sync::Barrier as Gate;

use ucc::*;
use ucc_tests::{Case, Ranks, configured, force_each};

/// All but the request cache, which only the C interface has.
const PATHS: [&str; 5] = ["inline", "call_cache", "short_send", "short_recv", "eager_recv"];

fn hits(context: &Context, path: &str) -> u64 {
    let name = format!("fast.{path}");
    context.path_counters().into_iter().find(|counter| counter.0 == name).unwrap().1
}

/// Rank 0 broadcasts and sends, and rank 1 receives each message only once it has arrived.
fn talk_in_step(team: &Team, gate: &Gate) -> Result<()> {
    for value in 1..=3 {
        let mut data = [[if team.rank() == 0 { value } else { 0 }]; 2];
        for turn in 0..2 {
            if team.rank() == turn {
                team.run(Bcast::new(&mut data[0], 0))?;
                match turn {
                    0 => team.run(SendTo::new(&data[1], 1, 0))?,
                    _ => team.run(RecvFrom::new(&mut data[1], 0, 0))?,
                }
            }
            gate.wait();
        }
        assert_eq!(data, [[value]; 2]);
    }
    Ok(())
}

#[test]
fn each_path_is_counted_and_can_be_switched_off() {
    // The hits of `PATHS` on rank 0 and on rank 1.
    for (setting, expected) in [
        ("all", [[3, 2, 3, 0, 0], [3, 2, 0, 3, 3]]),
        ("^all", [[0; 5]; 2]),
        ("^inline", [[0, 2, 0, 0, 0], [0, 2, 0, 0, 6]]),
        ("^call_cache", [[3, 0, 3, 0, 0], [3, 0, 0, 3, 3]]),
        ("^short_send", [[0, 2, 0, 0, 0], [3, 2, 0, 3, 3]]),
        ("^short_recv", [[3, 2, 3, 0, 0], [0, 2, 0, 0, 6]]),
        ("^eager_recv", [[3, 2, 3, 0, 0], [3, 2, 0, 3, 0]]),
    ] {
        let gate = Gate::new(2);
        Ranks::new(2).env("UCC_FAST_PATHS", setting).run_threads(|context| {
            // The first message between two ranks opens their ring.
            context.world().barrier()?;
            gate.wait();
            let before = PATHS.map(|path| (path, hits(context, path)));
            talk_in_step(context.world(), &gate)?;
            let counted = before.map(|(path, before)| hits(context, path) - before);
            assert_eq!(counted, expected[context.world().rank()]);
            Ok(())
        });
    }
}

#[test]
fn averages_and_custom_reductions_never_run_inline() {
    Ranks::new(1).run(|context| {
        let (world, mut out) = (context.world(), [0.0f32]);
        world.run(Allreduce::new([2.0], &mut out, Op::Sum))?;
        world.run(Allreduce::new([2.0], &mut out, Op::Avg))?;
        world.run(Allreduce::new([2.0], &mut out, Reduction::from_fn(f32::max)))?;
        assert_eq!(hits(context, "inline"), 1);
        Ok(())
    });
}

#[test]
fn survivors_of_a_failed_team_and_idle_receives_keep_the_inline_path() {
    let gate = Gate::new(2);
    Ranks::new(2).run_threads(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let survivors = world.duplicate()?;
        world.abort("on purpose");
        assert_eq!(world.run(Bcast::new([1], me)).unwrap_err().kind(), ErrorKind::Aborted);
        // This takes the aborts out of the way.
        survivors.barrier()?;
        gate.wait();
        let before = hits(context, "inline");
        talk_in_step(&survivors, &gate)?;
        assert_eq!(hits(context, "inline"), before + 3);

        let idle = survivors.post(RecvFrom::new([0], 1 - me, 9))?;
        gate.wait();
        talk_in_step(&survivors, &gate)?;
        assert_eq!(hits(context, "inline"), before + 6);
        gate.wait();
        survivors.run(SendTo::new([me], 1 - me, 9))?;
        assert_eq!(idle.wait()?.buffer, [1 - me]);
        Ok(())
    });
}

#[test]
fn a_loop_of_inline_calls_still_serves_a_posted_receive() {
    let is_sent = std::sync::atomic::AtomicBool::new(false);
    Ranks::new(2).run_threads(|context| {
        let (world, order) = (context.world(), std::sync::atomic::Ordering::SeqCst);
        let Some(alone) = world.subset(&[0])? else {
            world.run(SendTo::new(vec![7u8; 8 << 20], 0, 0))?;
            is_sent.store(true, order);
            return Ok(());
        };
        let receive = world.post(RecvFrom::new(vec![0u8; 8 << 20], 1, 0))?;
        while !is_sent.load(order) || hits(context, "inline") == 0 {
            alone.run(Allreduce::new([1], [0], Op::Sum))?;
        }
        assert!(receive.wait()?.buffer.iter().all(|&byte| byte == 7));
        Ok(())
    });
}

#[test]
fn every_collective_with_and_without_fast_paths_and_spare_cores() {
    for size in [2, 3, 4, 6, 9] {
        Ranks::new(size).run_bare(|me| {
            let own = format!("^{}", PATHS[me % PATHS.len()]);
            for (paths, oversubscribed) in [("all", "n"), ("^all", "n"), ("^all", "y"), (&own, "n")]
            {
                let settings = [("UCC_FAST_PATHS", paths), ("UCC_OVERSUBSCRIBED", oversubscribed)];
                let context = configured(&settings)?.build()?;
                let world = context.world();
                assert_eq!(world.raw().topology().oversubscribed, oversubscribed == "y");
                // The second of two like calls is in the call cache.
                for case in Case::all(&[1, 300, 200_000 / size / size]) {
                    case.check(world)?;
                    Case { seed: !case.seed, ..case }.check(world)?;
                }
                Case::check_together(Case::all(&[2]), world)?;
                let ran = ["call_cache", "short_send"].map(|path| hits(&context, path) > 0);
                assert!(paths != "all" || ran == [true; 2]);
                assert!(paths != "^all" || PATHS.iter().all(|path| hits(&context, path) == 0));
            }
            Ok(())
        });
    }
}

#[test]
fn every_flat_algorithm_without_fast_paths_and_with_spare_cores() {
    Ranks::new(3).env("UCC_OVERSUBSCRIBED", "n").run_bare(|_| {
        for paths in ["all", "^all"] {
            let cases = Vec::from_iter(Case::all(&[1, 9000]));
            assert_eq!(force_each("basic", &[("UCC_FAST_PATHS", paths)], &cases)?, [""; 0]);
        }
        Ok(())
    });
}

#[test]
fn ranks_must_agree_on_oversubscription_and_name_real_paths() {
    Ranks::new(2).run_bare(|me| {
        for (name, value, complaint) in [
            ("UCC_OVERSUBSCRIBED", ["y", "n"][me], "UCC_OVERSUBSCRIBED differs"),
            ("UCC_FAST_PATHS", "^inlin", "of inline, call_cache"),
        ] {
            let error = configured(&[(name, value)])?.build().unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(())
    });
}
