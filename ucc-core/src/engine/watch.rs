//! Watches waits that do not end: timeouts, dead peers, mismatched calls and stall reports.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::numbering::TRANSFER_CALL;
use super::{Engine, OperationId};
use crate::endpoint::{Envelope, Key, Kind, Token};
use crate::transport::PeerId;
use crate::{Error, ErrorKind, host, logging};

const TICK: Duration = Duration::from_millis(10);
/// What each running operation, and each wait for a peer, adds to a tick.
const TICK_PER_ENTRY: Duration = Duration::from_nanos(500);
/// How often the peers of a stalled wait are checked, and when they are first probed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The most calls in flight that go on probing at that interval.
const FEW_CALLS: usize = 64;
/// Polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 8;
/// After this many idle polls, about 200 µs, a receiver counts as late.
const POLLS_BEFORE_RECALL: u32 = 2304;
/// Further offers are recalled once their calls have stalled.
const OFFERS_PER_RECALL: usize = 64;
const RANKS_NAMED: usize = 8;

pub(super) struct Watch {
    stall_time: Duration,
    polls: u32,
    idle_polls: u32,
    next_tick: Duration,
}

/// An operation, and a peer that it waits for.
type Wait = (OperationId, PeerId);

/// All waits, sorted by operation.
struct Waits(Vec<Wait>);

impl Waits {
    fn of(&self, id: OperationId) -> &[Wait] {
        let rest = &self.0[self.0.partition_point(|wait| wait.0 < id)..];
        &rest[..rest.iter().take_while(|wait| wait.0 == id).count()]
    }
}

/// The probes of one tick.
#[derive(Default)]
struct Probed {
    /// The teams and peers that a send or receive has probed. One speaks for all.
    transfers: FxHashSet<(u64, PeerId)>,
    /// The peers that have no room for more.
    full: FxHashSet<PeerId>,
}

/// A wait in which no step has been done for a while.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    since: Instant,
    next_check: Duration,
    next_probe: Duration,
    is_reported: bool,
}

impl Watch {
    pub fn new(stall_time: Duration) -> Self {
        Self { stall_time, polls: 0, idle_polls: 0, next_tick: Duration::ZERO }
    }

    #[inline]
    pub fn reset_idle(&mut self) {
        self.idle_polls = 0;
    }

    /// Says no now and then, so that a steady flow on one transport does not starve the others.
    #[inline]
    pub fn may_skip_transports(&self) -> bool {
        !self.polls.is_multiple_of(POLLS_PER_LOOK)
    }
}

impl Engine {
    #[inline]
    pub fn watch(&mut self, moved: bool) -> u32 {
        let watch = &mut self.watch;
        watch.polls = watch.polls.wrapping_add(1);
        watch.idle_polls = if moved { 0 } else { watch.idle_polls.saturating_add(1) };
        if watch.idle_polls == POLLS_BEFORE_RECALL {
            self.endpoint.recall_rendezvous(OFFERS_PER_RECALL);
        } else if watch.polls.is_multiple_of(POLLS_PER_LOOK)
            && host::coarse_clock() >= watch.next_tick
        {
            self.tick();
        }
        self.watch.idle_polls
    }

    #[cold]
    fn tick(&mut self) {
        let now = Instant::now();
        let due = self.find_due(now);
        let mut scanned = self.running.count();
        if !due.is_empty() || self.running.count() == 0 {
            self.endpoint.recall_rendezvous(usize::MAX);
            let waits = self.check_awaited_peers(&due);
            scanned += waits.0.len();
            let mut probed = Probed::default();
            for &id in &due {
                if self.is_running(id) {
                    self.attend(id, waits.of(id), now, &mut probed);
                }
            }
            self.report_stalls(&due, &waits, now);
        }
        // The pause grows with the scan, which so takes a small share of the time at any size.
        self.watch.next_tick = host::coarse_clock() + TICK + TICK_PER_ENTRY * scanned as u32;
    }

    /// The operations that have stalled since they were last attended to, or have timed out.
    fn find_due(&mut self, now: Instant) -> Vec<OperationId> {
        let (next_check, next_probe) = (CHECK_INTERVAL, CHECK_INTERVAL);
        let fresh = Stall { since: now, next_check, next_probe, is_reported: false };
        let is_due = |id: &OperationId| {
            let operation = &mut self.operations[id.0 as usize];
            let stall = operation.stall.get_or_insert(fresh);
            let is_due = now - stall.since >= stall.next_check
                || operation.deadline.is_some_and(|end| now >= end);
            if is_due {
                stall.next_check = now - stall.since + CHECK_INTERVAL;
            }
            is_due
        };
        self.running.iter().filter(is_due).collect()
    }

    /// Fails what waits for a peer that has gone, and returns who waited for whom.
    fn check_awaited_peers(&mut self, due: &[OperationId]) -> Waits {
        let (mut waits, mut to_check) = (self.stream_waits(), Vec::new());
        for (peer, step) in self.endpoint.waits() {
            match step {
                Some(step) => waits.push((OperationId(step.task), peer)),
                // Replies that cannot leave belong to no operation, and must not wait for ever either.
                None => to_check.push(peer),
            }
        }
        waits.sort_by_key(|&(id, _)| id);
        waits.dedup();
        let waits = Waits(waits);
        to_check.extend(due.iter().flat_map(|&id| waits.of(id)).map(|&(_, peer)| peer));
        to_check.sort_unstable_by_key(|peer| peer.0);
        to_check.dedup();
        to_check.into_iter().for_each(|peer| self.endpoint.check(peer));
        // The streams are asked again, since a peer may have done its part and only then gone.
        for (id, peer) in self.stream_waits() {
            if let Some(cause) = self.endpoint.loss(peer).cloned() {
                self.on_failed(peer, self.operation(id).job.team_id, &cause);
            }
        }
        self.settle();
        waits
    }

