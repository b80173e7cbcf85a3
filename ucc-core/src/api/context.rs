//! The context: one rank's connections, and its threads.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ucc_proto::transport::Counters;

use super::{PendingTeam, Team};
use crate::accelerator::Accelerator;
use crate::config::Config;
use crate::members::TeamMembers;
use crate::oob::CheckedOob;
use crate::progress::{Components, ProgressThread, Shared};
use crate::wire_up::wire_up;
use crate::{Error, Oob, Result, host, logging};

/// One rank's connections to other ranks. Clones share it, and so do its teams and requests.
#[derive(Clone)]
pub struct Context(Arc<Handle>);

/// Closes the context when its last user has gone. The progress thread is no such user.
struct Handle {
    shared: Arc<Shared>,
    thread: OnceLock<ProgressThread>,
    /// Serves the streams that calls were posted on.
    proxy: OnceLock<ProgressThread>,
    world: OnceLock<TeamMembers>,
    forks: u32,
}

impl Context {
    /// Makes a context that knows no other yet. Each of its teams needs an [`Oob`].
    #[doc(hidden)] // Not API.
    pub fn new(config: Config, components: Components) -> Result<Self> {
        let shared = Arc::new(Shared::new(config, components)?);
        let ((thread, proxy, world), forks) = (Default::default(), host::watch_forks());
        Ok(Self(Arc::new(Handle { shared, thread, proxy, world, forks })))
    }

    /// Makes a context together with the other ranks of `oob`, and waits for them.
    #[doc(hidden)] // Not API.
    pub fn connect(config: Config, components: Components, oob: &mut dyn Oob) -> Result<Self> {
        let context = Self::new(config, components).inspect_err(|why| Self::decline(oob, why))?;
        let (_, members) = complete(wire_up(context.shared(), oob))?;
        context.0.world.get_or_init(|| members);
        Ok(context)
    }

    /// Takes the place of [`connect`](Self::connect) on a rank that has failed before it, so that
    /// the other ranks get its error and do not wait.
    #[doc(hidden)] // Not API.
    pub fn decline(oob: &mut dyn Oob, error: &Error) {
        // If the bootstrap fails too, the first error is still the one to report.
        if let Ok(mut oob) = CheckedOob::new(oob) {
            let _ = complete(oob.share(Err(error.clone())));
        }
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
            Error::invalid("a forked child cannot use its parent's context")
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
        self.0.world.get().map(|world| (world.rank, world.peers.len()))
    }

    /// Makes a team of these ranks of the context, in this order. It sends no message: only the
    /// members call it, and those calls match that have the same ranks and label, in order.
    pub fn team(&self, ranks: &[usize], label: u64) -> Result<Team> {
        let world = self.0.world.get();
        let world = world.ok_or_else(|| {
            Error::invalid("a context made without a bootstrap needs one for each team")
        })?;
        let members = world
            .subset(ranks)?
            .ok_or_else(|| Error::invalid("this rank is not among the new team's"))?;
        let id = self.shared().lock().teams.derive_id(None, host::digest((ranks, label)));
        Ok(Team::new(self.clone(), id, members))
    }

    /// Starts to make a team of the ranks of `oob`, whose contexts need not know each other.
    #[doc(hidden)] // Not API.
    pub fn start_team(&self, mut oob: Box<dyn Oob + Send>) -> PendingTeam {
        let context = self.clone();
        PendingTeam::new(async move {
            let (id, members) = wire_up(context.shared(), &mut *oob).await?;
            Ok(Team::new(context, id, members))
        })
    }

    /// Moves all requests on. It returns at once when there are none, and otherwise at most yields.
    #[inline]
    pub fn progress(&self) {
        if self.shared().is_busy() && !self.is_inherited() {
            self.shared().progress();
        }
    }

    /// Says that the program can wait only by a loop of [`progress`](Self::progress), and waits for
    /// no other library in it. A loop that does nothing else then counts as blocked.
    #[doc(hidden)] // Not API.
    pub fn set_waits_by_polling(&self) {
        self.shared().lock().pace.set_waits_by_polling();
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

    /// Whether this byte is in a device's memory.
    #[doc(hidden)] // Not API.
    pub fn is_on_device(&self, address: *mut u8) -> Result<bool> {
        Ok(self.shared().locator.device_at(address, crate::Memory::Unknown)?.is_some())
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
        let paths = self.shared.lock().path_counters().into_iter().filter(|path| path.1 > 0);
        let paths = Vec::from_iter(paths.map(|(name, count)| format!("{name}={count}")));
        logging::emit!(Debug, "a context closes, having taken these paths: {}", paths.join(" "));
    }
}

fn complete<T>(set_up: impl Future<Output = T>) -> T {
    let mut set_up = pin!(set_up);
    block_on(|| set_up.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())))
}

/// Polls set-up until it is done, leaving the core to others when it takes long.
pub(super) fn block_on<T>(mut poll: impl FnMut() -> Poll<T>) -> T {
    let start = Instant::now();
    loop {
        match poll() {
            Poll::Ready(value) => return value,
            Poll::Pending if start.elapsed() < Duration::from_millis(5) => std::thread::yield_now(),
            Poll::Pending => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}
