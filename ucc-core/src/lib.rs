//! Contexts, teams and requests, and the engine that runs their plans.
//!
//! This crate validates a call, selects its algorithm and runs it over `ucc-proto`. It names no
//! transport: those implement its traits, and the `ucc` crate hands them in.

pub mod accelerator;
mod call;
mod context;
mod engine;
mod locate;
mod oob;
mod pace;
mod port;
mod progress_thread;
mod request;
mod roster;
mod route;
pub mod select;
mod team;
mod validate;
mod wire_up;

pub use call::{Buffer, Call, Counts, Direction, Elements, Memory, Transfer, cache_slot};
pub use context::{Components, Context};
pub use engine::{MAX_REQUESTS, Renewal, STAGED_CALL};
pub use oob::Oob;
pub use request::{Callback, Request};
pub use route::{Route, Staging};
pub use team::{PendingTeam, Team};
use ucc_base::unwind;
pub use ucc_base::{
    CustomOp, Datatype, Error, ErrorKind, MAX_TEAM_SIZE, Op, Reducer, Result, chooser, config,
    copy, host, logging,
};
pub use ucc_plan::{Collective, Topology};
pub use ucc_proto::transport;
use ucc_proto::{endpoint, signature};
