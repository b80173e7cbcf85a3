//! Why a run ends early.

use std::fmt;

use ucc::ErrorKind;

/// The result of any part of a run.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a run ends early.
#[derive(Debug)]
pub enum Error {
    /// What was asked for makes no sense, or cannot run here.
    Refused(String),
    /// A result was wrong, or could not be written.
    Failed(String),
    /// A call of the library failed.
    Library(ucc::Error),
    /// Nobody reads the output any more.
    ClosedPipe,
}

impl Error {
    /// The status that the process exits with.
    pub fn exit_code(&self) -> u8 {
        use ErrorKind::{Config, InvalidArgument, NotSupported};
        match self {
            Self::ClosedPipe => 0,
            Self::Refused(_) => 2,
            Self::Library(e) if matches!(e.kind(), Config | InvalidArgument | NotSupported) => 2,
            Self::Failed(_) | Self::Library(_) => 1,
        }
    }

    /// Whether it may only follow from another rank's error.
    pub fn is_echo(&self) -> bool {
        use ErrorKind::{Aborted, PeerLost};
        matches!(self, Self::Library(error) if matches!(error.kind(), Aborted | PeerLost))
    }
}

impl From<ucc::Error> for Error {
    fn from(error: ucc::Error) -> Self {
        Self::Library(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(message) | Self::Failed(message) => formatter.write_str(message),
            Self::Library(error) => error.fmt(formatter),
            Self::ClosedPipe => formatter.write_str("the output was closed"),
        }
    }
}

/// Returns [`Error::Refused`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($message)*)))
    };
}
pub(crate) use refuse;
