//! Where the client, or its settings, change what this library does with a call.

use std::sync::atomic::AtomicBool;

use ucc::internals::config::core::{ABORT_ON_ERROR, MPI_SERVE_ALL};
use ucc::internals::select::asks_for_one_sided_alltoallv;
use ucc::{Collective, Result};

use crate::abi::*;
use crate::config::Settings;
use crate::oob::ClientOob;

const ALL_COLLECTIVES: u64 = 2 * UCC_COLL_TYPE_SCATTERV as u64 - 1;

pub struct Policy {
    /// Open MPI and MPICH take any error as a cue to fall back. Their displacements are signed.
    pub serves_mpi: bool,
    pub aborts_on_error: AtomicBool,
    /// Whether a rule selects UCC's one-sided alltoallv for the calls that are fit for it.
    pub has_one_sided_alltoallv: bool,
    /// An MPI keeps a call for itself on each rank that passes a derived datatype. Programs that
    /// run on UCC may mix datatypes in the calls that UCC does not serve, so nor may this library.
    serves_only_what_ucc_does: bool,
}

impl Policy {
    pub fn new(settings: &Settings, oob: Option<&ClientOob>) -> Result<Self> {
        let config = &settings.config;
        // MPICH gives no prefix, so it is known by its callbacks.
        let serves_mpi = settings.is_for_open_mpi() || oob.is_some_and(ClientOob::is_of_mpi);
        Ok(Self {
            serves_mpi,
            aborts_on_error: config.get(&ABORT_ON_ERROR)?.unwrap_or(serves_mpi).into(),
            has_one_sided_alltoallv: asks_for_one_sided_alltoallv(config)?,
            serves_only_what_ucc_does: serves_mpi && !config.get(&MPI_SERVE_ALL)?,
        })
    }

    /// Whether a call is left to MPI. All its ranks agree on both arguments.
    #[inline(always)]
    pub fn leaves_to_mpi(&self, collective: Collective, in_place: bool) -> bool {
        use Collective::{Alltoall, Alltoallv, Scatter};
        self.serves_only_what_ucc_does
            && matches!((collective, in_place), (Scatter, _) | (Alltoall | Alltoallv, true))
    }
}

/// The `UCC_COLL_TYPE` bits of the collectives that the client is offered.
pub fn offered_collectives(settings: &Settings) -> u64 {
    // A bad value is reported when the context is made, where the other ranks hear of it.
    match settings.is_for_open_mpi() && !settings.config.get(&MPI_SERVE_ALL).unwrap_or(false) {
        true => ALL_COLLECTIVES & !u64::from(UCC_COLL_TYPE_SCATTER),
        false => ALL_COLLECTIVES,
    }
}
