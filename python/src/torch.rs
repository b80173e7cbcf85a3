//! What the module asks of torch.

use std::num::NonZeroUsize;

use pyo3::intern;
use pyo3::prelude::*;

use crate::dlpack::{Exporter, Span};

/// A view of a tensor without memory has its offset as its address. No offset is as large as this,
/// and most real addresses are larger.
const OFFSET_LIMIT: u64 = 1 << 44;

/// `ucc_rs._tensors`, which handles any tensor, and a fast path for plain ones on the host.
pub struct Torch {
    pub module: Py<PyModule>,
    exporters: Vec<Exporter>,
}

impl Torch {
    pub fn import(py: Python<'_>) -> PyResult<Self> {
        let module = py.import("ucc_rs._tensors")?;
        let plain_types: Vec<Bound<'_, PyAny>> = module.getattr("PLAIN_TYPES")?.extract()?;
        let exporters = plain_types.into_iter().filter_map(Exporter::of).collect();
        Ok(Self { module: module.unbind(), exporters })
    }

    /// Where a host tensor lies, if its memory is known to hold its values in order.
    pub fn plain_on_host(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Span>> {
        let Some(view) = self.exporters.iter().find_map(|it| it.view(tensor)) else {
            return Ok(None);
        };
        // DLPack does not tell of a negation or conjugation that torch has put off.
        let (py, says) = (tensor.py(), |question| tensor.call_method0(question)?.is_truthy());
        let is_lazy =
            says(intern!(py, "is_neg"))? || view.is_complex && says(intern!(py, "is_conj"))?;
        let offset = || tensor.call_method0(intern!(py, "storage_offset"))?.extract::<usize>();
        let Span { address, bytes, .. } = view.span;
        let lacks_memory = (address as u64) < OFFSET_LIMIT
            && bytes > 0
            && address == offset()?.wrapping_mul(view.element_bytes);
        Ok((!is_lazy && !lacks_memory).then_some(view.span))
    }
}

/// A function `bool()` of libtorch. Through ctypes, a call would take ten times as long.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Predicate(extern "C" fn() -> bool);

#[pymethods]
impl Predicate {
    #[new]
    fn new(address: NonZeroUsize) -> Self {
        let function = std::ptr::with_exposed_provenance::<()>(address.get());
        // SAFETY: the package passes such a function, of a library that is never unloaded.
        Self(unsafe { std::mem::transmute::<*const (), extern "C" fn() -> bool>(function) })
    }

    pub fn ask(&self) -> bool {
        self.0()
    }
}
