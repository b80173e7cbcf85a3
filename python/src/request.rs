//! A running call, and waits that Ctrl-C can interrupt.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ucc::raw;

use crate::queue::announce;
use crate::team::{Team, duration};

/// How long a wait leaves Python's signal handlers waiting.
const SLICE: Duration = Duration::from_millis(50);

/// What to announce when a call ends, or `None` once it has. Moving the objects needs no GIL.
struct Ending(Mutex<Option<Vec<Py<PyAny>>>>);

impl Wake for Ending {
    fn wake(self: Arc<Self>) {
        let watchers = self.0.lock().take();
        watchers.into_iter().flatten().for_each(announce);
    }
}

/// A request, and what holds the tensors that it uses. However it is dropped, they outlive its run.
struct Running<T: Send + 'static> {
    request: ManuallyDrop<raw::Request>,
    call: Option<T>,
}

impl<T: Send> Drop for Running<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        let request = unsafe { ManuallyDrop::take(&mut self.request) };
        if let Some(call) = self.call.take() {
            // If a thread without the GIL ends the run, PyO3 puts off the release until the next
            // call into this module.
            request.detach(Box::new(call));
        }
    }
}

/// Runs the request that `init` makes to its end, and gives `held` back. If a signal handler raises,
/// the call goes on alone, and keeps `held` until it ends.
#[inline]
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    team: &Team,
    held: T,
    init: impl FnOnce(&raw::Team) -> ucc::Result<raw::Request> + Send,
) -> PyResult<T> {
    let (request, mut outcome) = team.detached(py, |team| {
        let mut request = init(team)?;
        request.post()?;
        let outcome = request.wait_for(SLICE);
        Ok((request, outcome))
    })?;
    let mut running = Running { request: ManuallyDrop::new(request), call: Some(held) };
    while outcome.is_none() {
        if let Err(raised) = py.check_signals() {
            team.detached(py, |team| team.context().start_progress_thread())?;
            return Err(raised);
        }
        let request = &*running.request;
        outcome = py.detach(|| request.wait_for(SLICE));
    }
    let held = running.call.take().expect("it was put there");
    match outcome {
        Some(Err(error)) => Err(team.error(py, &error)),
        _ => Ok(held),
    }
}

/// A call that has been posted.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Request {
    running: Running<Py<PyAny>>,
    /// That of a send or receive, which counts from when a wait without a limit begins.
    pub timeout_in_wait: Option<Duration>,
    ending: Arc<Ending>,
    team: Py<Team>,
}

impl Request {
    /// Makes a request with `init` and starts it with `post`. It keeps `call` until it has ended.
    pub fn start(
        team: &Bound<'_, Team>,
        call: Option<Py<PyAny>>,
        init: impl FnOnce(&raw::Team) -> ucc::Result<raw::Request> + Send,
        post: impl FnOnce(&mut raw::Request) -> ucc::Result<()> + Send,
    ) -> PyResult<Self> {
        let ending = Arc::new(Ending(Mutex::new(Some(Vec::new()))));
        let waker = Waker::from(Arc::clone(&ending));
        let running = team.get().detached(team.py(), |team| {
            team.context().start_progress_thread()?;
            let mut running = Running { request: ManuallyDrop::new(init(team)?), call };
            post(&mut running.request)?;
            if running.request.poll(&waker).is_ready() {
                waker.wake();
            }
            Ok(running)
        })?;
        Ok(Self { running, timeout_in_wait: None, ending, team: team.clone().unbind() })
    }

    /// `None` if the call still runs after `limit`.
    fn outcome_within(
        &self,
        py: Python<'_>,
        limit: Option<Duration>,
    ) -> PyResult<Option<ucc::Result<()>>> {
        let (request, start) = (&*self.running.request, Instant::now());
        if limit == Some(Duration::ZERO) {
            return Ok(py.detach(|| {
                request.context().progress();
                request.outcome()
            }));
        }
        if let (None, Some(timeout)) = (limit, self.timeout_in_wait) {
            request.restart_timeout(timeout);
        }
        loop {
            let left = limit.map_or(SLICE, |limit| limit.saturating_sub(start.elapsed()));
            let outcome = py.detach(|| request.wait_for(left.min(SLICE)));
            if outcome.is_some() || left.is_zero() {
                return Ok(outcome);
            }
            py.check_signals()?;
        }
    }
}

#[pymethods]
impl Request {
    /// Drives progress for at most `seconds`, and returns whether the call has ended and its error.
    /// What this raises is a signal handler's, and says nothing of the call.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<(bool, Option<Py<PyAny>>)> {
        Ok(match self.outcome_within(py, duration(seconds))? {
            Some(Err(error)) => (true, Some(self.team.get().exception_for(py, &error)?)),
            outcome => (outcome.is_some(), None),
        })
    }

    /// Announces `news` when the call ends, or now if it has.
    fn watch(&self, news: Py<PyAny>) {
        match &mut *self.ending.0.lock() {
            Some(watchers) => watchers.push(news),
            None => announce(news),
        }
    }

    /// The rank whose message a receive from any rank has taken.
    fn source(&self) -> Option<usize> {
        self.running.request.source()
    }
}
