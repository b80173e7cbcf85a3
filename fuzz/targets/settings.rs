//! The value of any setting. The first byte says which.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, value)) = bytes.split_first() else { return };
    let settings = ucc::internals::settings();
    let name = settings[usize::from(which) % settings.len()].name().replace("<NAME>", "UCP");
    ucc_fuzz::apply(ucc::Config::default().set(&name, &String::from_utf8_lossy(value)));
});
