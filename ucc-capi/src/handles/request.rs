//! The request handle: init, post, completion and finalize. This is the fast path.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};

use ucc::internals::{Bindings, Callback};
use ucc::raw::{Buffer, Call, RawStream};
use ucc::{Collective, Result, raw};

use super::context::Context;
use super::team::Team;
use crate::abi::*;
use crate::arguments::Arguments;
use crate::one_sided::OneSided;
use crate::request_cache::{CacheKey, Cached};
use crate::status::{behind, guard, invalid, required, unsupported};
use crate::{callbacks, unused};

/// The most finalized requests that a thread keeps for reuse.
const SPARE_REQUESTS: usize = 1024;
/// The status of a request in the pool, which catches most uses after finalize.
const FINALIZED: ucc_status_t = UCC_ERR_LAST;

thread_local! {
    /// Boxed, because a handle is a request's address.
    #[allow(clippy::vec_box)]
    static SPARE: RefCell<Vec<Box<Request>>> = const { RefCell::new(Vec::new()) };
}

/// Starts as `ucc_coll_req_t` does. Once its status shows an end, the client may free it from any
/// thread, so it is handled through pointers and never borrowed as a whole.
#[repr(C)]
pub struct Request {
    status: AtomicI32,
    context: &'static Context,
    callback: ucc_coll_callback_t,
    /// `None` in the pool.
    raw: Option<raw::Request>,
    /// `None` if it cannot be cached.
    key: Option<CacheKey>,
    /// With it, `raw` is only the first half of the call.
    one_sided: Option<Box<OneSided>>,
}

impl Request {
    /// The cached request with this call's key, given its buffers.
    #[inline(always)]
    fn from_cache(context: &Context, team: &raw::Team, arguments: Arguments) -> Option<Box<Self>> {
        let (key, bindings) = key_of(context, team, &arguments)?;
        let mut request = context.cache.take(&key)?;
        let Self { raw: Some(raw), key: Some(own), .. } = &mut *request else { return None };
        if *own != key {
            context.cache.put(request);
            // SAFETY: the C contract. Only idle requests that no stream has seen have keys.
        } else if unsafe { raw.reuse(bindings, || arguments.alltoallv_blocks(team.size())) } {
            return Some(request);
        } else {
            request.retire();
        }
        None
    }

    #[inline(never)]
    fn new(
        context: &'static Context,
        team: &Arc<ucc::Team>,
        arguments: Arguments,
    ) -> Result<Box<Self>> {
        unused::note_use();
        let (one_sided, mut raw) = if arguments.is_one_sided(&context.policy) {
            let mut call = Call::new(Collective::Alltoallv, Buffer::NONE, Buffer::NONE);
            arguments.describe_or_skip(&mut call, team.raw(), &context.policy)?;
            OneSided::new(team, &call).map(|(one_sided, raw)| (Some(one_sided), raw))?
        } else {
            (None, arguments.request(team.raw(), &context.policy)?)
        };
        let key = key_of(context, team.raw(), &arguments).map(|(key, _)| key);
        let key = key.filter(|_| raw.prepare_reuse());
        let (status, callback) = (AtomicI32::new(FINALIZED), arguments.callback());
        let fresh = Self { status, context, callback, raw: Some(raw), key, one_sided };
        Ok(match SPARE.try_with(|spare| spare.borrow_mut().pop()) {
            Ok(Some(mut spare)) => {
                *spare = fresh;
                spare
            }
            _ => Box::new(fresh),
        })
    }
}

impl Cached for Request {
    #[inline(always)]
    fn key(&self) -> &CacheKey {
        self.key.as_ref().expect("only requests with a key are cached")
    }

    /// Ends the call of a finalized request, and keeps its memory.
    #[inline(never)]
    fn retire(mut self: Box<Self>) {
        (self.raw, self.one_sided) = (None, None);
        // A full pool, or one whose thread is ending, leaves the box to be freed.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < SPARE_REQUESTS {
                spare.push(self);
            }
        });
    }
}

