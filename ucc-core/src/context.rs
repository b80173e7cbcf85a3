//! The context: one rank's connections, and the lock around its engine.

use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ucc_base::lock::{ENGINE, Guard, Mutex};

use crate::accelerator::{Accelerator, DeviceId};
use crate::config::{self, AnySetting, Config};
use crate::engine::{Engine, OperationId};
use crate::locate::Locator;
use crate::pace::{Pace, Rest};
use crate::progress_thread::ProgressThread;
use crate::roster::Roster;
use crate::select::{Layer, Selector};
use crate::transport::{Caller, Counters, TransportEntry};
use crate::wire_up::{decline, wire_up};
use crate::{Error, ErrorKind, Oob, PendingTeam, Result, Team, host, logging};

/// How long a closing context keeps going for requests that were dropped while running.
const LINGER: Duration = Duration::from_secs(1);

/// A callback that calls the library announces the next completion from within itself. From this
/// depth on that is left to the loops further out, or many completions would overflow the stack.
const MAX_FIRING: usize = 32;

/// Polls between two chances for other threads to take the lock.
const POLLS_PER_TURN: u32 = 64;

/// What a context is made of.
#[derive(Default)]
pub struct Components {
    /// The transports, best first. All ranks list the same ones; `UCC_TLS` is applied already.
    pub transports: Vec<TransportEntry>,
    /// The algorithms.
    pub layers: Vec<Layer>,
    /// Every setting of these components and of the core.
    pub settings: Vec<&'static dyn AnySetting>,
    /// The GPU runtime. Without one, all memory is taken to be the host's.
    pub accelerator: Option<Arc<dyn Accelerator>>,
}

/// One rank's connections to other ranks. Clones share it, and so do its teams and requests.
#[derive(Clone)]
pub struct Context(Arc<Handle>);

/// Closes the context when its last user has gone. The progress thread is no such user.
struct Handle {
    shared: Arc<Shared>,
    thread: OnceLock<ProgressThread>,
    /// Serves the streams that calls were posted on.
    proxy: OnceLock<ProgressThread>,
    forks: u32,
}

pub(crate) struct Shared {
    engine: Mutex<Engine, ENGINE>,
    /// A copy of the engine's, so that an idle `progress` takes no lock.
    is_busy: AtomicBool,
    /// Threads that are driving progress in a wait.
    pub waiters: AtomicUsize,
    pub pace: Pace,
    pub config: Config,
    pub components: Components,
    pub locator: Locator,
    pub proxy: OnceLock<Thread>,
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
        let selector = Selector::new(&config, &components.layers)?;
        let engine = Engine::new(&config, selector, components.accelerator.clone(), token)?;
        let shared = Shared {
            engine: Mutex::new(engine),
            is_busy: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
            pace: Pace::default(),
            config,
            locator: Locator::new(components.accelerator.clone()),
            proxy: OnceLock::new(),
            components,
            token,
            node: if label.is_empty() { host::node_id() } else { host::digest(label) },
            world: OnceLock::new(),
            _flush: logging::FlushOnDrop,
        };
        let (thread, proxy, forks) = (OnceLock::new(), OnceLock::new(), host::watch_forks());
        Ok(Self(Arc::new(Handle { shared: Arc::new(shared), thread, proxy, forks })))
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

    pub(crate) fn start_proxy(&self, accelerator: &Arc<dyn Accelerator>) -> Result<()> {
        if self.shared().proxy.get().is_none() {
            let (shared, accelerator) = (Arc::clone(&self.0.shared), Arc::clone(accelerator));
            let new =
                ProgressThread::spawn("ucc-streams", move || accelerator.run_proxy(&*shared))?;
            // If another thread has just done the same, this one is stopped as it is dropped.
            let kept = self.0.proxy.get_or_init(|| new);
            self.shared().proxy.get_or_init(|| kept.thread().clone());
        }
        Ok(())
    }

    /// What each open transport has carried.
    pub fn counters(&self) -> Vec<(&'static str, Counters)> {
        let in_place = self.shared().components.accelerator.as_ref().and_then(|it| it.counters());
        self.shared().lock().endpoint.counters().chain(in_place).collect()
    }

    /// How often each path has run, by its name.
    pub fn path_counters(&self) -> Vec<(String, u64)> {
        self.shared().lock().path_counters()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (thread, proxy) = (self.thread.take(), self.proxy.take());
        if self.forks != host::forks() {
            // The thread and the connections are the parent's.
            return std::mem::forget((thread, proxy, Arc::clone(&self.shared)));
        }
        drop(thread);
        self.shared.wind_down();
    }
}

