//! Ranks that are blocked on each other.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::{Ranks, delaying_transport};

use super::*;

/// Runs a cycle of two ranks, each of which must be described by its part of `words`.
fn assert_fails(words: [&str; 2], cycle: fn(&Team, &Team) -> Result<()>) {
    let job = Ranks::new(2).env("UCC_ON_DEADLOCK", "error").watchdog(Duration::from_secs(20));
    let job = job.run(|context| {
        let (world, other) = (context.world(), context.world().duplicate()?);
        let spare = world.duplicate()?;
        let error = cycle(world, &other).unwrap_err();
        assert_eq!((error.kind(), error.rank().is_some()), (ErrorKind::Deadlock, true), "{error}");
        assert!(words.iter().all(|part| error.to_string().contains(part)), "{error}");
        spare.barrier()
    });
    job.inspect(|outputs| assert_one_warning(outputs, &["deadlock", words[0], words[1]]));
}

#[test]
fn both_in_a_receive() {
    let words = [0, 1]
        .map(|rank| format!("waits to receive from world rank {rank} in a receive with tag 7"));
    assert_fails([&words[0], &words[1]], |world, _| {
        world.run(RecvFrom::new([0], 1 - world.rank(), 7))
    });
}

#[test]
fn both_in_a_long_send() {
    assert_fails(["waits to send to world rank 0", "waits to send to world rank 1"], |world, _| {
        world.run(SendTo::new(vec![0u8; 16 << 20], 1 - world.rank(), 0))
    });
}

#[test]
fn with_different_tags() {
    assert_fails(["barrier with tag 0 on team", "barrier with tag 1 on team"], |world, _| {
        world.run(Barrier::new().tag(world.rank() as u16))
    });
}

#[test]
fn on_two_teams_in_opposite_orders() {
    assert_fails(["in barrier on team", "(sum of int32) on team"], |world, other| {
        match world.rank() {
            0 => world.barrier(),
            _ => other.run(Allreduce::in_place([1], Op::Sum)),
        }
    });
}

#[test]
fn a_ring_of_pairs_on_different_nodes_fails_every_call() {
    let job = Ranks::on_nodes(&[0, 1, 2, 3]).env("UCC_ON_DEADLOCK", "error").run_bare(|me| {
        let context = connect()?;
        let pair = |first: usize| context.world().subset(&[first, (first + 1) % 4]);
        let (own, _previous, spare) = (pair(me)?.unwrap(), pair((me + 3) % 4)?, context.world());
        assert_eq!(own.barrier().unwrap_err().kind(), ErrorKind::Deadlock);
        spare.barrier()
    });
    let ranks = ["world rank 0 (", "world rank 1 (", "world rank 2 (", "world rank 3 ("];
    job.inspect(|outputs| assert_one_warning(outputs, &ranks));
}

#[test]
fn by_default_it_is_a_warning_and_another_thread_may_break_it() {
    let job = Ranks::new(2).run(|context| {
        let (world, other) = (context.world(), 1 - context.world().rank());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                sleep_ms(7500);
                world.run(SendTo::new([5], other, 0)).unwrap();
            });
            let mut got = [0];
            world.run(RecvFrom::new(&mut got, other, 0)).map(|()| assert_eq!(got, [5]))
        })
    });
    job.inspect(|outputs| assert_one_warning(outputs, &["deadlock"]));
}

#[test]
fn ranks_that_poll_for_each_other_as_they_work_are_in_none() {
    for progress_thread in [false, true] {
        let job = Ranks::new(2).env("UCC_ON_DEADLOCK", "error").run_bare(|me| {
            let context = Context::builder().progress_thread(progress_thread).build()?;
            // As the C interface does, where a loop that only polled would count as blocked.
            (!progress_thread).then(|| context.raw().set_waits_by_polling());
            let (start, mut receive) =
                (Instant::now(), context.world().post(RecvFrom::new([0], 1 - me, 0))?);
            while start.elapsed() < Duration::from_millis(4500) {
                receive.test();
                sleep_ms(1);
            }
            context.world().run(SendTo::new([0], 1 - me, 0))?;
            receive.wait().map(drop)
        });
        job.inspect(|outputs| assert_eq!(warnings(outputs), [""; 0]));
    }
}

#[test]
fn a_loop_that_only_polls_is_blocked_where_there_is_no_other_way_to_wait() {
    Ranks::new(2).env("UCC_ON_DEADLOCK", "error").watchdog(Duration::from_secs(30)).run(
        |context| {
            context.raw().set_waits_by_polling();
            let mut barrier =
                context.world().post(Barrier::new().tag(context.world().rank() as u16))?;
            while !barrier.test() {}
            assert_eq!(barrier.wait().unwrap_err().kind(), ErrorKind::Deadlock);
            Ok(())
        },
    );
}

#[test]
fn a_message_that_the_network_holds_up_closes_no_cycle() {
    static DOWN_SINCE: OnceLock<Instant> = OnceLock::new();
    let is_up = || DOWN_SINCE.get().is_none_or(|time| time.elapsed().as_millis() > 4500);
    let job = Ranks::on_nodes(&[0, 1]).env("UCC_ON_DEADLOCK", "error").run_bare(move |me| {
        let context = Context::builder().transport(delaying_transport(is_up)).build()?;
        let world = context.world();
        if me == 0 {
            world.run(SendTo::new([0], 1, 0))?;
            return world.run(RecvFrom::new([0], 1, 0));
        }
        DOWN_SINCE.get_or_init(Instant::now);
        world.run(RecvFrom::new([0], 0, 0))?;
        world.run(SendTo::new([0], 0, 0))
    });
    job.inspect(|outputs| assert_eq!(warnings(outputs), [""; 0]));
}
