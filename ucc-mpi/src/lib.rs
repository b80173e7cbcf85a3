//! `libucc_mpi.so`: preloaded into an MPI program, it serves the blocking collectives.
//!
//! All ranks of a call must take the same path, with no message to agree on it. So whether a call is
//! served depends only on what is equal on all of them: its kind, its communicator's members, and
//! for a reduction its operation and datatype. Never on a buffer, or on a datatype that only moves.
//!
//! # Safety
//! The `SAFETY` comments call this "MPI's contract": each argument that a rank uses is what the
//! standard demands, and a communicator's collectives are called by one thread at a time.

#![cfg(feature = "mpi")]

mod collectives;
mod communicator;
mod datatype;
mod exports;
mod job;
mod mpi;
mod outcome;
mod pairs;
mod reduction;
mod roll_call;
mod scratch;
mod staging;
