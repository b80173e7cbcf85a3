//! The part of `ucc.h` that a benchmark needs. What it never sets is padding of the same size.

use std::ffi::{c_char, c_int, c_void};

use crate::loader;

/// `ucc_status_t`. Errors are negative.
pub type Status = c_int;
pub const OK: Status = 0;
pub const IN_PROGRESS: Status = 1;
pub const NOT_SUPPORTED: Status = -1;
pub const NO_MESSAGE: Status = -6;

/// A library, configuration, context or team.
pub type Handle = *mut c_void;
/// `ucc_coll_req_h`, which points at the request's status.
pub type Request = *mut Status;

/// The oldest interface, so that no release warns of a newer client.
pub const API_VERSION: [u32; 2] = [1, 0];

/// `ucc_lib_params_t`. Thread mode 0 is `UCC_THREAD_SINGLE`.
#[repr(C)]
pub struct LibParams {
    pub mask: u64,
    pub unused: [u64; 4],
}
pub const LIB_THREAD_MODE: u64 = 1;

/// `ucc_oob_coll_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Oob {
    pub allgather: unsafe extern "C" fn(*mut u8, *mut u8, usize, Handle, *mut Handle) -> Status,
    pub test: unsafe extern "C" fn(Handle) -> Status,
    pub free: unsafe extern "C" fn(Handle) -> Status,
    pub info: Handle,
    pub size: u32,
    pub rank: u32,
}

/// `ucc_context_params_t`.
#[repr(C)]
pub struct ContextParams {
    pub mask: u64,
    pub before: u64,
    pub oob: Oob,
    pub after: [u64; 3],
}
pub const CONTEXT_OOB: u64 = 1 << 2;

/// `ucc_team_params_t`. `between` starts with `ep_list` and `ep_range`, whose 0 is contiguous.
#[repr(C)]
pub struct TeamParams {
    pub mask: u64,
    pub before: [u64; 3],
    pub rank: u64,
    pub between: [u64; 4],
    pub oob: Oob,
    pub after: [u64; 12],
}
pub const TEAM_RANK_RANGE_AND_OOB: u64 = 1 << 2 | 1 << 4 | 1 << 7;

/// The union of `ucc_coll_buffer_info_t` and `ucc_coll_buffer_info_v_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Buffer {
    pub even: Even,
    pub blocks: Blocks,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Even {
    pub address: *mut u8,
    pub count: u64,
    pub datatype: u64,
    pub memory: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Blocks {
    pub address: *mut u8,
    pub counts: *const c_int,
    pub displacements: *const c_int,
    pub datatype: u64,
    pub memory: u32,
}

/// `ucc_coll_args_t`.
#[repr(C)]
pub struct Args {
    pub mask: u64,
    pub collective: u32,
    pub src: Buffer,
    pub dst: Buffer,
    pub op: u32,
    pub flags: u64,
    pub root: u64,
    pub after: [u64; 10],
}
pub const ARGS_FLAGS: u64 = 1;
pub const IN_PLACE: u64 = 1;
pub const PERSISTENT: u64 = 2;

loader::functions! {
    ucc_init_version(u32, u32, &LibParams, Handle, &mut Handle) -> Status;
    ucc_lib_config_read(*const c_char, *const c_char, &mut Handle) -> Status;
    ucc_lib_config_release(Handle);
    ucc_finalize(Handle) -> Status;
    ucc_context_config_read(Handle, *const c_char, &mut Handle) -> Status;
    ucc_context_config_release(Handle);
    ucc_context_create(Handle, &ContextParams, Handle, &mut Handle) -> Status;
    ucc_context_progress(Handle) -> Status;
    ucc_context_destroy(Handle) -> Status;
    ucc_team_create_post(&Handle, u32, &TeamParams, &mut Handle) -> Status;
    ucc_team_create_test(Handle) -> Status;
    ucc_team_destroy(Handle) -> Status;
    ucc_collective_init(&mut Args, &mut Request, Handle) -> Status;
    ucc_collective_post(Request) -> Status;
    ucc_collective_finalize(Request) -> Status;
    ucc_status_string(Status) -> *const c_char;
}
