//! How the ranks of a job first find each other.
//!
//! A [`Job`] says which rank this process is and where the ranks meet. [`Job::connect`] holds the
//! meeting and gives an [`Oob`](crate::Oob) for making a context. Ranks that are threads of one
//! process use [`ThreadOob`].

mod client;
mod detect;
mod launcher;
mod link;
mod message;
#[cfg(feature = "mpi")]
mod mpi;
mod munge;
mod rendezvous;
mod server;
mod service;
mod slurm;
mod socket;
#[cfg(test)]
mod tests;
mod threads;

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

#[cfg(feature = "mpi")]
pub use mpi::MpiOob;
pub use rendezvous::Rendezvous;

pub use threads::ThreadOob;

use self::message::Proof;
use self::munge::Munge;
use crate::config::Setting;
use crate::{Config, Error, ErrorKind, Result};

pub(crate) use launcher::{ADDRESS, JOB_KEY, RANK, RUN_PID, WORLD_SIZE};
pub(crate) use socket::random_key;

/// The setting for [`Job::with_timeout`].
pub static TIMEOUT: Setting<Duration> =
    Setting::new("BOOTSTRAP_TIMEOUT", "300s", "How long a rank waits for the others to start.");

/// The most ranks that can meet. It bounds what a wrong size makes rank 0 allocate.
const MAX_RANKS: usize = 1 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a set-up that looks wrong goes on before that is said.
const TIME_TO_DOUBT: Duration = Duration::from_secs(2);
const NO_CREDENTIAL: &str = "MUNGE does not show it to be of the same user (if it is, and only some \
                             ranks have MUNGE, give every rank the same UCC_JOB_KEY)";
/// Any longer wait counts as this long, so that deadlines do not overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// This process's place in a job, and where the job's ranks meet.
#[derive(Clone, PartialEq, Eq)]
pub struct Job {
    rank: usize,
    size: usize,
    launcher: Option<&'static str>,
    place: Place,
    /// What a rank must know to be admitted. It never travels.
    key: String,
    credentials: Credentials,
    timeout: Duration,
    server: Server,
    /// What knows the place and the key better. Without it, they may be incomplete.
    service: Option<service::Service>,
    /// Whether all hosts were up before any rank started, so that a name will not appear later.
    has_all_hosts: bool,
    /// Why ranks on other nodes cannot join, in case that there are any.
    doubt: Option<&'static str>,
}

/// What MUNGE adds to a key that may be no secret.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Credentials {
    Unused,
    /// Other ranks may be under Slurm, as where one has started this by ssh.
    Shown,
    /// Only Slurm promises that all nodes share MUNGE's key and the users' numbers.
    Demanded,
}

/// Which rank listens for the others, and relays their exchanges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    RankZero,
    This,
    Another,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    /// An abstract Unix socket, named by a hash of the key.
    ThisNode,
    /// A TCP port of the server's, and the names or addresses to try for it.
    Network { hosts: Vec<String>, port: u16 },
}

