//! Sends of external messages: those whose bytes are not in host memory.
//!
//! Each starts with an ordinary RTS, so its receive may be an ordinary one. The answer completes
//! the token as [`Accepted`](crate::endpoint::Completion::Accepted) or as
//! [`DataRequested`](crate::endpoint::Completion::DataRequested).

use super::{PayloadKind, PendingSend};
use crate::endpoint::wire::Head;
use crate::endpoint::{Channel, Endpoint, Envelope, Kind, Token};
use crate::transport::{MemoryRange, PeerId, RemoteKey};

/// An external message that is being sent.
#[derive(Clone, Copy)]
pub struct SendHandle {
    to: PeerId,
    head: Head,
    bytes: usize,
}

impl Endpoint {
    /// Sends an RTS with the caller's descriptor of the message. One that is not ready keeps its
    /// place in the order until [`mark_ready`](Self::mark_ready).
    ///
    /// # Safety
    /// `descriptor` stays in place until the answer, or until the team is cancelled.
    pub unsafe fn send_descriptor(
        &mut self,
        to: PeerId,
        message: (Envelope, usize),
        descriptor: &[u8],
        is_ready: bool,
        token: Token,
    ) -> SendHandle {
        assert_ne!(descriptor.len(), size_of::<RemoteKey>(), "it would be taken for a remote key");
        let handle = self.new_handle(to, message);
        let kind = if is_ready { PayloadKind::Descriptor } else { PayloadKind::Withheld };
        let send =
            PendingSend::new(handle.head, token, kind, descriptor.as_ptr(), descriptor.len());
        self.enqueue(to, PendingSend { carried: None, ..send });
        handle
    }

    /// Lets a descriptor leave that was not ready.
    pub fn mark_ready(&mut self, SendHandle { to, head, .. }: SendHandle) {
        let mut channel = self.channel(to);
        let is_it = |send: &&mut PendingSend| send.head.message() == head.message();
        if let Some(send) = channel.peer.sends.outbox.values_mut().find(is_it) {
            send.kind = PayloadKind::Descriptor;
        }
        channel.flush();
    }

    /// Sends an RTS for device memory, if the link can read that by itself.
    ///
    /// # Safety
    /// The bytes stay as they are until the answer, or until the team is cancelled.
    pub unsafe fn send_from_device(
        &mut self,
        to: PeerId,
        (envelope, bytes): (Envelope, usize),
        data: *const u8,
        token: Token,
    ) -> Option<SendHandle> {
        (!self.shared.device_pause.is_held()).then_some(())?;
        let link = &mut self.channel(to).link.transport;
        let from = MemoryRange { address: data.cast_mut(), bytes, is_on_device: true };
        // SAFETY: the caller's contract.
        let key = Some(link.reaches_devices().then(|| unsafe { link.expose(to, from, 0) })??);
        let handle = self.new_handle(to, (envelope, bytes));
        let send = PendingSend::new(handle.head, token, PayloadKind::Device, data, bytes);
        self.enqueue(to, PendingSend { key, ..send });
        Some(handle)
    }

    /// Takes device memory back from the links. Receivers that lack some of it ask for packets.
    pub(crate) fn revoke_device_keys(&mut self) {
        for index in 0..self.active.len() {
            let Channel { id, peer, link, .. } = self.channel(self.active[index]);
            let sends = peer.sends.outbox.values_mut().chain(peer.sends.unanswered.values_mut());
            let on_device = sends.filter(|send| send.kind == PayloadKind::Device);
            for key in on_device.filter_map(|send| send.key.take()) {
                link.transport.unexpose(id, &key, true);
            }
        }
    }

    /// Sends the next bytes of a message whose data is requested, and then completes as `Sent`.
    ///
    /// # Safety
    /// As for [`send`](Self::send). All fragments but the last are multiples of 64 bytes.
    pub unsafe fn send_fragment(
        &mut self,
        SendHandle { to, head, bytes: whole }: SendHandle,
        data: *const u8,
        bytes: usize,
        token: Token,
    ) {
        let requested = &mut self.peers[to.0].sends.requested;
        let (received, offset) = requested.pop(head.message()).unwrap_or_default();
        let is_last = offset + bytes >= whole;
        if !is_last {
            requested.push(head.message(), (received, offset + bytes));
        }
        let mut send = PendingSend::new(head, token, PayloadKind::Host, data, bytes);
        send.skip(received.saturating_sub(offset).min(bytes));
        self.enqueue(to, PendingSend { carried: is_last.then_some(whole), ..send });
    }

    fn new_handle(&mut self, to: PeerId, (envelope, bytes): (Envelope, usize)) -> SendHandle {
        let id = self.peers[to.0].sends.new_message_id();
        SendHandle { to, head: Head::new(Kind::Rts, envelope, id, bytes), bytes }
    }

    fn enqueue(&mut self, to: PeerId, send: PendingSend) {
        self.peers[to.0].sends.outbox.push(send.head.team(), send);
        self.channel(to).flush();
        self.activate(to);
    }
}
