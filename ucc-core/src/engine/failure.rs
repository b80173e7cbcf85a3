//! The error path: an error fails its team, stops its I/O and reaches every rank.

use super::numbering::TRANSFER_CALL;

use super::{Engine, TeamSlot};
use crate::endpoint::{Envelope, Kind, ProtocolEvent, SELF};
use crate::signature::Signature;
use crate::transport::PeerId;
use crate::{Error, ErrorKind, Result, logging};

const EARLY_FAILURES: usize = 256;
/// Up to this size every rank passes a failure on, so that it is known before that rank's exit is.
/// In larger teams, a rank passes it on when it is probed.
const LARGEST_RELAYING_TEAM: usize = 64;
const NO_RANK: u32 = u32::MAX;

impl Engine {
    #[inline(never)]
    pub(super) fn handle_notices(&mut self) {
        let Some(notice) = self.endpoint.pop_event() else { return };
        match notice {
            ProtocolEvent::Aborted { peer, team, report } => self.on_poison(peer, team, &report),
            ProtocolEvent::Unexpected { peer, envelope, is_probe } => {
                self.on_unclaimed(peer, envelope, is_probe)
            }
            ProtocolEvent::Mismatch { peer, ours, theirs } => {
                if let Some(&slot) = self.teams_by_id.get(&ours.key.team) {
                    self.fail_team(slot, self.mismatch(slot, peer, ours, theirs));
                }
            }
            ProtocolEvent::Failed { peer, team, error } => self.on_failed(peer, team, &error),
        }
    }

    pub(super) fn on_failed(&mut self, peer: PeerId, team: u64, cause: &Error) {
        // The peer may have said why before it gave up.
        self.endpoint.drain(peer);
        let is_explained = self.endpoint.has_abort(team);
        if let (false, Some(&slot)) = (is_explained, self.teams_by_id.get(&team)) {
            let rank = self.team(slot).roster.rank_of(peer);
            let message = match cause.kind() {
                ErrorKind::PeerLost => format!("rank {rank} is gone: {cause}"),
                _ => format!("the exchange with rank {rank} failed: {cause}"),
            };
            self.fail_team(slot, Error::at_rank(cause.kind(), rank, message));
        }
    }

    fn on_poison(&mut self, peer: PeerId, team: u64, report: &[u8]) {
        let error = decode_report(report);
        match self.teams_by_id.get(&team) {
            Some(&slot) if self.team(slot).roster.peers.len() <= LARGEST_RELAYING_TEAM => {
                self.fail_team(slot, error)
            }
            Some(&slot) => self.stop_team(slot, error),
            None => {
                self.endpoint.drop_unexpected(team, peer);
                if self.closed_teams.iter().any(|closed| closed.0 == team)
                    || self.early_failures.iter().any(|failed| failed.0 == team)
                {
                    return;
                }
                if self.early_failures.len() == EARLY_FAILURES {
                    self.early_failures.pop_front();
                }
                self.early_failures.push_back((team, error));
            }
        }
    }

    /// Compares a peer's call with this rank's call of the same number, if it has made one.
    fn on_unclaimed(&mut self, peer: PeerId, theirs: Envelope, is_probe: bool) {
        let id = theirs.key.team;
        let Some(&slot) = self.teams_by_id.get(&id) else {
            if let Some((_, failure)) = self.closed_teams.iter().rfind(|closed| closed.0 == id) {
                self.turn_away(peer, id, failure.clone(), is_probe);
            }
            return;
        };
        let team = self.team(slot);
        if team.failure.is_some() {
            return self.turn_away(peer, id, team.failure.clone(), is_probe);
        }
        let ours = team.calls.recall(theirs.key.call).or_else(|| {
            let running = is_probe.then(|| self.running.of_call(id, theirs.key.call))??;
            Some(self.operation(running).job.signature)
        });
        if let Some(signature) = ours.filter(|ours| !ours.is_same_call(theirs.signature)) {
            let error =
                self.mismatch(slot, peer, Envelope { signature, ..theirs }, theirs.signature);
            self.fail_team(slot, error);
        }
    }

