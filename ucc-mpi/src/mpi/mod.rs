//! The program's MPI.
//!
//! This library links none, and finds the one that the program has loaded. One that it linked would
//! take over a program that uses another.

mod functions;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Deref;
use std::sync::OnceLock;

use functions::Functions;
pub use functions::Number;
use mpi_sys::{MPI_Comm, MPI_Datatype};
use rustc_hash::FxHashMap;
use ucc::internals::LoadedLibrary;

/// Calls a function of MPI with a new variable for each `out`, and gives those, or MPI's error.
macro_rules! call {
    ($mpi:ident.$function:ident($($argument:expr),* $(; $($out:ident),+)?)) => {{
        $($(let mut $out = std::mem::zeroed();)+)?
        let code = ($mpi.$function)($($argument,)* $($(&raw mut $out),+)?);
        $crate::outcome::check(code, stringify!($function)).map(|()| ($($($out),+)?))
    }};
}

pub(crate) use call;

/// An argument or a handle, as a register holds it. A call can be passed on in this form to an MPI
/// whose types are not those of the bindings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Word(usize);

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

impl Word {
    /// `T` is an integer, a pointer or a handle.
    #[inline(always)]
    pub fn of<T: Copy>(value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        let mut word = Self(0);
        // SAFETY: it fits, and such types have no padding.
        unsafe { (&raw mut word).cast::<T>().write(value) };
        word
    }

    /// # Safety
    /// `T` is an integer, a pointer or a handle.
    #[inline(always)]
    pub unsafe fn get<T: Copy>(self) -> T {
        // SAFETY: any bits are valid for it, and its own are the low ones.
        unsafe { std::mem::transmute_copy(&self) }
    }
}

type Find = extern "C" fn(*const c_void, *const c_char) -> *mut c_void;
type Visit = extern "C" fn(*mut c_void, *const c_char, *const c_char, Word);

// In constants.c.
unsafe extern "C" {
    static ucc_mpi_family: *const c_char;
    static ucc_mpi_family_symbol: *const c_char;
    fn ucc_mpi_constants(find: Find, library: *const c_void, visit: Visit, list: *mut c_void);
}

/// Each constant's class and value, by its name without `MPI_`.
type Constants = FxHashMap<&'static str, (&'static str, Word)>;

/// The MPI that the program has loaded. Only a call of one of its functions asks for it.
/// A serial stub, as MUMPS and LAMMPS have, is none.
pub fn library() -> Option<&'static LoadedLibrary> {
    static LIBRARY: OnceLock<Option<LoadedLibrary>> = OnceLock::new();
    LIBRARY.get_or_init(LoadedLibrary::of_mpi).as_ref()
}

/// An MPI that has the ABI of the bindings.
pub struct Mpi {
    functions: Functions,
    constants: Constants,
    pub world: MPI_Comm,
    pub no_comm: MPI_Comm,
    pub no_datatype: MPI_Datatype,
    pub in_place: *mut u8,
}

// SAFETY: these are constants and functions.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

impl Mpi {
    /// The error says why the program's MPI cannot be used.
    pub fn load() -> Result<Self, String> {
        const CURE: &str = "Run scripts/install-mpi with that MPI's mpicc";
        // SAFETY: both are literals of constants.c.
        let (family, symbol) = unsafe { (text(ucc_mpi_family), text(ucc_mpi_family_symbol)) };
        let library = library().ok_or("the program's MPI has no profiling interface")?;
        let path = library.path().display();
        if library.symbol(symbol).is_none() {
            return Err(format!("it is built for {family}, but the program uses {path}. {CURE}"));
        }
        // SAFETY: all MPIs of a family have one ABI.
        let functions = unsafe { Functions::load(library) };
        let functions = functions.map_err(|name| format!("{path} lacks {name}. {CURE}"))?;
        let mut constants = Constants::default();
        let (library, list) = (std::ptr::from_ref(library).cast(), (&raw mut constants).cast());
        // SAFETY: each callback gets the pointer that it expects, and the constants have these types.
        unsafe {
            ucc_mpi_constants(find, library, visit, list);
            Ok(Self {
                functions,
                world: constants["COMM_WORLD"].1.get(),
                no_comm: constants["COMM_NULL"].1.get(),
                no_datatype: constants["DATATYPE_NULL"].1.get(),
                in_place: constants["IN_PLACE"].1.get(),
                constants,
            })
        }
    }

    /// `MPI_` and `name`. `T` is its type: an integer or a handle.
    pub fn constant<T: Copy>(&self, name: &str) -> T {
        // SAFETY: any bits are valid for those.
        unsafe { self.constants[name].1.get() }
    }

    /// The predefined datatypes that this MPI has, each with its class.
    pub fn datatypes(&self) -> impl Iterator<Item = (&'static str, MPI_Datatype)> {
        let datatypes = self.constants.values().filter(|(class, _)| !class.is_empty());
        // SAFETY: it is a handle.
        let datatypes = datatypes.map(|&(class, value)| (class, unsafe { value.get() }));
        datatypes.filter(|&(_, handle)| !self.is_null(handle))
    }

    #[inline]
    pub fn is_null(&self, datatype: MPI_Datatype) -> bool {
        datatype == self.no_datatype || Word::of(datatype) == Word(0)
    }

    /// This process's rank in a communicator, and its size.
    ///
    /// # Safety
    /// The communicator is live.
    pub unsafe fn position(&self, comm: MPI_Comm) -> crate::outcome::Served<(c_int, c_int)> {
        // SAFETY: the caller's contract.
        unsafe {
            Ok((call!(self.PMPI_Comm_rank(comm; rank))?, call!(self.PMPI_Comm_size(comm; size))?))
        }
    }
}

impl Deref for Mpi {
    type Target = Functions;

    #[inline(always)]
    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// # Safety
/// It is a literal of constants.c.
unsafe fn text(literal: *const c_char) -> &'static str {
    // SAFETY: the caller's contract.
    unsafe { CStr::from_ptr(literal) }.to_str().expect("they are ASCII")
}

extern "C" fn find(library: *const c_void, symbol: *const c_char) -> *mut c_void {
    // SAFETY: `load` has passed the library, and the name is a literal.
    let (library, symbol) = unsafe { (&*library.cast::<LoadedLibrary>(), text(symbol)) };
    library.variable(symbol).map_or(std::ptr::null_mut(), |address| address.as_ptr())
}

extern "C" fn visit(list: *mut c_void, class: *const c_char, name: *const c_char, value: Word) {
    // SAFETY: `load` has lent the list, and both names are literals.
    unsafe { (*list.cast::<Constants>()).insert(text(name), (text(class), value)) };
}
