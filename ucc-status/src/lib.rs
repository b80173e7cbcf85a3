//! What each rank is doing, and which one holds the others up.
//!
//! Each context keeps a record in shared memory, through a [`Recorder`]. An [`Observer`] reads the
//! records on its node directly, and asks a thread of each other rank for the rest. So a rank needs
//! neither to poll nor, if it has a neighbour, to run. The result is a [`Survey`], and
//! [`diagnosis`] and [`stragglers`] are pure functions of that.

mod card;
mod datagram;
pub mod diagnosis;
mod discovery;
mod observer;
pub mod profile;
mod record;
mod recorder;
mod responder;
mod snapshot;
pub mod stragglers;
mod survey;
pub mod system;

pub use card::{Card, Token};
pub use discovery::find_jobs;
pub use observer::Observer;
pub use record::Shortage;
pub use recorder::{Reach, Recorder};
pub use snapshot::{MAX_WAITS, PastCall, Snapshot, State, Wait, WaitKind, Waits};
pub use survey::Survey;
