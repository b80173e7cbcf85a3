//! Loops over raw memory, compiled once for each instruction set.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};

use super::element::{Binary16, Brain16, Divide, Operation};
use super::wide::{Accumulate, Block, BrainPairs, LONG, SHORT, Widened, accumulate};
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Fold, Weights};
use crate::copy::{LINE, prefetch};

/// Takes the output, the two inputs and their length in bytes, under the contract of
/// [`Reducer::combine`](super::Reducer::combine).
pub(super) type Combine = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// Takes the data, its length in bytes and the divisor, under the contract of
/// [`Reducer::divide`](super::Reducer::divide).
pub(super) type Division = unsafe fn(*mut u8, usize, usize);

/// Has the contract of [`Reducer::fold`](super::Reducer::fold).
pub(super) type Accumulation = unsafe fn(&Fold);

/// An accumulating operation's loops, for two ranks' own inputs and for any inputs.
pub(super) type WideLoops = (Combine, Accumulation);

/// An instruction set that this processor has: only [`Isa::available`] makes one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Isa(Level);

#[derive(Clone, Copy, Debug)]
pub(super) enum Level {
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
        match self.0 {
            Level::Portable => combine::<T, O>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::avx2::combine::<T, O>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::avx512::combine::<T, O>,
        }
    }

    pub fn divide<T: Divide>(self) -> Division {
        match self.0 {
            Level::Portable => divide::<T>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => x86::divide::<T>,
        }
    }

    pub fn float16<A: Accumulate>(self) -> WideLoops {
        type Single = Widened<Binary16>;
        match self.0 {
            Level::Portable => wide_loops::<A, Single, Single>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::avx2::wide_loops::<A, x86::F16c<false>, Single>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::avx512::wide_loops::<A, x86::F16c<true>, Single>(),
        }
    }

    pub fn bfloat16<A: Accumulate>(self) -> WideLoops {
        type Single = Widened<Brain16>;
        const ALWAYS_FUSED: bool = cfg!(target_arch = "aarch64");
        match self.0 {
            Level::Portable => wide_loops::<A, BrainPairs<ALWAYS_FUSED>, Single>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::avx2::wide_loops::<A, BrainPairs<true>, Single>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::avx512::wide_loops::<A, x86::BrainPairs512, Single>(),
        }
    }

    /// For a type that the processor computes in.
    pub fn native<A: Accumulate, T: Block<LONG> + Block<SHORT> + Block<1>>(self) -> WideLoops {
        match self.0 {
            Level::Portable => wide_loops::<A, T, T>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::avx2::wide_loops::<A, T, T>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::avx512::wide_loops::<A, T, T>(),
        }
    }
}

fn wide_loops<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>() -> WideLoops {
    // SAFETY: the contract is the same.
    (combine_wide::<A, B, E>, |fold| unsafe { accumulate::<A, B, E>(*fold) })
}

/// Keeps the compiler from vectorising across a loop's turns, which would shuffle lanes between
/// blocks that are vectors already. It emits no instruction.
#[inline(always)]
pub(super) fn vectorise_no_further() {
    compiler_fence(Ordering::SeqCst);
}

/// Asks for the lines that a loop at `offset` needs soon.
#[inline(always)]
pub(super) fn read_ahead(buffers: &[*const u8], offset: usize) {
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
pub(super) unsafe fn combine<T: Copy, O: Operation<T>>(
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

/// With the number of inputs known, the loop over them is unrolled.
#[inline(always)]
pub(super) unsafe fn combine_wide<A: Accumulate, B: Block<LONG> + Block<SHORT>, E: Block<1>>(
    output: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let weights = Weights::new(&[1, 1], 2);
    // SAFETY: the contract is the caller's.
    unsafe { accumulate::<A, B, E>(Fold { output, inputs: &[left, right], bytes, weights }) }
}

#[inline(always)]
pub(super) unsafe fn divide<T: Divide>(data: *mut u8, bytes: usize, ranks: usize) {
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
