//! What becomes of a call that is not served, and the count of each outcome.

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ucc::{Error, ErrorKind};

pub type Served<T = ()> = Result<T, Unserved>;

pub enum Unserved {
    /// It goes to MPI, as on all its ranks. Nothing has been written.
    Passed(Reason),
    /// This rank cannot make it, and the team has not heard of that. The number is MPI's code.
    Refused(c_int, Error),
    /// The team has refused it, or has failed.
    Failed(Error),
}

/// Why a call goes to MPI.
#[derive(Clone, Copy)]
pub enum Reason {
    NonBlocking,
    Neighborhood,
    Intercommunicator,
    Outsiders,
    BeingFreed,
    NonCommutative,
    UndefinedReduction,
    Rule,
}

/// In the order of [`Reason`].
const REASONS: [&str; 8] = [
    "non-blocking",
    "neighborhood",
    "intercommunicator",
    "processes without the library or of another job",
    "communicator being freed",
    "non-commutative operation",
    "operation not standard for the datatype",
    "selection rule",
];

impl Unserved {
    /// `class` is one of MPI's error classes.
    #[cold]
    pub fn refusal(class: u32, message: impl Into<String>) -> Self {
        Self::Refused(class as c_int, Error::invalid(message))
    }
}

impl From<Error> for Unserved {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Unserved> for Error {
    fn from(unserved: Unserved) -> Self {
        match unserved {
            Unserved::Passed(reason) => {
                Self::new(ErrorKind::NotSupported, REASONS[reason as usize])
            }
            Unserved::Refused(_, error) | Unserved::Failed(error) => error,
        }
    }
}

/// Turns what one of MPI's functions has returned into a result.
#[inline]
pub fn check(code: c_int, function: &str) -> Served {
    match code {
        0 => Ok(()),
        _ => Err(Unserved::refusal(code as u32, format!("{function} failed with code {code}"))),
    }
}

/// MPI's class for an error of the library.
pub fn class_of(error: &Error) -> c_int {
    let class = match error.kind() {
        ErrorKind::InvalidArgument => mpi_sys::MPI_ERR_ARG,
        ErrorKind::Mismatch => mpi_sys::MPI_ERR_NOT_SAME,
        ErrorKind::NoResource => mpi_sys::MPI_ERR_NO_MEM,
        _ => mpi_sys::MPI_ERR_OTHER,
    };
    class as c_int
}

#[derive(Default)]
pub struct Tally {
    served: AtomicU64,
    passed: [AtomicU64; REASONS.len()],
}

impl Tally {
    /// Returns how many were served before.
    #[inline]
    pub fn count_served(&self) -> u64 {
        self.served.fetch_add(1, Relaxed)
    }

    #[inline]
    pub fn count_passed(&self, reason: Reason) {
        self.passed[reason as usize].fetch_add(1, Relaxed);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed = self.passed.each_ref().map(|count| count.load(Relaxed));
        let (served, total) = (self.served.load(Relaxed), passed.iter().sum::<u64>());
        write!(formatter, "served {served} calls, and passed {total} on to MPI")?;
        let mut reasons = REASONS.iter().zip(passed).filter(|(_, count)| *count > 0);
        reasons.try_for_each(|(reason, count)| write!(formatter, "; {reason}: {count}"))
    }
}
