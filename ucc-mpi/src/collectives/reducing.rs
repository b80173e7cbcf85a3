//! The collectives that reduce.

use std::ffi::c_int;

use mpi_sys::{MPI_Datatype as Type, MPI_Op};
use smallvec::SmallVec;
use ucc::internals::Reducer;
use ucc::raw::{Buffer, Call, Counts, Direction, Elements, Transfer};
use ucc::{Collective, Datatype, Memory};

use super::vector::{List, per_rank};
use super::written;
use crate::communicator::{Communicator, Count};
use crate::datatype::Way;
use crate::outcome::Served;
use crate::scratch::Scratch;
use crate::staging::Access::{Read, Write};
use crate::staging::Staging;

#[inline(always)]
fn elements(first: *mut u8, count: usize, datatype: Datatype) -> Buffer<'static> {
    Buffer::new(first, count, datatype, Memory::Unknown)
}

#[inline]
pub unsafe fn allreduce<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    count: N,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    reduce_to(comm, [send, recv], count.checked()?, datatype, op, None)
}

#[inline]
pub unsafe fn reduce<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    count: N,
    datatype: Type,
    op: MPI_Op,
    root: c_int,
) -> Served {
    reduce_to(comm, [send, recv], count.checked()?, datatype, op, Some(comm.root(root)?.0))
}

/// Without a root, all ranks get the result.
#[inline(always)]
unsafe fn reduce_to(
    comm: &Communicator,
    [send, recv]: [*mut u8; 2],
    count: usize,
    datatype: Type,
    op: MPI_Op,
    root: Option<usize>,
) -> Served {
    let (mut staging, (layout, datatype, op)) = (Staging::new(comm), comm.reduction(datatype, op)?);
    let collective = if root.is_some() { Collective::Reduce } else { Collective::Allreduce };
    let receives = root.is_none_or(|root| root == comm.team.rank());
    let mut call = Call::new(collective, Buffer::NONE, Buffer::NONE);
    (call.op, call.root, call.in_place) =
        (op, root.unwrap_or(0), receives && comm.is_in_place(send));
    if !call.in_place {
        let first = staging.run_of(&comm.region(send, count, layout)?, Read)?;
        call.src = elements(first, count, datatype);
    }
    if receives {
        let first = staging.run_of(&comm.region(recv, count, layout)?, written(call.in_place))?;
        call.dst = elements(first, count, datatype);
    }
    comm.run(&mut call)?;
    staging.finish()
}

#[inline]
pub unsafe fn reduce_scatter_block<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    count: N,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    let own = count.checked()?;
    reduce_and_scatter(
        comm,
        [send, recv],
        [own.saturating_mul(comm.team.size()), own],
        None,
        datatype,
        op,
    )
}

#[inline]
pub unsafe fn reduce_scatter<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    counts: *const N,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    let counts: List =
        per_rank(comm, counts)?.iter().map(|it| it.checked()).collect::<Served<_>>()?;
    let total = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
    reduce_and_scatter(
        comm,
        [send, recv],
        [total, counts[comm.team.rank()]],
        Some(&counts),
        datatype,
        op,
    )
}

#[inline(always)]
unsafe fn reduce_and_scatter(
    comm: &Communicator,
    [send, recv]: [*mut u8; 2],
    [total, own]: [usize; 2],
    counts: Option<&[usize]>,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    let (mut staging, (layout, datatype, op)) = (Staging::new(comm), comm.reduction(datatype, op)?);
    let is_in_place = comm.is_in_place(send);
    let input = comm.region(if is_in_place { recv } else { send }, total, layout)?;
    let src = elements(staging.run_of(&input, Read)?, total, datatype);
    // In place, the result goes to the start of the input, which peers read until the end.
    let output = comm.region(recv, own, layout)?;
    let first = if is_in_place {
        staging.packed(&output, Write)?
    } else {
        staging.run_of(&output, Write)?
    };
    let mut call = Call::new(Collective::ReduceScatter, src, elements(first, own, datatype));
    call.op = op;
    if let Some(counts) = counts {
        call.collective = Collective::ReduceScatterv;
        call.dst.elements = Elements::Blocks { counts: Counts::Usize(counts), displacements: None };
    }
    comm.run(&mut call)?;
    staging.finish()
}

pub unsafe fn scan<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    count: N,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    prefix(comm, [send, recv], count.checked()?, datatype, op, true)
}

pub unsafe fn exscan<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    recv: *mut u8,
    count: N,
    datatype: Type,
    op: MPI_Op,
) -> Served {
    prefix(comm, [send, recv], count.checked()?, datatype, op, false)
}

/// The library has no scan, so this is recursive doubling on the host: after the round at distance
/// `d`, a rank's `partial` covers itself and the `2d - 1` ranks below.
unsafe fn prefix(
    comm: &Communicator,
    [send, recv]: [*mut u8; 2],
    count: usize,
    datatype: Type,
    op: MPI_Op,
    includes_own: bool,
) -> Served {
    let (mut staging, (layout, datatype, op)) = (Staging::new(comm), comm.reduction(datatype, op)?);
    let (rank, size, reducer) = (comm.team.rank(), comm.team.size(), Reducer::new(datatype, &op)?);
    let is_in_place = comm.is_in_place(send);
    let input = comm.region(if is_in_place { recv } else { send }, count, layout)?;
    let (bytes, output) = (input.bytes(), || comm.region(recv, count, layout));
    let (partial, below) = if includes_own {
        let partial = staging.host_run_of(&output()?, written(is_in_place))?;
        if !is_in_place && send != recv {
            staging.convert(Way::Pack, &input, partial)?;
        }
        (partial, None)
    } else if rank == 0 {
        (staging.host_run_of(&input, Read)?, None)
    } else {
        (staging.packed(&input, Read)?, Some(staging.host_run_of(&output()?, Write)?))
    };
    let mut scratch = Scratch::new(bytes)?;
    for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&it| it < size) {
        let incoming = below.filter(|_| distance == 1).unwrap_or(scratch.start());
        let transfer = |way, peer, data| Transfer::new(way, peer, 0, data, bytes, Memory::Host);
        let from = rank.checked_sub(distance).map(|peer| transfer(Direction::Recv, peer, incoming));
        let to =
            (rank + distance < size).then(|| transfer(Direction::Send, rank + distance, partial));
        comm.run_transfers(&SmallVec::<[_; 2]>::from_iter(from.into_iter().chain(to)))?;
        if from.is_some() {
            if includes_own || rank + 2 * distance < size {
                reducer.combine(partial, incoming, partial, bytes)?;
            }
            if let Some(below) = below.filter(|_| distance > 1) {
                reducer.combine(below, incoming, below, bytes)?;
            }
        }
    }
    staging.finish()
}
