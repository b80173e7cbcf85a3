//! An active message: this transport's prefix, the protocol's header, and the payload.

use bytemuck::Contiguous;
use ucc_proto::transport::{Header, Packet};

use crate::buffer::{Buffer, HEADROOM, Pool, capacity_for};
use crate::descriptor::Descriptor;

/// The longest payload of one of the protocol's packets.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 64 << 10;

const _: () = assert!(size_of::<Headers>() <= HEADROOM);

#[derive(Clone, Copy, PartialEq, Eq, Contiguous)]
#[repr(u16)]
pub(crate) enum Kind {
    /// One of the protocol's packets.
    Protocol,
    /// The protocol should read the packets before this one.
    Alert,
    /// Only the prefix.
    CreditUpdate,
    /// Asks for a piece of a message.
    Pull,
    /// The sender has closed its endpoint for rendezvous.
    RendezvousClosed,
    /// Bytes of a pulled piece. The header has its tag and their offset.
    Fragment,
    /// The sender has given up a rendezvous. It travels behind that, on the same endpoint.
    Revoke,
    /// Asks for a pong with the same header.
    Ping,
    Pong,
}

impl Kind {
    /// Whether it has a place in the sequence.
    #[inline]
    pub fn is_ordered(self) -> bool {
        !matches!(self, Self::Fragment | Self::Revoke | Self::Ping | Self::Pong)
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Headers {
    /// The XOR of both sides' keys: random numbers that only the job's ranks have been told.
    pub pair: u64,
    /// The cost of all packets that the sender has received and released.
    pub released: u32,
    /// UCX may deliver a message before an earlier one that it is still putting together.
    pub sequence: u16,
    pub kind: u16,
    pub header: Header,
}

impl Headers {
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::from_integer(self.kind)
    }

    /// The header of a pull or a revocation.
    pub fn about(descriptor: &Descriptor, piece: usize) -> Header {
        let [a, b, c, d] = descriptor.key();
        [a, b, c, d, piece as u64]
    }

    /// The reverse of [`about`](Self::about).
    pub fn subject(&self) -> (Descriptor, usize) {
        let [key @ .., piece] = self.header;
        (Descriptor::of(&key), piece as usize)
    }
}

/// A message in a buffer.
pub(crate) struct PacketBuf {
    buffer: Buffer,
    payload_bytes: usize,
}

impl PacketBuf {
    #[inline]
    pub fn pack(pool: &mut Pool, headers: &Headers, payload: &[u8]) -> Self {
        let mut buffer = pool.take(payload.len());
        let (front, rest) = buffer.bytes_mut().split_at_mut(HEADROOM);
        front[..size_of::<Headers>()].copy_from_slice(bytemuck::bytes_of(headers));
        rest[..payload.len()].copy_from_slice(payload);
        Self { buffer, payload_bytes: payload.len() }
    }

    #[inline]
    pub fn headers(&self) -> &Headers {
        bytemuck::from_bytes(&self.buffer.bytes()[..size_of::<Headers>()])
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.buffer.bytes()[HEADROOM..][..self.payload_bytes]
    }

    #[inline]
    pub fn packet(&self) -> Packet<'_> {
        Packet::new(&self.headers().header, self.payload())
    }

    #[inline]
    pub fn free(self, pool: &mut Pool) {
        pool.give(self.buffer);
    }
}

/// The memory that a packet with so long a payload holds at its receiver.
#[inline]
pub(crate) fn cost(payload_bytes: usize) -> u32 {
    capacity_for(payload_bytes) as u32
}
