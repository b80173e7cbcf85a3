//! Walks the files of a folder or archive, and decompresses them within a limit.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::choice::Choice;
use super::foreign;
use super::names::{Naming, file_name, is_clutter, is_json};

/// All files together may be this many times the limit for one.
const FILES_AT_LIMIT: u64 = 16;
const MAX_FILES: usize = 100_000;
/// How many levels of lone folders are entered to find the files.
const MAX_DEPTH: usize = 4;
const GZIP: &[u8] = b"\x1f\x8b";
const TAR_BLOCK: u64 = 512;
/// The most bytes between two files of a tar archive, which its reader holds in memory.
const MAX_TAR_HEADERS: u64 = 1 << 20;

const LINK: &str = "a link or special file";

/// Shows `choice` each file at `path`. Says whether `path` is a trace itself, and no folder or archive.
pub fn visit(path: &Path, size_limit: u64, choice: &mut Choice) -> Result<bool> {
    let mut unpacker = Unpacker { budget: Budget { size_limit, bytes: 0, files: 0 }, choice };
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
    if let Some(format) = foreign::by_contents(&head) {
        return Err(foreign::refusal(format).context(name));
    }
    let bytes = unpacker.budget.contents(&name, least_size(&file), stream)?;
    choice.take(&name, bytes).map(|()| true)
}

struct Unpacker<'a> {
    budget: Budget,
    choice: &'a mut Choice,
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
            let open = || {
                // Opening a pipe would wait for ever.
                ensure!(path.is_file(), "{name} is not a regular file");
                let file = File::open(&path).with_context(|| format!("cannot open {name}"))?;
                Ok((least_size(&file), file))
            };
            self.member(&name, &own_name(&path), open())?;
        }
        match &folders[..] {
            [only] if !self.choice.has_ranks() && depth < MAX_DEPTH => {
                self.folder(only, depth + 1)?
            }
            _ => {
                for folder in folders {
                    self.choice.skip(&folder.display().to_string(), "a subfolder");
                }
            }
        }
        Ok(())
    }

    /// Takes a file's least size and its contents. `label` is for messages. That a file could not be
    /// opened matters only if it is chosen.
    fn member(&mut self, label: &str, name: &str, file: Result<(u64, impl Read)>) -> Result<()> {
        if is_json(name) {
            let contents = || file.and_then(|(size, file)| self.budget.contents(label, size, file));
            return self.choice.offer(label, Naming::of(name), contents);
        }
        let head = file.ok().and_then(|(_, file)| gunzip(file).and_then(peek).ok());
        let format = head.and_then(|(head, _)| foreign::by_contents(&head));
        let renamed = file_name(name).contains(".json").then_some("the name goes on after .json");
        if let Some(reason) = format.or(foreign::by_name(name)).or(renamed)
            && !is_clutter(name)
        {
            self.choice.skip(label, reason);
        }
        Ok(())
    }

    /// An archive is read once, so what a link points to is gone or yet to come.
    fn link(&mut self, label: &str, name: &str) -> Result<()> {
        if is_json(name) && Naming::of(name) != Naming::Plain {
            let fault =
                || Err(anyhow!("{label} is {LINK}: unpack the archive, and replay the folder"));
            return self.choice.offer(label, Naming::of(name), fault);
        } else if !is_clutter(name) {
            self.choice.skip(label, LINK);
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
            let (kind, before) = (entry.header().entry_type(), self.budget.files);
            if kind.is_file() {
                self.member(&label, &name, Ok((size, entry)))?;
            } else if !kind.is_dir() && !kind.is_pax_global_extensions() {
                self.link(&label, &name)?;
            }
            if self.budget.files == before {
                // Skipping it still takes decompressing it.
                self.budget.count(&label, size)?;
            }
        }
        // A gzip stream's checksum comes after the archive's end.
        let mut padding = tar.into_inner().stream.take(self.budget.size_limit);
        std::io::copy(&mut padding, &mut std::io::sink()).with_context(damaged).map(drop)
    }

    fn zip(&mut self, archive: &str, file: &File) -> Result<()> {
        let damaged = || format!("{archive} is damaged or cut short");
        let mut zip = zip::ZipArchive::new(file).with_context(damaged)?;
        for index in 0..zip.len() {
            let name = zip.name_for_index(index).unwrap_or_default().replace('\\', "/");
            let label = format!("{archive}: {name}");
            match zip.by_index(index).with_context(|| label.clone()) {
                Ok(entry) if entry.is_dir() => {}
                Ok(entry) if entry.is_symlink() => self.link(&label, &name)?,
                entry => self.member(&label, &name, entry.map(|entry| (entry.size(), entry)))?,
            }
        }
        Ok(())
    }
}

/// How much has been decompressed.
struct Budget {
    size_limit: u64,
    bytes: u64,
    files: usize,
}

impl Budget {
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
