//! The raw tier: calls on pointers, as UCC has them.
//!
//! It serves the C interface, foreign tensors and graph capture. [`Team::raw`](crate::Team::raw)
//! leads here from the safe tiers, and `From` leads back.

pub use ucc_cl_hier::scale;
pub use ucc_core::select::{self, Layer};
pub use ucc_core::{
    Buffer, Call, Callback, Components, Context, Counts, CustomOp, Direction, Elements,
    MAX_TEAM_SIZE, Memory, PendingTeam, Reducer, Request, Route, Staging, Team, Topology, Transfer,
    copy, device, host, logging,
};
pub use ucc_plan::{Algorithm, Knobs, Shape};

/// The library's components that `config` allows, for making a [`Context`].
pub fn components(config: &crate::Config) -> crate::Result<Components> {
    crate::components::assemble(config, &[])
}
