//! What every layer of the library uses: errors, settings, logging, copies and reductions.

pub mod chooser;
pub mod config;
pub mod copy;
mod datatype;
pub mod descriptors;
mod error;
pub mod host;
mod index;
pub mod keyed_queue;
pub mod lock;
pub mod logging;
pub mod memfd;
pub mod process;
pub mod ptracer;
mod reduce;
pub mod unwind;

pub use datatype::{CustomOp, Datatype, Op};
pub use error::{Culprit, Error, ErrorKind, Result};
pub use reduce::{Fold, Reducer, Weights};

/// The most ranks in a team.
pub const MAX_TEAM_SIZE: usize = 1 << 20;
