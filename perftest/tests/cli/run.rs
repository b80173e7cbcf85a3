//! Starts the program under a watchdog, and reads what it prints.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_ucc_perftest");
/// Few calls, since tests check results and never times.
pub const BRIEF: &str = "-n 3 -w 1";

/// A command that is ended if it hangs, and that no setting of the user's reaches.
pub fn watched(program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-k", "5", "120", program]);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("UCC_")) {
        command.env_remove(name);
    }
    command.env("UCC_CONFIG_FILE", "");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The program with these flags, which spaces separate.
pub fn perftest(flags: &str) -> Command {
    let mut command = watched(PROGRAM);
    command.args(flags.split_whitespace());
    command
}

/// An empty folder for one test.
pub fn folder(name: &str) -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("perftest").join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// How a run ended.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

/// Ways to run a command to its end.
pub trait Run {
    fn end(&mut self) -> Ended;
    /// The output of a run that succeeds, and on standard error speaks only of its check.
    fn text(&mut self) -> String;
    /// The report of such a run.
    fn json(&mut self) -> Value;
    /// Asserts that nothing runs, and that one line gives `cause`.
    fn is_refused(&mut self, cause: &str);
}

impl Run for Command {
    fn end(&mut self) -> Ended {
        Ended::of(self.spawn().unwrap())
    }

    #[track_caller]
    fn text(&mut self) -> String {
        let ended = self.end();
        let is_silent = ended.stderr.lines().all(|line| line.contains(" checked"));
        assert!(ended.code == Some(0) && is_silent, "{self:?}: {ended:#?}");
        ended.stdout
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.args(["--format", "json"]).text()).unwrap()
    }

    #[track_caller]
    fn is_refused(&mut self, cause: &str) {
        let Ended { code, stdout, stderr } = self.end();
        assert_eq!(
            (code, &*stdout, stderr.lines().count()),
            (Some(2), "", 1),
            "{self:?}: {stderr}"
        );
        assert!(
            stderr.starts_with("ucc_perftest: ") && stderr.contains(cause),
            "{self:?}: {stderr}"
        );
    }
}

/// One field of each of a report's results.
pub fn column(report: &Value, field: &str) -> Vec<Value> {
    report["results"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}
