//! Receives whose caller chooses where the bytes go only after a message has matched, as with
//! `MPI_Mprobe`. The message may be an external or an ordinary one.

use super::{NextAction, PostedRecv};
use crate::endpoint::wire::Head;
use crate::endpoint::{Completion, Endpoint, Envelope, Kind, Shared, Sink, Token};
use crate::transport::PeerId;

impl Endpoint {
    /// Posts a receive that completes as [`Completion::Matched`], and then waits for
    /// [`mrecv`](Self::mrecv), [`mreply`](Self::mreply) or [`get_to_device`](Self::get_to_device).
    /// No other receive from this peer may have its token.
    pub fn mprobe(&mut self, from: PeerId, envelope: Envelope, bytes: usize, token: Token) {
        self.post(from, PostedRecv::new(envelope, token, None, bytes));
    }

    /// What came in the RTS that a probe has matched. It is empty for an eager message. See
    /// [`is_trusted`](Self::is_trusted) before using an address in it.
    pub fn descriptor(&self, from: PeerId, token: Token) -> &[u8] {
        self.probed(from, token).filter(|recv| recv.keeps_rts).map_or(&[], |recv| &recv.kept)
    }

    /// Receives the message that a probe has matched into host memory.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv), with `to` as the sink.
    pub unsafe fn mrecv(&mut self, from: PeerId, to: *mut u8, token: Token) {
        let mut channel = self.channel(from);
        let Some(index) = channel.peer.posted.find_probed(token) else { return };
        let (recv, sink) = (&mut channel.peer.posted[index], Sink::cached(to));
        let (rts, kept) = (recv.rts(), std::mem::take(&mut recv.kept));
        recv.sink = Some(sink);
        if std::mem::take(&mut recv.keeps_rts) {
            channel.answer(index, &rts, bytemuck::try_pod_read_unaligned(&kept).ok());
        } else {
            match recv.take_packet(sink, &kept, None) {
                Ok(true) => channel.follow(&rts, NextAction::Finish(index)),
                Ok(false) => {}
                Err(error) => channel.peer.fail_recv(from, index, error, channel.shared),
            }
        }
        channel.shared.payloads.give(kept);
    }

    /// Ends a probe by answering its RTS with a FIN or a CTS. It completes as `Replied`.
    pub fn mreply(&mut self, from: PeerId, answer: Kind, token: Token) {
        let mut channel = self.channel(from);
        let Some(index) = channel.peer.posted.find_probed(token) else { return };
        let recv = channel.peer.posted.remove(index);
        channel.queue_control(
            recv.rts().with_kind(answer),
            &[],
            Some((token, Completion::Replied)),
        );
        channel.shared.payloads.give(recv.kept);
    }

    /// How many bytes an [`mrecv`](Self::mrecv) that is not done has stored.
    pub fn received_bytes(&self, from: PeerId, token: Token) -> usize {
        self.probed(from, token).map_or(0, |recv| recv.received)
    }

    fn probed(&self, from: PeerId, token: Token) -> Option<&PostedRecv> {
        let posted = &self.peers[from.0].posted;
        posted.find_probed(token).map(|index| &posted[index])
    }
}

impl PostedRecv {
    pub(super) fn rts(&self) -> Head {
        Head::new(Kind::Rts, self.envelope, self.message_id.unwrap_or(0), self.bytes)
    }

    /// Keeps a packet for a receive that has no sink yet.
    #[cold]
    pub(super) fn keep(&mut self, kind: Kind, payload: &[u8], shared: &mut Shared) -> NextAction {
        if kind != Kind::Fragment {
            self.kept = shared.payloads.take(&[]);
            shared.completions.push((self.token, Completion::Matched));
        } else if self.keeps_rts {
            // The sender has recalled the message.
            self.kept.clear();
        }
        self.keeps_rts = kind == Kind::Rts;
        self.kept.extend_from_slice(payload);
        NextAction::Nothing
    }

    /// Whether it has no sink yet, but needs nothing more from the sender.
    pub(super) fn keeps_all_data(&self) -> bool {
        let keeps_data = self.sink.is_none() && self.message_id.is_some() && !self.keeps_rts;
        keeps_data && self.kept.len() >= self.bytes
    }
}
