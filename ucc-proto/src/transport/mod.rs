//! What a transport provides: ordered packets to each peer.
//!
//! Matching, signatures, flow between requests and errors are the endpoint's business, so the smallest
//! transport is five methods.

mod link;
mod user;

use std::sync::Arc;
use std::time::Duration;

pub use link::*;
#[cfg(doc)]
use ucc_base::ErrorKind;
use ucc_base::config::Config;
use ucc_base::copy::Method;
use ucc_base::{Error, Result};
use user::UserLink;

/// A transport that takes any of a packet's bytes takes at least this many.
pub const MIN_PACKET_BYTES: usize = 448;

/// A transport that takes only part of the bytes takes a multiple of this, so that no element is
/// cut in two.
pub const CHUNK_MULTIPLE: usize = 64;

/// Another context, numbered densely from 0 by the local one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub usize);

/// The core's part of a packet. A transport carries it unchanged.
///
/// Its length may change between releases, so use `size_of::<Header>()` and `Header::default()`.
pub type Header = [u64; 5];

/// A packet that has arrived.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// The header as it was sent.
    pub header: &'a Header,
    /// The bytes that the sending side took.
    pub payload: &'a [u8],
    /// How to copy them out, if the transport has chosen.
    #[doc(hidden)] // Not API.
    pub method: Option<Method>,
}

impl<'a> Packet<'a> {
    /// The packet for a header and the bytes that came with it.
    #[inline]
    pub fn new(header: &'a Header, payload: &'a [u8]) -> Self {
        Self { header, payload, method: None }
    }
}

/// What became of a packet given to [`Transport::send`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sent {
    /// Nothing was sent. The core tries again later.
    NoRoom,
    /// A packet with this many of the bytes is on its way, and needs no more from this side.
    Taken(usize),
    /// As `Taken`, but it needs [`Transport::progress`] until [`Transport::is_flushed`].
    Queued(usize),
}

/// Something that [`Transport::progress`] has noticed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The peer called [`Transport::alert`]: read its packets even if none is awaited.
    Alerted(PeerId),
    /// Nothing more will arrive from the peer, beyond what [`Transport::receive`] already has.
    Lost(PeerId, Error),
}

/// Lets a waiting thread sleep without the context's lock.
pub trait Doorbell: Send + Sync {
    /// Sleeps until a packet may have arrived, at most for `timeout`. It may miss one.
    fn sleep(&self, timeout: Duration);

    /// Whether the caller must sleep by other means.
    #[doc(hidden)] // Not API.
    fn is_broken(&self) -> bool {
        false
    }
}

/// Carries packets between contexts. No method may block on a peer.
pub trait Transport: Send {
    /// What a peer needs to [`connect`](Self::connect) to this context.
    fn address(&self) -> Vec<u8>;

    /// Prepares to talk to a peer. No packet moves until both sides have returned from this. It
    /// may be called again for a peer whose set-up was abandoned.
    fn connect(&mut self, peer: PeerId, address: &[u8]) -> Result<()>;

    /// Sends one packet with a copy of the first part of `payload`: see [`MIN_PACKET_BYTES`] and
    /// [`CHUNK_MULTIPLE`]. Packets to one peer arrive in order. A peer that reads nothing must not
    /// stop packets to the others.
    ///
    /// Unless `version` is 0, the same bytes go to several peers: payloads of one version at one
    /// address are equal, so a copy made for one peer may serve the next.
    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8], version: u64)
    -> Result<Sent>;

    /// The oldest packet from `peer` that has not been released.
    fn receive(&mut self, peer: PeerId) -> Option<Packet<'_>>;

    /// Drops the packet that [`receive`](Self::receive) returned.
    fn release(&mut self, peer: PeerId);

    /// Moves what is under way, and says whether anything did move. It is called often.
    fn progress(&mut self, _events: &mut Vec<Event>) -> bool {
        false
    }

    /// Whether all [`Sent::Queued`] packets to `peer` have left.
    fn is_flushed(&mut self, _peer: PeerId) -> bool {
        true
    }

    /// Makes `peer` read the packets sent so far, by an [`Event::Alerted`]. Without this, errors
    /// reach a rank only when it next waits for this one.
    fn alert(&mut self, _peer: PeerId) {}

    /// Fails if `peer` is known to have gone. It is called while a wait for it has stalled.
    fn check(&mut self, _peer: PeerId) -> Result<()> {
        Ok(())
    }

    /// A way to sleep until packets arrive.
    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        None
    }
}

/// How far a transport reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// Ranks on the same node.
    Node,
    /// Any rank.
    Network,
}

type Open = dyn Fn(&Config) -> Result<Box<dyn Link>> + Send + Sync;

/// A transport that a context opens when it first has a peer for it.
#[derive(Clone)]
pub struct TransportEntry {
    name: &'static str,
    reach: Reach,
    is_built_in: bool,
    open: Arc<Open>,
}

impl TransportEntry {
    /// Describes a transport. `name` is what `UCC_TLS` and `UCC_TL_<NAME>_TUNE` call it.
    ///
    /// If the transport panics, or answers [`send`](Transport::send) against its contract, it is
    /// not used again, and the calls that need it fail with [`ErrorKind::Transport`].
    pub fn new(
        name: &'static str,
        reach: Reach,
        open: impl Fn(&Config) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        let open = move |config: &_| Ok(Box::new(UserLink::open(name, || open(config))?) as _);
        Self { name, reach, is_built_in: false, open: Arc::new(open) }
    }

    /// Describes a transport that the endpoint calls directly.
    #[doc(hidden)] // Not API.
    pub fn built_in(
        name: &'static str,
        reach: Reach,
        open: impl Fn(&Config) -> Result<Box<dyn Link>> + Send + Sync + 'static,
    ) -> Self {
        Self { name, reach, is_built_in: true, open: Arc::new(open) }
    }

    #[doc(hidden)] // Not API.
    pub fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    #[doc(hidden)] // Not API.
    pub fn open(&self, config: &Config) -> Result<Box<dyn Link>> {
        (self.open)(config)
    }

    /// How far the transport reaches.
    pub fn reach(&self) -> Reach {
        self.reach
    }

    /// The transport's name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// What one transport of a context has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages sent.
    pub messages_sent: u64,
    /// Their bytes, without headers.
    pub bytes_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Their bytes, without headers.
    pub bytes_received: u64,
}
