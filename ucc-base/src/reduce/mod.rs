//! Reductions in host memory.

mod element;
mod kernel;
#[cfg(test)]
mod tests;

use crate::{CustomOp, Datatype, Error, ErrorKind, Op, Result, unwind};
use element::*;
use kernel::{Average, Combine, Isa};

/// An operation on a datatype, bound to the fastest loop that this processor has.
///
/// Every processor gives the same bits, and a device's kernels must give them too:
///
/// - Integer sums and products wrap. An integer average is the wrapped sum divided by the number
///   of ranks, rounded toward zero. Logical and bitwise operations exist for integers alone.
/// - Floating-point results round to nearest even at each step, keep subnormals, and are never
///   fused. float16 and bfloat16 compute in float32 and round back after each step.
/// - `max` is `if right > left { right } else { left }`, and `min` the same with `<`, so of two
///   zeros the left one stays. If either input is a NaN, the result is a NaN.
/// - A result that is a NaN has every bit set but the sign: `0x7fff` in 16 bits, `0x7fff_ffff` in
///   32, and so on.
/// - A floating-point average divides the sum by the number of ranks, taken as a float32 (a float64
///   for the types made of those). It does not multiply by a reciprocal.
/// - Complex numbers add and average by part, and `(a, b) * (c, d)` is `(ac - bd, ad + bc)`.
#[derive(Clone, Debug)]
pub struct Reducer {
    datatype: Datatype,
    op: Op,
    /// Absent for a custom operation.
    combine: Option<Combine>,
    average: Option<Average>,
}

impl Reducer {
    /// Finds the loop for `op` on `datatype`, or says why there is none.
    #[inline]
    pub fn new(datatype: Datatype, op: &Op) -> Result<Self> {
        Self::on(Isa::best(), datatype, op)
    }

    fn on(isa: Isa, datatype: Datatype, op: &Op) -> Result<Self> {
        let combine = find_combine(isa, datatype, op);
        if combine.is_none() && !(matches!(op, Op::Custom(_)) && datatype.bytes() > 0) {
            return Err(refusal(datatype, op));
        }
        let average = if matches!(op, Op::Avg) { find_average(isa, datatype) } else { None };
        Ok(Self { datatype, op: op.clone(), combine, average })
    }

    /// The type of the elements.
    #[inline]
    pub fn datatype(&self) -> Datatype {
        self.datatype
    }

    /// The operation.
    #[inline]
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// The size of one element.
    #[inline]
    pub fn element_bytes(&self) -> usize {
        self.datatype.bytes()
    }

    /// Whether the complete result still needs [`divide`](Self::divide).
    #[inline]
    pub fn averages(&self) -> bool {
        self.average.is_some()
    }

