//! The survivors carry on, however many die and whenever.

use std::time::Duration;

use ucc::*;
use ucc_tests::{Ranks, die};

use super::system::{signal_after, sleep_ms};
use super::{assert_says, sum};

/// The world rank of each member.
fn members(team: &Team, context: &Context) -> Result<Vec<usize>> {
    let mut ranks = vec![0; team.size()];
    team.run(Allgather::new([context.world().rank()], &mut ranks)).map(|()| ranks)
}

#[test]
fn survivors_agree_while_more_ranks_die_in_the_shrink() {
    for (first, second, third, micros) in
        [(0, 1, 2, 0), (5, 0, 3, 30), (2, 5, 4, 100), (3, 0, 1, 300), (1, 4, 0, 1000)]
    {
        let job = [first, second, third].into_iter().fold(Ranks::new(6), Ranks::expect_death);
        job.run(|context| {
            let me = context.world().rank();
            let expected = Vec::from_iter((0..6).filter(|it| ![first, second, third].contains(it)));
            if me == first {
                die();
            }
            assert_eq!(context.world().barrier().unwrap_err().kind(), ErrorKind::PeerLost);
            if me == second || me == third {
                let delay = Duration::from_micros(micros * if me == third { 7 } else { 1 });
                signal_after(libc::SIGKILL, delay, Duration::ZERO);
            }
            let mut team = context.world().shrink()?;
            loop {
                match members(&team, context) {
                    Ok(ranks) if ranks == expected => return sum(&team, 9_000),
                    Ok(ranks) => assert!(!ranks.contains(&first), "{ranks:?}"),
                    Err(error) if error.kind() == ErrorKind::PeerLost => team = team.shrink()?,
                    Err(error) => return Err(error),
                }
            }
        });
    }
}

#[test]
fn a_late_survivor_is_kept_and_the_new_team_runs_inline() {
    Ranks::new(4).expect_death(1).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        match me {
            1 => die(),
            // Teams that only some ranks got as far as making must not matter.
            0 => drop((world.subset(&[0, 2, 3])?, world.subset(&[0, 2])?)),
            _ => sleep_ms(if me == 3 { 400 } else { 0 }),
        }
        let team = world.shrink()?;
        assert_eq!(members(&team, context)?, [0, 2, 3]);
        let inline = || context.path_counters().into_iter().find(|it| it.0 == "fast.inline");
        let before = inline();
        for root in (0..3).cycle().take(30) {
            team.run(Bcast::new([7], root))?;
        }
        assert!(inline() > before);
        team.barrier()
    });
}

#[test]
fn a_whole_team_shrinks_to_itself_at_any_size() {
    for size in [1, 2, 67] {
        Ranks::new(size).run_threads(|context| {
            let (first, second) = (context.world().shrink()?, context.world().shrink()?);
            first.abort("the second is another team");
            assert_eq!(members(&second, context)?, Vec::from_iter(0..size));
            context.world().barrier()
        });
    }
}

#[test]
fn a_living_rank_that_stays_away_is_named_after_the_timeout() {
    Ranks::new(2).rank_env(0, "UCC_TIMEOUT", "200ms").run(|context| {
        let world = context.world();
        if world.rank() == 1 {
            return world.run(RecvFrom::new([0], 0, 0));
        }
        let error = world.shrink().unwrap_err();
        assert_says(&error, ErrorKind::TimedOut, &["cannot agree with rank 1"]);
        assert_eq!(error.rank(), Some(1));
        world.run(SendTo::new([0], 1, 0))
    });
}
