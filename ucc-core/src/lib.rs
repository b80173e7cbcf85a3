//! Contexts, teams and requests, and the engine that runs their plans.
//!
//! This crate validates a call, selects its algorithm and speaks the message protocol. It names no
//! transport: those implement its traits, and the `ucc` crate hands them in.

pub mod config;
mod datatype;
pub mod device;
mod error;
pub mod logging;
mod oob;
mod reduce;
pub mod select;

pub use datatype::{CustomOp, Datatype, Op};
pub use error::{Error, ErrorKind, Result};
pub use oob::Oob;
pub use reduce::Reducer;
pub use ucc_plan::Collective;
