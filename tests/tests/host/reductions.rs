//! Every datatype and reduction, and the promises about their bits.

use std::fmt::Debug;

use ucc::*;
use ucc_tests::{Ranks, mix};

use crate::{algorithms, configured, forcing};

/// Longer than any vector register, and a multiple of none.
const COUNT: usize = 131;

/// Checks each operation against `reference`, or that it is refused where that gives `None`.
fn check_all_operations<T: Element + PartialEq + Debug>(
    world: &Team,
    value: impl Fn(u64) -> T,
    reference: impl Fn(&Op, &[T]) -> Option<T>,
) {
    let input = |rank: usize, index: usize| value(mix(&[rank as u64, index as u64]));
    let mine = Vec::from_iter((0..COUNT).map(|index| input(world.rank(), index)));
    for op in Op::predefined() {
        let column = |index| Vec::from_iter((0..world.size()).map(|rank| input(rank, index)));
        let expected: Option<Vec<_>> = (0..COUNT).map(|i| reference(&op, &column(i))).collect();
        let mut result = mine.clone();
        let outcome = world.run(Allreduce::new(&mine, &mut result, op.clone()));
        let outcome = outcome.map(|()| result).map_err(|error| error.kind());
        assert_eq!(outcome, expected.ok_or(ErrorKind::NotSupported), "{op:?} of {}", T::DATATYPE);
    }
}

macro_rules! check_integers {
    ($world:expr, $($type:ty),*) => {$(
        // A third are zero, for the logical operations.
        let value = |bits: u64| (u128::from(bits % 3) * u128::from(bits) << 63 | u128::from(bits % 3 * (bits >> 2))) as $type;
        check_all_operations($world, value, |op, values| {
            let (all, true_ones) = (values.iter().copied(), values.iter().filter(|&&v| v != 0).count());
            match op {
                Op::Sum => all.reduce(<$type>::wrapping_add),
                Op::Avg => all.reduce(<$type>::wrapping_add).map(|sum| sum / values.len() as $type),
                Op::Prod => all.reduce(<$type>::wrapping_mul),
                Op::Max => all.max(),
                Op::Min => all.min(),
                Op::LogicalAnd => Some((true_ones == values.len()).into()),
                Op::LogicalOr => Some((true_ones > 0).into()),
                Op::LogicalXor => Some((true_ones % 2 == 1).into()),
                Op::BitAnd => all.reduce(|a, b| a & b),
                Op::BitOr => all.reduce(|a, b| a | b),
                Op::BitXor => all.reduce(|a, b| a ^ b),
                _ => None,
            }
        });
    )*};
}

/// Small whole numbers, whose sums and products are exact in every type and any order.
fn small(bits: u64) -> f64 {
    (bits % 7) as f64 - 3.0
}

fn check_float<T: Element + PartialEq + Debug + Into<f64>>(world: &Team, round: fn(f64) -> T) {
    check_all_operations(
        world,
        |bits| round(small(bits)),
        |op, values| {
            let all = values.iter().map(|&value| value.into());
            let exact = match op {
                Op::Sum => all.sum(),
                Op::Avg => all.sum::<f64>() / values.len() as f64,
                Op::Prod => all.product(),
                Op::Max => all.fold(f64::MIN, f64::max),
                Op::Min => all.fold(f64::MAX, f64::min),
                _ => return None,
            };
            Some(round(exact))
        },
    );
}

macro_rules! check_complex {
    ($world:expr, $($type:ident of $part:ty),*) => {$(
        let value = |bits| $type::new(small(bits) as $part, small(bits >> 8) as $part);
        check_all_operations($world, value, |op, values| match op {
            Op::Sum => Some(values.iter().sum()),
            Op::Avg => Some(values.iter().sum::<$type>() / values.len() as $part),
            Op::Prod => Some(values.iter().product()),
            _ => None,
        });
    )*};
}

