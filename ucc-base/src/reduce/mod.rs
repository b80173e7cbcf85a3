//! Reductions in host memory.

mod element;
mod kernel;
#[cfg(test)]
mod tests;
mod weights;
mod wide;
#[cfg(target_arch = "x86_64")]
mod x86;

use smallvec::SmallVec;

use crate::copy::{Method, copy};
use crate::{CustomOp, Datatype, Error, ErrorKind, Op, Result, unwind};
use element::*;
use kernel::{Accumulation, Combine, Division, Isa};
pub use weights::Weights;
use wide::{RoundOnce, WideAverage};

/// How much of each input is combined before the next one's turn. It stays in the L1 cache.
const TILE_BYTES: usize = 4096;

/// The operands of [`Reducer::fold`].
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// Where the result goes.
    pub output: *mut u8,
    /// At least one input.
    pub inputs: &'a [*const u8],
    /// The size of each.
    pub bytes: usize,
    /// How many ranks' contributions each holds.
    pub weights: Weights<'a>,
}

/// An operation on a datatype, bound to the fastest loop that this processor has.
///
/// Every processor gives the same bits, and a device's kernels must give them too:
///
/// - Integer sums and products wrap. An integer average is the wrapped sum divided by the number
///   of ranks, rounded toward zero. Logical and bitwise operations exist for integers alone.
/// - Floating-point results round to nearest even, keep subnormals, and are never fused. float16
///   and bfloat16 compute in float32. Their sums and averages round back once in a
///   [`fold`](Self::fold), and their products after each input.
/// - `max` is `if right > left { right } else { left }`, and `min` the same with `<`, so of two
///   zeros the left one stays. If either input is a NaN, the result is a NaN.
/// - A result that is a NaN has every bit set but the sign: `0x7fff` in 16 bits, `0x7fff_ffff` in
///   32, and so on.
/// - A floating-point average divides the sum by the number of ranks, taken as a float32 (a float64
///   for the types made of those). It does not multiply by a reciprocal. [`Weights`] says how it
///   avoids overflow.
/// - Complex numbers add and average by part, and `(a, b) * (c, d)` is `(ac - bd, ad + bc)`.
#[derive(Clone, Debug)]
pub struct Reducer {
    datatype: Datatype,
    op: Op,
    /// Absent for a custom operation.
    combine: Option<Combine>,
    finish: Finish,
}

/// What a reduction needs besides combining its inputs two at a time.
#[derive(Clone, Copy, Debug)]
enum Finish {
    Nothing,
    /// An integer average.
    Divide(Division),
    /// A 16-bit sum or a floating-point average, which takes all inputs at once.
    Accumulate(Accumulation),
}

impl Reducer {
    /// Finds the loop for `op` on `datatype`, or says why there is none.
    #[inline]
    pub fn new(datatype: Datatype, op: &Op) -> Result<Self> {
        Self::on(Isa::best(), datatype, op)
    }

