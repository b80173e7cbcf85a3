//! A client of PMIx, which Open MPI's launchers and Slurm serve. Its library is loaded at run time.
//!
//! An MPI in this process may start before or afterwards. Open MPI 5 starts only if an earlier
//! session has ended, and Open MPI 4 only if it has not. This client enters no fence: once a rank has
//! connected a second time, the server's fences can hang.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use parking_lot::Mutex;

use super::farewell;
use crate::Result;
use crate::bootstrap::config;

const LIBRARY: &str = "libpmix.so.2";
const ALL_RANKS: u32 = u32::MAX - 1;
const NOT_FOUND: c_int = -46;
const STRING: u16 = 3;
const UINT32: u16 = 14;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *const c_char,
    uint32: u32,
    largest: [usize; 3],
}

impl Value {
    fn text(&self) -> Option<String> {
        // SAFETY: a value of this kind holds a C string, or null.
        unsafe {
            let is_text = self.kind == STRING && !self.data.string.is_null();
            is_text.then(|| CStr::from_ptr(self.data.string).to_string_lossy().into())
        }
    }
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// `pmix_pdata_t`.
#[repr(C)]
struct Published {
    publisher: Process,
    key: [u8; 512],
    value: Value,
}

struct Api {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    lookup: unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    /// Prefers the copy that an MPI in this process uses, and then the launcher's own.
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading the library runs nothing that needs more, and the functions have had these
        // signatures since PMIx 2.
        unsafe {
            let open = |path: &str, flags| Library::open(Some(path), RTLD_LAZY | flags);
            let library = open(LIBRARY, libc::RTLD_NOLOAD)
                .or_else(|error| open(&launchers_copy().ok_or(error)?, 0))
                .or_else(|_| open(LIBRARY, 0))?;
            // Even a start that fails leaves threads in it.
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get("PMIx_Init")?,
                finalize: *library.get("PMIx_Finalize")?,
                publish: *library.get("PMIx_Publish")?,
                lookup: *library.get("PMIx_Lookup")?,
                get: *library.get("PMIx_Get")?,
                describe: *library.get("PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(config(format!("the launcher's PMIx service cannot be used ({call}: {cause})")))
    }
}

/// Open MPI often brings its own copy, which is on no search path.
fn launchers_copy() -> Option<String> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", ucc_core::host::launcher_pid()?));
    let maps = maps.ok()?;
    let mut paths = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    paths.find(|path| path.contains("/libpmix.so")).map(str::to_owned)
}

pub(super) struct Session {
    api: &'static Api,
    own: Process,
}

impl Session {
    pub(super) fn open() -> Result<Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let load = || Api::load().map_err(|_| config(format!("{LIBRARY} cannot be loaded")));
        let api = API.get_or_init(load).as_ref().map_err(Clone::clone)?;
        let mut own = Process { namespace: [0; _], rank: 0 };
        // SAFETY: `own` is writable, and there are no directives.
        api.check("PMIx_Init", unsafe { (api.init)(&mut own, null(), 0) })?;
        Ok(Self { api, own })
    }

    /// Has the launcher keep a text for this user's processes, until the job ends.
    pub(super) fn publish(&self, name: &str, text: &str) -> Result<()> {
        let text = CString::new(text).expect("it has no zero byte");
        let value = Value { kind: STRING, data: Data { string: text.as_ptr() } };
        let entry = Info { key: self.key_in_job(name), flags: 0, value };
        // SAFETY: the library copies the one entry.
        self.api.check("PMIx_Publish", unsafe { (self.api.publish)(&entry, 1) })
    }

    /// The text that a rank has published, if one has yet.
    pub(super) fn look_up(&self, name: &str) -> Result<Option<String>> {
        let value = Value { kind: 0, data: Data { largest: [0; _] } };
        let mut entry = Published { publisher: self.own, key: self.key_in_job(name), value };
        // SAFETY: the one entry is writable, and there are no directives.
        match unsafe { (self.api.lookup)(&mut entry, 1, null(), 0) } {
            NOT_FOUND => Ok(None),
            status => self.api.check("PMIx_Lookup", status).map(|()| entry.value.text()),
        }
    }

    /// One launcher may serve several jobs.
    fn key_in_job(&self, name: &str) -> [u8; 512] {
        let job = CStr::from_bytes_until_nul(&self.own.namespace).unwrap_or_default();
        let (name, mut key) = ([name.as_bytes(), b"/", job.to_bytes()].concat(), [0; _]);
        key[..name.len()].copy_from_slice(&name);
        key
    }

    /// A number about the whole job. Values are never freed, which saves knowing how each release
    /// does that. A process gets few.
    fn count(&self, name: &CStr) -> Result<usize> {
        let (job, mut value) = (Process { rank: ALL_RANKS, ..self.own }, null_mut());
        // SAFETY: all pointers are to live values, the library sets `value` or leaves it null, and
        // a value of this kind holds that field.
        let count = unsafe {
            let status = (self.api.get)(&job, name.as_ptr(), null(), 0, &mut value);
            self.api.check("PMIx_Get", status)?;
            value.as_ref().filter(|value| value.kind == UINT32).map(|it| it.data.uint32 as usize)
        };
        count.ok_or_else(|| config(format!("PMIx has garbled {name:?}")))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: it pairs with the call in `open`.
        unsafe { (self.api.finalize)(null(), 0) };
    }
}

/// Opens a session that ends when the process exits. The library counts its sessions.
pub(super) fn stay_connected() -> Result<()> {
    static SESSION: Mutex<Option<Session>> = Mutex::new(None);
    *SESSION.lock() = Some(Session::open()?);
    farewell::at_exit(|_| drop(SESSION.lock().take()));
    Ok(())
}

#[derive(Clone, Copy)]
pub(in crate::bootstrap) struct Position {
    pub rank: usize,
    pub size: usize,
    /// The ranks on this node.
    pub local_size: Option<usize>,
}

/// Asks the launcher, the first time. It needs no other rank.
pub(in crate::bootstrap) fn position() -> Result<Position> {
    static POSITION: OnceLock<Result<Position>> = OnceLock::new();
    let ask = || {
        let session = Session::open()?;
        let size = session.count(c"pmix.job.size")?;
        let local_size = session.count(c"pmix.local.size").ok();
        Ok(Position { rank: session.own.rank as usize, size, local_size })
    };
    POSITION.get_or_init(ask).clone()
}
