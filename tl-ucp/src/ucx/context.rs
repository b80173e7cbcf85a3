//! UCP's context: the devices and transports that its configuration allows.

use std::ffi::{CStr, CString};
use std::fmt;
use std::ptr::{null, null_mut};

use ucc_base::{Error, ErrorKind, Result};
use ucc_ucx_sys::*;

pub(crate) struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: ucp_context_h,
}

/// By these UCX chooses between transports that need more or less memory for each peer.
#[derive(Clone, Copy)]
pub(crate) struct JobSize {
    pub ranks: usize,
    pub per_node: usize,
}

impl Context {
    /// Reads UCX's own settings, and overrides them with `options`.
    pub fn new(
        library: &'static Library,
        options: &[(String, String)],
        size: JobSize,
    ) -> Result<Self> {
        let ucp = &library.functions;
        let check = |status, what: &str| super::check(library, status, what);
        let mut config = null_mut();
        // SAFETY: the call writes one handle.
        let status = unsafe { (ucp.ucp_config_read)(null(), null(), &mut config) };
        check(status, "UCX refuses one of its UCX_* settings")?;
        let modified = options.iter().try_for_each(|(name, value)| {
            let refusal = format!("UCX refuses {name}={}", value.escape_debug());
            let [Ok(key), Ok(text)] = [name, value].map(|text| CString::new(&**text)) else {
                return Err(Error::new(ErrorKind::Config, refusal));
            };
            // SAFETY: the configuration is live, and UCX copies the strings.
            let status = unsafe { (ucp.ucp_config_modify)(config, key.as_ptr(), text.as_ptr()) };
            check(status, &refusal)
        });
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES
                | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN,
            features: UCP_FEATURE_TAG | UCP_FEATURE_AM,
            estimated_num_eps: size.ranks,
            estimated_num_ppn: size.per_node,
            ..Default::default()
        };
        let mut handle = null_mut();
        let [major, minor] = OLDEST_VERSION;
        let started = modified.and_then(|()| {
            // SAFETY: the configuration is live, and the call writes one handle.
            let status =
                unsafe { (ucp.ucp_init_version)(major, minor, &params, config, &mut handle) };
            check(status, "UCX cannot start (check UCX_TLS, UCX_NET_DEVICES and UCC_NET_DEVICES)")
        });
        // SAFETY: this is its last use.
        unsafe { (ucp.ucp_config_release)(config) };
        started.map(|()| Self { library, handle })
    }

    /// Major, minor and release.
    pub fn version(&self) -> [u32; 3] {
        self.library.version
    }

    /// Whether UCX can send from CUDA memory and receive into it.
    pub fn is_cuda_aware(&self) -> bool {
        let field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
        let mut attributes = ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live, and the call writes the field that the mask names.
        let status =
            unsafe { (self.library.functions.ucp_context_query)(self.handle, &mut attributes) };
        status == UCS_OK && attributes.memory_types & 1 << UCS_MEMORY_TYPE_CUDA != 0
    }

    /// Each transport with its device, such as `tcp/eth0`. UCP tells them only in print.
    pub fn resources(&self) -> Vec<String> {
        let (mut text, mut length) = (null_mut(), 0);
        // SAFETY: once the stream is closed, `text` is a C string that is ours to free.
        let report = unsafe {
            let stream = libc::open_memstream(&mut text, &mut length);
            if stream.is_null() {
                return Vec::new();
            }
            (self.library.functions.ucp_context_print_info)(self.handle, stream);
            libc::fclose(stream);
            let report = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            report
        };
        let lines = report.lines().filter(|line| line.contains(" resource "));
        lines.filter_map(|line| line.split_whitespace().last().map(str::to_owned)).collect()
    }
}

impl fmt::Display for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([major, minor, release], path) = (self.library.version, self.library.path.display());
        let cuda = if self.is_cuda_aware() { "CUDA-aware" } else { "not CUDA-aware" };
        let resources = self.resources().join(" ");
        write!(formatter, "UCX {major}.{minor}.{release} ({path}), {cuda}, with {resources}")
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a worker owns its context, so none is left.
        unsafe { (self.library.functions.ucp_cleanup)(self.handle) };
    }
}
