//! The out-of-band channel among a job's processes.

use super::Job;
use super::client::Client;
use super::server::Server;
use crate::{Error, Oob, Result};
use ucc_core::logging;

/// The ranks of a [`Job`], each connected to rank 0. Dropping it closes the connections.
pub struct Rendezvous {
    job: Job,
    role: Role,
    result: Option<Vec<u8>>,
}

enum Role {
    Alone,
    Server(Server),
    Client(Client),
    Failed(Error),
}

impl Rendezvous {
    pub(super) fn meet(job: &Job) -> Result<Self> {
        logging::emit!(Debug, "meeting the other ranks of {job:?}");
        let role = match (job.rank, job.size) {
            (_, 1) => Role::Alone,
            (0, _) => Role::Server(Server::admit_all(job)?),
            _ => Role::Client(Client::join(job)?),
        };
        Ok(Self { job: job.clone(), role, result: None })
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
