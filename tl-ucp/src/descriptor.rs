//! What a receiver is told of a large message.

use ucc_proto::transport::{MemoryRange, Pieces, RemoteKey};

/// The shortest message that has a descriptor, and from which on UCX is set to use its rendezvous.
/// Its eager protocols cannot be stopped.
pub(crate) const SHORTEST_BYTES: usize = 8 << 10;

/// A reduction needs room for two pieces, and each piece costs a handshake.
const PIECE_BYTES: usize = 4 << 20;
const MOST_PIECES: usize = 256;

/// What a [`RemoteKey`] of this transport holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Descriptor {
    /// Each piece has the next.
    pub first_tag: u64,
    bytes: u64,
    /// For a rendezvous, the address of the sender's lease on its buffers. For a pull, 0.
    pub lease: u64,
    /// How many pieces the sender offers. If that is not all, the receiver asks for packets.
    pub offered: u32,
    is_on_device: u32,
}

impl Descriptor {
    /// For a pull of all pieces.
    pub fn new(first_tag: u64, from: &MemoryRange) -> Self {
        Self {
            first_tag,
            bytes: from.bytes as u64,
            lease: 0,
            offered: from.bytes.div_ceil(piece_bytes(from.bytes)) as u32,
            is_on_device: from.is_on_device.into(),
        }
    }

    pub fn of(key: &RemoteKey) -> Self {
        bytemuck::cast(*key)
    }

    pub fn key(self) -> RemoteKey {
        bytemuck::cast(self)
    }

    pub fn is_pulled(&self) -> bool {
        self.lease == 0
    }

    pub fn is_on_device(&self) -> bool {
        self.is_on_device != 0
    }

    pub fn tag(&self, piece: usize) -> u64 {
        self.first_tag.wrapping_add(piece as u64)
    }

    pub fn tags(self) -> impl Iterator<Item = u64> {
        (0..self.offered as usize).map(move |piece| self.tag(piece))
    }

    /// The pieces of a message of this length, if its sender offers them all.
    pub fn pieces(&self, bytes: usize) -> Option<Pieces> {
        let pieces = Pieces { bytes: piece_bytes(bytes), are_on_device: self.is_on_device() };
        let is_whole = self.bytes == bytes as u64
            && self.offered as usize == bytes.div_ceil(pieces.bytes.max(1));
        is_whole.then_some(pieces)
    }
}

/// One piece of a message, unless it has fewer.
pub(crate) fn piece_of(message: &MemoryRange, piece: usize) -> Option<MemoryRange> {
    let step = piece_bytes(message.bytes);
    let offset = piece.checked_mul(step).filter(|&offset| offset < message.bytes)?;
    let (address, bytes) = (message.address.wrapping_add(offset), step.min(message.bytes - offset));
    Some(MemoryRange { address, bytes, ..*message })
}

/// The size of all pieces but the last, which is not much shorter.
fn piece_bytes(bytes: usize) -> usize {
    let pieces = bytes.div_ceil(PIECE_BYTES).clamp(1, MOST_PIECES);
    bytes.div_ceil(pieces).next_multiple_of(4096)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_piece_is_small_enough_to_be_sent_eagerly() {
        for bytes in [SHORTEST_BYTES, 4 << 20, (4 << 20) + 1, (1 << 30) - 1, (1 << 30) + 1, 1 << 40]
        {
            let step = piece_bytes(bytes);
            let pieces = bytes.div_ceil(step);
            assert!(pieces <= MOST_PIECES && bytes - (pieces - 1) * step >= SHORTEST_BYTES);
        }
    }
}
