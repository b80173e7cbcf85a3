//! The out-of-band channel among a job's processes.

use std::time::Instant;

use super::client::Client;
use super::server::{self, Relay};
use super::service::Meeting;
use super::socket;
use super::{Job, Place, Server, TIME_TO_DOUBT, config, slurm};
use crate::{Error, Oob, Result};
use ucc_core::logging;

/// The ranks of a [`Job`], each connected to one of them. Dropping it closes the connections.
pub struct Rendezvous {
    job: Job,
    role: Role,
    result: Option<Vec<u8>>,
}

enum Role {
    Alone,
    Server(Relay),
    Client(Client),
    Failed(Error),
}

impl Rendezvous {
    pub(super) fn meet(job: &Job) -> Result<Self> {
        if job.size == 1 {
            return Ok(Self { job: job.clone(), role: Role::Alone, result: None });
        }
        let Meeting { mut job, listener, is_open } = match &job.service {
            Some(service) => service.ask(job)?,
            None => Meeting::at(job.clone()),
        };
        check_host(&mut job)?;
        logging::emit!(Debug, "meeting the other ranks of {job:?}");
        let listener = match job.server {
            _ if listener.is_some() => listener,
            Server::RankZero if job.rank != 0 => None,
            Server::Another => None,
            Server::RankZero | Server::This => Some(server::listen(&job)?),
        };
        let role = match listener {
            Some(listener) => Role::Server(Relay::admit_all(&job, listener)?),
            None => Role::Client(Client::join(&job, is_open)?),
        };
        Ok(Self { job, role, result: None })
    }

    /// Every rank's bytes, joined in rank order. All ranks give the same number.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let result = match &mut self.role {
            Role::Alone => Ok(mine.to_vec()),
            Role::Server(server) => server.allgather(&self.job, mine),
            Role::Client(client) => client.allgather(&self.job, mine),
            Role::Failed(error) => Err(error.clone()),
        };
        result.inspect_err(|error| self.role = Role::Failed(error.clone()))
    }
}

/// Makes every rank fail at once over a host's name that will never resolve.
fn check_host(job: &mut Job) -> Result<()> {
    let Place::Network { hosts, .. } = &mut job.place else { return Ok(()) };
    let ([host], true) = (&mut hosts[..], job.has_all_hosts) else { return Ok(()) };
    let start = Instant::now();
    while let Err(error) = socket::resolve(host, 0) {
        if let Some(address) = slurm::address_of(host).filter(|it| socket::resolve(it, 0).is_ok()) {
            *host = address;
        } else if start.elapsed() > TIME_TO_DOUBT {
            return Err(config(format!("{error}: set UCC_MASTER_ADDR to rank 0's address")));
        } else {
            // A name server may fail for a moment when all ranks ask at once.
            std::thread::sleep(TIME_TO_DOUBT / 2);
        }
    }
    Ok(())
}

impl Oob for Rendezvous {
    fn rank(&self) -> usize {
        self.job.rank
    }

    fn size(&self) -> usize {
        self.job.size
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        self.result = Some(self.allgather(mine)?);
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.result.take())
    }
}
