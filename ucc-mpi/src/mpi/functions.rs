//! The functions of MPI that this library calls for itself.

use std::ffi::{c_char, c_int, c_void};

use mpi_sys::*;
use ucc::internals::LoadedLibrary;

/// The type of the counts that describe a datatype.
#[cfg(large_counts)]
pub type Number = MPI_Count;
#[cfg(not(large_counts))]
pub type Number = c_int;

macro_rules! functions {
    ($($(#[$condition:meta])? $name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, reason = "these are MPI's names")]
        pub struct Functions {
            $($(#[$condition])? pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        // This holds each type to the bindings, and links nothing.
        const _: Functions = Functions { $($(#[$condition])? $name,)* };

        impl Functions {
            /// The error is the name of one that is missing.
            ///
            /// # Safety
            /// The library has the ABI that the bindings describe.
            pub unsafe fn load(library: &LoadedLibrary) -> Result<Self, &'static str> {
                Ok(Self {$(
                    $(#[$condition])?
                    $name: {
                        let address = library.symbol(stringify!($name)).ok_or(stringify!($name))?;
                        // SAFETY: the caller's contract.
                        unsafe { std::mem::transmute_copy(&address) }
                    },
                )*})
            }
        }
    };
}

functions! {
    PMPI_Allgather(*const c_void, c_int, MPI_Datatype, *mut c_void, c_int, MPI_Datatype, MPI_Comm);
    PMPI_Bcast(*mut c_void, c_int, MPI_Datatype, c_int, MPI_Comm);
    PMPI_Comm_call_errhandler(MPI_Comm, c_int);
    PMPI_Comm_create_group(MPI_Comm, MPI_Group, c_int, *mut MPI_Comm);
    PMPI_Comm_create_keyval(MPI_Comm_copy_attr_function, MPI_Comm_delete_attr_function, *mut c_int, *mut c_void);
    PMPI_Comm_free(*mut MPI_Comm);
    PMPI_Comm_get_errhandler(MPI_Comm, *mut MPI_Errhandler);
    PMPI_Comm_get_parent(*mut MPI_Comm);
    PMPI_Comm_group(MPI_Comm, *mut MPI_Group);
    PMPI_Comm_rank(MPI_Comm, *mut c_int);
    PMPI_Comm_set_attr(MPI_Comm, c_int, *mut c_void);
    PMPI_Comm_set_errhandler(MPI_Comm, MPI_Errhandler);
    PMPI_Comm_size(MPI_Comm, *mut c_int);
    PMPI_Comm_test_inter(MPI_Comm, *mut c_int);
    PMPI_Errhandler_free(*mut MPI_Errhandler);
    PMPI_Get_count(*const MPI_Status, MPI_Datatype, *mut c_int);
    PMPI_Group_excl(MPI_Group, c_int, *const c_int, *mut MPI_Group);
    PMPI_Group_free(*mut MPI_Group);
    PMPI_Group_translate_ranks(MPI_Group, c_int, *const c_int, MPI_Group, *mut c_int);
    PMPI_Iprobe(c_int, c_int, MPI_Comm, *mut c_int, *mut MPI_Status);
    PMPI_Lookup_name(*const c_char, MPI_Info, *mut c_char);
    PMPI_Op_commutative(MPI_Op, *mut c_int);
    PMPI_Pack(*const c_void, c_int, MPI_Datatype, *mut c_void, c_int, *mut c_int, MPI_Comm);
    PMPI_Publish_name(*const c_char, MPI_Info, *const c_char);
    PMPI_Recv(*mut c_void, c_int, MPI_Datatype, c_int, c_int, MPI_Comm, *mut MPI_Status);
    PMPI_Reduce_local(*const c_void, *mut c_void, c_int, MPI_Datatype, MPI_Op);
    PMPI_Send(*const c_void, c_int, MPI_Datatype, c_int, c_int, MPI_Comm);
    PMPI_Sendrecv(*const c_void, c_int, MPI_Datatype, c_int, c_int, *mut c_void, c_int, MPI_Datatype, c_int, c_int, MPI_Comm, *mut MPI_Status);
    PMPI_Type_commit(*mut MPI_Datatype);
    PMPI_Type_contiguous(c_int, MPI_Datatype, *mut MPI_Datatype);
    PMPI_Type_create_struct(c_int, *const c_int, *const MPI_Aint, *const MPI_Datatype, *mut MPI_Datatype);
    PMPI_Type_free(*mut MPI_Datatype);
    PMPI_Type_get_extent_x(MPI_Datatype, *mut MPI_Count, *mut MPI_Count);
    PMPI_Type_get_true_extent_x(MPI_Datatype, *mut MPI_Count, *mut MPI_Count);
    PMPI_Type_size_x(MPI_Datatype, *mut MPI_Count);
    PMPI_Unpack(*const c_void, c_int, *mut c_int, *mut c_void, c_int, MPI_Datatype, MPI_Comm);
    PMPI_Unpublish_name(*const c_char, MPI_Info, *const c_char);

    // The plain forms refuse a datatype that a large-count call has made.
    #[cfg(large_counts)]
    PMPI_Type_get_envelope_c(MPI_Datatype, *mut Number, *mut Number, *mut Number, *mut Number, *mut c_int);
    #[cfg(large_counts)]
    PMPI_Type_get_contents_c(MPI_Datatype, Number, Number, Number, Number, *mut c_int, *mut MPI_Aint, *mut MPI_Count, *mut MPI_Datatype);
    #[cfg(not(large_counts))]
    PMPI_Type_get_envelope(MPI_Datatype, *mut Number, *mut Number, *mut Number, *mut c_int);
    #[cfg(not(large_counts))]
    PMPI_Type_get_contents(MPI_Datatype, Number, Number, Number, *mut c_int, *mut MPI_Aint, *mut MPI_Datatype);
}
