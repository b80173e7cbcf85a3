//! The rendezvous messages and their encoding.
//!
//! A frame is a type byte, a 32-bit length and a body; numbers are little-endian. The server sends a
//! challenge, the client joins with a proof of the key, and the server answers with its own proof.
//! A proof may have a [credential](super::munge) behind it.

use crate::{Error, ErrorKind};

/// The last byte is the protocol's version.
const MAGIC: &[u8; 8] = b"ucc-rs\0\x02";
const HEADER_BYTES: usize = 5;
const NO_RANK: u32 = u32::MAX;

/// The longest body accepted from a side that has not proved the key.
pub(super) const HANDSHAKE_LIMIT: usize = 512;
/// The longest body accepted from a rank.
pub(super) const RANK_LIMIT: usize = u32::MAX as usize;

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Challenge(Nonce),
    Join {
        rank: u32,
        size: u32,
        nonce: Nonce,
        proof: Proof,
        credential: Vec<u8>,
    },
    /// With the rank that sends it, and its credential.
    Welcome(u32, Proof, Vec<u8>),
    /// A client's contribution, or all of them from the server.
    Data(Vec<u8>),
    Failed {
        kind: ErrorKind,
        rank: Option<u32>,
        text: String,
    },
}

/// Bytes that are no message of this protocol.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Garbage;

impl Message {
    pub(super) fn failed(error: &Error) -> Self {
        let rank = error.rank().map(|rank| rank as u32);
        Self::Failed { kind: error.kind(), rank, text: error.to_string() }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let frame = |code: u8, parts: &[&[u8]]| {
            let length = parts.iter().map(|part| part.len()).sum::<usize>() as u32;
            [&[&[code], &length.to_le_bytes()[..]], parts].concat().concat()
        };
        match self {
            Self::Challenge(nonce) => frame(1, &[MAGIC, nonce]),
            Self::Join { rank, size, nonce, proof, credential } => {
                frame(2, &[&rank.to_le_bytes(), &size.to_le_bytes(), nonce, proof, credential])
            }
            Self::Welcome(rank, proof, credential) => {
                frame(3, &[&rank.to_le_bytes(), proof, credential])
            }
            Self::Data(bytes) => frame(4, &[bytes]),
            Self::Failed { kind, rank, text } => frame(
                5,
                &[&[kind.number()], &rank.unwrap_or(NO_RANK).to_le_bytes(), text.as_bytes()],
            ),
        }
    }

