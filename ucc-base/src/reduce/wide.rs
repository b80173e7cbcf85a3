//! Sums of any number of inputs that round once, and averages that do not overflow.
//!
//! A block's accumulators stay in registers while each input is added in its turn. The compiler
//! vectorises the loops over a block.

use std::marker::PhantomData;

use super::element::{Brain16, Float, Format, Rounded, Sum, round_to_high_half};
use super::kernel::{read_ahead, vectorise_no_further};
use super::{Fold, Weights};

/// The elements of the blocks that most of a vector is taken in, and of those for its rest.
pub(super) const LONG: usize = 32;
pub(super) const SHORT: usize = 8;

/// A type in memory, and the one that its sums accumulate in.
pub(super) trait Stored {
    type Wide: Float;
    const BYTES: usize;
    /// The greatest finite element.
    const MAX: Self::Wide;
}

/// Converts `N` elements at once, whose accumulators may be in any order. The pointers are valid
/// for that many, and the processor has the instructions.
pub(super) trait Block<const N: usize>: Stored {
    unsafe fn load(from: *const u8) -> [Self::Wide; N];

    /// Rounds to nearest even. The only NaN that it is given is the canonical one.
    unsafe fn store(to: *mut u8, values: [Self::Wide; N]);

    /// Stores sums of elements by a shorter way, unless they hold a value that it cannot take.
    #[inline(always)]
    unsafe fn try_store_sums(_to: *mut u8, _sums: [Self::Wide; N]) -> bool {
        false
    }
}

/// A loop over all blocks of one size that fit from `start` on. It returns where they end.
pub(super) trait Accumulate {
    unsafe fn blocks<B: Block<N>, const N: usize>(fold: Fold, start: usize) -> usize;
}

/// Combines in the accumulators by `O`, and rounds at the end.
pub(super) struct RoundOnce<O>(PhantomData<O>);
pub(super) struct WideAverage;

/// Takes `B` as far as its blocks reach, and then single elements as `E`.
///
/// # Safety
/// As for [`Reducer::fold`](super::Reducer::fold).
#[inline(always)]
pub(super) unsafe fn accumulate<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>(
    fold: Fold,
) {
    // SAFETY: the contract is the same.
    unsafe {
        let done = A::blocks::<B, LONG>(fold, 0);
        let done = A::blocks::<B, SHORT>(fold, done);
        A::blocks::<E, 1>(fold, done);
    }
}

/// `array::from_fn` and its kin are not always inlined, and would lose the caller's instructions.
#[inline(always)]
fn update<T: Copy, const N: usize>(values: &mut [T; N], new: impl Fn(T, usize) -> T) {
    for (lane, value) in values.iter_mut().enumerate() {
        *value = new(*value, lane);
    }
}

/// Combines a block of the inputs by `O`.
#[inline(always)]
unsafe fn combined<O: Rounded, B: Block<N>, const N: usize>(fold: Fold, at: usize) -> [B::Wide; N] {
    let ahead = usize::from(B::BYTES == 2 && N == LONG);
    // 16-bit types take so many instructions that the processor cannot look far ahead for loads.
    read_ahead(&[fold.output.cast_const(), fold.inputs[0]][..2 * ahead], at);
    // SAFETY: the caller gives a block within `bytes`.
    let mut results = unsafe { B::load(fold.inputs[0].add(at)) };
    for &input in &fold.inputs[1..] {
        read_ahead(&[input][..ahead], at);
        // SAFETY: as above.
        let terms = unsafe { B::load(input.add(at)) };
        update(&mut results, |result, lane| O::apply_wide(result, terms[lane]));
    }
    results
}

impl<O: Rounded> Accumulate for RoundOnce<O> {
    #[inline(always)]
    unsafe fn blocks<B: Block<N>, const N: usize>(fold: Fold, mut at: usize) -> usize {
        while fold.bytes - at >= N * B::BYTES {
            // SAFETY: the block lies within `bytes`.
            unsafe {
                let (mut results, to) = (combined::<O, B, N>(fold, at), fold.output.add(at));
                if !(O::IS_SUM && B::try_store_sums(to, results)) {
                    update(&mut results, |result, _| result.canonical());
                    B::store(to, results);
                }
            }
            at += N * B::BYTES;
            vectorise_no_further();
        }
        at
    }
}

/// The sums of a block of the inputs, each multiplied by its scale and by `factor`.
#[inline(always)]
unsafe fn scaled_sums<B: Block<N>, const N: usize>(
    fold: Fold,
    at: usize,
    factor: B::Wide,
) -> [B::Wide; N] {
    let mut sums = [B::Wide::NEGATIVE_ZERO; N];
    for (input, &weight) in fold.inputs.iter().zip(fold.weights.inputs()) {
        // SAFETY: the caller gives a block within `bytes`.
        let terms = unsafe { B::load(input.add(at)) };
        let factor = B::Wide::of(Weights::scale(weight)) * factor;
        update(&mut sums, |sum, lane| sum + terms[lane] * factor);
    }
    sums
}

