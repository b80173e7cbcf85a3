//! A context's side of its record.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use ucc_base::logging;
use ucc_proto::signature::Signature;
use ucc_proto::transport::PeerId;

use crate::card::{Card, Token};
use crate::observer::Observer;
use crate::record::{EXPLAINS_FOR_MS, Record, RecordFile, Request, Shortage};
use crate::responder::Responder;
use crate::snapshot::{LAST_CALLS, Waits};
use crate::system;

/// After so many calls within one step of the clock, reading it would be a share of each.
const BURST: u32 = 256;
/// How long a rank that seems lost is given to say that it has only run out of descriptors, and
/// the pause after one that did not answer.
const LAST_WORD: Duration = Duration::from_millis(40);
const LAST_WORD_PAUSE_MS: u64 = 1000;
/// How often the kernel's count of kills for lack of memory is read.
const KILLS_INTERVAL_MS: u64 = 10_000;
/// The most peers that are told of a shortage or a culprit.
const MAX_TOLD: usize = 1024;

/// How far from a rank the others of a team are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// They can open its record, or may not ask for it.
    Memory,
    /// They share its loopback device.
    Loopback,
    /// They are elsewhere.
    Network,
}

#[derive(Clone, Copy, Default)]
struct Peer {
    token: Token,
    rank: u32,
    waited_ns: u64,
}

/// Writes a context's record, and knows who its peers are.
pub struct Recorder {
    /// Points into `file`.
    record: NonNull<Record>,
    /// The first call that needs a time stamp, the time of the last, and how many have had that.
    next_stamp: u64,
    stamped_at: u64,
    burst: u32,
    file: Arc<RecordFile>,
    card: Card,
    has_joined: bool,
    /// The size of the team that has given it its world rank.
    world_size: usize,
    peers: Vec<Peer>,
    waited_ns: u64,
    /// A later team may need a wider one than the first.
    responders: Vec<Responder>,
    next_last_word: u64,
    /// The last one that its peers were told of, and when.
    last_culprit: (Token, u64),
    /// The last two counts of the kernel's kills, and when the next is due.
    memory_kills: ([Option<u64>; 2], u64),
}

impl Recorder {
    /// Its record is private until it [joins](Self::join) a team.
    pub fn new(token: Token, node: u64) -> Self {
        let file = Arc::new(RecordFile::private());
        Self {
            record: file.record().into(),
            next_stamp: 0,
            stamped_at: 0,
            burst: 0,
            file,
            card: Card::new(token, node),
            has_joined: false,
            world_size: 0,
            peers: Vec::new(),
            waited_ns: 0,
            responders: Vec::new(),
            next_last_word: 0,
            last_culprit: (0, 0),
            memory_kills: ([None; 2], 0),
        }
    }

    #[inline(always)]
    fn record(&self) -> &Record {
        // SAFETY: `file` keeps it alive, and in its place.
        unsafe { self.record.as_ref() }
    }

    /// Gets ready to be asked by a team, and returns the card to give them. A job runs without
    /// that, so a failure is only logged.
    pub fn join(&mut self, rank: usize, size: usize, reach: Reach) -> Card {
        if !std::mem::replace(&mut self.has_joined, true) {
            self.note_poll(false);
            match RecordFile::create(self.card.token) {
                Ok(file) => self.file = Arc::new(file),
                Err(error) => logging::defer!(Info, "this rank's status cannot be read: {error}"),
            }
            self.record = self.file.record().into();
            self.card.fd = self.file.file().map_or(u32::MAX, |file| file.as_raw_fd() as u32);
        }
        if size > self.world_size {
            (self.card.rank, self.world_size) = (rank as u32, size);
        }
        let serves = |it: &Responder| reach == Reach::Loopback || !it.address().ip().is_loopback();
        if reach != Reach::Memory && !self.responders.iter().any(serves) {
            (reach == Reach::Network).then(|| self.card.add_addresses());
            match Responder::start(Arc::clone(&self.file), self.card, reach == Reach::Loopback) {
                Ok(responder) => self.responders.push(responder),
                Err(error) => logging::defer!(Info, "other nodes cannot ask this rank: {error}"),
            }
            self.card.port = self.responders.last().map_or(0, |it| it.address().port().into());
        }
        self.card
    }

    /// Keeps the cards of a team's ranks, this one's among them.
    pub fn add_peers(&mut self, team: impl Iterator<Item = (PeerId, Card)>) {
        let mut cards = self.file.cards();
        for (PeerId(index), card) in team {
            cards.resize(cards.len().max(index + 1), Card::zeroed());
            self.peers.resize(self.peers.len().max(index + 1), Peer::default());
            (cards[index], self.peers[index].token, self.peers[index].rank) =
                (card, card.token, card.rank);
        }
        self.file.set_cards(&cards);
    }

    /// A peer's token and world rank.
    #[inline]
    pub fn name(&self, peer: PeerId) -> (Token, u32) {
        (self.peers[peer.0].token, self.peers[peer.0].rank)
    }

    /// A peer's card, unless this rank has no file to keep it in.
    pub fn card(&self, peer: PeerId) -> Option<Card> {
        self.file.card(peer.0)
    }

    /// Notes that a call is posted.
    #[inline(always)]
    pub fn note_call(&mut self, team: u64, signature: Signature) {
        let number = self.record().add_call(team, signature);
        if number >= self.next_stamp {
            self.stamp(number);
        }
    }

