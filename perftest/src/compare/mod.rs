//! `compare`: the ratios of the times in two JSON reports.

mod results;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};

use clap::Args;

use self::results::{Key, Results};
use crate::error::{Error, Result, refuse};
use crate::output::{aligned, print};
use crate::plot::{self, Panel, Series};

/// The fields in which two runs may differ on purpose. The output says so if they do.
const CONDITIONS: &str = "version processors devices ranks rank_kind memory datatype reduction \
    in_place persistent stream_ordered legacy_stream graph buffers iteration_mode input tables \
    mini_batch_size image_size kernel slice_method overlap base elements trace_ranks";

#[derive(Args)]
pub struct Compare {
    /// A report from --format json
    #[arg(value_name = "OLD.json")]
    old: PathBuf,

    /// One of the same benchmark
    #[arg(value_name = "NEW.json")]
    new: PathBuf,

    /// Exit with 1 if a new time is more than this many times the old one, such as 1.1, or is missing
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    fail_above: Option<f64>,

    /// Draw the times and their ratios
    #[arg(long, value_name = "FILE.svg", value_parser = plot::path)]
    plot: Option<PathBuf>,
}

fn ratio(text: &str) -> Result<f64, String> {
    let ratio = text.parse().ok().filter(|ratio: &f64| ratio.is_finite() && *ratio > 0.0);
    ratio.ok_or_else(|| "expected a ratio, such as 1.1 for 10% slower".into())
}

/// The old and the new time of one result. One may be missing.
struct Pair {
    key: Key,
    times: [Option<f64>; 2],
}

impl Pair {
    /// A time of zero was too short to measure.
    fn ratio(&self) -> Option<f64> {
        Some(self.times[1]? / self.times[0]?).filter(|ratio| ratio.is_normal())
    }
}

impl Compare {
    pub fn run(&self) -> Result<u8> {
        let read = |path: &Path| {
            let refusal = |why| Error::Refused(format!("cannot read {}: {why:#}", path.display()));
            Results::read(path).map_err(refusal)
        };
        let (old, new) = (read(&self.old)?, read(&self.new)?);
        let difference = |field: &str| {
            let (old, new) = old.field(field).zip(new.field(field)).filter(|(a, b)| a != b)?;
            Some(format!("{field}: {old} in the old and {new} in the new"))
        };
        if let Some(difference) = ["benchmark", "collective"].into_iter().find_map(difference) {
            refuse!("the reports differ in their {difference}");
        }
        let pairs = pair_up(&old, &new);
        let logarithms = Vec::from_iter(pairs.iter().filter_map(Pair::ratio).map(f64::ln));
        if logarithms.is_empty() {
            refuse!("the reports have no size and contender in common");
        }
        if let Some(path) = &self.plot {
            let title = format!("{} against {}", self.new.display(), self.old.display());
            plot::draw(path, &title, &panels(&pairs))?;
        }

        let mut lines = self.table(&pairs);
        let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
        lines.push(format!("Geometric mean: {mean:.3}. Above 1, the new run is slower."));
        let differences = CONDITIONS.split_whitespace().filter_map(difference);
        lines.extend(differences.map(|difference| format!("The runs differ in {difference}.")));
        // The verdict counts even if nobody reads the table.
        let printed = print(lines.join("\n"));
        match (self.fail_above, pairs.iter().filter(|pair| self.fails(pair)).count()) {
            (Some(limit), failed @ 1..) => Err(Error::Failed(format!(
                "{failed} of {} times are missing or above {limit} times the old one",
                pairs.len()
            ))),
            _ => printed.map(|()| 0),
        }
    }

    fn fails(&self, pair: &Pair) -> bool {
        let is_above = |limit| pair.ratio().is_some_and(|ratio| ratio > limit);
        self.fail_above.is_some_and(|limit| pair.times[1].is_none() || is_above(limit))
    }

    fn table(&self, pairs: &[Pair]) -> Vec<String> {
        let number = |number: Option<f64>| number.map_or("N/A".into(), |it| format!("{it:.2}"));
        let row = |pair: &Pair| {
            let Pair { key, times: [old, new] } = pair;
            let size = key.bytes.map(|bytes| bytes.to_string()).unwrap_or_default();
            let mark = if self.fails(pair) { "regression" } else { "" };
            let [old, new, ratio] = [*old, *new, pair.ratio()].map(number);
            vec![key.name.clone(), size, old, new, ratio, mark.into()]
        };
        let size = if pairs[0].key.bytes.is_some() { "Size, B" } else { "" };
        let titles = ["", size, "Old, us", "New, us", "New/old", ""].map(String::from).to_vec();
        aligned(&Vec::from_iter(std::iter::once(titles).chain(pairs.iter().map(row))), &[0, 5])
    }
}

/// In the old report's order, and then the results that only the new has. Repeats pair in turn.
fn pair_up(old: &Results, new: &Results) -> Vec<Pair> {
    let (mut pairs, mut unpaired) = (Vec::new(), HashMap::<_, VecDeque<_>>::new());
    for (key, time) in &old.times {
        unpaired.entry(key).or_default().push_back(pairs.len());
        pairs.push(Pair { key: key.clone(), times: [Some(*time), None] });
    }
    for (key, time) in &new.times {
        match unpaired.get_mut(key).and_then(VecDeque::pop_front) {
            Some(place) => pairs[place].times[1] = Some(*time),
            None => pairs.push(Pair { key: key.clone(), times: [None, Some(*time)] }),
        }
    }
    pairs
}

fn panels(pairs: &[Pair]) -> [Panel; 2] {
    let is_by_size = pairs.iter().any(|pair| pair.key.bytes.is_some_and(|bytes| bytes > 0));
    let points = |title: &'static str, value: fn(&Pair) -> Option<f64>| {
        (1..).zip(pairs).filter_map(move |(row, pair)| {
            let (name, x) = match pair.key.bytes.filter(|_| is_by_size) {
                Some(bytes) if pair.key.name == crate::rivals::OURS => ("ucc-rs", bytes),
                Some(bytes) => (&*pair.key.name, bytes),
                None => ("", row),
            };
            Some((format!("{name} {title}").trim().to_owned(), x as f64, value(pair)?))
        })
    };
    let times = points("old", |pair| pair.times[0]).chain(points("new", |pair| pair.times[1]));
    let ratios = Series::group(points("new/old", Pair::ratio));
    [
        Panel { label: "Time, µs", is_by_size, series: Series::group(times) },
        Panel { label: "New time over old", is_by_size, series: ratios },
    ]
}
