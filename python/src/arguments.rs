//! Checks a collective's tensors, and describes them in the raw tier's terms.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use ucc::raw::{self, Buffer, Counts, Elements};
use ucc::{Collective, Datatype, Memory, Op};

use crate::dlpack::Span;
use crate::team::Team;
use crate::tensors::{Access, Tensors};

/// What a call does. Python makes each once, so that no call looks up a name.
#[pyclass(frozen, module = "ucc_rs._native")]
#[derive(Clone)]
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

/// One side of a collective, as Python gives it.
pub enum Given<'py> {
    Nothing,
    One(Bound<'py, PyAny>),
    /// A tensor for each rank.
    List(Vec<Bound<'py, PyAny>>),
    /// A tensor, and how many of its rows are each rank's. Without numbers, all get as many.
    Split(Bound<'py, PyAny>, Vec<i64>),
}

// The derived conversion would make an exception for each variant that does not fit.
impl<'py> FromPyObject<'_, 'py> for Given<'py> {
    type Error = PyErr;

    fn extract(side: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(if side.is_none() {
            Self::Nothing
        } else if let Ok(list) = side.cast_exact::<PyList>() {
            Self::List(list.iter().collect())
        } else if let Ok(pair) = side.cast_exact::<PyTuple>() {
            let (tensor, splits) = (pair.get_item(0)?, pair.get_item(1)?);
            let splits = (0..splits.len()?).map(|rank| splits.get_item(rank)?.extract());
            Self::Split(tensor, splits.collect::<PyResult<_>>()?)
        } else {
            Self::One(side.to_owned())
        })
    }
}

impl<'py> Given<'py> {
    fn tensors(&self) -> &[Bound<'py, PyAny>] {
        match self {
            Self::Nothing => &[],
            Self::One(tensor) | Self::Split(tensor, _) => std::slice::from_ref(tensor),
            Self::List(tensors) => tensors,
        }
    }
}

/// One side of a collective, as the library takes it.
#[derive(Clone)]
enum Side {
    Unused,
    Whole(Span),
    /// A base address, and each rank's count and displacement in the operation's elements.
    Blocks(usize, Vec<usize>, Option<Vec<usize>>),
}

impl Side {
    fn buffer(&self, datatype: Datatype, memory: Memory) -> Buffer<'_> {
        let (address, elements) = match self {
            Self::Unused => return Buffer::NONE,
            Self::Whole(span) => (span.address, Elements::Count(span.bytes / datatype.bytes())),
            Self::Blocks(address, counts, displacements) => {
                let displacements = displacements.as_deref().map(Counts::Usize);
                (*address, Elements::Blocks { counts: Counts::Usize(counts), displacements })
            }
        };
        let base = std::ptr::with_exposed_provenance_mut(address);
        Buffer::new(base, 0, datatype, memory).with_elements(elements)
    }
}

/// One rank's arguments for a collective.
pub struct Arguments {
    operation: Operation,
    src: Side,
    dst: Side,
    root: usize,
}

impl Arguments {
    /// The call, which is in place if it has neither a source nor a root.
    pub fn call(
        &self,
        memory: Memory,
        timeout: Option<Duration>,
        tag: Option<u16>,
    ) -> raw::Call<'_> {
        let Operation { collective, datatype, op } = &self.operation;
        let (src, dst) = (self.src.buffer(*datatype, memory), self.dst.buffer(*datatype, memory));
        let mut call = raw::Call::new(*collective, src, dst);
        call.in_place = matches!(self.src, Side::Unused) && !collective.has_root();
        call.op = op.clone();
        call.root = self.root;
        call.timeout = timeout;
        call.tag = tag;
        call
    }
}

/// Makes the arguments of one collective, and notes in `tensors` what they point to.
pub struct Reader<'a, 'py> {
    pub py: Python<'py>,
    pub team: &'a Team,
    pub tensors: &'a mut Tensors,
}

