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

fn reference_average(datatype: Datatype, sums: &[u8], ranks: usize) -> Vec<u8> {
    let part = float_part(datatype);
    let one = |sum: &[u8]| match part {
        Some(part) => encode(part, decode(part, sum) / ranks as f64),
        None if is_signed(datatype) => {
            (signed(sum) / ranks as i128).to_le_bytes()[..sum.len()].into()
        }
        None => (unsigned(sum) / ranks as u128).to_le_bytes()[..sum.len()].into(),
    };
    sums.chunks(part.unwrap_or(datatype).bytes()).flat_map(one).collect()
}

/// Holds every instruction set to the reference, misaligned, with the output in each of its places.
fn check(datatype: Datatype, op: &Op, left: &[u8], right: &[u8], ranks: usize) {
    const GUARD: [u8; 3] = [0xa5; 3];
    let (size, bytes) = (datatype.bytes(), left.len());
    let pairs = left.chunks(size).zip(right.chunks(size));
    let mut expected: Vec<u8> = pairs.flat_map(|(l, r)| reference(datatype, op, l, r)).collect();
    if matches!(op, Op::Avg) {
        expected = reference_average(datatype, &expected, ranks);
    }
    for isa in Isa::available() {
        let reducer = Reducer::on(isa, datatype, op).unwrap();
        for place in 0..3 {
            let mut buffers = [left, right, left].map(|data| [&GUARD, data, &GUARD].concat());
            let at = buffers.each_mut().map(|buffer| buffer[GUARD.len()..].as_mut_ptr());
            // SAFETY: each buffer has `bytes` after its guard.
            unsafe {
                reducer.combine(at[place], at[0], at[1], bytes).unwrap();
                reducer.divide(at[place], bytes, ranks);
            }
            let wanted = [&GUARD, &expected[..], &GUARD].concat();
            let wrong = buffers[place].iter().zip(&wanted).position(|(got, wanted)| got != wanted);
            assert_eq!(wrong, None, "{op:?} of {datatype} on {isa:?}, into buffer {place}");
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
        left in awkward_bytes(),
        right in awkward_bytes(),
        length in 0..=512usize,
        ranks in 2..300usize,
    ) {
        for datatype in Datatype::predefined() {
            let bytes = length - length % datatype.bytes();
            for op in Op::predefined().filter(|op| Reducer::new(datatype, op).is_ok()) {
                check(datatype, &op, &left[..bytes], &right[..bytes], ranks);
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
            check(Float16, &op, &all, &other, 6);
            check(Bfloat16, &op, &all, &other, 6);
        }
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
