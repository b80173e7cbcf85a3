//! Contexts, teams and requests, and the engine that runs their plans.
//!
//! This crate validates a call, selects its algorithm and speaks the message protocol. It names no
//! transport: those implement its traits, and the `ucc` crate hands them in.

mod datatype;
mod error;
mod oob;

pub use datatype::{CustomOp, Datatype, Op};
pub use error::{Error, ErrorKind, Result};
pub use oob::Oob;
pub use ucc_plan::Collective;
