//! Copies into a cell.

/// Copies `data` to `to`, past the cache if `streams`. Either way a later release store publishes it.
///
/// # Safety
/// `to` is aligned to 64 bytes and writable for the data's length.
#[inline]
pub unsafe fn fill_cell(to: *mut u8, data: &[u8], streams: bool) {
    // SAFETY: the caller's contract.
    let done = if streams { unsafe { stream_lines(to, data) } } else { 0 };
    // SAFETY: the caller's contract.
    unsafe {
        std::ptr::copy_nonoverlapping(data[done..].as_ptr(), to.add(done), data.len() - done)
    };
}

/// Writes the whole cache lines of `data` with non-temporal stores, and returns their bytes.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(to: *mut u8, data: &[u8]) -> usize {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let bytes = data.len() / 64 * 64;
    for line in (0..bytes).step_by(64) {
        for offset in [line, line + 16, line + 32, line + 48] {
            // SAFETY: both ranges hold `bytes`, and `to` is aligned.
            unsafe {
                _mm_stream_si128(
                    to.add(offset).cast(),
                    _mm_loadu_si128(data.as_ptr().add(offset).cast()),
                )
            };
        }
    }
    // SAFETY: SSE is part of x86-64. Without the fence these stores are not ordered with others.
    unsafe { _mm_sfence() };
    bytes
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream_lines(_: *mut u8, _: &[u8]) -> usize {
    0
}
