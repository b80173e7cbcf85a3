//! Acts on waits that do not end: timeouts, dead peers, probes and stall reports.

use std::time::Instant;

use rustc_hash::FxHashSet;
use ucc_base::{Error, ErrorKind, host, logging};
use ucc_proto::endpoint::{Kind, Token};
use ucc_proto::transport::PeerId;

use super::Engine;
use super::numbering::TRANSFER_CALL;
use super::watchdog::{Due, PROBE_INTERVAL};
use crate::accelerator::TaskId;

/// With more calls than this in flight, their probes back off.
const FEW_CALLS: usize = 64;
/// Further rendezvous sends are recalled once their tasks have stalled.
const SENDS_PER_RECALL: usize = 64;
const RANKS_NAMED: usize = 8;

/// A task, and a peer that it waits for.
type Wait = (TaskId, PeerId);

/// One task's waits, among all that are sorted by task.
fn waits_of(waits: &[Wait], id: TaskId) -> &[Wait] {
    let rest = &waits[waits.partition_point(|wait| wait.0 < id)..];
    &rest[..rest.iter().take_while(|wait| wait.0 == id).count()]
}

/// The probes of one tick.
#[derive(Default)]
struct Probed {
    /// The teams and peers that a send or receive has probed. One probe stands for all of them.
    transfers: FxHashSet<(u64, PeerId)>,
    /// The peers that have no room for more.
    full: FxHashSet<PeerId>,
}

impl Engine {
    /// Tells the watchdog of a poll. Returns how many polls in a row have found nothing to do.
    #[inline]
    pub fn end_poll(&mut self, moved: bool) -> u32 {
        match self.watchdog.note_poll(moved, host::coarse_clock) {
            Some(Due::Recall) => self.endpoint.recall_rendezvous(SENDS_PER_RECALL),
            Some(Due::Tick) => self.tick(),
            None => {}
        }
        self.watchdog.idle_polls()
    }

    #[cold]
    fn tick(&mut self) {
        let now = Instant::now();
        let due = self.tasks.select_running(|task| task.timer_mut().is_due(now));
        let mut scanned = self.tasks.running_count();
        if !due.is_empty() || scanned == 0 {
            self.endpoint.recall_rendezvous(usize::MAX);
            let (waits, mut probed) = (self.check_awaited_peers(&due), Probed::default());
            scanned += waits.len();
            for &id in &due {
                if self.tasks[id].is_running() {
                    self.handle_stall(id, waits_of(&waits, id), now, &mut probed);
                }
            }
            self.report_stalls(&due, &waits, now);
        }
        self.watchdog.end_tick(host::coarse_clock(), now.elapsed(), scanned);
    }

    /// Fails what waits for a peer that has gone, and returns all waits, sorted by task.
    fn check_awaited_peers(&mut self, due: &[TaskId]) -> Vec<Wait> {
        let (mut waits, mut to_check) = (self.stream_waits(), Vec::new());
        for (peer, token) in self.endpoint.waits() {
            match token {
                Some(token) => waits.push((TaskId(token.task), peer)),
                // Replies that cannot leave belong to no task, and must not wait for ever either.
                None => to_check.push(peer),
            }
        }
        waits.sort_by_key(|&(id, _)| id);
        waits.dedup();
        to_check.extend(due.iter().flat_map(|&id| waits_of(&waits, id)).map(|&(_, peer)| peer));
        to_check.sort_unstable_by_key(|peer| peer.0);
        to_check.dedup();
        to_check.into_iter().for_each(|peer| self.endpoint.check(peer));
        // The streams are asked again, since a peer may have done its part and only then gone.
        for (id, peer) in self.stream_waits() {
            if let Some(cause) = self.endpoint.loss(peer).cloned() {
                self.on_failed(peer, self.tasks[id].job().call_envelope().key.team, &cause);
            }
        }
        self.process_completions();
        waits
    }