#[test]
fn every_operation_on_every_type() {
    for size in [3, 4] {
        Ranks::new(size).run(|context| {
            let world = context.world();
            check_integers!(world, i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);
            check_float(world, f16::from_f64);
            check_float(world, bf16::from_f64);
            check_float(world, |value| value as f32);
            check_float(world, |value| value);
            check_complex!(world, Complex32 of f32, Complex64 of f64);
            Ok(())
        });
    }
}

#[test]
fn quadruple_precision_moves_but_is_not_reduced() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        for datatype in [Datatype::Float128, Datatype::Float128Complex] {
            let mut bytes = vec![world.rank() as u8; datatype.bytes()];
            let buffer = raw::Buffer::new(bytes.as_mut_ptr(), 1, datatype, Memory::Host);
            // SAFETY: `bytes` holds one element.
            let run = |kind| unsafe { world.raw().run(&raw::Call::new(kind, buffer, buffer)) };
            assert_eq!(run(Collective::Allreduce).unwrap_err().kind(), ErrorKind::NotSupported);
            run(Collective::Bcast)?;
            assert!(bytes.iter().all(|&byte| byte == 0));
        }
        Ok(())
    });
}

#[test]
fn half_precision_rounds_to_nearest_even() {
    Ranks::new(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let random = |seed| f16::from_f64(mix(&[seed]) as i64 as f64 / i64::MAX as f64 * 65504.0);
        let known =
            [[2048.0, 1.0], [2048.0, 3.0], [40000.0; 2]].map(|pair| pair.map(f16::from_f32));
        let random = (0..100_003).map(|index| [random(index), random(!index)]);
        let pairs = Vec::from_iter(known.into_iter().chain(random));
        let mut sums = Vec::from_iter(pairs.iter().map(|pair| pair[me]));
        world.run(Allreduce::in_place(&mut sums, Op::Sum))?;
        assert_eq!(sums[..3], [2048.0, 2052.0, f32::INFINITY].map(f16::from_f32));
        for ([left, right], sum) in pairs.into_iter().zip(sums) {
            assert_eq!(sum, f16::from_f32(left.to_f32() + right.to_f32()), "{left} + {right}");
        }
        let mut sum = [bf16::from_f32([1.0, 0.005859375][me])];
        world.run(Allreduce::in_place(&mut sum, Op::Sum))?;
        assert_eq!(sum[0].to_f32(), 1.0078125);
        Ok(())
    });
}

