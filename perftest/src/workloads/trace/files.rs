//! Finds the ranks' files in a folder or archive, and decompresses them within a limit.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::entry::Recording;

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

/// Shows `visit` each trace file at `path`, and says whether `path` is itself one.
pub fn visit(path: &Path, size_limit: u64, visit: Visit) -> Result<bool> {
    let mut unpacker = Unpacker { size_limit, bytes: 0, files: 0, visit };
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
    visit: Visit<'a>,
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
        let (folders, mut files): (Vec<_>, _) = paths.into_iter().partition(|path| path.is_dir());
        files.retain(|path| is_rank_file(&own_name(path)));
        if let ([], [only], true) = (&files[..], &folders[..], depth < MAX_DEPTH) {
            return self.folder(only, depth + 1);
        }
        for path in files {
            let name = path.display().to_string();
            // Opening a pipe would wait for ever.
            ensure!(path.is_file(), "{name} is not a regular file");
            let file = File::open(&path).with_context(|| format!("cannot open {name}"))?;
            self.member(&name, least_size(&file), &file)?;
        }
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
            if entry.header().entry_type().is_file() && is_rank_file(&name) {
                self.member(&label, size, entry)?;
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
            if is_rank_file(&name) {
                let label = format!("{archive}: {name}");
                let entry = zip.by_index(index).with_context(|| label.clone())?;
                self.member(&label, entry.size(), entry)?;
            }
        }
        Ok(())
    }

    /// Reads a file that is known to have at least `size` bytes.
    fn member(&mut self, name: &str, size: u64, stream: impl Read) -> Result<()> {
        self.check(name, size)?;
        let mut bytes = Vec::with_capacity(size as usize);
        let most = self.size_limit.saturating_add(1);
        let read = gunzip(stream).and_then(|stream| stream.take(most).read_to_end(&mut bytes));
        read.with_context(|| format!("{name} is damaged or cut short"))?;
        self.count(name, bytes.len() as u64)?;
        (self.visit)(name, bytes)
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

/// What editors and macOS leave beside a file.
fn is_clutter(path: &str) -> bool {
    let is_hidden = |part: &str| part.starts_with(['.', '~']) && part != "." && part != "..";
    path.split('/').any(|part| is_hidden(part) || part == "__MACOSX")
}

/// A JSON file with a number in its name.
fn is_rank_file(path: &str) -> bool {
    let lower = path.to_ascii_lowercase();
    let name = lower.trim_end_matches(".gz").trim_end_matches(".txt");
    let is_json = name.ends_with(".json") || name.ends_with(".jsonl");
    is_json && !is_clutter(path) && !numbers_in(name).is_empty()
}

/// The numbers in the last part of a path, from the right.
fn numbers_in(path: &str) -> Vec<usize> {
    let name = path.rsplit_once('/').or(path.rsplit_once(": ")).map_or(path, |parts| parts.1);
    let runs = name.rsplit(|c: char| !c.is_ascii_digit()).filter(|run| !run.is_empty());
    runs.map(|run| run.parse().unwrap_or(usize::MAX)).collect()
}

/// Orders the files by the number in their names that counts up from 0: `3.json`, `rank-3.json`,
/// `rank3_of_8.json`.
pub fn in_rank_order(recordings: Vec<Recording>) -> Result<Vec<Recording>> {
    ensure!(!recordings.is_empty(), "no files named like 0.json, rank0.json or rank-0.json.gz");
    let numbers: Vec<_> = recordings.iter().map(|recording| numbers_in(&recording.file)).collect();
    let column = |place: usize| -> Vec<usize> {
        numbers.iter().map(|numbers| numbers.get(place).copied().unwrap_or(usize::MAX)).collect()
    };
    // The best place is the one that gives the most ranks a file. On a tie it is the last.
    let places = 0..numbers.iter().map(Vec::len).max().unwrap_or(0);
    let ranks = places.rev().map(column).max_by_key(|ranks| {
        let valid = ranks.iter().filter(|&&rank| rank < ranks.len());
        valid.collect::<std::collections::HashSet<_>>().len()
    });
    let mut ranked: Vec<_> = ranks.unwrap_or_default().into_iter().zip(recordings).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    for (expected, (rank, recording)) in ranked.iter().enumerate() {
        let file = &recording.file;
        if *rank < expected {
            bail!("{} and {file} are both for rank {rank}", ranked[expected - 1].1.file);
        }
        ensure!(*rank == expected, "rank {expected} has no file: the next is {file}");
    }
    Ok(ranked.into_iter().map(|(_, recording)| recording).collect())
}
