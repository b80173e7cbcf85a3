//! A packet on the wire: this transport's prefix, then the protocol's header and the payload.

use ucc_proto::transport::{Header, Packet};

use crate::buffer::{Buffer, HEADROOM, capacity_for};

pub(crate) const MAX_PAYLOAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_PACKET_BYTES: usize = HEADROOM + MAX_PAYLOAD_BYTES;

/// The bit of a tag that tells large messages from packets. A packet's other bits are its
/// receiver's key, a random number that only the job's ranks have been told.
pub(crate) const BULK_TAG: u64 = 1 << 63;

const _: () = assert!(size_of::<Prefix>() + size_of::<Header>() == HEADROOM);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// One of the protocol's.
    Protocol,
    /// The protocol should read the packets before this one.
    Alert,
    /// Only the prefix.
    CreditUpdate,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Prefix {
    /// The sender's key.
    pub sender: u64,
    /// UCX starts receives in order, but may finish them in another.
    pub sequence: u32,
    /// The cost of all packets that the sender has received and released.
    pub released: u32,
    /// How many bulk endpoints between the two have been closed.
    pub generation: u32,
    pub kind: u32,
}

/// A packet in a buffer.
pub(crate) struct PacketBuf {
    pub buffer: Buffer,
    pub length: usize,
}

impl PacketBuf {
    #[inline]
    pub fn pack(mut buffer: Buffer, prefix: &Prefix, header: &Header, payload: &[u8]) -> Self {
        let (headers, rest) = buffer.bytes_mut().split_at_mut(HEADROOM);
        let (for_prefix, for_header) = headers.split_at_mut(size_of::<Prefix>());
        for_prefix.copy_from_slice(bytemuck::bytes_of(prefix));
        for_header.copy_from_slice(bytemuck::bytes_of(header));
        rest[..payload.len()].copy_from_slice(payload);
        Self { buffer, length: HEADROOM + payload.len() }
    }

    #[inline]
    pub fn prefix(&self) -> Prefix {
        *bytemuck::from_bytes(&self.buffer.bytes()[..size_of::<Prefix>()])
    }

    #[inline]
    pub fn packet(&self) -> Packet<'_> {
        let (headers, payload) = self.buffer.bytes()[..self.length].split_at(HEADROOM);
        Packet::new(bytemuck::from_bytes(&headers[size_of::<Prefix>()..]), payload)
    }
}

/// The memory that a packet holds at its receiver.
#[inline]
pub(crate) fn cost(length: usize) -> u32 {
    capacity_for(length) as u32
}
