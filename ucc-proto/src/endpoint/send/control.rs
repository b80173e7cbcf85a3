//! Packets that are not part of a message: answers, credit, probes, pings and aborts.

use super::Sends;
use crate::endpoint::completion::{CompletionQueue, Done};
use crate::endpoint::wire::Head;
use crate::endpoint::{Channel, Endpoint, Envelope, Kind};
use crate::transport::{MIN_PACKET_BYTES, PeerId, Sent};

pub(super) struct Control {
    pub head: Head,
    /// What completes once this has left, and no earlier: its rank may make no further call.
    pub done: Option<Done>,
    payload: Vec<u8>,
}

impl Sends {
    /// Completes what waits only for a control packet to leave, since the peer has gone.
    pub fn drop_control(&mut self, completions: &mut CompletionQueue) {
        let control = std::mem::take(&mut self.control);
        control.values().filter_map(|it| it.done).for_each(|done| completions.push(done));
        self.flushing.retain(|(_, done)| done.is_some());
    }
}

impl Endpoint {
    /// Sends a packet that `to` should read at once. Only an abort queues behind other control
    /// packets, and `false` means that this one was dropped.
    #[cold]
    pub fn send_control(
        &mut self,
        to: PeerId,
        kind: Kind,
        about: Envelope,
        payload: &[u8],
    ) -> bool {
        let mut channel = self.channel(to);
        if channel.peer.lost.is_some() {
            return false;
        }
        let has_room = kind == Kind::Abort || channel.peer.sends.control.is_empty();
        if has_room {
            let payload = &payload[..payload.len().min(MIN_PACKET_BYTES)];
            channel.queue_control(Head::new(kind, about, 0, 0), payload, None);
        }
        channel.link.transport.alert(to);
        self.activate(to);
        has_room
    }
}

impl Channel<'_> {
    pub fn queue_control(&mut self, head: Head, payload: &[u8], done: Option<Done>) {
        self.peer.sends.control.push(head.team(), Control { head, done, payload: payload.into() });
        self.flush_control();
    }

    /// Asks for the bytes of an RTS as packets, after the `received` that were read directly.
    pub fn send_cts(&mut self, rts: &Head, received: usize) {
        let offset = received.to_ne_bytes();
        self.queue_control(
            rts.with_kind(Kind::Cts),
            if received > 0 { &offset } else { &[] },
            None,
        );
    }

    pub(super) fn flush_control(&mut self) -> bool {
        let (Sends { control, flushing, .. }, mut moved) = (&mut self.peer.sends, false);
        while let Some(Control { head, done, payload }) = control.front_mut() {
            match (self.link.transport.send(self.id, &head.as_header(), payload, 0), *done) {
                (Ok(Sent::NoRoom), _) => break,
                (Ok(Sent::Queued(_)), done) => flushing.push((head.team(), done)),
                // If the peer is unreachable, whatever still needs it finds that out.
                (_, Some(done)) => self.shared.completions.push(done),
                (_, None) => {}
            }
            if matches!(head.kind(), Kind::Abort | Kind::Ping) {
                self.link.transport.alert(self.id);
            }
            control.pop_front();
            moved = true;
        }
        moved
    }
}
