//! The commands of messages that go through the host, chunk by chunk.

use ucc_base::Result;
use ucc_core::STAGED_CALL;
use ucc_proto::endpoint::{Envelope, Key};
use ucc_proto::signature::Signature;

use super::{Command, Encoder, MessagePath, ProxyOp};
use crate::hal::{CopyOp, Space};
use crate::resources::{Kind, Location};
use crate::round::Message;

/// A message that the proxy receives.
pub struct StagedRecv {
    pub at: Location,
    message: Message,
    first_op: usize,
}

/// That of a host chunk.
fn envelope(path: &MessagePath, bytes: usize) -> Envelope {
    let key = Key { call: STAGED_CALL, tag: path.channel, ..path.message.envelope.key };
    Envelope { key, signature: Signature::TRANSFER.for_message(bytes) }
}

impl Encoder<'_> {
    /// Where the bytes of a staged message are on the host: in place if they are host memory.
    fn on_host(&mut self, message: &Message) -> Result<Location> {
        match self.call.locate_on_host(message)? {
            Some(location) => Ok(location),
            None => self.call.alloc_staging(Space::Pinned, message.span()),
        }
    }

    /// Has the proxy receive a staged message.
    pub(super) fn receive(&mut self, path: &MessagePath) -> Result<StagedRecv> {
        let (message, first_op) = (path.message, self.out.proxy_ops.len());
        let at = self.on_host(&message)?;
        for (offset, bytes) in self.call.host_chunks(message.bytes) {
            let (envelope, data) = (envelope(path, bytes), at.address + offset);
            self.request(ProxyOp::Recv { from: message.peer, envelope, data, bytes });
        }
        Ok(StagedRecv { at, message, first_op })
    }

    /// Waits for each chunk, and copies it on to the device.
    pub(super) fn upload(&mut self, &StagedRecv { at, message, first_op }: &StagedRecv) {
        for (op, (offset, bytes)) in (first_op..).zip(self.call.host_chunks(message.bytes)) {
            self.await_op(op);
            if let (Some(to), Kind::Staging) = (message.address, at.kind) {
                self.copy(at.address + offset, to + offset, bytes);
            }
        }
    }

    /// Copies the staged sends to the host chunk by chunk, and has the proxy send each chunk.
    pub(super) fn download(&mut self, sends: &[MessagePath]) -> Result<()> {
        let staged = Vec::from_iter(sends.iter().filter(|path| path.flag.is_none()));
        // Bytes that go to several ranks are copied once.
        for paths in staged.chunk_by(|left, right| left.message.span() == right.message.span()) {
            let ((from, bytes), at) = (paths[0].message.span(), self.on_host(&paths[0].message)?);
            for (offset, bytes) in self.call.host_chunks(bytes) {
                let data = at.address + offset;
                if at.kind == Kind::Staging {
                    self.copy(from + offset, data, bytes);
                }
                for path in paths {
                    let (to, envelope) = (path.message.peer, envelope(path, bytes));
                    self.request(ProxyOp::Send { to, envelope, data, bytes });
                }
            }
        }
        Ok(())
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) {
        self.out.commands.push(Command::Copies(vec![CopyOp { to, from, bytes, local: false }]));
    }
}