    #[inline(never)]
    fn stamp(&mut self, number: u64) {
        let now = system::clock();
        self.record().stamp(number, now);
        self.burst = if now == self.stamped_at { self.burst + 1 } else { 0 };
        self.stamped_at = now;
        self.next_stamp = number + if self.burst < BURST { 1 } else { LAST_CALLS as u64 };
    }

    /// Adds its [summary](crate::PastCall::transfer) to the send or receive that was just noted.
    #[inline]
    pub fn describe_transfer(&self, summary: u64) {
        self.record().describe_transfer(summary);
    }

    /// Notes that the context is being polled, and whether a thread is blocked on a call.
    pub fn note_poll(&mut self, is_blocked: bool) {
        let (now, ([_, last], due)) = (system::clock(), self.memory_kills);
        self.record().note_poll(now, is_blocked);
        if now >= due {
            let kills = system::memory_kills();
            self.memory_kills = ([last.or(kills), kills], now + KILLS_INTERVAL_MS);
        }
    }

    /// Shows what the running calls wait for.
    pub fn set_waits(&self, waits: &Waits) {
        self.record().set_waits(waits);
    }

    /// Notes who is to blame for the timeout that ends this rank's call. Those that wait for this
    /// rank elsewhere then still find that one.
    pub fn set_held_up_by(&self, culprit: Token) {
        self.record().set_held_up_by(culprit);
    }

    /// Shares out a time in which this rank did nothing but wait for `peers`.
    pub fn add_waiting(&mut self, peers: &[PeerId], time: Duration) {
        self.waited_ns += time.as_nanos() as u64;
        for peer in peers {
            self.peers[peer.0].waited_ns += time.as_nanos() as u64 / peers.len() as u64;
            let Peer { token, waited_ns, .. } = self.peers[peer.0];
            self.record().set_waited(self.waited_ns / 1000, token, waited_ns / 1000);
        }
    }

    /// Whether asking its peers may take time.
    pub fn has_distant_peers(&self) -> bool {
        !self.responders.is_empty()
    }

    /// Makes an observer that looks from this rank. That takes time for each peer, and may be done
    /// on another thread.
    pub fn observer(&self) -> impl FnOnce() -> Observer + Send + use<> {
        let (file, card) = (Arc::clone(&self.file), self.card);
        move || Observer::new(card, file.cards())
    }

    /// Tells peers what this rank lacks, so that they know why if it then leaves.
    pub fn tell(&self, peers: &[PeerId], shortage: Shortage) {
        self.send(peers.iter().copied(), |to| Request::notice(to, self.card.token, shortage));
    }

    /// Tells the peers outside a `team` that has failed who is to blame, so that they still name
    /// that rank if this one then leaves. The team's own ranks get its error.
    pub fn tell_culprit(&mut self, team: &[PeerId], culprit: Token) {
        let ((last, told_at), now) = (self.last_culprit, system::clock());
        if culprit != self.card.token && (culprit != last || now > told_at + EXPLAINS_FOR_MS / 2) {
            self.last_culprit = (culprit, now);
            let team = HashSet::<_>::from_iter(team);
            let others = (0..self.peers.len()).map(PeerId).filter(|peer| !team.contains(peer));
            self.send(others, |to| Request::blame(to, self.card.token, culprit));
        }
    }

    /// Whom a peer has lately blamed for a failure. If this rank has had that failure too, both may
    /// have carried on since, so it explains nothing more.
    pub fn told_culprit(&self, peer: PeerId) -> Option<Card> {
        let culprit = self.record().blamed_by(self.name(peer).0);
        let culprit = culprit.filter(|&culprit| culprit != self.last_culprit.0)?;
        self.card(PeerId(self.peers.iter().position(|peer| peer.token == culprit)?))
    }

    /// It waits for no answer.
    fn send(&self, peers: impl Iterator<Item = PeerId>, request_for: impl Fn(Token) -> Request) {
        let observer = Observer::new(self.card, []);
        for card in peers.take(MAX_TOLD).filter_map(|peer| self.card(peer)) {
            let request = request_for(card.token);
            // A datagram may be read too late, but it needs no descriptor beyond the responder's.
            let is_served = card.node == self.card.node
                && RecordFile::serve_at((card.pid, card.fd), &request).is_read != 0;
            if let Some(responder) = self.responders.last().filter(|_| !is_served) {
                observer.send(responder.socket(), &request, &card);
            }
        }
    }

    /// What a peer has lately said that it lacks.
    pub fn told_shortage(&self, peer: PeerId) -> Option<Shortage> {
        self.record().shortage_of(self.name(peer).0)
    }

    /// Asks a peer on another node whether it has run out of descriptors. It waits for the answer.
    pub fn ask_shortage(&mut self, peer: PeerId) -> Option<Shortage> {
        let card = self.card(peer).filter(|card| card.node != self.card.node)?;
        (system::clock() >= self.next_last_word).then_some(())?;
        let answer =
            Observer::new(self.card, [card]).ask(&[Request::read(card.token)], LAST_WORD)[0];
        if answer.is_read == 0 {
            self.next_last_word = system::clock() + LAST_WORD_PAUSE_MS;
        }
        (answer.exhausted_descriptors > 0)
            .then(|| Shortage::Descriptors(answer.exhausted_descriptors.into()))
    }

    /// Whether a peer's process on this node has ended, and the kernel has lately killed one for
    /// lack of memory.
    pub fn may_be_killed_for_memory(&self, peer: PeerId) -> bool {
        let has_ended = |card: Card| card.node == self.card.node && system::has_ended(card.pid);
        self.memory_kills.0[0].is_some_and(|before| system::memory_kills() > Some(before))
            && self.card(peer).is_some_and(has_ended)
    }
}