impl Shared {
    fn wind_down(&self) {
        let (start, mut engine) = (Instant::now(), self.lock());
        engine.wait_until(|engine| {
            let is_idle = !engine.is_busy() && engine.fired.is_empty();
            (is_idle || start.elapsed() >= LINGER).then_some(())
        });
        let error = Error::new(ErrorKind::Aborted, "a rank closed its context during a call");
        while engine.fail_running(&error) {
            engine.poll_accelerator_or_yield();
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked { shared: self, engine: self.engine.lock() }
    }

    /// Locks the engine for a thread that must not run the user's code. What ends meanwhile is
    /// announced by the next ordinary lock.
    pub fn lock_quietly(&self) -> Guard<'_, Engine, ENGINE> {
        self.engine.lock()
    }

    /// Polls on the proxy thread, and leaves the callbacks to the next `progress`.
    pub fn poll_quietly(&self) -> u32 {
        let mut engine = self.lock_quietly();
        let idle_polls = self.poll(&mut engine, Caller::Proxy);
        self.is_busy.store(engine.is_busy() || !engine.fired.is_empty(), Relaxed);
        idle_polls
    }

    #[inline(always)]
    fn poll(&self, engine: &mut Guard<Engine, ENGINE>, caller: Caller) -> u32 {
        let mut moved = engine.poll_endpoint(caller);
        if engine.has_offloaded() {
            moved |= self.poll_accelerator(engine, caller);
        }
        engine.watch(moved)
    }

    #[inline(never)]
    fn poll_accelerator(&self, engine: &mut Guard<Engine, ENGINE>, caller: Caller) -> bool {
        let Some(accelerator) = &self.components.accelerator else { return false };
        Guard::unlocked(engine, || accelerator.progress(self, caller)) | engine.settle()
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
    engine: Guard<'a, Engine, ENGINE>,
}

impl Locked<'_> {
    /// Moves everything as far as it goes without waiting. Returns how many polls in a row have
    /// found nothing to do. The lock is released while the accelerator works.
    #[inline]
    pub fn poll(&mut self) -> u32 {
        self.shared.poll(&mut self.engine, Caller::Program)
    }

    /// Gives the failed operations that still wait for a device one chance to end.
    pub fn poll_accelerator_or_yield(&mut self) {
        if !self.shared.poll_accelerator(&mut self.engine, Caller::Program) {
            Guard::unlocked(&mut self.engine, std::thread::yield_now);
        }
    }

    /// Polls until `outcome` gives a value: it spins, then yields, then sleeps.
    #[inline]
    pub fn wait_until<T>(&mut self, mut outcome: impl FnMut(&Engine) -> Option<T>) -> T {
        if let Some(value) = outcome(&self.engine) {
            return value;
        }
        let shared = self.shared;
        let spins = shared.pace.spins();
        let _waiter = Waiter::new(&shared.waiters);
        let mut polls = 0u32;
        loop {
            let idle_polls = self.poll();
            if let Some(value) = outcome(&self.engine) {
                return value;
            }
            polls = polls.wrapping_add(1);
            if idle_polls >= spins {
                self.unlocked(|| shared.pace.pause(idle_polls, || Rest::Sleep));
            } else if polls.is_multiple_of(POLLS_PER_TURN) {
                self.unlocked(std::hint::spin_loop);
            }
        }
    }

    /// As [`Engine::start`], and gives an operation on a device to the accelerator.
    #[inline(always)]
    pub fn post(&mut self, id: OperationId) -> Result<bool> {
        let has_succeeded = self.engine.start(id)?;
        if !has_succeeded && let Some(device) = self.engine.offloaded_to(id) {
            self.offload(id, device);
        }
        Ok(has_succeeded)
    }

    #[inline(never)]
    fn offload(&mut self, id: OperationId, device: DeviceId) {
        let (shared, job) = (self.shared, self.engine.device_job(id));
        let accelerator = shared.components.accelerator.as_ref().expect("it has found the device");
        // SAFETY: the request's maker vouches for the buffers.
        Guard::unlocked(&mut self.engine, || unsafe { accelerator.post(job, device, shared) });
    }

    /// Runs `action` with the lock released.
    #[inline]
    pub fn unlocked<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.announce();
        Guard::unlocked(&mut self.engine, action)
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
            Guard::unlocked(&mut self.engine, logging::flush);
        }
        if self.engine.firing == MAX_FIRING {
            return;
        }
        self.engine.firing += 1;
        while let Some((notify, outcome)) = self.engine.fired.pop_front() {
            Guard::unlocked(&mut self.engine, || notify.fire(outcome));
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

/// Counts a thread as waiting, also no longer once it unwinds. It is made and dropped under the
/// engine's lock, so it needs no atomic addition.
struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    #[inline(always)]
    fn new(waiters: &'a AtomicUsize) -> Self {
        waiters.store(waiters.load(Relaxed) + 1, Relaxed);
        Self(waiters)
    }
}

impl Drop for Waiter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(self.0.load(Relaxed) - 1, Relaxed);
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
