//! The side of the rendezvous taken by every rank but 0.

use std::time::{Duration, Instant};

use super::link::{Broken, Link};
use super::message::{HANDSHAKE_LIMIT, Handshake, Message, RANK_LIMIT, Side};
use super::socket::{self, Socket};
use super::{Job, left_early};
use crate::{Error, ErrorKind, Result};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Client(Link);

enum Rejection {
    /// Rank 0 may not be listening yet.
    Retry(String),
    Final(Error),
}

impl Client {
    pub(super) fn join(job: &Job) -> Result<Self> {
        let deadline = Instant::now() + job.timeout;
        let mut pause = Duration::from_micros(200);
        let mut client = loop {
            match knock(job, deadline) {
                Ok(link) => break Self(link),
                Err(Rejection::Final(error)) => return Err(error),
                Err(Rejection::Retry(_)) if Instant::now() < deadline => std::thread::sleep(pause),
                Err(Rejection::Retry(cause)) => {
                    let Job { place, timeout, .. } = job;
                    let problem = format!(
                        "rank 0 was not found {place} within {timeout:?} \
                         (UCC_BOOTSTRAP_TIMEOUT): {cause}"
                    );
                    return Err(Error::at_rank(ErrorKind::TimedOut, 0, problem));
                }
            }
            pause = LONGEST_PAUSE.min(pause + pause / 4);
        };
        client.answer(job)?;
        Ok(client)
    }

    pub(super) fn allgather(&mut self, job: &Job, mine: &[u8]) -> Result<Vec<u8>> {
        // If rank 0 has hung up, what it said last tells more than the failed write.
        let _ = self.0.send(&Message::Data(mine.to_vec()).encode(), Instant::now() + job.timeout);
        self.answer(job)
    }

    /// Outwaits rank 0, which knows who is missing.
    fn answer(&mut self, job: &Job) -> Result<Vec<u8>> {
        let patience = 2 * job.timeout + Duration::from_secs(1);
        match self.0.receive(RANK_LIMIT, Instant::now() + patience) {
            Ok(Message::Data(bytes)) => Ok(bytes),
            Ok(Message::Failed { kind, rank: Some(rank), text }) => {
                Err(Error::at_rank(kind, rank as usize, text))
            }
            Ok(Message::Failed { kind, rank: None, text }) => Err(Error::new(kind, text)),
            Err(Broken::Silent) => {
                let problem = format!("rank 0 did not answer during set-up within {patience:?}");
                Err(Error::at_rank(ErrorKind::TimedOut, 0, problem))
            }
            _ => Err(left_early(0)),
        }
    }
}

/// Makes one attempt to connect and be admitted.
fn knock(job: &Job, deadline: Instant) -> Result<Link, Rejection> {
    let retry = |error: std::io::Error| match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let problem = format!("rank {} cannot reach rank 0: {error}", job.rank);
            Rejection::Final(Error::new(ErrorKind::NoResource, problem))
        }
        _ => Rejection::Retry(error.to_string()),
    };
    let wrong_server = || Rejection::Retry("what listens there is not this job's rank 0".into());
    let mut link = Link::new(Socket::connect(job).map_err(retry)?);
    let Ok(Message::Challenge(challenge)) = link.receive(HANDSHAKE_LIMIT, deadline) else {
        return Err(wrong_server());
    };
    let (rank, size, nonce) = (job.rank as u32, job.size as u32, socket::random().map_err(retry)?);
    let handshake = Handshake { challenge, nonce, rank, size };
    link.tell(&Message::Join { rank, size, nonce, proof: handshake.proof(Side::Client, &job.key) });
    match link.receive(HANDSHAKE_LIMIT, deadline) {
        Ok(Message::Welcome(proof)) if handshake.accepts(Side::Server, &job.key, &proof) => {
            Ok(link)
        }
        Ok(Message::Failed { kind, text, .. }) => {
            // The sender has proved nothing, so its text may not steer a terminal.
            Err(Rejection::Final(Error::new(kind, text.replace(char::is_control, " "))))
        }
        _ => Err(wrong_server()),
    }
}
