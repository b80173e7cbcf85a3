//! The sending half of the protocol.

mod control;
mod external;

use control::Control;
pub use external::SendHandle;
use ucc_base::Error;
use ucc_base::keyed_queue::KeyedQueue;

use super::completion::Done;
use super::credit::Allowance;
use super::links::Path;
use super::wire::{Head, SHORT_ID};
use super::{Channel, Completion, Endpoint, Envelope, Kind, Token};
use crate::transport::{
    Choice, MIN_PACKET_BYTES, MemoryRange, PeerId, Protocol, RemoteKey, SendPattern, Sent,
};

/// What helps a link to choose how a message travels.
#[derive(Clone, Copy, Default)]
pub struct SendHints {
    /// 0, or the [version](Endpoint::new_version) of bytes that go to several peers.
    pub version: u64,
    /// What else the sender is doing.
    pub pattern: SendPattern,
}

/// A message that has not wholly left.
#[derive(Clone, Copy)]
struct PendingSend {
    /// The header of its next packet.
    head: Head,
    token: Token,
    key: Option<RemoteKey>,
    kind: PayloadKind,
    /// Whether it goes by rendezvous only for lack of credit.
    lacked_credit: bool,
    data: *const u8,
    bytes_left: usize,
    /// The length of the message, if the link carries it and this send is its end.
    carried: Option<usize>,
    version: u64,
    choice: Choice,
}

/// What the bytes of a [`PendingSend`] are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PayloadKind {
    /// The message, in host memory.
    Host,
    /// The message, in device memory that only the remote key can reach.
    Device,
    /// The caller's descriptor of the message, which goes in its RTS.
    Descriptor,
    /// A descriptor that may not leave yet.
    Withheld,
}

impl PendingSend {
    #[inline(always)]
    fn new(head: Head, token: Token, kind: PayloadKind, data: *const u8, bytes: usize) -> Self {
        let (key, carried) = (None, Some(bytes));
        Self {
            head,
            token,
            key,
            kind,
            lacked_credit: false,
            data,
            bytes_left: bytes,
            carried,
            version: 0,
            choice: 0,
        }
    }

    /// Goes on with fragments, after the next `bytes`.
    #[inline(always)]
    fn skip(&mut self, bytes: usize) {
        self.data = self.data.wrapping_add(bytes);
        self.bytes_left -= bytes;
        self.head = self.head.with_kind(Kind::Fragment);
    }
}

/// How far a send got.
enum Step {
    /// It stays at the head of the outbox.
    Blocked,
    /// It waits for the receiver's answer, or for the transport's flush.
    Parked,
    Finished(Done),
}

/// All that is on its way to one peer.
#[derive(Default)]
pub(super) struct Sends {
    last_message_id: u32,
    /// These overtake the outbox. Both keep the order within each team.
    control: KeyedQueue<u64, Control>,
    outbox: KeyedQueue<u64, PendingSend>,
    /// The sends whose RTS has left, by [`Head::message`].
    unanswered: KeyedQueue<(u64, u32), PendingSend>,
    /// For each external message that has had its CTS: how many bytes the receiver has read
    /// directly, and how many the caller has sent.
    requested: KeyedQueue<(u64, u32), (usize, usize)>,
    /// What completes once the transport has flushed its queue, with its team.
    flushing: Vec<(u64, Option<Done>)>,
}

impl Sends {
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !(self.outbox.is_empty() && self.control.is_empty() && self.flushing.is_empty())
    }

    /// Whether the transport has yet to take some packet.
    pub fn has_unsent(&self) -> bool {
        !(self.outbox.is_empty() && self.control.is_empty())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unanswered.is_empty() && !self.needs_flush()
    }

    /// Whether a send of `team` cannot end unless the peer does more.
    pub fn has_waiting(&mut self, team: u64) -> bool {
        self.outbox.range(team..=team).next().is_some()
            || self.unanswered.range(Head::messages_of(team)).next().is_some()
    }

    /// The team, token and tag of all that has yet to leave or to be answered.
    pub fn waits(&self) -> impl Iterator<Item = (u64, Option<Token>, Option<u32>)> {
        let sends = self.outbox.values().chain(self.unanswered.values());
        let control = self.control.values().map(|control| (control.head.team(), control.done));
        let others = control.chain(self.flushing.iter().copied());
        let others = others.map(|(team, done)| (team, done.map(|(token, _)| token), None));
        sends
            .map(|send| (send.head.team(), Some(send.token), Some(send.head.envelope.key.tag)))
            .chain(others)
    }

    fn new_message_id(&mut self) -> u32 {
        self.last_message_id = self.last_message_id.checked_add(1).unwrap_or(SHORT_ID + 1);
        self.last_message_id
    }
}

