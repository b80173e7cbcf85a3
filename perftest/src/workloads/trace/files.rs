//! Finds the ranks' files in a folder or archive, and decompresses them within a limit.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::names::{self, is_clutter, is_json, is_rank_file};

/// All files together may be this many times the limit for one.
const FILES_AT_LIMIT: u64 = 16;
const MAX_FILES: usize = 100_000;
/// How many levels of lone folders are entered to find the files.
const MAX_DEPTH: usize = 4;
const GZIP: &[u8] = b"\x1f\x8b";
const TAR_BLOCK: u64 = 512;
/// The most bytes between two files of a tar archive, which its reader holds in memory.
const MAX_TAR_HEADERS: u64 = 1 << 20;

/// Takes a file's name and decompressed contents.
type Visit<'a> = &'a mut dyn FnMut(&str, Vec<u8>) -> Result<()>;

/// What was at a path.
pub struct Found {
    /// Whether it is a trace itself, as opposed to a folder or archive.
    pub is_one_file: bool,
    /// The JSON files that were not visited.
    pub left_out: Vec<String>,
}

/// Shows `visit` each file at `path` that has a rank in its name, or else the only JSON file.
pub fn visit(path: &Path, size_limit: u64, visit: Visit) -> Result<Found> {
    let (left_out, first_left_out, foreign) = Default::default();
    let mut unpacker = Unpacker {
        size_limit,
        bytes: 0,
        files: 0,
        visited: 0,
        visit,
        left_out,
        first_left_out,
        foreign,
    };
    let is_one_file = unpack(path, &mut unpacker)?;
    let Unpacker { visited, mut left_out, first_left_out, foreign, visit, .. } = unpacker;
    match (visited, &left_out[..], first_left_out, foreign) {
        (1.., ..) => {}
        (_, [_], Some(bytes), _) => visit(&left_out.remove(0), bytes?)?,
        (_, [], _, Some(foreign)) => return Err(foreign),
        (_, [], ..) => bail!("{}: no files named like 0.json or rank-0.json.gz", path.display()),
        _ => bail!("no name has a rank, as 0.json or rank-0.json has: {}", names::list(&left_out)),
    }
    Ok(Found { is_one_file, left_out })
}

/// Says whether `path` is one trace file.
fn unpack(path: &Path, unpacker: &mut Unpacker) -> Result<bool> {
    let name = path.display().to_string();
    if path.is_dir() {
        return unpacker.folder(path, 0).map(|()| false);
    }
    let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
    let (magic, stream) = peek(&file).with_context(|| name.clone())?;
    if magic.starts_with(b"PK") {
        return unpacker.zip(&name, &file).map(|()| false);
    }
    let (head, stream) = gunzip(stream).and_then(peek).with_context(|| name.clone())?;
    if head.get(257..262) == Some(b"ustar") {
        return unpacker.tar(&name, stream).map(|()| false);
    }
    for (magic, packer) in [(&b"BZh"[..], "bzip2"), (b"\xfd7zXZ", "xz"), (b"(\xb5/\xfd", "zstd")] {
        ensure!(!head.starts_with(magic), "{name} is packed with {packer}: unpack it, or use gzip");
    }
    unpacker.member(&name, least_size(&file), stream).map(|()| true)
}

struct Unpacker<'a> {
    size_limit: u64,
    bytes: u64,
    files: usize,
    /// How many of the files were ranks'.
    visited: usize,
    visit: Visit<'a>,
    /// The JSON files without a rank in their names.
    left_out: Vec<String>,
    /// The contents of the first of those, until a rank's file is found.
    first_left_out: Option<Result<Vec<u8>>>,
    /// What to say of a file in a format that is not read.
    foreign: Option<anyhow::Error>,
}

