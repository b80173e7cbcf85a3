//! The context, and the ways to make one.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use parking_lot::Mutex;
use ucc_tl_shm::MAX_PEERS;

use crate::bootstrap::{self, Job, ThreadOob};
use crate::launch::MAX_RANKS;
use crate::transport::{Counters, TransportEntry};
use crate::{Config, Error, ErrorKind, Oob, Result, Team, components, raw};

/// One rank's connections to the other ranks of its job.
///
/// They stay open until the context and all its teams and requests have been dropped.
pub struct Context {
    world: Team,
}

impl Context {
    /// Joins the job that started this process, with the settings of the environment. Without a
    /// launcher, the process is a job of one. See [`Job::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Makes a context of a communicator's ranks, in its order. All of them call it.
    ///
    /// The context does not use MPI afterwards.
    #[cfg(feature = "mpi")]
    pub fn from_mpi(communicator: &impl mpi::topology::Communicator) -> Result<Self> {
        Self::builder().build_with(&mut bootstrap::MpiOob::new(communicator))
    }

    /// Starts to describe a context with settings, a bootstrap or transports of your own.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// The team of all ranks.
    #[inline]
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// Moves all posted operations on, without waiting.
    #[inline]
    pub fn progress(&self) {
        self.raw().progress();
    }

    /// What each transport in use has carried, by its name.
    pub fn counters(&self) -> Vec<(&'static str, Counters)> {
        self.raw().counters()
    }

    /// How often each path has run, by its name. `shm.single_copy` and the like count the messages
    /// that came by that way, and `copy.vector` and the like the long copies within this rank.
    ///
    /// They are for diagnosis: which paths exist may change between releases.
    pub fn path_counters(&self) -> Vec<(String, u64)> {
        self.raw().path_counters()
    }

    /// Drops the context, and returns any error that has reached the world: see [`Team::close`].
    pub fn close(self) -> Result<()> {
        self.world.close()
    }

    /// The context in the raw tier.
    #[inline]
    pub fn raw(&self) -> &raw::Context {
        self.world.raw().context()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").field("world", &self.world).finish()
    }
}

/// What a [`Context`] is made with. Each way to build one waits for the other ranks.
///
/// ```
/// let mut config = ucc::Config::from_env()?;
/// config.set("UCC_TIMEOUT", "30s");
/// let context = ucc::Context::builder().config(config).progress_thread(true).build()?;
/// # Ok::<(), ucc::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ContextBuilder {
    config: Option<Config>,
    transports: Vec<TransportEntry>,
    progress_thread: bool,
    reproducible: Option<bool>,
}

impl ContextBuilder {
    /// Uses these settings in place of [`Config::from_env`].
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Adds a transport of your own. Every rank adds the same ones, in the same order.
    ///
    /// Among transports of equal reach, yours come before the library's. `UCC_TLS` applies to them.
    pub fn transport(mut self, transport: TransportEntry) -> Self {
        self.transports.push(transport);
        self
    }

    /// Has a thread move posted operations on while the program computes.
    pub fn progress_thread(self, progress_thread: bool) -> Self {
        Self { progress_thread, ..self }
    }

    /// Has floating-point reductions add in rank order, so that each element of a result depends
    /// only on the inputs. It overrides `UCC_REPRODUCIBLE`, and all ranks must agree on it.
    ///
    /// ```
    /// use ucc::{Allreduce, Context, Op};
    ///
    /// let sums = Context::builder().reproducible(true).run_threads(3, |context| {
    ///     let mut data = vec![[1e8_f32, 1.0, -1e8][context.world().rank()]; 100_000];
    ///     context.world().run(Allreduce::in_place(&mut data[..], Op::Sum))?;
    ///     Ok(data.iter().all(|&sum| sum == (1e8 + 1.0) - 1e8))
    /// })?;
    /// assert_eq!(sums, [true; 3]);
    /// # Ok::<(), ucc::Error>(())
    /// ```
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// Joins the job that started this process.
    pub fn build(&self) -> Result<Context> {
        let config = self.settings().ok();
        config.as_ref().map(Config::init_logging).transpose()?;
        let mut job = Job::from_env()?;
        if let Some(config) = config {
            job = job.with_timeout(config.get(&bootstrap::TIMEOUT)?);
        }
        // A rank with a broken file meets the others first, so that they learn of its failure.
        self.build_with(&mut job.connect()?)
    }

