//! Loops over raw memory, compiled once for each instruction set.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};

use super::element::{Binary16, Divide, Half, Operation, Rounded};
use crate::copy::{LINE, prefetch};

/// Takes the output, the two inputs and their length in bytes, under the contract of
/// [`Reducer::combine`](super::Reducer::combine).
pub(super) type Combine = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// Takes the data, its length in bytes and the divisor, under the contract of
/// [`Reducer::divide`](super::Reducer::divide).
pub(super) type Average = unsafe fn(*mut u8, usize, usize);

/// An instruction set that this processor has: only [`Isa::available`] makes one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// From the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let extensions = x86::extensions();
        #[cfg(not(target_arch = "x86_64"))]
        let extensions = [];
        std::iter::once(Level::Portable).chain(extensions).map(Self)
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().last().unwrap_or(Isa(Level::Portable)));
        *BEST
    }

    pub fn combine<T: Copy, O: Operation<T>>(self) -> Combine {
        self.combine_packed::<T, T, O>()
    }

    /// Takes elements in packs of type `P`, as far as whole packs reach.
    pub fn combine_packed<P: Copy, T: Copy, O: Operation<P> + Operation<T>>(self) -> Combine {
        match self.0 {
            Level::Portable => combine_packed::<P, T, O>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::combine_avx2::<P, T, O>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::combine_avx512::<P, T, O>,
        }
    }

    pub fn average<T: Divide>(self) -> Average {
        match self.0 {
            Level::Portable => average::<T>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => x86::average_avx2::<T>,
        }
    }

    pub fn combine_float16<O: Rounded>(self) -> Combine {
        match self.0 {
            Level::Portable => combine::<Half<Binary16>, O>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => x86::combine_f16c::<O>,
        }
    }

    pub fn average_float16(self) -> Average {
        match self.0 {
            Level::Portable => average::<Half<Binary16>>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => x86::average_f16c,
        }
    }
}

/// Keeps the compiler from vectorising across a loop's turns, which would shuffle lanes between
/// blocks that are vectors already. It emits no instruction.
#[inline(always)]
fn vectorise_no_further() {
    compiler_fence(Ordering::SeqCst);
}

/// Asks for the lines that a loop at `offset` needs soon.
#[inline(always)]
fn read_ahead(buffers: &[*const u8], offset: usize) {
    const DISTANCE: usize = 1024;
    buffers.iter().for_each(|buffer| prefetch(buffer.wrapping_add(offset + DISTANCE)));
}

/// Writes `element(offset)` at each element's offset in `output`, and reads ahead in `ahead`.
///
/// A block is computed whole before any of it is stored. That lets the compiler vectorise with no
/// check for overlap, which an output that equals an input would fail.
///
/// # Safety
/// `output` is writable for `bytes`.
#[inline(always)]
unsafe fn fill<T: Copy>(
    output: *mut u8,
    bytes: usize,
    ahead: &[*const u8],
    element: impl Fn(usize) -> T,
) {
    const BLOCK: usize = LINE;
    let mut done = 0;
    while bytes - done >= BLOCK {
        read_ahead(ahead, done);
        let mut block = MaybeUninit::<[u8; BLOCK]>::uninit();
        // SAFETY: an element's size divides the block, which fits in the rest of the output.
        unsafe {
            for index in 0..BLOCK / size_of::<T>() {
                let value = element(done + index * size_of::<T>());
                block.as_mut_ptr().cast::<T>().add(index).write_unaligned(value);
            }
            output.add(done).cast::<MaybeUninit<[u8; BLOCK]>>().write(block);
        }
        done += BLOCK;
        vectorise_no_further();
    }
    while bytes - done >= size_of::<T>() {
        // SAFETY: the element fits in the rest of the output.
        unsafe { output.add(done).cast::<T>().write_unaligned(element(done)) };
        done += size_of::<T>();
        vectorise_no_further();
    }
}

