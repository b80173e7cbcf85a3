//! Requests and answers between nodes, over UDP. That needs no descriptor for a peer, and a rank
//! that is stopped holds nobody up. Each is signed with the key of the rank that is asked.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher24;

use crate::card::{Card, Token};
use crate::snapshot::Snapshot;

/// It fits Ethernet's usual frame.
pub(crate) const MAX_BYTES: usize = 1400;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Answer {
    /// That of the request.
    pub id: u64,
    /// The rank that answers: the subject, or another on its node.
    pub from: Token,
    pub snapshot: Snapshot,
}

const _: () = assert!(size_of::<Answer>() + 8 <= MAX_BYTES);

pub(crate) fn bind(is_loopback: bool) -> io::Result<UdpSocket> {
    let any = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)), (Ipv4Addr::UNSPECIFIED, 0).into()];
    if is_loopback { UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)) } else { UdpSocket::bind(&any[..]) }
}

fn signature(bytes: &[u8], &Card { key: [first, second], .. }: &Card) -> [u8; 8] {
    SipHasher24::new_with_keys(first, second).hash(bytes).to_le_bytes()
}

pub(crate) fn sign(message: &impl Pod, card: &Card) -> Vec<u8> {
    let bytes = bytemuck::bytes_of(message);
    [bytes, &signature(bytes, card)].concat()
}

/// The message, if it is signed with the key of the card that `signer` gives for it.
pub(crate) fn verify<T: Pod>(bytes: &[u8], signer: impl FnOnce(&T) -> Option<Card>) -> Option<T> {
    let (bytes, claimed) = bytes.split_last_chunk()?;
    let message = bytemuck::try_pod_read_unaligned(bytes).ok()?;
    (signature(bytes, &signer(&message)?) == *claimed).then_some(message)
}
