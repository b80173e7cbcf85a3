//! `ucc.conf`, in any encoding.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(config) = ucc::Config::from_file(ucc_fuzz::file_of(bytes).path()) {
        ucc_fuzz::apply(&config);
    }
});
