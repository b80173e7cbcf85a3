//! The values that steer selection: `TUNE` rules, radices by size, and pipelines.

use ucc_plan::Collective;

use super::value::{bounds, expected, is_any};
use super::{Bytes, Value};

/// The kinds of memory that a rule covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memories {
    host: bool,
    device: bool,
}

impl Memories {
    const ALL: Self = Self { host: true, device: true };

    fn parse(text: &str) -> Option<Self> {
        let mut all = Self { host: false, device: false };
        for name in text.split(',').map(str::trim) {
            if is_any(name, &["host", "cpu"]) {
                all.host = true;
            } else if is_any(name, &["cuda", "cuda_managed", "cuda-managed", "cudamanaged"]) {
                all.device = true;
            } else if !is_any(name, &["rocm", "rocm_managed", "rocm-managed", "rocmmanaged"]) {
                return None;
            }
        }
        Some(all)
    }

    /// Whether device memory, or else host memory, is among them.
    pub fn covers(self, on_device: bool) -> bool {
        if on_device { self.device } else { self.host }
    }
}

/// How a rule names an algorithm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AlgorithmName {
    /// By its position among those of the collective.
    Number(usize),
    /// By its name.
    Name(String),
}

/// One `#`-separated part of a `TUNE` value. An empty list covers everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// The collectives that it covers.
    pub collectives: Vec<Collective>,
    /// Ranges of bytes.
    pub sizes: Vec<(usize, usize)>,
    /// The kinds of memory.
    pub memories: Option<Memories>,
    /// Ranges of ranks.
    pub team_sizes: Vec<(usize, usize)>,
    /// The score that it gives.
    pub score: Option<u32>,
    /// The algorithm that it asks for.
    pub algorithm: Option<AlgorithmName>,
}

fn size_range(text: &str) -> Result<(usize, usize), String> {
    if !text.contains('-') {
        return Err(format!("`{text}` is no range of sizes such as 0-4k"));
    }
    bounds::<Bytes>(text).map(|(low, high)| (low.0, high.0))
}

fn list<T>(text: &str, item: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    text.split(',').map(|part| item(part.trim())).collect()
}

fn collective(name: &str) -> Result<Collective, String> {
    Collective::from_name(name).ok_or_else(|| {
        let names = Collective::ALL.map(Collective::name);
        let hint = super::names::nearest(&name.to_lowercase(), names);
        let hint = hint.map(|hint| format!(" (did you mean {hint}?)")).unwrap_or_default();
        format!("`{name}` is no collective, memory type, range, score or @algorithm{hint}")
    })
}

impl Rule {
    /// Whether it gives an algorithm by name, rather than by a number that each layer has.
    pub fn names_algorithm(&self) -> bool {
        matches!(self.algorithm, Some(AlgorithmName::Name(_)))
    }

    /// Whether it gives a score of 0 to all algorithms.
    pub fn switches_off(&self) -> bool {
        self.algorithm.is_none() && self.score == Some(0)
    }

    /// Fields may come in any order, since each has a form of its own.
    fn parse(text: &str) -> Result<Self, String> {
        let mut rule = Self::default();
        for field in text.split(':').map(str::trim).filter(|field| !field.is_empty()) {
            if !rule.add(field)? {
                return Err(format!(
                    "`{field}` is the second field of its kind in `{text}`; `#` separates rules"
                ));
            }
        }
        if rule.score.is_none() && rule.algorithm.is_none() {
            return Err(format!("the rule `{text}` has neither a score nor an @algorithm"));
        }
        rule.collectives.sort_by_key(|&collective| collective as u8);
        Ok(rule)
    }

    /// Says whether the field was the first of its kind.
    fn add(&mut self, field: &str) -> Result<bool, String> {
        use std::mem::replace;
        Ok(if let Some(name) = field.strip_prefix('@').map(str::trim) {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(format!("`{field}` is no algorithm; `#` separates rules"));
            }
            let by_name = |_| AlgorithmName::Name(name.to_lowercase());
            self.algorithm
                .replace(name.parse().map_or_else(by_name, AlgorithmName::Number))
                .is_none()
        } else if let Some(inside) = field.strip_prefix('[') {
            let inside = inside.strip_suffix(']').ok_or(format!("`{field}` lacks its `]`"))?;
            replace(&mut self.team_sizes, list(inside, bounds::<usize>)?).is_empty()
        } else if let Ok(score) = usize::parse(field) {
            self.score.replace(score.try_into().unwrap_or(u32::MAX)).is_none()
        } else if let Some(memories) = Memories::parse(field) {
            self.memories.replace(memories).is_none()
        } else if field.starts_with(|c: char| c.is_ascii_digit()) {
            replace(&mut self.sizes, list(field, size_range)?).is_empty()
        } else {
            replace(&mut self.collectives, list(field, collective)?).is_empty()
        })
    }
}

