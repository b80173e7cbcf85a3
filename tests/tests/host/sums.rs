//! Sums that round once, averages that do not overflow, and the reproducible mode.

use ucc::*;
use ucc_tests::sums::{FLOATS, Stretch, Sums, on_host};
use ucc_tests::{Ranks, datagram_transport};

use crate::{algorithms, configured, forcing};

/// Inline, in one packet, and in several fragments by rendezvous.
const COUNTS: [usize; 3] = [5, 1001, 300_007];
const LAYOUTS: [&[usize]; 4] =
    [&[0, 1, 2], &[0, 1, 0, 1, 2], &[0, 0, 0, 1, 1, 1], &[0, 1, 1, 0, 2, 1, 0, 2, 1]];

/// Checks each type with each operation in all four collectives, bit for bit. Of every four such
/// pairs, one takes the long vectors.
fn check_all(team: &Team, types: &[Datatype], ops: &[Op], counts: &[usize]) -> Result<()> {
    let pairs = types.iter().flat_map(|&datatype| ops.iter().map(move |op| (datatype, op)));
    for (seed, (datatype, op)) in pairs.enumerate() {
        let sums = Sums::new(team, datatype, op.clone());
        let turn = seed + team.size();
        for stretch in Stretch::all(counts, turn).filter(|it| it.count < 100_000 || turn % 4 == 1) {
            sums.check(stretch, &|call, sides| on_host(team, call, sides))?;
        }
    }
    Ok(())
}

fn builder(oversubscribed: &str) -> Result<ContextBuilder> {
    configured(&[("UCC_OVERSUBSCRIBED", oversubscribed)])
}

#[test]
fn sixteen_bit_sums_round_once_by_default() {
    for size in 2..=9 {
        Ranks::new(size).run_bare(|_| {
            for oversubscribed in ["y", "n"] {
                let context = builder(oversubscribed)?.build()?;
                check_all(context.world(), &FLOATS[..2], &[Op::Sum, Op::Avg], &COUNTS)?;
            }
            Ok(())
        });
    }
}

#[test]
fn sixteen_bit_sums_round_once_among_many_ranks() {
    Ranks::new(35).run_threads(|context| {
        check_all(context.world(), &[Datatype::Bfloat16], &[Op::Sum], &[5, 17_001])
    });
}

#[test]
fn reproducible_results_are_those_of_rank_order() {
    for size in 3..=9 {
        Ranks::new(size).env("UCC_REPRODUCIBLE", "y").run_bare(|_| {
            for oversubscribed in ["y", "n"] {
                let context = builder(oversubscribed)?.build()?;
                check_all(context.world(), &FLOATS[2..], &[Op::Sum, Op::Avg], &COUNTS)?;
                check_all(context.world(), &FLOATS, &[Op::Prod, Op::Max, Op::Min], &[3001])?;
            }
            Ok(())
        });
    }
}

#[test]
fn reproducible_results_do_not_depend_on_the_nodes() {
    for (nodes, oversubscribed) in LAYOUTS.into_iter().zip(["y", "n", "y", "n"]) {
        Ranks::on_nodes(nodes).run_bare(|_| {
            let builder = builder(oversubscribed)?.transport(datagram_transport());
            let context = builder.reproducible(true).build()?;
            check_all(context.world(), &FLOATS, &[Op::Sum, Op::Avg], &[5, 1001, 20_011])
        });
    }
}

#[test]
fn every_algorithm_that_claims_the_order_gives_it_in_a_reordered_team() {
    Ranks::new(6).run_bare(|_| {
        for algorithm in algorithms("basic").iter().filter(|it| it.keeps_rank_order) {
            let settings = [("UCC_TUNE", &*forcing(algorithm)), ("UCC_TL_SHM_KN_RADIX", "2")];
            let context = configured(&settings)?.reproducible(true).build()?;
            let Some(team) = context.world().subset(&[4, 0, 5, 2, 1])? else { continue };
            for (datatype, op) in [(Datatype::Bfloat16, Op::Avg), (Datatype::Float32, Op::Sum)] {
                let sums = Sums::new(&team, datatype, op);
                let counts = [0, 1, 700, 701, 800_000 / datatype.bytes() + 7];
                for (variant, count) in (datatype.bytes() / 2..).zip(counts) {
                    let stretch = Stretch { collective: algorithm.collective, count, variant };
                    let used = sums.check(stretch, &|call, sides| on_host(&team, call, sides))?;
                    assert_eq!(used, algorithm.name);
                }
            }
        }
        Ok(())
    });
}

