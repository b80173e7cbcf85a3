//! Libraries, contexts and teams.

use std::ffi::{c_int, c_void};

use super::*;

c_enums! {
    /// What to print: the values, a title, each setting's help. No setting is hidden.
    #[repr(u32)]
    enum ucc_config_print_flags_t {
        UCC_CONFIG_PRINT_CONFIG = 1 << 0,
        UCC_CONFIG_PRINT_HEADER = 1 << 1,
        UCC_CONFIG_PRINT_DOC = 1 << 2,
        UCC_CONFIG_PRINT_HIDDEN = 1 << 3,
    }

    /// Which threads call the library. It is thread-safe in every mode.
    #[repr(u32)]
    enum ucc_thread_mode_t {
        UCC_THREAD_SINGLE = 0,
        UCC_THREAD_FUNNELED = 1,
        UCC_THREAD_MULTIPLE = 2,
    }

    /// Calls never synchronise more than they must. Asking for UCC_SYNC_COLLECTIVES logs a warning.
    #[repr(u32)]
    enum ucc_coll_sync_type_t {
        UCC_NO_SYNC_COLLECTIVES = 0,
        UCC_SYNC_COLLECTIVES = 1,
    }

    #[repr(u64)]
    enum ucc_lib_params_field {
        UCC_LIB_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCC_LIB_PARAM_FIELD_COLL_TYPES = 1 << 1,
        UCC_LIB_PARAM_FIELD_REDUCTION_TYPES = 1 << 2,
        UCC_LIB_PARAM_FIELD_SYNC_TYPE = 1 << 3,
    }

    #[repr(u64)]
    enum ucc_lib_attr_field {
        UCC_LIB_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCC_LIB_ATTR_FIELD_COLL_TYPES = 1 << 1,
        UCC_LIB_ATTR_FIELD_REDUCTION_TYPES = 1 << 2,
        UCC_LIB_ATTR_FIELD_SYNC_TYPE = 1 << 3,
    }
}

/// What a client asks of the library. As in every struct, the mask names the fields that are set.
#[repr(C)]
pub struct ucc_lib_params_t {
    pub mask: u64,
    pub thread_mode: ucc_thread_mode_t,
    /// Bits of ucc_coll_type_t.
    pub coll_types: u64,
    /// One bit for each ucc_reduction_op_t.
    pub reduction_types: u64,
    pub sync_type: ucc_coll_sync_type_t,
}

/// What the library offers. As in all attributes, the caller's mask names the fields to fill.
#[repr(C)]
pub struct ucc_lib_attr_t {
    pub mask: u64,
    pub thread_mode: ucc_thread_mode_t,
    /// Bits of ucc_coll_type_t.
    pub coll_types: u64,
    /// One bit for each ucc_reduction_op_t.
    pub reduction_types: u64,
    pub sync_type: ucc_coll_sync_type_t,
}

c_enums! {
    /// Either kind of context serves any number of teams.
    #[repr(u32)]
    enum ucc_context_type_t {
        UCC_CONTEXT_EXCLUSIVE = 0,
        UCC_CONTEXT_SHARED = 1,
    }

    #[repr(u64)]
    enum ucc_context_params_field {
        UCC_CONTEXT_PARAM_FIELD_TYPE = 1 << 0,
        UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE = 1 << 1,
        UCC_CONTEXT_PARAM_FIELD_OOB = 1 << 2,
        UCC_CONTEXT_PARAM_FIELD_ID = 1 << 3,
        UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS = 1 << 4,
    }

    #[repr(u64)]
    enum ucc_context_attr_field {
        UCC_CONTEXT_ATTR_FIELD_TYPE = 1 << 0,
        UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE = 1 << 1,
        UCC_CONTEXT_ATTR_FIELD_CTX_ADDR = 1 << 2,
        UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN = 1 << 3,
        UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 1 << 4,
    }
}

/// The client's own allgather, over which ranks first find each other. One exchange runs at a
/// time, on the caller's thread, and only while a context or a team is being made.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_oob_coll_t {
    /// Starts to gather size bytes from each rank. Both buffers stay valid until req_free.
    pub allgather: Option<
        unsafe extern "C" fn(
            mine: *mut c_void,
            all: *mut c_void,
            size: usize,
            coll_info: *mut c_void,
            request: *mut *mut c_void,
        ) -> ucc_status_t,
    >,
    /// Returns UCC_INPROGRESS until the exchange has ended.
    pub req_test: Option<unsafe extern "C" fn(request: *mut c_void) -> ucc_status_t>,
    /// Is called once for each exchange.
    pub req_free: Option<unsafe extern "C" fn(request: *mut c_void) -> ucc_status_t>,
    pub coll_info: *mut c_void,
    /// The number of ranks.
    pub n_oob_eps: u32,
    /// This rank.
    pub oob_ep: u32,
}

