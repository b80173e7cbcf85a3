//! Tagged calls are as safe as untagged ones.

use ucc::*;
use ucc_tests::Ranks;
use ucc_tests::in_flight::check_one_tag;
use ucc_tests::usage::resident_kib;

#[test]
fn calls_in_flight_with_one_tag_keep_their_own_data() {
    for size in [2, 3, 5] {
        Ranks::new(size).run(|context| check_one_tag(&[1, 700, 40_000], context.world()));
    }
}

#[test]
fn different_tags_are_made_in_any_order_beside_a_persistent_request() {
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let mut kept = world.persistent(Allreduce::in_place([0], Op::Sum).tag(0))?;
        for round in 0..50 {
            kept.get_mut()?.dst = [round];
            kept.start()?;
            let tags = [0, 1, 2, 3, 4, 5].map(|at| [0, 1, u16::MAX][(at + me) % 3]);
            let value = |at: usize| 1000 * usize::from(tags[at]) + 100 * (at / 3) + round;
            let post = |at| world.post(Allreduce::in_place([value(at)], Op::Sum).tag(tags[at]));
            let requests = (0..6).map(post).collect::<Result<Vec<_>>>()?;
            for (at, request) in requests.into_iter().enumerate() {
                assert_eq!(request.wait()?.dst, [3 * value(at)]);
            }
            assert_eq!(kept.wait()?.dst, [3 * round]);
        }
        Ok(())
    });
}

/// Goes on with calls of this tag, none of which may deliver another's data, until one fails.
fn assert_later_calls_fail(team: &Team, tag: Option<u16>) {
    let error = (10..1000).find_map(|value| {
        let mut data = [if team.rank() == 0 { value } else { 0 }];
        let call = Bcast::new(&mut data, 0);
        let outcome = team.run(if let Some(tag) = tag { call.tag(tag) } else { call });
        assert!(outcome.is_err() || data == [value], "{data:?} in place of {value}");
        outcome.and_then(|()| team.barrier()).err()
    });
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Mismatch));
}

#[test]
fn a_refused_call_or_one_with_two_roots_leaves_its_data_to_no_later_call() {
    Ranks::new(2).run(|context| {
        let me = context.world().rank();
        for (tag, other_root) in [(None, 1), (None, 9), (Some(3), 1), (Some(3), 9)] {
            let team = context.world().duplicate()?;
            let call = Bcast::new([1], [0, other_root][me]);
            let outcome = team.run(if let Some(tag) = tag { call.tag(tag) } else { call });
            assert_eq!(outcome.is_err(), (me, other_root) == (1, 9));
            assert_later_calls_fail(&team, tag);
        }
        Ok(())
    });
}

#[test]
fn a_refusal_is_found_where_the_peers_message_came_first() {
    Ranks::new(2).run(|context| {
        let (world, team) = (context.world(), context.world().duplicate()?);
        if world.rank() == 0 {
            team.run(Bcast::new([1], 0))?;
        }
        world.barrier()?;
        if world.rank() == 1 {
            assert!(team.run(Bcast::new([1], 9)).is_err());
        }
        assert_later_calls_fail(&team, None);
        Ok(())
    });
}

#[test]
fn a_refusal_is_found_however_many_calls_follow_it() {
    Ranks::new(2).run(|context| {
        for tag in [None, Some(3)] {
            let team = context.world().duplicate()?;
            let post = |root| {
                let call = Reduce::in_place([1], Op::Sum, root);
                team.post(if let Some(tag) = tag { call.tag(tag) } else { call })
            };
            let first = post([0, 9][team.rank()]);
            let _later = Vec::from_iter((0..500).map(|_| post(0)));
            match first {
                Ok(request) => assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Mismatch),
                Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidArgument),
            }
            context.world().barrier()?;
        }
        Ok(())
    });
}

#[test]
fn every_tag_again_and_again_takes_no_more_memory() {
    Ranks::new(1).run(|context| {
        let use_all =
            || (0..=u16::MAX).try_for_each(|it| context.world().run(Barrier::new().tag(it)));
        let at_first = resident_kib();
        use_all()?;
        let after_one = resident_kib();
        (0..4).try_for_each(|_| use_all())?;
        assert!(after_one <= at_first + 4096 && resident_kib() <= after_one + 64);
        Ok(())
    });
}

#[test]
fn runs_match_in_the_order_of_their_starts_whichever_request_they_belong_to() {
    Ranks::new(2).run(|context| {
        let (world, bcast) = (context.world(), |value| Bcast::new([value], 0).tag(7));
        if world.rank() == 1 {
            return (1..=6).try_for_each(|value| {
                assert_eq!(world.post(bcast(0))?.wait()?.buffer, [value]);
                Ok(())
            });
        }
        let (never_started, mut kept) = (world.persistent(bcast(0))?, world.persistent(bcast(0))?);
        drop(never_started);
        (1..=6).try_for_each(|value| {
            kept.get_mut()?.buffer = [value];
            if value % 3 == 1 { world.run(bcast(value)) } else { kept.run().map(drop) }
        })
    });
}

#[test]
fn a_call_made_before_a_refusal_does_not_take_the_refused_ones_place() {
    Ranks::new(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let mut first = world.persistent(Bcast::new([1], 1).tag(7))?;
        let second = world.persistent(Bcast::new([2], [9, 1][me]).tag(7));
        let outcome = first.run().map(|first| first.buffer);
        match second {
            Ok(mut second) => drop(second.run()),
            Err(_) => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch),
        }
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
        Ok(())
    });
}

#[test]
fn a_refusal_is_found_however_many_refusals_follow_it() {
    Ranks::new(2).run(|context| {
        for tag in [None, Some(3)] {
            let team = context.world().duplicate()?;
            let bcast = |root| {
                let call = Bcast::new([0], root);
                team.run(if let Some(tag) = tag { call.tag(tag) } else { call })
            };
            assert!((0..[3000, 1000][team.rank()]).all(|_| bcast(9).is_err()));
            if team.rank() == 1 {
                assert_eq!(bcast(0).unwrap_err().kind(), ErrorKind::Mismatch);
            }
            context.world().barrier()?;
        }
        Ok(())
    });
}
