//! Reads UCC's pattern files: INI sections, each with the matrix of one alltoallv.

use std::io::Read;
use std::path::Path;

use crate::error::{Result, refuse};
use crate::layout::Size;

/// Room for a dozen matrices of 1,000 ranks.
const MAX_BYTES: u64 = 64 << 20;

/// The bytes of a file that is not too large.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    match file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => refuse!("cannot read {}: {error}", path.display()),
        Ok(read) if read as u64 > MAX_BYTES => {
            refuse!("{} is larger than the limit of {} MiB", path.display(), MAX_BYTES >> 20)
        }
        Ok(_) => Ok(bytes),
    }
}

/// A `[collective]` section.
#[derive(Default)]
struct Section {
    line: usize,
    counts: Option<Vec<usize>>,
}

/// Where the reader is in a list of counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Outside,
    /// Lines without a key go on with it.
    Bare,
    /// It ends at a closing brace.
    Braced,
}

/// The matrices in a file, which must be for this many ranks.
pub fn parse(bytes: &[u8], ranks: usize) -> Result<Vec<Size>, String> {
    let mut reader =
        Reader { ranks, sections: Vec::new(), in_collective: false, list: List::Outside };
    for (index, line) in ucc::internals::config::decode(bytes)?.lines().enumerate() {
        let line = line.split(['#', ';']).next().unwrap_or_default().trim();
        if !line.is_empty() {
            reader.line(index + 1, line).map_err(|why| format!("line {}: {why}", index + 1))?;
        }
    }
    match reader.sections.last() {
        None => Err("it has no [collective] section".into()),
        Some(last) if reader.list == List::Braced => {
            Err(format!("line {}: the counts of this collective lack their closing }}", last.line))
        }
        Some(_) => reader.sections.into_iter().map(|section| section.matrix(ranks)).collect(),
    }
}

struct Reader {
    ranks: usize,
    sections: Vec<Section>,
    in_collective: bool,
    list: List,
}

impl Reader {
    fn line(&mut self, number: usize, line: &str) -> Result<(), String> {
        let pair = line.split_once(['=', ':']);
        let header = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if pair.is_none() && header.is_none() && self.list != List::Outside {
            return self.counts(line);
        }
        if std::mem::replace(&mut self.list, List::Outside) == List::Braced {
            return Err("the counts before this line lack their closing }".into());
        }
        if let Some(name) = header {
            self.in_collective = name.trim().eq_ignore_ascii_case("collective");
            if self.in_collective {
                self.sections.push(Section { line: number, counts: None });
            }
            return Ok(());
        }
        let Some((key, value)) = pair else {
            return Err(format!("expected [section] or key = value, not `{}`", excerpt(line)));
        };
        let (key, value) =
            (key.trim().to_ascii_lowercase(), value.trim().trim_matches(['"', '\'']));
        match (key.as_str(), self.sections.last_mut().filter(|_| self.in_collective)) {
            ("counts", None) => Err("counts belong in a [collective] section".into()),
            ("counts", Some(Section { counts: Some(_), .. })) => {
                Err("a second list of counts needs a [collective] line of its own".into())
            }
            ("counts", Some(section)) => {
                (section.counts, self.list) = (Some(Vec::new()), List::Bare);
                self.counts(value)
            }
            ("type", Some(_)) if !value.eq_ignore_ascii_case("alltoallv") => {
                Err(format!("the type is `{}`, but only ALLTOALLV has patterns", excerpt(value)))
            }
            ("team_size", Some(_)) if value.parse() != Ok(self.ranks) => {
                Err(format!("team_size is {}, but {} ranks run (--np)", excerpt(value), self.ranks))
            }
            // UCC's files also have a datatype, flags and a [format] section, which it ignores too.
            _ => Ok(()),
        }
    }

    fn counts(&mut self, mut text: &str) -> Result<(), String> {
        let counts = self.sections.last_mut().and_then(|section| section.counts.as_mut());
        let counts = counts.expect("a list is open");
        if let Some(rest) = text.strip_prefix('{').filter(|_| counts.is_empty()) {
            (text, self.list) = (rest, List::Braced);
        }
        if let Some(rest) = text.strip_suffix('}').filter(|_| self.list == List::Braced) {
            (text, self.list) = (rest, List::Outside);
        }
        for word in text.split([',', ' ', '\t']).filter(|word| !word.is_empty()) {
            let count = word.parse();
            counts.push(count.map_err(|_| format!("`{}` is no count of elements", excerpt(word)))?);
        }
        Ok(())
    }
}

