//! The thread that serves a context's streams, since their callers may never poll.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Program;
use crate::context::Shared;
use crate::engine::Engine;
use crate::engine::device::lender::Lender;

/// How long it sleeps: while a stream may ask for a chore at any moment, while callers do its work,
/// and while it only watches for failures.
const NAP_BEFORE_CHORES: Duration = Duration::from_micros(20);
const NAP_BESIDE_CALLERS: Duration = Duration::from_micros(200);
const NAP_ON_WATCH: Duration = Duration::from_millis(2);
/// Idle polls that it makes between two chores without sleeping.
const EAGER_POLLS: u32 = 4096;
/// How long it waits for the engine's lock before it looks again whether the engine is lent.
const LOCK_PATIENCE: Duration = Duration::from_millis(1);

/// One turn of the thread.
pub(super) fn serve_streams(shared: &Shared, lender: &Lender) {
    let lent = lender.borrow().map(|mut engine| serve(&mut engine));
    let Some(nap) = lent.or_else(|| shared.try_quiet_lock(LOCK_PATIENCE, serve)) else { return };
    crate::logging::flush();
    match nap {
        None => std::thread::park(),
        Some(nap) if shared.waiters.load(SeqCst) > 0 => {
            std::thread::park_timeout(nap.max(NAP_BESIDE_CALLERS))
        }
        Some(Duration::ZERO) => std::thread::yield_now(),
        Some(nap) => std::thread::park_timeout(nap),
    }
}

/// Polls, and says how long the thread may sleep, or `None` if it has nothing to serve.
fn serve(engine: &mut Engine) -> Option<Duration> {
    engine.devices.may_call_driver = false;
    let idle_polls = engine.poll();
    engine.devices.may_call_driver = true;
    let states = engine.devices.ordered.iter().flat_map(|&id| &engine.operation(id).device_state);
    states.flat_map(|state| &state.program).map(|program| nap_for(program, idle_polls)).min()
}

fn nap_for(program: &Program, idle_polls: u32) -> Duration {
    match (program.has_failed(), program.has_chores(), program.is_entered()) {
        (false, true, true) if idle_polls < EAGER_POLLS => Duration::ZERO,
        (false, true, _) | (true, _, true) => NAP_BEFORE_CHORES,
        _ => NAP_ON_WATCH,
    }
}
