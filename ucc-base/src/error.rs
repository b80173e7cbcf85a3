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
}

impl ErrorKind {
    const ALL: [Self; 9] = [
        Self::InvalidArgument,
        Self::NotSupported,
        Self::Config,
        Self::NoResource,
        Self::Mismatch,
        Self::PeerLost,
        Self::TimedOut,
        Self::Aborted,
        Self::Transport,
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

struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
}

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), rank: None }))
    }

    /// Makes an error that one rank of the team caused.
    #[cold]
    pub fn at_rank(kind: ErrorKind, rank: usize, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), rank: Some(rank) }))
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
