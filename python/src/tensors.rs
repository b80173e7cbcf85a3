//! Where the elements of a call's tensors lie.

use pyo3::intern;
use pyo3::prelude::*;

use crate::dlpack::Exporter;
use crate::team::Team;

/// A view of a tensor without memory has its offset as its address. No offset is as large as this,
/// and most real addresses are larger.
const OFFSET_LIMIT: u64 = 1 << 44;

/// `ucc_rs._tensors`, which handles any tensor, and a short cut for plain ones on the host.
pub struct Torch {
    module: Py<PyModule>,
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
    fn plain_on_host(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Span>> {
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

    /// A new tensor with the elements of all `blocks`.
    pub fn joined<'py>(
        &self,
        py: Python<'py>,
        blocks: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        self.module.bind(py).call_method1(intern!(py, "joined"), (blocks,))
    }
}

/// The bytes of a contiguous tensor.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
    /// The length of the first dimension, unless it is a scalar.
    pub rows: Option<usize>,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.bytes && other.address < self.address + self.bytes
    }
}

/// What a call does to a tensor.
#[derive(Clone, Copy)]
pub struct Access {
    pub reads: bool,
    pub writes: bool,
}

impl Access {
    pub const READ: Self = Self { reads: true, writes: false };
    pub const WRITE: Self = Self { reads: false, writes: true };
}

/// The tensors that a call uses.
#[derive(Default)]
pub struct Tensors {
    /// Their GPU, unless they are on the host.
    pub device: Option<Py<PyAny>>,
    /// The owners of the memory.
    pub held: Vec<Py<PyAny>>,
    /// Each output that the call cannot write itself, and the copy that it writes instead.
    pub write_backs: Vec<(Py<PyAny>, Py<PyAny>)>,
}

impl Tensors {
    /// Where the elements lie in order: in the tensor, or else in a copy that stands in.
    pub fn locate(
        &mut self,
        team: &Team,
        tensor: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<Span> {
        if self.device.is_none()
            && let Some(span) = team.torch.plain_on_host(tensor)?
        {
            self.held.push(tensor.clone().unbind());
            return Ok(span);
        }
        self.check_device(team, tensor)?;
        let (py, arguments) = (tensor.py(), (tensor, access.reads, access.writes));
        let found = team.torch.module.bind(py).call_method1(intern!(py, "locate"), arguments)?;
        let (used, address, bytes, rows): (Py<PyAny>, _, _, _) = found.extract()?;
        if access.writes && !tensor.is(&used) {
            self.write_backs.push((tensor.clone().unbind(), used.clone_ref(py)));
        }
        self.held.push(used);
        Ok(Span { address, bytes, rows })
    }

    /// Copies the stand-ins to the outputs, once the call has ended.
    pub fn write_back(&self, py: Python<'_>, team: &Team) -> PyResult<()> {
        for (output, copy) in &self.write_backs {
            team.torch.module.bind(py).call_method1(intern!(py, "overwrite"), (output, copy))?;
        }
        Ok(())
    }

    /// The first tensor decides the call's device.
    fn check_device(&mut self, team: &Team, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        if self.device.is_none() && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(());
        }
        let device = tensor.getattr(intern!(py, "device"))?;
        if self.held.is_empty() {
            if !tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
                let problem = format!("tensors must be on cpu or cuda, not on {device}");
                return Err(team.unsupported(py, problem));
            }
            self.device = Some(device.unbind());
        } else if !device.eq(&self.device)? {
            let problem = format!("a call's tensors must share a device, but one is on {device}");
            return Err(team.invalid(py, problem));
        }
        Ok(())
    }
}
