//! Rank 0's side of the rendezvous: it admits the other ranks and relays their exchanges.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::link::{Broken, Link};
use super::message::{Handshake, Message, Nonce, RANK_LIMIT, STRANGER_LIMIT, Side};
use super::socket::{self, Listener};
use super::{Job, concatenate, left_early};
use crate::{Error, ErrorKind, Result};
use ucc_core::logging;

/// Unproved connections kept beyond one for each rank. Past that, the oldest is dropped.
const SPARE_STRANGERS: usize = 64;
/// A child between `fork` and `exec` holds the previous meeting's socket for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Host {
    /// By rank, so the first is always empty.
    guests: Vec<Option<Link>>,
}

struct Stranger {
    since: Instant,
    link: Link,
    challenge: Nonce,
}

impl Host {
    pub(super) fn admit_all(job: &Job) -> Result<Self> {
        let mut host = Self { guests: (0..job.size).map(|_| None).collect() };
        // The listener is closed before any guest is let go, so none can take it for the next one.
        host.admit(job).inspect_err(|error| host.fail(error))?;
        host.broadcast(job, Vec::new()).inspect_err(|error| host.fail(error))?;
        Ok(host)
    }

    pub(super) fn allgather(&mut self, job: &Job, mine: &[u8]) -> Result<Vec<u8>> {
        let all = self.gather(job, mine).inspect_err(|error| self.fail(error))?;
        self.broadcast(job, all.clone()).inspect_err(|error| self.fail(error))?;
        Ok(all)
    }

    fn admit(&mut self, job: &Job) -> Result<()> {
        let deadline = Instant::now() + job.timeout;
        socket::make_room_for(job.size + SPARE_STRANGERS);
        let listener = listen(job)?;
        let mut strangers = VecDeque::new();
        let mut last_refusal = String::new();
        loop {
            let missing: Vec<_> = (1..job.size).filter(|&n| self.guests[n].is_none()).collect();
            if missing.is_empty() {
                return Ok(());
            }
            let links = strangers.iter().map(|stranger: &Stranger| &stranger.link);
            let sockets = links.chain(self.guests.iter().flatten()).map(Link::readable);
            if !socket::wait(sockets.chain([(listener.fd(), libc::POLLIN)]), deadline) {
                let what = format!("did not join the job {}", job.place);
                return Err(late(job, &missing, &what, &last_refusal));
            }
            for mut stranger in std::mem::take(&mut strangers) {
                match stranger.link.try_receive(STRANGER_LIMIT) {
                    Ok(None) => strangers.push_back(stranger),
                    Ok(Some(message)) => {
                        if let Err(refusal) = self.consider(job, stranger, message) {
                            logging::emit!(Warn, "{refusal}");
                            last_refusal = format!("; {refusal}");
                        }
                    }
                    Err(_) => logging::emit!(Debug, "dropped a stray connection to the rendezvous"),
                }
            }
            accept(&listener, &mut strangers, missing.len() + SPARE_STRANGERS)?;
            for (rank, guest) in self.guests.iter_mut().enumerate() {
                if guest.as_mut().is_some_and(|link| link.try_receive(0) != Ok(None)) {
                    return Err(left_early(rank));
                }
            }
        }
    }

    /// Admits a stranger, or tells it why not.
    fn consider(&mut self, job: &Job, stranger: Stranger, message: Message) -> Result<()> {
        let Stranger { link, challenge, .. } = stranger;
        let Message::Join { rank, size, nonce, proof } = message else { return Ok(()) };
        let handshake = Handshake { challenge, nonce, rank, size };
        let (rank, size) = (rank as usize, size as usize);
        let reason = if !handshake.accepts(Side::Guest, &job.key, &proof) {
            "its job key (UCC_JOB_KEY) differs from rank 0's".to_owned()
        } else if size != job.size || rank >= size {
            format!("it expects {size} ranks, and rank 0 expects {}", job.size)
        } else if rank == 0 || self.guests[rank].is_some() {
            "another process already has that rank".to_owned()
        } else {
            link.tell(&Message::Welcome(handshake.proof(Side::Host, &job.key)));
            self.guests[rank] = Some(link);
            return Ok(());
        };
        let refusal = format!("a process was refused as rank {rank}: {reason}");
        let refusal = Error::new(ErrorKind::Mismatch, refusal);
        link.tell(&Message::failed(&refusal));
        Err(refusal)
    }