    /// Joins the ranks of `oob`: a [`Job`]'s meeting, or an allgather of your own.
    pub fn build_with(&self, oob: &mut dyn Oob) -> Result<Context> {
        let assemble = |config| Ok((components::assemble(&config, &self.transports)?, config));
        let parts = self.settings().and_then(assemble);
        let (components, config) = parts.inspect_err(|why| raw::Context::decline(oob, why))?;
        let context = raw::Context::connect(config, components, oob)?;
        if self.progress_thread {
            context.start_progress_thread()?;
        }
        let (_, size) = context.position().expect("the context is connected");
        Ok(Context { world: context.team(&Vec::from_iter(0..size), 0)?.into() })
    }

    /// As [`run_threads`], with contexts made by this builder.
    pub fn run_threads<T: Send>(
        &self,
        ranks: usize,
        body: impl Fn(&Context) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.check_room_for_threads(ranks)?;
        // The first failure is the cause, and the others follow from it.
        let first_failure = Mutex::new(None);
        let fail = |failure| _ = first_failure.lock().get_or_insert(failure);
        let rank = |oob: ThreadOob| {
            let mut oob = oob.blocking();
            let context = self.build_with(&mut oob).map_err(|error| fail(Ok(error))).ok()?;
            match catch_unwind(AssertUnwindSafe(|| body(&context))) {
                Ok(Ok(value)) => return Some(value),
                Ok(Err(error)) => fail(Ok(error)),
                Err(panic) => fail(Err(panic)),
            }
            context.world().abort("its thread has failed");
            None
        };
        let values = std::thread::scope(|scope| {
            let start = |oob: ThreadOob| {
                let thread = std::thread::Builder::new().name(format!("rank {}", oob.rank()));
                let started = thread.spawn_scoped(scope, move || rank(oob));
                started.map_err(|error| fail(Ok(cannot_start(&error)))).ok()
            };
            let threads: Vec<_> = ThreadOob::group(ranks).into_iter().filter_map(start).collect();
            let ended = threads.into_iter().map(|thread| thread.join());
            ended.filter_map(|value| value.unwrap_or_else(|panic| resume_unwind(panic))).collect()
        });
        match first_failure.into_inner() {
            None => Ok(values),
            Some(Ok(error)) => Err(error),
            Some(Err(panic)) => resume_unwind(panic),
        }
    }

    /// Refuses what would otherwise fail only after each pair of ranks had tried to connect.
    fn check_room_for_threads(&self, ranks: usize) -> Result<()> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            let problem = format!("a process runs 1 to {MAX_RANKS} ranks as threads, not {ranks}");
            return Err(Error::invalid(problem));
        }
        // Each rank's shared memory holds a descriptor.
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        let descriptors = ucc_core::descriptors::make_room_for(ranks).saturating_sub(in_use);
        let problem = if !self.transports.is_empty() {
            return Ok(());
        } else if ranks > MAX_PEERS {
            format!("shared memory joins at most {MAX_PEERS} threads, not {ranks}")
        } else if ranks > descriptors {
            format!(
                "{ranks} threads need a descriptor each, but {descriptors} are left (ulimit -n)"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::NoResource, problem))
    }

    fn settings(&self) -> Result<Config> {
        let mut config = self.config.clone().map_or_else(Config::from_env, Ok)?;
        if let Some(reproducible) = self.reproducible {
            config.set("REPRODUCIBLE", &reproducible.to_string());
        }
        Ok(config)
    }
}

/// Runs `body` as each of `ranks` threads, with a context for each, and returns their values in
/// rank order. If one fails or panics, the world is aborted and that failure is passed on.
///
/// It takes up to 1,024 ranks, or 4,096 with a transport of your own.
///
/// ```
/// assert_eq!(ucc::run_threads(3, |context| Ok(context.world().rank()))?, [0, 1, 2]);
/// # Ok::<(), ucc::Error>(())
/// ```
pub fn run_threads<T: Send>(
    ranks: usize,
    body: impl Fn(&Context) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Context::builder().run_threads(ranks, body)
}

fn cannot_start(error: &std::io::Error) -> Error {
    Error::new(ErrorKind::NoResource, format!("cannot start a rank's thread: {error}"))
}
