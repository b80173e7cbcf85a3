//! Collective algorithms as pure functions that write plans.
//!
//! An algorithm turns a [`Shape`] into one rank's [`Plan`]. It does no I/O and names no transport,
//! so it is written once, runs on every transport and is checked without starting a process.
//!
//! [`algorithms`] lists them. They live in [`collectives`], a file for each collective, and are
//! written with the tools in [`compose`]. [`verify`] runs their plans on symbolic data.

#![forbid(unsafe_code)]

mod algorithm;
mod alignment;
mod bounds;
mod collective;
pub mod collectives;
pub mod compose;
mod plan;
mod shape;
pub mod verify;

pub use algorithm::{Algorithm, default_algorithm};
pub use alignment::rounds_are_aligned;
pub use bounds::Capacity;
pub use collective::Collective;
pub use collectives::algorithms;
pub use compose::Builder;
pub use plan::{
    Area, BlockTable, Extent, Input, Lane, Length, LocalCopy, Message, Plan, Reduce, Repeat, Round,
    Span, Stage, Start,
};
pub use shape::{Accumulation, Params, Shape, Topology};
