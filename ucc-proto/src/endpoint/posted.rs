//! The receives that are posted for one peer, and the ways to find one.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::recv::Incoming;
use super::wire::{Head, SHORT_TICKET};
use super::{Key, Sink, Token};
use ucc_base::keyed_queue::KeyedQueue;

/// A receive keeps its index until it is removed.
#[derive(Default)]
pub(super) struct Posted {
    recvs: Slab<Incoming>,
    unmatched: KeyedQueue<Key, usize>,
    /// Those whose message has begun, by team and [`message_id`].
    matched: KeyedQueue<(u64, u64), usize>,
    /// Those that were posted as held, by their step.
    held: FxHashMap<[u32; 3], usize>,
}

/// Short messages share a ticket, and no later packet looks for them.
fn message_id(ticket: u32, index: usize) -> u64 {
    if ticket == SHORT_TICKET { !(index as u64) } else { ticket.into() }
}

fn step_of(owner: Token) -> [u32; 3] {
    [owner.task, owner.lane, owner.step]
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recvs.is_empty()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.recvs.len()
    }

    #[inline(always)]
    pub fn push(&mut self, recv: Incoming) {
        let (key, owner) = (recv.envelope.key, recv.owner);
        let is_held = matches!(recv.sink, Sink::Held { .. });
        let index = self.recvs.insert(recv);
        self.unmatched.push(key, index);
        if is_held {
            self.held.insert(step_of(owner), index);
        }
    }

    /// Takes the oldest unmatched receive with this key for a message. The caller then either
    /// removes it or [marks it](Self::mark_matched).
    #[inline(always)]
    pub fn take_unmatched(&mut self, key: Key) -> Option<usize> {
        self.unmatched.pop(key)
    }

    /// Lets the later packets of a message find its receive.
    #[inline]
    pub fn mark_matched(&mut self, index: usize, ticket: u32) {
        let recv = &mut self.recvs[index];
        if recv.ticket.is_none() {
            recv.ticket = Some(ticket);
            self.matched.push((recv.envelope.key.team, message_id(ticket, index)), index);
        }
    }

    /// The receive of the message that this packet belongs to.
    #[inline]
    pub fn find_matched(&mut self, head: &Head) -> Option<usize> {
        self.matched.get((head.team(), head.ticket.into())).copied()
    }

    /// The receive that this step posted as held.
    pub fn find_held(&self, owner: Token) -> Option<usize> {
        self.held.get(&step_of(owner)).copied()
    }

    /// Removes a receive that a message has matched.
    #[inline(always)]
    pub fn remove(&mut self, index: usize) -> Option<Incoming> {
        let recv = self.recvs.try_remove(index)?;
        if let Some(ticket) = recv.ticket {
            self.matched.pop((recv.envelope.key.team, message_id(ticket, index)));
        }
        if !self.held.is_empty() {
            self.held.remove(&step_of(recv.owner));
        }
        Some(recv)
    }

    pub fn remove_team(&mut self, team: u64) {
        let mut remove = |&index: &usize| {
            self.held.remove(&step_of(self.recvs.remove(index).owner));
        };
        self.unmatched.remove_range(Key::all_of(team), &mut remove);
        self.matched.remove_range((team, 0)..=(team, u64::MAX), &mut remove);
    }

    /// Those that cannot end unless the peer does more.
    pub fn waiting(&self) -> impl Iterator<Item = &Incoming> {
        let all = self.matched.values().chain(self.unmatched.values());
        all.map(|&index| &self.recvs[index]).filter(|recv| !recv.is_held_whole())
    }

    /// Whether one of [those](Self::waiting) is of this team.
    pub fn has_waiting(&mut self, team: u64) -> bool {
        let matched = self.matched.range((team, 0)..=(team, u64::MAX));
        let mut all = matched.chain(self.unmatched.range(Key::all_of(team)));
        all.any(|index| !self.recvs[*index].is_held_whole())
    }
}

impl Index<usize> for Posted {
    type Output = Incoming;

    #[inline(always)]
    fn index(&self, index: usize) -> &Incoming {
        &self.recvs[index]
    }
}

impl IndexMut<usize> for Posted {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Incoming {
        &mut self.recvs[index]
    }
}