impl Endpoint {
    /// A new version for bytes that go to several peers, so that a transport may copy them once.
    #[inline]
    pub fn new_version(&mut self) -> u64 {
        self.last_version += 1;
        self.last_version
    }

    /// What [`new_version`](Self::new_version) last returned.
    #[inline]
    pub fn last_version(&self) -> u64 {
        self.last_version
    }

    /// Starts a send, and says whether it is finished. If not, [`Completion::Sent`] follows.
    ///
    /// # Safety
    /// `data` is host memory of that length, unchanged until the send is done or cancelled.
    #[inline(never)]
    pub unsafe fn send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        (data, bytes): (*const u8, usize),
        SendHints { version, pattern }: SendHints,
        token: Token,
    ) -> bool {
        if self.peers[to.0].credit.is_spent() && self.peers[to.0].sends.outbox.is_empty() {
            self.look_for_credit(to);
        }
        let mut channel = self.channel(to);
        let Channel { peer, link, .. } = &mut channel;
        let (Protocol { is_rendezvous, choice }, id) = match bytes > MIN_PACKET_BYTES {
            true => {
                (link.transport.protocol(to, data, bytes, pattern), peer.sends.new_message_id())
            }
            false => (Protocol::default(), SHORT_ID),
        };
        let head =
            Head::new(if is_rendezvous { Kind::Rts } else { Kind::Eager }, envelope, id, bytes);
        let mut send = PendingSend::new(head, token, PayloadKind::Host, data, bytes);
        (send.version, send.choice) = (version, choice);
        if is_rendezvous {
            let from = MemoryRange::on_host(data.cast_mut(), bytes);
            // SAFETY: the caller's contract. An answer or a cancellation ends the exposure.
            send.key = unsafe { link.transport.expose(to, from, choice) };
        }
        // Messages start in order, so that equal keys match in order.
        match if peer.sends.outbox.is_empty() { channel.advance(&mut send) } else { Step::Blocked }
        {
            Step::Finished(_) => return true,
            Step::Parked => {}
            Step::Blocked => channel.peer.sends.outbox.push(envelope.key.team, send),
        }
        self.activate(to);
        false
    }

    /// Sends as packets the messages that went by rendezvous for speed or lack of credit, and are
    /// still unread, among the first `most` to each peer.
    #[cold]
    pub fn recall_rendezvous(&mut self, most: usize) {
        let mut recallable = std::mem::take(&mut self.shared.recallable);
        for index in 0..self.active.len() {
            let mut channel = self.channel(self.active[index]);
            let sends = channel.peer.sends.unanswered.values().take(most);
            let sends = sends.filter(|it| it.key.is_some() || it.lacked_credit);
            recallable.extend(sends.map(|it| (it.head, it.key, it.bytes_left)));
            for (head, key, bytes) in recallable.drain(..) {
                // The packets may be unexpected, so they need credit.
                if channel.allowance() == Allowance::Eager
                    && key.is_none_or(|key| channel.link.transport.recall(&key))
                {
                    channel.peer.credit.spend(bytes);
                    channel.on_reply(&head.with_kind(Kind::Cts), 0);
                }
            }
        }
        self.shared.recallable = recallable;
    }

    /// The oldest send for which `peer` has no room, or has not answered a request for credit.
    pub fn held_back_send(&self, peer: PeerId) -> Option<Token> {
        let first = self.peers[peer.0].sends.outbox.values().next();
        first.filter(|send| send.kind != PayloadKind::Withheld).map(|send| send.token)
    }
}

