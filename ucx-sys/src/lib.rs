//! The few declarations of UCX's UCP layer that ucc-rs uses, loaded at run time.
//!
//! Names and meanings are those of `ucp/api/ucp.h`. A structure that has a field mask is declared
//! only up to the last field that is used: UCX reads no field that the mask does not name.

mod functions;
mod load;
mod types;

pub use functions::Functions;
pub use load::{Library, OLDEST_VERSION, load};
pub use types::*;
