//! The pattern files of `ucc_perftest --gen file`.

#![no_main]
#![allow(dead_code, reason = "the modules have more than the parser")]

#[path = "../../perftest/src/error.rs"]
mod error;
#[path = "../../perftest/src/generate/pattern_file.rs"]
mod pattern_file;

/// What the parser returns. The real module would bring the whole program with it.
mod layout {
    pub enum Size {
        Matrix(Vec<Vec<usize>>),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for layout::Size::Matrix(rows) in pattern_file::parse(bytes, 2).unwrap_or_default() {
        assert_eq!(Vec::from_iter(rows.iter().map(Vec::len)), [2, 2]);
    }
});