    /// Drops what a peer has sent for a team that has ended here. If it is waiting, it hears why.
    fn turn_away(&mut self, peer: PeerId, team: u64, failure: Option<Error>, is_waiting: bool) {
        self.endpoint.drop_unexpected(team, peer);
        if is_waiting {
            let kind = if failure.is_some() { Kind::Abort } else { Kind::TeamClosed };
            let report = failure.as_ref().map(encode_report).unwrap_or_default();
            self.endpoint.send_control(peer, kind, Envelope::about_team(team), &report);
        }
    }

    fn mismatch(&self, slot: TeamSlot, peer: PeerId, ours: Envelope, theirs: Signature) -> Error {
        let roster = &self.team(slot).roster;
        let (me, other) = (roster.rank, roster.rank_of(peer));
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
            let (ours, theirs) = (describe(ours), describe(theirs));
            format!("ranks disagree: rank {me} called {ours}, but rank {other} called {theirs}")
        };
        Error::at_rank(ErrorKind::Mismatch, other, message)
    }

    /// Fails a team here, and tells its other ranks.
    #[cold]
    pub fn fail_team(&mut self, slot: TeamSlot, error: Error) {
        let team = self.team(slot);
        if team.failure.is_some() {
            return;
        }
        let (envelope, report) = (Envelope::about_team(team.id), encode_report(&error));
        for &peer in team.roster.clone().peers.iter().filter(|&&peer| peer != SELF) {
            self.endpoint.send_control(peer, Kind::Abort, envelope, &report);
        }
        self.stop_team(slot, error);
    }

    /// Stops all I/O of a team, and only then ends its operations.
    fn stop_team(&mut self, slot: TeamSlot, error: Error) {
        let team = self.team_mut(slot);
        if team.failure.is_some() {
            return;
        }
        team.failure = Some(error.clone());
        let (id, roster) = (team.id, team.roster.clone());
        self.failed_teams += 1;
        logging::defer!(Info, "rank {}: the team has failed: {error}", roster.rank);
        roster.peers.iter().for_each(|&peer| self.endpoint.cancel(id, peer));
        let operations = &self.operations;
        self.endpoint.retain_completions(|step| operations[step.task as usize].team != slot);
        self.accelerator.iter().for_each(|accelerator| accelerator.on_failure(id, &error));
        for id in self.running.of_team(id) {
            if !self.operation(id).is_offloaded {
                self.finish(id, Err(error.clone()));
            }
        }
    }

    /// Fails every team that has a running operation. Says whether any is still on a device.
    pub fn fail_running(&mut self, error: &Error) -> bool {
        for slot in Vec::from_iter(self.running.iter().map(|id| self.team_of(id))) {
            // An abandoned operation may have been the last user of its team.
            if self.teams[slot.0].is_some() {
                self.fail_team(slot, error.clone());
            }
        }
        self.running.count() > 0
    }

    /// Looks for what a rank that only sent cannot have noticed: a failure reported since, or a
    /// message of a call that this rank made differently.
    pub fn audit_team(&mut self, slot: TeamSlot) -> Result<()> {
        let team = self.team(slot);
        let (id, roster) = (team.id, team.roster.clone());
        roster.peers.iter().for_each(|&peer| self.endpoint.drain(peer));
        self.settle();
        for &peer in &roster.peers {
            for envelope in self.endpoint.unexpected(id, peer) {
                self.on_unclaimed(peer, envelope, false);
            }
        }
        self.team_failure(slot).map_or(Ok(()), Err)
    }
}

/// The kind (1 byte), the rank at fault (4) and the message.
fn encode_report(error: &Error) -> Vec<u8> {
    let rank = error.rank().map_or(NO_RANK, |rank| rank as u32);
    [&[error.kind().number()][..], &rank.to_le_bytes(), error.to_string().as_bytes()].concat()
}

fn decode_report(report: &[u8]) -> Error {
    let Some((&[kind, rank @ ..], message)) = report.split_first_chunk::<5>() else {
        return Error::new(ErrorKind::Transport, "a peer reported a failure without its cause");
    };
    let (kind, message) = (ErrorKind::from_number(kind), String::from_utf8_lossy(message));
    match u32::from_le_bytes(rank) {
        NO_RANK => Error::new(kind, message),
        rank => Error::at_rank(kind, rank as usize, message),
    }
}
