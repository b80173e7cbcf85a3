//! The same call in an MPI library.

mod library;

use std::ffi::{c_int, c_void};

use ucc::Collective::{self, *};
use ucc::{Datatype, Op};

pub use self::library::MpiLibrary;
use self::library::{Constant, Handle};
use super::{Contender, Route, int_blocks};
use crate::error::{Result, refuse};
use crate::layout::{Calls, Case, Layout, Side};

/// Calls a collective of MPI's.
pub struct Mpi<'a> {
    library: &'a MpiLibrary,
    collective: Collective,
    datatype: Handle,
    op: Handle,
    /// The length of a block where all are alike.
    count: c_int,
    /// Counts and displacements.
    sent: [Vec<c_int>; 2],
    received: [Vec<c_int>; 2],
    /// For each root, its rank, the source and the destination.
    calls: Vec<(c_int, *mut c_void, *mut c_void)>,
}

impl<'a> Mpi<'a> {
    /// Prepares the calls.
    ///
    /// # Safety
    /// As for [`Library::new`](super::Library::new), and the library has been started.
    pub unsafe fn new(calls: Calls, library: &'a MpiLibrary) -> Result<Self> {
        let Calls { case, layouts, addresses: [src, dst], .. } = calls;
        let (collective, datatype, op) = translate(case)?;
        let (datatype, op) = (library.constant(datatype)?, library.constant(op)?);
        // Data that is only moved goes as bytes.
        let scale = if collective.reduces() { 1 } else { case.datatype.bytes() };
        let blocks = |counts| int_blocks(counts, scale);
        let call = |layout: &Layout| {
            let side = |side, buffer: *mut u8| {
                let is_used = layout.inputs.iter().chain(&layout.outputs).any(|it| it.side == side);
                if layout.in_place && !is_used { library.in_place() } else { buffer.cast() }
            };
            let dst =
                if collective == Bcast { [src, dst][layout.bcast_side() as usize] } else { dst };
            (layout.root as c_int, side(Side::Src, src), side(Side::Dst, dst))
        };
        let (sent, received) = (blocks(&layouts[0].sent)?, blocks(&layouts[0].received)?);
        let (count, calls) = (sent[0][0], layouts.iter().map(call).collect());
        Ok(Self { library, collective, datatype, op, count, sent, received, calls })
    }

    #[rustfmt::skip]
    fn call(&self, (root, src, dst): (c_int, *mut c_void, *mut c_void)) {
        let Self { datatype: kind, op, count, .. } = *self;
        let [sent, sent_at] = self.sent.each_ref().map(|numbers| numbers.as_ptr());
        let [got, got_at] = self.received.each_ref().map(|numbers| numbers.as_ptr());
        let (mpi, world) = (&self.library.functions, self.library.world);
        // SAFETY: the contract of `new`, which has worked out these arguments.
        unsafe {
            match self.collective {
                Allgather => (mpi.MPI_Allgather)(src, count, kind, dst, count, kind, world),
                Allgatherv => (mpi.MPI_Allgatherv)(src, count, kind, dst, got, got_at, kind, world),
                Allreduce => (mpi.MPI_Allreduce)(src, dst, count, kind, op, world),
                Alltoall => (mpi.MPI_Alltoall)(src, count, kind, dst, count, kind, world),
                Alltoallv => (mpi.MPI_Alltoallv)(src, sent, sent_at, kind, dst, got, got_at, kind, world),
                Barrier => (mpi.MPI_Barrier)(world),
                Bcast => (mpi.MPI_Bcast)(dst, count, kind, root, world),
                Gather => (mpi.MPI_Gather)(src, count, kind, dst, count, kind, root, world),
                Gatherv => (mpi.MPI_Gatherv)(src, count, kind, dst, got, got_at, kind, root, world),
                Reduce => (mpi.MPI_Reduce)(src, dst, count, kind, op, root, world),
                ReduceScatter => (mpi.MPI_Reduce_scatter_block)(src, dst, count, kind, op, world),
                ReduceScatterv => (mpi.MPI_Reduce_scatter)(src, dst, got, kind, op, world),
                Scatter => (mpi.MPI_Scatter)(src, count, kind, dst, count, kind, root, world),
                Scatterv => (mpi.MPI_Scatterv)(src, sent, sent_at, kind, dst, count, kind, root, world),
                other => unreachable!("`translate` refuses {other}"),
            };
        }
    }
}

impl Contender for Mpi<'_> {
    fn run(&mut self, roots: &[usize]) -> Result {
        roots.iter().for_each(|&index| self.call(self.calls[index]));
        Ok(())
    }

    fn progress(&self) {
        self.library.progress();
    }

    fn route(&mut self) -> Result<Route> {
        Ok(Route { mpi_version: Some(self.library.version.clone()), ..Route::default() })
    }
}

/// MPI's names for a case, if it has the same call.
fn translate(case: &Case) -> Result<(Collective, Constant, Constant)> {
    let collective = match case.operation.collective() {
        None | Some(Fanin | Fanout) => refuse!("--vs mpi: MPI has no {}", case.operation.name()),
        Some(ReduceScatter | ReduceScatterv) if case.in_place => {
            refuse!("--vs mpi: in place, MPI leaves the result of a reduce_scatter elsewhere")
        }
        Some(collective) => collective,
    };
    let datatype = match if collective.reduces() { case.datatype } else { Datatype::Uint8 } {
        Datatype::Int8 => ("int8_t", 0x4c00_0137),
        Datatype::Int16 => ("int16_t", 0x4c00_0238),
        Datatype::Int32 => ("int32_t", 0x4c00_0439),
        Datatype::Int64 => ("int64_t", 0x4c00_083a),
        Datatype::Uint8 => ("uint8_t", 0x4c00_013b),
        Datatype::Uint16 => ("uint16_t", 0x4c00_023c),
        Datatype::Uint32 => ("uint32_t", 0x4c00_043d),
        Datatype::Uint64 => ("uint64_t", 0x4c00_083e),
        Datatype::Float32 => ("float", 0x4c00_040a),
        Datatype::Float64 => ("double", 0x4c00_080b),
        other => {
            refuse!("--vs mpi reduces integers up to 64 bits, float32 and float64, not {other}")
        }
    };
    let op = match if collective.reduces() { &case.op } else { &Op::Sum } {
        Op::Max => ("op_max", 0x5800_0001),
        Op::Min => ("op_min", 0x5800_0002),
        Op::Sum => ("op_sum", 0x5800_0003),
        Op::Prod => ("op_prod", 0x5800_0004),
        Op::LogicalAnd => ("op_land", 0x5800_0005),
        Op::BitAnd => ("op_band", 0x5800_0006),
        Op::LogicalOr => ("op_lor", 0x5800_0007),
        Op::BitOr => ("op_bor", 0x5800_0008),
        Op::LogicalXor => ("op_lxor", 0x5800_0009),
        Op::BitXor => ("op_bxor", 0x5800_000a),
        other => refuse!("--vs mpi: MPI has no {}", other.name()),
    };
    Ok((collective, datatype, op))
}