impl Unpacker<'_> {
    fn folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        let listed = fs::read_dir(folder).and_then(|entries| {
            entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>, _>>()
        });
        let mut paths = listed.with_context(|| format!("cannot list {}", folder.display()))?;
        paths.sort();
        let own_name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        paths.retain(|path| !is_clutter(&own_name(path)));
        let (folders, files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
        for path in files {
            let name = path.display().to_string();
            if self.wants(&name, &own_name(&path)) {
                // Opening a pipe would wait for ever.
                ensure!(path.is_file(), "{name} is not a regular file");
                let file = File::open(&path).with_context(|| format!("cannot open {name}"))?;
                self.take(&name, &own_name(&path), least_size(&file), &file)?;
            }
        }
        match &folders[..] {
            [only] if self.visited == 0 && depth < MAX_DEPTH => self.folder(only, depth + 1),
            _ => Ok(()),
        }
    }

    /// Whether a file is to be opened. `label` is for messages.
    fn wants(&mut self, label: &str, name: &str) -> bool {
        if is_rank_file(name) {
            return true;
        } else if is_json(name) {
            self.left_out.push(label.to_owned());
            return self.visited == 0 && self.left_out.len() == 1;
        } else if self.foreign.is_none() && !is_clutter(name) {
            self.foreign = names::foreign_format(name).map(|error| error.context(label.to_owned()));
        }
        false
    }

    /// Reads a file that is wanted. A fault in one without a rank counts only if it is the trace.
    fn take(&mut self, label: &str, name: &str, size: u64, stream: impl Read) -> Result<()> {
        if is_rank_file(name) {
            self.first_left_out = None;
            return self.member(label, size, stream);
        }
        self.first_left_out = Some(self.contents(label, size, stream));
        Ok(())
    }

    fn tar(&mut self, archive: &str, stream: impl Read) -> Result<()> {
        let damaged = || format!("{archive} is damaged or cut short");
        let allowance = Cell::new(MAX_TAR_HEADERS);
        let mut tar = tar::Archive::new(Rationed { stream, allowance: &allowance });
        for entry in tar.entries().with_context(damaged)? {
            let entry = entry.with_context(damaged)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (label, size) = (format!("{archive}: {name}"), entry.size());
            allowance.set(size.saturating_add(MAX_TAR_HEADERS));
            if entry.header().entry_type().is_file() && self.wants(&label, &name) {
                self.check(&label, size)?;
                self.take(&label, &name, size, entry)?;
            } else {
                // Skipping it still takes decompressing it.
                self.count(&label, size)?;
            }
        }
        // A gzip stream's checksum comes after the archive's end.
        let mut padding = tar.into_inner().stream.take(self.size_limit);
        std::io::copy(&mut padding, &mut std::io::sink()).with_context(damaged).map(drop)
    }

    fn zip(&mut self, archive: &str, file: &File) -> Result<()> {
        let damaged = || format!("{archive} is damaged or cut short");
        let mut zip = zip::ZipArchive::new(file).with_context(damaged)?;
        for index in 0..zip.len() {
            let name = zip.name_for_index(index).unwrap_or_default().replace('\\', "/");
            let label = format!("{archive}: {name}");
            if self.wants(&label, &name) {
                let entry = zip.by_index(index).with_context(|| label.clone())?;
                self.take(&label, &name, entry.size(), entry)?;
            }
        }
        Ok(())
    }

    fn member(&mut self, name: &str, size: u64, stream: impl Read) -> Result<()> {
        let bytes = self.contents(name, size, stream)?;
        self.visited += 1;
        (self.visit)(name, bytes)
    }

    /// Reads a file that is known to have at least `size` bytes.
    fn contents(&mut self, name: &str, size: u64, stream: impl Read) -> Result<Vec<u8>> {
        self.check(name, size)?;
        let mut bytes = Vec::with_capacity(size as usize);
        let most = self.size_limit.saturating_add(1);
        let read = gunzip(stream).and_then(|stream| stream.take(most).read_to_end(&mut bytes));
        read.with_context(|| format!("{name} is damaged or cut short"))?;
        self.count(name, bytes.len() as u64).map(|()| bytes)
    }

    fn count(&mut self, name: &str, size: u64) -> Result<()> {
        self.check(name, size)?;
        (self.bytes, self.files) = (self.bytes + size, self.files + 1);
        ensure!(self.files <= MAX_FILES, "{name}: the trace has over {MAX_FILES} files");
        Ok(())
    }

    fn check(&self, name: &str, size: u64) -> Result<()> {
        let (what, limit) = match size {
            _ if size > self.size_limit => ("the file is", self.size_limit),
            _ if size > self.total_limit() - self.bytes => ("all files are", self.total_limit()),
            _ => return Ok(()),
        };
        bail!("{name}: {what} over the limit of {limit} bytes, decompressed: see --size-limit")
    }

    fn total_limit(&self) -> u64 {
        self.size_limit.saturating_mul(FILES_AT_LIMIT)
    }
}

/// A stream that ends when its allowance, which may be renewed, is used up.
struct Rationed<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.stream.by_ref().take(self.allowance.get()).read(buffer)?;
        self.allowance.set(self.allowance.get() - count as u64);
        Ok(count)
    }
}

/// The first bytes of `stream`, and all of it again.
fn peek<R: Read>(mut stream: R) -> std::io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    stream.by_ref().take(TAR_BLOCK).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(stream)))
}

/// Goes by the contents, since browsers decompress files without renaming them.
fn gunzip<'a>(stream: impl Read + 'a) -> std::io::Result<Box<dyn Read + 'a>> {
    let (head, stream) = peek(stream)?;
    Ok(if head.starts_with(GZIP) {
        Box::new(MultiGzDecoder::new(stream))
    } else {
        Box::new(stream)
    })
}

/// What a file's size shows of its decompressed size, without reading it.
fn least_size(file: &File) -> u64 {
    let (size, mut magic) = (file.metadata().map_or(0, |metadata| metadata.len()), [0; 2]);
    let is_packed = file.read_exact_at(&mut magic, 0).is_ok() && magic == GZIP;
    if is_packed { size / 2 } else { size }
}
