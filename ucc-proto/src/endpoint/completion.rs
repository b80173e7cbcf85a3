//! What the endpoint reports to its caller.

use std::collections::VecDeque;

use ucc_base::Error;

use super::{Endpoint, Envelope};
use crate::signature::Signature;
use crate::transport::PeerId;

/// The caller's name for a send or receive. The endpoint only compares it and hands it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    /// The task that posted it.
    pub task: u32,
    /// The lane of the task's plan.
    pub lane: u32,
    /// The step of that lane.
    pub step: u32,
}

/// What has happened to the send or receive of a [`Token`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// A send from host memory is done with its buffer.
    Sent,
    /// A receive has all its bytes.
    Received,
    /// A message has matched an [`mprobe`](Endpoint::mprobe).
    Matched,
    /// The receiver of an external message has answered with a FIN.
    Accepted,
    /// It has answered with a CTS, and waits for [`send_fragment`](Endpoint::send_fragment).
    DataRequested,
    /// The answer of an [`mreply`](Endpoint::mreply) has left.
    Replied,
}

pub(super) type Done = (Token, Completion);

/// Something other than a completion that the caller must act on.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum ProtocolEvent {
    /// A message matched a receive whose signature differs.
    Mismatch { peer: PeerId, ours: Envelope, theirs: Signature },
    /// A receive has taken a shorter message, as its signature allows.
    Shortened { sent: usize, expected: usize },
    /// A message or probe came for which no receive is posted.
    Unexpected { peer: PeerId, envelope: Envelope, is_probe: bool },
    /// A peer says that the team has failed.
    Aborted { peer: PeerId, team: u64, report: Vec<u8> },
    /// A send or receive of the team cannot be finished.
    Failed { peer: PeerId, team: u64, error: Error },
}

#[derive(Default)]
pub(super) struct CompletionQueue {
    done: Vec<Done>,
    /// A peer's own report of a failure says more than its symptoms here, so these go first.
    aborts: VecDeque<ProtocolEvent>,
    events: VecDeque<ProtocolEvent>,
}

impl CompletionQueue {
    #[inline(always)]
    pub fn push(&mut self, done: Done) {
        self.done.push(done);
    }

    pub fn report(&mut self, event: ProtocolEvent) {
        let is_abort = matches!(event, ProtocolEvent::Aborted { .. });
        if is_abort { &mut self.aborts } else { &mut self.events }.push_back(event);
    }

    #[cold]
    pub fn fail(&mut self, peer: PeerId, team: u64, error: Error) {
        self.report(ProtocolEvent::Failed { peer, team, error });
    }
}

impl Endpoint {
    /// Takes a completion. They come in no particular order.
    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(Token, Completion)> {
        self.shared.completions.done.pop()
    }

    /// Drops the completions that `keep` refuses, such as those of a cancelled team.
    pub fn retain_completions(&mut self, mut keep: impl FnMut(Token) -> bool) {
        self.shared.completions.done.retain(|&(token, _)| keep(token));
    }

    /// Whether [`pop_event`](Self::pop_event) has one.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.shared.completions.aborts.len() + self.shared.completions.events.len() > 0
    }

    /// Takes the oldest abort, or else the oldest other event.
    pub fn pop_event(&mut self) -> Option<ProtocolEvent> {
        let CompletionQueue { aborts, events, .. } = &mut self.shared.completions;
        aborts.pop_front().or_else(|| events.pop_front())
    }

    /// Whether an abort of `team` is among the events.
    pub fn has_abort(&self, team: u64) -> bool {
        let mut aborts = self.shared.completions.aborts.iter();
        aborts.any(|it| matches!(it, ProtocolEvent::Aborted { team: of, .. } if *of == team))
    }

    /// Whether a peer is busy, or a completion or an event waits.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_busy() || !self.shared.completions.done.is_empty() || self.has_events()
    }
}
