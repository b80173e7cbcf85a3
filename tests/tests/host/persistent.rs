//! A persistent request runs its descriptor as it is now, or refuses to start.

use std::time::Duration;

use ucc::*;
use ucc_tests::Ranks;

/// `changed` is refused in the place of `original`, which runs again once it is back.
#[track_caller]
fn assert_refused<T: Operation + Send + 'static>(
    team: &Team,
    original: T,
    changed: T,
    cause: &str,
) {
    let mut persistent = team.persistent(original).unwrap();
    persistent.run().unwrap();
    let original = std::mem::replace(persistent.get_mut().unwrap(), changed);
    for _ in 0..2 {
        let error = persistent.start().unwrap_err();
        let is_explained = error.to_string().contains(cause);
        assert!(error.kind() == ErrorKind::InvalidArgument && is_explained, "{error:?}");
    }
    *persistent.get_mut().unwrap() = original;
    persistent.run().unwrap();
}

#[test]
fn another_operation_tag_root_peer_or_count_is_refused() {
    Ranks::new(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let add = &Reduction::from_fn(|a: u32, b| a + b);
        let sum = || Allreduce::new([1u32], [0], Op::Sum);
        let custom = || Allreduce::new([1u32], [0], add);
        assert_refused(world, sum(), Allreduce::new([1], [0], Op::Max), "sum by max");
        assert_refused(world, sum(), Allreduce::new([1], [0], Op::Avg), "sum by avg");
        assert_refused(world, sum(), custom(), "sum by custom");
        assert_refused(world, custom(), sum(), "custom by sum");
        let scatter = |op| ReduceScatterv::new([1; 2], [0], [1, 1], op);
        assert_refused(world, scatter(Op::Min), scatter(Op::Prod), "min by prod");

        assert_refused(world, sum(), sum().tag(1), "tags");
        assert_refused(world, sum().tag(2), sum().tag(3), "tags");
        assert_refused(world, Barrier::new().tag(4), Barrier::new(), "tags");
        assert_refused(world, Bcast::new([1], 0), Bcast::new([1], 1), "ranks");
        let gather = |starts| Allgatherv::new([1], Blocks::at([0; 2], [1, 1], starts));
        assert_refused(world, gather([0, 1]), gather([1, 0]), "counts");
        assert_refused(world, gather([0, 1]), gather([0, 2]), "the buffer has 2");
        let swap = |peer, tag| (SendTo::new([1], peer, tag), RecvFrom::new([0], peer, tag));
        assert_refused(world, swap(1 - me, 0), swap(1 - me, 1), "tags");
        assert_refused(world, swap(1 - me, 0), swap(me, 0), "ranks");
        // No refusal has taken a place in the team's order.
        world.barrier()
    });
}

#[test]
fn another_closure_is_run() {
    Ranks::new(2).run(|context| {
        let (world, mine) = (context.world(), [10 + context.world().rank()]);
        let mut reduce =
            world.persistent(Allreduce::new(mine, [0], Reduction::from_fn(usize::max)))?;
        assert_eq!(reduce.run()?.dst, [11]);
        for bias in 0..3 {
            *reduce.get_mut()? =
                Allreduce::new(mine, [0], Reduction::from_fn(move |a, b| a + b + bias));
            assert_eq!(reduce.run()?.dst, [21 + bias]);
        }
        Ok(())
    });
}

#[test]
fn another_timeout_applies() {
    const SHORT: Duration = Duration::from_millis(20);
    Ranks::new(2).run(|context| {
        let world = context.world();
        let teams = [world.duplicate()?, world.duplicate()?];
        let mut patient = world.persistent(Barrier::new().timeout(SHORT))?;
        *patient.get_mut()? = Barrier::new();
        if world.rank() == 0 {
            let mut barrier = teams[0].persistent(Barrier::new())?;
            *barrier.get_mut()? = Barrier::new().timeout(SHORT);
            assert_eq!(barrier.run().unwrap_err().kind(), ErrorKind::TimedOut);
            let receive = |timeout| RecvFrom::new([0], 1, 0).timeout(timeout);
            let mut transfer = teams[1].persistent(receive(Duration::MAX))?;
            *transfer.get_mut()? = receive(SHORT);
            assert_eq!(transfer.run().unwrap_err().kind(), ErrorKind::TimedOut);
        }
        patient.run()?;
        world.barrier()
    });
}

#[test]
fn a_start_that_one_rank_refuses_leaves_its_data_to_no_later_run() {
    Ranks::new(2).run(|context| {
        for tag in [None, Some(3)] {
            let team = context.world().duplicate()?;
            let call = |value: i32, op| {
                let call = Allreduce::new([value], [0], op);
                if let Some(tag) = tag { call.tag(tag) } else { call }
            };
            let mut persistent = team.persistent(call(0, Op::Sum))?;
            let kinds = [1, 10, 100].map(|value| {
                let op = if (team.rank(), value) == (0, 10) { Op::Max } else { Op::Sum };
                *persistent.get_mut().unwrap() = call(value, op);
                persistent.run().map(|call| call.dst).map_err(|error| error.kind())
            });
            let second = [ErrorKind::InvalidArgument, ErrorKind::Mismatch][team.rank()];
            assert_eq!(kinds, [Ok([2]), Err(second), Err(ErrorKind::Mismatch)]);
        }
        Ok(())
    });
}
