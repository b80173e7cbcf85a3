//! The loops for x86's vector extensions. Each has the contract of the portable one of its name.

use std::arch::x86_64::*;

use super::Fold;
use super::element::{Binary16, Brain16, Divide, Format, Operation};
use super::kernel::{self, Level, WideLoops};
use super::wide::{
    self, Accumulate, Block, BrainPairs, LONG, SHORT, Stored, round_sums_to_bfloat16,
};

pub(super) fn extensions() -> impl Iterator<Item = Level> {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma");
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    avx2.then_some(Level::Avx2).into_iter().chain(avx512.then_some(Level::Avx512))
}

macro_rules! compile_for {
    ($features:literal) => {
        use super::*;

        #[target_feature(enable = $features)]
        pub unsafe fn combine<T: Copy, O: Operation<T>>(
            output: *mut u8,
            left: *const u8,
            right: *const u8,
            bytes: usize,
        ) {
            // SAFETY: the contract is the same.
            unsafe { kernel::combine::<T, O>(output, left, right, bytes) }
        }

        pub fn wide_loops<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>() -> WideLoops
        {
            (combine_wide::<A, B, E>, accumulate::<A, B, E>)
        }

        #[target_feature(enable = $features)]
        unsafe fn combine_wide<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>(
            output: *mut u8,
            left: *const u8,
            right: *const u8,
            bytes: usize,
        ) {
            // SAFETY: the contract is the same.
            unsafe { kernel::combine_wide::<A, B, E>(output, left, right, bytes) }
        }

        #[target_feature(enable = $features)]
        unsafe fn accumulate<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>(
            fold: &Fold,
        ) {
            // SAFETY: the contract is the same.
            unsafe { wide::accumulate::<A, B, E>(*fold) }
        }
    };
}

pub(super) mod avx2 {
    compile_for!("avx2,f16c,fma");
}

pub(super) mod avx512 {
    compile_for!("avx512f,avx512bw,avx512dq,avx512vl");
}

#[target_feature(enable = "avx2")]
pub(super) unsafe fn divide<T: Divide>(data: *mut u8, bytes: usize, ranks: usize) {
    // SAFETY: the contract is the same.
    unsafe { kernel::divide::<T>(data, bytes, ranks) }
}

/// float16, converted by the processor in groups of 8, or with `AVX512` in groups of 16.
pub(super) struct F16c<const AVX512: bool>;

impl<const AVX512: bool> Stored for F16c<AVX512> {
    type Wide = f32;
    const BYTES: usize = 2;
    const MAX: f32 = Binary16::MAX;
}

impl<const AVX512: bool, const N: usize> Block<N> for F16c<AVX512> {
    #[inline(always)]
    unsafe fn load(from: *const u8) -> [f32; N] {
        let (mut values, group) = ([0.0; N], if AVX512 && N >= 16 { 16 } else { 8 });
        for index in 0..N / group {
            // SAFETY: the trait's contract, and the group lies within `values`.
            unsafe {
                let (from, to) =
                    (from.add(2 * index * group), values.as_mut_ptr().add(index * group));
                match group {
                    16 => _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
                    _ => _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
                }
            }
        }
        values
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, values: [f32; N]) {
        const EVEN: i32 = _MM_FROUND_TO_NEAREST_INT;
        let group = if AVX512 && N >= 16 { 16 } else { 8 };
        for index in 0..N / group {
            // SAFETY: the trait's contract, and the group lies within `values`.
            unsafe {
                let (from, to) = (values.as_ptr().add(index * group), to.add(2 * index * group));
                match group {
                    16 => _mm256_storeu_si256(
                        to.cast(),
                        _mm512_cvtps_ph::<EVEN>(_mm512_loadu_ps(from)),
                    ),
                    _ => {
                        _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<EVEN>(_mm256_loadu_ps(from)))
                    }
                }
            }
        }
    }

    /// One comparison shows that two registers hold no NaN to make canonical.
    #[inline(always)]
    unsafe fn try_store_sums(to: *mut u8, sums: [f32; N]) -> bool {
        let mut has_nan = false;
        for lane in 0..N / 2 {
            has_nan |= sums[lane].is_nan() | sums[N / 2 + lane].is_nan();
        }
        if !has_nan {
            // SAFETY: the contract is the same.
            unsafe { Self::store(to, sums) };
        }
        !has_nan
    }
}

/// As [`BrainPairs`], with a long block in two registers of AVX-512.
pub(super) struct BrainPairs512;

impl Stored for BrainPairs512 {
    type Wide = f32;
    const BYTES: usize = 2;
    const MAX: f32 = Brain16::MAX;
}

impl<const N: usize> Block<N> for BrainPairs512 {
    #[inline(always)]
    unsafe fn load(from: *const u8) -> [f32; N] {
        // SAFETY: the contract is the same.
        unsafe { BrainPairs::<true>::load(from) }
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, values: [f32; N]) {
        // SAFETY: the contract is the same.
        unsafe { BrainPairs::<true>::store(to, values) }
    }

    /// It is as fast as AVX-512's own conversion, which flushes subnormals to zero.
    #[inline(always)]
    unsafe fn try_store_sums(to: *mut u8, sums: [f32; N]) -> bool {
        const NAN_OR_INFINITY: i32 = 0x99;
        const LOW_HALVES: u64 = 0x3333_3333_3333_3333;
        if N != 32 {
            return false;
        }
        let rounded = round_sums_to_bfloat16(sums);
        // SAFETY: the trait's contract, and the block fills two registers.
        unsafe {
            let low = _mm512_loadu_ps(rounded.as_ptr());
            let high = _mm512_loadu_ps(rounded.as_ptr().add(16));
            if _mm512_fpclass_ps_mask::<NAN_OR_INFINITY>(_mm512_add_ps(low, high)) != 0 {
                return false;
            }
            let (low, high) = (_mm512_castps_si512(low), _mm512_castps_si512(high));
            let high_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
            let pairs = _mm512_mask_shuffle_epi8(high, LOW_HALVES, low, high_halves);
            _mm512_storeu_si512(to.cast(), pairs);
        }
        true
    }
}
