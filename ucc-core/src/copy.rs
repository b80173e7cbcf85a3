//! Copies of host memory.
//!
//! The C library's `memcpy` takes `rep movsb` for all but small sizes, and on AMD's Zen 3 that is
//! four times slower when the destination lies up to 31 bytes past the source within a page. From
//! an aligned cell to a `malloc` buffer it does, so these are vector loops.

/// Below this, `memcpy` is a few vector moves and cannot be beaten.
const LOOP_MIN_BYTES: usize = 1024;
const LINE: usize = 64;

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
        return unsafe { avx::copy(from, to, bytes, stores) };
    }
    let _ = stores;
    // SAFETY: the caller's contract.
    unsafe { std::ptr::copy(from, to, bytes) };
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{
        __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256,
    };

    use super::{LINE, Stores};

    /// Copies at least a line, with all but the ends in stores of whole aligned lines.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
        let head = to.addr().wrapping_neg() % LINE;
        let tail = head + (bytes - head) / LINE * LINE;
        // SAFETY: every offset is below `bytes`, and `to + head` is aligned.
        unsafe {
            std::ptr::copy_nonoverlapping(from, to, head);
            let (mut source, mut target) =
                (from.add(head).cast::<__m256i>(), to.add(head).cast::<__m256i>());
            while target != to.add(tail).cast() {
                let (low, high) = (_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1)));
                if stores == Stores::Streaming {
                    _mm256_stream_si256(target, low);
                    _mm256_stream_si256(target.add(1), high);
                } else {
                    _mm256_store_si256(target, low);
                    _mm256_store_si256(target.add(1), high);
                }
                // Keeps the compiler from turning the loop back into `memcpy`.
                std::arch::asm!("", options(nostack, preserves_flags));
                (source, target) = (source.add(2), target.add(2));
            }
            std::ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
            if stores == Stores::Streaming {
                _mm_sfence();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_copies_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..2000).map(|index| (index % 251 + 1) as u8).collect();
        for stores in [Stores::Cached, Stores::Streaming] {
            for bytes in (0..40).chain(LOOP_MIN_BYTES - 1..LOOP_MIN_BYTES + 2 * LINE) {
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
