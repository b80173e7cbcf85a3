//! Messages go through the `log` crate. A program without a logger gets a small one on stderr.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::Result;
use crate::config::{Config, core};

/// The target of the lines that `UCC_COLL_TRACE` asks for.
pub const TRACE_TARGET: &str = "ucc::trace";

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
pub fn init(config: &Config) -> Result<()> {
    static IS_OURS: OnceLock<bool> = OnceLock::new();
    let (level, traces) = (config.get(&core::LOG_LEVEL)?, config.get(&core::COLL_TRACE)?.0);
    if *IS_OURS.get_or_init(|| log::set_logger(&LOGGER).is_ok()) {
        LOGGER.level.fetch_max(level as usize, Relaxed);
        LOGGER.traces.fetch_or(traces, Relaxed);
        let for_traces = if traces { LevelFilter::Info } else { LevelFilter::Off };
        log::set_max_level(log::max_level().max(level).max(for_traces));
    }
    Ok(())
}
