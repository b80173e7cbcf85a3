//! A call's arguments, as Python gives them.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ucc::raw::{Buffer, Call, Counts, Elements};
use ucc::{Collective, Datatype, Memory, Op};

/// What a call does. Python makes each once, so that no call looks up a name.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Operation {
    collective: Collective,
    datatype: Datatype,
    op: Op,
}

#[pymethods]
impl Operation {
    #[new]
    #[pyo3(signature = (collective, datatype = "uint8", op = "sum"))]
    fn new(collective: &str, datatype: &str, op: &str) -> PyResult<Self> {
        let unknown = |name| PyValueError::new_err(format!("ucc-rs does not know {name}"));
        Ok(Self {
            collective: Collective::from_name(collective).ok_or_else(|| unknown(collective))?,
            datatype: Datatype::from_name(datatype).ok_or_else(|| unknown(datatype))?,
            op: Op::from_name(op).ok_or_else(|| unknown(op))?,
        })
    }
}

impl Operation {
    /// The call on these buffers. It is in place if the side that it can do without is missing.
    pub fn call<'a>(
        &self,
        (src, dst): &'a (Side, Side),
        root: usize,
        timeout: f64,
        memory: Memory,
    ) -> Call<'a> {
        let buffer = |side: &'a Side| side.buffer(self.datatype, memory);
        let mut call = Call::new(self.collective, buffer(src), buffer(dst));
        call.in_place = matches!(src, Side::Unused) && !self.collective.has_root();
        call.op = self.op.clone();
        call.root = root;
        call.timeout = duration(timeout);
        call
    }
}

/// One side of a call.
pub enum Side {
    /// `None`.
    Unused,
    /// `(address, bytes)`.
    Whole(usize, usize),
    /// `(address, counts, displacements or None)`, in the operation's elements.
    Blocks(usize, Vec<usize>, Option<Vec<usize>>),
}

impl Side {
    fn buffer(&self, datatype: Datatype, memory: Memory) -> Buffer<'_> {
        let (address, elements) = match self {
            Self::Unused => return Buffer::NONE,
            Self::Whole(address, bytes) => (address, Elements::Count(bytes / datatype.bytes())),
            Self::Blocks(address, counts, displacements) => {
                let displacements = displacements.as_deref().map(Counts::Usize);
                (address, Elements::Blocks { counts: Counts::Usize(counts), displacements })
            }
        };
        let base = std::ptr::with_exposed_provenance_mut(*address);
        Buffer::new(base, 0, datatype, memory).with_elements(elements)
    }
}

// The derived conversion would make an exception for each variant that does not fit.
impl FromPyObject<'_, '_> for Side {
    type Error = PyErr;

    fn extract(side: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(if side.is_none() {
            Self::Unused
        } else if side.cast::<PyTuple>()?.len() == 2 {
            let (address, bytes) = side.extract()?;
            Self::Whole(address, bytes)
        } else {
            let (address, counts, displacements) = side.extract()?;
            Self::Blocks(address, counts, displacements)
        })
    }
}

/// A time too long to represent is no limit.
pub fn duration(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds.max(0.0)).ok()
}
