//! The collectives that move a block of its own length for each rank.

use std::ffi::c_int;

use mpi_sys::MPI_Datatype as Type;
use smallvec::SmallVec;
use ucc::raw::{Buffer, Counts, Elements};
use ucc::{Collective, Datatype, Memory};

use super::{UNUSED, own_block, run, written};
use crate::communicator::{Communicator, Count};
use crate::datatype::Region;
use crate::outcome::{Served, Unserved};
use crate::staging::Access::{self, Read, Update, Write};
use crate::staging::Staging;

/// One number for each rank.
pub(super) type List = SmallVec<[usize; 16]>;

/// One of the program's arrays, which has an entry for each rank.
#[inline(always)]
pub(super) unsafe fn per_rank<'a, T>(comm: &Communicator, array: *const T) -> Served<&'a [T]> {
    match array.is_null() {
        true => Err(Unserved::refusal(mpi_sys::MPI_ERR_ARG, "an array is null")),
        false => Ok(std::slice::from_raw_parts(array, comm.team.size())),
    }
}

/// A side's datatypes, which also decide the unit of its displacements.
#[derive(Clone, Copy)]
enum Types {
    /// They count in its extent.
    One(Type),
    /// They count in bytes.
    PerRank(*const Type),
}

/// A buffer with its counts, displacements and datatypes.
type Side<N> = (*mut u8, *const N, *const N, Types);

/// Where a side's blocks are as bytes, each in place or packed.
#[derive(Default)]
struct Blocks {
    base: *mut u8,
    lengths: List,
    starts: List,
}

impl Blocks {
    #[inline(always)]
    unsafe fn list<N: Count>(
        &mut self,
        comm: &Communicator,
        staging: &mut Staging,
        side: Side<N>,
        access: Access,
    ) -> Served<Option<Buffer<'_>>> {
        self.list_all_but(None, comm, staging, side, access)?;
        Ok(self.buffer())
    }

    /// Leaves one rank's block empty, and returns its region if it has one.
    #[inline(always)]
    unsafe fn list_all_but<N: Count>(
        &mut self,
        skipped: Option<usize>,
        comm: &Communicator,
        staging: &mut Staging,
        (buffer, counts, displacements, types): Side<N>,
        access: Access,
    ) -> Served<Option<Region>> {
        let (counts, displacements) = (per_rank(comm, counts)?, per_rank(comm, displacements)?);
        let mut latest = match types {
            Types::One(datatype) if counts.iter().any(|&count| count.into() != 0) => {
                Some(comm.layout(datatype)?)
            }
            _ => None,
        };
        // From null the starts are addresses, and the library asks where each block lives.
        self.base =
            if latest.is_some_and(|it| it.is_dense()) { buffer } else { std::ptr::null_mut() };
        self.lengths.resize(counts.len(), 0);
        self.starts.resize(counts.len(), 0);
        let mut left_out = None;
        for (rank, (count, &displacement)) in counts.iter().zip(displacements).enumerate() {
            let count = count.checked()?;
            let (layout, unit) = match (types, latest) {
                (Types::One(_), Some(layout)) => (layout, layout.extent),
                (Types::PerRank(types), _) if count > 0 => {
                    let handle = per_rank(comm, types)?[rank];
                    let known = latest.filter(|it| it.handle == handle);
                    (*latest.insert(known.map_or_else(|| comm.layout(handle), Ok)?), 1)
                }
                _ => continue,
            };
            let offset = (displacement.into() as isize).wrapping_mul(unit);
            let region = comm.region(buffer.wrapping_offset(offset), count, layout)?;
            match skipped == Some(rank) {
                true => left_out = Some(region),
                false => self.set(rank, staging, &region, access)?,
            }
        }
        Ok(left_out)
    }

    #[inline(always)]
    unsafe fn set(
        &mut self,
        rank: usize,
        staging: &mut Staging,
        region: &Region,
        access: Access,
    ) -> Served {
        let first = staging.run_of(region, access)?.expose_provenance();
        (self.lengths[rank], self.starts[rank]) =
            (region.bytes(), first.wrapping_sub(self.base.addr()));
        Ok(())
    }

    #[inline(always)]
    fn buffer(&self) -> Option<Buffer<'_>> {
        let (counts, displacements) =
            (Counts::Usize(&self.lengths), Some(Counts::Usize(&self.starts)));
        let whole = Buffer::new(self.base, 0, Datatype::Uint8, Memory::Unknown);
        Some(whole.with_elements(Elements::Blocks { counts, displacements }))
    }
}