impl Channel<'_> {
    /// Sends as much of one message as there is room for.
    #[inline(always)]
    fn advance(&mut self, send: &mut PendingSend) -> Step {
        if send.head.kind() == Kind::Eager {
            match self.allowance() {
                Allowance::Eager => {}
                Allowance::NotYet => return Step::Blocked,
                Allowance::Rendezvous => {
                    let id = self.peer.sends.new_message_id();
                    send.head = Head::new(Kind::Rts, send.head.envelope, id, send.bytes_left);
                    send.lacked_credit = true;
                }
            }
        }
        if send.head.kind() == Kind::Rts {
            return self.send_rts(send);
        }
        loop {
            // SAFETY: the contract of `Endpoint::send`.
            let rest = unsafe { bytes_at(send.data, send.bytes_left) };
            let (transport, header) = (&mut self.link.transport, send.head.as_header());
            let sent = transport.send_as(self.id, &header, rest, send.version, send.choice);
            let (taken, is_queued) = match sent {
                Ok(Sent::Taken(taken)) => (taken, false),
                Ok(Sent::Queued(taken)) => (taken, true),
                Ok(Sent::NoRoom) => return Step::Blocked,
                Err(error) => return self.fail_send(send, error),
            };
            if send.head.kind() == Kind::Eager {
                self.peer.credit.spend(send.bytes_left);
            }
            if taken < send.bytes_left {
                send.skip(taken);
                continue;
            }
            let done = self.finish_send(send);
            if !is_queued {
                return Step::Finished(done);
            }
            self.peer.sends.flushing.push((send.head.team(), Some(done)));
            return Step::Parked;
        }
    }

    #[inline(never)]
    fn send_rts(&mut self, send: &PendingSend) -> Step {
        let payload = match send.kind {
            PayloadKind::Withheld => return Step::Blocked,
            // SAFETY: the contract of `Endpoint::send_descriptor`.
            PayloadKind::Descriptor => unsafe { bytes_at(send.data, send.bytes_left) },
            _ => send.key.as_ref().map_or(&[][..], bytemuck::bytes_of),
        };
        match self.link.transport.send(self.id, &send.head.as_header(), payload, 0) {
            Ok(Sent::NoRoom) => Step::Blocked,
            Ok(_) => {
                self.peer.sends.unanswered.push(send.head.message(), *send);
                Step::Parked
            }
            Err(error) => self.fail_send(send, error),
        }
    }

    #[inline(always)]
    fn finish_send(&mut self, send: &PendingSend) -> Done {
        if let Some(bytes) = send.carried {
            self.link.traffic.count_sent(Path::General, bytes);
        }
        let is_host = send.kind == PayloadKind::Host;
        (send.token, if is_host { Completion::Sent } else { Completion::Accepted })
    }

    /// The send stays where it is until the caller cancels its team.
    #[cold]
    fn fail_send(&mut self, send: &PendingSend, error: Error) -> Step {
        self.shared.completions.fail(self.id, send.head.team(), error);
        Step::Blocked
    }

    /// Sends what has had to wait, and says whether anything left.
    #[inline(never)]
    pub fn flush(&mut self) -> bool {
        let mut moved = self.flush_control();
        while let Some(&mut mut send) = self.peer.sends.outbox.front_mut() {
            let bytes_before = send.bytes_left;
            match self.advance(&mut send) {
                Step::Finished(done) => self.shared.completions.push(done),
                Step::Parked => {}
                Step::Blocked => {
                    moved |= send.bytes_left != bytes_before;
                    self.peer.sends.outbox.front_mut().into_iter().for_each(|it| *it = send);
                    break;
                }
            }
            self.peer.sends.outbox.pop_front();
            moved = true;
        }
        let flushing = &mut self.peer.sends.flushing;
        if !flushing.is_empty() && self.link.transport.is_flushed(self.id) {
            flushing
                .drain(..)
                .filter_map(|it| it.1)
                .for_each(|it| self.shared.completions.push(it));
            moved = true;
        }
        moved
    }

    /// Acts on a FIN, or on the CTS of a receiver that has read `received` bytes directly.
    pub fn on_reply(&mut self, reply: &Head, received: usize) {
        // Without it, the send was cancelled.
        let Some(mut send) = self.peer.sends.unanswered.pop(reply.message()) else { return };
        if let Some(key) = send.key.take() {
            self.link.transport.unexpose(self.id, &key, reply.kind() == Kind::Cts);
        }
        if reply.kind() == Kind::Fin {
            let done = self.finish_send(&send);
            self.shared.completions.push(done);
        } else if send.kind == PayloadKind::Host {
            send.skip(received.min(send.bytes_left));
            self.peer.sends.outbox.push(send.head.team(), send);
            self.flush();
        } else {
            self.peer.sends.requested.push(reply.message(), (received, 0));
            self.shared.completions.push((send.token, Completion::DataRequested));
        }
    }

    /// Control packets still leave, since one of them may be the team's abort.
    pub fn cancel_sends(&mut self, team: u64) {
        let Sends { control, outbox, unanswered, requested, flushing, .. } = &mut self.peer.sends;
        let mut revoke = |send: &PendingSend| {
            send.key.iter().for_each(|key| self.link.transport.unexpose(self.id, key, true));
        };
        outbox.remove_range(team..=team, &mut revoke);
        unanswered.remove_range(Head::messages_of(team), &mut revoke);
        requested.remove_range(Head::messages_of(team), |_| {});
        control.range(team..=team).for_each(|control| control.done = None);
        flushing.iter_mut().filter(|(of, _)| *of == team).for_each(|(_, done)| *done = None);
    }
}

/// # Safety
/// `data` is readable for `bytes`, and may be null if that is 0.
#[inline]
pub(super) unsafe fn bytes_at<'a>(data: *const u8, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller's contract.
    if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, bytes) } }
}
