//! Collective communication for GPUs and CPUs.
//!
//! ```
//! use ucc::{Allreduce, Context, Op};
//!
//! fn main() -> ucc::Result<()> {
//!     let context = Context::from_env()?;
//!     let world = context.world();
//!     let mut sum = [world.rank() as f32 + 1.0];
//!     world.run(Allreduce::in_place(&mut sum, Op::Sum))?;
//!     println!("rank {} of {}: {sum:?}", world.rank(), world.size());
//!     Ok(())
//! }
//! ```
//!
//! The program runs alone, or under `ucc_run -n 4`, mpirun, srun or torchrun.
//!
//! Each collective has one descriptor, such as [`Allreduce`] or [`Alltoallv`], which holds its
//! [buffers](Buffer). So do [`SendTo`] and [`RecvFrom`]. A [`Team`] takes any of them at any tier:
//!
//! | Tier | Call | Buffers |
//! |---|---|---|
//! | Blocking | [`Team::run`] | borrowed or owned |
//! | Non-blocking | [`Team::post`] | owned by the [`Request`], which is also a future |
//! | Persistent | [`Team::persistent`] | owned by the [`Persistent`], and lent between runs |
//! | Raw | [`raw::Team::init`] | pointers, under the caller's contract |
//!
//! Forgetting or dropping a request, or panicking while one runs, is safe.
//!
//! # Stability
//!
//! The API is what these pages show, and it keeps working in every later release. Items that they
//! hide, and the crates that this one is built from, are not API.

pub mod bootstrap;
mod buffer;
mod components;
pub mod config;
mod context;
pub mod cuda;
pub mod halo;
#[doc(hidden)]
pub mod internals;
pub mod launch;
mod loaded;
mod operation;
pub mod raw;
mod reduction;
mod request;
mod shared_buffer;
mod team;
pub mod transport;

pub use buffer::{Blocks, Buffer, BufferMut, Element, InPlace};
pub use components::{Component, components};
pub use context::{Context, ContextBuilder, run_threads};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};
pub use operation::{
    Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, Fanin, Fanout, Gather,
    Gatherv, Operation, RecvFrom, Reduce, ReduceScatter, ReduceScatterv, Scatter, Scatterv, SendTo,
    Timed, Transfers,
};
pub use reduction::Reduction;
pub use request::{Persistent, Request};
pub use shared_buffer::SharedBuffer;
pub use team::Team;
pub use ucc_core::accelerator::Flow;
pub use ucc_core::config::Config;
pub use ucc_core::{
    Collective, Culprit, Datatype, Error, ErrorKind, Memory, Oob, Op, Result, Route, Staging,
};
