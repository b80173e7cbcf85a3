//! The things that can be timed: the library, and what it is compared with.

mod baseline;
mod library;
mod local;
#[cfg(feature = "mpi")]
pub mod mpi;

use clap::ValueEnum;
use serde::Serialize;
use ucc::Config;
use ucc::internals::Cuda;
use ucc::internals::device::{Allocation, Device, DeviceDriver, Flow};

pub use self::baseline::{PlainCopy, UccScheme};
pub use self::library::{Library, Posting};
pub use self::local::Local;
use crate::error::{Error, Result};
use crate::rank::Rank;

/// One way to do a call of one size, on one rank.
pub trait Contender {
    /// Makes so many calls, each with the next root, and returns when all have ended.
    fn run(&mut self, calls: usize) -> Result;

    /// Goes back to the first root.
    fn rewind(&mut self) {}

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
}

impl<'a> Entrant<'a> {
    /// Names a contender.
    pub fn new(name: &str, contender: impl Contender + 'a) -> Self {
        Self { name: name.to_owned(), contender: Box::new(contender) }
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
    /// The name and version of the MPI library, if the call was its.
    pub mpi_version: Option<String>,
}

/// The library's handle for the GPU that holds `address`, and the allocation there.
fn open_device(
    config: &Config,
    address: *mut u8,
) -> Result<(Cuda, std::sync::Arc<dyn Device>, Allocation)> {
    let driver = Cuda::new(config)?;
    let unknown = || Error::Failed("the CUDA driver does not know its own allocation".into());
    let allocation = driver.locate(address.addr())?.ok_or_else(unknown)?;
    Ok((driver, driver.open(allocation.device)?, allocation))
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
