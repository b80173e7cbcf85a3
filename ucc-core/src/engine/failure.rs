//! The error path: an error fails its team, stops its I/O and reaches every rank.

use super::numbering::TRANSFER_CALL;
use super::{Engine, TeamSlot};
use crate::accelerator::TaskId;
use crate::call::validate::warn_of_longer_receive;
use crate::{Culprit, Error, ErrorKind, Result, logging};
use ucc_proto::endpoint::{Envelope, Kind, ProtocolEvent, SELF};
use ucc_proto::signature::Signature;
use ucc_proto::transport::{MIN_PACKET_BYTES, PeerId};

/// Up to this size every rank passes a failure on, so that it is known before that rank's exit is.
/// In larger teams, a rank passes it on when it is probed.
const LARGEST_RELAYING_TEAM: usize = 64;
const NO_RANK: u32 = u32::MAX;

impl Engine {
    #[inline(never)]
    pub(super) fn process_event(&mut self) {
        let Some(event) = self.endpoint.pop_event() else { return };
        match event {
            ProtocolEvent::Aborted { peer, team, report } => self.on_abort(peer, team, &report),
            ProtocolEvent::Unexpected { peer, envelope, is_probe } => {
                self.on_unexpected(peer, envelope, is_probe)
            }
            ProtocolEvent::Mismatch { peer, ours, theirs } => {
                if let Some(slot) = self.teams.find(ours.key.team) {
                    self.fail_team(slot, self.mismatch(slot, peer, ours, theirs));
                }
            }
            ProtocolEvent::Shortened { sent, expected } => warn_of_longer_receive(sent, expected),
            ProtocolEvent::Failed { peer, team, error } => self.on_failed(peer, team, &error),
        }
    }

    pub(super) fn on_failed(&mut self, peer: PeerId, team: u64, cause: &Error) {
        // The peer may have said why before it gave up.
        self.endpoint.drain(peer);
        let is_explained = self.endpoint.has_abort(team);
        if let Some(slot) =
            self.teams.find(team).filter(|&it| !is_explained && !self.teams.has_failed(it))
        {
            let error = self.loss_error(slot, peer, cause);
            self.fail_team(slot, error);
        }
    }

    fn on_abort(&mut self, peer: PeerId, team: u64, report: &[u8]) {
        let error = decode_report(report);
        match self.teams.find(team) {
            Some(slot) if self.teams[slot].members().peers.len() <= LARGEST_RELAYING_TEAM => {
                self.spread_failure(slot, error)
            }
            Some(slot) => self.stop_team(slot, error),
            None => {
                self.endpoint.drop_unexpected(team, peer);
                self.teams.mark_failed_early(team, error);
            }
        }
    }

    /// Compares a peer's call with this rank's call of the same number, if it has made one.
    fn on_unexpected(&mut self, peer: PeerId, theirs: Envelope, is_probe: bool) {
        let id = theirs.key.team;
        if let Some(failure) = self.teams.ending(id) {
            return self.reject(peer, id, failure, is_probe);
        }
        let Some(slot) = self.teams.find(id) else { return };
        let ours = self.teams[slot].calls().recall(theirs.key.call).or_else(|| {
            let running = is_probe.then(|| self.tasks.running_of_call(id, theirs.key.call))??;
            Some(self.tasks[running].job().signature())
        });
        if let Some(signature) = ours.filter(|ours| !ours.is_same_call(theirs.signature)) {
            let error =
                self.mismatch(slot, peer, Envelope { signature, ..theirs }, theirs.signature);
            self.fail_team(slot, error);
        }
    }

    /// Drops what a peer has sent for a team that has ended here. If it is waiting, it hears why.
    fn reject(&mut self, peer: PeerId, team: u64, failure: Option<Error>, is_waiting: bool) {
        self.endpoint.drop_unexpected(team, peer);
        if is_waiting {
            let kind = if failure.is_some() { Kind::Abort } else { Kind::TeamClosed };
            let report = failure.as_ref().map(encode_report).unwrap_or_default();
            self.endpoint.send_control(peer, kind, Envelope::about_team(team), &report);
        }
    }

