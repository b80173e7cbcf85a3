//! A running call, and the queue that tells Python's threads of its end.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use ucc::raw;

use crate::team::{Team, duration};

/// How long a wait with a time limit drives progress before it leaves that to the thread.
const BUSY_WAIT: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(200);

static ANNOUNCED: Mutex<VecDeque<Py<PyAny>>> = Mutex::new(VecDeque::new());
static HAS_ANNOUNCEMENT: Condvar = Condvar::new();

/// Hands `news` to one caller of `next_announced`.
#[pyfunction]
pub fn announce(news: Py<PyAny>) {
    ANNOUNCED.lock().push_back(news);
    HAS_ANNOUNCEMENT.notify_one();
}

/// Sleeps until something is announced, and returns it.
#[pyfunction]
pub fn next_announced(py: Python<'_>) -> Py<PyAny> {
    py.detach(|| {
        let mut announced = ANNOUNCED.lock();
        loop {
            match announced.pop_front() {
                Some(news) => return news,
                None => HAS_ANNOUNCEMENT.wait(&mut announced),
            }
        }
    })
}

/// What to announce when a call ends, or `None` once it has. Moving the objects needs no GIL.
struct Ending(Mutex<Option<Vec<Py<PyAny>>>>);

impl Wake for Ending {
    fn wake(self: Arc<Self>) {
        let watchers = self.0.lock().take();
        watchers.into_iter().flatten().for_each(announce);
    }
}

/// A request, and the call whose tensors it uses. However it is dropped, they outlive its run.
struct Running {
    request: ManuallyDrop<raw::Request>,
    call: Option<Py<PyAny>>,
}

impl Drop for Running {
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

/// A call that has been posted.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Request {
    running: Running,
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
        Ok(Self { running, ending, team: team.clone().unbind() })
    }

    fn wait_for(&self, limit: Duration) -> ucc::Result<bool> {
        let start = Instant::now();
        loop {
            self.running.request.context().progress();
            match (self.running.request.outcome(), start.elapsed()) {
                (Some(outcome), _) => return outcome.map(|()| true),
                (None, waited) if waited >= limit => return Ok(false),
                (None, waited) if waited >= BUSY_WAIT => std::thread::sleep(NAP),
                (None, _) => {}
            }
        }
    }
}

#[pymethods]
impl Request {
    /// Drives progress for at most `seconds`, and returns whether the call has ended and its error.
    /// What this raises is a signal handler's, and says nothing of the call.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<(bool, Option<Py<PyAny>>)> {
        let outcome = py.detach(|| match duration(seconds) {
            Some(limit) => self.wait_for(limit),
            None => self.running.request.wait().map(|()| true),
        });
        match outcome {
            Ok(has_ended) => Ok((has_ended, None)),
            Err(error) => Ok((true, Some(self.team.get().exception_for(py, &error)?))),
        }
    }

    /// Announces `news` when the call ends, or now if it has.
    fn watch(&self, news: Py<PyAny>) {
        match &mut *self.ending.0.lock() {
            Some(watchers) => watchers.push(news),
            None => announce(news),
        }
    }
}
