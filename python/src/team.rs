//! A team, and how its errors become exceptions. Its Python methods are in `call`.

use std::time::Duration;

use pyo3::prelude::*;
use ucc::{Error, ErrorKind, raw};

use crate::torch::Torch;

/// The ranks of one process group.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Team {
    pub raw: raw::Team,
    to_exception: Py<PyAny>,
    pub torch: Torch,
}

impl Team {
    pub fn new(team: raw::Team, to_exception: Bound<'_, PyAny>) -> PyResult<Self> {
        let torch = Torch::import(to_exception.py())?;
        Ok(Self { raw: team, to_exception: to_exception.unbind(), torch })
    }

    /// Runs `action` without the GIL, and turns its error into the package's exception.
    pub fn detached<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&raw::Team) -> ucc::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| action(&self.raw));
        outcome.map_err(|error| self.error(py, &error))
    }

    pub fn error(&self, py: Python<'_>, error: &Error) -> PyErr {
        exception(self.to_exception.bind(py), error)
    }

    pub fn exception_for(&self, py: Python<'_>, error: &Error) -> PyResult<Py<PyAny>> {
        make_exception(self.to_exception.bind(py), error).map(Bound::unbind)
    }

    pub fn invalid(&self, py: Python<'_>, problem: String) -> PyErr {
        self.error(py, &Error::new(ErrorKind::InvalidArgument, problem))
    }

    pub fn unsupported(&self, py: Python<'_>, problem: String) -> PyErr {
        self.error(py, &Error::new(ErrorKind::NotSupported, problem))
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
