//! UCP's types and constants. `ucp.h` documents them.
#![allow(non_camel_case_types, missing_docs)]

use std::ffi::{c_int, c_uint, c_void};

pub type ucs_status_t = i8;
/// Null for success, a small negative status, or else a request.
pub type ucs_status_ptr_t = *mut c_void;
pub type ucp_tag_t = u64;
pub type ucp_config_h = *mut c_void;
pub type ucp_context_h = *mut c_void;
pub type ucp_worker_h = *mut c_void;
pub type ucp_ep_h = *mut c_void;
pub type ucp_tag_message_h = *mut c_void;
pub type ucp_err_handler_cb_t = unsafe extern "C" fn(*mut c_void, ucp_ep_h, ucs_status_t);
pub type ucp_am_recv_callback_t = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

macro_rules! declare {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, each with the value that it must have for these declarations to hold.
        #[doc(hidden)]
        pub fn assumptions() -> Vec<(String, i64)> {
            let mut all = vec![$((stringify!($constant).to_owned(), $constant as i64)),*];
            $($(
                let (name, field) = (stringify!($name), stringify!($field));
                let offset = std::mem::offset_of!($name, $field);
                all.push((format!("offsetof({name}, {field})"), offset as i64));
                all.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$type>() as i64));
            )*)*
            all
        }
    };
}

declare! {
    const UCS_OK: ucs_status_t = 0;
    const UCS_INPROGRESS: ucs_status_t = 1;
    const UCS_ERR_UNREACHABLE: ucs_status_t = -6;
    const UCS_ERR_CANCELED: ucs_status_t = -16;
    const UCS_ERR_LAST: ucs_status_t = -100;
    const UCS_THREAD_MODE_SINGLE: c_uint = 0;
    const UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    const UCS_MEMORY_TYPE_HOST: c_uint = 0;
    const UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    const UCP_PARAM_FIELD_FEATURES: u64 = 1;
    const UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
    const UCP_PARAM_FIELD_ESTIMATED_NUM_PPN: u64 = 1 << 7;
    const UCP_FEATURE_TAG: u64 = 1;
    const UCP_FEATURE_AM: u64 = 1 << 6;
    const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    const UCP_WORKER_ATTR_FIELD_THREAD_MODE: u64 = 1;
    const UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
    const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    const UCP_ERR_HANDLING_MODE_NONE: c_uint = 0;
    const UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    const UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17;
    const UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18;
    const UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    const UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    const UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    const UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    const UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    const UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;

    struct ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: *mut c_void,
        request_cleanup: *mut c_void,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
    }
    struct ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
    }
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
    }
    struct ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut c_void,
        address_length: usize,
    }
    struct ucp_err_handler_t {
        cb: Option<ucp_err_handler_cb_t>,
        arg: *mut c_void,
    }
    struct ucp_ep_params_t {
        field_mask: u64,
        address: *const c_void,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
    }
    struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: *mut c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
    }
    struct ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void,
    }
    struct ucp_am_recv_param_t {
        recv_attr: u64,
    }
    struct ucp_tag_recv_info_t {
        sender_tag: ucp_tag_t,
        length: usize,
    }
}
