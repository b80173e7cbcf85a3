//! The sizes that a sweep goes through: `-b`, `-e` and `-f`, or `--gen`.

mod matrix;
mod pattern_file;

use std::path::PathBuf;

use self::matrix::Traffic;
use crate::cli::{self, one_of};
use crate::error::{Error, Result};
use crate::layout::{Case, Size};
use crate::rank::Rank;

/// Where sizes come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Generator {
    /// Counts that grow by a factor.
    Exponential { min: usize, max: usize },
    /// The matrices of a file.
    File { path: PathBuf, repeats: usize },
    /// A random matrix.
    Matrix { traffic: Traffic, repeats: usize },
}

/// The `name=value` parts of a generator.
struct Options<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Options<'a> {
    fn parse(text: &'a str, known: &[&str]) -> Result<Self, String> {
        let option = |part: &'a str| match part.split_once('=') {
            Some((name, value)) if known.contains(&name) => Ok((name, value)),
            _ => Err(format!("`{part}` is no NAME=VALUE: {}", one_of(known.iter().copied()))),
        };
        let parts = text.split('@').filter(|part| !part.is_empty());
        parts.map(option).collect::<Result<_, _>>().map(Self)
    }

    fn get<T>(&self, name: &str, read: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
        let value = self.0.iter().rfind(|option| option.0 == name).map(|option| read(option.1));
        value.transpose().map_err(|why| format!("{name}: {why}"))
    }

    fn positive(&self, name: &str, default: usize) -> Result<usize, String> {
        Ok(self.get(name, cli::at_least::<1>)?.unwrap_or(default))
    }
}

impl Generator {
    /// Reads the value of `--gen`.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.split_once(':').unwrap_or((text, "")) {
            ("exp", rest) => {
                let options = Options::parse(rest, &["min", "max"])?;
                let min = options.get("min", cli::count)?.ok_or("expected exp:min=N[@max=M]")?;
                let max = options.get("max", cli::count)?.unwrap_or(min);
                if min > max {
                    return Err(format!("min ({min}) is above max ({max})"));
                }
                Ok(Self::Exponential { min, max })
            }
            ("file", rest) => {
                // A path may hold an @ of its own.
                let (name, rest) = rest.split_at(rest.rfind("@nrep=").unwrap_or(rest.len()));
                let path = name.strip_prefix("name=").filter(|path| !path.is_empty());
                let path = path.ok_or("expected file:name=PATH[@nrep=N]")?.into();
                let repeats = Options::parse(rest, &["nrep"])?.positive("nrep", 1)?;
                Ok(Self::File { path, repeats })
            }
            ("matrix", rest) => {
                let known = ["kind", "nrep", "token_size", "num_tokens", "tgt_group_size"];
                let options = Options::parse(rest, &known)?;
                let traffic = Traffic::new(&options)?;
                Ok(Self::Matrix { traffic, repeats: options.positive("nrep", 1)? })
            }
            _ => Err(one_of(["exp:...", "file:...", "matrix:..."])),
        }
    }

    /// The sizes, and how many times to go through them. All ranks call it, and get the same.
    pub fn sizes(
        &self,
        rank: &Rank,
        case: &Case,
        factor: usize,
        seed: u64,
    ) -> Result<(Vec<Size>, usize)> {
        Ok(match self {
            Self::Exponential { min, max } => (exponential(*min, *max, factor), 1),
            Self::File { path, repeats } => {
                // One reader, since the file may be a pipe or be missing on other nodes.
                let bytes = rank.share(|| pattern_file::read(path))?;
                let refusal = |why| Error::Refused(format!("{}: {why}", path.display()));
                (pattern_file::parse(&bytes, rank.size()).map_err(refusal)?, *repeats)
            }
            Self::Matrix { traffic, repeats } => {
                (vec![traffic.matrix(rank.size(), case.datatype.bytes(), seed)?], *repeats)
            }
        })
    }
}

/// The counts from `min` on, each `factor` times the last, that do not exceed `max`.
pub fn exponential(min: usize, max: usize, factor: usize) -> Vec<Size> {
    let next = |count: &usize| count.checked_mul(factor).map(|next| next.max(1));
    let counts = std::iter::successors(Some(min), next);
    counts.take_while(|&count| count <= max).map(Size::Even).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_leave_zero_and_never_overflow() {
        assert_eq!(exponential(0, 10, 3), [0, 1, 3, 9].map(Size::Even));
        assert_eq!(exponential(1 << 63, usize::MAX, 2), [Size::Even(1 << 63)]);
    }

    #[test]
    fn generators_read_as_in_ucc() {
        let exponential = |min, max| Ok(Generator::Exponential { min, max });
        assert_eq!(Generator::parse("exp:min=1k@max=4M"), exponential(1 << 10, 4 << 20));
        assert_eq!(Generator::parse("exp:min=7"), exponential(7, 7));
        let file = Generator::File { path: "/home/a@b/p.ini".into(), repeats: 3 };
        assert_eq!(Generator::parse("file:name=/home/a@b/p.ini@nrep=3"), Ok(file));
        assert!(Generator::parse("matrix:tokens=4").unwrap_err().contains("num_tokens"));
    }
}