    fn mismatch(&self, slot: TeamSlot, peer: PeerId, ours: Envelope, theirs: Signature) -> Error {
        let members = self.teams[slot].members();
        let (me, other) = (members.rank, members.rank_of(peer));
        let Envelope { key, signature: ours } = ours;
        let describe = |signature: Signature| {
            let algorithm = signature.algorithm().and_then(|id| self.selector.algorithm(id));
            match algorithm.filter(|_| ours.to_string() == theirs.to_string()) {
                Some(algorithm) => format!("{signature} by algorithm {}", algorithm.name),
                None => signature.to_string(),
            }
        };
        let (sent, expected) = (theirs.bytes, ours.bytes);
        let message = if ours.is_same_call(theirs) && ours.posting() != theirs.posting() {
            let (here, there) = (ours.posting(), theirs.posting());
            format!("rank {me} posted {ours} {here}, but rank {other} {there}")
        } else if key.call == TRANSFER_CALL {
            format!(
                "rank {other} sent {sent} bytes with tag {}, but rank {me} expected {expected}",
                key.tag
            )
        } else if ours == theirs {
            format!("ranks {me} and {other} cut {ours} into different pieces: their tuning differs")
        } else if ours.is_same_call(theirs) {
            format!("in {ours}, rank {other} sent {sent} bytes, but rank {me} expected {expected}")
        } else {
            let shortage =
                self.recorder.told_shortage(if ours == Signature::REFUSED { SELF } else { peer });
            let why =
                shortage.map(|it| format!(": a rank has run out of {it}")).unwrap_or_default();
            let (ours, theirs) = (describe(ours), describe(theirs));
            format!(
                "ranks disagree: rank {me} called {ours}, but rank {other} called {theirs}{why}"
            )
        };
        Error::at_rank(ErrorKind::Mismatch, other, message)
    }

    /// Fails a team here, and tells its other ranks.
    #[cold]
    pub fn fail_team(&mut self, slot: TeamSlot, error: Error) {
        if !self.teams.has_failed(slot) {
            self.spread_failure(slot, self.identify(slot, error));
        }
    }

    fn spread_failure(&mut self, slot: TeamSlot, error: Error) {
        if self.teams.has_failed(slot) {
            return;
        }
        let team = &self.teams[slot];
        let (envelope, report) = (Envelope::about_team(team.id()), encode_report(&error));
        for &peer in team.members().peers.iter().filter(|&&peer| peer != SELF) {
            self.endpoint.send_control(peer, Kind::Abort, envelope, &report);
        }
        self.stop_team(slot, error);
    }

    /// Fails a team of `peer` that this rank is not in.
    pub(super) fn abort_foreign_team(&mut self, peer: PeerId, team: u64, error: &Error) {
        if self.endpoint.route(peer).is_some() {
            self.endpoint.send_control(
                peer,
                Kind::Abort,
                Envelope::about_team(team),
                &encode_report(error),
            );
        }
    }

    /// Stops all I/O of a team, and only then ends its tasks.
    fn stop_team(&mut self, slot: TeamSlot, error: Error) {
        if !self.teams.mark_failed(slot, &error) {
            return;
        }
        let (id, members) = (self.teams[slot].id(), self.teams[slot].members());
        logging::defer!(Info, "rank {}: the team has failed: {error}", members.rank);
        if let Some(culprit) = error.culprit().map(Culprit::token) {
            (error.kind() == ErrorKind::TimedOut).then(|| self.recorder.set_held_up_by(culprit));
            self.recorder.tell_culprit(&members.peers, culprit);
        }
        members.peers.iter().for_each(|&peer| self.endpoint.cancel(id, peer));
        self.endpoint.retain_completions(|token| self.tasks[TaskId(token.task)].team() != slot);
        self.accelerator.iter().for_each(|accelerator| accelerator.on_failure(id, &error));
        for id in self.tasks.running_of_team(id) {
            if !self.tasks[id].is_offloaded() {
                self.finish(id, Err(error.clone()));
            }
        }
    }