impl Job {
    /// The job that `ucc_run`, mpirun, srun, torchrun or variables such as `UCC_RANK` describe,
    /// or else a job of one. It waits for no other rank.
    ///
    /// It fails under a launcher that does not say enough.
    pub fn from_env() -> Result<Self> {
        let text = |(name, value): (OsString, OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        detect::job(&launcher::Variables::new(std::env::vars_os().filter_map(text)))
    }

    /// A job of one rank.
    pub fn alone() -> Self {
        Self {
            rank: 0,
            size: 1,
            launcher: None,
            place: Place::ThisNode,
            key: String::new(),
            credentials: Credentials::Unused,
            timeout: DEFAULT_TIMEOUT,
            server: Server::RankZero,
            service: None,
            has_all_hosts: false,
            doubt: None,
        }
    }

    /// A job of one user's processes on this node, told apart from others by `name`. It opens no
    /// network port and leaves no file.
    pub fn local(rank: usize, size: usize, name: &str) -> Result<Self> {
        let problem = if !(1..=MAX_RANKS).contains(&size) {
            format!("a job has 1 to {MAX_RANKS} ranks, not {size}")
        } else if rank >= size {
            format!("rank {rank} is outside a job of {size} ranks")
        } else {
            let key = format!("{} {name}", rustix::process::geteuid().as_raw());
            return Ok(Self { rank, size, key, ..Self::alone() });
        };
        Err(Error::invalid(problem))
    }

    /// A job that meets at rank 0's `host` and `port`, and admits only ranks that know `key`.
    ///
    /// Without a key no port is opened: the job stays on this node, which `host` must then name.
    pub fn at(rank: usize, size: usize, host: &str, port: u16, key: Option<&str>) -> Result<Self> {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || port == 0 {
            let problem = format!("ranks cannot meet at host \"{host}\", port {port}");
            return Err(Error::invalid(problem));
        }
        match key.filter(|key| !key.is_empty()) {
            Some(key) => {
                let place = Place::Network { hosts: vec![host.to_owned()], port };
                Ok(Self { place, key: key.to_owned(), ..Self::local(rank, size, key)? })
            }
            None if size == 1 || socket::is_this_node(host) => {
                let doubt = "ranks on other nodes cannot join without UCC_JOB_KEY";
                let doubt = (!socket::is_loopback(host)).then_some(doubt);
                Ok(Self { doubt, ..Self::local(rank, size, &format!("port {port}"))? })
            }
            None => Err(detect::needs_key()),
        }
    }

    /// Sets how long to wait for the other ranks. The default is five minutes.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_TIMEOUT), ..self }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// What [`from_env`](Self::from_env) found to have started this process, if anything.
    pub fn launcher(&self) -> Option<&'static str> {
        self.launcher
    }

    /// Waits until every rank has come, in any order. A job may meet any number of times in turn.
    pub fn connect(&self) -> Result<Rendezvous> {
        let meeting = Rendezvous::meet(self);
        service::farewell::note_meeting(meeting.is_err());
        meeting
    }

    fn munge(&self) -> Option<&'static Munge> {
        (self.credentials != Credentials::Unused).then(Munge::get)?
    }

    /// What goes with a proof of the key.
    fn credential(&self, proof: &Proof) -> Vec<u8> {
        self.munge().map(|munge| munge.credential(proof)).unwrap_or_default()
    }

    fn accepts(&self, credential: &[u8], proof: &Proof) -> bool {
        self.credentials != Credentials::Demanded
            || self.munge().is_none_or(|munge| munge.accepts(credential, proof))
    }
}

// By hand, to keep the key out of logs.
impl fmt::Debug for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut job = formatter.debug_struct("Job");
        job.field("rank", &self.rank).field("size", &self.size);
        job.field("launcher", &self.launcher).field("place", &self.place).finish_non_exhaustive()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ThisNode => formatter.write_str("on this node"),
            Self::Network { hosts, port } if hosts.is_empty() => {
                write!(formatter, "at port {port}")
            }
            Self::Network { hosts, port } => {
                write!(formatter, "at {} port {port}", hosts.join(" or "))
            }
        }
    }
}

fn config(problem: String) -> Error {
    Error::new(ErrorKind::Config, problem)
}

/// Logs a warning, also before any context has set up the logger.
fn warn(text: &str) {
    if log::max_level() == log::LevelFilter::Off {
        let _ = Config::from_env().and_then(|config| config.init_logging());
    }
    ucc_core::logging::emit!(Warn, "{text}");
}

fn left_early(rank: usize) -> Error {
    Error::at_rank(ErrorKind::PeerLost, rank, format!("rank {rank} left during set-up"))
}

/// Joins the ranks' contributions, which must be equally long.
fn concatenate(parts: &[Vec<u8>]) -> Result<Vec<u8>> {
    let Some(rank) = parts.iter().position(|part| part.len() != parts[0].len()) else {
        return Ok(parts.concat());
    };
    let (theirs, first) = (parts[rank].len(), parts[0].len());
    let problem = format!("in set-up, rank {rank} gave {theirs} bytes and rank 0 gave {first}");
    Err(Error::at_rank(ErrorKind::Mismatch, rank, problem))
}
