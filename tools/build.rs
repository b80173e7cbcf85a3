//! Passes on what `ucc_info -b` shows.

use std::env::var;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let compiler = Command::new(var("RUSTC").unwrap()).arg("--version").output().unwrap().stdout;
    println!("cargo::rustc-env=BUILD_COMPILER={}", String::from_utf8_lossy(&compiler).trim());
    for name in ["TARGET", "OPT_LEVEL", "CARGO_CFG_TARGET_FEATURE"] {
        println!("cargo::rustc-env=BUILD_{name}={}", var(name).unwrap_or_default());
    }
}
