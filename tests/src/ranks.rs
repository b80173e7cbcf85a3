//! Runs part of a test as the ranks of a job, each a new process of the test's own binary.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use ucc::Context;

/// Tells a process that it is a rank, and of which of its test's jobs.
const JOB_NUMBER: &str = "UCC_TEST_JOB";
const RANK: &str = "UCC_TEST_RANK";
/// The seconds that a job may take, unless its test says otherwise.
const WATCHDOG: &str = "UCC_TEST_WATCHDOG";
/// What a rank prints when its part has returned, so that a rank which ran nothing cannot pass.
const FINISHED: &str = "<rank finished>";
/// How long the others get to say what they saw, once a rank has failed.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);

/// A job within a test.
///
/// Each rank runs the test from its start, skips the jobs before its own, and exits at the end of
/// that. So what a test does outside its jobs must be cheap, repeatable and on the test's thread.
///
/// ```no_run
/// ucc_tests::Ranks::new(3).env("UCC_TUNE", "barrier:@knomial").run(|context| {
///     context.world().barrier()
/// });
/// ```
#[derive(Clone)]
#[must_use]
pub struct Ranks {
    size: usize,
    /// For one rank, or for all.
    variables: Vec<(Option<usize>, String, String)>,
    doomed: Vec<usize>,
    wrapper: Vec<String>,
    prefixes: Vec<(usize, String)>,
    watchdog: Duration,
}

/// What a job's processes have written, in the process that started it. In a rank it is empty.
pub struct Outputs(Option<Vec<String>>);

impl Outputs {
    /// Calls `check` with each process's standard output and error, where they are known.
    pub fn inspect(self, check: impl FnOnce(&[String])) {
        self.0.as_deref().map(check);
    }
}

impl Ranks {
    /// A job of `size` ranks.
    pub fn new(size: usize) -> Self {
        let (variables, doomed, wrapper, prefixes) = Default::default();
        let seconds = |text: String| text.parse().expect("UCC_TEST_WATCHDOG is whole seconds");
        let watchdog = Duration::from_secs(std::env::var(WATCHDOG).map_or(120, seconds));
        Self { size, variables, doomed, wrapper, prefixes, watchdog }
    }

