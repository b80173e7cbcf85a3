//! Element types and the operations that combine them.

use std::fmt;
use std::sync::Arc;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the types")]
pub enum Datatype {
    Int8,
    Int16,
    Int32,
    Int64,
    Int128,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Uint128,
    Float16,
    Float32,
    Float64,
    Bfloat16,
    Float128,
    Float32Complex,
    Float64Complex,
    Float128Complex,
    /// A contiguous type of the caller's, of this many bytes. Only [`Op::Custom`] reduces it.
    Opaque(u32),
}

use Datatype::*;
use Op::*;

impl Datatype {
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub const PREDEFINED: [(Self, &str, usize); 18] = [
        (Int8, "int8", 1), (Int16, "int16", 2), (Int32, "int32", 4), (Int64, "int64", 8),
        (Int128, "int128", 16), (Uint8, "uint8", 1), (Uint16, "uint16", 2), (Uint32, "uint32", 4),
        (Uint64, "uint64", 8), (Uint128, "uint128", 16), (Float16, "float16", 2),
        (Float32, "float32", 4), (Float64, "float64", 8), (Bfloat16, "bfloat16", 2),
        (Float128, "float128", 16), (Float32Complex, "float32_complex", 8),
        (Float64Complex, "float64_complex", 16), (Float128Complex, "float128_complex", 32),
    ];

    /// The 18 predefined types, in UCC's order.
    pub fn predefined() -> impl Iterator<Item = Self> {
        Self::PREDEFINED.iter().map(|entry| entry.0)
    }

    /// The position in [`predefined`](Self::predefined), or one past it for an opaque type.
    #[inline]
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub const fn code(self) -> usize {
        match self {
            Int8 => 0, Int16 => 1, Int32 => 2, Int64 => 3, Int128 => 4, Uint8 => 5, Uint16 => 6,
            Uint32 => 7, Uint64 => 8, Uint128 => 9, Float16 => 10, Float32 => 11, Float64 => 12,
            Bfloat16 => 13, Float128 => 14, Float32Complex => 15, Float64Complex => 16,
            Float128Complex => 17, Opaque(_) => 18,
        }
    }

    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Opaque(bytes) => bytes as usize,
            _ => Self::PREDEFINED[self.code()].2,
        }
    }

    /// Whether it is a floating-point type, real or complex.
    #[inline]
    #[doc(hidden)] // Not API.
    pub const fn is_floating(self) -> bool {
        self.code() >= Float16.code() && !matches!(self, Opaque(_))
    }

    /// The name used in flags and messages.
    pub const fn name(self) -> &'static str {
        match self {
            Opaque(_) => "opaque",
            _ => Self::PREDEFINED[self.code()].1,
        }
    }

    /// The predefined type called `name`, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::predefined().find(|datatype| datatype.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Datatype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// How a reduction combines two elements.
#[derive(Clone)]
#[non_exhaustive]
pub enum Op {
    /// Addition. Integers wrap.
    Sum,
    /// Multiplication. Integers wrap.
    Prod,
    /// The greater.
    Max,
    /// The lesser.
    Min,
    /// 1 if both are non-zero, else 0.
    LogicalAnd,
    /// 1 if either is non-zero, else 0.
    LogicalOr,
    /// 1 if exactly one is non-zero, else 0.
    LogicalXor,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
    /// Part of UCC's interface, and always refused.
    #[doc(hidden)] // Not API.
    MaxLoc,
    /// Part of UCC's interface, and always refused.
    #[doc(hidden)] // Not API.
    MinLoc,
    /// The sum divided by the team's size.
    Avg,
    /// The caller's own operation.
    Custom(Arc<dyn CustomOp>),
}

/// A reduction of the caller's. It must be associative and commutative, and must not call the
/// library: it runs in the middle of progress.
pub trait CustomOp: Send + Sync {
    /// Writes `left[i] op right[i]` to `output[i]` for `count` elements. An error fails the team.
    ///
    /// # Safety
    /// Each pointer is host memory of `count` elements, perhaps unaligned. `output` is either
    /// equal to an input or apart from it.
    unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> crate::Result<()>;
}

impl Op {
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub const PREDEFINED: [Self; 13] = [
        Sum, Prod, Max, Min, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MaxLoc,
        MinLoc, Avg,
    ];

    /// The names, indexed by [`code`](Self::code).
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub const NAMES: [&str; 14] = [
        "sum", "prod", "max", "min", "land", "lor", "lxor", "band", "bor", "bxor", "maxloc",
        "minloc", "avg", "custom",
    ];

    /// The 13 predefined operations, in UCC's order.
    pub fn predefined() -> impl Iterator<Item = Self> {
        Self::PREDEFINED.into_iter()
    }

    /// The position in [`predefined`](Self::predefined), or one past it for a custom operation.
    #[inline]
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub fn code(&self) -> usize {
        match self {
            Sum => 0, Prod => 1, Max => 2, Min => 3, LogicalAnd => 4, LogicalOr => 5,
            LogicalXor => 6, BitAnd => 7, BitOr => 8, BitXor => 9, MaxLoc => 10, MinLoc => 11,
            Avg => 12, Custom(_) => 13,
        }
    }

    /// The name used in flags and messages.
    pub fn name(&self) -> &'static str {
        Self::NAMES[self.code()]
    }

    /// The predefined operation called `name`, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::predefined().find(|op| op.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
