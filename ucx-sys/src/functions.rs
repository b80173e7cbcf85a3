//! UCP's functions. `ucp.h` documents them.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::os::unix::Library;

use crate::types::*;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of a loaded library.
        #[allow(missing_docs)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// Fails with the name of a missing function.
            ///
            /// # Safety
            /// The library is UCP, and stays loaded.
            pub(crate) unsafe fn find(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the caller's contract, and the type is the header's.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                })
            }
        }
    };
}

functions! {
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    fn ucs_status_string(ucs_status_t) -> *const c_char;
    fn ucp_config_read(*const c_char, *const c_char, *mut ucp_config_h) -> ucs_status_t;
    fn ucp_config_modify(ucp_config_h, *const c_char, *const c_char) -> ucs_status_t;
    fn ucp_config_release(ucp_config_h);
    fn ucp_init_version(c_uint, c_uint, *const ucp_params_t, ucp_config_h, *mut ucp_context_h)
        -> ucs_status_t;
    fn ucp_context_query(ucp_context_h, *mut ucp_context_attr_t) -> ucs_status_t;
    fn ucp_context_print_info(ucp_context_h, *mut libc::FILE);
    fn ucp_cleanup(ucp_context_h);
    fn ucp_worker_create(ucp_context_h, *const ucp_worker_params_t, *mut ucp_worker_h)
        -> ucs_status_t;
    fn ucp_worker_query(ucp_worker_h, *mut ucp_worker_attr_t) -> ucs_status_t;
    fn ucp_worker_release_address(ucp_worker_h, *mut c_void);
    fn ucp_worker_set_am_recv_handler(ucp_worker_h, *const ucp_am_handler_param_t) -> ucs_status_t;
    fn ucp_worker_progress(ucp_worker_h) -> c_uint;
    fn ucp_worker_destroy(ucp_worker_h);
    fn ucp_ep_create(ucp_worker_h, *const ucp_ep_params_t, *mut ucp_ep_h) -> ucs_status_t;
    fn ucp_ep_flush_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_close_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_am_send_nbx(
        ucp_ep_h, c_uint, *const c_void, usize, *const c_void, usize, *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_tag_send_nbx(ucp_ep_h, *const c_void, usize, ucp_tag_t, *const ucp_request_param_t)
        -> ucs_status_ptr_t;
    fn ucp_tag_recv_nbx(
        ucp_worker_h, *mut c_void, usize, ucp_tag_t, ucp_tag_t, *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_tag_probe_nb(ucp_worker_h, ucp_tag_t, ucp_tag_t, c_int, *mut ucp_tag_recv_info_t)
        -> ucp_tag_message_h;
    fn ucp_tag_recv_request_test(*mut c_void, *mut ucp_tag_recv_info_t) -> ucs_status_t;
    fn ucp_request_check_status(*mut c_void) -> ucs_status_t;
    fn ucp_request_cancel(ucp_worker_h, *mut c_void);
    fn ucp_request_free(*mut c_void);
}
