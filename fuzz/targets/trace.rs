//! The traces of `ucc_perftest replay`: either format, bare or packed.

#![no_main]
#![allow(dead_code, unused_imports, reason = "the module has more than the parser")]

#[path = "../../perftest/src/workloads/trace/mod.rs"]
mod trace;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(trace) = trace::Trace::read(ucc_fuzz::file_of(bytes).path(), 1 << 20) {
        let _ = trace.programs(trace.ranks().min(8), bytes.len().is_multiple_of(2));
    }
});
