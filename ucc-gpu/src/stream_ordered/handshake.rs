//! The exchange between the hosts before a call first goes on a stream: each sender describes its
//! message, and its receiver answers whether it will read it in place.

use ucc_base::{Error, ErrorKind, Result};
use ucc_core::accelerator::{Port, TaskId};
use ucc_proto::endpoint::{Completion, Envelope, Kind, Token};

use crate::negotiate::BufferDescriptor;
use crate::resources::CallResources;
use crate::round::Message;
use crate::tasks::TaskTable;

/// No plan has so many messages.
const GREETING_TAG: u32 = u32::MAX;

pub struct Handshake<'a> {
    task: TaskId,
    is_captured: bool,
    tasks: &'a TaskTable,
    port: &'a dyn Port,
    /// The endpoint points at them until they are answered.
    descriptors: Vec<BufferDescriptor>,
    state: HandshakeState,
}

/// What the endpoint has reported.
#[derive(Default)]
struct HandshakeState {
    unmatched: usize,
    /// Answers that have yet to come, or to leave.
    unanswered: usize,
    /// For each send, whether its receiver reads it in place.
    is_accepted: Vec<bool>,
}

impl<'a> Handshake<'a> {
    /// The task is running. After an error, its team must fail before this is dropped.
    pub fn new(call: &CallResources, tasks: &'a TaskTable, port: &'a dyn Port) -> Self {
        let (descriptors, state) = Default::default();
        Self { task: call.job.task, is_captured: call.is_captured, tasks, port, descriptors, state }
    }

    fn token(&self, step: usize) -> Token {
        Token { task: self.task.0, lane: 0, step: step as u32 }
    }

    /// Sends the descriptor of each send, and returns that of each receive.
    pub fn exchange(
        &mut self,
        sends: &[Message],
        descriptors: &[BufferDescriptor],
        recvs: &[Message],
    ) -> Result<Vec<BufferDescriptor>> {
        self.descriptors = descriptors.iter().zip(sends).map(|(it, of)| it.sealed(of)).collect();
        self.state = HandshakeState {
            unmatched: recvs.len(),
            unanswered: sends.len() + recvs.len(),
            is_accepted: vec![false; sends.len()],
        };
        // So ranks that post in different ways get an error.
        let marked = |&Message { envelope, .. }: &Message| Envelope {
            signature: envelope.signature.on_stream(self.is_captured),
            ..envelope
        };
        let mut endpoint = self.port.endpoint(self.task)?;
        for (step, (send, descriptor)) in sends.iter().zip(&self.descriptors).enumerate() {
            let (message, bytes) = ((marked(send), send.bytes), bytemuck::bytes_of(descriptor));
            // SAFETY: the descriptors are kept until all are answered, or the team has failed.
            unsafe { endpoint.send_descriptor(send.peer, message, bytes, true, self.token(step)) };
        }
        for (step, recv) in recvs.iter().enumerate() {
            endpoint.mprobe(recv.peer, marked(recv), recv.bytes, self.token(step));
        }
        drop(endpoint);
        self.wait(|state| state.unmatched == 0)?;

        let endpoint = self.port.endpoint(self.task)?;
        let received = recvs.iter().enumerate().map(|(step, recv)| {
            BufferDescriptor::received(&endpoint, recv, self.token(step)).ok_or_else(|| {
                let message = format!("rank {} described a message in an unknown form", recv.rank);
                Error::at_rank(ErrorKind::Mismatch, recv.rank, message)
            })
        });
        received.collect()
    }

    /// Says of each receive whether it is read in place, and returns the same for each send.
    pub fn answer(
        &mut self,
        recvs: &[Message],
        is_accepted: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let mut endpoint = self.port.endpoint(self.task)?;
        for (step, recv) in recvs.iter().enumerate() {
            let answer = if is_accepted(step) { Kind::Fin } else { Kind::Cts };
            endpoint.mreply(recv.peer, answer, self.token(step));
        }
        drop(endpoint);
        self.wait(|state| state.unanswered == 0)?;
        Ok(std::mem::take(&mut self.state.is_accepted))
    }

    /// Whether two ranks that capture a collective share a device context. All get the same answer.
    pub fn cannot_capture(&mut self, call: &CallResources) -> Result<bool> {
        let has_duplicates = |mut names: Vec<(u64, u64)>| {
            names.sort_unstable();
            names.windows(2).any(|pair| pair[0] == pair[1])
        };
        let (job, processes) = (&call.job, call.job.members.processes.iter().copied());
        if !call.is_captured
            || job.envelope.signature.collective().is_none()
            || !has_duplicates(processes.clone().map(|it| (it, 0)).collect())
        {
            return Ok(false);
        }
        let all = (0..processes.len()).map(|rank| Message::new(job, rank, GREETING_TAG, 0));
        let all = Vec::from_iter(all);
        let greetings = self.exchange(&all, &vec![BufferDescriptor::new(call); all.len()], &all)?;
        self.answer(&all, |_| true)?;
        Ok(has_duplicates(processes.zip(greetings.iter().map(|it| it.device)).collect()))
    }

    fn wait(&mut self, is_over: impl Fn(&HandshakeState) -> bool) -> Result<()> {
        let state = &mut self.state;
        self.port.wait_until(self.task, &mut || {
            self.tasks.take_completions(self.task, |token, what| {
                match what {
                    Completion::Matched => state.unmatched -= 1,
                    _ => state.unanswered -= 1,
                }
                if what == Completion::Accepted {
                    state.is_accepted[token.step as usize] = true;
                }
            });
            is_over(state)
        })
    }
}