    /// Times a stalled task out, or probes its peers if that is due.
    fn handle_stall(&mut self, id: TaskId, awaited: &[Wait], now: Instant, probed: &mut Probed) {
        let task = &self.tasks[id];
        if let Some(timeout) = task.timer().expired(now) {
            let message =
                format!("timed out after {timeout:?}: {}", self.describe_wait(id, awaited));
            let error = match awaited.first().map(|it| self.members_of(id).rank_of(it.1)) {
                Some(rank) => Error::at_rank(ErrorKind::TimedOut, rank, message),
                None => Error::new(ErrorKind::TimedOut, message),
            };
            return self.fail_team(task.team(), error);
        }
        if task.timer().is_blocked(now) {
            // The peer may be in a blocking send that comes before the message which is awaited.
            for &(_, peer) in awaited {
                if self.endpoint.grant_window(peer)
                    && !std::mem::replace(&mut self.has_passed_limit, true)
                {
                    let wait = self.describe_wait(id, &[(id, peer)]);
                    logging::defer!(
                        Warn,
                        "{wait}, and now keeps more than UCC_UNEXPECTED_MAX of that rank's earlier messages"
                    );
                }
            }
        }
        let Some(age) = task.timer().probe_age(now) else { return };
        let (envelope, is_transfer) =
            (task.job().call_envelope(), task.job().call_envelope().key.call == TRANSFER_CALL);
        let mut has_found_no_room = false;
        for &(_, peer) in awaited {
            // A probe makes its receiver take in all that came before it, which would defeat flow
            // control. So a sender that is out of credit probes late, and for one call only.
            let may_probe = |first: Token| first.task == id.0 && age >= PROBE_INTERVAL;
            if !self.endpoint.held_back_send(peer).is_none_or(may_probe) {
                continue;
            }
            if probed.full.contains(&peer)
                || (!is_transfer || probed.transfers.insert((envelope.key.team, peer)))
                    && !self.endpoint.send_control(peer, Kind::Probe, envelope, &[])
            {
                probed.full.insert(peer);
                has_found_no_room = true;
            }
        }
        // A receive may be posted for hours, and its probes must not fill its peer's queue. Nor
        // may those of many calls, or the later ones would never get to probe.
        let backs_off = is_transfer || self.tasks.running_count() > FEW_CALLS;
        if !(has_found_no_room && awaited.iter().all(|it| probed.full.contains(&it.1))) {
            self.tasks[id].timer_mut().note_probe(age, backs_off);
        }
    }

    /// Gives one warning for all the tasks that have now waited too long. It gives none if calls of
    /// the same kind still wait for the same peers since an earlier warning.
    fn report_stalls(&mut self, due: &[TaskId], waits: &[Wait], now: Instant) {
        let timer = |id| Some(self.tasks[id].timer()).filter(|_| self.tasks[id].is_running());
        let with_age = |&id: &TaskId| Some((self.watchdog.unreported_age(timer(id)?, now)?, id));
        let stalled = Vec::from_iter(due.iter().filter_map(with_age));
        if stalled.is_empty() {
            return;
        }
        let cause = |&(id, peer): &Wait| {
            (peer, self.tasks[id].job().call_envelope().key.call == TRANSFER_CALL)
        };
        let reported = waits.iter().filter(|it| timer(it.0).is_some_and(|it| it.is_reported()));
        let known: FxHashSet<_> = reported.map(cause).collect();
        let is_new =
            |own: &[Wait]| own.is_empty() || own.iter().any(|it| !known.contains(&cause(it)));
        let new = stalled.iter().filter(|&&(_, id)| is_new(waits_of(waits, id)));
        if let Some(&(age, id)) = new.min_by_key(|&&(age, _)| std::cmp::Reverse(age)) {
            let (age, wait) = (age.as_secs_f64(), self.describe_wait(id, waits_of(waits, id)));
            let others = match self.tasks.running_count() - 1 {
                0 => String::new(),
                others => format!(", with {others} more in flight"),
            };
            logging::defer!(Warn, "stalled for {age:.1} s: {wait}{others}");
        }
        stalled.into_iter().for_each(|(_, id)| self.tasks[id].timer_mut().note_report());
    }

    fn describe_wait(&self, id: TaskId, awaited: &[Wait]) -> String {
        let members = self.members_of(id);
        let mut ranks = Vec::from_iter(awaited.iter().map(|&(_, peer)| members.rank_of(peer)));
        ranks.sort_unstable();
        ranks.dedup();
        let named: Vec<String> = ranks.iter().take(RANKS_NAMED).map(usize::to_string).collect();
        let whom = match ranks.len() {
            0 => "its own device".to_owned(),
            1 => format!("rank {}", named[0]),
            2..=RANKS_NAMED => format!("ranks {}", named.join(", ")),
            all => format!("ranks {} and {} more", named.join(", "), all - RANKS_NAMED),
        };
        let cause = match awaited.iter().any(|&(_, peer)| self.endpoint.has_refused_credit(peer)) {
            true => " (the receiver holds UCC_UNEXPECTED_MAX of messages that it has not received)",
            false => "",
        };
        format!(
            "rank {} waits for {whom} in {}{cause}",
            members.rank,
            self.tasks[id].job().signature()
        )
    }
}
