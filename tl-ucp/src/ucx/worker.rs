//! UCP's worker, with its endpoints and requests.
//!
//! Requests are polled, so the only callbacks are for active messages and failed endpoints. An
//! endpoint or a request is a plain handle: it is used only with the worker that made it, and given
//! back to it.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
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
    /// Points to a `&mut Receiver` during [`progress`](Self::progress).
    receiver: Rc<Cell<*mut c_void>>,
    has_peer_failure: bool,
    context: Context,
}

pub(crate) struct Endpoint(ucp_ep_h);

#[must_use]
pub(crate) struct Request(NonNull<c_void>);

/// Takes the header and the payload of an active message.
pub(crate) type Receiver<'a> = dyn FnMut(&[u8], &[u8]) + 'a;

/// The one kind of active message.
const MESSAGE_ID: u32 = 0;

/// UCX looks up what is not known to be host memory.
#[inline(always)]
fn request_params(is_on_device: bool, attributes: u32, flags: u32) -> ucp_request_param_t {
    let known = if is_on_device { 0 } else { UCP_OP_ATTR_FIELD_MEMORY_TYPE };
    ucp_request_param_t {
        op_attr_mask: known | attributes | UCP_OP_ATTR_FIELD_FLAGS,
        flags,
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

/// The tag and mask that match one tag, or any.
fn matching(tag: Option<u64>) -> (u64, u64) {
    tag.map_or((0, 0), |tag| (tag, u64::MAX))
}

unsafe extern "C" fn on_message(
    slot: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    payload: *mut c_void,
    payload_bytes: usize,
    params: *const ucp_am_recv_param_t,
) -> Status {
    // SAFETY: the slot outlives its worker, and holds a receiver only while that is borrowed. UCX
    // vouches for the rest, unless the payload is yet to be fetched, as none of this library's is.
    unsafe {
        let bytes = |start: *const c_void, length| match length {
            0 => &[][..],
            _ => std::slice::from_raw_parts(start.cast(), length),
        };
        let receiver = (*slot.cast::<Cell<*mut c_void>>()).get().cast::<&mut Receiver>();
        if !receiver.is_null() && (*params).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 {
            (*receiver)(bytes(header, header_bytes), bytes(payload, payload_bytes));
        }
    }
    UCS_OK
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
    pub fn new(context: Context, has_peer_failure: bool) -> Result<(Self, Vec<u8>)> {
        let (library, ucp) = (context.library, &context.library.functions);
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the call writes one handle.
        let status = unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut handle) };
        check(library, status, "UCX cannot open its devices")?;
        let (failures, receiver) = (Arc::default(), Rc::new(Cell::new(null_mut())));
        let worker = Self { handle, ucp, failures, receiver, has_peer_failure, context };

        let handler = ucp_am_handler_param_t {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: Rc::as_ptr(&worker.receiver).cast_mut().cast(),
        };
        // SAFETY: the worker is live, and the argument lives as long.
        let status = unsafe { (ucp.ucp_worker_set_am_recv_handler)(handle, &handler) };
        check(library, status, "UCX has no active messages")?;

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

    /// Gives the active messages that have come to `receiver`. Says whether anything happened.
    #[inline]
    pub fn progress(&self, mut receiver: &mut Receiver) -> bool {
        self.receiver.set((&raw mut receiver).cast());
        // SAFETY: the worker is live.
        let moved = unsafe { (self.ucp.ucp_worker_progress)(self.handle) > 0 };
        self.receiver.set(null_mut());
        moved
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
            err_mode: match self.has_peer_failure {
                true => UCP_ERR_HANDLING_MODE_PEER,
                false => UCP_ERR_HANDLING_MODE_NONE,
            },
            err_handler: self.failures.handler(),
        };
        let mut endpoint = null_mut();
        // SAFETY: the caller's contract.
        match unsafe { (self.ucp.ucp_ep_create)(self.handle, &params, &mut endpoint) } {
            UCS_OK => Ok(Endpoint(endpoint)),
            status => Err(status),
        }
    }

    /// Whether an endpoint has failed since this was last asked.
    #[inline]
    pub fn has_new_failures(&self) -> bool {
        self.failures.take_news()
    }

    pub fn failure_of(&self, endpoint: &Endpoint) -> Option<Status> {
        self.failures.of(endpoint.0)
    }

    /// Whether [`close`](Self::close) has an effect.
    pub fn can_close(&self) -> bool {
        self.has_peer_failure
    }

    /// Closes at once, without the peer's help. The endpoint's requests fail in later progress.
    /// Only peer-failure mode can do that. Without it, the endpoint stays until the worker goes.
    pub fn close(&self, endpoint: Endpoint) {
        if self.has_peer_failure {
            let params = request_params(false, 0, UCP_EP_CLOSE_FLAG_FORCE);
            // SAFETY: the endpoint is live, and this is its last use.
            let closing = unsafe { (self.ucp.ucp_ep_close_nbx)(endpoint.0, &params) };
            started(closing).into_iter().flatten().for_each(|request| self.release(request));
        }
        self.failures.forget(endpoint.0);
    }

    /// Completes when the endpoint is connected and its transports have delivered what they hold.
    /// That leaves out a send that has not completed, since it may wait for its receiver.
    pub fn flush(&self, endpoint: &Endpoint) -> Result<Option<Request>, Status> {
        // SAFETY: the endpoint is live.
        started(unsafe { (self.ucp.ucp_ep_flush_nbx)(endpoint.0, &Default::default()) })
    }

    /// Sends an active message if UCX can be done with its bytes at once. If not, nothing happens.
    #[inline]
    pub fn try_send(&self, endpoint: &Endpoint, header: &[u8], payload: &[u8]) -> bool {
        // SAFETY: with this flag there is no request.
        let sent =
            unsafe { self.send_as(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, endpoint, header, payload) };
        sent.is_null()
    }

    /// Sends an active message.
    ///
    /// # Safety
    /// The bytes stay as they are until the request completes or the worker is dropped.
    #[inline]
    pub unsafe fn send(
        &self,
        endpoint: &Endpoint,
        header: &[u8],
        payload: &[u8],
    ) -> Result<Option<Request>, Status> {
        // SAFETY: the caller's contract.
        started(unsafe { self.send_as(UCP_OP_ATTR_FLAG_FAST_CMPL, endpoint, header, payload) })
    }

    #[inline(always)]
    unsafe fn send_as(
        &self,
        attribute: u32,
        endpoint: &Endpoint,
        header: &[u8],
        payload: &[u8],
    ) -> ucs_status_ptr_t {
        let params = request_params(false, attribute, UCP_AM_SEND_FLAG_EAGER);
        let [(header, header_bytes), (payload, bytes)] =
            [header, payload].map(|it| (it.as_ptr().cast(), it.len()));
        let send = self.ucp.ucp_am_send_nbx;
        // SAFETY: the caller's contract.
        unsafe { send(endpoint.0, MESSAGE_ID, header, header_bytes, payload, bytes, &params) }
    }

    /// # Safety
    /// As for [`send`](Self::send).
    pub unsafe fn send_tagged(
        &self,
        endpoint: &Endpoint,
        tag: u64,
        from: MemoryRange,
    ) -> Result<Option<Request>, Status> {
        let params = request_params(from.is_on_device, 0, 0);
        // SAFETY: the caller's contract.
        started(unsafe {
            (self.ucp.ucp_tag_send_nbx)(endpoint.0, from.address.cast(), from.bytes, tag, &params)
        })
    }

    /// Receives a message with this tag, or any. One that is longer than `to` fails the request.
    ///
    /// # Safety
    /// The bytes are UCX's to write until the request completes or the worker is dropped.
    pub unsafe fn receive_tagged(
        &self,
        tag: Option<u64>,
        to: MemoryRange,
    ) -> Result<Request, Status> {
        // Some releases do not report the length of a receive that completes at once.
        let params = request_params(to.is_on_device, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, 0);
        let ((tag, mask), receive) = (matching(tag), self.ucp.ucp_tag_recv_nbx);
        // SAFETY: the caller's contract.
        let pointer =
            unsafe { receive(self.handle, to.address.cast(), to.bytes, tag, mask, &params) };
        started(pointer)?.ok_or(UCS_ERR_CANCELED)
    }

    /// Whether a message with this tag, or any, has come and found no receive.
    pub fn has_unexpected(&self, tag: Option<u64>) -> bool {
        let ((tag, mask), mut info) = (matching(tag), ucp_tag_recv_info_t::default());
        // SAFETY: the worker is live, and the message is left where it is.
        !unsafe { (self.ucp.ucp_tag_probe_nb)(self.handle, tag, mask, 0, &mut info) }.is_null()
    }

    #[inline]
    pub fn test(&self, request: &Request) -> Poll<Result<(), Status>> {
        // SAFETY: the request has not been released.
        outcome(unsafe { (self.ucp.ucp_request_check_status)(request.0.as_ptr()) })
    }

    /// Tests a receive, and gives its message's length.
    #[inline]
    pub fn test_receive(&self, request: &Request) -> Poll<Result<usize, Status>> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the request has not been released.
        let status = unsafe { (self.ucp.ucp_tag_recv_request_test)(request.0.as_ptr(), &mut info) };
        outcome(status).map_ok(|()| info.length)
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
