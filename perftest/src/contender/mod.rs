//! The things that can be timed: the library, and what it is compared with.

mod baseline;
mod cold;
mod library;
mod libucc;
mod local;
mod mpi;

use std::ffi::c_int;

use clap::ValueEnum;
use serde::Serialize;
use ucc::Config;
use ucc::internals::Cuda;
use ucc::internals::hal::{Allocation, Device, DeviceDriver, Flow};

pub use self::baseline::{PlainCopy, UccScheme};
pub use self::cold::Cold;
pub use self::library::{Library, Posting};
pub use self::libucc::{Libucc, UccLibrary, UccTeam};
pub use self::local::Local;
pub use self::mpi::{Mpi, MpiLibrary};
use crate::error::{Error, Result};
use crate::layout::packed_ranges;
use crate::rank::Rank;

/// One way to do a call of one size, on one rank.
pub trait Contender {
    /// Does what must precede each [`run`](Self::run), outside the timing.
    fn prepare(&mut self, _root: usize) -> Result {
        Ok(())
    }

    /// Makes a call for each of these places in the case's roots, and returns when all have ended.
    fn run(&mut self, roots: &[usize]) -> Result;

    /// Lets another library send what it still holds, while the rank waits outside it.
    fn progress(&self) {}

    /// Whether a call leaves the operation's result in the rank's buffers.
    fn has_result(&self) -> bool {
        true
    }

    /// Whether this rank only watches, so that its time does not count.
    fn is_idle(&self) -> bool {
        false
    }

    /// How the calls run. All ranks ask at the same time.
    fn route(&mut self) -> Result<Route> {
        Ok(Route::default())
    }
}

/// A contender with the name that reports give it.
pub struct Entrant<'a> {
    pub name: String,
    pub contender: Box<dyn Contender + 'a>,
    /// The place in the case's roots at which its next turn starts.
    pub next_root: usize,
}

impl<'a> Entrant<'a> {
    /// Names a contender.
    pub fn new(name: &str, contender: impl Contender + 'a) -> Self {
        Self { name: name.to_owned(), contender: Box::new(contender), next_root: 0 }
    }
}

/// What carried a call out, as far as that applies.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Route {
    pub transport: Option<String>,
    pub algorithm: Option<&'static str>,
    pub flow: Option<String>,
    /// Whether device data took a detour through the library's own memory, on rank 0.
    pub staged: bool,
    /// Whether that was pinned host memory.
    #[serde(skip)]
    pub through_host: bool,
    /// The name and version of the MPI library, if the call was its.
    pub mpi_version: Option<String>,
}

/// The counts and displacements of packed blocks as C's `int`s, with `scale` units in an element.
fn int_blocks(counts: &[usize], scale: usize) -> Result<[Vec<c_int>; 2]> {
    let too_many = |_| Error::Refused("the counts of another library end at 2^31".into());
    let narrow = |count: usize| c_int::try_from(count * scale).map_err(too_many);
    let starts = packed_ranges(counts).map(|block| block.start);
    let counts = counts.iter().copied().map(narrow).collect::<Result<_>>()?;
    Ok([counts, starts.map(narrow).collect::<Result<_>>()?])
}

/// The library's handle for the GPU that holds `address`, and the allocation there.
fn open_device(
    config: &Config,
    address: *mut u8,
) -> Result<(Cuda, std::sync::Arc<dyn Device>, Allocation)> {
    let driver = Cuda::new(config)?;
    let unknown = || Error::Failed("the CUDA driver does not know its own allocation".into());
    let allocation = driver.locate(address.addr())?.ok_or_else(unknown)?;
    // SAFETY: the driver has just named the device.
    Ok((driver, unsafe { driver.open(allocation.device) }?, allocation))
}

/// Which GPU flows to time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Flows {
    CopyEngine,
    Executor,
    Both,
}

impl Flows {
    /// Makes a context of all ranks for each flow, in which every copy takes it, and names it.
    pub fn connect(self, rank: &Rank) -> Result<Vec<(String, ucc::Context)>> {
        let flows: &[Flow] = match self {
            Self::CopyEngine => &[Flow::CopyEngine],
            Self::Executor => &[Flow::Executor],
            Self::Both => &[Flow::CopyEngine, Flow::Executor],
        };
        let connect = |flow: &Flow| {
            let answer = if *flow == Flow::CopyEngine { "y" } else { "n" };
            let names = ["TL_CUDA_ALLTOALL_USE_COPY_ENGINE", "TL_CUDA_USE_COPY_ENGINE"];
            Ok((flow.to_string(), rank.connect(&names.map(|name| (name, answer)))?))
        };
        flows.iter().map(connect).collect()
    }
}
