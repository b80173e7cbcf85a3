//! A client of PMI 1, which the launchers of MPICH, Intel MPI and Flux serve.
//!
//! Requests and answers are lines of `name=value` words. The connection may be shared with an MPI
//! in this process, which uses it before or afterwards. The launcher closes it at the first
//! `finalize`, so that waits until the process exits.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::farewell;
use crate::bootstrap::{config, socket};
use crate::{Error, ErrorKind, Result};

/// How long the launcher may take over a request that needs no other rank.
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::bootstrap) enum Server {
    /// `PMI_FD`.
    Descriptor(RawFd),
    /// `PMI_PORT` and `PMI_ID`.
    Port(String, u32),
}

pub(super) struct Session {
    socket: OwnedFd,
    /// Rank and size, which a server at a port tells.
    position: (usize, usize),
}

static SESSION: OnceLock<Result<Session>> = OnceLock::new();

pub(super) fn session(server: &Server) -> Result<&'static Session> {
    let open = || {
        let session = Session::open(server).map_err(failure)?;
        farewell::at_exit(finalize);
        Ok(session)
    };
    SESSION.get_or_init(open).as_ref().map_err(Clone::clone)
}

/// This process's rank and the job's size.
pub(in crate::bootstrap) fn position(address: &str, id: u32) -> Result<(usize, usize)> {
    Ok(session(&Server::Port(address.into(), id))?.position)
}

/// After a failed meeting it has the launcher end the ranks that are still waiting.
fn finalize(has_failed: bool) {
    if let Some(Ok(session)) = SESSION.get() {
        has_failed.then(drain_output);
        let request = if has_failed { "cmd=abort exitcode=1" } else { "cmd=finalize" };
        // It fails if an MPI has been first.
        let _ = session.request(request, Duration::from_secs(2));
    }
}

/// An abort drops the output that the launcher has not yet read, and with it the error's message.
fn drain_output() {
    let give_up = Instant::now() + Duration::from_secs(2);
    // SAFETY: a null pointer stands for all of C's streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    let unread = || [ioctl_fionread(io::stdout()), ioctl_fionread(io::stderr())];
    while unread().iter().flatten().any(|&bytes| bytes > 0) && Instant::now() < give_up {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Session {
    fn open(server: &Server) -> io::Result<Self> {
        let socket: OwnedFd = match *server {
            Server::Port(ref address, _) => TcpStream::connect(address)?.into(),
            Server::Descriptor(number) => {
                // Once an MPI has closed it, the number may be that of any file of the program's.
                let is_launcher = |peer: libc::ucred| {
                    peer.uid != libc::uid_t::MAX && peer.pid as u32 != std::process::id()
                };
                if !ucc_core::host::socket_peer(number).is_some_and(is_launcher) {
                    return Err(io::Error::other(format!("PMI_FD={number} has been closed")));
                }
                // SAFETY: it has just been seen to be open.
                unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?
            }
        };
        let mut session = Self { socket, position: (0, 1) };
        if let Server::Port(_, id) = server {
            session.request(&format!("cmd=initack pmiid={id}"), PATIENCE)?;
            let settings = [(); 3].map(|()| session.read_line(PATIENCE));
            let settings = settings.into_iter().collect::<io::Result<Vec<_>>>()?.join(" ");
            let number = |name| value_of(&settings, name)?.parse().map_err(io::Error::other);
            session.position = (number("rank")?, number("size")?);
        }
        session.request("cmd=init pmi_version=1 pmi_subversion=1", PATIENCE)?;
        Ok(session)
    }

    /// Gives all ranks the value that one of them brings. It holds no space and no `=`.
    pub(super) fn broadcast(
        &self,
        name: &str,
        mine: Option<&str>,
        timeout: Duration,
    ) -> Result<String> {
        let exchange = || {
            let store = value_of(&self.request("cmd=get_my_kvsname", PATIENCE)?, "kvsname")?;
            let entry = format!("kvsname={store} key={name}");
            if let Some(mine) = mine {
                self.request(&format!("cmd=put {entry} value={mine}"), PATIENCE)?;
            }
            self.request("cmd=barrier_in", timeout)?;
            value_of(&self.request(&format!("cmd=get {entry}"), PATIENCE)?, "value")
        };
        exchange().map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => {
                let problem = format!(
                    "some rank did not come to the launcher's barrier within {timeout:?} \
                     (UCC_BOOTSTRAP_TIMEOUT)"
                );
                Error::new(ErrorKind::TimedOut, problem)
            }
            _ => failure(error),
        })
    }

    fn request(&self, request: &str, patience: Duration) -> io::Result<String> {
        send(&self.socket, format!("{request}\n").as_bytes(), SendFlags::NOSIGNAL)?;
        let answer = self.read_line(patience)?;
        if value_of(&answer, "rc").is_ok_and(|code| code != "0") {
            return Err(io::Error::other(format!("it answered \"{answer}\"")));
        }
        Ok(answer)
    }

    /// Reads bytes one by one, so as to take none that are meant for an MPI.
    fn read_line(&self, patience: Duration) -> io::Result<String> {
        let (deadline, mut line) = (Instant::now() + patience, Vec::new());
        let readable = [(self.socket.as_raw_fd(), libc::POLLIN)];
        while line.len() < LONGEST_LINE {
            let mut byte = [0];
            match recv(&self.socket, &mut byte, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::Error::other("it has closed the connection")),
                Ok(_) if byte == *b"\n" => {
                    return String::from_utf8(line).map_err(io::Error::other);
                }
                Ok(_) => line.push(byte[0]),
                Err(Errno::AGAIN) if socket::wait(readable.into_iter(), deadline) => {}
                Err(Errno::AGAIN) => return Err(io::ErrorKind::TimedOut.into()),
                Err(error) => return Err(error.into()),
            }
        }
        Err(io::Error::other("its answer has no end"))
    }
}

fn value_of(line: &str, name: &str) -> io::Result<String> {
    let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
    let value = pairs.find(|(own, _)| *own == name).map(|(_, value)| value.to_owned());
    value.ok_or_else(|| io::Error::other(format!("its answer has no {name}")))
}

fn failure(error: io::Error) -> Error {
    config(format!("the launcher's PMI service cannot be used ({error})"))
}
