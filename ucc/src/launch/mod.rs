//! Starts the ranks of a job as processes on this node, as `ucc_run` does.
//!
//! ```no_run
//! use std::process::Command;
//!
//! let outcome = ucc::launch::Launcher::new(4).run(|_rank| Command::new("./train"))?;
//! std::process::exit(outcome.exit_code().into());
//! # Ok::<(), ucc::Error>(())
//! ```

pub(crate) mod cores;
mod signals;

use std::fmt;
use std::io::{self, IsTerminal};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use self::signals::Signals;
use crate::{Error, ErrorKind, Result, bootstrap};

/// The most ranks that one launch starts.
pub const MAX_RANKS: usize = 4096;
/// How long the others get to report a rank's failure themselves.
const TIME_TO_REPORT: Duration = Duration::from_millis(300);
/// How long ranks get between a signal and `SIGKILL`.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// How to start a job's ranks.
#[derive(Clone, Debug)]
pub struct Launcher {
    ranks: usize,
    bind: bool,
    keep_going: bool,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub enum Outcome {
    /// Every rank exited with 0.
    Success,
    /// A rank exited with another status, or was killed.
    #[non_exhaustive]
    Failed {
        /// The first rank to fail.
        rank: usize,
        /// How it ended.
        status: ExitStatus,
    },
    /// The launcher got this signal, and passed it on.
    Interrupted(i32),
}

impl Launcher {
    /// A launcher of `ranks` processes.
    pub fn new(ranks: usize) -> Self {
        Self { ranks, bind: false, keep_going: false }
    }

    /// Gives each rank its own share of this process's cores, if there are enough for all.
    #[must_use]
    pub fn bind(self, bind: bool) -> Self {
        Self { bind, ..self }
    }

    /// Lets the other ranks run on when one fails.
    #[must_use]
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going, ..self }
    }

    /// Starts each rank's command and waits until all have ended. Only rank 0 reads the input.
    ///
    /// It handles `SIGINT`, `SIGTERM`, `SIGHUP` and `SIGCHLD` meanwhile, so a process's launches
    /// take turns. If this process is killed, the kernel kills the ranks.
    pub fn run(&self, mut command: impl FnMut(usize) -> Command) -> Result<Outcome> {
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            let problem = format!("a launch has 1 to {MAX_RANKS} ranks, not {}", self.ranks);
            return Err(Error::invalid(problem));
        }
        let key = bootstrap::random_key()?;
        let shares = if self.bind { cores::shares(self.ranks) } else { None };
        let signals = Signals::catch().map_err(cannot("handle signals"))?;
        // A group of its own lets a rank's children be ended with it, but costs it the terminal.
        let mut ranks = Ranks { running: Vec::new(), own_groups: !io::stdin().is_terminal() };
        for rank in 0..self.ranks {
            let mut command = command(rank);
            command.env(bootstrap::RANK, rank.to_string()).env(bootstrap::JOB_KEY, &key);
            command.env(bootstrap::WORLD_SIZE, self.ranks.to_string());
            command.env(bootstrap::RUN_PID, std::process::id().to_string());
            command.env_remove(bootstrap::ADDRESS);
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            if ranks.own_groups {
                command.process_group(0);
            }
            signals::die_with_this_thread(&mut command);
            if let Some(shares) = &shares {
                cores::bind(&mut command, &shares[rank]);
            }
            let what = format!("start {}", command.get_program().display());
            ranks.running.push((rank, command.spawn().map_err(cannot(&what))?));
        }
        Ok(self.supervise(ranks, &signals))
    }

    fn supervise(&self, mut ranks: Ranks, signals: &Signals) -> Outcome {
        let mut outcome = Outcome::Success;
        let mut next_signal = None;
        loop {
            let failure = ranks.reap();
            if let Some(signal) = signals.take() {
                let repeated = matches!(outcome, Outcome::Interrupted(_));
                next_signal = Some((Instant::now(), if repeated { libc::SIGKILL } else { signal }));
                if !matches!(outcome, Outcome::Failed { .. }) {
                    outcome = Outcome::Interrupted(signal);
                }
            }
            if let (Outcome::Success, Some((rank, status))) = (outcome, failure) {
                outcome = Outcome::Failed { rank, status };
                let when = Instant::now() + TIME_TO_REPORT;
                next_signal = (!self.keep_going).then_some((when, libc::SIGTERM));
            }
            if ranks.running.is_empty() {
                return outcome;
            }
            if let Some((_, signal)) = next_signal.filter(|&(when, _)| when <= Instant::now()) {
                ranks.signal(signal);
                next_signal = Some((Instant::now() + TIME_TO_EXIT, libc::SIGKILL));
            }
            signals.wait(next_signal.map(|(when, _)| when));
        }
    }
}

/// The ranks that have not been waited for. Dropping it kills them.
struct Ranks {
    running: Vec<(usize, Child)>,
    own_groups: bool,
}

impl Ranks {
    /// Forgets the ranks that have ended, and gives the likeliest cause among their failures.
    fn reap(&mut self) -> Option<(usize, ExitStatus)> {
        let mut failures = Vec::new();
        self.running.retain_mut(|(rank, child)| match child.try_wait() {
            Ok(Some(status)) if !status.success() => {
                failures.push((*rank, status));
                if self.own_groups {
                    signals::send(child, true, libc::SIGKILL);
                }
                false
            }
            ended => matches!(ended, Ok(None)),
        });
        failures.into_iter().min_by_key(|(_, status)| status.signal().is_none())
    }

    fn signal(&self, signal: i32) {
        self.running.iter().for_each(|(_, child)| signals::send(child, self.own_groups, signal));
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        for (_, child) in &mut self.running {
            let _ = child.wait();
        }
    }
}

impl Outcome {
    /// The status for the launcher to exit with: the failed rank's, or 128 plus a signal.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed { status, .. } => {
                status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
            }
            Self::Interrupted(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => formatter.write_str("all ranks succeeded"),
            Self::Failed { rank, status } => write!(formatter, "rank {rank} failed ({status})"),
            Self::Interrupted(signal) => write!(formatter, "interrupted by signal {signal}"),
        }
    }
}

fn cannot(what: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        let kind = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => ErrorKind::InvalidArgument,
            _ => ErrorKind::NoResource,
        };
        Error::new(kind, format!("cannot {what}: {error}"))
    }
}
