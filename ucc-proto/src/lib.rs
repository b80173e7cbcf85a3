//! The message protocol, and the traits of the transports that carry it.
//!
//! This crate takes no lock, reads no clock and starts no thread. Its caller posts sends and
//! receives on an [`Endpoint`](endpoint::Endpoint), polls it, and takes the completions.

pub mod endpoint;
pub mod signature;
pub mod transport;