    /// Writes `left[i] op right[i]` to `output[i]`. Only a custom operation can fail.
    ///
    /// # Safety
    /// Each pointer is host memory of `bytes`, a multiple of the element size, and need not be
    /// aligned. `output` is either equal to an input or apart from it. No reference to the bytes
    /// is formed: if a peer changes an input meanwhile, the output is merely meaningless.
    #[inline]
    pub unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        bytes: usize,
    ) -> Result<()> {
        match (self.combine, &self.op) {
            // SAFETY: the contract is the caller's, and `Isa` vouches for the instructions.
            (Some(combine), _) => unsafe { combine(output, left, right, bytes) },
            (None, Op::Custom(custom)) if bytes > 0 => {
                let count = bytes / self.element_bytes();
                // SAFETY: the contract is the caller's.
                return unsafe { combine_custom(&**custom, output, left, right, count) };
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// Turns sums over `ranks` ranks into averages. For other operations it does nothing.
    ///
    /// # Safety
    /// `data` is writable host memory of `bytes`, a multiple of the element size.
    #[inline]
    pub unsafe fn divide(&self, data: *mut u8, bytes: usize, ranks: usize) {
        if let Some(average) = self.average.filter(|_| ranks > 1) {
            // SAFETY: the contract is the caller's, and `Isa` vouches for the instructions.
            unsafe { average(data, bytes, ranks) }
        }
    }
}

/// A panic must not unwind through the engine while peers still read this rank's buffers.
unsafe fn combine_custom(
    custom: &dyn CustomOp,
    output: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) -> Result<()> {
    // SAFETY: the contract is the caller's.
    let combine = || unsafe { custom.combine(output, left, right, count) };
    unwind::catch(ErrorKind::Aborted, "the user-defined reduction", combine)?
}

fn find_combine(isa: Isa, datatype: Datatype, op: &Op) -> Option<Combine> {
    // Signed integers share the unsigned loops, except where they are compared.
    macro_rules! integer {
        ($type:ty, $unsigned:ty) => {
            match op {
                Op::Sum | Op::Avg => isa.combine::<$unsigned, Sum>(),
                Op::Prod => isa.combine::<$unsigned, Prod>(),
                Op::Max => isa.combine::<$type, Max>(),
                Op::Min => isa.combine::<$type, Min>(),
                Op::LogicalAnd => isa.combine::<$unsigned, LogicalAnd>(),
                Op::LogicalOr => isa.combine::<$unsigned, LogicalOr>(),
                Op::LogicalXor => isa.combine::<$unsigned, LogicalXor>(),
                Op::BitAnd => isa.combine::<$unsigned, BitAnd>(),
                Op::BitOr => isa.combine::<$unsigned, BitOr>(),
                Op::BitXor => isa.combine::<$unsigned, BitXor>(),
                _ => return None,
            }
        };
    }
    macro_rules! float {
        ($type:ty) => {
            match op {
                Op::Sum | Op::Avg => isa.combine::<$type, Sum>(),
                Op::Prod => isa.combine::<$type, Prod>(),
                Op::Max => isa.combine::<$type, Max>(),
                Op::Min => isa.combine::<$type, Min>(),
                _ => return None,
            }
        };
    }
    Some(match (datatype, op) {
        (Datatype::Int8, _) => integer!(i8, u8),
        (Datatype::Int16, _) => integer!(i16, u16),
        (Datatype::Int32, _) => integer!(i32, u32),
        (Datatype::Int64, _) => integer!(i64, u64),
        (Datatype::Int128, _) => integer!(i128, u128),
        (Datatype::Uint8, _) => integer!(u8, u8),
        (Datatype::Uint16, _) => integer!(u16, u16),
        (Datatype::Uint32, _) => integer!(u32, u32),
        (Datatype::Uint64, _) => integer!(u64, u64),
        (Datatype::Uint128, _) => integer!(u128, u128),
        (Datatype::Float16, Op::Sum | Op::Avg) => isa.combine_float16::<Sum>(),
        (Datatype::Float16, Op::Prod) => isa.combine_float16::<Prod>(),
        (Datatype::Float16, _) => float!(Half<Binary16>),
        (Datatype::Bfloat16, Op::Sum | Op::Avg) => {
            isa.combine_packed::<BrainPair, Half<Brain16>, Sum>()
        }
        (Datatype::Bfloat16, Op::Prod) => isa.combine_packed::<BrainPair, Half<Brain16>, Prod>(),
        (Datatype::Bfloat16, _) => float!(Half<Brain16>),
        (Datatype::Float32, _) => float!(f32),
        (Datatype::Float64, _) => float!(f64),
        (Datatype::Float32Complex, Op::Sum | Op::Avg) => isa.combine::<f32, Sum>(),
        (Datatype::Float64Complex, Op::Sum | Op::Avg) => isa.combine::<f64, Sum>(),
        (Datatype::Float32Complex, Op::Prod) => isa.combine::<Complex<f32>, Prod>(),
        (Datatype::Float64Complex, Op::Prod) => isa.combine::<Complex<f64>, Prod>(),
        _ => return None,
    })
}

fn find_average(isa: Isa, datatype: Datatype) -> Option<Average> {
    Some(match datatype {
        Datatype::Int8 => isa.average::<i8>(),
        Datatype::Int16 => isa.average::<i16>(),
        Datatype::Int32 => isa.average::<i32>(),
        Datatype::Int64 => isa.average::<i64>(),
        Datatype::Int128 => isa.average::<i128>(),
        Datatype::Uint8 => isa.average::<u8>(),
        Datatype::Uint16 => isa.average::<u16>(),
        Datatype::Uint32 => isa.average::<u32>(),
        Datatype::Uint64 => isa.average::<u64>(),
        Datatype::Uint128 => isa.average::<u128>(),
        Datatype::Float16 => isa.average_float16(),
        Datatype::Bfloat16 => isa.average::<Half<Brain16>>(),
        Datatype::Float32 | Datatype::Float32Complex => isa.average::<f32>(),
        Datatype::Float64 | Datatype::Float64Complex => isa.average::<f64>(),
        Datatype::Float128 | Datatype::Float128Complex | Datatype::Opaque(_) => return None,
    })
}

#[cold]
fn refusal(datatype: Datatype, op: &Op) -> Error {
    let why = match (datatype, op) {
        (_, Op::Custom(_)) => "its elements have no size",
        (_, Op::MaxLoc | Op::MinLoc) => "no datatype holds a location; use a custom operation",
        (Datatype::Opaque(_), _) => "only a custom operation knows what its bytes mean",
        (Datatype::Float128 | Datatype::Float128Complex, _) => {
            "the format of 128-bit floats differs between platforms; use a custom operation"
        }
        (_, Op::Max | Op::Min) => "complex numbers have no order",
        _ => "logical and bitwise operations need an integer type",
    };
    let message = format!("the reduction {} is not supported on {datatype}: {why}", op.name());
    Error::new(ErrorKind::NotSupported, message)
}
