//! Collectives, their requests, and execution engines.

use std::ffi::c_void;

use super::*;

c_enums! {
    /// The collectives.
    #[repr(u32)]
    enum ucc_coll_type_t {
        UCC_COLL_TYPE_ALLGATHER = 1 << 0,
        UCC_COLL_TYPE_ALLGATHERV = 1 << 1,
        UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
        UCC_COLL_TYPE_ALLTOALL = 1 << 3,
        UCC_COLL_TYPE_ALLTOALLV = 1 << 4,
        UCC_COLL_TYPE_BARRIER = 1 << 5,
        UCC_COLL_TYPE_BCAST = 1 << 6,
        UCC_COLL_TYPE_FANIN = 1 << 7,
        UCC_COLL_TYPE_FANOUT = 1 << 8,
        UCC_COLL_TYPE_GATHER = 1 << 9,
        UCC_COLL_TYPE_GATHERV = 1 << 10,
        UCC_COLL_TYPE_REDUCE = 1 << 11,
        UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
        UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
        UCC_COLL_TYPE_SCATTER = 1 << 14,
        UCC_COLL_TYPE_SCATTERV = 1 << 15,
        UCC_COLL_TYPE_LAST = UCC_COLL_TYPE_SCATTERV + 1,
    }

    /// Where a buffer lives. ROCm memory is refused.
    #[repr(u32)]
    enum ucc_memory_type_t {
        UCC_MEMORY_TYPE_HOST = 0,
        UCC_MEMORY_TYPE_CUDA = 1,
        UCC_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCC_MEMORY_TYPE_ROCM = 3,
        UCC_MEMORY_TYPE_ROCM_MANAGED = 4,
        UCC_MEMORY_TYPE_LAST = 5,
        /// The library finds out.
        UCC_MEMORY_TYPE_UNKNOWN = UCC_MEMORY_TYPE_LAST,
    }

    /// How a reduction combines elements. MAXLOC and MINLOC are refused.
    #[repr(u32)]
    enum ucc_reduction_op_t {
        UCC_OP_SUM = 0,
        UCC_OP_PROD = 1,
        UCC_OP_MAX = 2,
        UCC_OP_MIN = 3,
        UCC_OP_LAND = 4,
        UCC_OP_LOR = 5,
        UCC_OP_LXOR = 6,
        UCC_OP_BAND = 7,
        UCC_OP_BOR = 8,
        UCC_OP_BXOR = 9,
        UCC_OP_MAXLOC = 10,
        UCC_OP_MINLOC = 11,
        UCC_OP_AVG = 12,
        UCC_OP_LAST = 13,
    }

    /// A call's flags. Those without a comment have no effect.
    #[repr(u64)]
    enum ucc_coll_args_flags_t {
        /// dst holds the input too, and src is not read. At a scatter's root, dst is not read.
        UCC_COLL_ARGS_FLAG_IN_PLACE = 1 << 0,
        /// The request will be posted many times. Here, any request may be.
        UCC_COLL_ARGS_FLAG_PERSISTENT = 1 << 1,
        /// Each of counts has 64 bits, not 32.
        UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
        /// Each of displacements has 64 bits, not 32.
        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
        UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER = 1 << 4,
        UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER = 1 << 5,
        /// timeout is set.
        UCC_COLL_ARGS_FLAG_TIMEOUT = 1 << 6,
        /// With a work buffer and the rule alltoallv:@onesided, displacement i of an alltoallv's dst
        /// is where this rank's block lands in the dst of rank i.
        UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS = 1 << 7,
        UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL = 1 << 8,
        UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL = 1 << 9,
    }

    /// More flags, which never change a result.
    #[repr(u64)]
    enum ucc_coll_args_hints_t {
        UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_CPU = 1 << 24,
        UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_GPU = 1 << 25,
        /// The caller only polls until the end.
        UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY = 1 << 26,
        UCC_COLL_ARGS_HINT_CONTIG_SRC_BUFFER = UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER,
        UCC_COLL_ARGS_HINT_CONTIG_DST_BUFFER = UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER,
    }

    /// Either way, an error at run time fails the team on every rank.
    #[repr(u32)]
    enum ucc_error_type_t {
        UCC_ERR_TYPE_LOCAL = 0,
        UCC_ERR_TYPE_GLOBAL = 1,
    }

    #[repr(u64)]
    enum ucc_coll_args_field {
        UCC_COLL_ARGS_FIELD_FLAGS = 1 << 0,
        UCC_COLL_ARGS_FIELD_TAG = 1 << 1,
        UCC_COLL_ARGS_FIELD_CB = 1 << 2,
        UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER = 1 << 3,
        UCC_COLL_ARGS_FIELD_ACTIVE_SET = 1 << 4,
        UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH = 1 << 5,
        UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH = 1 << 6,
    }
}