impl<'py> Reader<'_, 'py> {
    /// Allreduce, reduce and bcast have one tensor, which is given as the `output`.
    pub fn read(
        mut self,
        operation: &Operation,
        input: &Given<'py>,
        output: &Given<'py>,
        root: usize,
    ) -> PyResult<Arguments> {
        self.check_dtypes(input, output)?;
        let is_root = root == self.team.raw.rank();
        let (src, dst) = match (operation.collective, input, output) {
            (Collective::Allreduce, _, Given::One(tensor)) => {
                (Side::Unused, self.whole(tensor, Access { reads: true, writes: true })?)
            }
            (Collective::Bcast, _, Given::One(tensor)) => {
                (Side::Unused, self.whole(tensor, Access { reads: is_root, writes: !is_root })?)
            }
            (Collective::Reduce, _, Given::One(tensor)) => {
                let both = self.whole(tensor, Access { reads: true, writes: is_root })?;
                (both.clone(), both)
            }
            (Collective::ReduceScatterv, Given::List(blocks), Given::One(output)) => {
                self.reduce_scatterv(blocks, output)?
            }
            (collective, ..) => self.out_of_place(collective, input, output)?,
        };
        Ok(Arguments { operation: operation.clone(), src, dst, root })
    }

    fn out_of_place(
        &mut self,
        collective: Collective,
        input: &Given<'py>,
        output: &Given<'py>,
    ) -> PyResult<(Side, Side)> {
        let mut read = self.spans(input, Access::READ)?;
        let written = self.spans(output, Access::WRITE)?;
        if let (Collective::Allgather, &[mine], &[all]) = (collective, &read[..], &written[..])
            && mine.address == all.address + self.team.raw.rank() * mine.bytes
            && all.bytes == self.team.raw.size() * mine.bytes
        {
            return Ok((Side::Unused, Side::Whole(all)));
        }
        for (span, tensor) in read.iter_mut().zip(input.tensors()) {
            if written.iter().any(|written| written.overlaps(*span)) {
                let detached = tensor.call_method0(intern!(self.py, "detach"))?;
                let copy = detached.call_method0(intern!(self.py, "clone"))?;
                *span = self.tensors.locate(self.team, &copy, Access::READ)?;
            }
        }
        let src = self.side("input", input, &read)?;
        if let (Given::Split(input, sent), Given::Split(output, received)) = (input, output)
            && sent.is_empty()
            && received.is_empty()
        {
            if read[0].bytes != written[0].bytes {
                let (sent, received) = (count(input)?, count(output)?);
                let sizes = format!("{sent} elements, but the output {received}");
                return self.refuse(format!("there are no split sizes, and the input has {sizes}"));
            }
            return Ok((src, self.equal_blocks(written[0])));
        }
        Ok((src, self.side("output", output, &written)?))
    }

    fn reduce_scatterv(
        &mut self,
        blocks: &[Bound<'py, PyAny>],
        output: &Bound<'py, PyAny>,
    ) -> PyResult<(Side, Side)> {
        let counts = blocks.iter().map(count).collect::<PyResult<Vec<_>>>()?;
        let (expected, own) = (count(output)?, counts[self.team.raw.rank()]);
        if own != expected {
            let problem =
                format!("the output has {expected} elements, but this rank's input {own}");
            return self.refuse(problem);
        }
        let written = self.tensors.locate(self.team, output, Access::WRITE)?;
        let module = self.team.torch.module.bind(self.py);
        let joined = module.call_method1(intern!(self.py, "joined"), (blocks,))?;
        let src = self.whole(&joined, Access::READ)?;
        Ok((src, Side::Blocks(written.address, counts, None)))
    }

    fn whole(&mut self, tensor: &Bound<'py, PyAny>, access: Access) -> PyResult<Side> {
        self.tensors.locate(self.team, tensor, access).map(Side::Whole)
    }

    fn spans(&mut self, given: &Given<'py>, access: Access) -> PyResult<Vec<Span>> {
        given.tensors().iter().map(|it| self.tensors.locate(self.team, it, access)).collect()
    }

    fn side(&self, role: &str, given: &Given<'py>, spans: &[Span]) -> PyResult<Side> {
        Ok(match given {
            Given::Nothing => Side::Unused,
            Given::One(_) => Side::Whole(spans[0]),
            // Each tensor is used where it lies: the displacements are addresses.
            Given::List(_) => {
                let (counts, addresses) = spans.iter().map(|it| (it.bytes, it.address)).unzip();
                Side::Blocks(0, counts, Some(addresses))
            }
            Given::Split(tensor, splits) => self.split(role, tensor, spans[0], splits)?,
        })
    }

    fn split(
        &self,
        role: &str,
        tensor: &Bound<'py, PyAny>,
        span: Span,
        splits: &[i64],
    ) -> PyResult<Side> {
        let size = self.team.raw.size();
        let Some(rows) = span.rows.filter(|rows| !splits.is_empty() || rows % size == 0) else {
            let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
            let problem =
                format!("an {role} of shape {shape:?} does not divide among {size} ranks");
            return self.refuse(problem);
        };
        if splits.is_empty() {
            return Ok(self.equal_blocks(span));
        }
        let add = |total: usize, &split| total.checked_add(usize::try_from(split).ok()?);
        if splits.len() != size || splits.iter().try_fold(0, add) != Some(rows) {
            let problem = format!("do not divide its {rows} rows among {size} ranks");
            return self.refuse(format!("the {role}'s split sizes {splits:?} {problem}"));
        }
        let row_bytes = span.bytes.checked_div(rows).unwrap_or(0);
        let counts = splits.iter().map(|&split| split as usize * row_bytes).collect();
        Ok(Side::Blocks(span.address, counts, None))
    }

    fn equal_blocks(&self, span: Span) -> Side {
        let size = self.team.raw.size();
        Side::Blocks(span.address, vec![span.bytes / size; size], None)
    }

    fn check_dtypes(&self, input: &Given<'py>, output: &Given<'py>) -> PyResult<()> {
        if matches!((input, output), (Given::Nothing, Given::One(_))) {
            return Ok(());
        }
        match (self.dtype(input)?, self.dtype(output)?) {
            (Some(input), Some(output)) if !input.is(&output) => {
                self.refuse(format!("the input is {input} but the output {output}"))
            }
            _ => Ok(()),
        }
    }

    /// The dtype of a side. A list must have a tensor of it for each rank.
    fn dtype(&self, given: &Given<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (length, size) = (given.tensors().len(), self.team.raw.size());
        if matches!(given, Given::List(_)) && length != size {
            return self.refuse(format!("a list has {length} tensors for {size} ranks"));
        }
        let mut dtypes = given.tensors().iter().map(|it| it.getattr(intern!(self.py, "dtype")));
        let Some(first) = dtypes.next().transpose()? else { return Ok(None) };
        for dtype in dtypes {
            if !dtype?.is(&first) {
                return self.refuse(format!("a list has a tensor that is not {first}"));
            }
        }
        Ok(Some(first))
    }

    fn refuse<T>(&self, problem: String) -> PyResult<T> {
        Err(self.team.invalid(self.py, problem))
    }
}

fn count(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "numel"))?.extract()
}
