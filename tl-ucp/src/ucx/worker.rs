//! UCP's worker, with its endpoints and requests.
//!
//! Requests are polled, so the only callback is the one for a failed endpoint. An endpoint or a
//! request is a plain handle: it is used only with the worker that made it, and given back to it.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::task::Poll;

use ucc_base::{Error, ErrorKind, Result};
use ucc_proto::transport::MemoryRange;
use ucc_ucx_sys::*;

use super::failures::Failures;
use super::{Context, Status, check};

pub(crate) struct Worker {
    handle: ucp_worker_h,
    ucp: &'static Functions,
    failures: Arc<Failures>,
    context: Context,
}

pub(crate) struct Endpoint(ucp_ep_h);

#[must_use]
pub(crate) struct Request(NonNull<c_void>);

/// What is known about a buffer's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// UCX looks it up.
    Any,
}

impl Place {
    pub fn of(range: &MemoryRange) -> Self {
        if range.is_on_device { Self::Any } else { Self::Host }
    }

    fn params(self, flags: u32) -> ucp_request_param_t {
        let known = if self == Self::Host { UCP_OP_ATTR_FIELD_MEMORY_TYPE } else { 0 };
        let (op_attr_mask, memory_type) = (known | flags, UCS_MEMORY_TYPE_HOST);
        ucp_request_param_t { op_attr_mask, memory_type, ..Default::default() }
    }
}

/// `Ok(None)` is a call that has completed at once.
fn started(pointer: ucs_status_ptr_t) -> Result<Option<Request>, Status> {
    match pointer as isize {
        status if (UCS_ERR_LAST.into()..0).contains(&status) => Err(status as Status),
        _ => Ok(NonNull::new(pointer).map(Request)),
    }
}

#[inline]
fn outcome(status: Status) -> Poll<Result<(), Status>> {
    match status {
        UCS_INPROGRESS => Poll::Pending,
        UCS_OK => Poll::Ready(Ok(())),
        status => Poll::Ready(Err(status)),
    }
}

