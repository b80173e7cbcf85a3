//! Collective communication for GPUs and CPUs.

pub mod bootstrap;
pub mod launch;

pub use ucc_core::{Collective, Datatype, Error, ErrorKind, Oob, Op, Result};
