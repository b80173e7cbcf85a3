//! Cuts a file into entries, and reads their fields.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserializer;
use serde::de::{Error as _, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::MAX_ENTRIES;
use super::entry::{Format, letters};

/// No count or rank is larger, so that sums and sizes in bytes cannot overflow.
pub const MAX_NUMBER: usize = 1 << 40;
/// The longest entry that is parsed as a whole, which takes many times its size.
const MAX_ENTRY_BYTES: usize = 16 << 20;

/// The error for what PyTorch's profiler exports, often into the folder of the traces.
#[derive(Debug)]
pub struct Timeline;

impl Timeline {
    pub const NAME: &str = "a profiler timeline, not a trace of ExecutionTraceObserver";
}

impl fmt::Display for Timeline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "this is {}", Self::NAME)
    }
}

/// Takes an array, an object with `nodes`, or one entry after another. The entries stay text.
pub fn outline(text: &str) -> Result<(Format, Vec<&RawValue>)> {
    match text.trim_start().bytes().next() {
        None => bail!("the file is empty"),
        Some(b'[') => return Ok((Format::Basic, list(text)?)),
        Some(b'{') => {}
        Some(_) => bail!("this is no trace: JSON starts with [ or {{"),
    }
    let mut objects = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let first = objects.next().context("the file is empty")?.map_err(broken)?;
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(first.get()).map_err(broken)?;
    let field = |name| fields.iter().find(|(key, _)| letters(key) == name).map(|field| *field.1);
    if let Some(nodes) = field("nodes") {
        ensure!(objects.next().is_none(), "something follows the end of the execution trace");
        ensure!(nodes.get().starts_with('['), "\"nodes\" is not a list");
        return Ok((Format::Execution, list(nodes.get())?));
    }
    ensure!(field("traceevents").is_none(), Timeline);
    ensure!(
        field("entries").and(field("pgconfig")).is_none(),
        "this is a dump of PyTorch's flight recorder: record an execution trace"
    );
    ensure!(
        field("comms").or(field("compute")).is_some(),
        "this is no trace: expected a list of entries, or an object with \"nodes\""
    );
    let entries = std::iter::once(Ok(first)).chain(objects).take(MAX_ENTRIES + 1);
    Ok((Format::Basic, entries.collect::<Result<_, _>>().map_err(broken)?))
}

fn list(text: &str) -> Result<Vec<&RawValue>> {
    struct Collect<'a, 'b>(&'b mut Vec<&'a RawValue>);

    impl<'a> Visitor<'a> for Collect<'a, '_> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<(), A::Error> {
            while let Some(entry) = list.next_element()? {
                if self.0.len() == MAX_ENTRIES {
                    return Err(A::Error::custom(format!("over {MAX_ENTRIES} entries")));
                }
                self.0.push(entry);
            }
            Ok(())
        }
    }

    let (mut entries, mut parser) = (Vec::new(), serde_json::Deserializer::from_str(text));
    let read = parser.deserialize_seq(Collect(&mut entries));
    read.map_err(broken).with_context(|| format!("entry {}", entries.len() + 1))?;
    parser.end().map_err(broken)?;
    Ok(entries)
}

fn broken(error: serde_json::Error) -> anyhow::Error {
    if error.is_eof() {
        anyhow!("the file is cut short at line {} column {}", error.line(), error.column())
    } else {
        anyhow!("broken JSON: {error}")
    }
}

/// An object whose keys match in any case. A null counts as absent.
pub struct Fields(BTreeMap<String, Value>);

impl Fields {
    pub fn parse(entry: &RawValue) -> Result<Self> {
        ensure!(entry.get().len() <= MAX_ENTRY_BYTES, "it is over {MAX_ENTRY_BYTES} bytes long");
        Self::of(serde_json::from_str(entry.get()).map_err(broken)?)
    }

    pub fn of(value: Value) -> Result<Self> {
        let Value::Object(fields) = value else { bail!("{} is not an object", brief(&value)) };
        let given = fields.into_iter().filter(|(_, value)| !value.is_null());
        Ok(Self(given.map(|(key, value)| (letters(&key), value)).collect()))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(&letters(key))
    }

    pub fn optional<T>(&self, key: &str, read: fn(&Value) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(|value| read(value).with_context(|| format!("{key:?}"))).transpose()
    }

    pub fn required<T>(&self, key: &str, read: fn(&Value) -> Result<T>) -> Result<T> {
        self.optional(key, read)?.with_context(|| format!("{key:?} is missing"))
    }
}

/// A count or a rank, also if written as `8.0` or `"8"`.
pub fn number(value: &Value) -> Result<usize> {
    let number = match value {
        Value::String(text) if text == super::text::NOT_FINITE => bail!("it is no finite number"),
        // "1.000" is a thousand to some and one to others.
        Value::String(text) => text.trim().parse::<u64>().ok().map(|number| number as f64),
        _ => value.as_f64(),
    };
    match number.filter(|number| *number >= 0.0 && number.fract() == 0.0) {
        Some(number) if number <= MAX_NUMBER as f64 => Ok(number as usize),
        Some(_) => bail!("{} is beyond the limit of {MAX_NUMBER}", brief(value)),
        None => bail!("{} is not a whole number of 0 or more", brief(value)),
    }
}

pub fn numbers(value: &Value) -> Result<Vec<usize>> {
    let list = value.as_array().with_context(|| format!("{} is not a list", brief(value)))?;
    let numbers: Vec<_> = list.iter().map(number).collect::<Result<_>>()?;
    total(&numbers)?;
    Ok(numbers)
}

pub fn total(counts: &[usize]) -> Result<usize> {
    let total = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
    ensure!(total <= MAX_NUMBER, "the counts add up to more than {MAX_NUMBER}");
    Ok(total)
}

pub fn string(value: &Value) -> Result<String> {
    value.as_str().map(str::to_owned).with_context(|| format!("{} is not a string", brief(value)))
}

pub fn flag(value: &Value) -> Result<bool> {
    match &*label(value).to_lowercase() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => bail!("{} is neither true nor false", brief(value)),
    }
}

/// An identifier, the same whether written as `7`, `7.0` or `"7"`.
pub fn label(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(number) => number.to_string().trim_end_matches(".0").to_owned(),
        Value::Array(parts) => parts.iter().map(label).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn brief(value: &Value) -> String {
    let text = value.to_string();
    if text.len() <= 40 { text } else { text.chars().take(40).chain("...".chars()).collect() }
}
