//! Not API: what the project's own tools, bindings and tests need from the internal crates.
//!
//! Any release may change it. That is why those crates ask for exactly their own version of this one.

pub use ucc_cl_hier::scale;
pub use ucc_core::{
    Bindings, Callback, Components, Fold, PendingTeam, Reducer, Weights, cache_slot, config, copy,
    host, logging, select, transport,
};
pub use ucc_gpu::{DeviceCost, hal};
pub use ucc_plan::{Algorithm, Params, Shape, Topology};
pub use ucc_status as status;
pub use ucc_tl_cuda::{Cuda, Kernel, Module};

pub use crate::components::{allows, layers, settings};
pub use crate::launch::cores::bind_thread;
pub use crate::loaded::LoadedLibrary;

/// The library's components that `config` allows, for making a [`raw::Context`](crate::raw::Context).
pub fn components(config: &crate::Config) -> crate::Result<Components> {
    crate::components::assemble(config, &[])
}
