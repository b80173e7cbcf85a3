//! The message protocol: matching, flow and cancellation, over any [`Transport`].
//!
//! A small message leaves at once. A large one is offered, and its receiver either reads it
//! directly or asks for it as packets. Only peers that something waits for are polled, so a message
//! that comes early usually stays in the transport until its receive is posted. One that is in the
//! way is copied aside, and [`credit`] bounds how much of that there is.

mod credit;
mod eager;
mod external;
mod get;
mod loopback;
mod posted;
mod recv;
mod rendezvous;
mod send;
mod sink;
mod unexpected;
mod wire;

use std::collections::VecDeque;

pub use external::SendHandle;
pub use send::SendHints;
pub use sink::Sink;
pub use wire::{CALL_BITS, Envelope, Key, Kind};

use crate::signature::Signature;
use crate::transport::{Caller, Counters, Event, PeerId, Transport};
use credit::{Backlog, Credit};
use posted::Posted;
use send::{Control, Outgoing};
use ucc_base::copy::Copier;
use ucc_base::keyed_queue::KeyedQueue;
use ucc_base::{Error, Result};
use unexpected::Early;

/// The context itself.
pub const SELF: PeerId = PeerId(0);

/// The step that a send or receive belongs to. The endpoint only hands it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub task: u32,
    pub lane: u32,
    pub step: u32,
}

/// What has happened to the send or receive of a [`Token`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    Sent,
    Received,
    Matched,
    Accepted,
    DataRequested,
    Replied,
}

/// Which fast paths may run.
#[derive(Clone, Copy)]
pub struct FastPaths {
    pub short_send: bool,
    pub short_recv: bool,
    pub eager_recv: bool,
}

/// Something other than a finished step that the engine must act on.
#[derive(Debug)]
pub enum ProtocolEvent {
    /// A message matched a receive whose signature differs.
    Mismatch { peer: PeerId, ours: Envelope, theirs: Signature },
    /// A message or probe came for which no receive is posted.
    Unexpected { peer: PeerId, envelope: Envelope, is_probe: bool },
    /// A peer says that the team has failed.
    Aborted { peer: PeerId, team: u64, report: Vec<u8> },
    /// A step of the team cannot be finished.
    Failed { peer: PeerId, team: u64, error: Error },
}

/// Notices that wait for the engine.
#[derive(Default)]
struct Notices {
    /// A peer's own report of a failure says more than its symptoms here, so these go first.
    reports: VecDeque<ProtocolEvent>,
    others: VecDeque<ProtocolEvent>,
}

impl Notices {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.reports.len() + self.others.len() == 0
    }

    fn push(&mut self, notice: ProtocolEvent) {
        let is_report = matches!(notice, ProtocolEvent::Aborted { .. });
        if is_report { &mut self.reports } else { &mut self.others }.push_back(notice);
    }

    pub fn pop(&mut self) -> Option<ProtocolEvent> {
        self.reports.pop_front().or_else(|| self.others.pop_front())
    }

    /// Whether a peer has said that `team` has failed.
    pub fn has_report(&self, team: u64) -> bool {
        self.reports
            .iter()
            .any(|it| matches!(it, ProtocolEvent::Aborted { team: of, .. } if *of == team))
    }
}

/// An open transport.
pub struct OpenLink {
    pub name: &'static str,
    pub transport: Box<dyn Transport>,
    pub counters: Counters,
    /// Whether packets come within a microsecond, and with no help from `Transport::progress`.
    pub is_near: bool,
    pub is_built_in: bool,
}

/// All that is under way with one other context.
#[derive(Default)]
struct Peer {
    link: Option<usize>,
    next_ticket: u32,
    is_active: bool,
    lost: Option<Error>,
    credit: Credit,
    /// Replies, which overtake the outbox. Both keep the order within each team.
    control: KeyedQueue<u64, Control>,
    outbox: KeyedQueue<u64, Outgoing>,
    /// Sends that wait for their receiver's reply, by team and ticket.
    offered: KeyedQueue<(u64, u32), Outgoing>,
    /// Steps whose last packet is still queued in the transport.
    flushing: Vec<(u64, Option<(Token, Completion)>)>,
    posted: Posted,
    early: KeyedQueue<Key, Early>,
    /// The rest of those messages, by team and ticket.
    early_fragments: KeyedQueue<(u64, u32), Early>,
    /// This peer's part of the backlog.
    early_bytes: usize,
}

impl Peer {
    #[inline]
    fn is_sending(&self) -> bool {
        !(self.outbox.is_empty() && self.control.is_empty() && self.flushing.is_empty())
    }

    #[inline]
    fn is_busy(&self) -> bool {
        !self.posted.is_empty() || !self.offered.is_empty() || self.is_sending()
    }