    /// Fails every team that has a running task. Says whether any task is still on a device.
    pub fn fail_running(&mut self, error: &Error) -> bool {
        for team in Vec::from_iter(
            self.tasks.running().map(|id| self.tasks[id].job().call_envelope().key.team),
        ) {
            // A detached task may have been the last user of its team.
            if let Some(slot) = self.teams.find(team) {
                self.fail_team(slot, error.clone());
            }
        }
        self.tasks.running_count() > 0
    }

    /// Looks for what a rank that only sent cannot have noticed: a failure reported since, or a
    /// message of a call that this rank made differently.
    pub fn check_unmatched(&mut self, slot: TeamSlot) -> Result<()> {
        self.teams[slot].members().peers.iter().for_each(|&peer| self.endpoint.drain(peer));
        self.process_completions();
        self.compare_unexpected(slot);
        self.teams[slot].check()
    }

    /// Compares the messages that came before this rank had made, or refused, their calls.
    #[cold]
    pub(super) fn compare_unexpected(&mut self, slot: TeamSlot) {
        let team = &self.teams[slot];
        let (id, members) = (team.id(), team.members().clone());
        for &peer in &members.peers {
            for envelope in self.endpoint.unexpected(id, peer) {
                self.on_unexpected(peer, envelope, false);
            }
        }
    }
}

/// What precedes the culprit's host and the message in an abort.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ReportHeader {
    /// 0 without a culprit.
    token: u64,
    world_rank: u32,
    pid: u32,
    rank: u32,
    kind: u16,
    host_bytes: u16,
}

fn encode_report(error: &Error) -> Vec<u8> {
    let nobody = Culprit::new(0, 0, 0, String::new());
    let culprit = error.culprit().unwrap_or(&nobody);
    let header = ReportHeader {
        token: culprit.token(),
        world_rank: culprit.world_rank() as u32,
        pid: culprit.pid(),
        rank: error.rank().map_or(NO_RANK, |rank| rank as u32),
        kind: error.kind().number().into(),
        host_bytes: culprit.host().len() as u16,
    };
    let report = [bytemuck::bytes_of(&header), culprit.host().as_bytes()].concat();
    let message = shorten(error.to_string(), MIN_PACKET_BYTES.saturating_sub(report.len()));
    [report, message.into()].concat()
}

/// Cuts from the middle, since a message ends with its cause.
fn shorten(mut text: String, most: usize) -> String {
    const GAP: &str = " ... ";
    if text.len() > most {
        let kept = most.saturating_sub(GAP.len());
        let start = (0..=kept / 4).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
        let end = (text.len() - (kept - start)..).find(|&at| text.is_char_boundary(at));
        text.replace_range(start..end.expect("the end is a boundary"), GAP);
    }
    text
}

fn decode_report(report: &[u8]) -> Error {
    let parts = report.split_at_checked(size_of::<ReportHeader>()).and_then(|(header, rest)| {
        let header: ReportHeader = bytemuck::pod_read_unaligned(header);
        Some((header, rest.split_at_checked(header.host_bytes.into())?))
    });
    let Some((ReportHeader { token, world_rank, pid, rank, kind, .. }, (host, message))) = parts
    else {
        return Error::new(ErrorKind::Transport, "a peer reported a failure without its cause");
    };
    let (kind, message) = (ErrorKind::from_number(kind as u8), String::from_utf8_lossy(message));
    let culprit =
        Culprit::new(token, world_rank as usize, pid, String::from_utf8_lossy(host).into());
    let error = match rank {
        NO_RANK => Error::new(kind, message),
        rank => Error::at_rank(kind, rank as usize, message),
    };
    error.with_culprit((token != 0).then_some(culprit))
}
