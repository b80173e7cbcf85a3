//! What a request reports about the way that it runs.

use std::fmt;

/// What moves the bytes of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// The driver's asynchronous copies. They can reach any memory.
    CopyEngine,
    /// A kernel of the library's.
    Executor,
}

impl fmt::Display for Flow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::CopyEngine => "copy-engine",
            Self::Executor => "executor",
        })
    }
}

/// How a request runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The layer that the algorithm belongs to: `basic` or `hier`.
    pub layer: &'static str,
    /// The algorithm.
    pub algorithm: &'static str,
    /// The transports that carry the data.
    pub transports: Vec<&'static str>,
    /// For device memory: what does the copies.
    pub flow: Option<Flow>,
    /// What the last post had to stage on this rank.
    pub staging: Staging,
}

/// The extra copies of data that could not be used in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Staging {
    /// To device memory of the library's, which peers and kernels can reach.
    pub on_device: bool,
    /// Through pinned host memory.
    pub through_host: bool,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "algorithm {} ({}) over {}",
            self.algorithm,
            self.layer,
            self.transports.join("+")
        )?;
        if let Some(flow) = self.flow {
            write!(f, ", {flow} flow")?;
        }
        match self.staging {
            Staging { through_host: true, .. } => f.write_str(", staged through pinned memory"),
            Staging { on_device: true, .. } => f.write_str(", staged through device memory"),
            _ => Ok(()),
        }
    }
}
