//! A team's calls. One that is ready to start keeps its tensors alive.

use std::time::Duration;

use pyo3::prelude::*;
use ucc::Memory;
use ucc::raw::{self, Direction, RawStream, Transfer};

use crate::arguments::{Arguments, Operation, Reader};
use crate::dlpack::Span;
use crate::request::{self, Request};
use crate::team::{Team, duration};
use crate::tensors::{Access, Tensors};

/// A send or receive may stand for hours. Its timeout counts from the wait.
const UNTIL_AWAITED: Option<Duration> = Some(Duration::MAX);

pub enum Kind {
    Collective(Arguments, Option<u16>),
    Transfer {
        direction: Direction,
        peer: usize,
        tag: u32,
        span: Span,
    },
    /// A receive on the host, whose message may be shorter. Without a source, any rank may send it.
    OpenReceive {
        source: Option<usize>,
        tag: u32,
        span: Span,
    },
}

/// A collective, send or receive whose tensors have been checked.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct Call {
    pub team: Py<Team>,
    pub kind: Kind,
    pub tensors: Tensors,
    pub timeout: Option<Duration>,
}

impl Call {
    /// # Safety
    /// `self` outlives the run of the request.
    unsafe fn init(&self, team: &raw::Team) -> ucc::Result<raw::Request> {
        let memory = if self.tensors.device.is_some() { Memory::Device } else { Memory::Host };
        match self.kind {
            // SAFETY: the caller's contract, and `self` holds the buffers.
            Kind::Collective(ref arguments, tag) => unsafe {
                team.init(&arguments.call(memory, self.timeout, tag))
            },
            Kind::Transfer { direction, peer, tag, span: Span { address, bytes, .. } } => {
                let data = std::ptr::with_exposed_provenance_mut(address);
                let transfer = Transfer::new(direction, peer, tag, data, bytes, memory);
                // SAFETY: as above.
                unsafe { team.init_transfers(&[transfer], UNTIL_AWAITED) }
            }
            Kind::OpenReceive { source, tag, span: Span { address, bytes, .. } } => {
                let room = (std::ptr::with_exposed_provenance_mut(address), bytes);
                // SAFETY: as above.
                unsafe { team.init_open_receive(source, tag, room, UNTIL_AWAITED) }
            }
        }
    }
}

#[pymethods]
impl Team {
    /// Runs a blocking collective on host memory to its end. Any other is returned, ready to post.
    #[expect(clippy::too_many_arguments, reason = "an object of options would cost each call")]
    fn collective<'py>(
        this: &Bound<'py, Self>,
        operation: &Operation,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        root: usize,
        timeout: f64,
        is_blocking: bool,
        tag: Option<u16>,
    ) -> PyResult<Option<Call>> {
        let (py, team, timeout) = (this.py(), this.get(), duration(timeout));
        let mut tensors = Tensors::default();
        let reader = Reader { py, team, tensors: &mut tensors };
        let read = || reader.read(operation, &input.extract()?, &output.extract()?, root);
        let arguments = read().inspect_err(|_| team.skip(py, tag))?;
        if !is_blocking || tensors.device.is_some() {
            let kind = Kind::Collective(arguments, tag);
            return Ok(Some(Call { team: this.clone().unbind(), kind, tensors, timeout }));
        }
        // SAFETY: `run` keeps `tensors`, which holds the buffers, until the call has ended.
        let init =
            |team: &raw::Team| unsafe { team.init(&arguments.call(Memory::Host, timeout, tag)) };
        request::run(py, team, tensors, init)?.write_back(py, team).map(|()| None)
    }

    /// Gives a collective that was refused here its place in the team's order.
    #[cold]
    fn skip(&self, py: Python<'_>, tag: Option<u16>) {
        py.detach(|| self.raw.skip_call(tag));
    }

    /// Makes a send or a receive ready.
    fn transfer(
        this: Bound<'_, Self>,
        is_send: bool,
        tensor: &Bound<'_, PyAny>,
        peer: Option<usize>,
        tag: u32,
        timeout: f64,
    ) -> PyResult<Call> {
        let direction = if is_send { Direction::Send } else { Direction::Recv };
        // What a shorter message leaves of a stand-in is copied back too.
        let (mut tensors, access) = (Tensors::default(), Access { reads: true, writes: !is_send });
        let span = tensors.locate(this.get(), tensor, access)?;
        let kind = match peer {
            source if !is_send && tensors.device.is_none() => {
                Kind::OpenReceive { source, tag, span }
            }
            Some(peer) => Kind::Transfer { direction, peer, tag, span },
            None => {
                let problem = "a receive into a CUDA tensor needs its src".to_owned();
                return Err(this.get().unsupported(this.py(), problem));
            }
        };
        Ok(Call { team: this.unbind(), kind, tensors, timeout: duration(timeout) })
    }

    /// Fails the team on every rank.
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.raw.abort(reason));
    }

    fn has_failed(&self) -> bool {
        self.raw.failure().is_some()
    }
}

#[pymethods]
impl Call {
    /// Starts the call, in the order of `stream` if there is one. The caller has then recorded the
    /// stream on each tensor, and the request does not delay the reuse of their memory.
    #[pyo3(signature = (stream = None))]
    fn post(this: &Bound<'_, Self>, stream: Option<usize>) -> PyResult<Request> {
        let (call, kept) = (this.get(), stream.is_none().then(|| this.clone().into_any().unbind()));
        // SAFETY: the request keeps the call until it has ended, or on a stream torch keeps the
        // memory as long.
        let init = |team: &raw::Team| unsafe { call.init(team) };
        let mut request =
            Request::start(call.team.bind(this.py()), kept, init, |request| match stream {
                // SAFETY: as above, and torch never destroys a stream.
                Some(stream) => unsafe { request.post_on(RawStream(stream)) },
                None => request.post(),
            })?;
        if !matches!(call.kind, Kind::Collective(..)) {
            request.timeout_in_wait = call.timeout;
        }
        Ok(request)
    }

    #[getter]
    fn device(&self) -> Option<&Py<PyAny>> {
        self.tensors.device.as_ref()
    }

    #[getter]
    fn held(&self) -> &[Py<PyAny>] {
        &self.tensors.held
    }

    #[getter]
    fn write_backs(&self) -> &[(Py<PyAny>, Py<PyAny>)] {
        &self.tensors.write_backs
    }
}
