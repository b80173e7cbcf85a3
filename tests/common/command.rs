//! Runs programs for the tests of `ucc-capi` and `ucc-mpi`, which include this file.

use std::path::Path;
use std::process::{Command, Output, Stdio};

/// A command that is ended if it hangs, and that none of the user's settings reach.
pub fn watched(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "240"]).arg(program.as_ref());
    for (name, _) in std::env::vars_os().filter(|it| it.0.to_string_lossy().contains("UCC_")) {
        command.env_remove(name);
    }
    command.env("UCC_CONFIG_FILE", "");
    command
}

/// Runs a command, and gives whether it succeeded and all that it printed.
pub fn run(command: &mut Command) -> (bool, String) {
    let output = command.stdin(Stdio::null()).output();
    let Output { status, stdout, stderr } = output.unwrap_or_else(|e| panic!("{command:?}: {e}"));
    (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned())
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (is_ok, output) = run(command);
    assert!(is_ok, "{command:?} failed:\n{output}");
    output
}
