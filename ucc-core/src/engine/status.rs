//! Keeps the context's record current: what its running tasks wait for, and for how long it has
//! been blocked on each peer.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use ucc_proto::transport::PeerId;
use ucc_status::{MAX_WAITS, PastCall, Recorder, Wait, WaitKind, Waits, system};

use super::Engine;
use super::numbering::tag_of;
use crate::accelerator::TaskId;

/// The most waits of one task that are listed, and that are looked at when a spell begins.
const WAITS_LISTED: usize = 64;
/// Idle polls before a wait is timed: some microseconds, which hide the reading of the clock.
const POLLS_BEFORE_SPELL: u32 = 256;
/// A longer time without a tick was not spent waiting.
const LONGEST_TICK: Duration = Duration::from_millis(300);

/// A time in which a blocked thread's polls find nothing.
pub(super) struct Spell {
    /// When the time that is not yet counted began.
    since: Option<Instant>,
    first_poll: u32,
    peers: Vec<PeerId>,
}

impl Default for Spell {
    fn default() -> Self {
        Self {
            since: None,
            first_poll: POLLS_BEFORE_SPELL,
            peers: Vec::with_capacity(WAITS_LISTED),
        }
    }
}

impl Spell {
    /// A thread that yields after each poll may wait long in its first.
    pub fn expect_yields(&mut self) {
        self.first_poll = 1;
    }

    /// Whether a spell begins or ends at a poll that leaves this count of idle ones.
    #[inline(always)]
    pub fn changes_at(&self, idle_polls: u32) -> bool {
        idle_polls == self.first_poll || idle_polls == 0 && self.since.is_some()
    }

    #[inline(always)]
    pub fn end(&mut self, recorder: &mut Recorder) {
        if let Some(since) = self.since.take() {
            self.count(since.elapsed(), recorder);
        }
    }

    /// Counts the time up to a tick, and goes on.
    pub fn lap(&mut self, now: Instant, recorder: &mut Recorder) {
        if let Some(since) = self.since {
            self.since = Some(now);
            self.count(now - since, recorder);
        }
    }

    #[inline(never)]
    fn count(&self, time: Duration, recorder: &mut Recorder) {
        if time <= LONGEST_TICK {
            recorder.add_waiting(&self.peers, time);
        }
    }
}

impl Engine {
    #[inline(never)]
    pub(super) fn change_spell(&mut self, idle_polls: u32) {
        self.spell.end(&mut self.recorder);
        if idle_polls == 0 {
            return;
        }
        let is_blocked =
            |task| self.pace.waits_by_polling() || self.tasks[TaskId(task)].is_blocked();
        let waits = self.endpoint.waits().take(WAITS_LISTED);
        let blocked = waits.filter(|(_, token)| token.is_some_and(|it| is_blocked(it.task)));
        self.spell.peers.clear();
        self.spell.peers.extend(blocked.map(|(peer, _)| peer));
        self.spell.since = (!self.spell.peers.is_empty()).then(Instant::now);
    }

    /// Whether it matters how much of the time between polls is the library's own.
    pub fn times_pauses(&self) -> bool {
        self.pace.waits_by_polling() && !self.shown.is_empty()
    }

    /// Adds its peer and tag to the send or receive that has just been noted.
    #[inline]
    pub(super) fn describe_transfer(&self, id: TaskId) {
        let mut transfers = self.tasks[id].job().compiled().transfers();
        if let Some((is_send, message)) = transfers.next() {
            let is_from_any = self.tasks[id].is_from_any();
            let peer = (!is_from_any)
                .then(|| self.recorder.name(self.members_of(id).peers[message.peer]).1);
            let has_more = transfers.next().is_some();
            self.recorder.describe_transfer(PastCall::transfer(
                is_send,
                peer,
                message.tag,
                has_more,
            ));
        }
    }

