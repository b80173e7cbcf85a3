//! Names the formats that are not read.

use super::names::file_name;

const PICKLE: &str = "a Python pickle, as PyTorch's flight recorder writes";
const BZIP2: &str = "a file packed with bzip2";
const XZ: &str = "a file packed with xz";
const ZSTD: &str = "a file packed with zstd";
const SQLITE: &str = "an SQLite database";
const ARCHIVE: &str = "an archive among other files";

const ENDINGS: [(&str, &str); 17] = [
    (".et", "a Chakra trace in Protobuf"),
    (".pb", "a Protobuf file"),
    (".pkl", PICKLE),
    (".pickle", PICKLE),
    (".nsys-rep", "a report of Nsight Systems"),
    (".qdrep", "a report of Nsight Systems"),
    (".sqlite", SQLITE),
    (".otf2", "an OTF2 trace"),
    (".pftrace", "a Perfetto trace"),
    (".bz2", BZIP2),
    (".xz", XZ),
    (".zst", ZSTD),
    (".lz4", "a file packed with lz4"),
    (".7z", "a file packed with 7-Zip"),
    (".tar", ARCHIVE),
    (".tgz", ARCHIVE),
    (".zip", ARCHIVE),
];

/// The format that a file's first bytes show.
pub fn by_contents(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x80, 2..=5, ..] => Some(PICKLE),
        [b'B', b'Z', b'h', ..] => Some(BZIP2),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(XZ),
        [b'(', 0xb5, b'/', 0xfd, ..] => Some(ZSTD),
        _ => head.starts_with(b"SQLite format 3").then_some(SQLITE),
    }
}

/// The format that the end of a file's name shows.
pub fn by_name(path: &str) -> Option<&'static str> {
    let name = file_name(path);
    ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, format)| *format)
}

pub fn refusal(format: &str) -> anyhow::Error {
    anyhow::anyhow!("this is {format}, which replay does not read: it takes JSON, plain or gzipped")
}
