//! What the library's own transports add to [`Transport`]: fast paths and direct reads.

use std::task::Poll;

use ucc_base::Result;
use ucc_base::copy::Method;

use super::{Event, Header, PeerId, Sent, Transport};

/// The longest message that [`Link::send_short`] is given.
pub const SHORT_BYTES: usize = 4096;

/// How a receiver may reach a sender's bytes. It means something only to the link.
pub type RemoteKey = [u64; 4];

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

/// What the sender of a message is doing, which helps a link to choose its way.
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

/// How a link has chosen to move a message. It means something only to the link.
pub type Choice = u32;

/// What [`Link::protocol`] has decided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Protocol {
    /// Whether the message waits for its receiver, as opposed to leaving at once.
    pub is_rendezvous: bool,
    /// It is passed to [`Link::expose`] and [`Link::send_as`].
    pub choice: Choice,
}

/// Bytes that a link exposes or writes.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct MemoryRange {
    pub address: *mut u8,
    pub bytes: usize,
    pub is_on_device: bool,
}

impl MemoryRange {
    #[inline]
    pub(crate) fn on_host(address: *mut u8, bytes: usize) -> Self {
        Self { address, bytes, is_on_device: false }
    }
}

/// How a receiver should get the bytes of a [`RemoteKey`].
#[derive(Clone, Copy, Debug)]
pub enum Access {
    /// They are readable at this address until the next call of the link.
    Mapped(*const u8),
    /// By [`Link::read`].
    Read {
        /// Where the bytes start in their page. A copy to the same place is fastest.
        page_offset: usize,
    },
    /// By [`Link::start_get`].
    Get(Pieces),
    /// By asking the sender for packets.
    Push,
    /// By waiting: the sender has [recalled](Link::recall) the key, and sends packets.
    Recalled,
}

/// The parts in which a link gets a message.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    /// The size of each but the last: a multiple of [`CHUNK_MULTIPLE`](super::CHUNK_MULTIPLE), not 0.
    pub bytes: usize,
    /// Whether the sender has them in device memory, so that getting them may call the driver.
    pub are_on_device: bool,
}

/// The kind of thread that polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// One that may call the GPU driver.
    Program,
    /// One that a stream may be waiting for. A call of the driver could block behind that stream.
    Proxy,
}

/// A transport that the endpoint trusts with pointers. The defaults add nothing to [`Transport`].
///
/// # Safety
/// Each method of both traits keeps its contract, and packets arrive as they were sent. The
/// address of [`Access::Mapped`] is readable, a read or get that succeeds has filled its bytes,
/// and the link touches a buffer only for as long as the method that got it says.
#[allow(unused_variables)]
pub unsafe trait Link: Transport {
    /// [`Transport::progress`], without a call of the GPU driver if the caller is a proxy.
    fn progress_as(&mut self, caller: Caller, events: &mut Vec<Event>) -> bool {
        self.progress(events)
    }

    /// A faster [`Transport::send`] for at most [`SHORT_BYTES`]. `true` means that all of it is
    /// [`Sent::Taken`], and `false` that nothing happened.
    fn send_short(&mut self, peer: PeerId, header: &Header, payload: &[u8]) -> bool {
        false
    }

    /// A faster [`Transport::receive`] and [`Transport::release`], with `take` called between them,
    /// if the next packet has this header and length. It looks up to `spins` more times. `false`
    /// means that nothing happened.
    fn receive_short(
        &mut self,
        peer: PeerId,
        header: &Header,
        bytes: usize,
        spins: u32,
        take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        false
    }

    /// Chooses how a message of more than [`MIN_PACKET_BYTES`](super::MIN_PACKET_BYTES) travels.
    fn protocol(&mut self, _: PeerId, data: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol { is_rendezvous: bytes > 64 << 10, choice: 0 }
    }

    /// [`Transport::send`] for a message whose way has been chosen.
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

    /// Lets the peer read a message. Without a key, it asks for packets.
    ///
    /// # Safety
    /// The bytes stay as they are until [`unexpose`](Self::unexpose).
    unsafe fn expose(&mut self, peer: PeerId, from: MemoryRange, _: Choice) -> Option<RemoteKey> {
        None
    }

    /// Takes back a key that was made for speed alone, unless its receiver has begun to read. On
    /// `true` the endpoint unexposes it and sends packets.
    fn recall(&mut self, key: &RemoteKey) -> bool {
        false
    }

    /// Ends an exposure. If `revoke`, the peer has not read it all, and a read in flight must fail.
    fn unexpose(&mut self, peer: PeerId, key: &RemoteKey, revoke: bool) {}

    /// Chooses how to get the bytes of a key.
    fn access(&mut self, peer: PeerId, key: &RemoteKey, bytes: usize) -> Access {
        Access::Push
    }

    /// Copies the bytes of a key from `offset` on. On `false` the endpoint asks for packets.
    ///
    /// # Safety
    /// `to` is writable host memory.
    unsafe fn read(&mut self, _: PeerId, key: &RemoteKey, offset: usize, to: MemoryRange) -> bool {
        false
    }

    /// Ends a mapped or direct read, and says whether the key was revoked meanwhile.
    fn end_read(&mut self, peer: PeerId, key: &RemoteKey, bytes: usize) -> bool {
        false
    }

    /// Whether [`expose`](Self::expose) and [`start_get`](Self::start_get) take device memory. With
    /// that they may call the driver.
    fn reaches_devices(&self) -> bool {
        false
    }

    /// Starts to bring in one piece of a key. Pieces are started, and polled, in their order.
    ///
    /// # Safety
    /// `to` is writable until the piece has ended or is cancelled.
    unsafe fn start_get(&mut self, peer: PeerId, key: &RemoteKey, piece: usize, to: MemoryRange) {}

    /// Whether a piece has come. If it has failed, the endpoint cancels, and asks for packets.
    fn poll_get(&mut self, peer: PeerId, key: &RemoteKey, piece: usize, _: Caller) -> Poll<bool> {
        Poll::Ready(false)
    }

    /// Ends all gets of a key. Once this returns, nothing writes to their pieces.
    fn cancel_get(&mut self, peer: PeerId, key: &RemoteKey) {}

    /// Some pair of ranks could not connect within a node, and all will try once more with new
    /// addresses. A link that has a costlier way to be reached opens it now.
    fn prepare_second_try(&mut self) {}

    /// Something that the user should know after connecting. One rank logs it for all.
    fn take_warning(&mut self) -> Option<String> {
        None
    }

    /// How many messages have come by each of the link's ways.
    fn way_counts(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
