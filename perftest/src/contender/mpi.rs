//! The same call in the MPI library that this program was built with.

use std::ffi::{c_int, c_void};

use mpi::ffi::{self, MPI_Datatype, MPI_Op};
use mpi::traits::Communicator;
use ucc::Collective::{self, *};
use ucc::bootstrap::Job;
use ucc::{Datatype, Op};

use super::Contender;
use crate::error::{Error, Result, refuse};
use crate::launch::LaunchFlags;
use crate::layout::{Case, Layout, Side};
use crate::rank::{MemoryKind, Rank};

/// Runs `work` as a rank of the job that mpirun has started, with MPI initialised.
pub fn join(
    flags: &LaunchFlags,
    memory: MemoryKind,
    work: impl Fn(&Rank) -> Result + Sync,
) -> Result<u8> {
    let job = Job::from_env()?;
    let advice = "--vs mpi needs ranks from the mpirun of the MPI library that it was built with";
    if job.launcher().is_none() || flags.np.is_some_and(|np| np != job.size()) {
        refuse!("{advice}: mpirun -np 2 ucc_perftest --vs mpi ...");
    }
    let Some(universe) = mpi::initialize() else { refuse!("MPI is initialised already") };
    let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
    let exit_code =
        flags.run(memory, |ours| match (rank, size) == (ours.index(), ours.size()) {
            true => work(ours),
            false => refuse!("{advice}, but MPI sees {size} rank(s) in a job of {}", ours.size()),
        })?;
    if exit_code != 0 {
        // Finalising waits for all ranks, and one may be inside a call that can no longer end.
        std::mem::forget(universe);
    }
    Ok(exit_code)
}

/// The version line of the MPI library.
fn version() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let first = version.split([',', '\n', '\0']).next().unwrap_or_default();
    Vec::from_iter(first.split_whitespace()).join(" ")
}

/// `MPI_IN_PLACE`, which the bindings lack because it is a macro. Each family's ABI fixes it.
fn in_place_marker() -> Result<*mut c_void> {
    let version = version();
    let markers = [("Open MPI", 1), ("MPICH", usize::MAX), ("Intel(R) MPI", usize::MAX)];
    match markers.into_iter().find(|(family, _)| version.contains(family)) {
        Some((_, address)) => Ok(std::ptr::without_provenance_mut(address)),
        None => refuse!("--vs mpi with -i needs Open MPI, MPICH or Intel MPI, not {version}"),
    }
}

/// Calls a collective of MPI's. Its errors end the job, as is MPI's default.
pub struct Mpi {
    collective: Collective,
    datatype: MPI_Datatype,
    op: MPI_Op,
    /// The length of a block where all are alike.
    count: c_int,
    /// Counts and displacements.
    sent: [Vec<c_int>; 2],
    received: [Vec<c_int>; 2],
    /// For each root, its rank, the source and the destination.
    calls: Vec<(c_int, *mut c_void, *mut c_void)>,
    next: usize,
}

impl Mpi {
    /// Prepares the calls that have these layouts.
    ///
    /// # Safety
    /// As for [`Library::new`](super::Library::new), and only inside [`join`].
    pub unsafe fn new(
        rank: &Rank,
        (case, layouts): (&Case, &[Layout]),
        [src, dst]: [*mut u8; 2],
    ) -> Result<Self> {
        let (collective, datatype, op) = translate(case)?;
        // Data that is only moved goes as bytes.
        let scale = if collective.reduces() { 1 } else { case.datatype.bytes() };
        let too_many = |_| Error::Refused("--vs mpi: MPI's counts end at 2^31".into());
        let narrow = |count: usize| c_int::try_from(count * scale).map_err(too_many);
        let blocks = |counts: &[usize]| -> Result<[Vec<c_int>; 2]> {
            let starts = (0..counts.len()).map(|index| narrow(counts[..index].iter().sum()));
            let counts = counts.iter().map(|&count| narrow(count));
            Ok([counts.collect::<Result<_>>()?, starts.collect::<Result<_>>()?])
        };
        let in_place = case.in_place.then(in_place_marker).transpose()?;
        let call = |layout: &Layout| {
            let side = |side, buffer: *mut u8| {
                let is_used = layout.inputs.iter().chain(&layout.outputs).any(|it| it.side == side);
                let is_replaced = !collective.has_root() || layout.root == rank.index();
                in_place.filter(|_| is_replaced && !is_used).unwrap_or(buffer.cast())
            };
            (layout.root as c_int, side(Side::Src, src), side(Side::Dst, dst))
        };
        let (sent, received) = (blocks(&layouts[0].sent)?, blocks(&layouts[0].received)?);
        let (count, calls) = (sent[0][0], layouts.iter().map(call).collect());
        Ok(Self { collective, datatype, op, count, sent, received, calls, next: 0 })
    }

