//! The sends of one round of a host-driven post.

use ucc_base::Result;
use ucc_core::Direction;
use ucc_proto::endpoint::{Completion, SendHandle};

use super::ProgressContext;
use super::rings::RingSenders;
use crate::hal::{CopyOp, Space};
use crate::negotiate::{BufferDescriptor, SendPath, SendStaging};
use crate::resources::CallResources;
use crate::round::Message;
use crate::stream::FenceValue;
use crate::tasks::TaskTable;

#[derive(Clone, Copy)]
enum State {
    /// Its descriptor waits for the copy in shareable memory.
    Copying,
    /// It needs nothing from this side.
    Waiting,
    DataRequested,
    /// This host chunk of a download is the next to send.
    Sending {
        download: Download,
        chunk: usize,
    },
}

/// A send that the host cannot read where it is.
struct DeviceSend {
    step: usize,
    span: (usize, usize),
    descriptor: Option<BufferDescriptor>,
    handle: Option<SendHandle>,
    state: State,
}

/// Bytes on their way to pinned memory, for any number of receivers.
#[derive(Clone, Copy)]
struct Download {
    span: (usize, usize),
    to: usize,
    /// The fences of the later chunks follow it.
    first_fence: FenceValue,
}

#[derive(Default)]
pub struct Sends {
    pub rings: RingSenders,
    /// In the order of their steps.
    on_device: Vec<DeviceSend>,
    downloads: Vec<Download>,
    staging: SendStaging,
    /// The end of the staging's copies, until it is reached.
    copied: Option<FenceValue>,
    /// Messages and chunks that the endpoint has yet to report.
    pending: usize,
}

impl Sends {
    pub fn are_done(&self) -> bool {
        self.pending == 0 && self.copied.is_none() && self.rings.are_idle()
    }

    pub fn note(&mut self, what: Completion, step: usize, tasks: &TaskTable) {
        let index = self.on_device.binary_search_by_key(&step, |send| send.step);
        match (what, index.map(|index| &mut self.on_device[index])) {
            (Completion::DataRequested, Ok(send)) => return send.state = State::DataRequested,
            (Completion::Accepted, Ok(send)) if send.descriptor.is_some() => {
                tasks.count(Direction::Send, send.span.1)
            }
            _ => {}
        }
        self.pending -= 1;
    }

    pub fn start(&mut self, sends: &[Message], context: &mut ProgressContext) -> Result<()> {
        (self.pending, self.copied) = (0, None);
        self.downloads.clear();
        self.staging = SendStaging::default();
        self.on_device.clear();
        // The endpoint points at the descriptors, so they must not move.
        self.on_device.reserve(sends.len());
        for (step, send) in sends.iter().enumerate() {
            if context.call.locate_on_host(send)?.is_none() {
                self.start_on_device(step, send, context)?;
                continue;
            }
            let (mut endpoint, token) = (context.endpoint()?, context.token(step));
            let (data, hints) = ((send.span().0 as *const u8, send.bytes), Default::default());
            // SAFETY: see `ProgressContext`.
            let is_done = unsafe { endpoint.send(send.peer, send.envelope, data, hints, token) };
            self.pending += usize::from(!is_done);
        }
        if !self.staging.copies.is_empty() {
            let stream = &mut context.call.device.streams().main;
            // SAFETY: see `ProgressContext`.
            self.copied = Some(unsafe { stream.copy(&self.staging.copies) }?);
        }
        Ok(())
    }

    fn start_on_device(
        &mut self,
        step: usize,
        send: &Message,
        context: &mut ProgressContext,
    ) -> Result<()> {
        let (span, token, message) =
            (send.span(), context.token(step), (send.envelope, send.bytes));
        let state = State::Waiting;
        self.pending += 1;
        self.on_device.push(DeviceSend { step, span, descriptor: None, handle: None, state });
        let entry = self.on_device.last_mut().expect("it has just been pushed");
        if !context.call.job.members.is_near(send.rank) && context.may_use_network_directly() {
            let (mut endpoint, data) = (context.endpoint()?, span.0 as *const u8);
            // SAFETY: see `ProgressContext`.
            entry.handle = unsafe { endpoint.send_from_device(send.peer, message, data, token) };
            if entry.handle.is_some() {
                return Ok(());
            }
        }
        let (path, mut descriptor) =
            self.staging.choose_path(send, (context.lease, true), context.call);
        if let SendPath::Ring(ring) = path {
            descriptor.flags = self.rings.add_reader(step, ring, &context.call.device.flags)?;
        }
        let is_ready = path != SendPath::Copied;
        entry.state = if is_ready { State::Waiting } else { State::Copying };
        entry.descriptor = (path != SendPath::Host).then_some(descriptor);
        let bytes = entry.descriptor.as_ref().map_or(&[][..], bytemuck::bytes_of);
        // SAFETY: the round, and with it the descriptor, lasts until the answer.
        entry.handle = Some(unsafe {
            context.endpoint()?.send_descriptor(send.peer, message, bytes, is_ready, token)
        });
        if path == SendPath::Host {
            // The receiver can only ask for packets, so they are made ready meanwhile.
            self.download(span, context.call)?;
        }
        Ok(())
    }

    /// Releases descriptors whose copy is made, and sends chunks that have reached the host.
    pub fn advance(&mut self, context: &mut ProgressContext) -> Result<()> {
        self.rings.advance(context)?;
        let is_copied = self.copied.map_or(Ok(false), |fence| context.has_reached(fence))?;
        self.copied.take_if(|_| is_copied);
        for index in 0..self.on_device.len() {
            let DeviceSend { step, span, handle: Some(handle), state, .. } = self.on_device[index]
            else {
                continue;
            };
            self.on_device[index].state = match state {
                State::Copying if is_copied => {
                    context.endpoint()?.mark_ready(handle);
                    State::Waiting
                }
                State::DataRequested => {
                    self.rings.remove_reader(step, context);
                    let download = self.download(span, context.call)?;
                    State::Sending { download, chunk: 0 }
                }
                State::Sending { download, chunk } => {
                    let fence = download.first_fence.plus(chunk);
                    if !context.call.device.streams().download.has_reached(fence)? {
                        continue;
                    }
                    let chunk_bytes = context.call.host_chunk_bytes();
                    let (at, token) = (chunk * chunk_bytes, context.token(step));
                    let (data, bytes) = (download.to + at, chunk_bytes.min(span.1 - at));
                    // SAFETY: see `ProgressContext`.
                    unsafe { context.endpoint()?.send_fragment(handle, data as _, bytes, token) };
                    // The last chunk's completion stands for the message's.
                    if at + bytes < span.1 {
                        self.pending += 1;
                        State::Sending { download, chunk: chunk + 1 }
                    } else {
                        State::Waiting
                    }
                }
                State::Copying | State::Waiting => continue,
            };
            context.moved = true;
        }
        Ok(())
    }

    /// Starts to copy bytes to pinned memory, unless that has begun.
    fn download(&mut self, span: (usize, usize), call: &mut CallResources) -> Result<Download> {
        if let Some(&download) = self.downloads.iter().find(|download| download.span == span) {
            return Ok(download);
        }
        let to = call.alloc_staging(Space::Pinned, span)?.address;
        let stream = &mut call.device.streams().download;
        let download = Download { span, to, first_fence: stream.next_fence() };
        for (at, bytes) in call.host_chunks(span.1) {
            let copy = CopyOp { to: to + at, from: span.0 + at, bytes, local: false };
            // SAFETY: see `ProgressContext`.
            unsafe { stream.copy(&[copy]) }?;
        }
        self.downloads.push(download);
        Ok(download)
    }
}