/// That is NCCL's way to be in place.
#[test]
fn a_destination_may_be_the_own_block_of_the_source() {
    Ranks::new(4).run_bare(|me| {
        for (reproducible, types) in [(false, &FLOATS[..2]), (true, &FLOATS[1..3])] {
            let context = Context::builder().reproducible(reproducible).build()?;
            let team = context.world();
            let aliased = |mut call: raw::Call, [src, dst]: [&mut [u8]; 2]| {
                if call.in_place {
                    return on_host(team, call, [src, dst]);
                }
                let start = match call.dst.elements {
                    raw::Elements::Blocks { counts: raw::Counts::Usize(counts), .. } => {
                        counts[..me].iter().sum::<usize>() * call.dst.datatype.bytes()
                    }
                    _ => me * dst.len(),
                };
                call.src.base = src.as_mut_ptr();
                call.dst.base = call.src.base.wrapping_add(start);
                // SAFETY: both sides lie in the source, which outlives the wait.
                let mut request = unsafe { team.raw().init(&call) }?;
                request.post()?;
                request.wait()?;
                dst.copy_from_slice(&src[start..][..dst.len()]);
                Ok(request.route().algorithm)
            };
            for &datatype in types {
                let sums = Sums::new(team, datatype, Op::Sum);
                for stretch in Stretch::all(&[9, 10, 20_001, 20_002], 0) {
                    if matches!(
                        stretch.collective,
                        Collective::ReduceScatter | Collective::ReduceScatterv
                    ) {
                        sums.check(stretch, &aliased)?;
                    }
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_closure_takes_the_rank_order_too() {
    Ranks::new(5).env("UCC_REPRODUCIBLE", "y").run(|context| {
        let digits = Reduction::from_fn(|a: [u32; 3], b| [0, 1, 2].map(|at| a[at] * 10 + b[at]));
        for count in [1, 40_001] {
            let mut data = vec![[context.world().rank() as u32 + 1; 3]; count];
            context.world().run(Allreduce::in_place(&mut data, digits.clone()))?;
            assert!(data.iter().all(|&element| element == [12345; 3]));
        }
        Ok(())
    });
}

#[test]
fn no_algorithm_lets_an_average_overflow() {
    let flat = [(&[0; 7][..], "basic"), (&[0; 2], "basic")];
    for (nodes, layer) in flat.into_iter().chain(LAYOUTS[1..].iter().map(|&it| (it, "hier"))) {
        Ranks::on_nodes(nodes).run_bare(|_| {
            for algorithm in algorithms(layer).iter().filter(|it| it.collective.reduces()) {
                let settings = [("UCC_TUNE", &*forcing(algorithm)), ("UCC_TL_SHM_KN_RADIX", "3")];
                let mut builder = configured(&settings)?;
                if layer == "hier" {
                    builder = builder.transport(datagram_transport());
                }
                let context = builder.build()?;
                let (team, collective) = (context.world(), algorithm.collective);
                for (variant, datatype) in FLOATS.into_iter().enumerate() {
                    let stretch = Stretch { collective, count: 700, variant };
                    let run = &|call: raw::Call, sides: [&mut [u8]; 2]| on_host(team, call, sides);
                    let used = Sums::new(team, datatype, Op::Avg).check_roughly(stretch, run)?;
                    assert_eq!(used, algorithm.name);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_rule_for_an_algorithm_with_another_order_is_refused() {
    let build = |name, rule| configured(&[(name, rule)])?.reproducible(true).build();
    Ranks::new(1).run_bare(|_| {
        for (name, rule, reason) in [
            ("UCC_TUNE", "allreduce:1m-inf:@ring", "the ring allreduce adds partial results"),
            ("UCC_TUNE", "reduce:@2step", "the choices are direct, two_shot, gather"),
            ("UCC_TL_UCP_TUNE", "@0", "the knomial allreduce"),
            ("UCC_CL_HIER_TUNE", "reduce_scatterv:@split_rail", "the choices are direct"),
        ] {
            let error = build(name, rule).unwrap_err();
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(
                [name, "UCC_REPRODUCIBLE", reason].iter().all(|it| text.contains(it)),
                "{text}"
            );
        }
        build("UCC_TUNE", "allreduce:0:@ring#allgather:@ring#reduce:@two_shot").map(drop)
    });
}

#[test]
fn ranks_must_agree_on_the_mode() {
    Ranks::new(3).env("UCC_REPRODUCIBLE", "on").run_bare(|me| {
        let error = Context::builder().reproducible(me != 2).build().unwrap_err();
        assert!(error.to_string().contains("UCC_REPRODUCIBLE differs"), "{error}");
        let builder = Context::builder();
        if me == 0 { builder.reproducible(true) } else { builder }.build().map(drop)
    });
}