    /// Sets a variable for all ranks. Later values win.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((None, name.into(), value.to_string()));
        self
    }

    /// Sets a variable for one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name.into(), value.to_string()));
        self
    }

    /// Starts one rank through a command that replaces itself with it, such as `nsenter`.
    pub fn rank_prefix(mut self, rank: usize, words: &[String]) -> Self {
        self.prefixes.extend(words.iter().map(|word| (rank, word.clone())));
        self
    }

    /// Whether this process is a rank, as opposed to the test that starts the ranks.
    pub fn is_rank() -> bool {
        std::env::var_os(RANK).is_some()
    }

    /// A job with a rank for each entry of `nodes`, which says what node it pretends to be on.
    pub fn on_nodes(nodes: &[usize]) -> Self {
        let place = |job: Self, (rank, node)| job.rank_env(rank, "UCC_NODE_ID", node);
        nodes.iter().enumerate().fold(Self::new(nodes.len()), place)
    }

    /// Expects `rank` to end before its part returns. If it is stopped, it is killed at the end.
    pub fn expect_death(mut self, rank: usize) -> Self {
        self.doomed.push(rank);
        self
    }

    /// Sets how long the job may take. The default is `UCC_TEST_WATCHDOG` seconds, or 120.
    pub fn watchdog(self, watchdog: Duration) -> Self {
        Self { watchdog, ..self }
    }

    /// Runs `body` on every rank, with the context that the environment gives.
    #[track_caller]
    pub fn run(self, body: impl FnOnce(&Context) -> ucc::Result<()>) -> Outputs {
        self.run_bare(|_| body(&Context::from_env()?))
    }

    /// Runs `body` on every rank, and leaves it to make a context. It gets the rank.
    #[track_caller]
    pub fn run_bare(self, body: impl FnOnce(usize) -> ucc::Result<()>) -> Outputs {
        self.run_processes(self.size, self.size, body)
    }

    /// Runs `body` on every rank, as threads of one new process.
    #[track_caller]
    pub fn run_threads(self, body: impl Fn(&Context) -> ucc::Result<()> + Sync) -> Outputs {
        self.run_processes(1, 1, |_| ucc::run_threads(self.size, body).map(drop))
    }

    /// Runs `body` on the ranks that `launcher`, such as `["mpirun", "-np", "2"]`, starts.
    #[track_caller]
    pub fn run_under(
        mut self,
        launcher: &[&str],
        body: impl FnOnce() -> ucc::Result<()>,
    ) -> Outputs {
        self.wrapper = launcher.iter().map(|word| word.to_string()).collect();
        self.run_processes(1, self.size, |_| body())
    }

    #[track_caller]
    fn run_processes(
        &self,
        processes: usize,
        finishers: usize,
        body: impl FnOnce(usize) -> ucc::Result<()>,
    ) -> Outputs {
        thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
        let job = JOBS.replace(JOBS.get() + 1);
        let number = |name| std::env::var(name).ok().and_then(|text| text.parse::<usize>().ok());
        match number(JOB_NUMBER) {
            None => Outputs(Some(self.supervise(job, processes, finishers / processes))),
            Some(own) if own != job => Outputs(None),
            Some(_) => {
                let outcome = body(number(RANK).expect("it is set with the job's number"));
                outcome.unwrap_or_else(|error| panic!("{error:?}"));
                println!("{FINISHED}");
                std::process::exit(0)
            }
        }
    }

    #[track_caller]
    fn supervise(&self, job: usize, processes: usize, finishers_each: usize) -> Vec<String> {
        let mut ranks: Vec<_> =
            (0..processes).map(|rank| self.start(job, rank, processes)).collect();
        let mut deadline = Instant::now() + self.watchdog;
        let is_awaited = |rank: &usize| !self.doomed.contains(rank);
        let everyone_is_doomed = !(0..processes).any(|rank| is_awaited(&rank));
        while Instant::now() < deadline {
            ranks.iter_mut().for_each(Process::refresh);
            let awaited = (0..processes).filter(|rank| everyone_is_doomed || is_awaited(rank));
            let statuses: Vec<_> = awaited.map(|rank| ranks[rank].status).collect();
            if statuses.iter().all(Option::is_some) {
                break;
            }
            if !everyone_is_doomed && statuses.iter().flatten().any(|status| !status.success()) {
                deadline = deadline.min(Instant::now() + TIME_TO_REPORT);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let outputs: Vec<_> = ranks.iter().map(Process::output).collect();
        let as_expected = |rank: usize| {
            let finished = outputs[rank].matches(FINISHED).count() == finishers_each;
            let status = ranks[rank].status;
            match is_awaited(&rank) {
                true => finished && status.is_some_and(|status| status.success()),
                false => !finished && !outputs[rank].contains("panicked at"),
            }
        };
        if !(0..processes).all(as_expected) || Instant::now() >= deadline {
            let describe = |(rank, (process, output)): (usize, (&Process, &String))| {
                let status = process.status.map_or_else(|| process.threads(), |it| it.to_string());
                format!("\n===== rank {rank}: {status} =====\n{}", output.trim())
            };
            let report: String = ranks.iter().zip(&outputs).enumerate().map(describe).collect();
            panic!("job {job} of {} ranks failed, with {:?}{report}", self.size, self.variables);
        }
        outputs
    }

    fn start(&self, job: usize, rank: usize, processes: usize) -> Process {
        let thread = std::thread::current();
        let test = thread.name().expect("jobs start on the test's own thread");
        let binary = std::env::current_exe().expect("the test binary has a path");
        let prefix = self.prefixes.iter().filter(|(of, _)| *of == rank).map(|(_, word)| word);
        let mut words =
            prefix.chain(&self.wrapper).map(Into::into).chain([binary.into_os_string()]);
        let mut command = Command::new(words.next().expect("there is the binary at least"));
        command.args(words).args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command.env(JOB_NUMBER, job.to_string()).env(RANK, rank.to_string());
        if self.wrapper.is_empty() {
            command.env("UCC_RANK", rank.to_string()).env("UCC_WORLD_SIZE", processes.to_string());
            command.env("UCC_JOB_KEY", format!("{} {test} {job}", std::process::id()));
        }
        // Keeps the developer's own ~/ucc.conf out.
        command.env("UCC_CONFIG_FILE", "").env_remove("UCC_MASTER_ADDR");
        let applies = |(only, ..): &&(Option<usize>, _, _)| only.is_none_or(|only| only == rank);
        command.envs(self.variables.iter().filter(applies).map(|(_, name, value)| (name, value)));
        Process::start(command)
    }
}

/// A child and its output. It is killed with this value, or with this thread.
struct Process {
    child: Child,
    output: File,
    status: Option<ExitStatus>,
}

impl Process {
    fn start(mut command: Command) -> Self {
        // SAFETY: the name is a C string, the descriptor is new, and the closure makes one system
        // call.
        let output = unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
                Ok(())
            });
            let descriptor = libc::memfd_create(c"rank output".as_ptr(), libc::MFD_CLOEXEC);
            assert!(descriptor >= 0, "no descriptor for a rank's output");
            libc::fcntl(descriptor, libc::F_SETFL, libc::O_APPEND);
            File::from_raw_fd(descriptor)
        };
        let copy = || output.try_clone().expect("no descriptor for a rank's output");
        command.stdin(Stdio::null()).stdout(copy()).stderr(copy());
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, output, status: None }
    }

    fn refresh(&mut self) {
        self.status = self.child.try_wait().expect("it is this process's child");
    }

    /// Says where each thread of a process that still runs is waiting.
    fn threads(&self) -> String {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.child.id()));
        let threads = tasks.into_iter().flatten().flatten().map(|task| {
            let read = |name| std::fs::read_to_string(task.path().join(name)).unwrap_or_default();
            format!("{} in {}", read("comm").trim(), read("wchan"))
        });
        format!("still running ({})", Vec::from_iter(threads).join(", "))
    }

    fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().map_or(0, |file| file.len() as usize)];
        self.output.read_exact_at(&mut bytes, 0).expect("the output only grows");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Ends this process as `kill -9` would.
pub fn die() -> ! {
    // SAFETY: takes no pointer.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be caught")
}
