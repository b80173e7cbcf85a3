//! Reads a tensor's layout through DLPack's C exchange API, which is several times quicker than
//! asking Python for each fact. The structures are those of `dlpack.h`, version 1.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;
const COMPLEX: u8 = 5;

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

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    earlier_table: *const c_void,
    owning_functions: [*const c_void; 3],
    describe: Option<Describe>,
}

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A contiguous tensor in host memory.
pub struct View {
    pub span: Span,
    pub element_bytes: usize,
    pub is_complex: bool,
}

/// Describes the tensors of one class.
pub struct Exporter {
    class: Py<PyAny>,
    describe: Describe,
}

impl Exporter {
    /// `None` if the class offers no such API, as in earlier releases of PyTorch.
    pub fn of(class: Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let name = Some(c"dlpack_exchange_api");
        let table = capsule.cast::<PyCapsule>().ok()?.pointer_checked(name).ok()?.cast::<Table>();
        // SAFETY: such a capsule points to a table that lasts as long as the process. Every table
        // starts with its version, and the major one settles the rest.
        let describe = unsafe {
            if (*table.as_ptr()).version[0] != MAJOR_VERSION {
                return None;
            }
            table.as_ref().describe?
        };
        Some(Self { class: class.unbind(), describe })
    }

    /// `None` for anything but a contiguous host tensor of exactly this class.
    pub fn view(&self, tensor: &Bound<'_, PyAny>) -> Option<View> {
        if tensor.get_type_ptr().cast() != self.class.as_ptr() {
            return None;
        }
        let mut description = MaybeUninit::uninit();
        // SAFETY: the GIL is held, and the tensor is of the class that gave the function.
        if unsafe { (self.describe)(tensor.as_ptr(), description.as_mut_ptr()) } != 0 {
            drop(PyErr::take(tensor.py()));
            return None;
        }
        // SAFETY: it has been filled in, and no Python code has run that could change the tensor.
        unsafe { description.assume_init().view() }
    }
}

impl Description {
    /// # Safety
    /// `shape` and `strides` are null, or have a number for each dimension.
    unsafe fn view(&self) -> Option<View> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        let is_described = self.dimensions == 0 || !self.shape.is_null() && !self.strides.is_null();
        if self.device_type != CPU || bits % 8 != 0 || !is_described {
            return None;
        }
        let (mut elements, mut rows) = (1, None);
        for axis in (0..self.dimensions as usize).rev() {
            // SAFETY: the caller's contract.
            let (length, stride) = unsafe { (*self.shape.add(axis), *self.strides.add(axis)) };
            if length != 1 && stride != elements {
                return None;
            }
            (elements, rows) = (elements * length, Some(length as usize));
        }
        let address = self.data.expose_provenance() + self.byte_offset as usize;
        let span = Span { address, bytes: elements as usize * (bits / 8), rows };
        Some(View { span, element_bytes: bits / 8, is_complex: self.code == COMPLEX })
    }
}