    /// Shows the waits of the blocked tasks, then those of collectives, then the rest.
    pub(super) fn show_waits(&mut self, now: Instant) {
        let class = |id: TaskId| match &self.tasks[id] {
            task if task.timer().blocked_for(now).is_some() => 0,
            task => 1 + usize::from(task.is_transfer()),
        };
        let (mut classes, mut collectives) = ([const { Vec::new() }; 3], 0);
        for id in self.tasks.running() {
            collectives += usize::from(!self.tasks[id].is_transfer());
            Some(&mut classes[class(id)])
                .filter(|it| it.len() <= MAX_WAITS)
                .into_iter()
                .for_each(|it| it.push(id));
        }
        let ids = Vec::from_iter(classes.into_iter().flatten().take(MAX_WAITS + 1));
        let (lists, shown) = (self.list_waits(&ids, now), &ids[..ids.len().min(MAX_WAITS)]);
        let firsts = lists.iter().map(|list| list[0]);
        let all = Vec::from_iter(firsts.chain(lists.iter().flat_map(|list| &list[1..]).copied()));
        collectives -= shown.iter().filter(|&&id| !self.tasks[id].is_transfer()).count();
        self.recorder.set_waits(&Waits::new(&all, collectives > 0));
        self.shown = shown.to_vec();
    }

    #[cold]
    pub(super) fn hide_waits(&mut self) {
        self.recorder.set_waits(&Waits::zeroed());
        self.shown.clear();
    }

    /// The first waits of each of a few running tasks. No list is empty.
    pub(super) fn list_waits(&self, ids: &[TaskId], now: Instant) -> Vec<Vec<Wait>> {
        let mut lists = vec![Vec::new(); ids.len()];
        let mut add = |index: usize, kind, peer: Option<PeerId>, tag| {
            let list: &mut Vec<_> = &mut lists[index];
            if list.len() < WAITS_LISTED && !list.contains(&(kind, peer, tag)) {
                list.push((kind, peer, tag));
            }
        };
        for message in self.endpoint.pending_messages() {
            if let Some(index) = ids.iter().position(|id| id.0 == message.token.task) {
                let kind = if message.is_send { WaitKind::Send } else { WaitKind::Recv };
                add(index, kind, Some(message.peer), message.tag);
            }
        }
        for (index, &id) in ids.iter().enumerate().filter(|it| self.tasks[*it.1].is_offloaded()) {
            for rank in self.accelerator().awaited_ranks(id) {
                add(index, WaitKind::Stream, Some(self.members_of(id).peers[rank]), None);
            }
        }
        let describe = |(index, (&id, mut list)): (usize, (&TaskId, Vec<_>))| {
            list.is_empty().then(|| list.push(self.wait_without_peer(id)));
            list.into_iter()
                .map(|it| Wait { request: index as u8, ..self.to_wait(id, it, now) })
                .collect()
        };
        ids.iter().zip(lists).enumerate().map(describe).collect()
    }

    fn wait_without_peer(&self, id: TaskId) -> (WaitKind, Option<PeerId>, Option<u32>) {
        let members = self.members_of(id);
        match members.peers[..] {
            _ if self.tasks[id].uses_accelerator() => (WaitKind::Device, None, None),
            [_, _] => (WaitKind::Recv, Some(members.peers[1 - members.rank]), None),
            _ => (WaitKind::AnyRank, None, None),
        }
    }

    fn to_wait(
        &self,
        id: TaskId,
        (kind, peer, tag): (WaitKind, Option<PeerId>, Option<u32>),
        now: Instant,
    ) -> Wait {
        let (task, members) = (&self.tasks[id], self.members_of(id));
        let (envelope, blocked_for) = (task.job().call_envelope(), task.timer().blocked_for(now));
        let (token, world_rank) = peer.map_or((0, 0), |peer| self.recorder.name(peer));
        let quiet_at = peer.and_then(|peer| self.endpoint.quiet_at(peer));
        let first_tag = || task.job().compiled().transfers().next().map(|it| it.1.tag);
        let (call_tag, age) =
            (tag_of(envelope.key.call), blocked_for.unwrap_or(task.timer().stalled_for(now)));
        Wait {
            peer: token,
            team: envelope.key.team,
            call: envelope.key.call,
            signature: envelope.signature,
            tag: tag.or_else(first_tag).unwrap_or(u32::MAX),
            age_ms: age.as_millis().min(u32::MAX.into()) as u32,
            quiet_age_ms: quiet_at.map_or(u64::MAX, |time| system::clock().saturating_sub(time)),
            world_rank,
            team_rank: peer.map_or(members.rank, |peer| members.rank_of(peer)) as u32,
            team_size: members.peers.len() as u32,
            call_tag: call_tag.unwrap_or(0),
            request: 0,
            flags: Wait::flags(kind, blocked_for.is_some(), call_tag.is_some()),
        }
    }
}