#[inline(always)]
fn key_of(
    context: &Context,
    team: &raw::Team,
    arguments: &Arguments,
) -> Option<(CacheKey, Bindings)> {
    let (args, bindings) = arguments.for_cache(team)?;
    Some((context.cache.key(args, std::ptr::from_ref(team).addr()), bindings))
}

/// The right to end a request, whose status says that it is in progress.
pub struct Started(NonNull<Request>);

// SAFETY: a request in progress is only read, and a raw request is `Sync`.
unsafe impl Send for Started {}

/// The request behind a handle, unless it is in progress or finalized.
///
/// # Safety
/// The C contract.
#[inline(always)]
unsafe fn idle(handle: ucc_coll_req_h) -> Result<NonNull<Request>> {
    let request = required(handle, "request")?.cast::<Request>();
    // SAFETY: the caller's contract.
    match unsafe { &(*request.as_ptr()).status }.load(Acquire) {
        UCC_INPROGRESS => Err(invalid("the request is still in progress")),
        FINALIZED => Err(invalid("the request has been finalized")),
        _ => Ok(request),
    }
}

impl Started {
    /// Marks a request as in progress, which keeps the client from finalizing it.
    ///
    /// # Safety
    /// The C contract.
    #[inline(always)]
    pub unsafe fn new(handle: ucc_coll_req_h) -> Result<Self> {
        // SAFETY: the caller's contract.
        let started = Self(unsafe { idle(handle) }?);
        started.set_status(UCC_INPROGRESS);
        Ok(started)
    }

    pub fn handle(&self) -> ucc_coll_req_h {
        self.0.as_ptr().cast()
    }

    #[inline(always)]
    fn context(&self) -> &'static Context {
        // SAFETY: a request in progress is live.
        unsafe { (*self.0.as_ptr()).context }
    }

    #[inline(always)]
    fn set_status(&self, status: ucc_status_t) {
        // SAFETY: a request in progress is live.
        unsafe { &(*self.0.as_ptr()).status }.store(status, Release);
    }

    /// Posts the request. After `Ok` it ends through [`complete`](Self::complete), perhaps at once.
    #[inline(always)]
    fn try_post(&self, stream: Option<RawStream>) -> Result<()> {
        let request = self.0.as_ptr();
        let context = self.context().raw()?;
        // SAFETY: a request in progress is live and not in the pool, until `on_end` has run. Its
        // context cannot be destroyed during this call, and an engine's stream is live.
        unsafe {
            let raw: *const raw::Request = (*request).raw.as_ref().unwrap_unchecked();
            let is_half = (*request).one_sided.is_some();
            let callback =
                Callback::new(if is_half { on_first_half } else { on_end }, request.cast());
            match stream {
                Some(_) if is_half => {
                    Err(unsupported("a one-sided alltoallv cannot go on a stream"))
                }
                None => raw::Request::post_with(raw, context, callback),
                Some(stream) => {
                    (*request).key = None;
                    raw::Request::post_on_with(raw, context, stream, callback)
                }
            }
        }
    }

    /// Posts the request. If that fails, the caller learns of it by the result, and not by callback.
    #[inline(always)]
    pub fn post(self, function: &str, stream: Option<RawStream>) -> ucc_status_t {
        let Err(error) = self.try_post(stream) else { return UCC_OK };
        let status = self.context().fail(function, &error);
        self.set_status(status);
        status
    }

    /// Posts a request whose caller was told of success earlier, so any error goes to its callback.
    pub fn post_deferred(self) {
        if let Err(error) = self.try_post(None) {
            self.complete(Err(error));
        }
    }

    /// Ends the request and calls its callback.
    #[inline(always)]
    pub fn complete(self, outcome: Result<()>) {
        let status = match outcome {
            Ok(()) => UCC_OK,
            Err(error) => self.context().fail("a collective failed", &error),
        };
        // SAFETY: a request in progress is live. It is not touched after its status is set.
        let callback = unsafe { (*self.0.as_ptr()).callback };
        self.set_status(status);
        if callback.cb.is_some() {
            // SAFETY: the client gave this function and its data for this purpose.
            unsafe { callbacks::call(callback, status) };
        }
    }
}

