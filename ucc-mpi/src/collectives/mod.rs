//! MPI's collectives, each with MPI's own arguments.
//!
//! # Safety
//! Every function here has MPI's contract, and hands its arguments on under the same.

#![allow(clippy::too_many_arguments, reason = "they are MPI's")]
#![allow(unsafe_op_in_unsafe_fn, reason = "the module has the one contract")]

mod reducing;
mod uniform;
mod vector;

use mpi_sys::MPI_Datatype;
pub use reducing::*;
use ucc::raw::{Buffer, Call};
use ucc::{Collective, Datatype, Memory};
pub use uniform::*;
pub use vector::*;

use crate::communicator::{Communicator, Count};
use crate::outcome::Served;
use crate::staging::{Access, Staging};

/// A buffer of `blocks` blocks that follow each other, as bytes. Without elements, its other
/// arguments are not looked at.
#[inline(always)]
unsafe fn flat(
    comm: &Communicator,
    staging: &mut Staging,
    (address, count, datatype): (*mut u8, impl Count, MPI_Datatype),
    blocks: usize,
    access: Access,
) -> Served<Buffer<'static>> {
    let count = count.checked()?.saturating_mul(blocks);
    if count == 0 {
        return Ok(Buffer::NONE);
    }
    let region = comm.region(address, count, comm.layout(datatype)?)?;
    let first = staging.run_of(&region, access)?;
    Ok(Buffer::new(first, region.bytes(), Datatype::Uint8, Memory::Unknown))
}

/// Runs a call that only moves data. It is in place if it lacks a side.
#[inline(always)]
unsafe fn run<'a>(
    comm: &Communicator,
    staging: Staging,
    collective: Collective,
    [src, dst]: [Option<Buffer<'a>>; 2],
    root: usize,
) -> Served {
    let mut call = Call::new(collective, src.unwrap_or(Buffer::NONE), dst.unwrap_or(Buffer::NONE));
    (call.in_place, call.root) = (src.is_none() || dst.is_none(), root);
    comm.run(&mut call)?;
    staging.finish()
}

/// The side that this rank does not use.
const UNUSED: Option<Buffer<'static>> = Some(Buffer::NONE);

/// How a call uses its destination.
#[inline(always)]
fn written(is_in_place: bool) -> Access {
    if is_in_place { Access::Update } else { Access::Write }
}

/// A rank's one block, unless it is in place.
#[inline(always)]
unsafe fn own_block(
    comm: &Communicator,
    staging: &mut Staging,
    side: (*mut u8, impl Count, MPI_Datatype),
    may_be_in_place: bool,
    access: Access,
) -> Served<Option<Buffer<'static>>> {
    match may_be_in_place && comm.is_in_place(side.0) {
        true => Ok(None),
        false => flat(comm, staging, side, 1, access).map(Some),
    }
}
