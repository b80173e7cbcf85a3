//! Inputs, and the results that they must give. Nothing here uses the library's arithmetic.
//!
//! Floating-point operands are small whole numbers, whose result is exact in any order. So results
//! are compared bit for bit.

use ucc::Datatype::{self, *};
use ucc::{Op, bf16, f16};

use crate::layout::Content;
use crate::random::Random;

/// A block's values repeat after so many elements. Being prime, it divides no chunk or stride.
pub const PERIOD: usize = 8191;

/// The values of one call.
pub struct Values<'a> {
    pub datatype: Datatype,
    pub op: &'a Op,
    /// How many operands make a reduced block.
    pub operands: usize,
    /// Tells this call's values from those of every other.
    pub salt: u64,
}

impl Values<'_> {
    /// The bytes of a block's first `count` elements, or of one period if that is less.
    pub fn period(&self, content: Content, count: usize) -> Vec<u8> {
        let count = count.min(PERIOD);
        let random = |from, block| Random::new(&[self.salt, from as u64, block as u64]);
        let (operands, block) = match content {
            Content::Data { from, block } => {
                let mut random = random(from, block);
                let bytes = std::iter::repeat_with(|| random.bits()).flat_map(u64::to_le_bytes);
                return bytes.take(count * self.datatype.bytes()).collect();
            }
            Content::Operand { from, block } => (from..from + 1, block),
            Content::Reduced { block } => (0..self.operands, block),
        };
        let averages = matches!((self.op, content), (Op::Avg, Content::Reduced { .. }));
        let divisor = if averages { self.operands } else { 1 };
        let mut sources = Vec::from_iter(operands.map(|from| (from, random(from, block))));
        let mut bytes = Vec::new();
        for index in 0..count {
            let sources = sources.iter_mut();
            if let Some(integers) = Integers::of(self.datatype) {
                let operands = sources.map(|(_, random)| self.integer(random));
                bytes.extend(integers.reduce(self.op, operands, divisor));
            } else {
                let operands = sources.map(|(from, random)| self.float(*from + index, random));
                let result = operands.reduce(|left, right| combine_floats(self.op, left, right));
                encode_float(self.datatype, result.unwrap_or_default(), divisor, &mut bytes);
            }
        }
        bytes
    }

    fn integer(&self, random: &mut Random) -> u128 {
        let bits = u128::from(random.bits()) << 64 | u128::from(random.bits());
        // Each of these keeps the result from being the same everywhere, however many operands.
        let is_rare = random.below(self.operands + 1) == 0;
        match self.op {
            Op::Prod => bits | 1,
            Op::LogicalAnd => (!is_rare).into(),
            Op::LogicalOr => is_rare.into(),
            Op::LogicalXor => bits & 1,
            Op::BitAnd if !is_rare => u128::MAX,
            Op::BitOr if !is_rare => 0,
            _ => bits,
        }
    }

    /// A real and an imaginary part. `turn` differs among the operands of one element.
    fn float(&self, turn: usize, random: &mut Random) -> [f64; 2] {
        let turn = turn % self.operands;
        let sign = if random.bits() & 1 == 0 { 1.0 } else { -1.0 };
        let mut from_1_to = |most| (1 + random.below(most)) as f64;
        let exact_up_to = match self.datatype {
            Bfloat16 => 1 << 8,
            Float16 => 1 << 11,
            _ => 1 << 24,
        };
        match (self.op, self.datatype) {
            // No power of 2 + i has a part that is zero, whose sign would depend on the order.
            (Op::Prod, Float32Complex | Float64Complex) if turn < 5 => [2.0 * sign, sign],
            (Op::Prod, _) if turn < 5 => [sign * from_1_to(3), 0.0],
            (Op::Prod, _) => [sign, 0.0],
            (Op::Min | Op::Max, _) => [sign * from_1_to(exact_up_to), 0.0],
            _ if turn >= exact_up_to => [0.0; 2],
            _ => [(); 2].map(|()| from_1_to((exact_up_to / self.operands).max(1))),
        }
    }
}

/// An integer type, computed in 128 bits.
#[derive(Clone, Copy)]
struct Integers {
    bytes: usize,
    is_signed: bool,
}

