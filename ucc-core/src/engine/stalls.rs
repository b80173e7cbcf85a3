//! Acts on waits that do not end: timeouts, dead peers and probes.

use std::time::Instant;

use rustc_hash::FxHashSet;
use ucc_base::{host, logging};
use ucc_proto::endpoint::{Kind, Token};
use ucc_proto::transport::PeerId;
use ucc_status::system;

use super::Engine;
use super::numbering::TRANSFER_CALL;
use super::reports::{PeerWait, waits_of};
use super::watchdog::{Attention, Due, PING_INTERVAL, PROBE_INTERVAL};
use crate::accelerator::TaskId;

/// With more calls than this in flight, their probes back off.
const FEW_CALLS: usize = 64;
const IDLE_POLLS_OF_A_STALL: u32 = 8;
/// Further rendezvous sends are recalled once their tasks have stalled.
const SENDS_PER_RECALL: usize = 64;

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
        let due = self.watchdog.note_poll(moved, host::coarse_clock);
        if self.spell.changes_at(self.watchdog.idle_polls()) {
            self.change_spell(self.watchdog.idle_polls());
        }
        match due {
            Some(Due::Recall) => self.endpoint.recall_rendezvous(SENDS_PER_RECALL),
            Some(Due::Tick) => self.tick(),
            None => {}
        }
        self.watchdog.idle_polls()
    }

    #[cold]
    fn tick(&mut self) {
        let now = Instant::now();
        self.spell.lap(now, &mut self.recorder);
        let (attention, mut has_stalled) = (self.pace.note_tick(now, self.watchdog.polls()), false);
        let mut has_blocked = false;
        let due = self.tasks.select_running(|task| {
            let is_blocked = attention == Attention::Spinning
                || attention == Attention::Present && task.is_blocked();
            let timer = task.timer_mut();
            let is_due = timer.is_due(now);
            timer.note_blocked(is_blocked, now);
            has_stalled |= !timer.stalled_for(now).is_zero();
            has_blocked |= is_blocked;
            is_due
        });
        self.recorder.note_poll(has_blocked);
        // A receive may stand beside a loop of short calls.
        self.watchdog
            .set_stalled(has_stalled && self.watchdog.idle_polls() >= IDLE_POLLS_OF_A_STALL);
        if !due.is_empty() {
            self.show_waits(now);
        } else if !has_stalled && !self.shown.is_empty() {
            self.hide_waits();
        }
        let mut scanned = self.tasks.running_count();
        if !due.is_empty() || scanned == 0 {
            self.endpoint.recall_rendezvous(usize::MAX);
            let (waits, mut probed) = (self.check_awaited_peers(&due), Probed::default());
            scanned += waits.len();
            self.inquire(&due, &waits, now);
            for &id in &due {
                if self.tasks[id].is_running() {
                    self.handle_stall(id, waits_of(&waits, id), now, &mut probed);
                }
            }
            self.ping_awaited_peers(&waits, now);
            // A job that hangs is usually killed.
            self.profile.iter().filter(|_| !due.is_empty()).for_each(|profile| profile.flush());
        }
        self.watchdog.end_tick(host::coarse_clock(), now.elapsed(), scanned);
    }

    /// Fails what waits for a peer that has gone, and returns all waits, sorted by task.
    fn check_awaited_peers(&mut self, due: &[TaskId]) -> Vec<PeerWait> {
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

    /// Asks the peers of the tasks that could be part of a deadlock whether a message is under way.
    fn ping_awaited_peers(&mut self, waits: &[PeerWait], now: Instant) {
        let may_deadlock = |id: TaskId| {
            let task = &self.tasks[id];
            let age = task.timer().waited_for(task.only_receives(), now);
            task.is_running() && age.is_some_and(|age| age >= PING_INTERVAL)
        };
        if waits.iter().any(|wait| may_deadlock(wait.0)) && self.watchdog.take_pings(now) {
            let peers = waits.iter().filter(|wait| may_deadlock(wait.0)).map(|wait| wait.1);
            for peer in FxHashSet::from_iter(peers) {
                self.endpoint.ping(peer, system::clock());
            }
            self.endpoint.answer_pings();
            self.process_completions();
        }
    }

    /// Times a stalled task out, or probes its peers if that is due.
    fn handle_stall(
        &mut self,
        id: TaskId,
        awaited: &[PeerWait],
        now: Instant,
        probed: &mut Probed,
    ) {
        let task = &self.tasks[id];
        if let Some(error) = self.timeout_error(id, awaited, now) {
            return self.fail_team(task.team(), error);
        }
        if task.timer().is_blocked(now) {
            // The peer may be in a blocking send that comes before the message which is awaited.
            for &(_, peer) in awaited {
                if self.endpoint.grant_window(peer)
                    && !std::mem::replace(&mut self.has_passed_limit, true)
                {
                    let wait =
                        self.describe_wait(id, &[(id, peer)], &self.list_waits(&[id], now)[0][0]);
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
}