/// # Safety
/// `try_post` gave this pointer, and its right to end the request with it.
unsafe fn on_end(request: *mut (), outcome: Result<()>) {
    // SAFETY: the caller's contract.
    Started(unsafe { NonNull::new_unchecked(request.cast()) }).complete(outcome);
}

/// Posts the second half of a one-sided alltoallv.
///
/// # Safety
/// As for [`on_end`].
#[cold]
unsafe fn on_first_half(request: *mut (), outcome: Result<()>) {
    let this = request.cast::<Request>();
    // SAFETY: the caller's contract. Only its holder touches the request, apart from the status.
    unsafe {
        let post = |()| {
            let transfers = (*this).one_sided.as_mut().unwrap_unchecked().transfers()?;
            let context = (*this).context.raw()?;
            raw::Request::post_with(transfers, context, Callback::new(on_end, request))
        };
        if let Err(error) = outcome.and_then(post) {
            on_end(request, Err(error));
        }
    }
}

/// Checks a call and makes its request. All ranks of a team init their untagged calls in the same
/// order. args and its arrays may go afterwards; the buffers are used from post to completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_init(
    args: *mut ucc_coll_args_t,
    request: *mut ucc_coll_req_h,
    team: ucc_team_h,
) -> ucc_status_t {
    const NAME: &str = "ucc_collective_init";
    guard(
        NAME,
        #[inline(always)]
        || {
            let (args, handle) = (required(args, "args")?, required(request, "request")?);
            // SAFETY: the C contract.
            let team: &Team = unsafe { behind(team, "team") }?;
            let context = team.context;
            // SAFETY: the C contract.
            let arguments = unsafe { Arguments::new(args.as_ptr(), context.policy.serves_mpi) };
            let team = team.ready()?;
            let cached = Request::from_cache(context, team.raw(), arguments);
            let mut request =
                match cached.map_or_else(|| Request::new(context, team, arguments), Ok) {
                    Ok(request) => request,
                    Err(error) => return Ok(context.refuse(NAME, &error)),
                };
            request.callback = arguments.callback();
            *request.status.get_mut() = UCC_OPERATION_INITIALIZED;
            // SAFETY: the C contract.
            unsafe { handle.write(Box::into_raw(request).cast()) };
            Ok(UCC_OK)
        },
    )
}

/// Starts a request, or starts it again after it has ended. Ranks may post in different orders.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_post(request: ucc_coll_req_h) -> ucc_status_t {
    const NAME: &str = "ucc_collective_post";
    // SAFETY: the C contract.
    guard(
        NAME,
        #[inline(always)]
        || Ok(unsafe { Started::new(request) }?.post(NAME, None)),
    )
}

/// Makes a request and posts it. After an error there is no request to finalize.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_init_and_post(
    args: *mut ucc_coll_args_t,
    request: *mut ucc_coll_req_h,
    team: ucc_team_h,
) -> ucc_status_t {
    // SAFETY: the C contract; a successful init has written the handle.
    unsafe {
        let mut status = ucc_collective_init(args, request, team);
        if status == UCC_OK {
            status = ucc_collective_post(*request);
            if status != UCC_OK {
                ucc_collective_finalize(request.replace(std::ptr::null_mut()));
            }
        }
        status
    }
}

/// Frees a request. One that is in progress is refused, and goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_finalize(request: ucc_coll_req_h) -> ucc_status_t {
    guard("ucc_collective_finalize", || {
        // SAFETY: the C contract; init made the box, and the library is done with an idle request.
        let mut request = unsafe { Box::from_raw(idle(request)?.as_ptr()) };
        let has_succeeded = std::mem::replace(request.status.get_mut(), FINALIZED) == UCC_OK;
        if has_succeeded && request.key.is_some() {
            request.context.cache.put(request)
        } else {
            request.retire()
        }
        Ok(UCC_OK)
    })
}
