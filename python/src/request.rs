//! A running call, and the queue that tells Python's threads of its end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use ucc::raw;

use crate::team::{Team, duration};

/// How long a wait with a time limit drives progress before it leaves that to the thread.
const EAGER_WAIT: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(200);

static ANNOUNCED: Mutex<VecDeque<Py<PyAny>>> = Mutex::new(VecDeque::new());
static HAS_NEWS: Condvar = Condvar::new();

/// Hands `news` to one caller of `next_announced`.
#[pyfunction]
pub fn announce(news: Py<PyAny>) {
    ANNOUNCED.lock().push_back(news);
    HAS_NEWS.notify_one();
}

/// Sleeps until something is announced, and returns it.
#[pyfunction]
pub fn next_announced(py: Python<'_>) -> Py<PyAny> {
    py.detach(|| {
        let mut announced = ANNOUNCED.lock();
        loop {
            match announced.pop_front() {
                Some(news) => return news,
                None => HAS_NEWS.wait(&mut announced),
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

/// A call that has been posted.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Request {
    request: raw::Request,
    ending: Arc<Ending>,
    team: Py<Team>,
}

impl Request {
    /// Wraps the request that `post` starts.
    pub fn start(
        team: &Bound<'_, Team>,
        post: impl FnOnce(&raw::Team) -> ucc::Result<raw::Request> + Send,
    ) -> PyResult<Self> {
        let ending = Arc::new(Ending(Mutex::new(Some(Vec::new()))));
        let waker = Waker::from(Arc::clone(&ending));
        let request = team.get().detached(team.py(), |team| {
            team.context().start_progress_thread()?;
            let mut request = post(team)?;
            if request.poll(&waker).is_ready() {
                waker.wake();
            }
            Ok(request)
        })?;
        Ok(Self { request, ending, team: team.clone().unbind() })
    }

    fn wait_for(&self, limit: Duration) -> ucc::Result<bool> {
        let start = Instant::now();
        loop {
            self.request.context().progress();
            match (self.request.outcome(), start.elapsed()) {
                (Some(outcome), _) => return outcome.map(|()| true),
                (None, waited) if waited >= limit => return Ok(false),
                (None, waited) if waited >= EAGER_WAIT => std::thread::sleep(NAP),
                (None, _) => {}
            }
        }
    }
}

#[pymethods]
impl Request {
    /// Drives progress for at most `seconds`, says whether the call has ended, and raises its error.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        self.team.get().detached(py, |_| match duration(seconds) {
            Some(limit) => self.wait_for(limit),
            None => self.request.wait().map(|()| true),
        })
    }

    /// Announces `news` when the call ends, or now if it has.
    fn watch(&self, news: Py<PyAny>) {
        match &mut *self.ending.0.lock() {
            Some(watchers) => watchers.push(news),
            None => announce(news),
        }
    }
}
