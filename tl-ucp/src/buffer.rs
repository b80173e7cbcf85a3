//! Buffers for packets, which are reused so that a warm call allocates nothing.

use std::ptr::NonNull;

/// Each size of buffer holds a power of two, and this much more for a packet's headers.
pub(crate) const HEADROOM: usize = 64;
const SMALLEST: usize = 1 << 10;
const SIZES: usize = 9;
/// What the spare buffers of one size may hold together, and how much more for each peer.
const SPARE_BYTES: usize = 2 << 20;
const SPARE_BYTES_PER_PEER: usize = 128 << 10;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// It is a pointer rather than a box, since UCX keeps using it while this value moves.
pub(crate) struct Buffer(NonNull<[Line]>);

// SAFETY: it owns its memory.
unsafe impl Send for Buffer {}

impl Buffer {
    pub fn capacity(&self) -> usize {
        self.0.len() * size_of::<Line>()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is ours, and UCX only ever reads it.
        bytemuck::cast_slice(unsafe { self.0.as_ref() })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        bytemuck::cast_slice_mut(unsafe { self.0.as_mut() })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    spares: [Vec<Buffer>; SIZES],
    peers: usize,
}

/// The capacity of the buffer that [`Pool::take`] returns for a payload of `bytes`.
#[inline]
pub(crate) fn capacity_for(bytes: usize) -> usize {
    bytes.max(SMALLEST).next_power_of_two() + HEADROOM
}

impl Pool {
    pub fn add_peer(&mut self) {
        self.peers += 1;
    }

    #[inline]
    fn spares(&mut self, capacity: usize) -> &mut Vec<Buffer> {
        &mut self.spares[(capacity / SMALLEST).ilog2() as usize]
    }

    #[inline]
    pub fn take(&mut self, bytes: usize) -> Buffer {
        let capacity = capacity_for(bytes);
        self.spares(capacity).pop().unwrap_or_else(|| {
            let lines = vec![Line([0; 64]); capacity / size_of::<Line>()];
            Buffer(NonNull::from(lines.leak()))
        })
    }

    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        let most_bytes = SPARE_BYTES + self.peers * SPARE_BYTES_PER_PEER;
        let spares = self.spares(buffer.capacity());
        if spares.len() * buffer.capacity() < most_bytes {
            spares.push(buffer);
        }
    }
}
