//! The functions that take the place of MPI's.
//!
//! Each has both its names. Open MPI's Fortran calls the `PMPI_` ones, and so does a profiler that
//! only some ranks have, whose calls must still meet those of the others.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use mpi_sys::MPI_Comm;
use ucc::internals::LoadedLibrary;

use crate::collectives;
use crate::job::Job;
use crate::mpi::{Word, library};
use crate::outcome::Reason;

/// Where a function's calls go on to.
struct Next {
    /// A profiler that is loaded after this library. It goes first, and calls back by `PMPI_`.
    profiler: Option<NonNull<c_void>>,
    mpi: Option<NonNull<c_void>>,
}

// SAFETY: these are functions.
unsafe impl Send for Next {}
// SAFETY: as above.
unsafe impl Sync for Next {}

impl Next {
    #[cold]
    fn find(name: &str) -> Self {
        let Some(library) = library() else {
            return Self { profiler: None, mpi: LoadedLibrary::next_symbol(name) };
        };
        let own = library.symbol(name);
        let profiler = LoadedLibrary::next_symbol(name).filter(|&next| Some(next) != own);
        Self { profiler, mpi: library.symbol(&format!("P{name}")) }
    }
}

/// Exports a function under both its names. `$body` calls MPI's own as `$pass()`.
macro_rules! export {
    ($name:expr, ($($argument:ident)*), |$pass:ident| $body:expr) => {
        const _: () = {
            type Function = unsafe extern "C" fn($($argument: Word),*) -> c_int;

            #[inline(always)]
            fn next() -> &'static Next {
                static NEXT: OnceLock<Next> = OnceLock::new();
                NEXT.get_or_init(|| Next::find($name))
            }

            #[inline(always)]
            #[allow(clippy::too_many_arguments, reason = "they are MPI's")]
            unsafe fn forward(to: NonNull<c_void>, $($argument: Word),*) -> c_int {
                // SAFETY: it gets the registers that the program has filled for it.
                unsafe { std::mem::transmute::<NonNull<c_void>, Function>(to)($($argument),*) }
            }

            #[unsafe(export_name = $name)]
            unsafe extern "C" fn outer($($argument: Word),*) -> c_int {
                // SAFETY: MPI's contract.
                unsafe {
                    match next().profiler {
                        Some(profiler) => forward(profiler, $($argument),*),
                        None => inner($($argument),*),
                    }
                }
            }

            #[unsafe(export_name = concat!("P", $name))]
            unsafe extern "C" fn inner($($argument: Word),*) -> c_int {
                // SAFETY: MPI's contract.
                unsafe {
                    let $pass = || forward(next().mpi.expect(concat!("MPI has ", $name)), $($argument),*);
                    $body
                }
            }
        };
    };
}

/// Exports a function that always goes to MPI, and is only counted.
macro_rules! passed {
    ($name:expr, $reason:ident, $arguments:tt) => {
        export!($name, $arguments, |pass| {
            Job::get().inspect(|job| job.tally.count_passed(Reason::$reason));
            pass()
        });
    };
}

/// Exports a collective whose counts have the type `$count`, and its non-blocking form.
macro_rules! collective {
    ($blocking:expr, $non_blocking:expr, $function:ident $(::<$count:ty>)? ($($argument:ident)*)) => {
        export!($blocking, ($($argument)* comm), |pass| {
            let serve = |job: &'static Job| {
                job.serve($blocking, comm.get(), |comm| collectives::$function $(::<$count>)? (comm, $($argument.get()),*))
            };
            Job::get().and_then(serve).unwrap_or_else(pass)
        });
        passed!($non_blocking, NonBlocking, ($($argument)* comm request));
    };
}

/// As `collective`, with the large-count forms if the MPI has them.
macro_rules! collectives {
    ($($blocking:literal $non_blocking:literal $function:ident $arguments:tt;)*) => {$(
        collective!($blocking, $non_blocking, $function::<c_int> $arguments);
        #[cfg(large_counts)]
        collective!(concat!($blocking, "_c"), concat!($non_blocking, "_c"), $function::<i64> $arguments);
    )*};
}