/// The rules of a `TUNE` setting, such as `allreduce:0-4k:host:[2-8]:inf:@knomial#bcast:@1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tune(pub Vec<Rule>);

impl Value for Tune {
    fn parse(text: &str) -> Result<Self, String> {
        let rules = text.split('#').map(str::trim).filter(|rule| !rule.is_empty());
        rules.map(Rule::parse).collect::<Result<_, _>>().map(Self)
    }

    fn syntax() -> String {
        "rules joined by #, each collectives:sizes:memory:[team sizes]:score:@algorithm".into()
    }
}

/// A number that may depend on the message size, such as `0-8k:host:8,8k-1m:4,2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BySize {
    ranges: Vec<((usize, usize), Memories, Option<usize>)>,
    otherwise: Option<usize>,
}

impl BySize {
    /// Whether some call would get `value`.
    pub fn holds(&self, value: usize) -> bool {
        self.ranges.iter().map(|range| range.2).chain([self.otherwise]).any(|it| it == Some(value))
    }

    /// The value for a call, or `None` for `auto`. As in UCC, a range holds both its ends and the
    /// first that fits counts.
    pub fn at(&self, bytes: usize, on_device: bool) -> Option<usize> {
        let found = self.ranges.iter().find(|((low, high), memories, _)| {
            (*low..=*high).contains(&bytes) && memories.covers(on_device)
        });
        found.map_or(self.otherwise, |range| range.2)
    }
}

impl Value for BySize {
    fn parse(text: &str) -> Result<Self, String> {
        let mut value = Self::default();
        let mut plain = 0;
        for part in text.split(',') {
            let (range, memories, number) =
                match *part.split(':').map(str::trim).collect::<Vec<_>>() {
                    [number] => {
                        value.otherwise = Value::parse(number).map_err(|_| expected::<Self>())?;
                        plain += 1;
                        continue;
                    }
                    [range, number] | [range, "", number] => (range, Some(Memories::ALL), number),
                    [range, memory, number] => (range, Memories::parse(memory), number),
                    _ => return Err(expected::<Self>()),
                };
            let memories = memories.filter(|_| !range.is_empty()).ok_or_else(expected::<Self>)?;
            value.ranges.push((size_range(range)?, memories, Value::parse(number)?));
        }
        if plain > 1 { Err(expected::<Self>()) } else { Ok(value) }
    }

    fn syntax() -> String {
        "a number, auto, or numbers by size such as 0-8k:host:8,8k-1m:4,2".into()
    }
}

/// How a large call is cut into fragments that overlap: `n` for not at all, or fields such as
/// `thresh=256K:fragsize=64K:nfrags=2:pdepth=2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pipeline {
    /// Calls up to this size are not cut.
    pub threshold: usize,
    /// The largest fragment.
    pub fragment_bytes: usize,
    /// The fewest fragments.
    pub least_fragments: usize,
    /// How many fragments are in flight at once.
    pub depth: usize,
}

impl Value for Pipeline {
    fn parse(text: &str) -> Result<Self, String> {
        let mut pipeline = Self {
            threshold: usize::MAX,
            fragment_bytes: usize::MAX,
            least_fragments: 2,
            depth: 2,
        };
        if bool::parse(text) == Ok(false) {
            return Ok(pipeline);
        }
        pipeline.threshold = 0;
        // A plan fixes the order of its fragments itself.
        let is_order = |field: &&str| is_any(field, &["ordered", "parallel", "sequential"]);
        for field in text.split(':').map(str::trim).filter(|field| !is_order(field)) {
            let (key, value) = field.split_once('=').ok_or_else(expected::<Self>)?;
            let (key, value) = (key.trim().to_lowercase(), value.trim());
            let positive = |number| match number {
                0 => Err(format!("{key} must be at least 1")),
                _ => Ok(number),
            };
            match key.as_str() {
                "thresh" => pipeline.threshold = Bytes::parse(value)?.0,
                "fragsize" => pipeline.fragment_bytes = positive(Bytes::parse(value)?.0)?,
                "nfrags" => pipeline.least_fragments = positive(usize::parse(value)?)?,
                "pdepth" => pipeline.depth = positive(usize::parse(value)?)?,
                _ => return Err(expected::<Self>()),
            }
        }
        Ok(pipeline)
    }

    fn syntax() -> String {
        "n, or fields such as thresh=256K:fragsize=64K:nfrags=2:pdepth=2".into()
    }
}
