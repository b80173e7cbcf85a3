//! Where arriving bytes go.

use ucc_base::copy::{Method, copy};
use ucc_base::{Reducer, Result};

/// What a receive does with its bytes.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Sink {
    /// Stores them.
    Copy { to: *mut u8, method: Method },
    /// Reduces them with local bytes as they arrive, so they are never stored.
    Reduce { output: *mut u8, local: *const u8, peer_is_left: bool, reducer: *const Reducer },
    /// The same for the last input of a reduction that takes all its inputs at once.
    Fold { folder: *const dyn Folder, fold: u32, pass: usize },
}

/// The owner of reductions that lack one input. It names each by a number and a pass.
pub trait Folder {
    /// The size of an element.
    fn element_bytes(&self) -> usize;

    /// Reduces `bytes` of all inputs from `offset` on. Those of the last are at `from`.
    ///
    /// # Safety
    /// `from` is readable for `bytes`, which are whole elements within the reduction's operands.
    unsafe fn fold(
        &self,
        fold: u32,
        pass: usize,
        offset: usize,
        from: *const u8,
        bytes: usize,
    ) -> Result<()>;
}

impl Sink {
    /// A copy whose bytes are used soon.
    #[inline(always)]
    pub fn cached(to: *mut u8) -> Self {
        Self::Copy { to, method: Method::Vector }
    }

    /// The sink of a receive of `bytes` into host memory.
    #[inline(always)]
    pub fn copy(to: *mut u8, bytes: usize) -> Self {
        Self::Copy { to, method: Method::for_block(bytes) }
    }

    /// The size that each piece given to `put` must be a multiple of.
    ///
    /// # Safety
    /// The reducer or folder is alive.
    #[inline]
    pub(super) unsafe fn element_bytes(&self) -> usize {
        match *self {
            Self::Copy { .. } => 1,
            // SAFETY: the caller's contract.
            Self::Reduce { reducer, .. } => unsafe { (*reducer).element_bytes() },
            // SAFETY: the caller's contract.
            Self::Fold { folder, .. } => unsafe { (*folder).element_bytes() },
        }
    }

    /// Takes the piece of the message at `offset`, by the method that the link has `chosen`.
    ///
    /// # Safety
    /// `from` is readable for `bytes`, and the sink's pointers are valid up to `offset + bytes`.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        offset: usize,
        from: *const u8,
        bytes: usize,
        chosen: Option<Method>,
    ) -> Result<()> {
        match *self {
            Self::Copy { to, method } => {
                // SAFETY: the caller's contract.
                unsafe { copy(from, to.wrapping_add(offset), bytes, chosen.unwrap_or(method)) };
                Ok(())
            }
            Self::Reduce { output, local, peer_is_left, reducer } => {
                let local = local.wrapping_add(offset);
                let (left, right) = if peer_is_left { (from, local) } else { (local, from) };
                // SAFETY: the caller's contract.
                unsafe { (*reducer).combine(output.wrapping_add(offset), left, right, bytes) }
            }
            // SAFETY: the caller's contract.
            Self::Fold { folder, fold, pass } => unsafe {
                (*folder).fold(fold, pass, offset, from, bytes)
            },
        }
    }
}
