//! What a transport provides: ordered packets to each peer and, if it can, direct reads.
//!
//! Matching, signatures, flow between requests and errors are the core's business, so the smallest
//! transport is five methods.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crate::user_transport::UserTransport;
use ucc_base::config::Config;
use ucc_base::copy::Method;
use ucc_base::{Error, ErrorKind, Result};

/// A transport that takes any of a packet's bytes takes at least this many.
pub const MIN_PACKET_BYTES: usize = 448;

/// The longest message that the core tries [`Transport::send_short`] for.
pub const SHORT_BYTES: usize = 4096;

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

/// How a receiver may reach a sender's bytes. It means something only to the transport.
pub type Offer = [u64; 4];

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

/// What a message is for. The fastest way to move it differs with each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// A user's send, with nothing coming back in the same group.
    #[default]
    Transfer,
    /// Nothing comes back in the same round.
    OneWay,
    /// The same, in a reduction.
    OneWayInput,
    /// The peer sends a message too.
    Exchange,
    /// The same, and the sender uses these bytes more than once.
    SharedExchange,
    /// Each side reduces what it gets.
    InputExchange,
    /// The same, and the sender uses these bytes more than once.
    SharedInputExchange,
    /// Each side sends what it has just computed.
    ResultExchange,
}

impl Role {
    /// How many there are.
    pub const COUNT: usize = Self::ResultExchange as usize + 1;
}

/// What the sender of a message is doing, which helps a transport to choose its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendPattern {
    /// What the message is for.
    pub role: Role,
    /// How many messages the round sends, up to 255.
    pub messages: u8,
    /// Whether those all have the same bytes.
    pub is_shared: bool,
    /// Whether the sender has nothing to receive in the round.
    pub only_sends: bool,
    /// Whether it may leave the library before its receiver comes.
    pub may_be_away: bool,
    /// Whether ranks outnumber cores.
    pub is_oversubscribed: bool,
}

/// How a transport has chosen to move a message. It means something only to the transport.
pub type Choice = u32;

/// What [`Transport::protocol`] has decided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Protocol {
    /// Whether the message waits for its receiver, as opposed to leaving at once.
    pub is_rendezvous: bool,
    /// It comes back with the message's offer and packets.
    pub choice: Choice,
}

impl Protocol {
    /// For a transport that has one way for each protocol.
    #[inline]
    pub fn rendezvous_if(is_rendezvous: bool) -> Self {
        Self { is_rendezvous, choice: 0 }
    }
}

/// How a receiver should get the bytes of an [`Offer`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Access {
    /// They are readable at this address until the next call of the transport.
    Mapped(*const u8),
    /// By [`Transport::read`].
    Read {
        /// Where the bytes start in their page. A copy to the same place is fastest.
        page_offset: usize,
    },
    /// By [`Transport::fetch`].
    Fetch {
        /// The size of each piece but the last: a multiple of [`CHUNK_MULTIPLE`], and not 0.
        piece_bytes: usize,
    },
    /// By asking the sender for packets.
    Push,
    /// By waiting: the sender has [recalled](Transport::recall) the offer, and sends packets.
    Recalled,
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

/// The kind of thread that polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// One that may call the GPU driver.
    Program,
    /// One that a stream waits for. A driver call could block behind that stream.
    Proxy,
}

/// Lets a waiting thread sleep without the context's lock.
pub trait Doorbell: Send + Sync {
    /// Sleeps until a packet may have arrived, at most for `timeout`. It may miss one.
    fn sleep(&self, timeout: Duration);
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

