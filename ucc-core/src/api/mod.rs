//! The handles that programs hold. Each keeps its context alive.

mod context;
mod request;
mod shrink;
mod team;

pub use context::Context;
pub use request::Request;
pub use team::{PendingTeam, Team};
