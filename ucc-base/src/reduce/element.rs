//! The arithmetic on single elements. It has no branch that a compiler cannot turn into a blend.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul};

/// A way to combine two elements.
pub(super) trait Operation<T> {
    /// Whether it takes so many instructions that the processor cannot look far ahead for loads.
    const IS_LONG: bool = false;

    fn apply(left: T, right: T) -> T;
}

/// An integer, whose average is its sum divided.
pub(super) trait Divide: Copy {
    fn divide(self, ranks: usize) -> Self;
}

pub(super) struct Sum;
pub(super) struct Prod;
pub(super) struct Max;
pub(super) struct Min;
pub(super) struct LogicalAnd;
pub(super) struct LogicalOr;
pub(super) struct LogicalXor;
pub(super) struct BitAnd;
pub(super) struct BitOr;
pub(super) struct BitXor;

macro_rules! operations {
    ($type:ty, |$left:ident, $right:ident| { $($operation:ty => $body:expr,)* }) => {$(
        impl Operation<$type> for $operation {
            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $body
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty => $wide:ty),*) => {$(
        operations!($type, |left, right| {
            Sum => left.wrapping_add(right),
            Prod => left.wrapping_mul(right),
            Max => left.max(right),
            Min => left.min(right),
            LogicalAnd => ((left != 0) & (right != 0)).into(),
            LogicalOr => ((left | right) != 0).into(),
            LogicalXor => ((left != 0) ^ (right != 0)).into(),
            BitAnd => left & right,
            BitOr => left | right,
            BitXor => left ^ right,
        });

        impl Divide for $type {
            #[inline(always)]
            fn divide(self, ranks: usize) -> Self {
                (self as $wide / ranks as $wide) as Self
            }
        }
    )*};
}

// A double divides 32-bit integers exactly, and sooner than an integer division does.
integers!(i8 => f64, i16 => f64, i32 => f64, i64 => i64, i128 => i128);
integers!(u8 => f64, u16 => f64, u32 => f64, u64 => u64, u128 => u128);

/// A type that the processor computes in.
pub(super) trait Float:
    Copy + PartialOrd + From<f32> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const MAX: Self;
    /// What a sum starts from: adding it changes no number, not even a zero.
    const NEGATIVE_ZERO: Self;

    fn of(ranks: usize) -> Self;
    fn abs(self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    fn nan_if(self, is_nan: bool) -> Self;

    /// Processors and compilers differ in which NaN they produce, so each result gets the same one.
    fn canonical(self) -> Self;
}

/// The real part, then the imaginary.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Complex<T>(T, T);

macro_rules! floats {
    ($($type:ty => $bits:ty),*) => {$(
        impl Float for $type {
            const MAX: Self = Self::MAX;
            const NEGATIVE_ZERO: Self = -0.0;

            #[inline(always)]
            fn of(ranks: usize) -> Self {
                ranks as i32 as Self
            }

            #[inline(always)]
            fn abs(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn copysign(self, sign: Self) -> Self {
                self.copysign(sign)
            }

            #[inline(always)]
            fn nan_if(self, is_nan: bool) -> Self {
                Self::from_bits(if is_nan { <$bits>::MAX >> 1 } else { self.to_bits() })
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                self.nan_if(self.is_nan())
            }
        }

        operations!($type, |left, right| {
            Sum => (left + right).canonical(),
            Prod => (left * right).canonical(),
            Max => (if right > left { right } else { left }).nan_if(left.is_nan() | right.is_nan()),
            Min => (if right < left { right } else { left }).nan_if(left.is_nan() | right.is_nan()),
        });

        operations!(Complex<$type>, |left, right| {
            Prod => Complex(
                (left.0 * right.0 - left.1 * right.1).canonical(),
                (left.0 * right.1 + left.1 * right.0).canonical(),
            ),
        });
    )*};
}

floats!(f32 => u32, f64 => u64);

/// A 16-bit format that computes in `f32`. That has more than twice its precision, so rounding
/// twice gives the same as rounding the exact result.
pub(super) trait Format: Copy {
    const INFINITY: u16;
    const MAX: f32;

    fn widen(bits: u16) -> f32;

    /// Rounds to nearest even. The only NaN that it is given is the canonical one.
    fn narrow(value: f32) -> u16;
}

/// The bits of a number in a 16-bit format.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Half<F>(u16, PhantomData<F>);

#[derive(Clone, Copy)]
pub(super) struct Binary16;

#[derive(Clone, Copy)]
pub(super) struct Brain16;

/// Clamping first keeps the canonical NaN from carrying into the sign.
#[inline(always)]
pub(super) fn round_to_high_half(value: f32) -> u32 {
    let bits = (value.to_bits() as i32).min(0x7fff_0000) as u32;
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

impl Format for Brain16 {
    const INFINITY: u16 = 0x7f80;
    const MAX: f32 = f32::from_bits(0x7f7f_0000);

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        (round_to_high_half(value) >> 16) as u16
    }
}

// The `half` crate's conversions branch, which keeps a loop over them from being vectorised.
impl Format for Binary16 {
    const INFINITY: u16 = 0x7c00;
    const MAX: f32 = 65504.0;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
        let subnormal = (magnitude as i32 as f32 * (1.0 / (1 << 24) as f32)).to_bits();
        let rebias = if magnitude >= 0x7c00 { (255 - 31) << 23 } else { (127 - 15) << 23 };
        f32::from_bits(
            sign | if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias },
        )
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
        // Beside 0.5 an `f32` counts in steps of 2^-24, just as subnormals do.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let rebiased = magnitude.wrapping_sub((127 - 15) << 23);
        let normal = (rebiased.wrapping_add(0xfff + (magnitude >> 13 & 1)) >> 13).min(0x7c00);
        let number = if magnitude < (127 - 14) << 23 { subnormal } else { normal };
        (if value.is_nan() { 0x7fff } else { sign | number }) as u16
    }
}

/// An operation that 16-bit formats do in `f32`.
pub(super) trait Rounded {
    const IS_SUM: bool;

    #[inline(always)]
    fn apply_wide<T: Float>(left: T, right: T) -> T {
        if Self::IS_SUM { left + right } else { left * right }
    }
}

impl Rounded for Sum {
    const IS_SUM: bool = true;
}

impl Rounded for Prod {
    const IS_SUM: bool = false;
}

impl<F: Format> Half<F> {
    /// An integer in the order of the numbers, with both zeros at 0.
    #[inline(always)]
    fn order(&self) -> i16 {
        let magnitude = (self.0 & 0x7fff) as i16;
        if (self.0 as i16) < 0 { -magnitude } else { magnitude }
    }

    #[inline(always)]
    fn or_if(self, take_other: bool, other: Self) -> Self {
        let has_nan = (self.0 & 0x7fff).max(other.0 & 0x7fff) > F::INFINITY;
        let taken = if take_other { other.0 } else { self.0 };
        Half(if has_nan { 0x7fff } else { taken }, PhantomData)
    }
}

impl<F: Format> Operation<Half<F>> for Max {
    const IS_LONG: bool = true;

    #[inline(always)]
    fn apply(left: Half<F>, right: Half<F>) -> Half<F> {
        left.or_if(right.order() > left.order(), right)
    }
}

impl<F: Format> Operation<Half<F>> for Min {
    const IS_LONG: bool = true;

    #[inline(always)]
    fn apply(left: Half<F>, right: Half<F>) -> Half<F> {
        left.or_if(right.order() < left.order(), right)
    }
}
