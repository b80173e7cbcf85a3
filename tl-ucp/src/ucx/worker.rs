//! UCP's worker, with its endpoints and requests.
//!
//! Requests are polled, so the only callback is the one for a failed endpoint. An endpoint or a
//! request is a plain handle: it is used only with the worker that made it, and given back to it.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
use std::task::Poll;

use ucc_core::{Error, ErrorKind, Result};
use ucc_ucx_sys::*;

use super::Context;

/// A failure as UCX reports it.
pub(crate) type Status = ucs_status_t;

type Failures = RefCell<Vec<(ucp_ep_h, Status)>>;

pub(crate) struct Worker {
    handle: ucp_worker_h,
    ucp: &'static Functions,
    failures: Rc<Failures>,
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
    fn params(self, flags: u32) -> ucp_request_param_t {
        let known = if self == Self::Host { UCP_OP_ATTR_FIELD_MEMORY_TYPE } else { 0 };
        let (op_attr_mask, memory_type) = (known | flags, UCS_MEMORY_TYPE_HOST);
        ucp_request_param_t { op_attr_mask, memory_type, ..Default::default() }
    }
}

unsafe extern "C" fn note_failure(failures: *mut c_void, endpoint: ucp_ep_h, status: Status) {
    // SAFETY: the list outlives the worker, and UCX calls back only from within calls to it.
    unsafe { &*failures.cast::<Failures>() }.borrow_mut().push((endpoint, status));
}

/// `Ok(None)` is a call that has completed at once.
fn started(pointer: ucs_status_ptr_t) -> Result<Option<Request>, Status> {
    match pointer as isize {
        status if (UCS_ERR_LAST.into()..0).contains(&status) => Err(status as Status),
        _ => Ok(NonNull::new(pointer).map(Request)),
    }
}

impl Worker {
    pub fn new(context: Context) -> Result<Self> {
        let ucp = &context.library.functions;
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the call writes one handle.
        match unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut handle) } {
            UCS_OK => Ok(Self { handle, ucp, failures: Rc::default(), context }),
            status => {
                let cause = context.library.describe(status);
                Err(Error::new(
                    ErrorKind::Transport,
                    format!("UCX cannot open its devices: {cause}"),
                ))
            }
        }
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

    pub fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut length) = (null_mut(), 0);
        // SAFETY: on success the address is that long, until it is released.
        unsafe {
            let status = (self.ucp.ucp_worker_get_address)(self.handle, &mut address, &mut length);
            if status != UCS_OK {
                let cause = self.context.library.describe(status);
                return Err(Error::new(
                    ErrorKind::Transport,
                    format!("UCX has no address: {cause}"),
                ));
            }
            let copy = std::slice::from_raw_parts(address.cast::<u8>(), length).to_vec();
            (self.ucp.ucp_worker_release_address)(self.handle, address);
            Ok(copy)
        }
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
    /// `address` is what a worker's [`address`](Self::address) returned.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<Endpoint, Status> {
        let arg = Rc::as_ptr(&self.failures).cast_mut().cast();
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(note_failure), arg },
            ..Default::default()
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
        !self.failures.borrow().is_empty()
    }

    pub fn failure_of(&self, endpoint: &Endpoint) -> Option<Status> {
        self.failures.borrow().iter().find(|(failed, _)| *failed == endpoint.0).map(|entry| entry.1)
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
        self.failures.borrow_mut().retain(|(failed, _)| *failed != endpoint.0);
    }

    /// Completes when all that was sent has reached the peer.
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
        match unsafe { (self.ucp.ucp_request_check_status)(request.0.as_ptr()) } {
            UCS_INPROGRESS => Poll::Pending,
            UCS_OK => Poll::Ready(Ok(())),
            status => Poll::Ready(Err(status)),
        }
    }

    /// Tests a receive, and gives its message's tag and length.
    #[inline]
    pub fn test_receive(&self, request: &Request) -> Poll<Result<(u64, usize), Status>> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the request has not been released.
        match unsafe { (self.ucp.ucp_tag_recv_request_test)(request.0.as_ptr(), &mut info) } {
            UCS_INPROGRESS => Poll::Pending,
            UCS_OK => Poll::Ready(Ok((info.sender_tag, info.length))),
            status => Poll::Ready(Err(status)),
        }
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