#[test]
fn every_allreduce_gives_the_same_bits_on_every_rank_and_in_every_run() {
    for size in [3, 4, 5, 7] {
        Ranks::new(size).env("UCC_TL_SHM_ALLREDUCE_KN_RADIX", 4).run_bare(|me| {
            let random = |index| {
                let bits = mix(&[me as u64, index]);
                bits as i16 as f32 * 10f32.powi((bits >> 32) as i32 % 8)
            };
            let cancelling = [[1e8, 1.0, -1e8, 1.0][me % 4]; 64];
            let input = Vec::from_iter(cancelling.into_iter().chain((0..3001).map(random)));
            for algorithm in
                algorithms("basic").iter().filter(|it| it.collective == Collective::Allreduce)
            {
                let context = configured(&[("UCC_TUNE", &forcing(algorithm))])?.build()?;
                let mut first = None;
                for latecomer in [0, size - 1, 1] {
                    if me == latecomer {
                        std::thread::sleep(std::time::Duration::from_millis(3));
                    }
                    let sum = context.world().post(Allreduce::in_place(input.clone(), Op::Sum))?;
                    assert_eq!(sum.route().algorithm, algorithm.name);
                    let bits = Vec::from_iter(sum.wait()?.dst.into_iter().map(f32::to_bits));
                    let rank_zeros = context.world().post(Bcast::new(bits.clone(), 0))?.wait()?;
                    assert!(bits == *first.get_or_insert(rank_zeros.buffer), "{}", algorithm.name);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn the_average_divides_by_the_team_size_at_every_radix() {
    for (size, radices) in [(15, Vec::from_iter(2..=15)), (28, vec![4])] {
        Ranks::new(size).env("UCC_TUNE", "allreduce,reduce:inf:@knomial").run_bare(|me| {
            for radix in radices {
                let context =
                    configured(&[("UCC_TL_SHM_KN_RADIX", &radix.to_string())])?.build()?;
                let (world, expected) = (context.world(), (size + 1) as f32 / 2.0);
                for count in [1, 1000] {
                    let mine = vec![me as f32 + 1.0; count];
                    let all = world.post(Allreduce::in_place(mine.clone(), Op::Avg))?.wait()?.dst;
                    assert_eq!(all, vec![expected; count], "radix {radix}");
                    let one = world.post(Reduce::in_place(mine.clone(), Op::Avg, 3))?.wait()?.dst;
                    assert_eq!(one, if me == 3 { all } else { mine }, "radix {radix}");
                }
                assert_eq!(world.post(Allreduce::in_place([3], Op::Avg))?.wait()?.dst, [3]);
            }
            Ok(())
        });
    }
}

#[test]
fn every_reducing_algorithm_takes_averages_and_closures() {
    Ranks::new(5).run_bare(|me| {
        // Twelve bytes, so that chunks of a power of two cut elements.
        let summary =
            Reduction::from_fn(|a: [u32; 3], b| [a[0].min(b[0]), a[1].max(b[1]), a[2] + b[2]]);
        for algorithm in algorithms("basic").iter().filter(|it| it.collective.reduces()) {
            let context = configured(&[("UCC_TUNE", &forcing(algorithm))])?.build()?;
            for count in [3, 9001] {
                let (world, collective, me) = (context.world(), algorithm.collective, me as u32);
                let triples = Vec::from_iter((0..5 * count).map(|index| [index + me; 3]));
                let (start, result) = reduce(world, collective, triples, summary.clone())?;
                let expected = (start..).map(|index| [index, index + 4, 5 * index + 10]);
                assert!(expected.zip(result).all(|(a, b)| a == b), "{}", forcing(algorithm));
                let floats = Vec::from_iter((0..5 * count).map(|index| f64::from(index + me)));
                let (start, result) = reduce(world, collective, floats, Op::Avg.into())?;
                assert!((start + 2..).zip(result).all(|(a, b)| f64::from(a) == b));
            }
        }
        Ok(())
    });
}

/// This rank's part of an in-place reduction, and where it starts.
fn reduce<T: Element>(
    world: &Team,
    collective: Collective,
    mut data: Vec<T>,
    op: Reduction<T>,
) -> Result<(u32, Vec<T>)> {
    let (me, block) = (world.rank(), data.len() / world.size());
    match collective {
        Collective::Allreduce => world.run(Allreduce::in_place(&mut data, op))?,
        Collective::Reduce => world.run(Reduce::in_place(&mut data, op, 1))?,
        Collective::ReduceScatter => world.run(ReduceScatter::in_place(&mut data, op))?,
        _ => world.run(ReduceScatterv::in_place(&mut data, vec![block; world.size()], op))?,
    }
    let part = match collective {
        Collective::Reduce if me != 1 => 0..0,
        Collective::Allreduce | Collective::Reduce => 0..data.len(),
        _ => me * block..(me + 1) * block,
    };
    Ok((part.start as u32, data[part].to_vec()))
}

#[test]
fn a_panicking_closure_fails_the_call_and_nothing_else() {
    Ranks::new(2).run(|context| {
        let team = context.world().duplicate()?;
        let broken = Reduction::from_fn(|_: u8, _| panic!("on purpose"));
        let error = team.run(Allreduce::in_place([1; 10], broken)).unwrap_err();
        assert!(error.to_string().contains("panicked"), "{error}");
        context.world().barrier()
    });
}
