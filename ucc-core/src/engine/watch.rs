//! Watches waits that do not end: timeouts, dead peers, mismatched calls and stall reports.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::init::TRANSFER_CALL;
use super::{Engine, OperationId};
use crate::exchange::{Envelope, Key, Kind, Owner};
use crate::transport::PeerId;
use crate::{Error, ErrorKind, host, logging};

const TICK: Duration = Duration::from_millis(10);
/// How often the peers of a stalled wait are checked, and when they are first probed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 8;
const RANKS_NAMED: usize = 8;

pub(super) struct Watch {
    stall_time: Duration,
    polls: u32,
    idle_polls: u32,
    next_tick: Duration,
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
    pub(super) fn watch(&mut self, moved: bool) -> u32 {
        let watch = &mut self.watch;
        watch.polls = watch.polls.wrapping_add(1);
        watch.idle_polls = if moved { 0 } else { watch.idle_polls.saturating_add(1) };
        if watch.polls.is_multiple_of(POLLS_PER_LOOK) {
            let now = host::coarse_clock();
            if now >= watch.next_tick {
                watch.next_tick = now + TICK;
                self.tick();
            }
        }
        self.watch.idle_polls
    }

    #[cold]
    fn tick(&mut self) {
        let now = Instant::now();
        let mut due: BTreeMap<u32, Vec<PeerId>> = BTreeMap::new();
        for (index, operation) in self.operations.iter_mut().enumerate() {
            if !operation.is_running() {
                continue;
            }
            let (next_check, next_probe) = (CHECK_INTERVAL, CHECK_INTERVAL);
            let fresh = Stall { since: now, next_check, next_probe, is_reported: false };
            let stall = operation.stall.get_or_insert(fresh);
            if now - stall.since >= stall.next_check
                || operation.deadline.is_some_and(|end| now >= end)
            {
                stall.next_check = now - stall.since + CHECK_INTERVAL;
                due.insert(index as u32, Vec::new());
            }
        }
        if due.is_empty() && self.running > 0 {
            return;
        }
        let mut to_check = Vec::new();
        for (peer, step) in self.exchange.waits().chain(self.stream_waits()) {
            let awaited = step.and_then(|step| due.get_mut(&step.operation));
            // Replies that cannot leave belong to no operation, and must not wait for ever either.
            if (awaited.is_some() || step.is_none()) && to_check.last() != Some(&peer) {
                to_check.push(peer);
            }
            if let Some(awaited) = awaited.filter(|awaited| awaited.last() != Some(&peer)) {
                awaited.push(peer);
            }
        }
        to_check.into_iter().for_each(|peer| self.exchange.check(peer));
        self.settle();
        for (index, awaited) in due {
            if self.operations[index as usize].is_running() {
                self.attend(OperationId(index), &awaited, now);
            }
        }
    }

    /// Times a stalled operation out, reports it or probes its peers, as its age demands.
    fn attend(&mut self, id: OperationId, awaited: &[PeerId], now: Instant) {
        let operation = self.operation(id);
        let (slot, job) = (operation.team, &operation.job);
        if let (Some(timeout), true) =
            (operation.timeout, operation.deadline.is_some_and(|end| now >= end))
        {
            let message =
                format!("timed out after {timeout:?}: {}", self.describe_wait(id, awaited));
            let error = match awaited.first().map(|&peer| self.team(slot).roster.rank_of(peer)) {
                Some(rank) => Error::at_rank(ErrorKind::TimedOut, rank, message),
                None => Error::new(ErrorKind::TimedOut, message),
            };
            return self.fail_team(slot, error);
        }
        let Some(mut stall) = operation.stall else { return };
        let age = now - stall.since;
        if age >= self.watch.stall_time && !stall.is_reported {
            stall.is_reported = true;
            logging::defer!(
                Warn,
                "stalled for {:.1} s: {}",
                age.as_secs_f64(),
                self.describe_wait(id, awaited)
            );
        }
        if age >= stall.next_probe {
            // A receive may be posted for hours, and its probes must not fill the way to its peer.
            let is_transfer = job.call == TRANSFER_CALL;
            stall.next_probe = age + if is_transfer { age } else { age.min(PROBE_INTERVAL) };
            let tag = self.team(slot).uses_of(job.call);
            let key = Key { team: job.team_id, call: job.call, tag };
            let envelope = Envelope { key, signature: job.signature };
            for &peer in awaited {
                // A probe makes its receiver take in all that came before it. So a sender that is
                // being held back probes late and for one call only, or nothing would hold it back.
                let may_probe = |first: Owner| first.operation == id.0 && age >= PROBE_INTERVAL;
                if self.exchange.held_back_send(peer).is_none_or(may_probe) {
                    self.exchange.tell(peer, Kind::Probe, envelope, &[]);
                }
            }
        }
        self.operation_mut(id).stall = Some(stall);
    }

    fn describe_wait(&self, id: OperationId, awaited: &[PeerId]) -> String {
        let operation = self.operation(id);
        let roster = &self.team(operation.team).roster;
        let mut ranks: Vec<usize> = awaited.iter().map(|&peer| roster.rank_of(peer)).collect();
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
