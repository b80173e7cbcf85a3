//! Conformance on host memory, with real processes as ranks. One binary, since each costs a link.

mod algorithms;
mod allocation;
mod backlog;
mod descriptors;
mod extension;
mod fast_paths;
mod faults;
mod halo;
mod hooks;
mod launchers;
mod layering;
mod lifetimes;
mod persistent;
mod protocols;
mod reductions;
mod requests;
mod stalls;
mod sums;
mod tags;
mod teams;
mod user_code;

use ucc_tests::{algorithms, configured, forcing};
