//! Long runs hold no more than short ones, and teardown leaves nothing.

use ucc::*;
use ucc_tests::usage::{descriptors, mappings, resident_kib, threads};
use ucc_tests::{Ranks, die};

use super::sum;
use super::system::sleep_ms;

/// The longest that a run may grow after its first quarter. A word for each call is far more.
const SLACK_KIB: usize = 128;

fn assert_flat(rounds: usize, mut round: impl FnMut(usize) -> Result<()>) -> Result<()> {
    (0..rounds / 4).try_for_each(&mut round)?;
    let before = (resident_kib(), descriptors(), mappings());
    (rounds / 4..rounds).try_for_each(&mut round)?;
    let after = (resident_kib(), descriptors(), mappings());
    assert!(after.0 <= before.0 + SLACK_KIB, "from {before:?} to {after:?}");
    assert_eq!((after.1, after.2), (before.1, before.2));
    Ok(())
}

/// Processes that share a core with others hand over slowly, so these ranks take turns on one
/// thread.
fn pair() -> Result<Vec<Team>> {
    run_threads(2, |context| context.world().duplicate())
}

fn sum_on_both(teams: &[Team], value: usize) -> Result<()> {
    let post = |team: &Team| team.post(Allreduce::in_place([value], Op::Sum));
    let mut requests = [post(&teams[0])?, post(&teams[1])?];
    while !(requests[0].test() & requests[1].test()) {}
    requests.into_iter().try_for_each(|it| it.wait().map(|it| assert_eq!(it.dst, [2 * value])))
}

#[test]
fn ten_thousand_teams_of_which_some_fail() {
    Ranks::new(1).run_bare(|_| {
        let parents = pair()?;
        assert_flat(10_000, |round| {
            let teams = [parents[0].duplicate()?, parents[1].duplicate()?];
            sum_on_both(&teams, round)?;
            if round % 2 == 0 {
                // It arrives when its team has gone, and must not be kept.
                teams[0].run(SendTo::new([0u8; 400], 1, 0))?;
            }
            // A context remembers 1,024 failures, and has that many before it is measured.
            if round % 10 == 0 || round < 1100 {
                teams[1].abort("enough");
            }
            Ok(())
        })
    });
}

#[test]
fn a_million_calls() {
    Ranks::new(1).run_bare(|_| {
        let teams = pair()?;
        assert_flat(1_000_000, |round| sum_on_both(&teams, round))
    });
}

#[test]
fn contexts_come_and_go() {
    Ranks::new(2).run_bare(|_| {
        assert_flat(40, |_| sum(Context::builder().progress_thread(true).build()?.world(), 2))
    });
}

#[test]
fn teardown_leaves_nothing_whether_rank_kind_early_late_or_dead() {
    Ranks::new(4).expect_death(3).run_bare(|me| {
        let before = (descriptors(), threads(), mappings());
        let context = Context::builder().progress_thread(true).build()?;
        let team = context.world().duplicate()?;
        context.world().run(Alltoall::new(vec![me; 40_000], vec![0; 40_000]))?;
        if me == 3 {
            die();
        }
        drop(team.post(Allreduce::in_place(vec![1; 1 << 18], Op::Sum)));
        sleep_ms(50 * me as u64);
        drop((team, context));
        assert_eq!((descriptors(), threads(), mappings()), before);
        Ok(())
    });
}

#[test]
fn the_count_of_threads_drops_at_the_join() {
    Ranks::new(1).run_bare(|_| {
        let before = threads();
        for _ in 0..5000 {
            let (stop, stopped) = std::sync::mpsc::channel::<()>();
            let thread = std::thread::spawn(move || _ = stopped.recv());
            assert_eq!(threads(), before + 1);
            drop(stop);
            thread.join().unwrap();
            assert_eq!(threads(), before);
        }
        Ok(())
    });
}
