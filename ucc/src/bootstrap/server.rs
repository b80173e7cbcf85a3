//! The listening side of the rendezvous, usually rank 0's: it admits the other ranks and relays their exchanges.

use std::collections::VecDeque;
use std::io;
use std::sync::Once;
use std::time::{Duration, Instant};

use super::link::{Broken, Link};
use super::message::{HANDSHAKE_LIMIT, Handshake, Message, Nonce, RANK_LIMIT, Side};
use super::socket::{self, Listener};
use super::{
    Credentials, Job, NO_CREDENTIAL, Place, Server, TIME_TO_DOUBT, concatenate, left_early, warn,
};
use crate::{Error, ErrorKind, Result};
use ucc_core::logging;

/// Unproved connections kept beyond one for each rank. Past that, the oldest is dropped.
const SPARE_CONNECTIONS: usize = 64;
/// A child between `fork` and `exec` holds the previous meeting's socket for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    /// By rank, so this rank's own is always empty.
    clients: Vec<Option<Link>>,
}

struct PendingConnection {
    since: Instant,
    link: Link,
    challenge: Nonce,
}

impl Relay {
    pub(super) fn admit_all(job: &Job, listener: Listener) -> Result<Self> {
        if job.credentials == Credentials::Demanded && job.munge().is_none() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| warn("without MUNGE a stranger could join: set UCC_JOB_KEY"));
        }
        let mut server = Self { clients: (0..job.size).map(|_| None).collect() };
        // The listener is closed before any client is let go, so none can take it for the next one.
        server.admit(job, listener).inspect_err(|error| server.fail(error))?;
        server.broadcast(job, Vec::new()).inspect_err(|error| server.fail(error))?;
        Ok(server)
    }

    pub(super) fn allgather(&mut self, job: &Job, mine: &[u8]) -> Result<Vec<u8>> {
        let all = self.gather(job, mine).inspect_err(|error| self.fail(error))?;
        self.broadcast(job, all.clone()).inspect_err(|error| self.fail(error))?;
        Ok(all)
    }

    fn admit(&mut self, job: &Job, listener: Listener) -> Result<()> {
        let deadline = Instant::now() + job.timeout;
        ucc_core::descriptors::make_room_for(job.size + SPARE_CONNECTIONS);
        let mut time_to_doubt = Some(Instant::now() + TIME_TO_DOUBT).filter(|&it| it < deadline);
        let mut pending = VecDeque::new();
        let mut last_refusal = String::new();
        loop {
            let missing: Vec<_> = others(job).filter(|&n| self.clients[n].is_none()).collect();
            if missing.is_empty() {
                return Ok(());
            }
            let links = pending.iter().map(|connection: &PendingConnection| &connection.link);
            let sockets = links.chain(self.clients.iter().flatten()).map(Link::readable);
            let sockets = sockets.chain([(listener.fd(), libc::POLLIN)]);
            if !socket::wait(sockets, time_to_doubt.unwrap_or(deadline)) {
                if time_to_doubt.take().is_some() {
                    if let Some(doubt) = doubt(job, missing.len()) {
                        warn(&format!("rank {} is still waiting {}; {doubt}", job.rank, job.place));
                    }
                    continue;
                }
                let what = format!("did not join the job {}", job.place);
                return Err(late(job, &missing, &what, &last_refusal));
            }
            for mut connection in std::mem::take(&mut pending) {
                match connection.link.try_receive(HANDSHAKE_LIMIT) {
                    Ok(None) => pending.push_back(connection),
                    Ok(Some(message)) => {
                        if let Err(refusal) = self.consider(job, connection, message) {
                            logging::emit!(Warn, "{refusal}");
                            last_refusal = format!("; {refusal}");
                        }
                    }
                    Err(_) => logging::emit!(Debug, "dropped a stray connection to the rendezvous"),
                }
            }
            accept(&listener, &mut pending, missing.len() + SPARE_CONNECTIONS)?;
            for (rank, client) in self.clients.iter_mut().enumerate() {
                if client.as_mut().is_some_and(|link| link.try_receive(0) != Ok(None)) {
                    return Err(left_early(rank));
                }
            }
        }
    }

    /// Admits a pending connection as a rank, or tells it why not.
    fn consider(
        &mut self,
        job: &Job,
        connection: PendingConnection,
        message: Message,
    ) -> Result<()> {
        let PendingConnection { link, challenge, .. } = connection;
        let Message::Join { rank, size, nonce, proof, credential } = message else { return Ok(()) };
        let handshake = Handshake { challenge, nonce, rank, size };
        let (rank, size) = (rank as usize, size as usize);
        let reason = if !handshake.accepts(Side::Client, &job.key, &proof) {
            format!("its job key (UCC_JOB_KEY) differs from rank {}'s", job.rank)
        } else if !job.accepts(&credential, &proof) {
            NO_CREDENTIAL.to_owned()
        } else if size != job.size || rank >= size {
            format!("it expects {size} ranks, and rank {} expects {}", job.rank, job.size)
        } else if rank == job.rank || self.clients[rank].is_some() {
            "another process already has that rank".to_owned()
        } else {
            let proof = handshake.proof(Side::Server, &job.key);
            link.tell(&Message::Welcome(job.rank as u32, proof, job.credential(&proof)));
            self.clients[rank] = Some(link);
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
        let mut missing: Vec<_> = others(job).collect();
        loop {
            for rank in std::mem::take(&mut missing) {
                match self.clients[rank].as_mut().map(|link| link.try_receive(RANK_LIMIT)) {
                    Some(Ok(Some(Message::Data(part)))) => parts[rank] = part,
                    Some(Ok(None)) => missing.push(rank),
                    _ => return Err(left_early(rank)),
                }
            }
            if missing.is_empty() {
                return concatenate(&parts);
            }
            let awaited = missing.iter().flat_map(|&rank| &self.clients[rank]);
            if !socket::wait(awaited.map(Link::readable), deadline) {
                return Err(late(job, &missing, "did not answer during set-up", ""));
            }
        }
    }

    fn broadcast(&self, job: &Job, bytes: Vec<u8>) -> Result<()> {
        let (frame, deadline) = (Message::Data(bytes).encode(), Instant::now() + job.timeout);
        for (rank, link) in self.clients.iter().enumerate() {
            // A client that has gone is named by the next exchange, on every rank alike.
            if link.as_ref().is_some_and(|link| link.send(&frame, deadline) == Err(Broken::Silent))
            {
                return Err(late(job, &[rank], "did not answer during set-up", ""));
            }
        }
        Ok(())
    }

    fn fail(&self, error: &Error) {
        let message = Message::failed(error);
        self.clients.iter().flatten().for_each(|link| link.tell(&message));
    }
}

