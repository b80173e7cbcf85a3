//! Contexts, teams and requests, and the engine that runs their plans.
//!
//! This crate validates a call, selects its algorithm and speaks the message protocol. It names no
//! transport: those implement its traits, and the `ucc` crate hands them in.

mod call;
pub mod chooser;
pub mod config;
mod context;
pub mod copy;
mod datatype;
pub mod device;
mod engine;
mod error;
mod exchange;
pub mod host;
mod keyed_queue;
pub mod logging;
mod oob;
mod pace;
mod progress_thread;
mod reduce;
mod request;
mod roster;
mod route;
pub mod select;
mod signature;
mod team;
pub mod transport;
mod unwind;
mod user_transport;
mod validate;
mod wire_up;

pub use call::{Buffer, Call, Counts, Direction, Elements, Memory, Transfer};
pub use context::{Components, Context};
pub use datatype::{CustomOp, Datatype, Op};
pub use engine::{MAX_REQUESTS, Renewal};
pub use error::{Error, ErrorKind, Result};
pub use oob::{MAX_TEAM_SIZE, Oob};
pub use reduce::Reducer;
pub use request::{Callback, Request};
pub use route::{Route, Staging};
pub use team::{PendingTeam, Team};
pub use ucc_plan::{Collective, Topology};