    /// A faster [`send`](Self::send) for at most [`SHORT_BYTES`]. `true` means that all of it is
    /// [`Sent::Taken`], and `false` that nothing happened.
    #[doc(hidden)] // Not API.
    fn send_short(&mut self, _peer: PeerId, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    /// A faster [`receive`](Self::receive) and [`release`](Self::release), with `take` called between
    /// them, if the next packet has this header and length. It looks up to `spins` more times.
    /// `false` means that nothing happened.
    #[doc(hidden)] // Not API.
    fn receive_short(
        &mut self,
        _peer: PeerId,
        _header: &Header,
        _bytes: usize,
        _spins: u32,
        _take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        false
    }

    /// Something that the user should know after connecting. One rank logs it for all.
    #[doc(hidden)] // Not API.
    fn take_warning(&mut self) -> Option<String> {
        None
    }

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

    /// Chooses how a message of more than [`MIN_PACKET_BYTES`] travels.
    #[doc(hidden)] // Not API.
    fn protocol(&mut self, _: PeerId, _data: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol::rendezvous_if(bytes > 64 << 10)
    }

    /// [`send`](Self::send) for the rest of a message whose way has been chosen.
    #[doc(hidden)] // Not API.
    fn send_as(
        &mut self,
        peer: PeerId,
        header: &Header,
        payload: &[u8],
        version: u64,
        _: Choice,
    ) -> Result<Sent> {
        self.send(peer, header, payload, version)
    }

    /// Lets `peer` read a message that awaits it, until [`withdraw`](Self::withdraw).
    #[doc(hidden)] // Not API.
    fn offer(&mut self, _: PeerId, _data: *const u8, _bytes: usize, _: Choice) -> Option<Offer> {
        None
    }

    /// Takes back an offer that was made for speed alone, unless its receiver has begun to read. On
    /// `true` the core withdraws it and sends packets, so a late receiver holds up no short message.
    #[doc(hidden)] // Not API.
    fn recall(&mut self, _offer: &Offer) -> bool {
        false
    }

    /// How many messages have come by each of the transport's ways.
    #[doc(hidden)] // Not API.
    fn way_counts(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// Whether [`offer`](Self::offer) and [`fetch`](Self::fetch) take device memory too.
    #[doc(hidden)] // Not API.
    fn reaches_devices(&self) -> bool {
        false
    }

    /// Ends an offer. If `revoke`, the peer has not read it all. If it is still reading, it must
    /// come to know.
    #[doc(hidden)] // Not API.
    fn withdraw(&mut self, _peer: PeerId, _offer: &Offer, _revoke: bool) {}

    /// Chooses how to get an offer's bytes.
    #[doc(hidden)] // Not API.
    fn access(&mut self, _peer: PeerId, _offer: &Offer, _bytes: usize) -> Access {
        Access::Push
    }

    /// Copies `bytes` of an offer, from `offset` on. If that fails, the core asks for packets.
    ///
    /// # Safety
    /// `to` is writable host memory of that length.
    #[doc(hidden)] // Not API.
    unsafe fn read(
        &mut self,
        _peer: PeerId,
        _offer: &Offer,
        _offset: usize,
        _to: *mut u8,
        _bytes: usize,
    ) -> Result<()> {
        Err(Error::new(ErrorKind::NotSupported, "the transport cannot read a peer's memory"))
    }

    /// Starts to bring in one piece of an offer. Pieces are started, and polled, in their order.
    ///
    /// # Safety
    /// `to` is writable for the piece's `bytes`, until the piece has ended or is cancelled.
    #[doc(hidden)] // Not API.
    unsafe fn fetch(
        &mut self,
        _peer: PeerId,
        _offer: &Offer,
        _piece: usize,
        _to: *mut u8,
        _bytes: usize,
    ) {
    }

    /// Whether a piece has come. If it has not, the core cancels, and asks for packets.
    #[doc(hidden)] // Not API.
    fn poll_fetch(&mut self, _peer: PeerId, _offer: &Offer, _piece: usize) -> Poll<bool> {
        Poll::Ready(false)
    }

    /// Ends all fetching of an offer. Once this returns, nothing writes to its pieces.
    #[doc(hidden)] // Not API.
    fn cancel_fetch(&mut self, _peer: PeerId, _offer: &Offer) {}

    /// Ends the use of an offer's bytes, and says whether it was revoked meanwhile.
    #[doc(hidden)] // Not API.
    fn end_read(&mut self, _peer: PeerId, _offer: &Offer, _bytes: usize) -> bool {
        false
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

type Open = dyn Fn(&Config) -> Result<Box<dyn Transport>> + Send + Sync;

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
        let open = move |config: &Config| -> Result<Box<dyn Transport>> {
            Ok(Box::new(UserTransport::open(name, || open(config))?))
        };
        Self { name, reach, is_built_in: false, open: Arc::new(open) }
    }

    /// Describes a transport that the core calls directly, hidden methods included.
    ///
    /// # Safety
    /// The transport keeps each method's contract, and delivers packets as they were sent.
    #[doc(hidden)] // Not API.
    pub unsafe fn built_in(
        name: &'static str,
        reach: Reach,
        open: impl Fn(&Config) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        Self { name, reach, is_built_in: true, open: Arc::new(open) }
    }

    #[doc(hidden)] // Not API.
    pub fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    #[doc(hidden)] // Not API.
    pub fn open(&self, config: &Config) -> Result<Box<dyn Transport>> {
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

impl Counters {
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, bytes: usize) {
        self.messages_sent += 1;
        self.bytes_sent += bytes as u64;
    }

    #[inline(always)]
    pub(crate) fn count_received(&mut self, bytes: usize) {
        self.messages_received += 1;
        self.bytes_received += bytes as u64;
    }
}
