//! The context handle.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use ucc::internals::logging;
use ucc::{Error, ErrorKind, Result, internals, raw};

use super::request::Request;
use super::team::Team;
use crate::abi::*;
use crate::config::Settings;
use crate::library::{Library, note_sync_type};
use crate::oob::ClientOob;
use crate::policy::Policy;
use crate::request_cache::RequestCache;
use crate::status::{behind, guard, invalid, report, required};

/// OpenSHMEM allocates this much, and takes an empty allocation for a failure.
const WORK_BUFFER_SIZE: u64 = 8;

/// Every handle that was given out. A destroyed context leaves this small shell behind, so that its
/// teams and requests find out without counting references on each call.
static SHELLS: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

pub struct Context {
    /// Changes only in `ucc_context_destroy`.
    raw: UnsafeCell<Option<raw::Context>>,
    pub teams: Mutex<Vec<NonNull<Team>>>,
    pub cache: RequestCache<Request>,
    pub policy: Policy,
    kind: ucc_context_type_t,
    address: u64,
}

// SAFETY: by the C contract, no other thread uses a context or its teams while it is destroyed,
// which is the only time that `raw` changes or that `teams` are reached through it.
unsafe impl Sync for Context {}

impl Context {
    #[inline(always)]
    pub fn raw(&self) -> Result<&raw::Context> {
        // SAFETY: `ucc_context_destroy` runs neither beside nor inside a call that holds this.
        unsafe { &*self.raw.get() }.as_ref().ok_or_else(destroyed)
    }

    /// Reports the error of a collective, and ends the process if `UCC_ABORT_ON_ERROR` says so.
    #[cold]
    pub fn fail(&self, function: &str, error: &Error) -> ucc_status_t {
        let status = report(function, error);
        if self.policy.aborts_on_error.load(Relaxed) {
            logging::emit!(
                Error,
                "aborting after this error; UCC_ABORT_ON_ERROR=n returns it instead"
            );
            std::process::abort();
        }
        status
    }

    /// Reports why a call was not started. One that cannot be served leaves the team usable.
    #[cold]
    pub fn refuse(&self, function: &str, error: &Error) -> ucc_status_t {
        match error.kind() {
            ErrorKind::NotSupported if self.policy.serves_mpi => {
                logging::emit!(Info, "{function}: left to MPI: {error}");
                UCC_ERR_NOT_SUPPORTED
            }
            ErrorKind::NotSupported => report(function, error),
            _ => self.fail(function, error),
        }
    }
}

#[cold]
pub fn destroyed() -> Error {
    invalid("the context has been destroyed")
}

/// Makes a context. With an OOB, all its ranks call this, and it waits for them. A NULL config
/// stands for the library's settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_create(
    lib: ucc_lib_h,
    params: *const ucc_context_params_t,
    config: ucc_context_config_h,
    context: *mut ucc_context_h,
) -> ucc_status_t {
    guard("ucc_context_create", || {
        let handle = required(context, "context")?;
        required(params, "params")?;
        // SAFETY: the C contract.
        let (library, settings) =
            unsafe { (behind::<Library>(lib, "lib")?, config.cast::<Settings>().as_ref()) };
        // SAFETY: the C contract.
        let (oob, kind, sync_type) = unsafe {
            (
                given!(params.oob, UCC_CONTEXT_PARAM_FIELD_OOB).map(|oob| ClientOob::new(oob)),
                given!(params.r#type, UCC_CONTEXT_PARAM_FIELD_TYPE),
                given!(params.sync_type, UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE),
            )
        };
        note_sync_type(sync_type);
        let (settings, mut oob) =
            (settings.unwrap_or(&library.settings), oob.transpose()?.map(ClientOob::blocking));
        let config = settings.config.clone();
        let policy = Policy::new(settings, oob.as_ref());
        let parts = policy.and_then(|it| Ok((it, internals::components(&config)?)));
        // The other ranks would wait for this one in the OOB.
        let decline = |why: &Error| oob.iter_mut().for_each(|oob| raw::Context::decline(oob, why));
        let (policy, components) = parts.inspect_err(decline)?;
        let raw = match &mut oob {
            Some(oob) => raw::Context::connect(config, components, oob)?,
            None => raw::Context::new(config, components)?,
        };
        // Under MPI, the loop that polls this library may be waiting for one of MPI's own messages.
        (!policy.serves_mpi).then(|| raw.set_waits_by_polling());
        let shell: &Context = Box::leak(Box::new(Context {
            raw: Some(raw).into(),
            teams: Mutex::default(),
            cache: RequestCache::default(),
            policy,
            kind: kind.unwrap_or(UCC_CONTEXT_SHARED),
            address: internals::host::unique_token(),
        }));
        SHELLS.lock().push(shell);
        // SAFETY: the C contract.
        unsafe { handle.write(std::ptr::from_ref(shell).cast_mut().cast()) };
        Ok(UCC_OK)
    })
}

/// Moves the context's requests on, and returns at once if none is running. A collective's error
/// goes to its request, never to this function's result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_progress(context: ucc_context_h) -> ucc_status_t {
    guard("ucc_context_progress", || {
        // SAFETY: the C contract.
        unsafe { behind::<Context>(context, "context") }?.raw()?.progress();
        Ok(UCC_OK)
    })
}

/// Fills the attributes that attr's mask names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_get_attr(
    context: ucc_context_h,
    attr: *mut ucc_context_attr_t,
) -> ucc_status_t {
    guard("ucc_context_get_attr", || {
        required(attr, "attr")?;
        // SAFETY: the C contract.
        let context: &Context = unsafe { behind(context, "context") }?;
        context.raw()?;
        let address = (&raw const context.address).cast_mut().cast();
        // SAFETY: the C contract.
        unsafe {
            fill!(attr,
                UCC_CONTEXT_ATTR_FIELD_TYPE => r#type = context.kind,
                UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
                UCC_CONTEXT_ATTR_FIELD_CTX_ADDR => ctx_addr = address,
                UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN => ctx_addr_len = size_of_val(&context.address),
                UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE => global_work_buffer_size = WORK_BUFFER_SIZE,
            );
        }
        Ok(UCC_OK)
    })
}

/// Closes a context without waiting for other ranks. Requests that still run get a second to end,
/// and then fail. Its remaining teams and requests can only be freed. A callback may not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_destroy(context: ucc_context_h) -> ucc_status_t {
    guard("ucc_context_destroy", || {
        // SAFETY: the C contract.
        let context: &Context = unsafe { behind(context, "context") }?;
        if crate::callbacks::is_in_callback() {
            return Err(invalid("a context cannot be destroyed inside a completion callback"));
        }
        // The client has given up on whatever fails from here on.
        context.policy.aborts_on_error.store(false, Relaxed);
        context.raw()?.wind_down();
        context.cache.clear();
        for team in std::mem::take(&mut *context.teams.lock()) {
            // SAFETY: a team leaves the list before it is freed, and no other thread uses it now.
            unsafe { Team::orphan(team) };
        }
        // SAFETY: no other thread uses the context now, and this one is in no callback.
        drop(unsafe { (*context.raw.get()).take() });
        Ok(UCC_OK)
    })
}
