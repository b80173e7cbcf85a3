//! Holds the declarations to UCX's headers: those under `UCC_TEST_UCX_PREFIX`, or the system's.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn prefix() -> Option<PathBuf> {
    std::env::var_os("UCC_TEST_UCX_PREFIX").filter(|prefix| !prefix.is_empty()).map(PathBuf::from)
}

fn compiles(conditions: impl Iterator<Item = String>) -> Result<(), String> {
    let mut source = "#include <stddef.h>\n#include <ucp/api/ucp.h>\n".to_owned();
    source.extend(conditions.map(|holds| format!("_Static_assert({holds}, \"{holds}\");\n")));
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    if let Some(prefix) = prefix() {
        assert!(prefix.join("include/ucp/api/ucp.h").exists(), "{prefix:?} has no UCX headers");
        compiler.arg("-I").arg(prefix.join("include"));
    }
    let mut compiler = compiler.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
#[ignore = "needs UCX"]
fn the_headers_agree_with_every_field_and_constant() {
    let mut assumptions = ucc_ucx_sys::assumptions();
    assumptions.push(("sizeof(ucs_status_t)".into(), 1));
    // UCX fills the whole of this one.
    let info_bytes = size_of::<ucc_ucx_sys::ucp_tag_recv_info_t>();
    assumptions.push(("sizeof(ucp_tag_recv_info_t)".into(), info_bytes as i64));
    let conditions =
        assumptions.iter().map(|(expression, value)| format!("{expression} == {value}"));
    compiles(conditions).unwrap_or_else(|errors| panic!("{errors}"));
    assert!(compiles(["UCS_OK == 1".to_owned()].into_iter()).is_err());
}

#[test]
#[ignore = "needs UCX"]
fn the_library_loads_and_leaves_the_signals_to_the_program() {
    let caught = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        // The C library keeps the signals above these for its threads.
        u64::from_str_radix(mask.trim(), 16).unwrap() & 0x7fff_ffff
    };
    let before = caught();
    let missing = ucc_ucx_sys::load(Some(Path::new("/no/libucp.so"))).err().unwrap();
    assert!(missing.contains("/no/libucp.so"), "{missing}");
    let other = ucc_ucx_sys::load(Some(Path::new("libm.so.6"))).err().unwrap();
    assert!(other.contains("libm.so.6 is not UCX"), "{other}");

    let path = prefix().map(|prefix| prefix.join("lib/libucp.so.0"));
    let library = ucc_ucx_sys::load(path.as_deref()).unwrap();
    assert_eq!(caught(), before);
    assert_eq!(library.describe(ucc_ucx_sys::UCS_OK), "Success");
    compiles([format!("UCP_API_MINOR == {}", library.version[1])].into_iter()).unwrap();
}
