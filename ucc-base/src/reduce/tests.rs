use std::sync::Arc;

use half::{bf16, f16};
use proptest::prelude::*;

use super::*;
use crate::Datatype::*;

fn unsigned(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u128::from(byte))
}

fn signed(bytes: &[u8]) -> i128 {
    let spare = 128 - 8 * bytes.len();
    (unsigned(bytes) as i128) << spare >> spare
}

fn is_signed(datatype: Datatype) -> bool {
    datatype.name().starts_with("int")
}

/// The type of a number's parts, unless it is an integer.
fn float_part(datatype: Datatype) -> Option<Datatype> {
    match datatype {
        Float32Complex => Some(Float32),
        Float64Complex => Some(Float64),
        _ => datatype.name().contains("float").then_some(datatype),
    }
}

fn decode(part: Datatype, bytes: &[u8]) -> f64 {
    let bits = unsigned(bytes);
    match part {
        Float16 => f16::from_bits(bits as u16).to_f64(),
        Bfloat16 => bf16::from_bits(bits as u16).to_f64(),
        Float32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

fn encode(part: Datatype, value: f64) -> Vec<u8> {
    let bits = match part {
        _ if value.is_nan() => u64::MAX >> (65 - 8 * part.bytes()),
        Float16 => f16::from_f32(value as f32).to_bits().into(),
        Bfloat16 => bf16::from_f32(value as f32).to_bits().into(),
        Float32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes()[..part.bytes()].to_vec()
}

/// One element, by other means than the kernels': in `f64` and 128-bit integers.
fn reference(datatype: Datatype, op: &Op, left: &[u8], right: &[u8]) -> Vec<u8> {
    let Some(part) = float_part(datatype) else {
        let (a, b) = (unsigned(left), unsigned(right));
        let right_is_greater =
            if is_signed(datatype) { signed(right) > signed(left) } else { b > a };
        let value = match op {
            Op::Prod => a.wrapping_mul(b),
            Op::Max => [a, b][usize::from(right_is_greater)],
            Op::Min => [b, a][usize::from(right_is_greater)],
            Op::LogicalAnd => (a > 0 && b > 0).into(),
            Op::LogicalOr => (a > 0 || b > 0).into(),
            Op::LogicalXor => ((a > 0) != (b > 0)).into(),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            _ => a.wrapping_add(b),
        };
        return value.to_le_bytes()[..left.len()].to_vec();
    };
    let parts = |bytes: &[u8]| bytes.chunks(part.bytes()).map(|x| decode(part, x)).collect();
    let (left, right): (Vec<f64>, Vec<f64>) = (parts(left), parts(right));
    let times = |a: f64, b: f64| decode(part, &encode(part, a * b));
    let values = match (op, &left[..], &right[..]) {
        (Op::Prod, &[a, b], &[c, d]) => vec![times(a, c) - times(b, d), times(a, d) + times(b, c)],
        (_, &[a, b], &[c, d]) => vec![a + c, b + d],
        _ if left[0].is_nan() || right[0].is_nan() => vec![f64::NAN],
        (Op::Max | Op::Min, &[a], &[b]) if a == b => vec![a],
        (Op::Max, ..) => vec![left[0].max(right[0])],
        (Op::Min, ..) => vec![left[0].min(right[0])],
        (Op::Prod, ..) => vec![left[0] * right[0]],
        _ => vec![left[0] + right[0]],
    };
    values.into_iter().flat_map(|value| encode(part, value)).collect()
}

/// The sum of one part of each input, or its average, with each rounding written out in `f64`.
fn reference_sum(part: Datatype, op: &Op, terms: &[f64], weights: Weights) -> f64 {
    let round = |value: f64| if part == Float64 { value } else { (value as f32).into() };
    let sum = |factor: &dyn Fn(usize) -> f64| {
        let scaled = terms.iter().zip(weights.inputs()).map(|(x, &w)| round(x * factor(w)));
        scaled.reduce(|sum, term| round(sum + term)).unwrap()
    };
    if !matches!(op, Op::Avg) {
        return sum(&|_| 1.0);
    }
    let scale = |weight: usize| 2f64.powf((weight as f64).log2().ceil());
    let headroom = 2f64.powi(32);
    let divisor = if weights.completes() { weights.total() as f64 } else { scale(weights.total()) };
    let mean = round(sum(&scale) / divisor);
    let greatest = match part {
        Float16 => f16::MAX.to_f64(),
        Bfloat16 => bf16::MAX.to_f64(),
        Float32 => f32::MAX.into(),
        _ => f64::MAX,
    };
    match sum(&|weight| scale(weight) / headroom) {
        _ if mean.abs() <= greatest => mean,
        small if small.is_finite() => (small / (divisor / headroom)).clamp(-greatest, greatest),
        not_finite => not_finite,
    }
}

/// What the same element of each input reduces to.
fn reference_fold(datatype: Datatype, op: &Op, column: &[&[u8]], weights: Weights) -> Vec<u8> {
    if let (Some(part), Op::Sum | Op::Avg) = (float_part(datatype), op) {
        let of_part = |at: usize| {
            let terms = column.iter().map(|bytes| decode(part, &bytes[at..][..part.bytes()]));
            encode(part, reference_sum(part, op, &Vec::from_iter(terms), weights))
        };
        return (0..datatype.bytes()).step_by(part.bytes()).flat_map(of_part).collect();
    }
    let combine = |so_far: Vec<u8>, next: &&[u8]| reference(datatype, op, &so_far, next);
    let (result, ranks) = (column[1..].iter().fold(column[0].to_vec(), combine), weights.total());
    let mean = match op {
        Op::Avg if !weights.completes() => return result,
        Op::Avg if is_signed(datatype) => (signed(&result) / ranks as i128) as u128,
        Op::Avg => unsigned(&result) / ranks as u128,
        _ => return result,
    };
    mean.to_le_bytes()[..result.len()].into()
}

/// Holds every instruction set to the reference, misaligned, with the output in each of its places.
fn check(datatype: Datatype, op: &Op, inputs: &[&[u8]], weights: Weights) {
    const GUARD: [u8; 3] = [0xa5; 3];
    let (size, bytes) = (datatype.bytes(), inputs[0].len());
    let column = |at: usize| Vec::from_iter(inputs.iter().map(|input| &input[at..at + size]));
    let elements = (0..bytes).step_by(size);
    let expected = elements.flat_map(|at| reference_fold(datatype, op, &column(at), weights));
    let wanted = Vec::from_iter(GUARD.into_iter().chain(expected).chain(GUARD));
    // Two ranks' inputs also have a loop of their own.
    let ways = if weights.inputs() == [1, 1] { &[false, true][..] } else { &[false] };
    for isa in Isa::available() {
        let reducer = Reducer::on(isa, datatype, op).unwrap();
        for (place, &is_pair) in (0..=inputs.len()).flat_map(|at| ways.iter().map(move |w| (at, w)))
        {
            let all = inputs.iter().chain(&inputs[..1]);
            let mut buffers = Vec::from_iter(all.map(|data| [&GUARD, *data, &GUARD].concat()));
            let at = Vec::from_iter(buffers.iter_mut().map(|it| it[GUARD.len()..].as_mut_ptr()));
            let (output, from) = (at[place], Vec::from_iter(at.iter().map(|it| it.cast_const())));
            // SAFETY: each buffer has `bytes` after its guard.
            unsafe {
                if is_pair {
                    reducer.combine(output, from[0], from[1], bytes).unwrap();
                    reducer.divide(output, bytes, if weights.completes() { 2 } else { 1 });
                } else {
                    let inputs = &from[..inputs.len()];
                    reducer.fold(&Fold { output, inputs, bytes, weights }).unwrap();
                }
            }
            let wrong = buffers[place].iter().zip(&wanted).position(|(got, wanted)| got != wanted);
            assert_eq!(wrong, None, "{op:?} of {datatype} on {isa:?}, into {place}, {weights:?}");
        }
    }
}

/// Rich in the bytes that zeros, infinities, NaNs, subnormals and extreme integers are made of.
fn awkward_bytes() -> impl Strategy<Value = Vec<u8>> {
    let special = proptest::sample::select(&[0u8, 0x80, 0x7f, 0xff, 0x7c, 0xf0, 0x3f, 1][..]);
    let byte = prop_oneof![any::<u8>(), special];
    let word = prop_oneof![4 => proptest::array::uniform8(byte), 1 => Just([0; 8])];
    proptest::collection::vec(word, 64).prop_map(|words| words.concat())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn every_path_matches_the_reference(
        inputs in proptest::collection::vec(awkward_bytes(), 2..=5),
        length in 0..=512usize,
        weights in prop_oneof![Just([1; 5]), proptest::array::uniform5(1..70usize)],
        absent in prop_oneof![Just(0), 1..9usize],
    ) {
        let weights = &weights[..inputs.len()];
        let weights = Weights::new(weights, weights.iter().sum::<usize>() + absent);
        for datatype in Datatype::predefined() {
            let bytes = length - length % datatype.bytes();
            let inputs = Vec::from_iter(inputs.iter().map(|input| &input[..bytes]));
            for op in Op::predefined().filter(|op| Reducer::new(datatype, op).is_ok()) {
                check(datatype, &op, &inputs, weights);
            }
        }
    }
}

#[test]
fn every_16_bit_value_rounds_to_nearest_even() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for (stride, shift) in [(0u16, 0u16), (1, 0x8001), (1, 0x0480), (40503, 7)] {
        let other = (0..=u16::MAX).map(|bits| bits.wrapping_mul(stride).wrapping_add(shift));
        let other: Vec<u8> = other.flat_map(u16::to_le_bytes).collect();
        for op in [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg] {
            check(Float16, &op, &[&all, &other], Weights::new(&[1, 1], 2));
            check(Bfloat16, &op, &[&all, &other], Weights::new(&[1, 1], 2));
        }
    }
}

/// The short way to round bfloat16 meets every pattern of the bits that it drops, and ties.
#[test]
fn bfloat16_sums_round_whatever_their_low_bits_are() {
    for top in [0x3f80_u16, 0x3f81, 0xbfff] {
        let exact = (0..=u16::MAX).map(|low| f32::from_bits(u32::from(top) << 16 | u32::from(low)));
        let mut parts = [(); 3].map(|()| Vec::new());
        for mut rest in exact {
            for part in &mut parts {
                part.extend(&rest.to_le_bytes()[2..]);
                rest -= f32::from_bits(rest.to_bits() & 0xffff_0000);
            }
        }
        check(Bfloat16, &Op::Sum, &parts.each_ref().map(|it| &it[..]), Weights::new(&[1; 3], 3));
    }
}

/// The average of 41 equal elements of each input.
fn average(datatype: Datatype, terms: &[f64], weights: &[usize]) -> f64 {
    let data = Vec::from_iter(terms.iter().map(|&term| encode(datatype, term).repeat(41)));
    let (mut result, inputs) =
        (data[0].clone(), &Vec::from_iter(data.iter().map(|it| it.as_ptr())));
    let (output, bytes) = (result.as_mut_ptr(), result.len());
    let weights = Weights::new(weights, weights.iter().sum());
    let reducer = Reducer::new(datatype, &Op::Avg).unwrap();
    // SAFETY: all vectors have `bytes`.
    unsafe { reducer.fold(&Fold { output, inputs, bytes, weights }).unwrap() };
    assert!(result.chunks(datatype.bytes()).all(|it| it == &result[..datatype.bytes()]));
    decode(datatype, &result[..datatype.bytes()])
}

#[test]
fn averages_keep_the_greatest_and_the_least_numbers() {
    for (datatype, greatest, least) in [
        (Float16, f16::MAX.to_f64(), f16::from_bits(1).to_f64()),
        (Bfloat16, bf16::MAX.to_f64(), bf16::from_bits(1).to_f64()),
        (Float32, f32::MAX.into(), f32::from_bits(1).into()),
        (Float64, f64::MAX, f64::from_bits(1)),
    ] {
        for (ranks, value) in [2, 4].into_iter().flat_map(|n| [(n, -greatest), (n, least)]) {
            assert_eq!(average(datatype, &[value; 4][..ranks], &[1; 4][..ranks]), value);
        }
        assert_eq!(average(datatype, &[greatest, greatest, -greatest, -greatest], &[1; 4]), 0.0);
        let minus_infinity = f64::NEG_INFINITY;
        assert_eq!(
            average(datatype, &[greatest, greatest, minus_infinity], &[1; 3]),
            minus_infinity
        );
        // As if the first, of 255 ranks, had been rounded up to the mean of 256.
        assert_eq!(average(datatype, &[greatest; 2], &[255, 1]), greatest, "{datatype}");
    }
}

fn apply(datatype: Datatype, op: Op, mut left: Vec<u8>, right: Vec<u8>) -> Result<Vec<u8>> {
    let (reducer, output) = (Reducer::new(datatype, &op)?, left.as_mut_ptr());
    // SAFETY: both vectors have this length.
    unsafe { reducer.combine(output, output, right.as_ptr(), left.len().min(right.len())) }?;
    Ok(left)
}

#[test]
fn half_precision_sums_have_their_known_values() {
    for (datatype, left, right, sum) in [
        (Float16, 2048.0, 1.0, 2048.0),
        (Float16, 2048.0, 3.0, 2052.0),
        (Float16, 40000.0, 40000.0, f64::INFINITY),
        (Bfloat16, 1.0, 0.005859375, 1.0078125),
    ] {
        let result = apply(datatype, Op::Sum, encode(datatype, left), encode(datatype, right));
        assert_eq!(decode(datatype, &result.unwrap()), sum);
    }
}

#[test]
fn senseless_pairs_are_refused_by_name() {
    let supported =
        |datatype| Op::predefined().filter(|op| Reducer::new(datatype, op).is_ok()).count();
    let counts: Vec<_> = Datatype::predefined().chain([Opaque(4)]).map(supported).collect();
    assert_eq!(counts, [11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 5, 5, 5, 5, 0, 3, 3, 0, 0]);
    let error = Reducer::new(Float32, &Op::BitXor).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotSupported);
    assert!(error.to_string().contains("bxor is not supported on float32"));
}

#[test]
fn a_custom_operation_counts_elements_and_may_panic() {
    struct Count;
    impl CustomOp for Count {
        unsafe fn combine(&self, to: *mut u8, _: *const u8, _: *const u8, n: usize) -> Result<()> {
            assert!(n < 3, "too many");
            // SAFETY: the output has an element.
            unsafe { to.write(n as u8) };
            Ok(())
        }
    }
    let run = |size, bytes| {
        apply(Opaque(size), Op::Custom(Arc::new(Count)), vec![0; bytes], vec![0; bytes])
    };
    assert_eq!(run(3, 6).unwrap()[0], 2);
    assert!(run(3, 9).unwrap_err().to_string().contains("panicked: too many"));
    assert_eq!(run(0, 0).unwrap_err().kind(), ErrorKind::NotSupported);
}
