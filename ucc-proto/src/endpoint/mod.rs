//! The message protocol: matching, flow control and cancellation, over any [`Link`].
//!
//! A small message is eager: it leaves at once. A large one goes by rendezvous: the sender sends an
//! RTS, and the receiver either reads the bytes directly and sends a FIN, or sends a CTS to get them
//! as packets. Only peers that something waits for are polled, so a message that comes early usually
//! stays in the transport until its receive is posted. One that is in the way of another is copied
//! to the unexpected queue, whose size is bounded by credit.

mod completion;
mod credit;
mod device_pause;
mod eager;
mod links;
mod loopback;
mod ping;
mod recv;
mod send;
mod sink;
mod wire;

use completion::CompletionQueue;
pub use completion::{Completion, ProtocolEvent, Token};
use credit::{Backlog, Credit};
pub use device_pause::DevicePause;
pub use eager::FastPaths;
use links::OpenLink;
use ping::Pings;
use recv::{Gets, Posted, Unexpected, Wildcards};
use send::Sends;
pub use send::{SendHandle, SendHints};
pub use sink::{Folder, Sink};
use ucc_base::Error;
use ucc_base::copy::Copier;
pub use wire::{CALL_BITS, Envelope, Key, Kind};

#[cfg(doc)]
use crate::transport::Link;
use crate::transport::{Caller, Event, PeerId, RemoteKey};

/// The context itself.
pub const SELF: PeerId = PeerId(0);

/// A send or receive that cannot end unless its peer does more.
#[allow(missing_docs)]
pub struct PendingMessage {
    pub peer: PeerId,
    pub token: Token,
    pub is_send: bool,
    /// `None` if only its last packet has yet to leave.
    pub tag: Option<u32>,
}

/// All that is in flight with one other context.
#[derive(Default)]
struct Peer {
    link: Option<usize>,
    is_active: bool,
    lost: Option<Error>,
    credit: Credit,
    sends: Sends,
    posted: Posted,
    unexpected: Unexpected,
    pings: Pings,
}

impl Peer {
    #[inline]
    fn is_busy(&self) -> bool {
        !self.posted.is_empty() || !self.sends.is_idle()
    }

    /// The team and token of everything that waits for this peer.
    fn waits(&self) -> impl Iterator<Item = (u64, Option<Token>)> {
        self.sends.waits().chain(self.posted.waits()).map(|(team, token, _)| (team, token))
    }
}

/// Empty buffers that are kept for reuse, so that a warm call allocates nothing.
#[derive(Default)]
struct BufferPool<const MOST: usize>(Vec<Vec<u8>>);

impl<const MOST: usize> BufferPool<MOST> {
    fn take(&mut self, contents: &[u8]) -> Vec<u8> {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.extend_from_slice(contents);
        buffer
    }

    fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.0.len() < MOST {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}

/// The state that all peers share.
#[derive(Default)]
struct Shared {
    completions: CompletionQueue,
    link_events: Vec<Event>,
    backlog: Backlog,
    gets: Gets,
    device_pause: DevicePause,
    wildcards: Wildcards,
    payloads: BufferPool<32>,
    bounce_buffer: Vec<u8>,
    recallable: Vec<(wire::Head, Option<RemoteKey>, usize)>,
    /// For messages that are read through a mapping.
    copier: Copier,
}

/// One peer with its link: what each step of the protocol works on.
struct Channel<'a> {
    id: PeerId,
    peer: &'a mut Peer,
    link: &'a mut OpenLink,
    shared: &'a mut Shared,
}

/// One context's side of the protocol.
pub struct Endpoint {
    links: Vec<OpenLink>,
    peers: Vec<Peer>,
    /// The peers that may be busy.
    active: Vec<PeerId>,
    shared: Shared,
    fast_paths: FastPaths,
    last_version: u64,
}

impl Endpoint {
    /// `unexpected_max` is how many bytes of unexpected messages are kept before senders must wait.
    pub fn new(unexpected_max: usize, copier: Copier) -> Self {
        Self {
            links: vec![OpenLink::loopback()],
            peers: vec![Peer { link: Some(0), ..Peer::default() }],
            active: Vec::new(),
            shared: Shared { backlog: Backlog::new(unexpected_max), copier, ..Shared::default() },
            fast_paths: FastPaths { short_send: true, short_recv: true, eager_recv: true },
            last_version: 0,
        }
    }

    /// Adds a peer that has no route yet.
    pub fn add_peer(&mut self) -> PeerId {
        self.peers.push(Peer::default());
        self.shared.backlog.set_peer_count(self.peers.len());
        PeerId(self.peers.len() - 1)
    }

