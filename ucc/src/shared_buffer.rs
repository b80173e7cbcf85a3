//! Host buffers that the other ranks of a node read in place.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use ucc_tl_shm::SharedMemory;

use crate::buffer::slices;
use crate::{Buffer, BufferMut, Element, Error, ErrorKind, Result};

/// The smallest page, to which shared memory is aligned.
const PAGE_BYTES: usize = 4096;

/// A slice that other ranks on the node map, so that they read a long message with no system call
/// and reduce it with no copy. They never write it.
///
/// Ranks need not agree on using one. Each holds a file descriptor, and a forked child shares it
/// with its parent.
///
/// ```
/// use ucc::{Allreduce, Op, SharedBuffer};
///
/// ucc::run_threads(2, |context| {
///     let mut gradients = SharedBuffer::<f32>::zeroed(100_000)?;
///     gradients.fill(0.5);
///     context.world().run(Allreduce::in_place(&mut gradients, Op::Sum))?;
///     assert_eq!(gradients[99_999], 1.0);
///     Ok(())
/// })?;
/// # Ok::<(), ucc::Error>(())
/// ```
pub struct SharedBuffer<T> {
    memory: SharedMemory,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= PAGE_BYTES) };
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::new(ErrorKind::NoResource, format!("{len} elements are beyond any memory"))
        })?;
        Ok(Self { memory: SharedMemory::new(bytes)?, len, elements: PhantomData })
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }
}

slices!([] SharedBuffer<T>);

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and holds `len` elements, for which any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and peers read it only while a call borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(formatter)
    }
}