    fn gather(&mut self, job: &Job, mine: &[u8]) -> Result<Vec<u8>> {
        let deadline = Instant::now() + job.timeout;
        let mut parts = vec![mine.to_vec(); job.size];
        let mut missing: Vec<_> = (1..job.size).collect();
        loop {
            for rank in std::mem::take(&mut missing) {
                match self.guests[rank].as_mut().map(|link| link.try_receive(RANK_LIMIT)) {
                    Some(Ok(Some(Message::Data(part)))) => parts[rank] = part,
                    Some(Ok(None)) => missing.push(rank),
                    _ => return Err(left_early(rank)),
                }
            }
            if missing.is_empty() {
                return concatenate(&parts);
            }
            let awaited = missing.iter().flat_map(|&rank| &self.guests[rank]);
            if !socket::wait(awaited.map(Link::readable), deadline) {
                return Err(late(job, &missing, "did not answer during set-up", ""));
            }
        }
    }

    fn broadcast(&self, job: &Job, bytes: Vec<u8>) -> Result<()> {
        let (frame, deadline) = (Message::Data(bytes).encode(), Instant::now() + job.timeout);
        for (rank, link) in self.guests.iter().enumerate() {
            // A guest that has gone is named by the next exchange, on every rank alike.
            if link.as_ref().is_some_and(|link| link.send(&frame, deadline) == Err(Broken::Silent))
            {
                return Err(late(job, &[rank], "did not answer during set-up", ""));
            }
        }
        Ok(())
    }

    fn fail(&self, error: &Error) {
        let message = Message::failed(error);
        self.guests.iter().flatten().for_each(|link| link.tell(&message));
    }
}

fn listen(job: &Job) -> Result<Listener> {
    let give_up = Instant::now() + BIND_PATIENCE.min(job.timeout);
    loop {
        let error = match Listener::bind(job) {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse if Instant::now() < give_up => {
                std::thread::sleep(Duration::from_millis(5));
                continue;
            }
            io::ErrorKind::AddrInUse => {
                "; is there a second rank 0? If not, set another UCC_MASTER_PORT"
            }
            io::ErrorKind::AddrNotAvailable => "; set UCC_MASTER_ADDR to rank 0's host",
            _ => "",
        };
        let problem = format!("rank 0 cannot listen {}: {error}{hint}", job.place);
        return Err(Error::new(ErrorKind::NoResource, problem));
    }
}

/// Challenges new connections, few enough at a time that each is heard before it can be dropped.
fn accept(listener: &Listener, strangers: &mut VecDeque<Stranger>, limit: usize) -> Result<()> {
    for _ in 0..limit / 2 {
        match listener.accept().and_then(|socket| Ok((Link::new(socket), socket::random()?))) {
            Ok((link, challenge)) => {
                link.tell(&Message::Challenge(challenge));
                strangers.push_back(Stranger { link, challenge, since: Instant::now() });
                strangers.drain(..strangers.len().saturating_sub(limit));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                let problem = format!("rank 0 needs a descriptor for each rank: {error}");
                let oldest =
                    strangers.front().ok_or_else(|| Error::new(ErrorKind::NoResource, problem))?;
                // A rank answers at once. Dropping it would only make it come again, for ever.
                if oldest.since.elapsed() > Duration::from_secs(1) {
                    strangers.pop_front();
                }
                return Ok(());
            }
            Err(error) => logging::emit!(Debug, "dropped a connection to the rendezvous: {error}"),
        }
    }
    Ok(())
}

fn late(job: &Job, ranks: &[usize], what: &str, note: &str) -> Error {
    const NAMED: usize = 16;
    let names: Vec<_> = ranks.iter().take(NAMED).map(usize::to_string).collect();
    let who = match ranks.len() {
        1 => format!("rank {}", names[0]),
        ..=NAMED => format!("ranks {}", names.join(", ")),
        count => format!("ranks {} and {} more", names.join(", "), count - NAMED),
    };
    let problem = format!("{who} {what} within {:?} (UCC_BOOTSTRAP_TIMEOUT){note}", job.timeout);
    Error::at_rank(ErrorKind::TimedOut, ranks[0], problem)
}
