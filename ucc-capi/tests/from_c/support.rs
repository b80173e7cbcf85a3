//! Builds the library and C programs, and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use crate::command::{run, succeed, watched};

/// The folder with `libucc.so.1`. Cargo does not build a cdylib for tests, so this does.
pub static LIBRARY_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let test = std::env::current_exe().unwrap();
    let folder = test.ancestors().nth(2).unwrap();
    let profile = folder.file_name().unwrap().to_str().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--offline", "--package", env!("CARGO_PKG_NAME"), "--profile"]);
    cargo.arg(if profile == "debug" { "dev" } else { profile });
    succeed(cargo.arg("--target-dir").arg(folder.parent().unwrap()));
    folder.into()
});

pub fn library() -> PathBuf {
    LIBRARY_FOLDER.join("libucc.so.1")
}

/// A file of this crate.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A place for something that a test builds.
pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ucc-capi");
    std::fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// The conda prefix that holds Open MPI and UCC.
pub fn open_mpi_prefix() -> PathBuf {
    let prefix = std::env::var_os("UCC_TEST_OPENMPI_PREFIX");
    prefix.expect("UCC_TEST_OPENMPI_PREFIX names a conda prefix with openmpi=5 and ucc=1.8").into()
}

/// Compiles a program. `arguments` adds its sources and libraries.
pub fn compile(name: &str, arguments: impl FnOnce(&mut Command) -> &mut Command) -> PathBuf {
    // Tests in other processes may be building or running the same program.
    let (program, draft) = (scratch(name), scratch(&format!("{name}.{}", std::process::id())));
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-g", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&draft);
    succeed(arguments(&mut compiler));
    std::fs::rename(draft, &program).unwrap();
    program
}

#[track_caller]
pub fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "`{phrase}` is missing from:\n{output}");
    }
}
