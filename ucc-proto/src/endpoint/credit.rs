//! Bounds the memory that unexpected messages hold at their receiver.
//!
//! A sender spends credit on each eager message, a window at a time. As it opens a window it asks
//! for the next, so the answer is back before it is needed. A receiver that holds too much refuses,
//! and grants the window once it has caught up. Meanwhile the sender's messages go by rendezvous:
//! each leaves only its envelope at the receiver, and can be received in any order.

use super::wire::Head;
use super::{Channel, Endpoint, Envelope, Kind};
use crate::transport::{Caller, PeerId, Sent};

/// What an unexpected packet holds beside its payload, with the slack of its queue.
pub(super) const PACKET_OVERHEAD_BYTES: usize = 256;
/// A context divides this among its peers' windows.
const ALL_WINDOWS_BYTES: usize = 32 << 20;
const MIN_WINDOW_BYTES: usize = 256 << 10;
/// More than a transport has in flight, so that a sender does not wait for the answer.
const MAX_WINDOW_BYTES: usize = 4 << 20;
/// The most polls and packets that one look for credit takes.
const CATCH_UP_STEPS: usize = 64;

/// What a context may still send eagerly to one peer.
pub(super) struct Credit {
    /// The rest of the open window. The last message may overdraw it.
    bytes_left: isize,
    next_window: NextWindow,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NextWindow {
    Granted,
    Requested,
    Refused,
}

/// How a message that would be eager may leave.
#[derive(PartialEq, Eq)]
pub(super) enum Allowance {
    Eager,
    Rendezvous,
    /// The peer has yet to read what it was sent.
    NotYet,
}

/// The unexpected messages of a whole context.
#[derive(Default)]
pub(super) struct Backlog {
    pub bytes: usize,
    limit: usize,
    window_bytes: usize,
    /// The peers that wait for a window.
    refused: Vec<PeerId>,
}

impl Default for Credit {
    fn default() -> Self {
        Self { bytes_left: MIN_WINDOW_BYTES as isize, next_window: NextWindow::Granted }
    }
}

impl Credit {
    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.bytes_left <= 0
    }

    #[inline(always)]
    pub fn spend(&mut self, bytes: usize) {
        self.bytes_left -= (bytes + PACKET_OVERHEAD_BYTES) as isize;
    }
}

impl Backlog {
    pub fn new(limit: usize) -> Self {
        Self { limit, window_bytes: MAX_WINDOW_BYTES, ..Self::default() }
    }

    pub fn set_peer_count(&mut self, peers: usize) {
        self.window_bytes = (ALL_WINDOWS_BYTES / peers).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
    }

    /// A peer with few bytes here is not refused for the sake of the others' many.
    fn has_room_for(&self, peers_bytes: usize) -> bool {
        self.bytes < self.limit || peers_bytes < self.limit.min(MIN_WINDOW_BYTES)
    }
}

impl Endpoint {
    /// Grants the windows that were refused, where there is room by now.
    #[inline(always)]
    pub(super) fn grant_refused(&mut self) {
        if !self.shared.backlog.refused.is_empty() {
            self.review_refused();
        }
    }

    #[cold]
    fn review_refused(&mut self) {
        for index in (0..self.shared.backlog.refused.len()).rev() {
            let id = self.shared.backlog.refused[index];
            if self.shared.backlog.has_room_for(self.peers[id.0].unexpected.bytes()) {
                self.grant_window(id);
            }
        }
    }

    /// Grants the window that `id` was refused, room or not. Says whether there was one.
    pub fn grant_window(&mut self, id: PeerId) -> bool {
        let refused = &mut self.shared.backlog.refused;
        let Some(index) = refused.iter().position(|&peer| peer == id) else { return false };
        refused.swap_remove(index);
        self.channel(id).answer_credit(Kind::CreditGranted);
        self.activate_if_busy(id);
        true
    }

    /// Whether `id` has refused this context a window.
    pub fn has_refused_credit(&self, id: PeerId) -> bool {
        self.peers[id.0].credit.next_window == NextWindow::Refused
    }

    /// Looks for the window that a peer may have granted. A rank that only sends reads nothing else.
    #[cold]
    pub(super) fn look_for_credit(&mut self, id: PeerId) {
        let mut channel = self.channel(id);
        if channel.peer.credit.next_window != NextWindow::Granted {
            channel.catch_up();
            for _ in 0..CATCH_UP_STEPS {
                if channel.peer.credit.next_window == NextWindow::Granted || !channel.read_one() {
                    break;
                }
            }
            self.activate_if_busy(id);
        }
    }
}

impl Channel<'_> {
    #[inline(always)]
    pub(super) fn allowance(&mut self) -> Allowance {
        if self.peer.credit.is_spent() { self.renew_credit() } else { Allowance::Eager }
    }

    /// Opens the next window, if it has been granted.
    #[cold]
    fn renew_credit(&mut self) -> Allowance {
        match self.peer.credit.next_window {
            NextWindow::Requested => Allowance::NotYet,
            NextWindow::Refused => Allowance::Rendezvous,
            NextWindow::Granted => {
                let request = Head::new(Kind::CreditRequest, Envelope::about_team(0), 0, 0);
                match self.link.transport.send(self.id, &request.as_header(), &[], 0) {
                    Ok(Sent::NoRoom) => Allowance::NotYet,
                    // If it has failed, so will the message, which has a team to report that to.
                    _ => {
                        let bytes_left = self.shared.backlog.window_bytes as isize;
                        self.peer.credit =
                            Credit { bytes_left, next_window: NextWindow::Requested };
                        Allowance::Eager
                    }
                }
            }
        }
    }

    /// Acts on a request for credit, or on an answer.
    #[cold]
    pub(super) fn on_credit(&mut self, kind: Kind) {
        let backlog = &mut self.shared.backlog;
        match kind {
            Kind::CreditGranted => self.peer.credit.next_window = NextWindow::Granted,
            Kind::CreditRefused => self.peer.credit.next_window = NextWindow::Refused,
            _ if backlog.has_room_for(self.peer.unexpected.bytes()) => {
                self.answer_credit(Kind::CreditGranted)
            }
            _ => {
                backlog.refused.push(self.id);
                self.answer_credit(Kind::CreditRefused);
            }
        }
    }

    fn answer_credit(&mut self, answer: Kind) {
        if self.peer.lost.is_none() {
            // The peer may have exited, and writing to its socket would discard its unread packets.
            self.catch_up();
            self.queue_control(Head::new(answer, Envelope::about_team(0), 0, 0), &[], None);
        }
    }

    /// Lets a network's transport take in what has arrived. Any thread may get here.
    fn catch_up(&mut self) {
        if !self.link.is_near {
            let (transport, events) = (&mut self.link.transport, &mut self.shared.link_events);
            (0..CATCH_UP_STEPS)
                .take_while(|_| transport.progress_as(Caller::Proxy, events))
                .for_each(drop);
        }
    }
}
