//! Finding and reading `ucc.conf`.

use std::ffi::{CStr, OsStr};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::section::{Condition, Section};
use super::{Config, Entry, bare_name, unquoted};
use crate::{Error, ErrorKind, Result};

const MAX_BYTES: u64 = 4 << 20;

/// The first of UCC's default locations that holds a file.
pub(super) fn find_default(home: Option<&str>) -> Option<PathBuf> {
    let personal = home.map(|home| Path::new(home).join("ucc.conf"));
    let installed = || Some(library_path()?.parent()?.parent()?.join("share/ucc.conf"));
    personal.filter(|path| path.is_file()).or_else(|| installed().filter(|path| path.is_file()))
}

/// The shared library or program that holds this code.
fn library_path() -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` only compares the address. It fills `info`, for which zeros are valid too,
    // with a name that lives as long as this code is loaded.
    let name = unsafe {
        libc::dladdr(library_path as *const _, info.as_mut_ptr());
        CStr::from_ptr(info.assume_init().dli_fname.as_ref()?)
    };
    Some(PathBuf::from(OsStr::from_bytes(name.to_bytes()))).filter(|path| path.is_absolute())
}

pub(super) fn read(path: &Path, prefix: Option<&str>) -> Result<Config> {
    let refuse = |why: String| {
        let message = format!("cannot read {} (UCC_CONFIG_FILE): {why}", path.display());
        Error::new(ErrorKind::Config, message)
    };
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|f| f.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| refuse(error.to_string()))? as u64 > MAX_BYTES {
        return Err(refuse(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    parse(&decode(&bytes).map_err(refuse)?, &path.display().to_string(), prefix)
}

/// The text of a file as any editor may have saved it, with plain line ends and no byte-order mark.
///
/// Names and values are ASCII, so any encoding without a byte-order mark is read as UTF-8.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let text = text.trim_end_matches('\0');
    if text.contains('\0') {
        return Err("it has zero bytes, so it is binary, or UTF-16 without a byte-order mark: \
                    save text as UTF-8"
            .into());
    }
    let text = text.replace(['\u{feff}', '\u{200b}', '\u{1a}'], "").replace('\u{a0}', " ");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn parse(text: &str, path: &str, prefix: Option<&str>) -> Result<Config> {
    let mut config = Config::default();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        let origin = format!("{path}, line {}", index + 1);
        add_line(&mut config, line, &origin, prefix)
            .map_err(|why| Error::new(ErrorKind::Config, format!("{origin}: {why}")))?;
    }
    Ok(config)
}

fn add_line(
    config: &mut Config,
    line: &str,
    origin: &str,
    prefix: Option<&str>,
) -> Result<(), String> {
    let is_comment = |text: &str| text.is_empty() || text.starts_with(['#', ';']);
    if is_comment(line) {
        return Ok(());
    }
    let shown = || line.chars().take(80).collect::<String>().escape_debug().to_string();
    if let Some(header) = line.strip_prefix('[') {
        let inside = header.split_once(']').filter(|(_, rest)| is_comment(rest.trim()));
        let inside = inside.ok_or_else(|| format!("`{}` must end in `]`", shown()))?.0;
        let condition = Condition::parse(inside)?;
        config.sections.push(Section {
            condition,
            entries: Default::default(),
            origin: origin.into(),
        });
        return Ok(());
    }
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let pair = line.strip_prefix("export ").unwrap_or(line).split_once('=');
    let pair = pair.map(|(name, value)| (name.trim().to_uppercase(), value));
    let (variable, value) = pair
        .filter(|(name, _)| is_name(name))
        .ok_or_else(|| format!("expected NAME=value, a [section] or a # comment: `{}`", shown()))?;
    let name = match variable.split_once("_UCC_") {
        Some((client, name)) if Some(client) == prefix => name.to_owned(),
        Some(_) => return Ok(()), // Another client's.
        None => bare_name(&variable),
    };
    let value = unquoted(without_comment(value, name.ends_with("TUNE"))).to_owned();
    let entries = config.sections.last_mut().map_or(&mut config.entries, |last| &mut last.entries);
    match entries.get(&name) {
        Some(first) if first.variable == variable && first.value != value => {
            return Err(format!("{variable} already has another value ({})", first.origin));
        }
        Some(first) if first.variable.len() > variable.len() => {} // The client's own wins.
        _ => drop(entries.insert(name, Entry { variable, value, origin: origin.into() })),
    }
    Ok(())
}

/// A comment starts at a `;` or `#` after a space and outside quotes. In `TUNE`, `#` also joins
/// rules, and does so if what follows starts like one.
fn without_comment(value: &str, has_rules: bool) -> &str {
    let quote = value.trim_start().chars().next().filter(|c| ['"', '\''].contains(c));
    let closing = quote.and_then(|quote| value.match_indices(quote).nth(1)).map_or(0, |at| at.0);
    let starts_comment = |&(at, mark): &(usize, &str)| {
        let rest = value[at + 1..].split('#').next().unwrap_or("");
        let word = rest.split_whitespace().next().unwrap_or("");
        let is_rule = rest.contains('@') || word.trim_end_matches(':').contains(':');
        at > closing && value[..at].ends_with([' ', '\t']) && !(has_rules && mark == "#" && is_rule)
    };
    value.match_indices(['#', ';']).find(starts_comment).map_or(value, |(at, _)| &value[..at])
}