#[inline]
pub unsafe fn allgatherv<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    counts: *const N,
    starts: *const N,
    recv_type: Type,
) -> Served {
    let (mut staging, mut blocks) = (Staging::new(comm), Blocks::default());
    let src = own_block(comm, &mut staging, (send, send_count, send_type), true, Read)?;
    let side = (recv, counts, starts, Types::One(recv_type));
    let dst = blocks.list(comm, &mut staging, side, written(src.is_none()))?;
    run(comm, staging, Collective::Allgatherv, [src, dst], 0)
}

/// A receive of this and of a scatterv may be longer than its message, so its end must be kept.
#[inline]
pub unsafe fn gatherv<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    counts: *const N,
    starts: *const N,
    recv_type: Type,
    root: c_int,
) -> Served {
    let (mut staging, mut blocks) = (Staging::new(comm), Blocks::default());
    let (root, is_root) = comm.root(root)?;
    let src = own_block(comm, &mut staging, (send, send_count, send_type), is_root, Read)?;
    let side = (recv, counts, starts, Types::One(recv_type));
    let dst = if is_root { blocks.list(comm, &mut staging, side, Update)? } else { UNUSED };
    run(comm, staging, Collective::Gatherv, [src, dst], root)
}

#[inline]
pub unsafe fn scatterv<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    counts: *const N,
    starts: *const N,
    send_type: Type,
    recv: *mut u8,
    recv_count: N,
    recv_type: Type,
    root: c_int,
) -> Served {
    let (mut staging, mut blocks) = (Staging::new(comm), Blocks::default());
    let (root, is_root) = comm.root(root)?;
    let side = (send, counts, starts, Types::One(send_type));
    let src = if is_root { blocks.list(comm, &mut staging, side, Read)? } else { UNUSED };
    let dst = own_block(comm, &mut staging, (recv, recv_count, recv_type), is_root, Update)?;
    run(comm, staging, Collective::Scatterv, [src, dst], root)
}

#[inline]
pub unsafe fn alltoallv<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_counts: *const N,
    send_starts: *const N,
    send_type: Type,
    recv: *mut u8,
    recv_counts: *const N,
    recv_starts: *const N,
    recv_type: Type,
) -> Served {
    let send = (send, send_counts, send_starts, Types::One(send_type));
    exchange(comm, send, (recv, recv_counts, recv_starts, Types::One(recv_type)))
}

#[inline]
pub unsafe fn alltoallw<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_counts: *const N,
    send_starts: *const N,
    send_types: *const Type,
    recv: *mut u8,
    recv_counts: *const N,
    recv_starts: *const N,
    recv_types: *const Type,
) -> Served {
    let send = (send, send_counts, send_starts, Types::PerRank(send_types));
    let recv = (recv, recv_counts, recv_starts, Types::PerRank(recv_types));
    if comm.is_in_place(send.0) {
        return exchange(comm, send, recv);
    }
    // A transpose has a derived datatype on one side, and its own block then needs only one copy.
    let (mut staging, rank) = (Staging::new(comm), comm.team.rank());
    let (mut sent, mut received) = (Blocks::default(), Blocks::default());
    let from = sent.list_all_but(Some(rank), comm, &mut staging, send, Read)?;
    let to = received.list_all_but(Some(rank), comm, &mut staging, recv, Write)?;
    if !from.zip(to).map_or(Ok(false), |(from, to)| staging.convert_between(&from, &to))? {
        from.map_or(Ok(()), |from| sent.set(rank, &mut staging, &from, Read))?;
        to.map_or(Ok(()), |to| received.set(rank, &mut staging, &to, Write))?;
    }
    run(comm, staging, Collective::Alltoallv, [sent.buffer(), received.buffer()], 0)
}

#[inline(always)]
unsafe fn exchange<N: Count>(comm: &Communicator, send: Side<N>, recv: Side<N>) -> Served {
    let (mut staging, mut sent, mut received) =
        (Staging::new(comm), Blocks::default(), Blocks::default());
    let src =
        if comm.is_in_place(send.0) { None } else { sent.list(comm, &mut staging, send, Read)? };
    let dst = received.list(comm, &mut staging, recv, written(src.is_none()))?;
    run(comm, staging, Collective::Alltoallv, [src, dst], 0)
}
