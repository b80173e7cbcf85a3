//! Selection rules.

#![no_main]

libfuzzer_sys::fuzz_target!(|rules: &str| {
    ucc_fuzz::apply(ucc::Config::default().set("TUNE", rules));
});
