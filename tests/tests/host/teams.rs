//! Teams that are split, duplicated, reordered and aborted.

use ucc::*;
use ucc_tests::{Case, Ranks};

/// The world ranks of a team's members, in the team's order.
fn members(world: &Team, team: &Team) -> Result<Vec<usize>> {
    Ok(team.post(Allgather::new([world.rank()], vec![0; team.size()]))?.wait()?.dst)
}

#[test]
fn derived_teams_have_the_members_asked_for() {
    Ranks::new(5).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let half = world.split((me != 2).then_some(me as u64 % 2), -(me as i64))?;
        assert_eq!(half.is_none(), me == 2);
        if let Some(half) = half {
            assert_eq!(members(world, &half)?, [[4, 0], [3, 1]][me % 2]);
            Case::all(&[5]).try_for_each(|case| case.check(&half).map(drop))?;
        }
        let reordered = world.reorder(&[3, 0, 4, 1, 2])?;
        assert_eq!(members(world, &reordered)?, [3, 0, 4, 1, 2]);
        Case::all(&[5]).try_for_each(|case| case.check(&reordered).map(drop))?;
        match reordered.subset(&[2, 0])? {
            Some(pair) => assert_eq!(members(world, &pair)?, [4, 3]),
            None => assert!(me < 3),
        }
        for order in [&[0, 1][..], &[0, 1, 2, 3, 3], &[0, 1, 2, 3, 5]] {
            assert_eq!(world.reorder(order).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        Ok(())
    });
}

#[test]
fn duplicates_never_match_each_other() {
    Ranks::new(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let teams = [world.duplicate()?, world.duplicate()?];
        let post = |index: usize| teams[index].post(Allreduce::in_place([index + 1], Op::Sum));
        let (first, second) = (post(me)?, post(1 - me)?);
        assert_eq!([first.wait()?.dst, second.wait()?.dst], [[2 * me + 2], [4 - 2 * me]]);
        Ok(())
    });
}

#[test]
fn an_abort_from_another_thread_reaches_every_rank_and_spares_other_teams() {
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let team = world.duplicate()?;
        let error = std::thread::scope(|scope| {
            if me == 1 {
                scope.spawn(|| team.abort("enough"));
            }
            team.run(RecvFrom::new([0], (me + 1) % 3, 0)).unwrap_err()
        });
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(1)));
        assert!(team.failure().unwrap().to_string().contains("enough"));
        world.barrier()
    });
}
