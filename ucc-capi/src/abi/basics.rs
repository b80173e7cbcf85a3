//! Versions, statuses, handles and datatypes.

use std::ffi::c_void;

/// The major version of the interface.
pub const UCC_API_MAJOR: u32 = 1;
/// The minor version of the interface.
pub const UCC_API_MINOR: u32 = 8;
pub const UCC_VERSION_MAJOR_SHIFT: u32 = 24;
pub const UCC_VERSION_MINOR_SHIFT: u32 = 16;
/// The release of UCC whose interface this is.
pub const UCC_VERSION_STRING: &std::ffi::CStr = c"1.8.0";

c_enums! {
    /// How a call or a request stands. Errors are negative, and the log names their cause.
    #[repr(i32)]
    enum ucc_status_t {
        UCC_OK = 0,
        UCC_INPROGRESS = 1,
        /// The request has not been posted yet.
        UCC_OPERATION_INITIALIZED = 2,
        /// The call is well formed, but cannot be served. The team is still usable.
        UCC_ERR_NOT_SUPPORTED = -1,
        UCC_ERR_NOT_IMPLEMENTED = -2,
        /// An argument or a setting is wrong, or the ranks disagree about one.
        UCC_ERR_INVALID_PARAM = -3,
        UCC_ERR_NO_MEMORY = -4,
        UCC_ERR_NO_RESOURCE = -5,
        /// The team was aborted, or the library has a bug.
        UCC_ERR_NO_MESSAGE = -6,
        UCC_ERR_NOT_FOUND = -7,
        UCC_ERR_TIMED_OUT = -8,
        /// A rank has gone, or a transport has failed.
        UCC_ERR_IO_ERROR = -9,
        UCC_ERR_LAST = -100,
    }
}

pub struct ucc_lib_info;
pub struct ucc_lib_config;
pub struct ucc_context;
pub struct ucc_context_config;
pub struct ucc_team;
pub struct ucc_ee;
pub struct ucc_mem_handle;
pub struct ucc_dt_generic_t;

/// The library, with its settings.
pub type ucc_lib_h = *mut ucc_lib_info;
/// Settings for a library.
pub type ucc_lib_config_h = *mut ucc_lib_config;
/// One rank's connections to other ranks.
pub type ucc_context_h = *mut ucc_context;
/// Settings for a context.
pub type ucc_context_config_h = *mut ucc_context_config;
/// Ranks that call collectives together.
pub type ucc_team_h = *mut ucc_team;
/// An execution engine: a CUDA stream or a thread that collectives are ordered with.
pub type ucc_ee_h = *mut ucc_ee;
pub type ucc_mem_h = *mut ucc_mem_handle;
pub type ucc_mem_map_mem_h = *mut c_void;
pub type ucc_p2p_conn_t = *mut c_void;
pub type ucc_context_addr_h = *mut c_void;
pub type ucc_context_addr_len_t = usize;
/// A number of elements.
pub type ucc_count_t = u64;
/// A displacement, in elements.
pub type ucc_aint_t = u64;
/// A tag.
pub type ucc_coll_id_t = u16;
/// A UCC_DT constant, or the result of ucc_dt_create_generic.
pub type ucc_datatype_t = u64;

pub const UCC_DT_INT8: ucc_datatype_t = 0;
pub const UCC_DT_INT16: ucc_datatype_t = 1 << 3;
pub const UCC_DT_INT32: ucc_datatype_t = 2 << 3;
pub const UCC_DT_INT64: ucc_datatype_t = 3 << 3;
pub const UCC_DT_INT128: ucc_datatype_t = 4 << 3;
pub const UCC_DT_UINT8: ucc_datatype_t = 5 << 3;
pub const UCC_DT_UINT16: ucc_datatype_t = 6 << 3;
pub const UCC_DT_UINT32: ucc_datatype_t = 7 << 3;
pub const UCC_DT_UINT64: ucc_datatype_t = 8 << 3;
pub const UCC_DT_UINT128: ucc_datatype_t = 9 << 3;
pub const UCC_DT_FLOAT16: ucc_datatype_t = 10 << 3;
pub const UCC_DT_FLOAT32: ucc_datatype_t = 11 << 3;
pub const UCC_DT_FLOAT64: ucc_datatype_t = 12 << 3;
pub const UCC_DT_BFLOAT16: ucc_datatype_t = 13 << 3;
pub const UCC_DT_FLOAT128: ucc_datatype_t = 14 << 3;
pub const UCC_DT_FLOAT32_COMPLEX: ucc_datatype_t = 15 << 3;
pub const UCC_DT_FLOAT64_COMPLEX: ucc_datatype_t = 16 << 3;
pub const UCC_DT_FLOAT128_COMPLEX: ucc_datatype_t = 17 << 3;
/// The number of predefined datatypes.
pub const UCC_DT_PREDEFINED_LAST: usize = 18;

c_enums! {
    /// The low bits of a datatype tell its class.
    #[repr(u64)]
    enum ucc_dt_type_t {
        UCC_DATATYPE_PREDEFINED = 0,
        UCC_DATATYPE_GENERIC = 1,
        UCC_DATATYPE_SHIFT = 3,
        UCC_DATATYPE_CLASS_MASK = 7,
    }

    #[repr(u64)]
    enum ucc_generic_dt_ops_field {
        UCC_GENERIC_DT_OPS_FIELD_FLAGS = 1 << 0,
    }

    #[repr(u64)]
    enum ucc_generic_dt_ops_flags_t {
        /// Elements are contig_size bytes, with no gaps. Collectives refuse any other type.
        UCC_GENERIC_DT_OPS_FLAG_CONTIG = 1 << 0,
        /// The type has a reduction of its own, which takes the place of a call's op.
        UCC_GENERIC_DT_OPS_FLAG_REDUCE = 1 << 1,
    }
}

/// Asks a reduction for dst[i] = src1[i] op src2[i]. dst may be one of the inputs.
#[repr(C)]
pub struct ucc_reduce_cb_params_t {
    pub mask: u64,
    pub src1: *mut c_void,
    pub src2: *mut c_void,
    pub dst: *mut c_void,
    /// The vectors at src2. This library always passes one.
    pub n_vectors: usize,
    /// The elements in each vector.
    pub count: usize,
    /// The bytes from one vector at src2 to the next.
    pub stride: usize,
    pub dt: *mut ucc_dt_generic_t,
    pub cb_ctx: *mut c_void,
}

/// An associative and commutative reduction of host memory. It must not call the library.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_generic_dt_reduce_t {
    pub cb: Option<unsafe extern "C" fn(params: *const ucc_reduce_cb_params_t) -> ucc_status_t>,
    pub cb_ctx: *mut c_void,
}

/// A datatype of the caller's. The packing functions are never called.
#[repr(C)]
pub struct ucc_generic_dt_ops_t {
    pub mask: u64,
    pub flags: u64,
    pub contig_size: usize,
    pub start_pack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *const c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub start_unpack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            to: *mut c_void,
            room: usize,
        ) -> usize,
    >,
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            from: *const c_void,
            bytes: usize,
        ) -> ucc_status_t,
    >,
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
    pub reduce: ucc_generic_dt_reduce_t,
}
