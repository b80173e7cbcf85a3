//! Contexts, teams and requests, and the engine that runs their plans.
//!
//! This crate validates a call, selects its algorithm and runs it over `ucc-proto`. It names no
//! transport: those implement its traits, and the `ucc` crate hands them in.

pub mod accelerator;
mod agreement;
mod api;
mod call;
mod callback;
mod engine;
mod exec;
mod locate;
mod members;
mod oob;
mod progress;
mod route;
pub mod select;
mod wire_up;

pub use api::{Context, PendingTeam, Request, Team};
pub use call::{Buffer, Call, Counts, Direction, Elements, Memory, Transfer, cache_slot};
pub use callback::Callback;
pub use engine::{Bindings, MAX_REQUESTS, STAGED_CALL};
pub use oob::Oob;
pub use progress::Components;
pub use route::{Route, Staging};
pub use ucc_base::{
    Culprit, CustomOp, Datatype, Error, ErrorKind, Fold, MAX_TEAM_SIZE, Op, Reducer, Result,
    Weights, config, copy, descriptors, host, logging,
};
pub use ucc_plan::{Collective, Topology};
pub use ucc_proto::transport;
