//! Starts the ranks as processes or threads, or joins a launcher's job.

use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;

use clap::Args;
use ucc::bootstrap::{Job, ThreadOob};
use ucc::launch::{Launcher, MAX_RANKS, Outcome};

use crate::error::{Error, Result, refuse};
use crate::rank::{Meeting, MemoryKind, Rank, RankKind, count_gpus};
use crate::verdict;

/// What each rank does.
pub type Work<'a> = &'a (dyn Fn(&Rank) -> Result + Sync);

/// The flags that say how ranks start.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Ranks")]
pub struct LaunchFlags {
    /// Start N ranks on this machine [default: 2, or one per GPU if there are more]
    #[arg(long, value_name = "N", value_parser = ranks)]
    pub np: Option<usize>,

    /// Make the ranks threads of one process
    #[arg(long)]
    pub threads: bool,

    /// Do not give each rank cores of its own
    #[arg(long)]
    pub no_bind: bool,
}

/// The help of `--np` for a command that has another default.
pub fn np_default(default: &'static str) -> impl FnOnce(clap::Arg) -> clap::Arg {
    move |np| np.help(format!("Start N ranks on this machine [default: {default}]"))
}

fn ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected 1 to {MAX_RANKS} ranks"))
}

impl LaunchFlags {
    /// Runs `work` on every rank, and gives the status to exit with. An error of a rank is reported
    /// once, here; one that this returns came before any rank started.
    ///
    /// Ranks that are processes run the same command line again, and so come back to this call.
    /// `ranks` replaces their usual number where no `--np` is given.
    pub fn run(&self, ranks: Option<usize>, memory: MemoryKind, work: Work) -> Result<u8> {
        let gpus = if memory.is_device() { count_gpus()? } else { 0 };
        let job = Job::from_env()?;
        if let Some(launcher) = job.launcher() {
            let size = job.size();
            match (self.np.filter(|&np| np != size), self.threads) {
                (None, false) => return join(job, memory, work),
                // A launcher's only process is free to start ranks of its own.
                _ if size == 1 => {}
                (Some(np), _) => refuse!("--np is {np}, but {launcher} has started {size} ranks"),
                (None, true) => refuse!("--threads cannot join the {size} processes of {launcher}"),
            }
        }
        let ranks = self.np.or(ranks).unwrap_or(gpus.max(2));
        if self.threads { self.threads(ranks, memory, work) } else { self.processes(ranks) }
    }

    fn processes(&self, ranks: usize) -> Result<u8> {
        let program = std::env::current_exe()
            .map_err(|error| Error::Failed(format!("cannot find this program's file: {error}")))?;
        let outcome = Launcher::new(ranks).bind(!self.no_bind).run(|_| {
            let mut rank = Command::new(&program);
            rank.args(std::env::args_os().skip(1));
            rank
        })?;
        // A rank that exits has said why. One that was killed has not.
        if matches!(outcome, Outcome::Failed { status, .. } if status.code().is_none()) {
            verdict::report(&Error::Failed(outcome.to_string()));
        }
        Ok(outcome.exit_code())
    }

    fn threads(&self, ranks: usize, memory: MemoryKind, work: Work) -> Result<u8> {
        std::thread::scope(|scope| {
            let start = |(rank, meeting): (usize, ThreadOob)| {
                let thread = std::thread::Builder::new().name(format!("rank {rank}"));
                thread.spawn_scoped(scope, move || {
                    if !self.no_bind {
                        ucc::internals::bind_thread(rank, ranks);
                    }
                    be_rank(Box::new(meeting), RankKind::Threads, memory, work)
                })
            };
            let threads = ThreadOob::group(ranks).into_iter().enumerate().map(start);
            let threads = threads.collect::<Result<Vec<_>, _>>();
            let threads = threads
                .map_err(|error| Error::Failed(format!("cannot start a rank's thread: {error}")))?;
            Ok(threads.into_iter().map(|thread| thread.join().unwrap_or(1)).fold(0, u8::max))
        })
    }
}

/// Runs `work` as this process's rank of `job`, as [`LaunchFlags::run`] does.
pub fn join(mut job: Job, memory: MemoryKind, work: Work) -> Result<u8> {
    // A bad configuration is reported once for the whole job, when its ranks have met.
    if let Ok(timeout) = ucc::Config::from_env().and_then(|it| it.get(&ucc::bootstrap::TIMEOUT)) {
        job = job.with_timeout(timeout);
    }
    Ok(match job.connect() {
        Ok(meeting) => be_rank(Box::new(meeting), RankKind::Processes, memory, work),
        Err(error) => {
            verdict::report(&error.into());
            1
        }
    })
}

fn be_rank(meeting: Meeting, kind: RankKind, memory: MemoryKind, work: Work) -> u8 {
    let outcome = verdict::settle(meeting, Ok(())).and_then(|meeting| {
        let meeting = Rc::new(RefCell::new(meeting));
        let outcome = Rank::new(meeting.clone(), kind, memory).and_then(|rank| rank.run(work));
        verdict::settle(Rc::into_inner(meeting).expect("the rank is gone").into_inner(), outcome)
    });
    outcome.err().unwrap_or(0)
}