    /// The first message in `bytes` and its length, or `None` if it is still incomplete.
    pub(super) fn decode(bytes: &[u8], limit: usize) -> Result<Option<(Self, usize)>, Garbage> {
        let Some((&[code, length @ ..], rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(length) as usize;
        if !(1..=5).contains(&code) || length > limit {
            return Err(Garbage);
        }
        let Some(mut body) = rest.get(..length) else { return Ok(None) };
        let body = &mut body;
        let message = match code {
            1 if take(body)? == *MAGIC => Self::Challenge(take(body)?),
            2 => Self::Join {
                rank: u32::from_le_bytes(take(body)?),
                size: u32::from_le_bytes(take(body)?),
                nonce: take(body)?,
                proof: take(body)?,
                credential: rest_of(body),
            },
            3 => Self::Welcome(u32::from_le_bytes(take(body)?), take(body)?, rest_of(body)),
            4 => Self::Data(rest_of(body)),
            5 => Self::Failed {
                kind: error_kind(take(body)?)?,
                rank: Some(u32::from_le_bytes(take(body)?)).filter(|&rank| rank != NO_RANK),
                text: str::from_utf8(std::mem::take(body)).or(Err(Garbage))?.to_owned(),
            },
            _ => return Err(Garbage),
        };
        if body.is_empty() { Ok(Some((message, HEADER_BYTES + length))) } else { Err(Garbage) }
    }
}

fn error_kind([number]: [u8; 1]) -> Result<ErrorKind, Garbage> {
    Some(ErrorKind::from_number(number)).filter(|kind| kind.number() == number).ok_or(Garbage)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Garbage> {
    let (head, rest) = bytes.split_first_chunk().ok_or(Garbage)?;
    *bytes = rest;
    Ok(*head)
}

fn rest_of(bytes: &mut &[u8]) -> Vec<u8> {
    std::mem::take(bytes).to_vec()
}

/// What the two sides of one handshake sign. Fresh nonces make a recorded proof useless.
pub(super) struct Handshake {
    pub(super) challenge: Nonce,
    pub(super) nonce: Nonce,
    pub(super) rank: u32,
    pub(super) size: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Server,
    Client,
}

impl Handshake {
    pub(super) fn proof(&self, side: Side, key: &str) -> Proof {
        hmac_sha256::HMAC::mac(self.signed_by(side), key)
    }

    pub(super) fn accepts(&self, side: Side, key: &str, proof: &Proof) -> bool {
        hmac_sha256::HMAC::verify(self.signed_by(side), key, proof)
    }

    fn signed_by(&self, side: Side) -> Vec<u8> {
        let (rank, size) = (self.rank.to_le_bytes(), self.size.to_le_bytes());
        [&[side as u8][..], &self.challenge, &self.nonce, &rank, &size].concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn messages() -> impl Strategy<Value = Message> {
        let kinds = (0..16u8).prop_map(ErrorKind::from_number);
        prop_oneof![
            any::<Nonce>().prop_map(Message::Challenge),
            any::<(u32, u32, Nonce, Proof, Vec<u8>)>().prop_map(
                |(rank, size, nonce, proof, credential)| {
                    Message::Join { rank, size, nonce, proof, credential }
                }
            ),
            any::<(u32, Proof, Vec<u8>)>().prop_map(|it| Message::Welcome(it.0, it.1, it.2)),
            vec(any::<u8>(), 0..300).prop_map(Message::Data),
            (kinds, proptest::option::of(0..NO_RANK), ".{0,40}")
                .prop_map(|(kind, rank, text)| Message::Failed { kind, rank, text }),
        ]
    }

    proptest! {
        #[test]
        fn a_message_is_read_back_once_whole(message in messages(), tail in vec(any::<u8>(), 0..9)) {
            let frame = message.encode();
            for cut in 0..frame.len() {
                prop_assert_eq!(Message::decode(&frame[..cut], RANK_LIMIT), Ok(None));
            }
            let decoded = Message::decode(&[&frame[..], &tail].concat(), RANK_LIMIT);
            prop_assert_eq!(decoded, Ok(Some((message, frame.len()))));
        }

        #[test]
        fn a_damaged_frame_is_refused_or_read_as_it_stands(
            message in messages(),
            damage in vec(any::<(prop::sample::Index, u8)>(), 1..6),
        ) {
            let mut frame = message.encode();
            for (position, byte) in damage {
                *position.get_mut(&mut frame) = byte;
            }
            match Message::decode(&frame, HANDSHAKE_LIMIT) {
                Ok(Some((read, length))) => prop_assert_eq!(read.encode(), &frame[..length]),
                Ok(None) => {
                    frame.resize(HEADER_BYTES + HANDSHAKE_LIMIT, 0);
                    prop_assert_ne!(Message::decode(&frame, HANDSHAKE_LIMIT), Ok(None));
                }
                Err(Garbage) => {}
            }
        }
    }

    #[test]
    fn a_proof_holds_for_one_key_side_and_handshake() {
        let handshake = Handshake { challenge: [1; 16], nonce: [2; 16], rank: 1, size: 2 };
        let proof = handshake.proof(Side::Client, "key");
        assert!(handshake.accepts(Side::Client, "key", &proof));
        assert!(!handshake.accepts(Side::Client, "other", &proof));
        assert!(!handshake.accepts(Side::Server, "key", &proof));
        assert!(!Handshake { challenge: [3; 16], ..handshake }.accepts(
            Side::Client,
            "key",
            &proof
        ));
        assert!(!Handshake { rank: 0, ..handshake }.accepts(Side::Client, "key", &proof));
    }
}
