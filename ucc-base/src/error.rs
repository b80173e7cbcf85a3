//! The library's one error type.

use std::fmt;
use std::sync::Arc;

/// The result of a library call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong. Nothing was started, and the team is still usable.
    InvalidArgument,
    /// The call is well formed, but cannot be served. The team is still usable.
    NotSupported,
    /// A setting or a configuration file is wrong.
    Config,
    /// Memory, descriptors or another resource ran out.
    NoResource,
    /// Ranks disagree about a call or a setting.
    Mismatch,
    /// A rank that was still needed has gone.
    PeerLost,
    /// The call's timeout passed.
    TimedOut,
    /// The team was aborted.
    Aborted,
    /// A transport or a device failed.
    Transport,
    /// Ranks wait for each other, and `UCC_ON_DEADLOCK` is `error`.
    Deadlock,
}

impl ErrorKind {
    const ALL: [Self; 10] = [
        Self::InvalidArgument,
        Self::NotSupported,
        Self::Config,
        Self::NoResource,
        Self::Mismatch,
        Self::PeerLost,
        Self::TimedOut,
        Self::Aborted,
        Self::Transport,
        Self::Deadlock,
    ];

    /// The kind as it travels between ranks.
    #[doc(hidden)]
    pub fn number(self) -> u8 {
        self as u8
    }

    #[doc(hidden)]
    pub fn from_number(number: u8) -> Self {
        Self::ALL.get(usize::from(number)).copied().unwrap_or(Self::Transport)
    }
}

/// An error, with a message that names its cause.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    culprit: Option<Culprit>,
}

/// The rank that is the root cause of an [`Error`]. It need not be in the team that has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Culprit {
    token: u64,
    world_rank: usize,
    pid: u32,
    host: String,
}

impl Culprit {
    #[doc(hidden)] // Not API.
    pub fn new(token: u64, world_rank: usize, pid: u32, host: String) -> Self {
        Self { token, world_rank, pid, host }
    }

    #[doc(hidden)] // Not API.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Its rank in the whole job.
    pub fn world_rank(&self) -> usize {
        self.world_rank
    }

    /// The id of its process.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The name of its machine.
    pub fn host(&self) -> &str {
        &self.host
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "world rank {} (process {} on {})", self.world_rank, self.pid, self.host)
    }
}

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), rank: None, culprit: None }))
    }

    /// Makes an error that one rank of the team caused.
    #[cold]
    pub fn at_rank(kind: ErrorKind, rank: usize, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), rank: Some(rank), culprit: None }))
    }

    /// An error of the commonest kind, [`ErrorKind::InvalidArgument`].
    #[cold]
    #[doc(hidden)] // Not API.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The team rank that was lost, late or in disagreement, if one is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The rank at the root of the failure, if one is known. After a timeout, [`rank`](Self::rank)
    /// is the one that was waited for, and this is the one at the end of that chain of waits.
    pub fn culprit(&self) -> Option<&Culprit> {
        self.0.culprit.as_ref()
    }

    #[cold]
    #[must_use]
    #[doc(hidden)] // Not API.
    pub fn with_culprit(mut self, culprit: Option<Culprit>) -> Self {
        Arc::make_mut(&mut self.0).culprit = culprit;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

// A `main` that returns an error prints this form, so it is kept to one readable line.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
