//! Messages over one connection.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::RawFd;
use std::time::Instant;

use super::message::Message;
use super::socket::{self, Socket};

/// Why a connection gave no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Broken {
    Closed,
    Garbage,
    Silent,
}

pub(super) struct Link {
    socket: Socket,
    received: Vec<u8>,
}

impl Link {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, received: Vec::new() }
    }

    /// The next message, if it has arrived. Its body may have `limit` bytes.
    pub(super) fn try_receive(&mut self, limit: usize) -> Result<Option<Message>, Broken> {
        let mut chunk = [0; 16 << 10];
        loop {
            let decoded = Message::decode(&self.received, limit).or(Err(Broken::Garbage))?;
            if let Some((message, length)) = decoded {
                self.received.drain(..length);
                return Ok(Some(message));
            }
            match self.socket.receive(&mut chunk) {
                Ok(length @ 1..) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => return Ok(None),
                _ => return Err(Broken::Closed),
            }
        }
    }

    pub(super) fn receive(&mut self, limit: usize, deadline: Instant) -> Result<Message, Broken> {
        loop {
            if let Some(message) = self.try_receive(limit)? {
                return Ok(message);
            }
            if !socket::wait([self.readable()].into_iter(), deadline) {
                return Err(Broken::Silent);
            }
        }
    }

    pub(super) fn send(&self, mut frame: &[u8], deadline: Instant) -> Result<(), Broken> {
        while !frame.is_empty() {
            match self.socket.send(frame) {
                Ok(length) => frame = &frame[length..],
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                    if !socket::wait([(self.socket.fd(), libc::POLLOUT)].into_iter(), deadline) {
                        return Err(Broken::Silent);
                    }
                }
                Err(_) => return Err(Broken::Closed),
            }
        }
        Ok(())
    }

    /// Sends a short message without waiting. If it cannot go, a later read shows why.
    pub(super) fn tell(&self, message: &Message) {
        let _ = self.send(&message.encode(), Instant::now());
    }

    pub(super) fn readable(&self) -> (RawFd, i16) {
        (self.socket.fd(), libc::POLLIN)
    }
}
