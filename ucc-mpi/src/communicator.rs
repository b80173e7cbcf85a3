//! A communicator that is served: its team, the checks of arguments, and the wait.

use std::ffi::c_int;

use mpi_sys::{MPI_Comm, MPI_Datatype, MPI_Op};
use ucc::raw::{self, Call, Transfer};
use ucc::{Datatype, ErrorKind, Op};

use crate::datatype::{Datatypes, Layout, Region};
use crate::mpi::{Mpi, call};
use crate::outcome::{Reason, Served, Unserved};
use crate::reduction::Reductions;

/// What all communicators share.
pub struct Services {
    pub mpi: &'static Mpi,
    pub datatypes: Datatypes,
    pub reductions: Reductions,
    /// The processes that have the library, in a communicator that the program never sees.
    pub members: MPI_Comm,
    pub rank: c_int,
    /// Whether a rule may refuse a call for its kind of memory, in which its ranks can differ.
    pub rules_ask_memory: bool,
}

// SAFETY: the handles are only passed to MPI, by threads that the program has let call it.
unsafe impl Send for Services {}
// SAFETY: as above.
unsafe impl Sync for Services {}

impl Services {
    /// Moves MPI's own traffic on, as any of its calls would. A peer may need that before it can come.
    pub fn poll_mpi(&self) {
        let Self { mpi, members, rank, .. } = *self;
        // SAFETY: the communicator is live until the end, and a probe takes nothing.
        drop(unsafe { call!(mpi.PMPI_Iprobe(rank, 0, members; flag, status)) });
    }
}

pub struct Communicator {
    pub team: raw::Team,
    pub services: &'static Services,
}

/// A count of MPI's, of either width.
pub trait Count: Copy + Into<i64> {
    #[inline(always)]
    fn checked(self) -> Served<usize> {
        let count = self.into();
        let negative = |_| Unserved::refusal(mpi_sys::MPI_ERR_COUNT, format!("a count is {count}"));
        usize::try_from(count).map_err(negative)
    }
}

impl Count for c_int {}
impl Count for i64 {}

impl Communicator {
    #[inline(always)]
    pub fn is_in_place(&self, buffer: *mut u8) -> bool {
        buffer == self.services.mpi.in_place
    }

    /// The root's rank, and whether it is this one.
    #[inline(always)]
    pub fn root(&self, root: c_int) -> Served<(usize, bool)> {
        let size = self.team.size();
        match usize::try_from(root) {
            Ok(root) if root < size => Ok((root, root == self.team.rank())),
            _ => Err(Unserved::refusal(
                mpi_sys::MPI_ERR_ROOT,
                format!("root {root} is not among {size} ranks"),
            )),
        }
    }

    /// `count` elements at `address`.
    #[inline(always)]
    pub fn region(&self, address: *mut u8, count: usize, layout: Layout) -> Served<Region> {
        let region = Region { address, count, layout };
        let (class, problem) = match count.checked_mul(layout.size) {
            Some(0) => return Ok(region),
            Some(bytes) if bytes <= isize::MAX as usize => match region.run() {
                _ if self.is_in_place(address) => {
                    (mpi_sys::MPI_ERR_BUFFER, "this buffer cannot be MPI_IN_PLACE")
                }
                Some(first) if first.is_null() => (mpi_sys::MPI_ERR_BUFFER, "a buffer is null"),
                _ => return Ok(region),
            },
            _ => (mpi_sys::MPI_ERR_COUNT, "a count exceeds any memory"),
        };
        Err(Unserved::refusal(class, problem))
    }

    /// # Safety
    /// MPI's contract.
    #[inline(always)]
    pub unsafe fn layout(&self, datatype: MPI_Datatype) -> Served<Layout> {
        // SAFETY: the caller's contract.
        unsafe { self.services.datatypes.layout(datatype) }
    }

    /// The layout of a reduction's elements, and how they are reduced once packed.
    ///
    /// # Safety
    /// MPI's contract.
    #[inline(always)]
    pub unsafe fn reduction(
        &self,
        datatype: MPI_Datatype,
        op: MPI_Op,
    ) -> Served<(Layout, Datatype, Op)> {
        let Services { datatypes, reductions, .. } = self.services;
        // SAFETY: the caller's contract.
        unsafe {
            let layout = datatypes.layout(datatype)?;
            reductions.find(op, &layout, datatypes).map(|(datatype, op)| (layout, datatype, op))
        }
    }

    /// # Safety
    /// As for [`raw::Team::run`].
    #[inline(always)]
    pub unsafe fn run(&self, call: &mut Call) -> Served {
        (call.is_blocking, call.is_from_mpi) = (true, true);
        // SAFETY: the caller's contract.
        match unsafe { self.team.run_polling(call, || self.services.poll_mpi()) } {
            Err(error) if error.kind() == ErrorKind::NotSupported => Err(self.unsupported(&error)),
            outcome => Ok(outcome??),
        }
    }

    #[cold]
    fn unsupported(&self, error: &ucc::Error) -> Unserved {
        if !self.services.rules_ask_memory {
            return Unserved::Passed(Reason::Rule);
        }
        let why = "a rule with the score 0 names a kind of memory, in which ranks may differ";
        Unserved::refusal(
            mpi_sys::MPI_ERR_OTHER,
            format!("{error}. It cannot go to MPI, since {why}"),
        )
    }

    /// # Safety
    /// As for [`raw::Team::run_transfers`].
    pub unsafe fn run_transfers(&self, transfers: &[Transfer]) -> Served {
        // SAFETY: the caller's contract.
        Ok(unsafe { self.team.run_transfers_polling(transfers, || self.services.poll_mpi()) }?)
    }
}