impl Accumulate for WideAverage {
    #[inline(always)]
    unsafe fn blocks<B: Block<N>, const N: usize>(fold: Fold, mut at: usize) -> usize {
        let weights = fold.weights;
        let divisor = B::Wide::of(weights.divisor());
        let fits = |mean: B::Wide| mean.abs() <= B::MAX;
        while fold.bytes - at >= N * B::BYTES {
            // SAFETY: the block lies within `bytes`.
            unsafe {
                let mut means = match weights.total() == fold.inputs.len() {
                    true => combined::<Sum, B, N>(fold, at),
                    false => scaled_sums::<B, N>(fold, at, 1.0.into()),
                };
                update(&mut means, |sum, _| sum / divisor);
                let mut all_fit = true;
                for mean in means {
                    all_fit &= fits(mean);
                }
                // Scaling down costs the smallest numbers bits, so only the others take its result.
                if !all_fit {
                    let factor = Weights::HEADROOM.into();
                    let sums = scaled_sums::<B, N>(fold, at, factor);
                    update(&mut means, |mean, lane| {
                        let scaled = bounded::<B>(sums[lane], divisor * factor);
                        if fits(mean) { mean } else { scaled }
                    });
                }
                B::store(fold.output.add(at), means);
            }
            at += N * B::BYTES;
            vectorise_no_further();
        }
        at
    }
}

/// `sum / divisor`. Partial results that were rounded up must not carry it past the greatest number.
#[inline(always)]
fn bounded<S: Stored>(sum: S::Wide, divisor: S::Wide) -> S::Wide {
    let mean = sum / divisor;
    let is_beyond = (mean.abs() > S::MAX) & (sum.abs() <= S::Wide::MAX);
    if is_beyond { S::MAX.copysign(sum) } else { mean.canonical() }
}

macro_rules! native {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Wide = Self;
            const BYTES: usize = size_of::<Self>();
            const MAX: Self = Self::MAX;
        }

        impl<const N: usize> Block<N> for $type {
            #[inline(always)]
            unsafe fn load(from: *const u8) -> [Self; N] {
                // SAFETY: the trait's contract.
                unsafe { from.cast::<[Self; N]>().read_unaligned() }
            }

            #[inline(always)]
            unsafe fn store(to: *mut u8, values: [Self; N]) {
                // SAFETY: the trait's contract.
                unsafe { to.cast::<[Self; N]>().write_unaligned(values) }
            }
        }
    )*};
}

native!(f32, f64);

/// A 16-bit format, converted an element at a time by integer instructions.
pub(super) struct Widened<F>(PhantomData<F>);

impl<F: Format> Stored for Widened<F> {
    type Wide = f32;
    const BYTES: usize = 2;
    const MAX: f32 = F::MAX;
}

impl<F: Format, const N: usize> Block<N> for Widened<F> {
    #[inline(always)]
    unsafe fn load(from: *const u8) -> [f32; N] {
        let mut values = [0.0; N];
        // SAFETY: the trait's contract.
        let bits = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        update(&mut values, |_, lane| F::widen(bits[lane]));
        values
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, values: [f32; N]) {
        let mut bits = [0; N];
        update(&mut bits, |_, lane| F::narrow(values[lane]));
        // SAFETY: the trait's contract.
        unsafe { to.cast::<[u16; N]>().write_unaligned(bits) }
    }
}

/// `x * 2^16 - x` keeps the top 8 bits of `x`, rounded to nearest even, and the second step takes
/// them out again. A subnormal sum has no more bits than that. From 2^112 on the result is not finite.
#[inline(always)]
pub(super) fn round_sums_to_bfloat16<const N: usize>(mut sums: [f32; N]) -> [f32; N] {
    update(&mut sums, |sum, _| sum.mul_add(65536.0, -sum.mul_add(65536.0, -sum)));
    sums
}

/// Pairs of bfloat16 numbers, which widen and narrow within their 32 bits, so that no lanes are
/// shuffled. The low halves come first. `FUSED` needs a fused multiply-add in the processor.
pub(super) struct BrainPairs<const FUSED: bool>;

const HIGH: u32 = 0xffff_0000;

impl<const FUSED: bool> Stored for BrainPairs<FUSED> {
    type Wide = f32;
    const BYTES: usize = 2;
    const MAX: f32 = Brain16::MAX;
}

impl<const FUSED: bool, const N: usize> Block<N> for BrainPairs<FUSED> {
    #[inline(always)]
    unsafe fn load(from: *const u8) -> [f32; N] {
        let mut values = [0.0; N];
        for pair in 0..N / 2 {
            // SAFETY: the trait's contract.
            let bits = unsafe { from.cast::<u32>().add(pair).read_unaligned() };
            values[pair] = f32::from_bits(bits << 16);
            values[N / 2 + pair] = f32::from_bits(bits & HIGH);
        }
        values
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, values: [f32; N]) {
        for pair in 0..N / 2 {
            let (low, high) = (values[pair], values[N / 2 + pair]);
            let bits = round_to_high_half(low) >> 16 | round_to_high_half(high) & HIGH;
            // SAFETY: the trait's contract.
            unsafe { to.cast::<u32>().add(pair).write_unaligned(bits) };
        }
    }

    #[inline(always)]
    unsafe fn try_store_sums(to: *mut u8, sums: [f32; N]) -> bool {
        if !FUSED {
            return false;
        }
        let sums = round_sums_to_bfloat16(sums);
        let (low, high) = sums.split_at(N / 2);
        // One test serves four results. Those above 2^63 fail it needlessly.
        let mut is_finite = true;
        for lane in 0..N / 4 {
            let product = low[lane].mul_add(high[lane], 1.0);
            is_finite &= low[N / 4 + lane].mul_add(high[N / 4 + lane], product).is_finite();
        }
        if is_finite {
            for pair in 0..N / 2 {
                let bits = low[pair].to_bits() >> 16 | high[pair].to_bits();
                // SAFETY: the trait's contract.
                unsafe { to.cast::<u32>().add(pair).write_unaligned(bits) };
            }
        }
        is_finite
    }
}
