//! What the multi-process tests share: a harness that starts ranks, a reference for every
//! collective, a small transport written against the public interface, and counts of resources.

mod case;
mod datagram;
mod forcing;
pub mod in_flight;
mod ranks;
mod remote_get;
pub mod sums;
pub mod usage;

pub use case::{Case, Prepared, Side, mix};
pub use datagram::{datagram_transport, delaying_transport, tampering_transport};
pub use forcing::{algorithms, configured, force_each, force_each_with, forcing};
pub use ranks::{Outputs, Ranks, die};
pub use remote_get::remote_get_transport;
