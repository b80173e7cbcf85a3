//! Collective algorithms as pure functions that write plans.
//!
//! An algorithm turns a [`Shape`] into one rank's [`Plan`]. It does no I/O and names no transport,
//! so it is written once, runs on every transport and is checked without starting a process.

#![forbid(unsafe_code)]

mod collective;
mod plan;
mod shape;

pub use collective::Collective;
pub use plan::{
    Area, BlockTable, Extent, Input, Lane, Length, LocalCopy, Message, Plan, Reduce, Repeat, Round,
    Span, Stage, Start,
};
pub use shape::{Shape, Topology};
