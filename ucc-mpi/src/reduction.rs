//! Turns MPI's operation and datatype into the library's.

use std::ffi::c_int;
use std::sync::Arc;

use mpi_sys::MPI_Op;
use ucc::raw::CustomOp;
use ucc::{Datatype, Op};

use crate::datatype::{Class, Datatypes, Layout, MOST_PACKED, Region, Way};
use crate::mpi::{Mpi, call};
use crate::outcome::{Reason, Served, Unserved};
use crate::pairs;

/// MPI reduces this much at a time, which stays in the cache between unpacking and packing.
const PIECE_BYTES: usize = 64 << 10;

#[rustfmt::skip]
static PREDEFINED: [(&str, Option<Op>); 15] = [
    ("SUM", Some(Op::Sum)), ("MAX", Some(Op::Max)), ("MIN", Some(Op::Min)), ("PROD", Some(Op::Prod)),
    ("LAND", Some(Op::LogicalAnd)), ("LOR", Some(Op::LogicalOr)), ("LXOR", Some(Op::LogicalXor)),
    ("BAND", Some(Op::BitAnd)), ("BOR", Some(Op::BitOr)), ("BXOR", Some(Op::BitXor)),
    ("MAXLOC", Some(Op::MaxLoc)), ("MINLOC", Some(Op::MinLoc)),
    ("REPLACE", None), ("NO_OP", None), ("OP_NULL", None),
];

pub struct Reductions {
    mpi: &'static Mpi,
    /// In the order of [`PREDEFINED`].
    handles: [MPI_Op; PREDEFINED.len()],
}

impl Reductions {
    pub fn new(mpi: &'static Mpi) -> Self {
        Self { mpi, handles: PREDEFINED.each_ref().map(|(name, _)| mpi.constant(name)) }
    }

    /// How packed elements are reduced. The standard has all ranks pass the same operation and
    /// datatype, so they all come to the same answer.
    ///
    /// # Safety
    /// Both handles are live, and stay so while the result is in use.
    #[inline]
    pub unsafe fn find(
        &self,
        handle: MPI_Op,
        layout: &Layout,
        datatypes: &'static Datatypes,
    ) -> Served<(Datatype, Op)> {
        let (mpi, undefined) = (self.mpi, Unserved::Passed(Reason::UndefinedReduction));
        if let Some(index) = self.handles.iter().position(|&it| it == handle) {
            let op = PREDEFINED[index].1.as_ref().filter(|op| is_standard(op, layout.class));
            let op = op.ok_or(undefined)?;
            if let Some(datatype) = with_kernels(layout) {
                return Ok((datatype, op.clone()));
            }
            if let Some(op) = pairs::locate(layout, matches!(op, Op::MaxLoc)) {
                return Ok((Datatype::Opaque(layout.size as u32), op));
            }
            // SAFETY: the caller's contract.
        } else if unsafe { call!(mpi.PMPI_Op_commutative(handle; commutes)) }? == 0 {
            return Err(Unserved::Passed(Reason::NonCommutative));
        } else if !(1..=MOST_PACKED).contains(&layout.size) {
            return Err(undefined);
        }
        let by_mpi = ByMpi { mpi, datatypes, handle, layout: *layout };
        Ok((Datatype::Opaque(layout.size as u32), Op::Custom(Arc::new(by_mpi))))
    }
}

/// MPI is left to refuse, or to allow, what the standard does not define.
#[inline]
fn is_standard(op: &Op, class: Class) -> bool {
    use Class::*;
    match op {
        Op::Sum | Op::Prod => matches!(class, Signed | Unsigned | Real | Complex),
        Op::Max | Op::Min => matches!(class, Signed | Unsigned | Real),
        Op::BitAnd | Op::BitOr | Op::BitXor => matches!(class, Signed | Unsigned | Byte),
        Op::MaxLoc | Op::MinLoc => matches!(class, SignedAndInt | RealAndInt | TwoReals),
        _ => matches!(class, Signed | Unsigned | Bool | Logical),
    }
}

/// The library's datatype, if it has the reductions of this one.
#[inline]
fn with_kernels(layout: &Layout) -> Option<Datatype> {
    Some(match (layout.class, layout.size) {
        (Class::Signed, 1) => Datatype::Int8,
        (Class::Signed, 2) => Datatype::Int16,
        (Class::Signed, 4) => Datatype::Int32,
        (Class::Signed, 8) => Datatype::Int64,
        (Class::Unsigned | Class::Byte | Class::Bool, 1) => Datatype::Uint8,
        (Class::Unsigned, 2) => Datatype::Uint16,
        (Class::Unsigned, 4) => Datatype::Uint32,
        (Class::Unsigned, 8) => Datatype::Uint64,
        (Class::Real, 4) => Datatype::Float32,
        (Class::Real, 8) => Datatype::Float64,
        (Class::Complex, 8) => Datatype::Float32Complex,
        (Class::Complex, 16) => Datatype::Float64Complex,
        _ => return None,
    })
}

/// A reduction by `MPI_Reduce_local`, which knows the program's own operations in every language.
struct ByMpi {
    mpi: &'static Mpi,
    datatypes: &'static Datatypes,
    handle: MPI_Op,
    layout: Layout,
}

// SAFETY: only threads inside one of the program's calls make progress, so MPI allows theirs.
unsafe impl Send for ByMpi {}
// SAFETY: as above, and nothing in it changes.
unsafe impl Sync for ByMpi {}

impl CustomOp for ByMpi {
    unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> ucc::Result<()> {
        let Self { mpi, datatypes, handle, layout } = *self;
        let step = (PIECE_BYTES / layout.size.max(layout.extent.unsigned_abs())).max(1);
        for first in (0..count).step_by(step) {
            let (count, offset) = (step.min(count - first), first * layout.size);
            let piece = Region { address: std::ptr::null_mut(), count, layout };
            let [(a, _a_memory), (b, _b_memory)] = [piece.twin()?, piece.twin()?];
            // SAFETY: the caller's contract and that of `find`. The twins are aligned, and apart.
            unsafe {
                datatypes.convert(Way::Unpack, &a, left.add(offset).cast_mut())?;
                datatypes.convert(Way::Unpack, &b, right.add(offset).cast_mut())?;
                let (from, to, count) = (a.address.cast(), b.address.cast(), count as c_int);
                call!(mpi.PMPI_Reduce_local(from, to, count, layout.handle, handle))?;
                datatypes.convert(Way::Pack, &b, output.add(offset))?;
            }
        }
        Ok(())
    }
}