pub type ucc_context_oob_coll_t = ucc_oob_coll_t;
pub type ucc_team_oob_coll_t = ucc_oob_coll_t;

/// A range of memory.
#[repr(C)]
pub struct ucc_mem_map_t {
    pub address: *mut c_void,
    pub len: usize,
}

/// Memory to register in advance. It is accepted and not needed.
#[repr(C)]
pub struct ucc_mem_map_params_t {
    pub segments: *mut ucc_mem_map_t,
    pub n_segments: u64,
}

/// How to make a context.
#[repr(C)]
pub struct ucc_context_params_t {
    pub mask: u64,
    pub r#type: ucc_context_type_t,
    pub sync_type: ucc_coll_sync_type_t,
    /// Without it, each team of more than one rank needs its own.
    pub oob: ucc_context_oob_coll_t,
    pub ctx_id: u64,
    pub mem_params: ucc_mem_map_params_t,
}

/// Facts about a context.
#[repr(C)]
pub struct ucc_context_attr_t {
    pub mask: u64,
    pub r#type: ucc_context_type_t,
    pub sync_type: ucc_coll_sync_type_t,
    /// Bytes that tell this context from every other.
    pub ctx_addr: ucc_context_addr_h,
    pub ctx_addr_len: ucc_context_addr_len_t,
    /// A size for clients that allocate a work buffer. The library never uses one.
    pub global_work_buffer_size: u64,
}

c_enums! {
    #[repr(u64)]
    enum ucc_team_params_field {
        UCC_TEAM_PARAM_FIELD_ORDERING = 1 << 0,
        UCC_TEAM_PARAM_FIELD_OUTSTANDING_COLLS = 1 << 1,
        UCC_TEAM_PARAM_FIELD_EP = 1 << 2,
        UCC_TEAM_PARAM_FIELD_EP_LIST = 1 << 3,
        UCC_TEAM_PARAM_FIELD_EP_RANGE = 1 << 4,
        UCC_TEAM_PARAM_FIELD_TEAM_SIZE = 1 << 5,
        UCC_TEAM_PARAM_FIELD_SYNC_TYPE = 1 << 6,
        UCC_TEAM_PARAM_FIELD_OOB = 1 << 7,
        UCC_TEAM_PARAM_FIELD_P2P_CONN = 1 << 8,
        UCC_TEAM_PARAM_FIELD_MEM_PARAMS = 1 << 9,
        UCC_TEAM_PARAM_FIELD_EP_MAP = 1 << 10,
        UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
        UCC_TEAM_PARAM_FIELD_FLAGS = 1 << 12,
    }

    #[repr(u64)]
    enum ucc_team_attr_field {
        UCC_TEAM_ATTR_FIELD_POST_ORDERING = 1 << 0,
        UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS = 1 << 1,
        UCC_TEAM_ATTR_FIELD_EP = 1 << 2,
        UCC_TEAM_ATTR_FIELD_EP_RANGE = 1 << 3,
        UCC_TEAM_ATTR_FIELD_SYNC_TYPE = 1 << 4,
        UCC_TEAM_ATTR_FIELD_MEM_PARAMS = 1 << 5,
        UCC_TEAM_ATTR_FIELD_SIZE = 1 << 6,
        UCC_TEAM_ATTR_FIELD_EPS = 1 << 7,
    }

    #[repr(u64)]
    enum ucc_team_flags {
        UCC_TEAM_FLAG_COLL_WORK_BUFFER = 1 << 0,
    }

    /// In every mode, calls match by tag or else by the order of init, and post in any order.
    #[repr(u32)]
    enum ucc_post_ordering_t {
        UCC_COLLECTIVE_POST_ORDERED = 0,
        UCC_COLLECTIVE_POST_UNORDERED = 1,
        UCC_COLLECTIVE_INIT_ORDERED = 2,
        UCC_COLLECTIVE_INIT_UNORDERED = 3,
        UCC_COLLECTIVE_INIT_AND_POST_ORDERED = 4,
        UCC_COLLECTIVE_INIT_AND_POST_UNORDERED = 5,
    }

    /// Whether a team's endpoints are its ranks, 0 to size - 1.
    #[repr(u32)]
    enum ucc_ep_range_type_t {
        UCC_COLLECTIVE_EP_RANGE_CONTIG = 0,
        UCC_COLLECTIVE_EP_RANGE_NONCONTIG = 1,
    }

    /// The forms of ucc_ep_map_t. In a full map, team and context ranks are equal.
    #[repr(u32)]
    enum ucc_ep_map_type_t {
        UCC_EP_MAP_FULL = 1,
        UCC_EP_MAP_STRIDED = 2,
        UCC_EP_MAP_ARRAY = 3,
        UCC_EP_MAP_CB = 4,
    }
}