/// The public start of a request.
#[repr(C)]
pub struct ucc_coll_req_t {
    pub status: ucc_status_t,
}

/// A collective that is ready, running or done.
pub type ucc_coll_req_h = *mut ucc_coll_req_t;

/// Is called once for each successful post, after the status is set, perhaps inside the post. It
/// may finalize the request or post it again.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_coll_callback_t {
    pub cb: Option<unsafe extern "C" fn(data: *mut c_void, status: ucc_status_t)>,
    pub data: *mut c_void,
}

/// A buffer with one count.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_coll_buffer_info_t {
    pub buffer: *mut c_void,
    /// The elements of all its blocks together.
    pub count: ucc_count_t,
    pub datatype: ucc_datatype_t,
    pub mem_type: ucc_memory_type_t,
}

/// A buffer with a block for each rank. Both arrays are copied at init, and hold 32-bit numbers
/// unless a flag says otherwise.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_coll_buffer_info_v_t {
    /// It may be NULL if the displacements are addresses.
    pub buffer: *mut c_void,
    pub counts: *mut ucc_count_t,
    /// reduce_scatterv does not read them.
    pub displacements: *mut ucc_aint_t,
    pub datatype: ucc_datatype_t,
    pub mem_type: ucc_memory_type_t,
}

/// One side of a call. info_v is for both sides of alltoallv, the source of scatterv, and the
/// destination of allgatherv, gatherv and reduce_scatterv.
#[repr(C)]
pub union ucc_coll_side_t {
    pub info: ucc_coll_buffer_info_t,
    pub info_v: ucc_coll_buffer_info_v_t,
}

/// The team ranks start + i * stride, for i below size, which alone call a bcast. With two of
/// them it is a send and a receive. Those with equal tags match in the order of posting.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucc_active_set_t {
    pub start: u64,
    pub stride: i64,
    pub size: u64,
}

/// Handles of mapped memory. They are never read.
#[repr(C)]
pub union ucc_coll_memh_t {
    pub local_memh: ucc_mem_map_mem_h,
    pub global_memh: *mut ucc_mem_map_mem_h,
}

/// One rank's arguments for a collective. A field that the rank does not use is never read.
#[repr(C)]
pub struct ucc_coll_args_t {
    pub mask: u64,
    pub coll_type: ucc_coll_type_t,
    /// The input, and a bcast's only buffer.
    pub src: ucc_coll_side_t,
    /// The output.
    pub dst: ucc_coll_side_t,
    pub op: ucc_reduction_op_t,
    /// Bits of ucc_coll_args_flags_t and ucc_coll_args_hints_t.
    pub flags: u64,
    /// A rank of the team, also with an active set.
    pub root: u64,
    pub error_type: ucc_error_type_t,
    /// Matches the call with its peers by this number, not by the order of the team's calls.
    pub tag: ucc_coll_id_t,
    pub global_work_buffer: *mut c_void,
    pub cb: ucc_coll_callback_t,
    /// The seconds after each post at which the call fails with UCC_ERR_TIMED_OUT. On a CPU thread's
    /// engine they count from the event.
    pub timeout: f64,
    pub active_set: ucc_active_set_t,
    pub src_memh: ucc_coll_memh_t,
    pub dst_memh: ucc_coll_memh_t,
}

c_enums! {
    /// What an event tells. Those without a comment are never sent.
    #[repr(u32)]
    enum ucc_event_type_t {
        /// From the library: a triggered collective has been posted.
        UCC_EVENT_COLLECTIVE_POST = 1 << 0,
        UCC_EVENT_COLLECTIVE_COMPLETE = 1 << 1,
        /// From the caller: a collective's input is ready.
        UCC_EVENT_COMPUTE_COMPLETE = 1 << 2,
        UCC_EVENT_OVERFLOW = 1 << 3,
    }

    /// The kinds of execution engine. ROCm streams are refused.
    #[repr(u32)]
    enum ucc_ee_type_t {
        UCC_EE_FIRST = 0,
        UCC_EE_CUDA_STREAM = 0,
        UCC_EE_CPU_THREAD = 1,
        UCC_EE_ROCM_STREAM = 2,
        UCC_EE_LAST = 3,
        UCC_EE_UNKNOWN = UCC_EE_LAST,
    }
}

/// An event of an execution engine.
#[repr(C)]
#[doc(alias = "struct ucc_event")]
pub struct ucc_ev_t {
    pub ev_type: ucc_event_type_t,
    pub ev_context: *mut c_void,
    pub ev_context_size: usize,
    /// The request that it is about.
    pub req: ucc_coll_req_h,
}

/// How to make an execution engine.
#[repr(C)]
pub struct ucc_ee_params_t {
    pub ee_type: ucc_ee_type_t,
    /// For a CUDA stream, the cudaStream_t itself.
    pub ee_context: *mut c_void,
    pub ee_context_size: usize,
}
