//! An MPI library that is loaded at run time, so that one build can race any of them.

use std::ffi::{CStr, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::os::unix::Library;

use crate::error::{Result, refuse};
use crate::loader;
use crate::rank::Rank;

/// A communicator, datatype or reduction: an address in Open MPI, and an `int` in MPICH's family.
/// On 64-bit Linux, either takes one register or stack slot as an argument.
pub type Handle = usize;
type Data = *mut c_void;
type Ints = *const c_int;

/// A predefined handle: its symbol in Open MPI after `ompi_mpi_`, and its value in MPICH's ABI.
pub type Constant = (&'static str, Handle);

const OPEN_MPI_FILES: [&str; 1] = ["libmpi.so.40"];
const MPICH_FILES: [&str; 3] = ["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"];

loader::functions! {
    MPI_Init(*mut c_int, Data) -> c_int;
    MPI_Finalize() -> c_int;
    MPI_Comm_rank(Handle, &mut c_int) -> c_int;
    MPI_Comm_size(Handle, &mut c_int) -> c_int;
    MPI_Get_library_version(*mut u8, &mut c_int) -> c_int;
    MPI_Iprobe(c_int, c_int, Handle, &mut c_int, &mut [u64; 8]) -> c_int;
    MPI_Allgather(Data, c_int, Handle, Data, c_int, Handle, Handle) -> c_int;
    MPI_Allgatherv(Data, c_int, Handle, Data, Ints, Ints, Handle, Handle) -> c_int;
    MPI_Allreduce(Data, Data, c_int, Handle, Handle, Handle) -> c_int;
    MPI_Alltoall(Data, c_int, Handle, Data, c_int, Handle, Handle) -> c_int;
    MPI_Alltoallv(Data, Ints, Ints, Handle, Data, Ints, Ints, Handle, Handle) -> c_int;
    MPI_Barrier(Handle) -> c_int;
    MPI_Bcast(Data, c_int, Handle, c_int, Handle) -> c_int;
    MPI_Gather(Data, c_int, Handle, Data, c_int, Handle, c_int, Handle) -> c_int;
    MPI_Gatherv(Data, c_int, Handle, Data, Ints, Ints, Handle, c_int, Handle) -> c_int;
    MPI_Reduce(Data, Data, c_int, Handle, Handle, c_int, Handle) -> c_int;
    MPI_Reduce_scatter_block(Data, Data, c_int, Handle, Handle, Handle) -> c_int;
    MPI_Reduce_scatter(Data, Data, Ints, Handle, Handle, Handle) -> c_int;
    MPI_Scatter(Data, c_int, Handle, Data, c_int, Handle, c_int, Handle) -> c_int;
    MPI_Scatterv(Data, Ints, Ints, Handle, Data, c_int, Handle, c_int, Handle) -> c_int;
}

/// Open MPI, or a library with MPICH's ABI. Its errors end the job, as is MPI's default.
pub struct MpiLibrary {
    file: &'static Library,
    pub(super) functions: Functions,
    pub(super) world: Handle,
    /// Its name and version.
    pub(super) version: String,
    is_open_mpi: bool,
}

impl MpiLibrary {
    /// Loads this file, or else the library that goes with the launcher.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut names = [&OPEN_MPI_FILES[..], &MPICH_FILES];
        if std::env::var_os("OMPI_COMM_WORLD_RANK").is_none() {
            names.reverse();
        }
        let file = match path {
            Some(path) => loader::open(&loader::find(path)?)?,
            None => {
                let mut names = names.concat().into_iter().map(PathBuf::from);
                match names.find_map(|name| loader::open(&name).ok()) {
                    Some(file) => file,
                    None => refuse!("--vs mpi finds no MPI library; name it with --mpi-library"),
                }
            }
        };
        let functions = Functions::of(file, "the MPI library")?;
        let mut text = vec![0; 16 << 10];
        // SAFETY: the call may precede `MPI_Init`, and neither ABI's text exceeds 8 KiB.
        unsafe { (functions.MPI_Get_library_version)(text.as_mut_ptr(), &mut 0) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        let first = text.split([',', '\n']).next().unwrap_or_default();
        let version = Vec::from_iter(first.split_whitespace()).join(" ");

        let is_open_mpi = loader::symbol::<Data>(file, "ompi_mpi_comm_world").is_some();
        if !is_open_mpi && !["MPICH", "MVAPICH", "Intel"].iter().any(|it| text.contains(it)) {
            refuse!("--vs mpi needs the ABI of Open MPI or of MPICH, and cannot tell {version}'s");
        }
        let mut library = Self { file, functions, world: 0, version, is_open_mpi };
        library.world = library.constant(("comm_world", 0x4400_0000))?;
        Ok(library)
    }

    pub(super) fn constant(&self, (name, mpich): Constant) -> Result<Handle> {
        if !self.is_open_mpi {
            return Ok(mpich);
        }
        match loader::symbol::<Data>(self.file, &format!("ompi_mpi_{name}")) {
            Some(address) => Ok(address.expose_provenance()),
            None => refuse!("{} has no ompi_mpi_{name}", self.version),
        }
    }

    /// `MPI_IN_PLACE`.
    pub(super) fn in_place(&self) -> Data {
        std::ptr::without_provenance_mut(if self.is_open_mpi { 1 } else { usize::MAX })
    }

    /// Initialises MPI. All ranks call it, once.
    pub fn start(&self, ours: &Rank) -> Result {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: MPI accepts null arguments, and the handle is this library's.
        unsafe {
            (self.functions.MPI_Init)(null_mut(), null_mut());
            (self.functions.MPI_Comm_rank)(self.world, &mut rank);
            (self.functions.MPI_Comm_size)(self.world, &mut size);
        }
        if (rank as usize, size as usize) != (ours.index(), ours.size()) {
            let (version, ranks) = (&self.version, ours.size());
            refuse!("--vs mpi needs the mpirun of {version}, which sees {size} of {ranks} ranks");
        }
        Ok(())
    }

    /// Lets MPI send what it still holds. It follows [`start`](Self::start).
    pub(super) fn progress(&self) {
        // SAFETY: MPI is initialised, and no status is longer than the array.
        unsafe { (self.functions.MPI_Iprobe)(0, 0, self.world, &mut 0, &mut [0; 8]) };
    }

    /// Finalises MPI, which waits for all ranks. It follows [`start`](Self::start).
    pub fn finish(&self) {
        // SAFETY: MPI is initialised, and no call is running.
        unsafe { (self.functions.MPI_Finalize)() };
    }
}
