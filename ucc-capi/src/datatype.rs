//! Predefined and generic datatypes, and the operations on them.

use std::ffi::c_void;
use std::sync::Arc;

use ucc::raw::CustomOp;
use ucc::{Datatype, Error, ErrorKind, Op, Result};

use crate::abi::*;
use crate::status::{guard, invalid, required, unsupported};

static PREDEFINED: [(Datatype, &str, usize); UCC_DT_PREDEFINED_LAST] = Datatype::PREDEFINED;

static OPS: [Op; UCC_OP_LAST as usize] = Op::PREDEFINED;

/// A client's datatype. Its handle is the address of an `Arc`'s contents, plus the class bit.
#[repr(align(8))]
struct Generic {
    /// The size of an element, if it is contiguous.
    bytes: Option<u32>,
    reduce: Option<ucc_generic_dt_reduce_t>,
}

// SAFETY: the client's reduction runs on whichever thread the client makes progress on.
unsafe impl Send for Generic {}
// SAFETY: as above, and the fields never change.
unsafe impl Sync for Generic {}

#[inline(always)]
fn generic(handle: ucc_datatype_t) -> Option<*const Generic> {
    let address = (handle & !UCC_DATATYPE_CLASS_MASK) as usize;
    let is_generic = handle & UCC_DATATYPE_CLASS_MASK == UCC_DATATYPE_GENERIC;
    // No allocation lies in the first page: this is a small number that names no type.
    (is_generic && address >= 4096).then(|| std::ptr::with_exposed_provenance(address))
}

/// # Safety
/// A generic datatype is live.
#[inline(always)]
pub unsafe fn datatype(handle: ucc_datatype_t) -> Result<Datatype> {
    // The rotation makes any class bit a number past the table.
    match PREDEFINED.get(handle.rotate_right(UCC_DATATYPE_SHIFT as u32) as usize) {
        Some(&(datatype, ..)) => Ok(datatype),
        // SAFETY: the caller's contract.
        None => unsafe { opaque(handle) },
    }
}

#[cold]
unsafe fn opaque(handle: ucc_datatype_t) -> Result<Datatype> {
    // Clients pass such numbers for types that UCC lacks, and expect to be told so.
    let generic =
        generic(handle).ok_or_else(|| unsupported(format!("{handle:#x} is no datatype")))?;
    // SAFETY: the contract of `datatype`.
    let bytes = unsafe { (*generic).bytes };
    bytes.map(Datatype::Opaque).ok_or_else(|| unsupported("the generic datatype is not contiguous"))
}

/// How a call reduces: by its generic datatype's function, or else by `op`, which is read only then.
///
/// # Safety
/// A generic datatype is live.
#[inline(always)]
pub unsafe fn reduction(
    datatype: ucc_datatype_t,
    op: impl FnOnce() -> ucc_reduction_op_t,
) -> Result<Op> {
    let Some(generic) = generic(datatype) else {
        let op = op();
        let unknown = || unsupported(format!("{op} is no reduction operation"));
        return OPS.get(op as usize).cloned().ok_or_else(unknown);
    };
    // SAFETY: the caller's contract; the handle holds one count of the `Arc`.
    let generic = unsafe {
        Arc::increment_strong_count(generic);
        Arc::from_raw(generic)
    };
    match generic.reduce {
        Some(_) => Ok(Op::Custom(generic)),
        None => Err(unsupported("the generic datatype has no reduction")),
    }
}

impl CustomOp for Generic {
    unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> Result<()> {
        let Some(ucc_generic_dt_reduce_t { cb: Some(function), cb_ctx }) = self.reduce else {
            return Err(invalid("the generic datatype has no reduction"));
        };
        let params = ucc_reduce_cb_params_t {
            mask: 0,
            src1: left.cast_mut().cast(),
            src2: right.cast_mut().cast(),
            dst: output.cast(),
            n_vectors: 1,
            count,
            stride: 0,
            dt: std::ptr::from_ref(self).cast_mut().cast(),
            cb_ctx,
        };
        // SAFETY: the client's function is given what the header promises it.
        match unsafe { function(&raw const params) } {
            UCC_OK => Ok(()),
            status => Err(Error::new(
                ErrorKind::Aborted,
                format!("the datatype's reduction failed with status {status}"),
            )),
        }
    }
}

/// Makes a datatype of the caller's. ops is copied, and context is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_dt_create_generic(
    ops: *const ucc_generic_dt_ops_t,
    _context: *mut c_void,
    datatype: *mut ucc_datatype_t,
) -> ucc_status_t {
    guard("ucc_dt_create_generic", || {
        let handle = required(datatype, "datatype")?;
        required(ops, "ops")?;
        // SAFETY: the C contract.
        let (bytes, reduce) = unsafe {
            let flags = given!(ops.flags, UCC_GENERIC_DT_OPS_FIELD_FLAGS).unwrap_or(0);
            (
                (flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG != 0).then(|| (*ops).contig_size),
                (flags & UCC_GENERIC_DT_OPS_FLAG_REDUCE != 0).then(|| (*ops).reduce),
            )
        };
        if reduce.is_some_and(|reduce| reduce.cb.is_none()) {
            return Err(invalid("the flags promise a reduction, but reduce.cb is NULL"));
        }
        let bytes = bytes.map(u32::try_from).transpose();
        let bytes = bytes.map_err(|_| unsupported("contig_size must be under 4 GiB"))?;
        let address = Arc::into_raw(Arc::new(Generic { bytes, reduce })).expose_provenance();
        // SAFETY: the C contract.
        unsafe { handle.write(address as u64 | UCC_DATATYPE_GENERIC) };
        Ok(UCC_OK)
    })
}

/// Frees a generic datatype; requests that use it stay valid. A predefined one is left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_dt_destroy(datatype: ucc_datatype_t) {
    if let Some(generic) = generic(datatype) {
        // SAFETY: the C contract; the handle holds one count of the `Arc`.
        unsafe { Arc::decrement_strong_count(generic) };
    }
}
