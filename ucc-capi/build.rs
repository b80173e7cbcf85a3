//! Gives the library UCC's SONAME, and a link of that name beside it.

use std::io::{ErrorKind, Result};
use std::path::PathBuf;

const SONAME: &str = "libucc.so.1";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Cargo cannot version a file's name, and the loader looks for the SONAME.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let Some(link) = build.map(|build| build.with_file_name(SONAME)) else { return Ok(()) };
    match std::os::unix::fs::symlink("libucc.so", link) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}