impl Integers {
    fn of(datatype: Datatype) -> Option<Self> {
        let is_signed = matches!(datatype, Int8 | Int16 | Int32 | Int64 | Int128);
        let is_unsigned = matches!(datatype, Uint8 | Uint16 | Uint32 | Uint64 | Uint128);
        (is_signed || is_unsigned).then_some(Self { bytes: datatype.bytes(), is_signed })
    }

    /// Wraps a number to the type, and widens it again.
    fn wrap(self, number: u128) -> u128 {
        let unused = 128 - 8 * self.bytes;
        let top = number << unused;
        if self.is_signed { (top as i128 >> unused) as u128 } else { top >> unused }
    }

    fn reduce(
        self,
        op: &Op,
        operands: impl Iterator<Item = u128>,
        divisor: usize,
    ) -> impl Iterator<Item = u8> {
        let order = |number: &u128| self.wrap(*number) ^ u128::from(self.is_signed) << 127;
        let result = operands.reduce(|left, right| match op {
            Op::Prod => left.wrapping_mul(right),
            Op::Min => std::cmp::min_by_key(left, right, order),
            Op::Max => std::cmp::max_by_key(left, right, order),
            Op::LogicalAnd | Op::BitAnd => left & right,
            Op::LogicalOr | Op::BitOr => left | right,
            Op::LogicalXor | Op::BitXor => left ^ right,
            _ => left.wrapping_add(right),
        });
        let result = self.wrap(result.unwrap_or(0));
        let quotient = match self.is_signed {
            true => (result as i128 / divisor as i128) as u128,
            false => result / divisor as u128,
        };
        quotient.to_le_bytes().into_iter().take(self.bytes)
    }
}

fn combine_floats(op: &Op, [a, b]: [f64; 2], [c, d]: [f64; 2]) -> [f64; 2] {
    match op {
        Op::Prod => [a * c - b * d, a * d + b * c],
        Op::Min => [a.min(c), 0.0],
        Op::Max => [a.max(c), 0.0],
        _ => [a + c, b + d],
    }
}

fn encode_float(datatype: Datatype, parts: [f64; 2], divisor: usize, bytes: &mut Vec<u8>) {
    let narrow = parts.map(|part| part as f32 / divisor as f32);
    let wide = parts.map(|part| part / divisor as f64);
    match datatype {
        Float16 => bytes.extend(f16::from_f32(narrow[0]).to_le_bytes()),
        Bfloat16 => bytes.extend(bf16::from_f32(narrow[0]).to_le_bytes()),
        Float32 | Float32Complex => bytes.extend(&bytemuck::bytes_of(&narrow)[..datatype.bytes()]),
        _ => bytes.extend(&bytemuck::bytes_of(&wide)[..datatype.bytes()]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap_and_compare_by_their_own_type() {
        let reduce = |datatype, op, divisor| {
            let operands = [0x1f0, 0x20, 0xe5].into_iter();
            Vec::from_iter(Integers::of(datatype).unwrap().reduce(&op, operands, divisor))
        };
        assert_eq!(reduce(Int8, Op::Max, 1), [0x20]);
        assert_eq!(reduce(Uint8, Op::Max, 1), [0xf0]);
        assert_eq!(reduce(Int8, Op::Avg, 3), [(-11i8 / 3) as u8]);
        assert_eq!(reduce(Uint8, Op::Avg, 3), [245 / 3]);
    }

    #[test]
    fn bfloat16_results_are_exact_step_by_step_however_many_ranks() {
        for (op, operands) in [(Op::Sum, 3), (Op::Sum, 300), (Op::Prod, 40)] {
            let values = Values { datatype: Bfloat16, op: &op, operands, salt: 1 };
            let block = |content| {
                let bytes = values.period(content, 50);
                Vec::from_iter(bytes.as_chunks().0.iter().copied().map(bf16::from_le_bytes))
            };
            let step = |(a, b): (bf16, bf16)| if matches!(op, Op::Sum) { a + b } else { a * b };
            let blocks = (0..operands).rev().map(|from| block(Content::Operand { from, block: 0 }));
            let result = blocks.reduce(|a, b| a.into_iter().zip(b).map(step).collect());
            assert_eq!(result.unwrap(), block(Content::Reduced { block: 0 }));
        }
    }
}
