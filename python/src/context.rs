//! The process's one context, whose teams meet through a Python allgather.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ucc::{Config, Error, ErrorKind, Oob, raw};

use crate::team::{Team, exception};

/// The connections that all groups share, so that waiting on one moves the others too.
#[pyclass(frozen, weakref, module = "ucc_rs._native")]
pub struct Context(raw::Context);

#[pymethods]
impl Context {
    #[new]
    fn new(to_exception: &Bound<'_, PyAny>) -> PyResult<Self> {
        let make = || {
            let config = Config::from_env()?;
            let components = ucc::internals::components(&config)?;
            raw::Context::new(config, components)
        };
        make().map(Self).map_err(|error| exception(to_exception, &error))
    }

    /// Makes a team with the other ranks of `allgather`, and waits for them.
    fn team(
        &self,
        rank: usize,
        size: usize,
        allgather: Py<PyAny>,
        to_exception: Bound<'_, PyAny>,
    ) -> PyResult<Team> {
        let raised = Arc::new(Mutex::new(None));
        let oob = PythonOob { rank, size, allgather, gathered: None, raised: Arc::clone(&raised) };
        match to_exception.py().detach(|| self.0.start_team(Box::new(oob)).wait()) {
            Ok(team) => Team::new(team, to_exception),
            Err(error) => {
                let raised = raised.lock().take();
                Err(raised.unwrap_or_else(|| exception(&to_exception, &error)))
            }
        }
    }
}

struct PythonOob {
    rank: usize,
    size: usize,
    allgather: Py<PyAny>,
    gathered: Option<Vec<u8>>,
    /// The allgather's own exception, which the caller gets unchanged.
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Oob for PythonOob {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&mut self, mine: &[u8]) -> ucc::Result<()> {
        let gathered = Python::attach(|py| {
            self.allgather.bind(py).call1((PyBytes::new(py, mine),))?.extract::<Vec<u8>>()
        });
        self.gathered = Some(gathered.map_err(|raised| {
            *self.raised.lock() = Some(raised);
            Error::new(ErrorKind::Transport, "the bootstrap allgather failed")
        })?);
        Ok(())
    }

    fn poll(&mut self) -> ucc::Result<Option<Vec<u8>>> {
        Ok(self.gathered.take())
    }
}
