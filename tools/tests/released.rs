//! The flags that released versions took, in `samples/<version>`. Those files never change.

use std::fs::{read_dir, read_to_string};
use std::path::Path;
use std::process::Command;

/// The flag stands alone, so it may lack a value or a companion, but it must be known.
fn knows(tool: &str, flag: &str) -> bool {
    let program = match tool {
        "ucc_run" => env!("CARGO_BIN_EXE_ucc_run"),
        "ucc_info" => env!("CARGO_BIN_EXE_ucc_info"),
        "ucc_status" => env!("CARGO_BIN_EXE_ucc_status"),
        _ => panic!("no such tool: {tool}"),
    };
    let output = Command::new(program).env_clear().arg(flag).output().unwrap();
    !String::from_utf8_lossy(&output.stderr).contains("unexpected argument")
}

#[test]
fn flags_stay() {
    for release in read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")).unwrap() {
        for line in read_to_string(release.unwrap().path().join("flags.txt")).unwrap().lines() {
            let (tool, flags) = line.split_once(':').unwrap();
            assert!(!knows(tool, "--no-such-flag"), "{tool}");
            for flag in flags.split_whitespace() {
                assert!(knows(tool, flag), "{tool} {flag}");
            }
        }
    }
}
