//! The header of a packet.

use std::ops::RangeInclusive;

use bytemuck::Contiguous;

use crate::signature::Signature;
use crate::transport::Header;

/// The id of a message that is one packet, so that its receiver knows the whole header.
pub(super) const SHORT_ID: u32 = 0;

/// The width of a call's number. Its high part travels in the bits that the signature leaves free.
pub const CALL_BITS: u32 = u32::BITS + (u64::BITS - Signature::WHAT_BITS);

/// What a message and its receive have in common. Equal keys match in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The team's id.
    pub team: u64,
    /// The call's number in its team.
    pub call: u64,
    /// The plan's tag for the message, or the user's.
    pub tag: u32,
}

impl Key {
    pub(super) fn all_of(team: u64) -> RangeInclusive<Self> {
        Self { team, call: 0, tag: 0 }..=Self { team, call: u64::MAX, tag: u32::MAX }
    }
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// What is matched.
    pub key: Key,
    /// What is checked after that.
    pub signature: Signature,
}

impl Envelope {
    /// That of a packet which belongs to no call.
    pub fn about_team(team: u64) -> Self {
        Self { key: Key { team, call: 0, tag: 0 }, signature: Signature::default() }
    }
}

/// What a packet is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub enum Kind {
    /// Starts a message with its first bytes. The rest follows unasked.
    Eager,
    /// Ready to send: starts a rendezvous. It may hold a remote key or a descriptor.
    Rts,
    /// More bytes of a message.
    Fragment,
    /// Answers an RTS: the receiver has read the bytes.
    Fin,
    /// Clear to send, which answers an RTS: the receiver wants the bytes as fragments.
    Cts,
    /// The sender has waited long in the call in this envelope.
    Probe,
    /// The team has failed.
    Abort,
    /// Answers a probe: the sender has closed the team.
    TeamClosed,
    /// The sender has opened a window of eager messages, and asks for the next.
    CreditRequest,
    /// The window may be opened.
    CreditGranted,
    /// The window will be granted later.
    CreditRefused,
    /// Asks whether the receiver has a message under way, to the sender or from it.
    Ping,
    /// Answers a ping. Its byte is 1 if there is none.
    Pong,
    /// Anything else, which is dropped.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Head {
    pub envelope: Envelope,
    /// Tells the packets of one message from others between the same two contexts.
    pub message_id: u32,
    /// The kind, under the low 24 bits of the message's length. Equal signatures imply equal
    /// lengths unless tuning gave the ranks different plans, which this catches.
    kind_and_length: u32,
}

impl Head {
    #[inline]
    pub fn new(kind: Kind, envelope: Envelope, message_id: u32, bytes: usize) -> Self {
        Self { envelope, message_id, kind_and_length: (bytes as u32) << 8 | kind as u32 }
    }

    #[inline]
    pub fn team(&self) -> u64 {
        self.envelope.key.team
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        Kind::from_integer(self.kind_and_length as u8).unwrap_or(Kind::Unknown)
    }

    /// What tells its message from the sender's others.
    #[inline]
    pub fn message(&self) -> (u64, u32) {
        (self.team(), self.message_id)
    }

    pub fn messages_of(team: u64) -> RangeInclusive<(u64, u32)> {
        (team, 0)..=(team, u32::MAX)
    }

    /// The header of another packet about the same message.
    #[inline]
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind_and_length: self.kind_and_length & !0xff | kind as u32, ..self }
    }

    #[inline]
    pub fn has_length(&self, bytes: usize) -> bool {
        self.kind_and_length & !0xff == (bytes as u32) << 8
    }

    #[inline]
    pub fn as_header(&self) -> Header {
        // Whole words are stored, so that a transport's loads of them need not wait for the cache.
        let Envelope { key, signature } = self.envelope;
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let [what, bytes] = bytemuck::cast::<_, [u64; 2]>(signature);
        let what = what | key.call >> 32 << Signature::WHAT_BITS;
        [
            key.team,
            pair(key.call as u32, key.tag),
            what,
            bytes,
            pair(self.message_id, self.kind_and_length),
        ]
    }

    /// Whether `header` is this one, whatever its message id.
    #[inline(always)]
    pub fn is_apart_from_id(&self, header: &Header) -> bool {
        let own = self.as_header();
        (0..4).all(|word| own[word] == header[word]) && own[4] >> 32 == header[4] >> 32
    }

    #[inline]
    pub fn from_header(header: &Header) -> Self {
        let &[team, call_and_tag, what, bytes, rest] = header;
        let call = what >> Signature::WHAT_BITS << 32 | u64::from(call_and_tag as u32);
        let what = what % (1 << Signature::WHAT_BITS);
        let key = Key { team, call, tag: (call_and_tag >> 32) as u32 };
        let envelope = Envelope { key, signature: bytemuck::cast([what, bytes]) };
        Self { envelope, message_id: rest as u32, kind_and_length: (rest >> 32) as u32 }
    }
}
