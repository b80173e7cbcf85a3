//! Copies of host memory.
//!
//! Which instructions copy fastest depends on the processor, the size and where the bytes were last
//! used. So callers name a [`Method`], and those with long copies choose it by measurement.

mod copier;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::arch::asm;

pub use copier::Copier;

/// Below this, `memcpy` is a few vector moves and cannot be beaten, so the method is ignored.
pub const METHOD_MIN_BYTES: usize = 1024;
/// A result up to this size stays in the cache for its reader, even if streaming it is faster.
pub const STREAMED_RESULT_MIN_BYTES: usize = 1 << 20;
/// The bytes of a cache line.
pub const LINE: usize = 64;
/// The span within which the processor compares addresses.
pub const PAGE: usize = 4096;

/// The instructions that a copy uses. One that the processor lacks falls back to `Vector`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// A loop of AVX moves, or else `memcpy`.
    Vector,
    /// A loop of AVX-512 moves.
    Avx512,
    /// `rep movsb`, which some processors run without fetching the lines that it overwrites.
    RepMovsb,
    /// Stores that go past the cache, and do not fetch the lines that they overwrite.
    Streaming,
}

impl Method {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Vector, Self::Avx512, Self::RepMovsb, Self::Streaming];

    /// Its name in settings and counters.
    pub fn name(self) -> &'static str {
        ["vector", "avx512", "rep_movsb", "streaming"][self as usize]
    }

    /// Whether this processor has it.
    pub fn is_available(self) -> bool {
        match self {
            Self::Vector => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Self::RepMovsb | Self::Streaming => is_x86_feature_detected!("avx"),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }

    /// A guess at the cost of writing a block of a result by it, beside that of a cached method. It
    /// only sets the order of the first trials.
    pub fn expected_cost(self, bytes: usize) -> f32 {
        if self == Self::Streaming && Self::for_block(bytes) == self { 0.8 } else { 1.0 }
    }

    /// The method for a block of a result where nothing is measured.
    #[inline]
    pub fn for_block(bytes: usize) -> Self {
        let outgrows_cache = bytes >= 1 << 20 && bytes >= crate::host::shared_cache_bytes() / 8;
        if outgrows_cache { Self::Streaming } else { Self::Vector }
    }
}

/// Whether the processor says that its `rep movsb` is fast (ERMS).
pub fn claims_fast_string_move() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("ermsb");
    #[cfg(not(target_arch = "x86_64"))]
    return false;
}

/// Whether `rep movsb`, which is also the kernel's copy, is very slow between these addresses. An
/// aligned buffer and one from `malloc` are such a pair on some processors.
#[inline]
pub fn string_move_stalls(from: usize, to: usize) -> bool {
    let is_small_gap = (1..32).contains(&(to.wrapping_sub(from) % PAGE));
    #[cfg(target_arch = "x86_64")]
    return is_small_gap && *x86::STALLS_AT_SMALL_GAPS;
    #[cfg(not(target_arch = "x86_64"))]
    return is_small_gap && false;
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
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, method: Method) {
    // SAFETY: the caller's contract, and each branch stays within `bytes`.
    unsafe {
        match bytes {
            0 => {}
            4..8 => copy_ends::<u32>(from, to, bytes),
            8..=16 => copy_ends::<u64>(from, to, bytes),
            1..4 | 17..METHOD_MIN_BYTES => std::ptr::copy(from, to, bytes),
            _ if from == to => {}
            _ => copy_long(from, to, bytes, method),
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
unsafe fn copy_long(from: *const u8, to: *mut u8, bytes: usize, method: Method) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller's contract, and the processor has the instructions.
        return unsafe {
            match method {
                Method::Avx512 if method.is_available() => x86::copy_avx512(from, to, bytes),
                Method::RepMovsb if !string_move_stalls(from.addr(), to.addr()) => {
                    x86::move_string(from, to, bytes)
                }
                Method::Streaming => x86::copy_avx::<true>(from, to, bytes),
                _ => x86::copy_avx::<false>(from, to, bytes),
            }
        };
    }
    let _ = method;
    // SAFETY: the caller's contract.
    unsafe { std::ptr::copy(from, to, bytes) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_copies_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..5000).map(|index| (index % 251 + 1) as u8).collect();
        for method in Method::ALL {
            for bytes in
                (0..40).chain(METHOD_MIN_BYTES - 1..METHOD_MIN_BYTES + 2 * LINE).chain(4095..4098)
            {
                for offset in 0..=LINE {
                    let mut target = vec![0; source.len()];
                    // SAFETY: both vectors are longer than `offset + bytes`.
                    unsafe {
                        copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), bytes, method)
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
