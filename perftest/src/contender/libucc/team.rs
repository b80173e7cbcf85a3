//! Loads a `libucc.so.1`, and makes a team of all ranks in it.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::{null, null_mut};

use ucc::raw::{self, Buffer, Call};
use ucc::{Collective, Datatype, Memory};

use super::abi::{self, Functions, Handle, Status};
use crate::error::{Error, Result};
use crate::loader;
use crate::rank::Rank;

/// A library with UCC's C interface.
pub struct UccLibrary {
    pub(super) functions: Functions,
    path: String,
}

impl UccLibrary {
    /// Loads the file.
    pub fn load(path: &Path) -> Result<Self> {
        let (file, path) = (loader::open(path)?, path.display().to_string());
        Ok(Self { functions: Functions::of(file, &path)?, path })
    }

    /// Turns the status of a call into an error that says `what` failed.
    #[inline]
    pub(super) fn check(&self, what: &str, status: Status) -> Result {
        if status == abi::OK { Ok(()) } else { Err(self.error(what, status)) }
    }

    #[cold]
    fn error(&self, what: &str, status: Status) -> Error {
        // SAFETY: the function gives a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.functions.ucc_status_string)(status)) };
        let message = format!("{what} failed in {}: {}", self.path, cause.to_string_lossy());
        if status == abi::NOT_SUPPORTED { Error::Refused(message) } else { Error::Failed(message) }
    }
}

/// All ranks as a team of such a library. Dropping it frees nothing: after an error, taking it
/// down would wait for ranks that never come.
pub struct UccTeam<'a> {
    pub(super) library: &'a UccLibrary,
    instance: Handle,
    pub(super) context: Handle,
    pub(super) team: Handle,
    /// Its world carries the library's out-of-band exchanges.
    rank: PhantomData<&'a Rank>,
}

impl<'a> UccTeam<'a> {
    /// Makes the team. All ranks call it.
    pub fn new(library: &'a UccLibrary, rank: &'a Rank) -> Result<Self> {
        let (ucc, info) = (&library.functions, std::ptr::from_ref(rank.world().raw()));
        let (info, size, rank) = (info.cast_mut().cast(), rank.size() as u32, rank.index() as u32);
        let oob = abi::Oob { allgather, test, free, info, size, rank };
        let [mut config, mut instance, mut context, mut team] = [null_mut(); 4];
        // SAFETY: this is the order that `ucc.h` prescribes, and the world outlives the team.
        unsafe {
            let status = (ucc.ucc_lib_config_read)(null(), null(), &mut config);
            library.check("ucc_lib_config_read", status)?;
            let params = abi::LibParams { mask: abi::LIB_THREAD_MODE, unused: [0; _] };
            let [major, minor] = abi::API_VERSION;
            let status = (ucc.ucc_init_version)(major, minor, &params, config, &mut instance);
            (ucc.ucc_lib_config_release)(config);
            library.check("ucc_init", status)?;

            let status = (ucc.ucc_context_config_read)(instance, null(), &mut config);
            library.check("ucc_context_config_read", status)?;
            let params =
                abi::ContextParams { mask: abi::CONTEXT_OOB, before: 0, oob, after: [0; _] };
            let status = (ucc.ucc_context_create)(instance, &params, config, &mut context);
            (ucc.ucc_context_config_release)(config);
            library.check("ucc_context_create", status)?;

            let params = abi::TeamParams {
                mask: abi::TEAM_RANK_RANGE_AND_OOB,
                before: [0; _],
                rank: rank.into(),
                between: [0; _],
                oob,
                after: [0; _],
            };
            let status = (ucc.ucc_team_create_post)(&context, 1, &params, &mut team);
            library.check("ucc_team_create_post", status)?;
            let made = Self { library, instance, context, team, rank: PhantomData };
            made.complete("ucc_team_create_test", || (ucc.ucc_team_create_test)(team))?;
            Ok(made)
        }
    }

    /// Makes progress until `poll` says that something has ended.
    #[inline]
    pub(super) fn complete(&self, what: &str, poll: impl Fn() -> Status) -> Result {
        loop {
            match poll() {
                abi::IN_PROGRESS.. => self.progress(),
                status => return self.library.check(what, status),
            }
        }
    }

    #[inline]
    pub(super) fn progress(&self) {
        // SAFETY: the context is live. A failure shows in the request that it concerns.
        unsafe { (self.library.functions.ucc_context_progress)(self.context) };
    }

    /// Takes the team down. All ranks call it.
    pub fn close(self) -> Result {
        let ucc = &self.library.functions;
        // SAFETY: no request is left, and nothing uses the handles afterwards.
        unsafe {
            self.complete("ucc_team_destroy", || (ucc.ucc_team_destroy)(self.team))?;
            self.library.check("ucc_context_destroy", (ucc.ucc_context_destroy)(self.context))?;
            self.library.check("ucc_finalize", (ucc.ucc_finalize)(self.instance))
        }
    }
}

/// It must not block: UCC makes progress for its peers while it waits for an exchange.
unsafe extern "C" fn allgather(
    mine: *mut u8,
    all: *mut u8,
    bytes: usize,
    world: Handle,
    request: *mut Handle,
) -> Status {
    // SAFETY: `UccTeam::new` gave out this pointer.
    let world = unsafe { &*world.cast::<raw::Team>() };
    let buffer = |address, bytes| Buffer::new(address, bytes, Datatype::Uint8, Memory::Host);
    let (src, dst) = (buffer(mine, bytes), buffer(all, bytes * world.size()));
    // SAFETY: the library keeps both buffers until it frees the request.
    let made = unsafe { world.init(&Call::new(Collective::Allgather, src, dst)) };
    let Ok(posted) = made.and_then(|mut made| made.post().map(|()| made)) else {
        return abi::NO_MESSAGE;
    };
    // SAFETY: the library passes a place for the request.
    unsafe { request.write(Box::into_raw(Box::new(posted)).cast()) };
    abi::OK
}

unsafe extern "C" fn test(request: Handle) -> Status {
    // SAFETY: `allgather` made the request.
    match unsafe { &mut *request.cast::<raw::Request>() }.test() {
        Ok(true) => abi::OK,
        Ok(false) => {
            std::thread::yield_now();
            abi::IN_PROGRESS
        }
        Err(_) => abi::NO_MESSAGE,
    }
}

unsafe extern "C" fn free(request: Handle) -> Status {
    // SAFETY: `allgather` made the request, and the library frees it once.
    drop(unsafe { Box::from_raw(request.cast::<raw::Request>()) });
    abi::OK
}