/// A client's own connections. They are never used.
#[repr(C)]
pub struct ucc_team_p2p_conn_t {
    pub conn_info_lookup: Option<
        unsafe extern "C" fn(
            conn_ctx: *mut c_void,
            ep: u64,
            info: *mut *mut ucc_p2p_conn_t,
            request: *mut c_void,
        ) -> c_int,
    >,
    pub conn_info_release: Option<unsafe extern "C" fn(info: *mut ucc_p2p_conn_t) -> c_int>,
    pub conn_ctx: *mut c_void,
    pub req_test: Option<unsafe extern "C" fn(request: *mut c_void) -> ucc_status_t>,
    pub req_free: Option<unsafe extern "C" fn(request: *mut c_void) -> ucc_status_t>,
}

/// Team rank i is context rank start + i * stride.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_ep_map_strided {
    pub start: u64,
    pub stride: i64,
}

/// Team rank i is context rank map[i].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_ep_map_array {
    pub map: *mut c_void,
    /// 4 or 8.
    pub elem_size: usize,
}

/// Team rank i is context rank cb(i, cb_ctx).
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_ep_map_cb {
    pub cb: Option<unsafe extern "C" fn(ep: u64, cb_ctx: *mut c_void) -> u64>,
    pub cb_ctx: *mut c_void,
}

#[repr(C)]
pub union Anonymous {
    pub strided: ucc_ep_map_strided,
    pub array: ucc_ep_map_array,
    pub cb: ucc_ep_map_cb,
}

/// The ranks of a context that make up a team. It is read during ucc_team_create_post only.
#[repr(C)]
#[doc(alias = "struct ucc_ep_map_t")]
pub struct ucc_ep_map_t {
    pub r#type: ucc_ep_map_type_t,
    /// The number of ranks.
    pub ep_num: u64,
    pub rule: Anonymous,
}

/// How to make a team. Its members come from the first of these that is set: oob, ep_map, ep_list
/// with team_size, team_size. With none of them, it has all ranks of the context. Their sizes must
/// agree.
#[repr(C)]
pub struct ucc_team_params_t {
    pub mask: u64,
    pub flags: u64,
    pub ordering: ucc_post_ordering_t,
    pub outstanding_colls: u64,
    /// This rank's endpoint, which must be its rank in the team. With an oob it is read only if
    /// ep_range is contiguous.
    pub ep: u64,
    /// Each member's rank in the context.
    pub ep_list: *mut u64,
    pub ep_range: ucc_ep_range_type_t,
    pub team_size: u64,
    pub sync_type: ucc_coll_sync_type_t,
    pub oob: ucc_team_oob_coll_t,
    pub p2p_conn: ucc_team_p2p_conn_t,
    pub mem_params: ucc_mem_map_params_t,
    pub ep_map: ucc_ep_map_t,
    /// Tells apart teams that have the same members and no oob. It may be reused at once.
    pub id: u64,
}

/// Facts about a team.
#[repr(C)]
pub struct ucc_team_attr_t {
    pub mask: u64,
    pub ordering: ucc_post_ordering_t,
    pub outstanding_colls: u64,
    /// This rank's position in the team.
    pub ep: u64,
    pub ep_range: ucc_ep_range_type_t,
    pub sync_type: ucc_coll_sync_type_t,
    pub mem_params: ucc_mem_map_params_t,
    pub size: u32,
    /// The numbers 0 to size - 1, in memory that the team owns.
    pub eps: *mut u64,
}

c_enums! {
    #[repr(u32)]
    enum ucc_mem_map_mode_t {
        UCC_MEM_MAP_MODE_EXPORT = 0,
        UCC_MEM_MAP_MODE_IMPORT = 1,
        UCC_MEM_MAP_MODE_EXPORT_OFFLOAD = 2,
        UCC_MEM_MAP_MODE_IMPORT_OFFLOAD = 3,
        UCC_MEM_MAP_MODE_LAST = 4,
    }
}