#[inline(always)]
unsafe fn combine<T: Copy, O: Operation<T>>(
    output: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    // SAFETY: `fill` asks only for elements within `bytes`, and any bits are a valid element.
    unsafe {
        let read = |input: *const u8, at| input.add(at).cast::<T>().read_unaligned();
        fill(
            output,
            bytes,
            &[output, left, right][..if O::IS_LONG { 3 } else { 0 }],
            #[inline(always)]
            |at| O::apply(read(left, at), read(right, at)),
        );
    }
}

#[inline(always)]
unsafe fn combine_packed<P: Copy, T: Copy, O: Operation<P> + Operation<T>>(
    output: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let body = bytes - bytes % size_of::<P>();
    // SAFETY: the packs and the tail lie within `bytes`.
    unsafe {
        combine::<P, O>(output, left, right, body);
        combine::<T, O>(output.add(body), left.add(body), right.add(body), bytes % size_of::<P>());
    }
}

#[inline(always)]
unsafe fn average<T: Divide>(data: *mut u8, bytes: usize, ranks: usize) {
    // SAFETY: `fill` asks only for elements within `bytes`, and any bits are a valid element.
    unsafe {
        let read = |at| data.add(at).cast::<T>().read_unaligned();
        fill(
            data,
            bytes,
            &[data],
            #[inline(always)]
            |at| read(at).divide(ranks),
        );
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    pub(super) fn extensions() -> impl Iterator<Item = Level> {
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
        let avx512 = avx2
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        avx2.then_some(Level::Avx2).into_iter().chain(avx512.then_some(Level::Avx512))
    }

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn combine_avx2<P: Copy, T: Copy, O: Operation<P> + Operation<T>>(
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        bytes: usize,
    ) {
        // SAFETY: the contract is the same.
        unsafe { combine_packed::<P, T, O>(output, left, right, bytes) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    pub(super) unsafe fn combine_avx512<P: Copy, T: Copy, O: Operation<P> + Operation<T>>(
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        bytes: usize,
    ) {
        // SAFETY: the contract is the same.
        unsafe { combine_packed::<P, T, O>(output, left, right, bytes) }
    }

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn average_avx2<T: Divide>(data: *mut u8, bytes: usize, ranks: usize) {
        // SAFETY: the contract is the same.
        unsafe { average::<T>(data, bytes, ranks) }
    }

    /// The bytes that one conversion takes.
    const GROUP: usize = size_of::<__m128i>();

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn load_float16(from: *const u8) -> [f32; 8] {
        // SAFETY: the caller gives a readable group, and a vector is as good as its lanes.
        unsafe { std::mem::transmute(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn store_float16(to: *mut u8, values: [f32; 8]) {
        // SAFETY: the caller gives a writable group, and `values` is a whole vector.
        unsafe {
            let values = _mm256_loadu_ps(values.as_ptr());
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values));
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) unsafe fn combine_f16c<O: Rounded>(
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        bytes: usize,
    ) {
        let (lines, body) = (bytes - bytes % LINE, bytes - bytes % GROUP);
        // SAFETY: the groups and the tail lie within `bytes`.
        unsafe {
            let combine_group = |at: usize| {
                let mut values = load_float16(left.add(at));
                for (value, right) in values.iter_mut().zip(load_float16(right.add(at))) {
                    *value = O::apply(*value, right);
                }
                store_float16(output.add(at), values);
                vectorise_no_further();
            };
            for line in (0..lines).step_by(LINE) {
                read_ahead(&[output, left, right], line);
                (0..LINE / GROUP).for_each(|group| combine_group(line + group * GROUP));
            }
            (lines..body).step_by(GROUP).for_each(combine_group);
            let (output, left, right) = (output.add(body), left.add(body), right.add(body));
            combine::<Half<Binary16>, O>(output, left, right, bytes % GROUP);
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) unsafe fn average_f16c(data: *mut u8, bytes: usize, ranks: usize) {
        let body = bytes - bytes % GROUP;
        // SAFETY: the groups and the tail lie within `bytes`.
        unsafe {
            for at in (0..body).step_by(GROUP) {
                let mut values = load_float16(data.add(at));
                values.iter_mut().for_each(|value| *value = value.divide(ranks));
                store_float16(data.add(at), values);
            }
            average::<Half<Binary16>>(data.add(body), bytes % GROUP, ranks);
        }
    }
}
