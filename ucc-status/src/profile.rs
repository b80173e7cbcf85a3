//! Writes each call's post and end as a Chrome trace.
//!
//! All ranks append to one file, under its lock, and leave it a whole JSON array each time. Its
//! first line names the job, so that a later job replaces it.

use std::collections::HashSet;
use std::fmt::{self, Write as _};
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use ucc_base::lock::{LEAF, Mutex};
use ucc_base::{Error, ErrorKind, Result, host, logging};

use crate::card::Card;

const BUFFER_BYTES: usize = 1 << 20;
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(10);
const END: &[u8] = b"\n]\n";
/// A team's ranks are written again after so many other teams.
const REMEMBERED_TEAMS: usize = 4096;

/// One context's events.
pub struct Profile {
    output: Arc<Mutex<Output, LEAF>>,
    rank: u32,
    /// The low bits of the context's token, which tell its events from another's of the same rank.
    context: u32,
    /// The wall clock at an instant. Ranks on different nodes share no other.
    epoch: (Duration, Instant),
    teams: HashSet<u64>,
}

struct Output {
    path: String,
    /// `None` after an error.
    file: Option<File>,
    /// Whether other ranks write to it too.
    is_shared: bool,
    header: String,
    events: String,
    process: u32,
}

/// What a program that exits without closing its contexts would lose.
static OPEN: std::sync::Mutex<Vec<Weak<Mutex<Output, LEAF>>>> = std::sync::Mutex::new(Vec::new());

extern "C" fn flush_all() {
    // In a forked child, a lock may be held by a thread that does not exist there.
    let Ok(open) = OPEN.try_lock() else { return };
    for output in open.iter().filter_map(Weak::upgrade) {
        output.try_lock().into_iter().for_each(|mut output| output.flush());
    }
}

impl Profile {
    /// Opens the file that `pattern` names for a rank. All ranks of the `job` give the same number.
    pub fn open(pattern: &str, job: u64, card: &Card) -> Result<Self> {
        // A process's later contexts add to the file of its first.
        static JOB: OnceLock<u64> = OnceLock::new();
        let (job, rank) = (JOB.get_or_init(|| job), card.rank);
        let path = pattern.replace("%r", &rank.to_string());
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(|error| {
            Error::new(ErrorKind::Config, format!("cannot write UCC_PROFILE={path}: {error}"))
        })?;
        let header = format!(
            r#"[{{"ph":"M","name":"ucc_profile","pid":0,"args":{{"format_version":1,"job":"{job:016x}"}}}}"#
        );
        let host = card.host().replace(|it: char| it.is_control() || it == '"' || it == '\\', "?");
        let events = format!(
            ",\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{rank},\"args\":{{\"name\":\"rank {rank} (process {} on {host})\"}}}}",
            card.pid
        );
        let (is_shared, process) = (path == pattern, std::process::id());
        let output = Output { path, file: Some(file), is_shared, header, events, process };
        let output = Arc::new(Mutex::new(output));
        static HOOK: Once = Once::new();
        // SAFETY: the function never unwinds.
        HOOK.call_once(|| _ = unsafe { libc::atexit(flush_all) });
        if let Ok(mut open) = OPEN.lock() {
            open.retain(|output| output.strong_count() > 0);
            open.push(Arc::downgrade(&output));
        }
        let epoch = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now());
        Ok(Self { output, rank, context: card.token as u32, epoch, teams: HashSet::new() })
    }

    /// Lists a team's world ranks, unless that has been done.
    pub fn add_team(&mut self, id: u64, ranks: impl Iterator<Item = u32>) {
        (self.teams.len() == REMEMBERED_TEAMS).then(|| self.teams.clear());
        if self.teams.insert(id) {
            let ranks = Vec::from_iter(ranks);
            self.add(format_args!(
                r#""ph":"M","name":"ucc_team","args":{{"team":"{id:016x}","ranks":{ranks:?}}}"#
            ));
        }
    }

    /// Adds the post of a call. `request` tells it from the others that run, and `arguments` are
    /// the fields of a JSON object.
    pub fn post(&mut self, name: &str, request: u32, arguments: &str) {
        self.add_timed('b', name, request, arguments);
    }

    /// Adds its end.
    pub fn end(&mut self, name: &str, request: u32, outcome: &Result<()>) {
        let error = outcome.as_ref().err().map(|error| format!(r#""error":"{:?}""#, error.kind()));
        self.add_timed('e', name, request, &error.unwrap_or_default());
    }

    fn add_timed(&mut self, phase: char, name: &str, request: u32, arguments: &str) {
        let (time, context) = ((self.epoch.0 + self.epoch.1.elapsed()).as_nanos(), self.context);
        let (micros, nanos) = (time / 1000, time % 1000);
        self.add(format_args!(
            r#""ph":"{phase}","name":"{name}","cat":"ucc","id":"0x{context:x}{request:05x}","ts":{micros}.{nanos:03},"tid":0,"args":{{{arguments}}}"#
        ));
    }

    fn add(&mut self, fields: fmt::Arguments) {
        let mut output = self.output.lock();
        let _ = write!(output.events, ",\n{{{fields},\"pid\":{}}}", self.rank);
        if output.events.len() >= BUFFER_BYTES {
            output.flush();
        }
    }

    /// Writes the events so far.
    pub fn flush(&self) {
        self.output.lock().flush();
    }
}

impl Output {
    fn flush(&mut self) {
        let is_due = !self.events.is_empty() && self.process == std::process::id();
        if let Some(file) = self.file.as_ref().filter(|_| is_due) {
            let written = self.lock(file).and_then(|()| self.append(file));
            let _ = file.unlock();
            if let Err(error) = written {
                logging::defer!(Warn, "the profile in {} ends here: {error}", self.path);
                self.file = None;
            }
        }
        self.events.clear();
    }

    /// The caller holds the engine's lock, so it does not wait for ever for a rank that is stopped.
    fn lock(&self, file: &File) -> io::Result<()> {
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < LONGEST_LOCK_WAIT => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other("another process keeps it locked"));
                }
                // Some cluster file systems have no locks.
                Err(TryLockError::Error(error)) if self.is_shared => return Err(error),
                _ => return Ok(()),
            }
        }
    }

    fn append(&self, file: &File) -> io::Result<()> {
        let (header, mut first) = (self.header.as_bytes(), vec![0; self.header.len()]);
        let is_ours = file.read_exact_at(&mut first, 0).is_ok() && first == header;
        let (offset, header) = match is_ours {
            true => (file.metadata()?.len().saturating_sub(END.len() as u64), &[][..]),
            false => file.set_len(0).map(|()| (0, header))?,
        };
        let bytes = [header, self.events.as_bytes(), END].concat();
        if offset + bytes.len() as u64 > host::max_file_bytes() {
            return Err(io::Error::other("it has reached the limit on file size (ulimit -f)"));
        }
        file.write_all_at(&bytes, offset)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.flush();
    }
}
