//! The things that can be timed: the library, and what it is compared with.

mod baseline;
mod library;
mod local;
#[cfg(feature = "mpi")]
pub mod mpi;

use serde::Serialize;
use ucc::raw::device::{Allocation, Device, DeviceDriver, Flow};
use ucc::{Config, cuda};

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
    pub flow: Option<&'static str>,
}

/// The library's handle for the GPU that holds `address`, and the allocation there.
fn open_device(
    config: &Config,
    address: *mut u8,
) -> Result<(cuda::Cuda, std::sync::Arc<dyn Device>, Allocation)> {
    let driver = cuda::Cuda::new(config)?;
    let unknown = || Error::Failed("the CUDA driver does not know its own allocation".into());
    let allocation = driver.locate(address.addr()).ok_or_else(unknown)?;
    Ok((driver, driver.open(allocation.device)?, allocation))
}

/// A flow's name in flags and reports.
pub fn flow_name(flow: Flow) -> &'static str {
    match flow {
        Flow::CopyEngine => "copy-engine",
        Flow::Executor => "executor",
    }
}

/// Makes a context of all ranks in which every copy takes `flow`.
pub fn connect_with_flow(rank: &Rank, flow: Flow) -> Result<ucc::Context> {
    let answer = if flow == Flow::CopyEngine { "y" } else { "n" };
    let names = ["TL_CUDA_ALLTOALL_USE_COPY_ENGINE", "TL_CUDA_USE_COPY_ENGINE"];
    rank.connect(&names.map(|name| (name, answer)))
}
