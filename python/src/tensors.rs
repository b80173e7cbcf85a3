//! Where the elements of a call's tensors lie.

use pyo3::intern;
use pyo3::prelude::*;

use crate::dlpack::Span;
use crate::team::Team;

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
