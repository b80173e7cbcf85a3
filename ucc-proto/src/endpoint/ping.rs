//! Finds out whether anything is under way between two contexts. Ranks that wait for each other
//! are not in a deadlock while a message between them is only slow.
//!
//! Packets keep their order, so a pong says that all which either side sent before has arrived.

use super::wire::Head;
use super::{Channel, Endpoint, Envelope, Kind, Peer};
use crate::transport::PeerId;

/// Times are the caller's.
#[derive(Default)]
pub(super) struct Pings {
    /// When the one that has no answer yet was sent.
    open: Option<u64>,
    /// When the last one that found nothing under way was sent.
    quiet_at: Option<u64>,
}

impl Endpoint {
    /// Sends a ping, unless one is unanswered or `peer` has yet to take a message.
    #[cold]
    pub fn ping(&mut self, to: PeerId, now: u64) {
        let peer = &self.peers[to.0];
        if peer.pings.open.is_none()
            && peer.is_quiet()
            && self.send_control(to, Kind::Ping, Envelope::about_team(0), &[])
        {
            self.peers[to.0].pings.open = Some(now);
        }
    }

    /// The time of the last ping that found nothing under way, to `peer` or from it.
    pub fn quiet_at(&self, peer: PeerId) -> Option<u64> {
        self.peers[peer.0].pings.quiet_at
    }

    /// Reads from the peers of a user's transport, which need not pass on the alert of a ping.
    #[cold]
    pub fn answer_pings(&mut self) {
        for peer in (0..self.peers.len()).map(PeerId) {
            (!self.is_trusted(peer)).then(|| self.drain(peer));
        }
    }
}

impl Peer {
    fn is_quiet(&self) -> bool {
        !self.sends.has_unsent() && !self.posted.is_receiving()
    }
}

impl Channel<'_> {
    #[cold]
    pub(super) fn on_ping(&mut self, ping: &Head) {
        let is_quiet = self.peer.is_quiet();
        self.queue_control(ping.with_kind(Kind::Pong), &[is_quiet.into()], None);
    }

    #[cold]
    pub(super) fn on_pong(&mut self, is_quiet: bool) {
        let sent_at = self.peer.pings.open.take().filter(|_| is_quiet && self.peer.is_quiet());
        self.peer.pings.quiet_at = sent_at.or(self.peer.pings.quiet_at);
    }
}