    #[rustfmt::skip]
    fn call(&self, (root, src, dst): (c_int, *mut c_void, *mut c_void)) {
        let Self { datatype: kind, op, count, .. } = *self;
        let [sent, sent_at] = self.sent.each_ref().map(|numbers| numbers.as_ptr());
        let [got, got_at] = self.received.each_ref().map(|numbers| numbers.as_ptr());
        // SAFETY: the contract of `new`, which has worked out these arguments.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            match self.collective {
                Allgather => ffi::MPI_Allgather(src, count, kind, dst, count, kind, world),
                Allgatherv => ffi::MPI_Allgatherv(src, count, kind, dst, got, got_at, kind, world),
                Allreduce => ffi::MPI_Allreduce(src, dst, count, kind, op, world),
                Alltoall => ffi::MPI_Alltoall(src, count, kind, dst, count, kind, world),
                Alltoallv => ffi::MPI_Alltoallv(src, sent, sent_at, kind, dst, got, got_at, kind, world),
                Barrier => ffi::MPI_Barrier(world),
                Bcast => ffi::MPI_Bcast(dst, count, kind, root, world),
                Gather => ffi::MPI_Gather(src, count, kind, dst, count, kind, root, world),
                Gatherv => ffi::MPI_Gatherv(src, count, kind, dst, got, got_at, kind, root, world),
                Reduce => ffi::MPI_Reduce(src, dst, count, kind, op, root, world),
                ReduceScatter => ffi::MPI_Reduce_scatter_block(src, dst, count, kind, op, world),
                ReduceScatterv => ffi::MPI_Reduce_scatter(src, dst, got, kind, op, world),
                Scatter => ffi::MPI_Scatter(src, count, kind, dst, count, kind, root, world),
                Scatterv => ffi::MPI_Scatterv(src, sent, sent_at, kind, dst, count, kind, root, world),
                other => unreachable!("`translate` refuses {other}"),
            };
        }
    }
}

impl Contender for Mpi {
    fn run(&mut self, calls: usize) -> Result {
        for _ in 0..calls {
            self.call(self.calls[self.next]);
            self.next = if self.next + 1 == self.calls.len() { 0 } else { self.next + 1 };
        }
        Ok(())
    }

    fn rewind(&mut self) {
        self.next = 0;
    }

    fn route(&mut self) -> Result<super::Route> {
        Ok(super::Route { mpi_version: Some(version()), ..Default::default() })
    }
}

/// MPI's names for a case, if it has the same call.
fn translate(case: &Case) -> Result<(Collective, MPI_Datatype, MPI_Op)> {
    let collective = match case.operation.collective() {
        None | Some(Fanin | Fanout) => refuse!("--vs mpi: MPI has no {}", case.operation.name()),
        Some(ReduceScatter | ReduceScatterv) if case.in_place => {
            refuse!("--vs mpi: in place, MPI leaves the result of a reduce_scatter elsewhere")
        }
        Some(collective) => collective,
    };
    // SAFETY: these are constants of the MPI library.
    unsafe {
        if !collective.reduces() {
            return Ok((collective, ffi::RSMPI_UINT8_T, ffi::RSMPI_SUM));
        }
        let datatype = match case.datatype {
            Datatype::Int8 => ffi::RSMPI_INT8_T,
            Datatype::Int16 => ffi::RSMPI_INT16_T,
            Datatype::Int32 => ffi::RSMPI_INT32_T,
            Datatype::Int64 => ffi::RSMPI_INT64_T,
            Datatype::Uint8 => ffi::RSMPI_UINT8_T,
            Datatype::Uint16 => ffi::RSMPI_UINT16_T,
            Datatype::Uint32 => ffi::RSMPI_UINT32_T,
            Datatype::Uint64 => ffi::RSMPI_UINT64_T,
            Datatype::Float32 => ffi::RSMPI_FLOAT,
            Datatype::Float64 => ffi::RSMPI_DOUBLE,
            other => {
                refuse!("--vs mpi reduces integers up to 64 bits, float32 and float64, not {other}")
            }
        };
        let op = match &case.op {
            Op::Sum => ffi::RSMPI_SUM,
            Op::Prod => ffi::RSMPI_PROD,
            Op::Min => ffi::RSMPI_MIN,
            Op::Max => ffi::RSMPI_MAX,
            Op::LogicalAnd => ffi::RSMPI_LAND,
            Op::LogicalOr => ffi::RSMPI_LOR,
            Op::LogicalXor => ffi::RSMPI_LXOR,
            Op::BitAnd => ffi::RSMPI_BAND,
            Op::BitOr => ffi::RSMPI_BOR,
            Op::BitXor => ffi::RSMPI_BXOR,
            other => refuse!("--vs mpi: MPI has no {}", other.name()),
        };
        Ok((collective, datatype, op))
    }
}
