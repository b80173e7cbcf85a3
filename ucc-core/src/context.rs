//! The context: one rank's connections, and the lock around its engine.

use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::config::{self, AnySetting, Config};
use crate::device::DeviceDriver;
use crate::engine::{Devices, Engine};
use crate::pace::{Pace, Rest};
use crate::progress_thread::ProgressThread;
use crate::roster::Roster;
use crate::select::{Layer, Selector};
use crate::transport::{Counters, TransportEntry};
use crate::wire_up::{decline, wire_up};
use crate::{Error, ErrorKind, Oob, PendingTeam, Result, Team, host, logging};

/// How long a closing context keeps going for requests that were dropped while running.
const LINGER: Duration = Duration::from_secs(1);

/// A callback that calls the library announces the next completion from within itself. From this
/// depth on that is left to the loops further out, or many completions would overflow the stack.
const MAX_FIRING: usize = 32;

/// What a context is made of.
#[derive(Default)]
pub struct Components {
    /// The transports, best first. All ranks list the same ones; `UCC_TLS` is applied already.
    pub transports: Vec<TransportEntry>,
    /// The algorithms.
    pub layers: Vec<Layer>,
    /// Every setting of these components and of the core.
    pub settings: Vec<&'static dyn AnySetting>,
    /// The driver of device memory. Without one, all memory is taken to be the host's.
    pub device: Option<Arc<dyn DeviceDriver>>,
    /// Its name, if ranks may read each other's device memory in place. Otherwise they stage it.
    pub device_name: Option<&'static str>,
}

/// One rank's connections to other ranks. Clones share it, and so do its teams and requests.
#[derive(Clone)]
pub struct Context(Arc<Handle>);

/// Closes the context when its last user has gone. The progress thread is no such user.
struct Handle {
    shared: Arc<Shared>,
    thread: OnceLock<ProgressThread>,
    /// Serves the streams that calls were posted on.
    stream_thread: OnceLock<ProgressThread>,
    forks: u32,
}

pub(crate) struct Shared {
    engine: Mutex<Engine>,
    /// A copy of the engine's, so that an idle `progress` takes no lock.
    is_busy: AtomicBool,
    /// Threads that are driving progress in a wait.
    pub waiters: AtomicUsize,
    pub pace: Pace,
    pub config: Config,
    pub components: Components,
    pub token: u64,
    pub node: u64,
    world: OnceLock<Roster>,
    /// Dropped last.
    _flush: logging::FlushOnDrop,
}

impl Context {
    /// Makes a context that knows no other yet. Each of its teams needs an [`Oob`].
    #[doc(hidden)] // Not API.
    pub fn new(config: Config, components: Components) -> Result<Self> {
        config.init_logging()?;
        config.validate(&components.settings)?;
        let token = host::unique_token();
        let label = config.get(&config::core::NODE_ID)?;
        let devices = Devices::new(components.device.clone());
        let engine =
            Engine::new(&config, Selector::new(&config, &components.layers)?, devices, token)?;
        let shared = Shared {
            engine: Mutex::new(engine),
            is_busy: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
            pace: Pace::default(),
            config,
            components,
            token,
            node: if label.is_empty() { host::node_id() } else { host::digest(label) },
            world: OnceLock::new(),
            _flush: logging::FlushOnDrop,
        };
        let (thread, stream_thread, forks) =
            (OnceLock::new(), OnceLock::new(), host::watch_forks());
        Ok(Self(Arc::new(Handle { shared: Arc::new(shared), thread, stream_thread, forks })))
    }

    /// Makes a context together with the other ranks of `oob`, and waits for them.
    #[doc(hidden)] // Not API.
    pub fn connect(config: Config, components: Components, oob: &mut dyn Oob) -> Result<Self> {
        let context = Self::new(config, components).inspect_err(|why| Self::decline(oob, why))?;
        let (_, roster) = complete(wire_up(context.shared(), oob))?;
        context.shared().world.get_or_init(|| roster);
        Ok(context)
    }

