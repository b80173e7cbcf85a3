//! What surrounds every entry point: counters, injected failures, the log and the exit report.

use super::abi::In;
use super::error::{Code, Error, Result, ensure};
use super::settings::{SETTINGS, list, mode};
use super::space::{Kind, space};
use super::{copy, event, graph, kernel, physical, stream, vmm};
use crate::Mode;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, Once};
use std::{env, fs, process};

type Counts = BTreeMap<&'static str, u64>;
type Gauge = (&'static str, fn() -> usize);

static COUNTS: Mutex<Counts> = Mutex::new(Counts::new());
static INITIALIZED_IN: AtomicU32 = AtomicU32::new(0);

thread_local! {
    // Never dropped, because other thread-local destructors may still call the driver.
    static THREAD_COUNTS: ManuallyDrop<RefCell<Counts>> =
        const { ManuallyDrop::new(RefCell::new(Counts::new())) };
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub const LEAKABLE: &[Gauge] = &[
    ("live allocations", || {
        regions(|k| matches!(k, Kind::Device(_) | Kind::Pooled(_) | Kind::Managed))
    }),
    ("live pinned allocations", || regions(|kind| matches!(kind, Kind::Pinned { .. }))),
    ("live registrations", || regions(|kind| matches!(kind, Kind::Registered { .. }))),
    ("live imports", || regions(|kind| matches!(kind, Kind::Imported(_)))),
    ("live mappings", || regions(|kind| matches!(kind, Kind::Mapped(_)))),
    ("live reservations", || space().reservations.len()),
    ("live memory handles", || vmm::HANDLES.all().len()),
    ("live streams", || stream::STREAMS.all().iter().filter(|stream| stream.is_created()).count()),
    ("live events", || event::EVENTS.all().len()),
    ("live modules", || kernel::MODULES.all().len()),
    ("live graphs", || graph::GRAPHS.all().len() + graph::EXECUTABLES.all().len()),
];

const MEMORY: &[Gauge] = &[
    ("device bytes", || physical::in_use(None)),
    ("peak device bytes", physical::peak),
    ("imported bytes", || {
        let space = space();
        space.regions().filter(|r| matches!(r.kind, Kind::Imported(_))).map(|r| r.len).sum()
    }),
];

fn regions(of_kind: fn(&Kind) -> bool) -> usize {
    space().regions().filter(|region| of_kind(&region.kind)).count()
}

struct Failure {
    name: String,
    /// Calls to go until the one that fails; `None` fails them all.
    countdown: Option<u64>,
    code: u32,
}

static FAILURES: LazyLock<Mutex<Vec<Failure>>> = LazyLock::new(|| {
    Mutex::new(list("FAKE_CUDA_FAIL", |item| {
        let [name, nth, code] = item.split(':').collect::<Vec<_>>().try_into().ok()?;
        let countdown = if nth == "all" { None } else { Some(nth.parse().ok()?) };
        Some(Failure { name: name.into(), countdown, code: code.parse().ok()? })
    }))
});

/// Counts one call of `name` towards the failures that wait for it.
pub fn injected(name: &str) -> Result {
    let mut result = Ok(());
    for failure in FAILURES.lock().unwrap().iter_mut().filter(|failure| failure.name == name) {
        if matches!(failure.countdown, None | Some(1)) {
            result = Err(Error { code: failure.code, why: "the test asked for this failure" });
        }
        failure.countdown = failure.countdown.map(|left| left.saturating_sub(1));
    }
    result
}

pub fn tally(name: &'static str) {
    *COUNTS.lock().unwrap().entry(name).or_default() += 1;
    THREAD_COUNTS.with(|counts| *counts.borrow_mut().entry(name).or_default() += 1);
}

/// Runs an entry point that works before `cuInit`.
pub fn call_early(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    tally(name);
    tally("calls");
    let allowed = ensure(!IN_HOST_FUNCTION.get(), Code::NotPermitted, "called by a host function");
    let Err(error) = allowed.and_then(|()| injected(name)).and_then(|()| body()) else { return 0 };
    if SETTINGS.log && error.code != Code::NotReady as u32 {
        eprintln!(
            "stand-in CUDA driver [{}]: {name} = {}: {}",
            process::id(),
            error.code,
            error.why
        );
    }
    error.code
}

/// Runs an entry point.
pub fn call(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    call_early(name, || {
        let ready = INITIALIZED_IN.load(Relaxed) == process::id();
        ensure(ready, Code::NotInitialized, "this process has not called cuInit")?;
        body()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    static REPORT: Once = Once::new();
    call_early("cuInit", || {
        ensure(flags == 0, Code::InvalidValue, "the flags must be 0")?;
        ensure(!SETTINGS.visible.is_empty(), Code::NoDevice, "no device is visible")?;
        REPORT.call_once(|| {
            INITIALIZED_IN.store(process::id(), Relaxed);
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(report_at_exit) };
        });
        let forked = INITIALIZED_IN.load(Relaxed) != process::id();
        ensure(!forked, Code::NotInitialized, "the parent called cuInit before it forked")
    })
}

extern "C" fn report_at_exit() {
    let pid = process::id();
    if INITIALIZED_IN.load(Relaxed) != pid {
        return;
    }
    let read = |gauges: &[Gauge]| -> Counts {
        gauges.iter().map(|&(name, read)| (name, read() as u64)).filter(|&(_, n)| n > 0).collect()
    };
    if let Some(folder) = env::var_os("FAKE_CUDA_REPORT") {
        let counts = COUNTS.lock().unwrap().clone();
        let all = counts.into_iter().chain(read(LEAKABLE)).chain(read(MEMORY));
        let text: String = all.map(|(name, count)| format!("{name}={count}\n")).collect();
        let path = std::path::Path::new(&folder).join(format!("{pid}.cuda-counters"));
        if let Err(error) = fs::write(&path, text) {
            eprintln!("stand-in CUDA driver: cannot write {}: {error}", path.display());
        }
    }
    if mode(Mode::LeakCheck) && !read(LEAKABLE).is_empty() {
        eprintln!("stand-in CUDA driver [{pid}]: leaked {:?}", read(LEAKABLE));
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(70) }
    }
}

/// Tells the stand-in from a real driver.
#[unsafe(no_mangle)]
extern "C" fn fake_cuda_marker() {}

#[unsafe(no_mangle)]
extern "C" fn fake_cuda_count(name: In<c_char>, this_thread_only: u64, _: u64) -> u64 {
    let name = name.text().unwrap_or_default();
    if let Some((_, read)) = LEAKABLE.iter().chain(MEMORY).find(|gauge| gauge.0 == name) {
        return read() as u64;
    }
    if let Some(Ok(device)) = name.strip_prefix("peer bytes from ").map(str::parse::<usize>) {
        return copy::FROM_PEERS[device].load(Relaxed);
    }
    // A misspelt name would read as 0, which is just what many tests hope to see.
    let is_call = name.starts_with("cu") && !name.contains('_');
    let others =
        ["calls", "submissions", "contexts", "hinted copies", "stream writes", "stream waits"];
    assert!(is_call || others.contains(&name), "no counter {name:?}");
    let read = |counts: &Counts| counts.get(name).copied().unwrap_or(0);
    match this_thread_only {
        0 => read(&COUNTS.lock().unwrap()),
        _ => THREAD_COUNTS.with(|counts| read(&counts.borrow())),
    }
}

#[unsafe(no_mangle)]
extern "C" fn fake_cuda_fail(name: In<c_char>, nth: u64, code: u64) -> u64 {
    let name = name.text().unwrap_or_default().into();
    FAILURES.lock().unwrap().push(Failure { name, countdown: Some(nth), code: code as u32 });
    0
}
