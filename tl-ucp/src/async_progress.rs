//! Keeps a network moving while the program is busy elsewhere, and flushes it when the program exits.
//!
//! Without this, a peer's connection, the tail of a write to a full socket, and a peer's last flush
//! would all wait for this rank's next call.

use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ucc_base::{Error, ErrorKind, Result, logging};
use ucc_proto::transport::Caller;

use crate::network::Network;
use crate::tcp::{Keepalive, Watch};

/// The thread's sleep doubles between these while it finds nothing to do.
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(32);

pub(crate) struct State {
    /// `None` once it is closed.
    pub network: Option<Network>,
    /// Set by the program's progress, and cleared by the thread.
    pub was_polled: bool,
    must_stop: bool,
}

pub(crate) struct AsyncProgress {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

/// The open networks, each with the process that made it.
static OPEN: Mutex<Vec<(u32, Weak<Mutex<State>>)>> = Mutex::new(Vec::new());

impl AsyncProgress {
    pub fn start(network: Network, keepalive: Keepalive) -> Result<Self> {
        let state = State { network: Some(network), was_polled: false, must_stop: false };
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::clone(&state);
        let thread = std::thread::Builder::new().name("ucc-ucp".into());
        let thread = thread.spawn(move || run(&shared, Watch::new(keepalive)));
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("cannot start a thread: {error}"))
        })?;
        static HOOK: Once = Once::new();
        // SAFETY: the function never unwinds. UCX is loaded by now, so its destructors run later.
        HOOK.call_once(|| _ = unsafe { libc::atexit(flush_all) });
        let mut open = OPEN.lock();
        open.retain(|(_, state)| state.strong_count() > 0);
        open.push((std::process::id(), Arc::downgrade(&state)));
        Ok(Self { state, thread: Some(thread) })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    fn finish(&mut self) {
        if let (false, Some(network)) =
            (std::mem::replace(&mut self.must_stop, true), &mut self.network)
        {
            network.flush();
        }
    }
}

fn run(state: &Mutex<State>, mut watch: Watch) {
    let mut sleep = LONGEST_SLEEP;
    loop {
        std::thread::park_timeout(sleep);
        sleep = LONGEST_SLEEP.min(sleep * 2);
        watch.look_if_due();
        let Some(mut state) = state.try_lock() else { continue };
        if state.must_stop {
            return;
        }
        state.network.iter_mut().for_each(Network::seal_connections);
        // Transfers of device memory are left to the program's threads.
        let catch_up =
            |network: &mut Network| network.may_poll(Caller::Proxy) && network.catch_up();
        if !std::mem::take(&mut state.was_polled) && state.network.as_mut().is_some_and(catch_up) {
            sleep = SHORTEST_SLEEP;
        }
    }
}

extern "C" fn flush_all() {
    // In a forked child, a lock may be held by a thread that does not exist there.
    let Some(open) = OPEN.try_lock_for(LONGEST_SLEEP) else { return };
    let ours = open.iter().filter(|(process, _)| *process == std::process::id());
    for state in ours.filter_map(|(_, state)| state.upgrade()) {
        if let Some(mut state) = state.try_lock_for(Duration::from_secs(1)) {
            state.finish();
        }
    }
}

impl Drop for AsyncProgress {
    fn drop(&mut self) {
        self.lock().finish();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            if thread.join().is_err() {
                logging::emit!(Error, "the UCX progress thread panicked");
            }
        }
    }
}