    /// Takes the place of [`connect`](Self::connect) on a rank that has failed before it, so that
    /// the other ranks get its error and do not wait.
    #[doc(hidden)] // Not API.
    pub fn decline(oob: &mut dyn Oob, error: &Error) {
        complete(decline(oob, error.clone()));
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// Whether this is a forked child's copy, which must leave the parent's state alone.
    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.forks != host::forks()
    }

    /// Refuses a forked child, which would take its parent's messages.
    #[inline(always)]
    pub(crate) fn check_owner(&self) -> Result<()> {
        #[cold]
        fn refusal() -> Error {
            Error::new(ErrorKind::InvalidArgument, "a forked child cannot use its parent's context")
        }
        if self.is_inherited() { Err(refusal()) } else { Ok(()) }
    }

    /// The settings that the context was made with.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// This rank and the number of ranks, if the context was [connected](Self::connect).
    #[doc(hidden)] // Not API.
    pub fn position(&self) -> Option<(usize, usize)> {
        self.shared().world.get().map(|world| (world.rank, world.peers.len()))
    }

    /// Makes a team of these ranks of the context, in this order. It sends no message: only the
    /// members call it, and those calls match that have the same ranks and label, in order.
    pub fn team(&self, ranks: &[usize], label: u64) -> Result<Team> {
        let invalid = |message| Error::new(ErrorKind::InvalidArgument, message);
        let world = self.shared().world.get();
        let world = world
            .ok_or_else(|| invalid("a context made without a bootstrap needs one for each team"))?;
        let roster =
            world.subset(ranks)?.ok_or_else(|| invalid("this rank is not among the new team's"))?;
        let id = self.shared().lock().derive_team_id(None, host::digest((ranks, label)));
        Ok(Team::new(self.clone(), id, roster))
    }

    /// Starts to make a team of the ranks of `oob`, whose contexts need not know each other.
    #[doc(hidden)] // Not API.
    pub fn start_team(&self, mut oob: Box<dyn Oob + Send>) -> PendingTeam {
        let context = self.clone();
        PendingTeam::new(async move {
            let (id, roster) = wire_up(context.shared(), &mut *oob).await?;
            Ok(Team::new(context, id, roster))
        })
    }

    /// Moves all requests on. It returns at once when there are none, and otherwise at most yields,
    /// or naps for 200 µs when a blocking call has been idle for 10 ms.
    #[inline]
    pub fn progress(&self) {
        let shared = self.shared();
        if !shared.is_busy.load(Relaxed) || self.is_inherited() {
            return;
        }
        let idle_polls = shared.lock().poll();
        if idle_polls >= shared.pace.spins() {
            let most = || if shared.lock().has_blocking_caller() { Rest::Nap } else { Rest::Yield };
            shared.pace.pause(idle_polls, most);
        }
    }

    /// Starts a thread that moves requests on while no caller does. It sleeps when there are none.
    #[doc(hidden)] // Not API.
    pub fn start_progress_thread(&self) -> Result<()> {
        if self.0.thread.get().is_none() {
            // If another thread has just done the same, this one is stopped as it is dropped.
            drop(self.0.thread.set(ProgressThread::start(Arc::clone(&self.0.shared))?));
        }
        Ok(())
    }

    /// Whether the context has a progress thread.
    #[doc(hidden)] // Not API.
    pub fn has_progress_thread(&self) -> bool {
        self.0.thread.get().is_some()
    }

    #[inline]
    pub(crate) fn wake_progress_thread(&self) {
        if let Some(thread) = self.0.thread.get() {
            thread.wake();
        }
    }

    /// Gives running requests a second to end, and fails the rest, as the last user's drop does.
    #[doc(hidden)] // Not API.
    pub fn wind_down(&self) {
        if !self.is_inherited() {
            self.shared().wind_down();
        }
    }