    /// The ticket of a new message that may take several packets.
    fn new_ticket(&mut self) -> u32 {
        self.next_ticket = self.next_ticket.checked_add(1).unwrap_or(wire::SHORT_TICKET + 1);
        self.next_ticket
    }

    /// Whether a send or receive of `team` cannot end unless this peer does more.
    fn needs_more_of(&mut self, team: u64) -> bool {
        self.outbox.range(team..=team).next().is_some()
            || self.offered.range((team, 0)..=(team, u32::MAX)).next().is_some()
            || self.posted.has_waiting(team)
    }

    /// The team and step of everything that waits for this peer.
    fn waits(&self) -> impl Iterator<Item = (u64, Option<Token>)> {
        let sends = self.outbox.values().chain(self.offered.values());
        let sends = sends.map(|send| (send.head.team(), Some(send.owner)));
        let recvs = self.posted.waiting().map(|recv| (recv.envelope.key.team, Some(recv.owner)));
        let replies =
            self.control.values().map(|reply| (reply.head.team(), reply.owner.map(|it| it.0)));
        sends
            .chain(recvs)
            .chain(replies)
            .chain(self.flushing.iter().map(|&(team, owner)| (team, owner.map(|it| it.0))))
    }
}

/// What the protocol reports, and the buffers that it reuses.
#[derive(Default)]
struct Outcomes {
    done: Vec<(Token, Completion)>,
    pub notices: Notices,
    events: Vec<Event>,
    backlog: Backlog,
    spare_payloads: Vec<Vec<u8>>,
    bounce: Vec<u8>,
    unanswered: Vec<(wire::Head, crate::transport::Offer, usize)>,
    /// For messages that are read through a mapping.
    pub copier: Copier,
    fetches: get::Fetches,
}

/// One peer with its transport: what each protocol step works on.
struct Channel<'a> {
    id: PeerId,
    peer: &'a mut Peer,
    link: &'a mut OpenLink,
    outcomes: &'a mut Outcomes,
}

pub struct Endpoint {
    links: Vec<OpenLink>,
    outcomes: Outcomes,
    fast_paths: FastPaths,
    peers: Vec<Peer>,
    /// The peers that may be busy.
    active: Vec<PeerId>,
    last_version: u64,
}

impl Endpoint {
    /// `unexpected_max` is how many bytes of unexpected messages are kept before senders must wait.
    pub fn new(unexpected_max: usize, copier: Copier) -> Self {
        let transport = Box::new(loopback::Loopback::default());
        Self {
            links: vec![OpenLink {
                name: "self",
                transport,
                counters: Counters::default(),
                is_near: false,
                is_built_in: true,
            }],
            outcomes: Outcomes {
                backlog: Backlog::new(unexpected_max),
                copier,
                ..Outcomes::default()
            },
            fast_paths: FastPaths { short_send: true, short_recv: true, eager_recv: true },
            peers: vec![Peer { link: Some(0), ..Peer::default() }],
            active: Vec::new(),
            last_version: 0,
        }
    }

    pub fn set_fast_paths(&mut self, fast_paths: FastPaths) {
        self.fast_paths = fast_paths;
    }

    pub fn find_link(&self, name: &str) -> Option<usize> {
        self.links.iter().position(|link| link.name == name)
    }

    pub fn add_link(
        &mut self,
        entry: &crate::transport::TransportEntry,
        transport: Box<dyn Transport>,
    ) -> usize {
        let is_near = entry.reach() == crate::transport::Reach::Node;
        let (name, is_built_in) = (entry.name(), entry.is_built_in());
        self.links.push(OpenLink {
            name,
            transport,
            counters: Counters::default(),
            is_near,
            is_built_in,
        });
        self.links.len() - 1
    }

    pub fn link(&mut self, index: usize) -> &mut dyn Transport {
        &mut *self.links[index].transport
    }

    pub fn is_trusted(&self, peer: PeerId) -> bool {
        self.route(peer).is_some_and(|link| self.links[link].is_built_in)
    }

    pub fn counters(&self) -> impl Iterator<Item = (&'static str, Counters)> {
        self.links.iter().map(|link| (link.name, link.counters))
    }

    pub fn path_counters(&self) -> Vec<(String, u64)> {
        let mut counters = Vec::new();
        for link in &self.links {
            let ways = link.transport.way_counts().into_iter();
            counters.extend(ways.map(|(way, count)| (format!("{}.{way}", link.name), count)));
        }
        counters
    }

    pub fn copier(&self) -> &Copier {
        &self.outcomes.copier
    }

    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(Token, Completion)> {
        self.outcomes.done.pop()
    }

