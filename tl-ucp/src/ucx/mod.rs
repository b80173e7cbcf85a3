//! UCP's objects, each with an owner that releases it.

mod context;
mod worker;

pub(crate) use context::Context;
pub(crate) use worker::{Endpoint, Place, Request, Status, Worker};
