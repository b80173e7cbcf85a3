//! Says who a failed peer is, and whether it only lacks descriptors or memory.

use ucc_base::{Error, ErrorKind, descriptors};
use ucc_proto::endpoint::SELF;
use ucc_proto::transport::PeerId;
use ucc_status::Shortage;

use super::{Engine, TeamSlot};

impl Engine {
    /// The team's error for a peer that the endpoint has lost, or has failed to talk to.
    pub(super) fn loss_error(&mut self, slot: TeamSlot, peer: PeerId, cause: &Error) -> Error {
        let members = self.teams[slot].members();
        let rank = members.rank_of(peer);
        // A connection that cannot be made looks the same at both ends, whichever is at fault.
        let needs_connection = !self.endpoint.is_near(peer);
        if needs_connection && let Some(limit) = descriptors::exhausted() {
            let (own, shortage) = (members.rank, Shortage::Descriptors(limit));
            self.recorder.tell(&members.peers, shortage);
            let message =
                format!("rank {own} has run out of {shortage}, and so has lost rank {rank}");
            return Error::at_rank(ErrorKind::NoResource, own, message);
        }
        let shortage = (self.recorder.told_shortage(peer))
            .or_else(|| needs_connection.then(|| self.recorder.ask_shortage(peer))?)
            .or_else(|| self.recorder.told_shortage(peer));
        let (kind, message) = match (shortage, cause.kind()) {
            (Some(Shortage::Memory), kind) => {
                (kind, format!("rank {rank} has run out of memory: {cause}"))
            }
            (Some(shortage), _) => {
                (ErrorKind::NoResource, format!("rank {rank} has run out of {shortage}"))
            }
            (None, kind @ ErrorKind::PeerLost) if self.recorder.may_be_killed_for_memory(peer) => {
                let why = "and the kernel has just killed one there for that reason";
                (kind, format!("rank {rank} has probably run out of memory: {cause}, {why}"))
            }
            (None, kind @ ErrorKind::PeerLost) => (kind, format!("rank {rank} is gone: {cause}")),
            (None, kind) => (kind, format!("the exchange with rank {rank} failed: {cause}")),
        };
        Error::at_rank(kind, rank, message)
    }

    /// Gives an error that names a rank of the team that rank's identity. The message gets it too
    /// if the rank is lost, or has another number in the world.
    pub(super) fn identify(&self, slot: TeamSlot, error: Error) -> Error {
        let is_named = matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Deadlock);
        let (members, rank) = (self.teams[slot].members(), error.rank().filter(|_| !is_named));
        let card_of = |rank: usize| self.recorder.card(*members.peers.get(rank)?);
        let Some((rank, card)) =
            rank.zip(rank.and_then(card_of)).filter(|_| error.culprit().is_none())
        else {
            return error;
        };
        let mut message = error.to_string();
        if error.kind() == ErrorKind::PeerLost || card.rank as usize != rank {
            message += &format!("; rank {rank} is {card}");
        }
        let own = self.recorder.name(SELF).1 as usize;
        let is_mismatch = error.kind() == ErrorKind::Mismatch;
        if is_mismatch && own != members.rank {
            message += &format!("; rank {} is world rank {own}", members.rank);
        }
        // A rank that leaves on an error is not the cause of that.
        let first = self.recorder.told_culprit(members.peers[rank]);
        let first = first.filter(|_| error.kind() == ErrorKind::PeerLost);
        if let Some(first) = first {
            message += &format!("; another of its teams had just failed because of {first}");
        }
        // Of two ranks that differ, either may be the one that is wrong.
        let culprit = (!is_mismatch).then(|| first.unwrap_or(card).culprit());
        Error::at_rank(error.kind(), rank, message).with_culprit(culprit)
    }
}