fn others(job: &Job) -> impl Iterator<Item = usize> {
    (0..job.size).filter(|&rank| rank != job.rank)
}

/// What may keep the missing ranks away. It is no error, since they may only be late.
fn doubt(job: &Job, missing: usize) -> Option<&'static str> {
    let (Place::Network { hosts, .. }, None) = (&job.place, job.doubt) else { return job.doubt };
    let is_elsewhere = job.server == Server::RankZero
        && missing == job.size - 1
        && !hosts.iter().any(|host| socket::is_this_node(host));
    is_elsewhere.then_some(
        "that is not its own address: unless it is forwarded, set UCC_MASTER_ADDR to rank 0's host",
    )
}

pub(super) fn listen(job: &Job) -> Result<Listener> {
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
            _ => "",
        };
        let problem = format!("rank {} cannot listen {}: {error}{hint}", job.rank, job.place);
        return Err(Error::new(ErrorKind::NoResource, problem));
    }
}

/// Challenges new connections, few enough at a time that each is heard before it can be dropped.
fn accept(
    listener: &Listener,
    pending: &mut VecDeque<PendingConnection>,
    limit: usize,
) -> Result<()> {
    for _ in 0..limit / 2 {
        match listener.accept().and_then(|socket| Ok((Link::new(socket), socket::random()?))) {
            Ok((link, challenge)) => {
                link.tell(&Message::Challenge(challenge));
                pending.push_back(PendingConnection { link, challenge, since: Instant::now() });
                pending.drain(..pending.len().saturating_sub(limit));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                let problem =
                    format!("the listening rank needs a descriptor for each other: {error}");
                let oldest =
                    pending.front().ok_or_else(|| Error::new(ErrorKind::NoResource, problem))?;
                // A rank answers at once. Dropping it would only make it come again, for ever.
                if oldest.since.elapsed() > Duration::from_secs(1) {
                    pending.pop_front();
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