    /// Times a stalled operation out or probes its peers, as its age demands.
    fn attend(&mut self, id: OperationId, awaited: &[Wait], now: Instant, probed: &mut Probed) {
        let operation = self.operation(id);
        let (slot, job) = (operation.team, &operation.job);
        if let (Some(timeout), true) =
            (operation.timeout, operation.deadline.is_some_and(|end| now >= end))
        {
            let message =
                format!("timed out after {timeout:?}: {}", self.describe_wait(id, awaited));
            let rank = awaited.first().map(|&(_, peer)| self.team(slot).roster.rank_of(peer));
            let error = match rank {
                Some(rank) => Error::at_rank(ErrorKind::TimedOut, rank, message),
                None => Error::new(ErrorKind::TimedOut, message),
            };
            return self.fail_team(slot, error);
        }
        let Some(stall) = operation.stall.filter(|it| now - it.since >= it.next_probe) else {
            return;
        };
        let (age, is_transfer) = (now - stall.since, job.call == TRANSFER_CALL);
        let key = Key { team: job.team_id, call: job.call, tag: 0 };
        let envelope = Envelope { key, signature: job.signature };
        let mut has_found_no_room = false;
        for &(_, peer) in awaited {
            // A probe makes its receiver take in all that came before it. So a sender that is
            // being held back probes late and for one call only, or nothing would hold it back.
            let may_probe = |first: Token| first.task == id.0 && age >= PROBE_INTERVAL;
            if !self.endpoint.held_back_send(peer).is_none_or(may_probe) {
                continue;
            }
            if probed.full.contains(&peer) {
                has_found_no_room = true;
            } else if (!is_transfer || probed.transfers.insert((key.team, peer)))
                && !self.endpoint.send_control(peer, Kind::Probe, envelope, &[])
            {
                probed.full.insert(peer);
                has_found_no_room = true;
            }
        }
        // A receive may be posted for hours, and its probes must not fill the way to its peer.
        // Nor may those of many calls: the later ones need their turn.
        let backs_off = is_transfer || self.running.count() > FEW_CALLS;
        let pause = if backs_off { age } else { age.min(PROBE_INTERVAL) };
        let is_deferred = has_found_no_room && awaited.iter().all(|it| probed.full.contains(&it.1));
        if !is_deferred {
            self.operation_mut(id).stall = Some(Stall { next_probe: age + pause, ..stall });
        }
    }

    /// Gives one warning for all the operations that have now waited too long. It gives none while
    /// calls of the same sort are still waiting for the same peers since an earlier one.
    fn report_stalls(&mut self, due: &[OperationId], waits: &Waits, now: Instant) {
        let stall_of = |id| self.operation(id).stall.filter(|_| self.is_running(id));
        let stalled: Vec<(Instant, OperationId)> = due
            .iter()
            .filter_map(|&id| Some((stall_of(id).filter(|it| !it.is_reported)?.since, id)))
            .filter(|&(since, _)| now - since >= self.watch.stall_time)
            .collect();
        if stalled.is_empty() {
            return;
        }
        let cause = |&(id, peer): &Wait| (peer, self.operation(id).job.call == TRANSFER_CALL);
        let reported = waits.0.iter().filter(|it| stall_of(it.0).is_some_and(|it| it.is_reported));
        let known: FxHashSet<_> = reported.map(cause).collect();
        let is_news = |id| {
            waits.of(id).is_empty() || waits.of(id).iter().any(|it| !known.contains(&cause(it)))
        };
        let news = stalled.iter().filter(|&&(_, id)| is_news(id));
        if let Some(&(since, id)) = news.min_by_key(|&&(since, _)| since) {
            let (age, wait) = ((now - since).as_secs_f64(), self.describe_wait(id, waits.of(id)));
            let others = match self.running.count() - 1 {
                0 => String::new(),
                others => format!(", with {others} more in flight"),
            };
            logging::defer!(Warn, "stalled for {age:.1} s: {wait}{others}");
        }
        for (_, id) in stalled {
            self.operation_mut(id).stall.iter_mut().for_each(|stall| stall.is_reported = true);
        }
    }

    fn describe_wait(&self, id: OperationId, awaited: &[Wait]) -> String {
        let operation = self.operation(id);
        let roster = &self.team(operation.team).roster;
        let mut ranks: Vec<usize> = awaited.iter().map(|&(_, peer)| roster.rank_of(peer)).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let named: Vec<String> = ranks.iter().take(RANKS_NAMED).map(usize::to_string).collect();
        let whom = match ranks.len() {
            0 => "its own device".to_owned(),
            1 => format!("rank {}", named[0]),
            2..=RANKS_NAMED => format!("ranks {}", named.join(", ")),
            all => format!("ranks {} and {} more", named.join(", "), all - RANKS_NAMED),
        };
        format!("rank {} waits for {whom} in {}", roster.rank, operation.job.signature)
    }
}