collective!("MPI_Barrier", "MPI_Ibarrier", barrier());

collectives! {
    "MPI_Bcast" "MPI_Ibcast" bcast(buffer count datatype root);
    "MPI_Allgather" "MPI_Iallgather" allgather(send send_count send_type recv recv_count recv_type);
    "MPI_Allgatherv" "MPI_Iallgatherv" allgatherv(send send_count send_type recv counts starts recv_type);
    "MPI_Alltoall" "MPI_Ialltoall" alltoall(send send_count send_type recv recv_count recv_type);
    "MPI_Alltoallv" "MPI_Ialltoallv" alltoallv(send send_counts send_starts send_type recv recv_counts recv_starts recv_type);
    "MPI_Alltoallw" "MPI_Ialltoallw" alltoallw(send send_counts send_starts send_types recv recv_counts recv_starts recv_types);
    "MPI_Gather" "MPI_Igather" gather(send send_count send_type recv recv_count recv_type root);
    "MPI_Gatherv" "MPI_Igatherv" gatherv(send send_count send_type recv counts starts recv_type root);
    "MPI_Scatter" "MPI_Iscatter" scatter(send send_count send_type recv recv_count recv_type root);
    "MPI_Scatterv" "MPI_Iscatterv" scatterv(send counts starts send_type recv recv_count recv_type root);
    "MPI_Allreduce" "MPI_Iallreduce" allreduce(send recv count datatype op);
    "MPI_Reduce" "MPI_Ireduce" reduce(send recv count datatype op root);
    "MPI_Reduce_scatter" "MPI_Ireduce_scatter" reduce_scatter(send recv counts datatype op);
    "MPI_Reduce_scatter_block" "MPI_Ireduce_scatter_block" reduce_scatter_block(send recv count datatype op);
    "MPI_Scan" "MPI_Iscan" scan(send recv count datatype op);
    "MPI_Exscan" "MPI_Iexscan" exscan(send recv count datatype op);
}

macro_rules! neighborhood {
    ($($name:literal $arguments:tt;)*) => {$(
        passed!($name, Neighborhood, $arguments);
        #[cfg(large_counts)]
        passed!(concat!($name, "_c"), Neighborhood, $arguments);
    )*};
}

neighborhood! {
    "MPI_Neighbor_allgather" (send send_count send_type recv recv_count recv_type comm);
    "MPI_Neighbor_allgatherv" (send send_count send_type recv counts starts recv_type comm);
    "MPI_Neighbor_alltoall" (send send_count send_type recv recv_count recv_type comm);
    "MPI_Neighbor_alltoallv" (send send_counts send_starts send_type recv recv_counts recv_starts recv_type comm);
    "MPI_Neighbor_alltoallw" (send send_counts send_starts send_types recv recv_counts recv_starts recv_types comm);
}

/// # Safety
/// `code` is what MPI's initialisation has just returned.
unsafe fn start_after(code: c_int) -> c_int {
    if code == 0 {
        // SAFETY: the caller's contract.
        unsafe { Job::start() };
    }
    code
}

export!("MPI_Init", (count arguments), |pass| start_after(pass()));
export!("MPI_Init_thread", (count arguments required provided), |pass| start_after(pass()));

/// # Safety
/// `place` is null, or points to the communicator that `free` frees.
unsafe fn release(place: *const MPI_Comm, free: impl FnOnce() -> c_int) -> c_int {
    match Job::get().filter(|_| !place.is_null()) {
        // SAFETY: the caller's contract, and with a job the MPI has the bindings' handles.
        Some(job) => job.release(unsafe { place.read() }, free),
        None => free(),
    }
}

export!("MPI_Comm_free", (place), |pass| release(place.get(), pass));
export!("MPI_Comm_disconnect", (place), |pass| release(place.get(), pass));
