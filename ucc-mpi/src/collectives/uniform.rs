//! The collectives that move blocks of one length.

use std::ffi::c_int;

use mpi_sys::MPI_Datatype as Type;
use ucc::Collective;

use super::{UNUSED, flat, own_block, run, written};
use crate::communicator::{Communicator, Count};
use crate::outcome::Served;
use crate::staging::Access::{Read, Write};
use crate::staging::Staging;

#[inline]
pub unsafe fn barrier(comm: &Communicator) -> Served {
    run(comm, Staging::new(comm), Collective::Barrier, [UNUSED; 2], 0)
}

#[inline]
pub unsafe fn bcast<N: Count>(
    comm: &Communicator,
    buffer: *mut u8,
    count: N,
    datatype: Type,
    root: c_int,
) -> Served {
    let (mut staging, (root, is_root)) = (Staging::new(comm), comm.root(root)?);
    let access = if is_root { Read } else { Write };
    let dst = flat(comm, &mut staging, (buffer, count, datatype), 1, access)?;
    run(comm, staging, Collective::Bcast, [UNUSED, Some(dst)], root)
}

#[inline]
pub unsafe fn allgather<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    recv_count: N,
    recv_type: Type,
) -> Served {
    let (send, recv) = ((send, send_count, send_type), (recv, recv_count, recv_type));
    from_all(comm, Collective::Allgather, send, 1, recv)
}

#[inline]
pub unsafe fn alltoall<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    recv_count: N,
    recv_type: Type,
) -> Served {
    let (send, recv) = ((send, send_count, send_type), (recv, recv_count, recv_type));
    from_all(comm, Collective::Alltoall, send, comm.team.size(), recv)
}

/// Each rank receives a block from every rank.
#[inline(always)]
unsafe fn from_all<N: Count>(
    comm: &Communicator,
    collective: Collective,
    send: (*mut u8, N, Type),
    send_blocks: usize,
    recv: (*mut u8, N, Type),
) -> Served {
    let (mut staging, size) = (Staging::new(comm), comm.team.size());
    let src = match comm.is_in_place(send.0) {
        true => None,
        false => Some(flat(comm, &mut staging, send, send_blocks, Read)?),
    };
    let dst = flat(comm, &mut staging, recv, size, written(src.is_none()))?;
    run(comm, staging, collective, [src, Some(dst)], 0)
}

#[inline]
pub unsafe fn gather<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    recv_count: N,
    recv_type: Type,
    root: c_int,
) -> Served {
    let (mut staging, (root, is_root)) = (Staging::new(comm), comm.root(root)?);
    let src = own_block(comm, &mut staging, (send, send_count, send_type), is_root, Read)?;
    let (blocks, access) = (comm.team.size(), written(src.is_none()));
    let dst = match is_root {
        true => Some(flat(comm, &mut staging, (recv, recv_count, recv_type), blocks, access)?),
        false => UNUSED,
    };
    run(comm, staging, Collective::Gather, [src, dst], root)
}

#[inline]
pub unsafe fn scatter<N: Count>(
    comm: &Communicator,
    send: *mut u8,
    send_count: N,
    send_type: Type,
    recv: *mut u8,
    recv_count: N,
    recv_type: Type,
    root: c_int,
) -> Served {
    let (mut staging, (root, is_root)) = (Staging::new(comm), comm.root(root)?);
    let blocks = comm.team.size();
    let src = match is_root {
        true => Some(flat(comm, &mut staging, (send, send_count, send_type), blocks, Read)?),
        false => UNUSED,
    };
    let dst = own_block(comm, &mut staging, (recv, recv_count, recv_type), is_root, Write)?;
    run(comm, staging, Collective::Scatter, [src, dst], root)
}