    fn on(isa: Isa, datatype: Datatype, op: &Op) -> Result<Self> {
        let (combine, finish) = find_loops(isa, datatype, op).unzip();
        if combine.is_none() && !(matches!(op, Op::Custom(_)) && datatype.bytes() > 0) {
            return Err(refusal(datatype, op));
        }
        Ok(Self { datatype, op: op.clone(), combine, finish: finish.unwrap_or(Finish::Nothing) })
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

    /// Whether it is an integer average: a complete result of [`combine`](Self::combine) still
    /// needs [`divide`](Self::divide).
    #[inline]
    pub fn divides(&self) -> bool {
        matches!(self.finish, Finish::Divide(_))
    }

    /// Whether it is a 16-bit sum or a floating-point average, which [`combine`](Self::combine)
    /// gets right only for two ranks' own inputs.
    #[inline]
    pub fn accumulates(&self) -> bool {
        matches!(self.finish, Finish::Accumulate(_))
    }

    /// Whether the order of the inputs can change the result. For integers it cannot.
    #[inline]
    pub fn depends_on_order(&self) -> bool {
        self.combine.is_none() || self.datatype.is_floating()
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

    /// Reduces the inputs from the first to the last, and divides if that completes an average.
    ///
    /// # Safety
    /// As for [`combine`](Self::combine), and each input has a weight.
    pub unsafe fn fold(&self, fold: &Fold) -> Result<()> {
        // SAFETY: the contract is the caller's, and `Isa` vouches for the instructions.
        unsafe {
            match (self.finish, fold.inputs) {
                (_, &[only]) => copy(only, fold.output, fold.bytes, Method::Vector),
                (Finish::Accumulate(accumulate), _) => accumulate(fold),
                _ => self.fold_by_tiles(fold)?,
            }
            if self.divides() && fold.weights.completes() {
                self.divide(fold.output, fold.bytes, fold.weights.total());
            }
        }
        Ok(())
    }

    /// Only the last step writes the output, which may be any of the two or more inputs.
    unsafe fn fold_by_tiles(&self, &Fold { output, inputs, bytes, .. }: &Fold) -> Result<()> {
        #[repr(align(64))]
        struct Line(#[expect(dead_code, reason = "it is only storage")] [u8; 64]);

        let tile_bytes = (TILE_BYTES / self.element_bytes()).max(1) * self.element_bytes();
        let mut tile = SmallVec::<[Line; TILE_BYTES / 64]>::new();
        tile.reserve(tile_bytes.div_ceil(64));
        let tile = tile.as_mut_ptr().cast();
        for at in (0..bytes).step_by(tile_bytes) {
            // SAFETY: the contract is the caller's, and the tile holds whole elements.
            unsafe {
                let mut so_far = inputs[0].add(at);
                for (index, input) in inputs.iter().enumerate().skip(1) {
                    let to = if index + 1 == inputs.len() { output.add(at) } else { tile };
                    self.combine(to, so_far, input.add(at), tile_bytes.min(bytes - at))?;
                    so_far = to;
                }
            }
        }
        Ok(())
    }

    /// Turns integer sums over `ranks` ranks into averages. For other operations it does nothing.
    ///
    /// # Safety
    /// `data` is writable host memory of `bytes`, a multiple of the element size.
    #[inline]
    pub unsafe fn divide(&self, data: *mut u8, bytes: usize, ranks: usize) {
        if let Finish::Divide(divide) = self.finish {
            // SAFETY: the contract is the caller's, and `Isa` vouches for the instructions.
            unsafe { divide(data, bytes, ranks) }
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

fn find_loops(isa: Isa, datatype: Datatype, op: &Op) -> Option<(Combine, Finish)> {
    use Datatype::*;
    let (combine, accumulate) = match (datatype, op) {
        (Float16, Op::Sum) => isa.float16::<RoundOnce<Sum>>(),
        (Float16, Op::Avg) => isa.float16::<WideAverage>(),
        (Bfloat16, Op::Sum) => isa.bfloat16::<RoundOnce<Sum>>(),
        (Bfloat16, Op::Avg) => isa.bfloat16::<WideAverage>(),
        (Float32 | Float32Complex, Op::Avg) => isa.native::<WideAverage, f32>(),
        (Float64 | Float64Complex, Op::Avg) => isa.native::<WideAverage, f64>(),
        (_, Op::Avg) => {
            return find_combine(isa, datatype, op).zip(find_division(isa, datatype));
        }
        _ => return Some((find_combine(isa, datatype, op)?, Finish::Nothing)),
    };
    Some((combine, Finish::Accumulate(accumulate)))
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
    macro_rules! extreme {
        ($type:ty) => {
            match op {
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
        (Datatype::Float32 | Datatype::Float32Complex, Op::Sum) => isa.combine::<f32, Sum>(),
        (Datatype::Float64 | Datatype::Float64Complex, Op::Sum) => isa.combine::<f64, Sum>(),
        (Datatype::Float16, Op::Prod) => isa.float16::<RoundOnce<Prod>>().0,
        (Datatype::Bfloat16, Op::Prod) => isa.bfloat16::<RoundOnce<Prod>>().0,
        (Datatype::Float32, Op::Prod) => isa.combine::<f32, Prod>(),
        (Datatype::Float64, Op::Prod) => isa.combine::<f64, Prod>(),
        (Datatype::Float32Complex, Op::Prod) => isa.combine::<Complex<f32>, Prod>(),
        (Datatype::Float64Complex, Op::Prod) => isa.combine::<Complex<f64>, Prod>(),
        (Datatype::Float16, _) => extreme!(Half<Binary16>),
        (Datatype::Bfloat16, _) => extreme!(Half<Brain16>),
        (Datatype::Float32, _) => extreme!(f32),
        (Datatype::Float64, _) => extreme!(f64),
        _ => return None,
    })
}

fn find_division(isa: Isa, datatype: Datatype) -> Option<Finish> {
    Some(Finish::Divide(match datatype {
        Datatype::Int8 => isa.divide::<i8>(),
        Datatype::Int16 => isa.divide::<i16>(),
        Datatype::Int32 => isa.divide::<i32>(),
        Datatype::Int64 => isa.divide::<i64>(),
        Datatype::Int128 => isa.divide::<i128>(),
        Datatype::Uint8 => isa.divide::<u8>(),
        Datatype::Uint16 => isa.divide::<u16>(),
        Datatype::Uint32 => isa.divide::<u32>(),
        Datatype::Uint64 => isa.divide::<u64>(),
        Datatype::Uint128 => isa.divide::<u128>(),
        _ => return None,
    }))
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