impl Worker {
    /// Makes a worker that threads may take turns at, and returns it with its address.
    pub fn new(context: Context) -> Result<(Self, Vec<u8>)> {
        let (library, ucp) = (context.library, &context.library.functions);
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the call writes one handle.
        let status = unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut handle) };
        check(library, status, "UCX cannot open its devices")?;
        let worker = Self { handle, ucp, failures: Arc::default(), context };

        let field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS;
        let mut attributes = ucp_worker_attr_t { field_mask, ..Default::default() };
        // SAFETY: the worker is live, and the call writes the fields that the mask names.
        let status = unsafe { (ucp.ucp_worker_query)(handle, &mut attributes) };
        check(library, status, "UCX has no address")?;
        let ucp_worker_attr_t { thread_mode, address, address_length, .. } = attributes;
        // SAFETY: the address is that long, until it is released.
        let copy = unsafe { std::slice::from_raw_parts(address.cast(), address_length) }.to_vec();
        // SAFETY: this is its last use.
        unsafe { (ucp.ucp_worker_release_address)(handle, address) };
        // The mode that was asked for is only a wish.
        if thread_mode == UCS_THREAD_MODE_SINGLE {
            let message = format!("{} lets only one thread call it", library.path.display());
            return Err(Error::new(ErrorKind::NotSupported, message));
        }
        Ok((worker, copy))
    }

    /// The error for an endpoint that has failed or could not be made.
    pub fn explain(&self, status: Status) -> Error {
        let cause = self.context.library.describe(status);
        if status == UCS_ERR_UNREACHABLE {
            let hint = "if it is running, check UCX_TLS, UCX_NET_DEVICES and UCC_NET_DEVICES";
            return Error::new(ErrorKind::PeerLost, format!("UCX cannot reach it; {hint}"));
        }
        Error::new(ErrorKind::PeerLost, format!("it has ended, or its link is down (UCX: {cause})"))
    }

    /// Says whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        // SAFETY: the worker is live.
        unsafe { (self.ucp.ucp_worker_progress)(self.handle) > 0 }
    }

    /// Starts to connect. UCX pairs each side's n-th endpoint with the other's n-th.
    ///
    /// # Safety
    /// `address` is what [`new`](Self::new) returned, in some process.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<Endpoint, Status> {
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: self.failures.handler(),
        };
        let mut endpoint = null_mut();
        // SAFETY: the caller's contract.
        match unsafe { (self.ucp.ucp_ep_create)(self.handle, &params, &mut endpoint) } {
            UCS_OK => Ok(Endpoint(endpoint)),
            status => Err(status),
        }
    }

    /// Whether an endpoint that is still open has failed.
    #[inline]
    pub fn has_failures(&self) -> bool {
        self.failures.has_any()
    }

    pub fn failure_of(&self, endpoint: &Endpoint) -> Option<Status> {
        self.failures.of(endpoint.0)
    }

    /// Closes at once, without the peer's help. The endpoint's requests fail in later progress.
    pub fn close(&self, endpoint: Endpoint) {
        let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE);
        let params = ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
        // SAFETY: the endpoint is live, and this is its last use.
        let closing = unsafe { (self.ucp.ucp_ep_close_nbx)(endpoint.0, &params) };
        if let Ok(Some(request)) = started(closing) {
            self.release(request);
        }
        self.failures.forget(endpoint.0);
    }

    /// Completes when the endpoint is connected and its transports have delivered what they hold.
    /// That leaves out a send that has not completed, since it may wait for its receiver.
    pub fn flush(&self, endpoint: &Endpoint) -> Result<Option<Request>, Status> {
        // SAFETY: the endpoint is live.
        started(unsafe { (self.ucp.ucp_ep_flush_nbx)(endpoint.0, &Default::default()) })
    }

    /// # Safety
    /// The bytes stay as they are until the request completes or the worker is dropped.
    #[inline]
    pub unsafe fn send(
        &self,
        endpoint: &Endpoint,
        tag: u64,
        (data, bytes, place): (*const u8, usize, Place),
    ) -> Result<Option<Request>, Status> {
        let params = place.params(0);
        // SAFETY: the caller's contract.
        started(unsafe {
            (self.ucp.ucp_tag_send_nbx)(endpoint.0, data.cast(), bytes, tag, &params)
        })
    }

    /// Receives a message whose tag has the bits of `mask` in common with `tag`. A longer message
    /// than `bytes` fails the request.
    ///
    /// # Safety
    /// The bytes are UCX's to write until the request completes or the worker is dropped.
    #[inline]
    pub unsafe fn receive(
        &self,
        (tag, mask): (u64, u64),
        (to, bytes, place): (*mut u8, usize, Place),
    ) -> Result<Request, Status> {
        // Some releases do not report the length of a receive that completes at once.
        let params = place.params(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        // SAFETY: the caller's contract.
        let pointer = unsafe {
            (self.ucp.ucp_tag_recv_nbx)(self.handle, to.cast(), bytes, tag, mask, &params)
        };
        started(pointer)?.ok_or(UCS_ERR_CANCELED)
    }

    /// Whether such a message has come and found no receive.
    #[inline]
    pub fn has_unexpected(&self, (tag, mask): (u64, u64)) -> bool {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live, and the message is left where it is.
        !unsafe { (self.ucp.ucp_tag_probe_nb)(self.handle, tag, mask, 0, &mut info) }.is_null()
    }

    #[inline]
    pub fn test(&self, request: &Request) -> Poll<Result<(), Status>> {
        // SAFETY: the request has not been released.
        outcome(unsafe { (self.ucp.ucp_request_check_status)(request.0.as_ptr()) })
    }

    /// Tests a receive, and gives its message's tag and length.
    #[inline]
    pub fn test_receive(&self, request: &Request) -> Poll<Result<(u64, usize), Status>> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the request has not been released.
        let status = unsafe { (self.ucp.ucp_tag_recv_request_test)(request.0.as_ptr(), &mut info) };
        outcome(status).map_ok(|()| (info.sender_tag, info.length))
    }

    /// Ends a receive that no message has matched. It does nothing to any other request.
    pub fn cancel(&self, request: &Request) {
        // SAFETY: the request has not been released.
        unsafe { (self.ucp.ucp_request_cancel)(self.handle, request.0.as_ptr()) };
    }

    /// Gives a request back. One that has not completed goes on.
    #[inline]
    pub fn release(&self, request: Request) {
        // SAFETY: this is its last use.
        unsafe { (self.ucp.ucp_request_free)(request.0.as_ptr()) };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: its handles are of no use without it.
        unsafe { (self.ucp.ucp_worker_destroy)(self.handle) };
    }
}
