//! A team, and the calls on it. Each releases the GIL.

use pyo3::prelude::*;
use ucc::raw::RawStream;
use ucc::raw::{self, Direction, Transfer};
use ucc::{Error, Memory};

use crate::arguments::{Operation, Side, duration};
use crate::request::Request;

/// The ranks of one process group.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Team {
    team: raw::Team,
    to_exception: Py<PyAny>,
}

impl Team {
    pub fn new(team: raw::Team, to_exception: Py<PyAny>) -> Self {
        Self { team, to_exception }
    }

    /// Runs `action` without the GIL, and turns its error into the package's exception.
    pub fn detached<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&raw::Team) -> ucc::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| action(&self.team));
        outcome.map_err(|error| exception(self.to_exception.bind(py), &error))
    }
}

#[pymethods]
impl Team {
    /// Runs a collective on host memory to its end.
    fn run(
        &self,
        py: Python<'_>,
        operation: &Operation,
        sides: (Side, Side),
        root: usize,
        timeout: f64,
    ) -> PyResult<()> {
        self.detached(py, |team| {
            // SAFETY: the package keeps the buffers alive until this returns.
            unsafe { team.run(&operation.call(&sides, root, timeout, Memory::Host)) }
        })
    }

    /// Starts a collective: on host memory, or on device memory in the order of `stream`.
    fn post(
        this: &Bound<'_, Self>,
        operation: &Operation,
        sides: (Side, Side),
        root: usize,
        timeout: f64,
        stream: Option<usize>,
    ) -> PyResult<Request> {
        Request::start(this, |team| {
            let call = operation.call(&sides, root, timeout, memory(stream.is_some()));
            // SAFETY: the package keeps the buffers alive until the request has ended.
            let mut request = unsafe { team.init(&call)? };
            match stream {
                // SAFETY: as above, and torch never destroys a stream.
                Some(stream) => unsafe { request.post_on(RawStream(stream))? },
                None => request.post()?,
            }
            Ok(request)
        })
    }

    /// Starts a send or a receive.
    fn post_transfer(
        this: &Bound<'_, Self>,
        is_send: bool,
        peer: usize,
        tag: u32,
        buffer: (usize, usize),
        timeout: f64,
        on_device: bool,
    ) -> PyResult<Request> {
        Request::start(this, |team| {
            let (address, bytes) = buffer;
            let direction = if is_send { Direction::Send } else { Direction::Recv };
            let data = std::ptr::with_exposed_provenance_mut(address);
            let transfer = Transfer::new(direction, peer, tag, data, bytes, memory(on_device));
            // SAFETY: the package keeps the buffer alive until the request has ended.
            let mut request = unsafe { team.init_transfers(&[transfer], duration(timeout))? };
            request.post()?;
            Ok(request)
        })
    }

    /// Fails the team on every rank.
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.team.abort(reason));
    }
}

fn memory(on_device: bool) -> Memory {
    if on_device { Memory::Device } else { Memory::Host }
}

/// What `to_exception(kind, message, rank)` makes of an error.
#[cold]
pub fn exception(to_exception: &Bound<'_, PyAny>, error: &Error) -> PyErr {
    let made = to_exception.call1((format!("{:?}", error.kind()), error.to_string(), error.rank()));
    made.map_or_else(|raised| raised, PyErr::from_value)
}
