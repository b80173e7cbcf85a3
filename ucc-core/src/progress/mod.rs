//! Who moves a context's engine on: the lock around it, the wait loop and the threads.

mod backoff;
mod lock;
mod port;
mod thread;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use backoff::Backoff;
pub(crate) use lock::Locked;
pub(crate) use thread::ProgressThread;
use ucc_base::config::{AnySetting, Config, core};
use ucc_base::lock::{ENGINE, Mutex};
use ucc_base::{Error, ErrorKind, Result, host, logging};
use ucc_proto::transport::TransportEntry;

use crate::accelerator::Accelerator;
use crate::engine::Engine;
use crate::locate::Locator;
use crate::select::{Layer, Selector};

/// How long a closing context keeps going for requests that were dropped while running.
const LINGER: Duration = Duration::from_secs(1);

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

/// What a context's handles and threads share.
pub(crate) struct Shared {
    engine: Mutex<Engine, ENGINE>,
    /// A copy of the engine's, so that an idle `progress` takes no lock.
    is_busy: AtomicBool,
    /// How many threads are in the wait loop.
    waiters: AtomicUsize,
    pub backoff: Backoff,
    pub config: Config,
    pub components: Components,
    pub locator: Locator,
    pub proxy: OnceLock<Thread>,
    pub token: u64,
    pub node: u64,
    /// Dropped last.
    _flush: logging::FlushOnDrop,
}

impl Shared {
    pub fn new(config: Config, components: Components) -> Result<Self> {
        config.init_logging()?;
        config.validate(&components.settings)?;
        let (token, label) = (host::unique_token(), config.get(&core::NODE_ID)?);
        let node = if label.is_empty() { host::node_id() } else { host::digest(label) };
        let selector = Selector::new(&config, &components.layers)?;
        let engine = Engine::new(&config, selector, components.accelerator.clone(), token, node)?;
        Ok(Self {
            engine: Mutex::new(engine),
            is_busy: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
            backoff: Backoff::default(),
            config,
            locator: Locator::new(components.accelerator.clone()),
            proxy: OnceLock::new(),
            components,
            token,
            node,
            _flush: logging::FlushOnDrop,
        })
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// One poll for a caller that may have other things to poll, which a nap would starve.
    #[inline]
    pub fn progress(&self) {
        self.poll_or(|polls| self.backoff.is_yield_due(polls), |_| std::thread::yield_now());
    }

    #[inline]
    fn poll_or_pause(&self) {
        self.poll_or(|polls| polls >= self.backoff.spins(), |polls| self.backoff.pause(polls));
    }

    /// Polls, and pauses if that is due. Both functions take the number of idle polls.
    #[inline]
    fn poll_or(&self, is_due: impl FnOnce(u32) -> bool, pause: impl FnOnce(u32)) {
        let mut engine = self.lock();
        let idle_polls = engine.poll();
        if is_due(idle_polls) {
            let start = engine.times_pauses().then(Instant::now);
            drop(engine);
            pause(idle_polls);
            start.inspect(|start| self.lock_quietly().pace.note_pause(start.elapsed()));
        }
    }

    /// Gives the running tasks a second to end, and fails the rest.
    pub fn wind_down(&self) {
        let (start, mut engine) = (Instant::now(), self.lock());
        engine.wait_until(|engine| {
            let is_idle = !engine.is_busy() && engine.callbacks.is_empty();
            (is_idle || start.elapsed() >= LINGER).then_some(())
        });
        let error = Error::new(ErrorKind::Aborted, "a rank closed its context during a call");
        while engine.fail_running(&error) {
            engine.poll_accelerator_or_yield();
        }
    }
}
