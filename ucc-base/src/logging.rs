//! Messages go through the `log` crate. A program without a logger gets a small one on stderr.
//!
//! A program's own logger may panic, block or call the library. So no crate uses `log`'s macros:
//! [`emit!`] logs at once, and [`defer!`] once the thread has released the engine's lock. Neither
//! unwinds.

use std::cell::RefCell;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub use log::Level;
use log::{LevelFilter, Log, Metadata, Record};

use crate::unwind::contain;
pub use crate::{log_defer as defer, log_emit as emit};

/// The target of the lines that `UCC_COLL_TRACE` asks for.
pub const TRACE_TARGET: &str = "ucc::trace";

/// The most lines that wait for one thread to release the lock. Further ones are dropped.
const MAX_DEFERRED: usize = 1 << 16;

/// Logs a line at once: `emit!(Warn, "...")`. The caller holds no lock.
#[macro_export]
#[doc(hidden)]
macro_rules! log_emit {
    ($level:ident, $($format:tt)+) => {
        $crate::log_line!(emit, module_path!(), $level, $($format)+)
    };
}

/// As [`emit!`], for code that may run under the engine's lock or another of the library's.
#[macro_export]
#[doc(hidden)]
macro_rules! log_defer {
    (target: $target:expr, $level:ident, $($format:tt)+) => {
        $crate::log_line!(defer, $target, $level, $($format)+)
    };
    ($level:ident, $($format:tt)+) => {
        $crate::log_line!(defer, module_path!(), $level, $($format)+)
    };
}

#[macro_export]
#[doc(hidden)]
macro_rules! log_line {
    ($action:ident, $target:expr, $level:ident, $($format:tt)+) => {
        if $crate::logging::is_enabled($crate::logging::Level::$level) {
            $crate::logging::Line {
                level: $crate::logging::Level::$level,
                target: $target,
                origin: (module_path!(), file!(), line!()),
                text: format!($($format)+),
            }
            .$action()
        }
    };
}

/// Whether lines of this level are wanted. It does not ask the logger.
#[doc(hidden)]
#[inline]
pub fn is_enabled(level: Level) -> bool {
    level <= log::STATIC_MAX_LEVEL && level <= log::max_level()
}

/// What the macros log.
#[doc(hidden)]
pub struct Line {
    pub level: Level,
    pub target: &'static str,
    /// The module, the file and the line.
    pub origin: (&'static str, &'static str, u32),
    pub text: String,
}

/// The lines that a thread has deferred.
struct Deferred(RefCell<Vec<Line>>);

thread_local!(static DEFERRED: Deferred = const { Deferred(RefCell::new(Vec::new())) });

/// How many lines all threads have deferred. It spares each unlock a look at a thread-local.
static DEFERRED_LINES: AtomicUsize = AtomicUsize::new(0);

impl Line {
    pub fn emit(self) {
        flush();
        self.write();
    }

    pub fn defer(self) {
        let _ = DEFERRED.try_with(|deferred| {
            let mut lines = deferred.0.borrow_mut();
            if lines.len() < MAX_DEFERRED {
                lines.push(self);
                DEFERRED_LINES.fetch_add(1, Relaxed);
            }
        });
    }

    fn write(&self) {
        let (module, file, line) = self.origin;
        contain(|| {
            log::logger().log(
                &Record::builder()
                    .level(self.level)
                    .target(self.target)
                    .module_path_static(Some(module))
                    .file_static(Some(file))
                    .line(Some(line))
                    .args(format_args!("{}", self.text))
                    .build(),
            )
        });
    }
}

impl Deferred {
    fn flush(&self) {
        // They are taken out first, since the logger may call the library.
        let lines = self.0.take();
        DEFERRED_LINES.fetch_sub(lines.len(), Relaxed);
        lines.iter().for_each(Line::write);
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Whether this thread has lines to [`flush`].
#[inline(always)]
pub fn has_deferred() -> bool {
    may_have_deferred() && DEFERRED.try_with(|it| !it.0.borrow().is_empty()) == Ok(true)
}

/// Whether any thread has deferred a line. It makes no call, so its caller saves no registers.
#[inline(always)]
pub fn may_have_deferred() -> bool {
    DEFERRED_LINES.load(Relaxed) > 0
}

/// Logs what this thread has deferred. The caller holds no lock.
pub fn flush() {
    if has_deferred() {
        DEFERRED.with(Deferred::flush);
    }
}

/// Logs what the destructors that ran before its own have deferred.
pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

struct Stderr {
    level: AtomicUsize,
    traces: AtomicBool,
}

static LOGGER: Stderr = Stderr { level: AtomicUsize::new(0), traces: AtomicBool::new(false) };

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let traced = metadata.target() == TRACE_TARGET && metadata.level() <= Level::Info;
        // The program's other crates did not ask for this logger.
        metadata.target().starts_with("ucc")
            && (metadata.level() as usize <= self.level.load(Relaxed)
                || traced && self.traces.load(Relaxed))
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let line =
                format!("[ucc {}] {} {}\n", std::process::id(), record.level(), record.args());
            // One write keeps the lines of many ranks whole. A closed stderr is no reason to fail.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

/// Installs the stderr logger, unless the program has one. The process has a single logger, so it
/// shows the most that any configuration has asked for.
pub(crate) fn init(level: LevelFilter, traces: bool) {
    static IS_OURS: OnceLock<bool> = OnceLock::new();
    if *IS_OURS.get_or_init(|| log::set_logger(&LOGGER).is_ok()) {
        LOGGER.level.fetch_max(level as usize, Relaxed);
        LOGGER.traces.fetch_or(traces, Relaxed);
        let for_traces = if traces { LevelFilter::Info } else { LevelFilter::Off };
        log::set_max_level(log::max_level().max(level).max(for_traces));
    }
}
