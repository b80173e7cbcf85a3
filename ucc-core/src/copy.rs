//! Copies of host memory.
//!
//! The C library's `memcpy` takes `rep movsb` for all but small sizes, and on AMD's Zen 3 that is
//! four times slower when the destination lies up to 31 bytes past the source within a page. From
//! an aligned cell to a `malloc` buffer it does, so these are vector loops, except on
//! processors whose `rep movsb` is known to be faster.

use std::arch::asm;
use std::sync::LazyLock;

/// Below this, `memcpy` is a few vector moves and cannot be beaten.
const LOOP_MIN_BYTES: usize = 1024;
/// Below this, starting `rep movsb` costs more than it saves.
#[cfg(target_arch = "x86_64")]
const STRING_MIN_BYTES: usize = 3 << 10;
/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Where a copy's stores go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Into the cache, for data that this core or a close one reads soon.
    Cached,
    /// Past the cache. They do not fetch the lines that they overwrite.
    Streaming,
}

impl Stores {
    /// The faster way to write a block of a result.
    #[inline]
    pub fn for_block(bytes: usize) -> Self {
        let outgrows_cache = bytes >= 1 << 20 && bytes >= crate::host::shared_cache_bytes() / 8;
        if outgrows_cache { Self::Streaming } else { Self::Cached }
    }
}

/// Whether `rep movsb` is fast at every alignment, and overwrites lines without fetching them from
/// another core. Long [cached](Stores::Cached) copies then use it.
#[inline]
pub fn has_fast_string_move() -> bool {
    #[cfg(target_arch = "x86_64")]
    static IS_FAST: LazyLock<bool> = LazyLock::new(x86::is_zen_5_or_later);
    #[cfg(not(target_arch = "x86_64"))]
    static IS_FAST: LazyLock<bool> = LazyLock::new(|| false);
    *IS_FAST
}

/// Asks for a line that is about to be read. Any address will do.
#[inline(always)]
pub fn prefetch(line: *const u8) {
    // SAFETY: a prefetch touches nothing, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Asks for a line that is about to be written. Any address will do.
#[inline(always)]
pub fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch touches nothing, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Copies bytes. A later release store publishes them, however they were stored.
///
/// # Safety
/// `from` is readable and `to` writable for `bytes`. The ranges are apart or the same, and the
/// pointers may be null if they are empty.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
    // SAFETY: the caller's contract, and each branch stays within `bytes`.
    unsafe {
        match bytes {
            0 => {}
            4..8 => copy_ends::<u32>(from, to, bytes),
            8..=16 => copy_ends::<u64>(from, to, bytes),
            1..4 | 17..LOOP_MIN_BYTES => std::ptr::copy(from, to, bytes),
            _ if from == to => {}
            _ => copy_long(from, to, bytes, stores),
        }
    }
}

/// Copies from one to two `T`s' worth of bytes, as a first and a last that may overlap.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, bytes: usize) {
    for offset in [0, bytes - size_of::<T>()] {
        // SAFETY: the caller's contract.
        unsafe {
            to.add(offset)
                .cast::<T>()
                .write_unaligned(from.add(offset).cast::<T>().read_unaligned())
        };
    }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller's contract, and the CPU has AVX.
        return unsafe {
            match stores {
                Stores::Cached if bytes >= STRING_MIN_BYTES && has_fast_string_move() => {
                    x86::move_string(from, to, bytes)
                }
                Stores::Cached => x86::copy::<false>(from, to, bytes),
                Stores::Streaming => x86::copy::<true>(from, to, bytes),
            }
        };
    }
    let _ = stores;
    // SAFETY: the caller's contract.
    unsafe { std::ptr::copy(from, to, bytes) };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __cpuid, __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
    };

    use super::{LINE, prefetch, prefetch_for_writing};

    /// How far ahead a streaming copy asks for its source, which is seldom in the cache. In other
    /// copies that is a loss.
    const READ_AHEAD: usize = 1024;

    /// No feature flag tells these from Zen 3, which also claims fast string moves.
    #[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest Rust that we support")]
    pub fn is_zen_5_or_later() -> bool {
        // SAFETY: every x86-64 processor has these leaves.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        vendor.to_le_bytes() == *b"Auth" && family >= 0x1a && is_x86_feature_detected!("ermsb")
    }

    #[inline]
    pub unsafe fn move_string(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's contract. Later stores do not pass those of a string move.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") bytes => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Copies at least a line. The middle goes in whole aligned lines, two at a time.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy<const STREAMS: bool>(from: *const u8, to: *mut u8, bytes: usize) {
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
                copy_line::<false>(from, to, 0);
            }
            let mut offset = head;
            while offset + LINE <= last {
                // What lies beyond may be a cell that its owner is filling.
                if STREAMS && offset + READ_AHEAD + LINE <= last {
                    prefetch(from.add(offset + READ_AHEAD));
                    prefetch(from.add(offset + READ_AHEAD + LINE));
                }
                copy_line::<STREAMS>(from, to, offset);
                copy_line::<STREAMS>(from, to, offset + LINE);
                offset += 2 * LINE;
                // Keeps the compiler from turning the loop back into `memcpy`.
                std::arch::asm!("", options(nostack, preserves_flags));
            }
            if offset <= last {
                copy_line::<STREAMS>(from, to, offset);
                offset += LINE;
            }
            if STREAMS {
                std::ptr::copy_nonoverlapping(from.add(offset), to.add(offset), bytes - offset);
                _mm_sfence();
            } else if offset < bytes {
                copy_line::<false>(from, to, last);
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn copy_line<const STREAMS: bool>(from: *const u8, to: *mut u8, offset: usize) {
        // SAFETY: the caller's contract.
        unsafe {
            let (from, to) = (from.add(offset).cast::<__m256i>(), to.add(offset).cast::<__m256i>());
            for (half, value) in
                [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))].into_iter().enumerate()
            {
                if STREAMS {
                    _mm256_stream_si256(to.add(half), value)
                } else {
                    _mm256_storeu_si256(to.add(half), value)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_copies_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..5000).map(|index| (index % 251 + 1) as u8).collect();
        for stores in [Stores::Cached, Stores::Streaming] {
            for bytes in
                (0..40).chain(LOOP_MIN_BYTES - 1..LOOP_MIN_BYTES + 2 * LINE).chain(4095..4098)
            {
                for offset in 0..=LINE {
                    let mut target = vec![0; source.len()];
                    // SAFETY: both vectors are longer than `offset + bytes`.
                    unsafe {
                        copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), bytes, stores)
                    };
                    assert_eq!(target[offset..][..bytes], source[3..][..bytes]);
                    assert!(
                        target[..offset]
                            .iter()
                            .chain(&target[offset + bytes..])
                            .all(|&byte| byte == 0)
                    );
                }
            }
        }
    }
}
