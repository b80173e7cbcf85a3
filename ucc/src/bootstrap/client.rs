//! The side of the rendezvous taken by every rank but the one that listens.

use std::io;
use std::time::{Duration, Instant};

use super::link::{Broken, Link};
use super::message::{HANDSHAKE_LIMIT, Handshake, Message, RANK_LIMIT, Side};
use super::socket::{self, Socket};
use super::{Job, NO_CREDENTIAL, Place, Server, TIME_TO_DOUBT, config, left_early, warn};
use crate::{Error, ErrorKind, Result};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How often a server that is known to listen is tried at least, since a crowd can fill its queue.
const ATTEMPTS: usize = 3;

pub(super) struct Client {
    link: Link,
    /// The rank at the other end.
    server: usize,
}

enum Rejection {
    /// The server may not be listening yet.
    Unreachable(io::Error),
    /// Something answered, and was another program or had no room.
    Dropped,
    Final(Error),
}

impl Client {
    /// If the meeting `is_open`, a server that cannot be reached is an error at once.
    pub(super) fn join(job: &Job, is_open: bool) -> Result<Self> {
        let Job { place, timeout, .. } = job;
        let who = if job.server == Server::RankZero { "rank 0" } else { "first task" };
        let (start, mut pause) = (Instant::now(), Duration::from_micros(200));
        let (mut failures, mut has_warned) = (0, false);
        let mut client = loop {
            let cause = match knock_everywhere(job, start + *timeout) {
                Ok(client) => break client,
                Err(Rejection::Final(error)) => return Err(error),
                Err(Rejection::Unreachable(error)) => (failures += 1, error).1,
                Err(Rejection::Dropped) => {
                    io::Error::other(format!("what listens there is not this job's {who}"))
                }
            };
            if start.elapsed() >= *timeout {
                let problem = format!(
                    "{who} was not found {place} within {timeout:?} (UCC_BOOTSTRAP_TIMEOUT): {cause}"
                );
                return Err(match job.server {
                    Server::RankZero => Error::at_rank(ErrorKind::TimedOut, 0, problem),
                    _ => Error::new(ErrorKind::TimedOut, format!("the {problem}")),
                });
            }
            if start.elapsed() > TIME_TO_DOUBT {
                if is_open && failures >= ATTEMPTS {
                    return Err(config(format!(
                        "rank 0 listens, but rank {} cannot reach it {place}: {cause}. Set \
                         UCC_MASTER_ADDR and UCC_MASTER_PORT to a way that is open",
                        job.rank
                    )));
                }
                // These stay as they are, unless a host has yet to come up.
                use io::ErrorKind::{HostUnreachable, NetworkUnreachable, NotFound, TimedOut};
                if !has_warned
                    && matches!(
                        cause.kind(),
                        NotFound | HostUnreachable | NetworkUnreachable | TimedOut
                    )
                {
                    warn(&format!("rank {} is still trying to meet {place}: {cause}", job.rank));
                    has_warned = true;
                }
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause + pause / 4);
        };
        client.answer(job)?;
        Ok(client)
    }

    pub(super) fn allgather(&mut self, job: &Job, mine: &[u8]) -> Result<Vec<u8>> {
        // If the server has hung up, what it said last tells more than the failed write.
        let _ =
            self.link.send(&Message::Data(mine.to_vec()).encode(), Instant::now() + job.timeout);
        self.answer(job)
    }

    /// Outwaits the server, which knows who is missing.
    fn answer(&mut self, job: &Job) -> Result<Vec<u8>> {
        let (server, patience) = (self.server, 2 * job.timeout + Duration::from_secs(1));
        match self.link.receive(RANK_LIMIT, Instant::now() + patience) {
            Ok(Message::Data(bytes)) => Ok(bytes),
            Ok(Message::Failed { kind, rank: Some(rank), text }) => {
                Err(Error::at_rank(kind, rank as usize, text))
            }
            Ok(Message::Failed { kind, rank: None, text }) => Err(Error::new(kind, text)),
            Err(Broken::Silent) => {
                let problem =
                    format!("rank {server} did not answer during set-up within {patience:?}");
                Err(Error::at_rank(ErrorKind::TimedOut, server, problem))
            }
            _ => Err(left_early(server)),
        }
    }
}

/// Tries each of the server's hosts once. If all fail, the first says most.
fn knock_everywhere(job: &Job, deadline: Instant) -> Result<Client, Rejection> {
    let Place::Network { hosts, .. } = &job.place else { return knock(job, None, deadline) };
    let mut first = None;
    for host in hosts {
        match knock(job, Some(host), deadline) {
            done @ (Ok(_) | Err(Rejection::Final(_))) => return done,
            Err(rejection) => first = first.or(Some(rejection)),
        }
    }
    Err(first.unwrap_or(Rejection::Dropped))
}

/// Makes one attempt to connect and be admitted.
fn knock(job: &Job, host: Option<&str>, deadline: Instant) -> Result<Client, Rejection> {
    let retry = |error: io::Error| match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let problem = format!("rank {} cannot reach the others: {error}", job.rank);
            Rejection::Final(Error::new(ErrorKind::NoResource, problem))
        }
        _ => Rejection::Unreachable(error),
    };
    let mut link = Link::new(Socket::connect(job, host).map_err(retry)?);
    let Ok(Message::Challenge(challenge)) = link.receive(HANDSHAKE_LIMIT, deadline) else {
        return Err(Rejection::Dropped);
    };
    let (rank, size, nonce) = (job.rank as u32, job.size as u32, socket::random().map_err(retry)?);
    let handshake = Handshake { challenge, nonce, rank, size };
    let proof = handshake.proof(Side::Client, &job.key);
    link.tell(&Message::Join { rank, size, nonce, proof, credential: job.credential(&proof) });
    match link.receive(HANDSHAKE_LIMIT, deadline) {
        Ok(Message::Welcome(server, proof, credential))
            if server < size && handshake.accepts(Side::Server, &job.key, &proof) =>
        {
            if !job.accepts(&credential, &proof) {
                let problem = format!("a process listens {}, but {NO_CREDENTIAL}", job.place);
                return Err(Rejection::Final(Error::new(ErrorKind::Mismatch, problem)));
            }
            Ok(Client { link, server: server as usize })
        }
        Ok(Message::Failed { kind, text, .. }) => {
            // The sender has proved nothing, so its text may not steer a terminal.
            Err(Rejection::Final(Error::new(kind, text.replace(char::is_control, " "))))
        }
        _ => Err(Rejection::Dropped),
    }
}
