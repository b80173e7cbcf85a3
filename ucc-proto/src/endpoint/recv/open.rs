//! Open receives, which leave their length or their sender to the message.
//!
//! A receive from any peer is posted with none. Its message is unexpected at first, and only then
//! gets an ordinary receive. So matching never looks at these, and a receive that names its peer
//! goes first.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use ucc_base::keyed_queue::KeyedQueue;

use super::PostedRecv;
use crate::endpoint::{Channel, Endpoint, Envelope, Key, SELF, Sink, Token};
use crate::transport::PeerId;

/// The receives from any peer.
#[derive(Default)]
pub struct Wildcards {
    unmatched: KeyedQueue<Key, PostedRecv>,
    /// The teams that have some.
    teams: BTreeMap<u64, Listening>,
    /// The peer that the latest receive with each token has matched.
    sources: FxHashMap<Token, PeerId>,
    /// Where the next search for an unexpected message starts, so that no sender starves.
    next_sender: usize,
}

struct Listening {
    senders: Vec<PeerId>,
    receives: usize,
}

impl Wildcards {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.teams.is_empty()
    }

    /// The peers that a message may come from.
    pub fn senders(&self) -> impl Iterator<Item = PeerId> {
        self.teams.values().flat_map(|team| team.senders.iter().copied())
    }

    /// The teams that `peer` may send to, and none that `is_alive`.
    pub fn teams_left_by(&self, peer: PeerId, is_alive: impl Fn(&PeerId) -> bool) -> Vec<u64> {
        let is_left =
            |senders: &[PeerId]| senders.contains(&peer) && !senders.iter().any(&is_alive);
        self.teams.iter().filter(|team| is_left(&team.1.senders)).map(|team| *team.0).collect()
    }

    pub fn remove_team(&mut self, team: u64) {
        if self.teams.remove(&team).is_some() {
            self.unmatched.remove_range(Key::all_of(team), |_| {});
        }
    }

    fn take(&mut self, key: Key, from: PeerId) -> Option<PostedRecv> {
        let (team, recv) = (self.teams.get_mut(&key.team)?, self.unmatched.pop(key)?);
        team.receives -= 1;
        if team.receives == 0 {
            self.teams.remove(&key.team);
        }
        self.sources.insert(recv.token, from);
        Some(recv)
    }
}

impl Endpoint {
    /// As [`recv`](Self::recv) into host memory, for a message of at most `bytes`.
    ///
    /// # Safety
    /// As for `recv`.
    pub unsafe fn recv_at_most(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        (to, bytes): (*mut u8, usize),
        token: Token,
    ) {
        self.post(from, PostedRecv::at_most(envelope, to, bytes, token));
    }

    /// As [`recv_at_most`](Self::recv_at_most), from whichever other of the team's `peers` sends
    /// first. It fails only once all of them have gone.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_from_any(
        &mut self,
        peers: &[PeerId],
        envelope: Envelope,
        (to, bytes): (*mut u8, usize),
        token: Token,
    ) {
        let (wildcards, key) = (&mut self.shared.wildcards, envelope.key);
        let senders = || peers.iter().copied().filter(|&peer| peer != SELF).collect();
        let listening = || Listening { senders: senders(), receives: 0 };
        wildcards.teams.entry(key.team).or_insert_with(listening).receives += 1;
        wildcards.unmatched.push(key, PostedRecv::at_most(envelope, to, bytes, token));
        let mut in_turn = (0..peers.len()).map(|step| (wildcards.next_sender + step) % peers.len());
        let has_sent =
            |&at: &usize| peers[at] != SELF && self.peers[peers[at].0].unexpected.has(key);
        if let Some(at) = in_turn.find(has_sent) {
            wildcards.next_sender = at + 1;
            self.channel(peers[at]).match_wildcard(key);
            self.grant_refused();
            self.activate(peers[at]);
        }
    }

    /// The peer whose message the latest [`recv_from_any`](Self::recv_from_any) of `token` took.
    pub fn source(&self, token: Token) -> Option<PeerId> {
        self.shared.wildcards.sources.get(&token).copied()
    }

    /// Reads a packet of each peer that a receive from any may be waiting for.
    #[inline(never)]
    pub(in crate::endpoint) fn poll_senders(&mut self) -> bool {
        let mut moved = false;
        for id in Vec::from_iter(self.shared.wildcards.senders()) {
            moved |= self.channel(id).read_one();
            self.activate_if_busy(id);
        }
        moved
    }
}

impl Channel<'_> {
    /// Gives this peer's unexpected message with this key to a receive from any, if there is one.
    #[inline(never)]
    pub(super) fn match_wildcard(&mut self, key: Key) {
        if self.id != SELF
            && self.peer.unexpected.has(key)
            && let Some(recv) = self.shared.wildcards.take(key, self.id)
        {
            self.peer.posted.push(recv);
            self.match_unexpected(key);
        }
    }
}

impl PostedRecv {
    fn at_most(envelope: Envelope, to: *mut u8, bytes: usize, token: Token) -> Self {
        Self { is_open: true, ..Self::new(envelope, token, Some(Sink::copy(to, bytes)), bytes) }
    }
}
