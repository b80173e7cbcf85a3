//! Reads the values of flags that several commands take.

use ucc::config::{Bytes, Value};
use ucc::{Collective, Datatype, Op};

use crate::error::{Result, refuse};
use crate::output::note;
use crate::rank::Rank;

/// Reads a number such as `512`, `4k` or `8M`.
pub fn count(text: &str) -> Result<usize, String> {
    let count = Bytes::parse(text.trim()).ok().map(|count| count.0);
    let count = count.filter(|&count| count != usize::MAX);
    count.ok_or_else(|| "expected a whole number such as 512, 4k or 8M".into())
}

/// Reads a [`count`] of at least `LEAST`.
pub fn at_least<const LEAST: usize>(text: &str) -> Result<usize, String> {
    let count = count(text)?;
    if count < LEAST { Err(format!("it must be at least {LEAST}")) } else { Ok(count) }
}

/// The first and last count, from `-b` and `-e`. Given alone, either moves the other's default as
/// far as need be.
pub fn count_range(given: [Option<usize>; 2], [first, last]: [usize; 2]) -> Result<[usize; 2]> {
    Ok(match given {
        [Some(first), Some(last)] if first > last => refuse!("-b ({first}) is above -e ({last})"),
        [Some(first), Some(last)] => [first, last],
        [Some(first), None] => [first, last.max(first)],
        [None, Some(last)] => [first.min(last), last],
        [None, None] => [first, last],
    })
}

/// A count of elements as it was given.
#[derive(Clone, Debug)]
pub struct Elements {
    pub count: usize,
    /// The text, if it ends in `B` as a size in bytes would.
    pub as_bytes: Option<String>,
}

/// Reads a [`count`] of at least `LEAST` elements.
pub fn elements<const LEAST: usize>(text: &str) -> Result<Elements, String> {
    let as_bytes = text.trim().ends_with(['b', 'B']).then(|| text.to_owned());
    Ok(Elements { count: at_least::<LEAST>(text)?, as_bytes })
}

/// `-b` and `-e`, as they were given.
pub struct Ends<'a>(pub [&'a Option<Elements>; 2]);

impl Ends<'_> {
    pub fn counts(&self) -> [Option<usize>; 2] {
        self.0.map(|given| given.as_ref().map(|given| given.count))
    }

    /// Has the first rank point out each that is written as if it were bytes.
    pub fn remind(&self, rank: &Rank, advice: &str) {
        for (flag, given) in ["-b", "-e"].into_iter().zip(self.0).filter(|_| rank.is_first()) {
            if let Some(Elements { count, as_bytes: Some(text) }) = given {
                note(format!("{flag} {text} is {count} elements, not bytes{advice}"));
            }
        }
    }
}

/// Whether `text` means the operation `name`, also as nccl-tests, OSU and PyTorch spell it.
pub fn means(text: &str, name: &str) -> bool {
    let bare =
        |text: &str| text.replace(['_', '-'], "").to_lowercase().replace("broadcast", "bcast");
    bare(text) == bare(name)
}

/// Reads the name of a collective.
pub fn collective(text: &str) -> Result<Collective, String> {
    let found = Collective::ALL.into_iter().find(|known| means(text, known.name()));
    found.ok_or_else(|| one_of(Collective::ALL.map(Collective::name)))
}

/// Reads the name of a datatype, or what C and PyTorch call it.
pub fn datatype(text: &str) -> Result<Datatype, String> {
    let name = match &*text.to_lowercase() {
        "half" | "fp16" => "float16",
        "bf16" => "bfloat16",
        "float" | "fp32" => "float32",
        "double" | "fp64" => "float64",
        "int" => "int32",
        _ => text,
    };
    Datatype::from_name(name).ok_or_else(|| one_of(Datatype::predefined().map(Datatype::name)))
}

/// Reads the name of a reduction.
pub fn op(text: &str) -> Result<Op, String> {
    Op::from_name(text).ok_or_else(|| one_of(Op::predefined().map(|op| op.name())))
}

/// Says which names would have been right.
pub fn one_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    format!("expected one of {}", Vec::from_iter(names).join(", "))
}

#[test]
fn a_lone_end_of_the_range_moves_the_other() {
    let range = |first, last| count_range([first, last], [4, 16]).ok();
    assert_eq!([range(None, Some(2)), range(None, Some(8))], [Some([2, 2]), Some([4, 8])]);
    assert_eq!([range(Some(32), None), range(Some(8), None)], [Some([32, 32]), Some([8, 16])]);
    assert_eq!(range(Some(8), Some(2)), None);
}
