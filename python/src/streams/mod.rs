//! What a group needs for CUDA tensors beside its team. `ucc_rs/_streams.py` orders the streams.

mod announcement;
mod layout;
mod repeats;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use ucc::internals::config::core;
use ucc::raw::{self, Direction, RawStream, Transfer};
use ucc::{Error, Memory};

use crate::call::{Call, Kind};
use crate::dlpack::Span;
use crate::request::Request;
use crate::team::Team;
pub use announcement::is_ahead_of_peers;
use repeats::Repeats;

/// The side team that carries the data of sends and receives. The other two match them.
const DATA: usize = 2;

/// A group's team, and three more of the same ranks, whose messages meet none of the program's.
struct Teams {
    main: Py<Team>,
    side: [raw::Team; 3],
}

impl Teams {
    fn main(&self) -> &raw::Team {
        &self.main.get().raw
    }

    fn all(&self) -> impl Iterator<Item = &raw::Team> {
        std::iter::once(self.main()).chain(&self.side)
    }

    fn fail(&self, error: Error) -> Error {
        self.all().for_each(|team| team.fail(error.clone()));
        error
    }

    fn share_failure(&self) -> Option<Error> {
        self.all().find_map(raw::Team::failure).map(|error| self.fail(error))
    }
}

/// The content of a signal.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Word(AtomicU32);

#[pymethods]
impl Word {
    #[new]
    fn new(value: u32) -> Self {
        Self(value.into())
    }

    #[getter]
    fn value(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

fn end_of(call: &Call) -> PyResult<(Direction, usize, Span)> {
    match call.kind {
        Kind::Transfer { direction, peer, span, .. } => Ok((direction, peer, span)),
        _ => Err(PyTypeError::new_err("the call is not a send or receive")),
    }
}

#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Streams {
    teams: Arc<Teams>,
    repeats: Mutex<Repeats>,
    /// Whether sends and receives go on streams.
    #[pyo3(get)]
    orders_transfers: bool,
}

#[pymethods]
impl Streams {
    /// All ranks make it at the same point. It sends no message, and loads no driver.
    #[new]
    fn new(team: Bound<'_, Team>) -> PyResult<Self> {
        let (side, repeats, orders_transfers) = team.get().detached(team.py(), |team| {
            let (ranks, config) = (Vec::from_iter(0..team.size()), team.context().config());
            let side = || team.subset(&ranks).map(|it| it.expect("all ranks are listed"));
            let repeats = Repeats::new(config.get(&core::TORCH_REPEAT_MAX)?.0);
            Ok(([side()?, side()?, side()?], repeats, config.get(&core::TORCH_STREAM_TRANSFERS)?))
        })?;
        let teams = Arc::new(Teams { main: team.unbind(), side });
        Ok(Self { teams, repeats: Mutex::new(repeats), orders_transfers })
    }

    /// Puts an untagged collective on `stream` as a repeat, or says that it must be posted as it is.
    /// Each call has the same stream, in whose order torch keeps the tensors' memory. If it
    /// `may_lead`, a repeat does not wait for the other ranks to call.
    fn repeat(&self, py: Python<'_>, call: &Call, stream: usize, may_lead: bool) -> PyResult<bool> {
        let Kind::Collective(arguments, None) = &call.kind else { return Ok(false) };
        self.teams.main.get().detached(py, |_| {
            let call = arguments.call(Memory::Device, call.timeout, None);
            // SAFETY: the caller's contract, and torch never destroys a stream.
            unsafe { self.repeats.lock().post(&self.teams, &call, RawStream(stream), may_lead) }
        })
    }

    /// Starts a send or receive with another tag, in the order of `stream` if there is one.
    #[pyo3(signature = (call, tag, stream = None))]
    fn transfer(
        &self,
        call: Bound<'_, Call>,
        tag: u32,
        stream: Option<usize>,
    ) -> PyResult<Request> {
        let (direction, peer, span) = end_of(call.get())?;
        let (side, timeout) = (&self.teams.side[DATA], call.get().timeout);
        let init = |_: &raw::Team| {
            let data = std::ptr::with_exposed_provenance_mut(span.address);
            let transfer = Transfer::new(direction, peer, tag, data, span.bytes, Memory::Device);
            // SAFETY: the request keeps the call until it has ended, or on a stream torch keeps the
            // memory as long.
            unsafe { side.init_transfers(&[transfer], timeout) }
        };
        let kept = stream.is_none().then(|| call.clone().into_any().unbind());
        Request::start(self.teams.main.bind(call.py()), kept, init, |request| match stream {
            // SAFETY: as above, and torch never destroys a stream.
            Some(stream) => unsafe { request.post_on(RawStream(stream)) },
            None => request.post(),
        })
    }

    /// Sends `word` to the other end of a send or receive, or receives it, on a side team.
    fn signal(
        &self,
        call: &Call,
        is_send: bool,
        word: Bound<'_, Word>,
        side: usize,
        tag: u32,
    ) -> PyResult<Request> {
        let direction = if is_send { Direction::Send } else { Direction::Recv };
        let (peer, value) = (end_of(call)?.1, &word.get().0);
        let init = |_: &raw::Team| {
            let (data, bytes) = (value.as_ptr().cast(), size_of_val(value));
            let transfer = Transfer::new(direction, peer, tag, data, bytes, Memory::Host);
            // SAFETY: the request keeps the word until it has ended.
            unsafe { self.teams.side[side].init_transfers(&[transfer], call.timeout) }
        };
        let kept = Some(word.clone().into_any().unbind());
        Request::start(self.teams.main.bind(word.py()), kept, init, raw::Request::post)
    }

    /// Fails all the teams, with the error of one if there is any.
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| {
            if self.teams.share_failure().is_none() {
                self.teams.all().for_each(|team| team.abort(reason));
            }
        });
    }

    /// The error of any of the teams, which then fails the others too.
    fn failure(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let error = py.detach(|| {
            self.teams.main().context().progress();
            self.teams.share_failure()
        });
        error.map(|error| self.teams.main.get().exception_for(py, &error)).transpose()
    }

    /// Whether some rank has yet to make a collective that this one has made.
    fn awaits_peers(&self) -> bool {
        // Each announcement holds the teams.
        Arc::strong_count(&self.teams) > 1
    }
}