    pub fn retain_completions(&mut self, mut keep: impl FnMut(Token) -> bool) {
        self.outcomes.done.retain(|&(token, _)| keep(token));
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.outcomes.notices.is_empty()
    }

    pub fn pop_event(&mut self) -> Option<ProtocolEvent> {
        self.outcomes.notices.pop()
    }

    pub fn has_abort(&self, team: u64) -> bool {
        self.outcomes.notices.has_report(team)
    }

    /// Adds a peer that has no route yet.
    pub fn add_peer(&mut self) -> PeerId {
        self.peers.push(Peer::default());
        self.outcomes.backlog.set_peer_count(self.peers.len());
        PeerId(self.peers.len() - 1)
    }

    /// The index of the link that reaches `peer`.
    pub fn route(&self, peer: PeerId) -> Option<usize> {
        self.peers[peer.0].link
    }

    pub fn set_route(&mut self, peer: PeerId, link: usize) {
        self.peers[peer.0].link = Some(link);
    }

    #[inline]
    fn channel(&mut self, id: PeerId) -> Channel<'_> {
        let peer = &mut self.peers[id.0];
        let link = &mut self.links[peer.link.expect("a team's ranks all have routes")];
        Channel { id, peer, link, outcomes: &mut self.outcomes }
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

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether a peer is busy, or something is reported.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_busy() || !self.outcomes.done.is_empty() || !self.outcomes.notices.is_empty()
    }

    /// Moves what it can with the busy peers, and says whether anything moved.
    #[inline]
    pub fn poll_peers(&mut self) -> bool {
        let mut moved = false;
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let mut channel = self.channel(id);
            if channel.peer.is_sending() {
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

    /// Lets each transport work, and acts on what it has noticed.
    #[inline]
    pub fn poll_transports(&mut self, _: Caller) -> bool {
        let mut moved = false;
        for link in &mut self.links[1..] {
            moved |= link.transport.progress(&mut self.outcomes.events);
        }
        moved |= self.poll_fetches();
        self.grant_refused();
        while let Some(event) = self.outcomes.events.pop() {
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
        // A peer may be done with set-up, and talk, before this side has its route.
        if self.route(peer).is_some() {
            let mut channel = self.channel(peer);
            (0..MOST_PACKETS).take_while(|_| channel.read_one()).for_each(drop);
            self.activate_if_busy(peer);
        }
    }

    /// Fails what still waits for `peer` if it has gone.
    pub fn check(&mut self, peer: PeerId) {
        let channel = self.channel(peer);
        let verdict: Result<()> = match &channel.peer.lost {
            Some(error) => Err(error.clone()),
            None => channel.link.transport.check(peer),
        };
        if let Err(error) = verdict {
            self.lose(peer, error);
        }
    }

    #[cold]
    fn lose(&mut self, id: PeerId, error: Error) {
        // Its last packets may be all that was needed.
        self.drain(id);
        let peer = &mut self.peers[id.0];
        // Nobody is left to wait for the replies.
        let replies = std::mem::take(&mut peer.control);
        self.outcomes.done.extend(replies.values().filter_map(|reply| reply.owner));
        peer.flushing.retain(|(_, owner)| owner.is_some());
        let mut teams: Vec<u64> = peer.waits().map(|(team, _)| team).collect();
        teams.sort_unstable();
        teams.dedup();
        for team in teams {
            self.outcomes.notices.push(ProtocolEvent::Failed {
                peer: id,
                team,
                error: error.clone(),
            });
        }
        peer.lost = Some(error);
    }

    /// Each peer that is waited for, with the step that waits.
    pub fn waits(&self) -> impl Iterator<Item = (PeerId, Option<Token>)> {
        let of_peer = |&id: &PeerId| self.peers[id.0].waits().map(move |(_, owner)| (id, owner));
        self.active.iter().flat_map(of_peer)
    }

    /// Forgets all of `team` that involves `peer`. Afterwards nothing touches those buffers, and a
    /// peer that reads them fails.
    pub fn cancel(&mut self, team: u64, peer: PeerId) {
        self.cancel_fetches(team, peer);
        self.drop_unexpected(team, peer);
        let Channel { id, peer, link, .. } = self.channel(peer);
        let mut revoke = |send: &Outgoing| {
            send.offer.iter().for_each(|offer| link.transport.withdraw(id, offer, true));
        };
        peer.outbox.remove_range(team..=team, &mut revoke);
        peer.offered.remove_range((team, 0)..=(team, u32::MAX), &mut revoke);
        peer.posted.remove_team(team);
        peer.control.range(team..=team).for_each(|reply| reply.owner = None);
        for (_, owner) in peer.flushing.iter_mut().filter(|(of, _)| *of == team) {
            *owner = None;
        }
    }
}