    #[inline]
    fn channel(&mut self, id: PeerId) -> Channel<'_> {
        let peer = &mut self.peers[id.0];
        let link = &mut self.links[peer.link.expect("a team's ranks all have routes")];
        Channel { id, peer, link, shared: &mut self.shared }
    }

    #[inline]
    fn activate(&mut self, id: PeerId) {
        if !std::mem::replace(&mut self.peers[id.0].is_active, true) {
            self.active.push(id);
        }
    }

    fn activate_if_busy(&mut self, id: PeerId) {
        if self.peers[id.0].is_busy() {
            self.activate(id);
        }
    }

    /// Whether [`poll_peers`](Self::poll_peers) has a peer to poll.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.active.is_empty()
    }

    /// Sends to and receives from the busy peers, and says whether anything moved.
    #[inline]
    pub fn poll_peers(&mut self) -> bool {
        let mut moved = false;
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let mut channel = self.channel(id);
            if channel.peer.sends.needs_flush() {
                moved |= channel.flush();
            }
            moved |= channel.read_while_busy();
            if channel.peer.is_busy() {
                index += 1;
            } else {
                channel.peer.is_active = false;
                self.active.swap_remove(index);
            }
        }
        moved
    }

    /// Lets each transport make progress, acts on its events, and says whether anything moved.
    #[inline]
    pub fn poll_transports(&mut self, caller: Caller) -> bool {
        let mut moved = false;
        for link in &mut self.links[1..] {
            moved |= link.transport.progress_as(caller, &mut self.shared.link_events);
        }
        moved |= self.poll_gets(caller);
        if !self.shared.wildcards.is_empty() {
            moved |= self.poll_senders();
        }
        self.grant_refused();
        while let Some(event) = self.shared.link_events.pop() {
            match event {
                Event::Alerted(peer) => self.drain(peer),
                Event::Lost(peer, error) => self.lose(peer, error),
            }
        }
        moved
    }

    /// Reads what `peer` has sent, awaited or not.
    #[cold]
    pub fn drain(&mut self, peer: PeerId) {
        // The bound keeps a peer that never stops sending from holding this thread.
        const MOST_PACKETS: usize = 1 << 16;
        // A peer may finish set-up, and send, before this side has its route.
        if self.route(peer).is_some() {
            let mut channel = self.channel(peer);
            (0..MOST_PACKETS).take_while(|_| channel.read_one()).for_each(drop);
            self.activate_if_busy(peer);
        }
    }

    /// Fails what still waits for `peer` if it has gone.
    pub fn check(&mut self, id: PeerId) {
        let Channel { peer, link, .. } = self.channel(id);
        if let Some(error) = peer.lost.clone().or_else(|| link.transport.check(id).err()) {
            self.lose(id, error);
        }
    }

    /// Why `peer` is taken to have gone, if it is.
    pub fn loss(&self, peer: PeerId) -> Option<&Error> {
        self.peers[peer.0].lost.as_ref()
    }

    #[cold]
    fn lose(&mut self, id: PeerId, error: Error) {
        // Its last packets may be all that was needed.
        self.drain(id);
        let is_alive = |&other: &PeerId| other != id && self.peers[other.0].lost.is_none();
        let mut teams = self.shared.wildcards.teams_left_by(id, is_alive);
        let (peer, completions) = (&mut self.peers[id.0], &mut self.shared.completions);
        peer.sends.drop_control(completions);
        teams.extend(peer.waits().map(|(team, _)| team));
        teams.sort_unstable();
        teams.dedup();
        teams.into_iter().for_each(|team| completions.fail(id, team, error.clone()));
        peer.lost = Some(error);
    }

    /// Each peer that is waited for, with the token of what waits. A receive from any peer needs
    /// none of them in particular, so it gives no token.
    pub fn waits(&self) -> impl Iterator<Item = (PeerId, Option<Token>)> {
        let of_peer = |&id: &PeerId| self.peers[id.0].waits().map(move |(_, token)| (id, token));
        let senders = self.shared.wildcards.senders().map(|id| (id, None));
        self.active.iter().flat_map(of_peer).chain(senders)
    }

    /// Those of the [`waits`](Self::waits) that have a token, in more detail.
    pub fn pending_messages(&self) -> impl Iterator<Item = PendingMessage> {
        self.active.iter().flat_map(|&peer| {
            let Peer { sends, posted, .. } = &self.peers[peer.0];
            let recvs = posted.waits().map(|wait| (false, wait));
            let all = recvs.chain(sends.waits().map(|wait| (true, wait)));
            all.filter_map(move |(is_send, (_, token, tag))| {
                Some(PendingMessage { peer, token: token?, is_send, tag })
            })
        })
    }

    /// Forgets all of `team` that involves `peer`. Afterwards nothing touches those buffers, and a
    /// peer that is reading them fails.
    pub fn cancel(&mut self, team: u64, peer: PeerId) {
        self.drop_unexpected(team, peer);
        self.shared.wildcards.remove_team(team);
        let mut channel = self.channel(peer);
        channel.cancel_gets(team);
        channel.cancel_sends(team);
        channel.peer.posted.remove_team(team);
    }
}
