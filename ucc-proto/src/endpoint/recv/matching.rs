//! The receives that are posted for one peer, and the ways to find one.

use rustc_hash::FxHashMap;
use slab::Slab;
use ucc_base::keyed_queue::KeyedQueue;

use super::PostedRecv;
use crate::endpoint::wire::{Head, SHORT_ID};
use crate::endpoint::{Key, Token};

/// A receive keeps its index until it is removed.
#[derive(Default)]
pub struct Posted {
    recvs: Slab<PostedRecv>,
    unmatched: KeyedQueue<Key, usize>,
    /// Those whose message has begun, by team and [`unique_id`].
    matched: KeyedQueue<(u64, u64), usize>,
    /// Those that `mprobe` has posted.
    probed: FxHashMap<Token, usize>,
}

/// Short messages share an id, and no later packet looks for them.
fn unique_id(message_id: u32, index: usize) -> u64 {
    if message_id == SHORT_ID { !(index as u64) } else { message_id.into() }
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recvs.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, recv: PostedRecv) {
        let (key, token, is_probe) = (recv.envelope.key, recv.token, recv.sink.is_none());
        let index = self.recvs.insert(recv);
        self.unmatched.push(key, index);
        if is_probe {
            self.probed.insert(token, index);
        }
    }

    /// Takes the oldest unmatched receive with this key for a message. The caller then either
    /// removes it or [marks it](Self::mark_matched).
    #[inline(always)]
    pub(super) fn take_unmatched(&mut self, key: Key) -> Option<usize> {
        self.unmatched.pop(key)
    }

    /// Lets the later packets of a message find its receive.
    #[inline]
    pub(super) fn mark_matched(&mut self, index: usize, message_id: u32) {
        let recv = &mut self.recvs[index];
        if recv.message_id.is_none() {
            recv.message_id = Some(message_id);
            self.matched.push((recv.envelope.key.team, unique_id(message_id, index)), index);
        }
    }

    /// The receive of the message that this packet belongs to.
    #[inline]
    pub(super) fn find_matched(&mut self, head: &Head) -> Option<usize> {
        self.matched.get((head.team(), head.message_id.into())).copied()
    }

    pub(super) fn find_probed(&self, token: Token) -> Option<usize> {
        self.probed.get(&token).copied()
    }

    /// Removes a receive that a message has matched.
    #[inline(always)]
    pub(super) fn remove(&mut self, index: usize) -> PostedRecv {
        let recv = self.recvs.remove(index);
        if let Some(message_id) = recv.message_id {
            self.matched.pop((recv.envelope.key.team, unique_id(message_id, index)));
        }
        if !self.probed.is_empty() {
            self.probed.remove(&recv.token);
        }
        recv
    }

    pub fn remove_team(&mut self, team: u64) {
        let mut remove = |&index: &usize| _ = self.probed.remove(&self.recvs.remove(index).token);
        self.unmatched.remove_range(Key::all_of(team), &mut remove);
        self.matched.remove_range((team, 0)..=(team, u64::MAX), &mut remove);
    }

    /// The team, token and tag of those that cannot end unless the peer does more.
    pub fn waits(&self) -> impl Iterator<Item = (u64, Option<Token>, Option<u32>)> {
        let all = self.matched.values().chain(self.unmatched.values());
        let waiting = all.map(|&index| &self.recvs[index]).filter(|recv| !recv.keeps_all_data());
        waiting.map(|recv| (recv.envelope.key.team, Some(recv.token), Some(recv.envelope.key.tag)))
    }

    /// Whether a message has begun to fill a receive's buffer.
    pub fn is_receiving(&self) -> bool {
        self.matched.values().any(|&index| self.recvs[index].sink.is_some())
    }

    /// Whether one of the [`waits`](Self::waits) is of this team.
    pub(super) fn has_waiting(&mut self, team: u64) -> bool {
        let matched = self.matched.range((team, 0)..=(team, u64::MAX));
        let mut all = matched.chain(self.unmatched.range(Key::all_of(team)));
        all.any(|index| !self.recvs[*index].keeps_all_data())
    }
}

ucc_base::impl_index!(Posted[index: usize] -> PostedRecv = recvs[index]);
