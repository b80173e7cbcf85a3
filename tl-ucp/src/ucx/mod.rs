//! UCP's objects, each with an owner that releases it.

mod context;
mod failures;
mod worker;

pub(crate) use context::{Context, JobSize};
use ucc_base::{Error, ErrorKind, Result};
use ucc_ucx_sys::{Library, UCS_OK, ucs_status_t};
pub(crate) use worker::{Endpoint, Request, Worker};

/// A failure as UCX reports it.
pub(crate) type Status = ucs_status_t;

/// Turns the status of a step of the set-up into an error that starts with `what`.
fn check(library: &Library, status: Status, what: &str) -> Result<()> {
    match status {
        UCS_OK => Ok(()),
        _ => Err(Error::new(ErrorKind::Transport, format!("{what}: {}", library.describe(status)))),
    }
}