impl Section {
    fn matrix(self, ranks: usize) -> Result<Size, String> {
        let (line, counts) = (self.line, self.counts.unwrap_or_default());
        let (found, needed, side) = (counts.len(), ranks * ranks, counts.len().isqrt());
        if found == needed {
            return Ok(Size::Matrix(counts.chunks(ranks).map(Vec::from).collect()));
        }
        let is_square = found > 0 && side * side == found;
        let advice = if is_square { format!("; use --np {side}") } else { String::new() };
        Err(format!(
            "line {line}: this collective has {found} counts, but {ranks} ranks need {needed}{advice}"
        ))
    }
}

/// The start of some text, fit for a message of one line.
fn excerpt(text: &str) -> String {
    text.chars().take(40).map(|letter| if letter.is_control() { '?' } else { letter }).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn rows(ranks: usize) -> impl Strategy<Value = Vec<Vec<usize>>> {
        vec(vec(any::<usize>(), ranks), ranks)
    }

    proptest! {
        #[test]
        fn matrices_come_back_however_they_are_written(
            matrices in (1..5usize).prop_flat_map(|ranks| vec(rows(ranks), 1..4)),
            comma in select(&[",", ", ", " ,\t", " "][..]),
            row_end in select(&[", ", ",\n   ", "\n", " ; a comment\n\n"][..]),
            braces in select(&[["{", "}"], ["{\n", "\n}"], ["\n{ ", ",}"], ["", ""]][..]),
            newline in select(&["\n", "\r\n", "\r"][..]),
            is_utf16: bool,
        ) {
            let mut text = String::from("\u{feff}# Traffic\n[format]\nversion = 1.0\n");
            for matrix in &matrices {
                let row = |row: &Vec<_>| Vec::from_iter(row.iter().map(usize::to_string)).join(comma);
                let ([open, close], rows) = (braces, Vec::from_iter(matrix.iter().map(row)));
                text += &format!("[Collective]\ntype=alltoallv\ncounts = {open}{}{close}\n", rows.join(row_end));
            }
            let text = text.replace('\n', newline);
            let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
            let read = parse(if is_utf16 { &utf16 } else { text.as_bytes() }, matrices[0].len());
            prop_assert_eq!(read, Ok(matrices.into_iter().map(Size::Matrix).collect()));
        }

        #[test]
        fn any_text_gives_square_matrices_or_one_line(
            words in vec(select(&[
                "[collective]\n", "counts=", "type=", "team_size=", "{", "}", "1", "1,2,3,4", ",",
                "\n", "-", "[", "]", "é", "\0", "#", "99999999999999999999",
            ][..]), 0..14),
        ) {
            match parse(words.concat().as_bytes(), 2) {
                Ok(sizes) => prop_assert!(sizes.iter().all(
                    |size| matches!(size, Size::Matrix(rows) if rows.concat().len() == 4)
                )),
                Err(why) => prop_assert!(!why.contains(char::is_control)),
            }
        }
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, expected) in [
            ("", "it has no [collective] section"),
            ("[collective]\ncounts = {1, 2,\n3, -4}", "line 3: `-4` is no count of elements"),
            ("[collective]\ncounts = {1, 2, 3, 4", "line 1: the counts of this collective lack"),
            (
                "[collective]\ncounts = {1}",
                "line 1: this collective has 1 counts, but 2 ranks need 4",
            ),
            ("[collective]\ntype = BCAST", "line 2: the type is `BCAST`"),
            ("[colective]\ncounts = 1,2,3,4", "line 2: counts belong in a [collective] section"),
            ("[collective]\nteam_size = 4", "line 2: team_size is 4, but 2 ranks run"),
        ] {
            let problem = parse(text.as_bytes(), 2).unwrap_err();
            assert!(problem.starts_with(expected), "{problem}");
        }
    }
}
