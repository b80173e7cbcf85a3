//! Requests that are forgotten, dropped or unwound, and what outlives what.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use ucc::bootstrap::{Job, Rendezvous};
use ucc::*;
use ucc_tests::{Ranks, die};

const COUNT: usize = 1 << 18;

#[test]
fn an_abandoned_request_keeps_its_buffers_and_serves_the_others() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        for way in ["forget", "drop", "panic", "drop persistent", "forget persistent"] {
            let input = Arc::new(vec![1; COUNT]);
            let call = Allreduce::new(input.clone(), vec![0; COUNT], Op::Sum);
            if world.rank() == 1 {
                // Joins only when rank 0 has let go, so the request is surely in flight.
                world.run(RecvFrom::new([0u8], 0, 0))?;
                assert!(world.post(call)?.wait()?.dst == vec![2; COUNT]);
                world.barrier()?;
                continue;
            }
            match way {
                "forget" => std::mem::forget(world.post(call)?),
                "drop" => drop(world.post(call)?),
                "panic" => {
                    let unwound = catch_unwind(AssertUnwindSafe(|| {
                        let _request = world.post(call);
                        panic!("on purpose");
                    }));
                    assert!(unwound.is_err());
                }
                _ => {
                    let mut persistent = world.persistent(call)?;
                    persistent.start()?;
                    if way.starts_with("forget") {
                        std::mem::forget(persistent);
                    }
                }
            }
            assert_eq!(Arc::strong_count(&input), 2, "{way}");
            let bystanders = [vec![7; COUNT], vec![7; COUNT]];
            world.run(SendTo::new([0u8], 1, 0))?;
            world.barrier()?;
            while !way.starts_with("forget") && Arc::strong_count(&input) > 1 {
                context.progress();
            }
            assert!(bystanders.iter().flatten().all(|&value| value == 7), "{way}");
        }
        Ok(())
    });
}

#[test]
fn teams_and_requests_keep_their_context_alive() {
    Ranks::new(2).run_bare(|me| {
        let team = Context::from_env()?.world().duplicate()?;
        team.barrier()?;
        let request = team.post(Allreduce::in_place(vec![me; COUNT], Op::Sum))?;
        drop(team);
        assert!(request.wait()?.dst == vec![1; COUNT]);
        Ok(())
    });
}

#[test]
fn buffers_come_back_after_a_timeout() {
    Ranks::new(2).run(|context| {
        let (world, timeout) = (context.world(), Duration::from_millis(50));
        let (first, second) = (world.duplicate()?, world.duplicate()?);
        if world.rank() == 0 {
            let (call, outcome) = first.post(Bcast::new(vec![7; 9], 1).timeout(timeout))?.finish();
            assert_eq!(
                (call.buffer, outcome.unwrap_err().kind()),
                (vec![7; 9], ErrorKind::TimedOut)
            );
            let error = second.run(RecvFrom::new([0], 1, 0).timeout(timeout)).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)));
        }
        world.barrier()
    });
}

#[test]
fn a_failed_thread_ends_its_job_with_its_own_failure() {
    Ranks::new(1).run_bare(|_| {
        let with_rank_one = |failure: fn() -> Result<()>| {
            run_threads(3, |context| match context.world().rank() {
                1 => failure(),
                _ => context.world().barrier(),
            })
        };
        let error = with_rank_one(|| Err(Error::new(ErrorKind::Config, "mine"))).unwrap_err();
        assert_eq!(error.to_string(), "mine");
        let panic = catch_unwind(|| with_rank_one(|| panic!("mine"))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"mine"));
        Ok(())
    });
}

/// A bootstrap whose process is killed at the start of some exchange.
struct Doomed(Rendezvous, usize);

impl Oob for Doomed {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        self.1 = self.1.checked_sub(1).unwrap_or_else(|| die());
        self.0.start(mine)
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        self.0.poll()
    }
}

/// The library's entries in the places where shared memory and sockets can outlive a process.
fn leftovers() -> BTreeSet<String> {
    let folders = ["/dev/shm".into(), std::env::temp_dir()];
    let entries = folders.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let names = entries.filter(|entry| !entry.path().is_dir()).map(|entry| entry.path());
    names.map(|path| path.display().to_string()).filter(|path| path.contains("ucc")).collect()
}

#[test]
fn a_rank_killed_at_any_step_of_set_up_is_named_and_leaves_nothing() {
    let before = leftovers();
    for (victim, exchanges) in [(0, 0), (2, 1), (1, 2), (0, 3), (2, 4)] {
        Ranks::new(3).expect_death(victim).run_bare(|me| {
            let lives_for = if me == victim { exchanges } else { usize::MAX };
            let mut oob = Doomed(Job::from_env()?.connect()?, lives_for);
            let error = Context::builder().build_with(&mut oob).unwrap_err();
            assert_eq!(
                (error.kind(), error.rank()),
                (ErrorKind::PeerLost, Some(victim)),
                "{error}"
            );
            Ok(())
        });
    }
    assert_eq!(leftovers().difference(&before).next(), None);
}
