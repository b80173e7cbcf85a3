//! The copy loops of x86-64.

use std::arch::asm;
use std::arch::x86_64::{
    __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
    _mm512_loadu_si512, _mm512_storeu_si512,
};
use std::sync::LazyLock;
use std::time::Instant;

use super::{LINE, PAGE, prefetch, prefetch_for_writing};

/// How far ahead a streaming copy asks for its source, which is seldom in the cache. In other
/// copies that is a loss.
const READ_AHEAD: usize = 1024;

/// Whether `rep movsb` is much slower when the destination lies just past the source within a page,
/// as on AMD's Zen 3. No feature flag tells, so it is timed once, in about 10 µs.
pub static STALLS_AT_SMALL_GAPS: LazyLock<bool> = LazyLock::new(|| {
    let mut pages = vec![1u8; 5 * PAGE];
    let from = pages.as_mut_ptr().wrapping_add(pages.as_ptr().align_offset(PAGE));
    let time = |gap: usize| {
        let start = Instant::now();
        // SAFETY: four whole pages follow `from`, and the two ranges are apart.
        (0..2).for_each(|_| unsafe { move_string(from, from.add(2 * PAGE + gap), PAGE) });
        start.elapsed()
    };
    let [near, apart] = [16, PAGE / 2 + 16].map(|gap| (0..4).map(|_| time(gap)).min());
    near > apart.map(|time| 2 * time)
});

#[inline]
pub unsafe fn move_string(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's contract. Later stores do not pass those of a string move.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
    }
}

#[target_feature(enable = "avx")]
pub unsafe fn copy_avx<const STREAMS: bool>(from: *const u8, to: *mut u8, bytes: usize) {
    let line = |from: *const u8, to: *mut u8| {
        let (from, to) = (from.cast::<__m256i>(), to.cast::<__m256i>());
        // SAFETY: `copy_lines` passes whole lines, which are aligned if they are streamed.
        unsafe {
            let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
            for (half, value) in halves.into_iter().enumerate() {
                if STREAMS {
                    _mm256_stream_si256(to.add(half), value)
                } else {
                    _mm256_storeu_si256(to.add(half), value)
                }
            }
        }
    };
    // SAFETY: the caller's contract.
    unsafe { copy_lines::<STREAMS>(from, to, bytes, line) }
}

#[target_feature(enable = "avx512f")]
pub unsafe fn copy_avx512(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: `copy_lines` passes whole lines.
    let line = |from: *const u8, to: *mut u8| unsafe {
        _mm512_storeu_si512(to.cast(), _mm512_loadu_si512(from.cast()))
    };
    // SAFETY: the caller's contract.
    unsafe { copy_lines::<false>(from, to, bytes, line) }
}

/// Copies at least a line. The middle goes in whole aligned lines, two at a time.
#[inline(always)]
unsafe fn copy_lines<const STREAMS: bool>(
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    line: impl Fn(*const u8, *mut u8),
) {
    let (head, last) = (to.addr().wrapping_neg() % LINE, bytes - LINE);
    // SAFETY: every line ends within `bytes`, and those from `head` on are aligned.
    unsafe {
        // A line that gets both kinds of store goes to memory and back.
        if STREAMS {
            if !(to.addr() + bytes).is_multiple_of(LINE) {
                prefetch_for_writing(to.add(bytes));
            }
            std::ptr::copy_nonoverlapping(from, to, head);
        } else if head > 0 {
            line(from, to);
        }
        let mut offset = head;
        while offset + LINE <= last {
            // What lies beyond may be a cell that its owner is filling.
            if STREAMS && offset + READ_AHEAD + LINE <= last {
                prefetch(from.add(offset + READ_AHEAD));
                prefetch(from.add(offset + READ_AHEAD + LINE));
            }
            line(from.add(offset), to.add(offset));
            line(from.add(offset + LINE), to.add(offset + LINE));
            offset += 2 * LINE;
            // Keeps the compiler from turning the loop back into `memcpy`.
            asm!("", options(nostack, preserves_flags));
        }
        if offset <= last {
            line(from.add(offset), to.add(offset));
            offset += LINE;
        }
        if STREAMS {
            std::ptr::copy_nonoverlapping(from.add(offset), to.add(offset), bytes - offset);
            _mm_sfence();
        } else if offset < bytes {
            line(from.add(last), to.add(last));
        }
    }
}
