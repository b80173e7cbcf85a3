//! A team, and the calls on it.

use std::time::Duration;

use pyo3::prelude::*;
use ucc::raw::{self, Direction};
use ucc::{Error, ErrorKind, Memory};

use crate::arguments::{Given, Operation, Reader};
use crate::call::{Call, Kind};
use crate::tensors::{Access, Tensors, Torch};

/// The ranks of one process group.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Team {
    team: raw::Team,
    to_exception: Py<PyAny>,
    pub torch: Torch,
}

impl Team {
    pub fn new(team: raw::Team, to_exception: Bound<'_, PyAny>) -> PyResult<Self> {
        let torch = Torch::import(to_exception.py())?;
        Ok(Self { team, to_exception: to_exception.unbind(), torch })
    }

    pub fn rank(&self) -> usize {
        self.team.rank()
    }

    pub fn size(&self) -> usize {
        self.team.size()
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

    pub fn exception_for(&self, py: Python<'_>, error: &Error) -> PyResult<Py<PyAny>> {
        make_exception(self.to_exception.bind(py), error).map(Bound::unbind)
    }

    pub fn invalid(&self, py: Python<'_>, problem: String) -> PyErr {
        exception(self.to_exception.bind(py), &Error::new(ErrorKind::InvalidArgument, problem))
    }

    pub fn unsupported(&self, py: Python<'_>, problem: String) -> PyErr {
        exception(self.to_exception.bind(py), &Error::new(ErrorKind::NotSupported, problem))
    }
}

#[pymethods]
impl Team {
    /// Runs a blocking collective on host memory to its end. Any other is returned, ready to post.
    fn collective<'py>(
        this: &Bound<'py, Self>,
        operation: &Operation,
        input: Given<'py>,
        output: Given<'py>,
        root: usize,
        timeout: f64,
        is_blocking: bool,
    ) -> PyResult<Option<Call>> {
        let (py, team, timeout) = (this.py(), this.get(), duration(timeout));
        let mut tensors = Tensors::default();
        let reader = Reader { py, team, tensors: &mut tensors };
        let arguments = reader.read(operation, &input, &output, root)?;
        if !is_blocking || tensors.device.is_some() {
            let kind = Kind::Collective(arguments);
            return Ok(Some(Call { team: this.clone().unbind(), kind, tensors, timeout }));
        }
        // SAFETY: `tensors` holds the buffers until this returns.
        team.detached(py, |team| unsafe { team.run(&arguments.call(Memory::Host, timeout)) })?;
        tensors.write_back(py, team).map(|()| None)
    }

    /// Makes a send or a receive ready.
    fn transfer(
        this: Bound<'_, Self>,
        is_send: bool,
        tensor: &Bound<'_, PyAny>,
        peer: usize,
        tag: u32,
        timeout: f64,
    ) -> PyResult<Call> {
        let (direction, access) = if is_send {
            (Direction::Send, Access::READ)
        } else {
            (Direction::Recv, Access::WRITE)
        };
        let mut tensors = Tensors::default();
        let span = tensors.locate(this.get(), tensor, access)?;
        let kind = Kind::Transfer { direction, peer, tag, span };
        Ok(Call { team: this.unbind(), kind, tensors, timeout: duration(timeout) })
    }

    /// Fails the team on every rank.
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.team.abort(reason));
    }
}

/// A time too long to represent is no limit.
pub fn duration(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds.max(0.0)).ok()
}

/// What `to_exception(kind, message, rank)` makes of an error.
#[cold]
pub fn exception(to_exception: &Bound<'_, PyAny>, error: &Error) -> PyErr {
    make_exception(to_exception, error).map_or_else(|raised| raised, PyErr::from_value)
}

fn make_exception<'py>(
    to_exception: &Bound<'py, PyAny>,
    error: &Error,
) -> PyResult<Bound<'py, PyAny>> {
    to_exception.call1((format!("{:?}", error.kind()), error.to_string(), error.rank()))
}
