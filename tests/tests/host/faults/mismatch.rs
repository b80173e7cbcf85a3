//! Ranks that disagree about a call, a setting or a length.

use ucc::*;
use ucc_tests::{Ranks, tampering_transport};

use super::{COUNTS, assert_says, sum};

#[test]
fn every_disagreement_shows_both_calls_on_every_rank() {
    Ranks::new(3).run(|context| {
        let (world, is_odd) = (context.world(), context.world().rank() == 1);
        for count in COUNTS {
            let allreduce = |team: &Team, count, op: Op| {
                team.run(Allreduce::new(vec![1; count], vec![0; count], op))
            };
            let bcast = |team: &Team, root| {
                let mut data = vec![team.rank(); count];
                team.run(Bcast::new(&mut data, root))?;
                assert!(data == vec![root; count]);
                // A rank that only sent learns of it by the end of these.
                team.barrier().and_then(|()| team.barrier())
            };
            let check = |parts: [&str; 2], call: &dyn Fn(&Team) -> Result<()>| {
                assert_says(&call(&world.duplicate()?).unwrap_err(), ErrorKind::Mismatch, &parts);
                sum(world, count)
            };
            let sizes = [4, 8].map(|width| format!("of {} bytes", width * count));
            check([&sizes[0], &sizes[1]], &|team| {
                allreduce(team, count << usize::from(is_odd), Op::Sum)
            })?;
            check(["sum", "max"], &|team| {
                allreduce(team, count, if is_odd { Op::Max } else { Op::Sum })
            })?;
            check(["int32", "float32"], &|team| match is_odd {
                true => team.run(Allreduce::new(vec![1f32; count], vec![0.; count], Op::Sum)),
                false => allreduce(team, count, Op::Sum),
            })?;
            check(["allreduce", "bcast"], &|team| match is_odd {
                true => bcast(team, 0),
                false => allreduce(team, count, Op::Sum),
            })?;
            check(["root 0", "root 1"], &|team| bcast(team, is_odd.into()))?;
            check(["root 0", "root 2"], &|team| bcast(team, if is_odd { 2 } else { 0 }))?;
        }
        Ok(())
    });
}

#[test]
fn tagged_calls_that_only_receive_find_their_disagreement() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        let error = world.run(Bcast::new([0], 1 - world.rank()).tag(5)).unwrap_err();
        assert_says(&error, ErrorKind::Mismatch, &["root 0", "root 1"]);
        Ok(())
    });
}

#[test]
fn a_setting_that_differs_is_named_at_set_up() {
    for (name, value) in [("UCC_TUNE", "allreduce:@ring"), ("UCC_CLS", "basic"), ("UCC_TLS", "shm")]
    {
        Ranks::new(3).rank_env(2, name, value).run_bare(|_| {
            let parts = [name, "rank 0 and rank 2"];
            assert_says(&Context::from_env().unwrap_err(), ErrorKind::Mismatch, &parts);
            Ok(())
        });
    }
}

#[test]
fn one_ranks_bad_setting_reaches_all() {
    for name in ["UCC_STALL_TIME", "UCC_CONFIG_FILE"] {
        Ranks::new(3).rank_env(1, name, "/no such thing").run_bare(|me| {
            let parts = [name, if me == 1 { "" } else { "rank 1: " }];
            assert_says(&Context::from_env().unwrap_err(), ErrorKind::Config, &parts);
            Ok(())
        });
    }
}

#[test]
fn a_wrong_length_from_a_peer_fails_the_call_and_stays_inside_its_buffer() {
    /// Shorter packets are the protocol's own.
    const DATA: usize = 500;
    type Lie = fn(&mut Vec<u8>);
    let lies: [(Lie, ErrorKind, &str); 3] = [
        (
            |bytes| {
                if bytes.len() > DATA {
                    bytes.extend([9; 1])
                }
            },
            ErrorKind::Mismatch,
            "more than",
        ),
        (
            |bytes| {
                if bytes.len() > DATA {
                    bytes.resize(1 << 22, 9)
                }
            },
            ErrorKind::Mismatch,
            "more than",
        ),
        (
            |bytes| {
                if bytes.len() > DATA {
                    bytes.pop();
                }
            },
            ErrorKind::Transport,
            "cut short",
        ),
    ];
    for (lie, kind, cause) in lies {
        Ranks::new(2).env("UCC_TLS", "datagram").run_bare(|me| {
            let context = Context::builder().transport(tampering_transport(lie)).build()?;
            let world = context.world();
            for (count, reduces) in
                [(1000, false), (1000, true), (COUNTS[2], false), (COUNTS[2], true)]
            {
                let (team, mut guarded) = (world.duplicate()?, vec![7u32; count + 200]);
                let buffer = &mut guarded[100..][..count];
                let outcome = match reduces {
                    true => team.run(Allreduce::new(vec![1; count], buffer, Op::Sum)),
                    false => team.run((
                        SendTo::new(vec![1; count], 1 - me, 0),
                        RecvFrom::new(buffer, 1 - me, 0),
                    )),
                };
                match outcome.unwrap_err() {
                    error if count == 1000 => assert_says(&error, kind, &[cause]),
                    error => {
                        assert!(error.to_string().contains("the exchange with rank"), "{error}")
                    }
                }
                world.barrier()?;
                assert!(guarded[..100] == [7; 100] && guarded[100 + count..] == [7; 100]);
            }
            Ok(())
        });
    }
}
