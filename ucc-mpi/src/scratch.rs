//! Host memory for the length of a call. A thread keeps some, since fresh pages cost more than a copy.

use std::cell::RefCell;

use crate::outcome::{Served, Unserved};

/// The most that a thread keeps between calls.
const KEPT_BYTES: usize = 64 << 20;

/// It has the alignment of the widest C type.
type Unit = u128;
pub const ALIGNMENT: usize = size_of::<Unit>();

#[derive(Default)]
struct Kept {
    buffers: Vec<Vec<Unit>>,
    bytes: usize,
}

thread_local!(static KEPT: RefCell<Kept> = RefCell::default());

/// Bytes of no defined value.
pub struct Scratch(Vec<Unit>);

impl Scratch {
    pub fn new(bytes: usize) -> Served<Self> {
        let take = |kept: &RefCell<Kept>| {
            let kept = &mut *kept.borrow_mut();
            kept.buffers.pop().inspect(|buffer| kept.bytes -= buffer.capacity() * ALIGNMENT)
        };
        let mut buffer = KEPT.try_with(take).ok().flatten().unwrap_or_default();
        buffer.try_reserve_exact(bytes.div_ceil(ALIGNMENT)).map_err(|_| {
            Unserved::refusal(mpi_sys::MPI_ERR_NO_MEM, format!("cannot allocate {bytes} bytes"))
        })?;
        Ok(Self(buffer))
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let bytes = self.0.capacity() * ALIGNMENT;
        let _ = KEPT.try_with(|kept| {
            let kept = &mut *kept.borrow_mut();
            if kept.bytes + bytes <= KEPT_BYTES {
                kept.bytes += bytes;
                kept.buffers.push(std::mem::take(&mut self.0));
            }
        });
    }
}
