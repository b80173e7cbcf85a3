//! Reads the times in a JSON report.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::output::FORMAT_VERSION;

const MAX_BYTES: u64 = 64 << 20;

/// Where a benchmark's report has its times.
struct Shape {
    benchmark: &'static str,
    /// The list of results. Without one, the report is its own only result.
    list: Option<&'static str>,
    /// The fields that name a result, and the one that has its size.
    names: &'static [&'static str],
    size: Option<&'static str>,
    /// A JSON pointer, and the microseconds in its unit.
    time: (&'static str, f64),
}

const fn shape(
    benchmark: &'static str,
    list: Option<&'static str>,
    names: &'static [&'static str],
    size: Option<&'static str>,
    time: (&'static str, f64),
) -> Shape {
    Shape { benchmark, list, names, size, time }
}

const RESULTS: Option<&str> = Some("results");
const SHAPES: [Shape; 8] = [
    shape("sweep", RESULTS, &["contender"], Some("bytes"), ("/time_us/avg", 1.0)),
    shape("race", RESULTS, &["contender", "collective"], Some("block_bytes"), ("/time_us", 1.0)),
    shape("overlap", RESULTS, &["flow", "count"], None, ("/collective/together_us", 1.0)),
    shape("staging", RESULTS, &[], Some("bytes"), ("/direct_us", 1.0)),
    shape("halo", RESULTS, &["rank"], None, ("/total_ms", 1e3)),
    shape("tree", None, &["benchmark"], None, ("/tree_seconds", 1e6)),
    shape("dlrm", Some("regions"), &["name"], None, ("/latency_us/p50", 1.0)),
    shape("replay", Some("collectives"), &["collective"], None, ("/total_us", 1.0)),
];

/// What a time is of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub name: String,
    pub bytes: Option<u64>,
}

pub struct Results {
    report: Value,
    /// In microseconds, in the report's order.
    pub times: Vec<(Key, f64)>,
}

impl Results {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
        let text = ucc::internals::config::decode(&bytes).map_err(anyhow::Error::msg)?;
        let report: Value = serde_json::from_str(&text)
            .map_err(|error| anyhow!("it is not the output of --format json: {error}"))?;
        let shape = SHAPES.iter().find(|shape| report["benchmark"] == shape.benchmark);
        let (Some(shape), Some(version)) = (shape, report["format_version"].as_u64()) else {
            bail!("it is no report of ucc_perftest: it lacks format_version or a known benchmark");
        };
        ensure!(
            version <= FORMAT_VERSION.into(),
            "its format_version {version} is a later release's"
        );
        let entries = match shape.list {
            Some(list) => report[list].as_array().with_context(|| format!("it has no {list}"))?,
            None => std::slice::from_ref(&report),
        };
        let time = |(place, entry): (usize, &Value)| {
            let (pointer, scale) = shape.time;
            let time = entry.pointer(pointer).and_then(Value::as_f64).filter(|&time| time >= 0.0);
            let time = time.with_context(|| format!("result {place} has no time at {pointer}"))?;
            let bytes = shape.size.map(|field| {
                entry[field].as_u64().with_context(|| format!("result {place} has no {field}"))
            });
            let name = |&field: &&str| {
                let name = entry.get(field).map(text_of);
                name.with_context(|| format!("result {place} has no {field}"))
            };
            let names = shape.names.iter().map(name).collect::<Result<Vec<_>>>()?;
            Ok((Key { name: names.join(" "), bytes: bytes.transpose()? }, time * scale))
        };
        let times = (1..).zip(entries).map(time).collect::<Result<_>>()?;
        Ok(Self { report, times })
    }

    /// One of the report's own fields, unless it is absent.
    pub fn field(&self, name: &str) -> Option<String> {
        let text = |it: &Value| if it.is_null() { "the default".into() } else { text_of(it) };
        self.report.get(name).map(text)
    }
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.escape_debug().to_string())
}