    pub(crate) fn start_stream_thread(
        &self,
        turn: impl Fn(&Shared) + Send + 'static,
    ) -> Result<()> {
        if self.0.stream_thread.get().is_none() {
            let shared = Arc::clone(&self.0.shared);
            drop(
                self.0
                    .stream_thread
                    .set(ProgressThread::spawn("ucc-streams", move || turn(&shared))?),
            );
        }
        Ok(())
    }

    pub(crate) fn wake_stream_thread(&self) {
        self.0.stream_thread.get().into_iter().for_each(ProgressThread::wake);
    }

    /// What each open transport has carried.
    pub fn counters(&self) -> Vec<(&'static str, Counters)> {
        let engine = self.shared().lock();
        engine.endpoint.counters().chain(engine.devices.counters()).collect()
    }

    /// How often each path has run, by its name.
    pub fn path_counters(&self) -> Vec<(String, u64)> {
        self.shared().lock().path_counters()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (thread, stream_thread) = (self.thread.take(), self.stream_thread.take());
        if self.forks != host::forks() {
            // The thread and the connections are the parent's.
            return std::mem::forget((thread, stream_thread, Arc::clone(&self.shared)));
        }
        drop(thread);
        self.shared.wind_down();
    }
}

impl Shared {
    fn wind_down(&self) {
        let start = Instant::now();
        while self.is_busy() && start.elapsed() < LINGER {
            self.poll_or_pause();
        }
        let error = Error::new(ErrorKind::Aborted, "a rank closed its context during a call");
        self.lock().fail_running(&error);
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked { shared: self, engine: self.engine.lock() }
    }

    /// Locks the engine for a thread that must not run the user's code. What ends meanwhile is
    /// announced by the next ordinary lock. It gives up after `patience`.
    pub fn try_quiet_lock<T>(
        &self,
        patience: Duration,
        action: impl FnOnce(&mut Engine) -> T,
    ) -> Option<T> {
        let mut engine = self.engine.try_lock_for(patience)?;
        let value = action(&mut engine);
        self.is_busy.store(engine.is_busy() || !engine.fired.is_empty(), Relaxed);
        Some(value)
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// One step of a thread that has nothing else to do.
    pub fn poll_or_pause(&self) {
        let idle_polls = self.lock().poll();
        if idle_polls >= self.pace.spins() {
            self.pace.pause(idle_polls, || Rest::Sleep);
        }
    }
}

/// The locked engine. Dropping it logs, and announces what has ended, with the lock released.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    engine: MutexGuard<'a, Engine>,
}

impl Locked<'_> {
    /// Runs `action` with the lock released.
    #[inline]
    pub fn unlocked(&mut self, action: impl FnOnce()) {
        self.announce();
        MutexGuard::unlocked(&mut self.engine, action);
    }

    #[inline(always)]
    fn announce(&mut self) {
        self.shared.is_busy.store(self.engine.is_busy(), Relaxed);
        if !self.engine.fired.is_empty() || logging::has_deferred() {
            self.fire_all();
        }
    }

    #[inline(never)]
    fn fire_all(&mut self) {
        // The log comes first, since a callback may end the process.
        if logging::has_deferred() {
            MutexGuard::unlocked(&mut self.engine, logging::flush);
        }
        if self.engine.firing == MAX_FIRING {
            return;
        }
        self.engine.firing += 1;
        while let Some((notify, outcome)) = self.engine.fired.pop_front() {
            MutexGuard::unlocked(&mut self.engine, || notify.fire(outcome));
        }
        self.engine.firing -= 1;
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.announce();
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

fn complete<T>(set_up: impl Future<Output = T>) -> T {
    let mut set_up = pin!(set_up);
    block_on(|| set_up.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())))
}

/// Polls set-up until it is done, leaving the core to others when it takes long.
pub(crate) fn block_on<T>(mut poll: impl FnMut() -> Poll<T>) -> T {
    let start = Instant::now();
    loop {
        match poll() {
            Poll::Ready(value) => return value,
            Poll::Pending if start.elapsed() < Duration::from_millis(5) => std::thread::yield_now(),
            Poll::Pending => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}
