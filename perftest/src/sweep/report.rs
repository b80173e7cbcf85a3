//! Prints a sweep's results: as UCC's table, side by side, as CSV or as JSON.

use std::fmt::Display;

use serde::Serialize;
use ucc::Collective::{Gather, Gatherv, Scatter, Scatterv};

use super::flags::{BufferKind, Format, Sweep};
use super::full;
use super::row::Row;
use crate::check::Input;
use crate::contender::Posting;
use crate::error::Result;
use crate::layout::{Case, Operation};
use crate::output::{Machine, cells, note, print, print_json, six_digits};
use crate::plot::{self, Panel, Series};
use crate::rank::Rank;
use crate::rivals::OURS;
use crate::timing::IterationMode;

const CSV_HEADER: &str = "collective,memory,datatype,ranks,contender,count,bytes,iterations,avg_us,\
    min_us,max_us,p50_us,p99_us,bus_avg_gb_per_s,bus_max_gb_per_s,bus_min_gb_per_s,ratio,transport,\
    algorithm,flow,staged,device,mpi_version";

/// The results so far. Only the first rank's prints.
pub struct Report<'a> {
    flags: &'a Sweep,
    case: &'a Case,
    machine: Machine,
    is_silent: bool,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Json<'a> {
    collective: &'a str,
    datatype: Option<&'a str>,
    reduction: Option<&'a str>,
    in_place: bool,
    #[serde(flatten)]
    posting: Posting,
    buffers: Option<BufferKind>,
    iteration_mode: IterationMode,
    input: Option<Input>,
    results: &'a [Row],
}

impl<'a> Report<'a> {
    /// Starts a report. All ranks call it.
    pub fn new(flags: &'a Sweep, rank: &Rank, case: &'a Case) -> Result<Self> {
        if rank.is_first() {
            flags.plot.as_deref().map(crate::output::ensure_writable).transpose()?;
        }
        flags.ends().remind(rank, ", as in UCC; for bytes use --min-bytes and --max-bytes");
        let (machine, is_silent) = (Machine::survey(rank)?, !rank.is_first());
        Ok(Self { flags, case, machine, is_silent, rows: Vec::new() })
    }

    /// Takes all contenders' results at one size.
    pub fn add(&mut self, rows: Vec<Row>) -> Result {
        if self.is_silent {
            return Ok(());
        }
        let mut lines = Vec::new();
        match self.flags.format {
            Format::Table => {
                if self.rows.is_empty() {
                    lines.extend([self.preamble(), self.titles(&rows)]);
                }
                lines.push(self.table_line(&rows));
            }
            Format::Full => {
                if self.rows.is_empty() {
                    lines.extend([self.preamble(), full::titles(rows.len() > 1)]);
                }
                lines.extend(rows.iter().map(|row| full::line(row, rows.len() > 1)));
            }
            Format::Csv => {
                lines.extend(self.rows.is_empty().then(|| CSV_HEADER.to_owned()));
                lines.extend(rows.iter().map(|row| self.csv_line(row)));
            }
            Format::Json => {}
        }
        self.rows.extend(rows);
        if lines.is_empty() { Ok(()) } else { print(lines.join("\n")) }
    }

    /// Prints what needs all results, and draws the plot.
    pub fn finish(self) -> Result {
        let Self { flags, case, machine, rows, .. } = &self;
        let Some(first) = rows.first() else { return Ok(()) };
        if let Some(path) = &flags.plot {
            let place = machine.devices.first().or(machine.processors.first());
            let (name, datatype, memory) = (case.operation.name(), case.datatype, machine.memory);
            let place = place.map_or(String::new(), |place| format!(", {place}"));
            let title = format!("{name}, {datatype}, {memory}, {} ranks{place}", machine.ranks);
            let time = self.panel("Time, µs", |row| row.time_us.spread.avg);
            let bus =
                self.panel("Bus bandwidth, GB/s", |row| row.bus_gb_per_s.map_or(0.0, |it| it.avg));
            plot::draw(path, &title, &[time, bus])?;
        }
        match flags.format {
            Format::Table => {
                staging_notes(rows).try_for_each(print)?;
                let own = rows.iter().filter(|row| row.contender == first.contender);
                let total: f64 = own.map(|row| row.time_us.spread.max).sum();
                print(format!("Total time: {} ms", six_digits(total / 1000.0)))?;
                note(match first.checked {
                    true => "the result was checked at every size, on every rank",
                    false => "this operation has no result that could be checked",
                });
                Ok(())
            }
            Format::Full | Format::Csv => Ok(()),
            Format::Json => print_json(
                "sweep",
                Some(machine),
                &Json {
                    collective: case.operation.name(),
                    datatype: self.datatype(),
                    reduction: case.operation.reduces().then(|| case.op.name()),
                    in_place: case.in_place,
                    posting: flags.posting,
                    buffers: Some(flags.buffers)
                        .filter(|&kind| machine.devices.is_empty() || kind != BufferKind::Malloc),
                    iteration_mode: flags.iteration_mode,
                    input: flags.input,
                    results: rows,
                },
            ),
        }
    }

    /// A line for each contender.
    fn panel(&self, label: &'static str, value: fn(&Row) -> f64) -> Panel {
        let name = |contender: &str| match contender {
            OURS if self.flags.rivals.libucc.is_some() => "--libucc".into(),
            OURS => "ucc-rs".into(),
            "copy-engine" | "executor" | "cold" => format!("ucc-rs, {contender}"),
            other => other.into(),
        };
        let points =
            self.rows.iter().map(|row| (name(&row.contender), row.bytes as f64, value(row)));
        Panel { label, is_by_size: true, series: Series::group(points) }
    }

    fn datatype(&self) -> Option<&str> {
        self.case.operation.moves_data().then(|| self.case.datatype.name())
    }

    fn preamble(&self) -> String {
        let (case, operation) = (self.case, self.case.operation);
        let title = match (operation, operation.name()) {
            (Operation::ReduceDt, _) => "Reduce DT".to_owned(),
            (Operation::ReduceDtStrided, _) => "Reduce DT strided".to_owned(),
            (_, name) => name[..1].to_uppercase() + &name[1..],
        };
        let (small, large) = (self.flags.schedule(false), self.flags.schedule(true));
        let line = |label: &str, value: &dyn Display| format!("{label:24}{value}\n");
        let devices = self.machine.devices.join(", ");
        [
            line("Collective:", &title),
            line("Memory type:", &self.machine.memory),
            if devices.is_empty() { String::new() } else { line("Device:", &devices) },
            line("Datatype:", &case.datatype),
            line("Reduction:", &or_na(operation.reduces().then(|| case.op.name()))),
            line("Inplace:", &or_na(operation.has_in_place().then_some(u8::from(case.in_place)))),
            line("Warmup:", &""),
            line("  small", &small.warmup),
            line("  large", &large.warmup),
            line("Iterations:", &""),
            line("  small", &small.iterations),
            line("  large", &large.iterations),
        ]
        .concat()
    }

    fn titles(&self, rows: &[Row]) -> String {
        let (mut upper, mut lower) = (cells(["Count", "Size"]), cells(["", ""]));
        if let [first, others @ ..] = rows
            && !others.is_empty()
        {
            let ratios = format!("Over {}", first.contender);
            let mut groups = vec![("Time, us", rows), (&ratios, others)];
            groups.extend(self.flags.full.then_some(("Bus Bandwidth, GB/s", rows)));
            for (title, rows) in groups {
                // A title may be wider than its columns, so each ends where they end.
                lower += &cells(rows.iter().map(|row| &row.contender));
                upper += &format!(" {title:>0$}", lower.len().saturating_sub(upper.len() + 1));
            }
        } else {
            upper += &format!("{:>24}", "Time, us");
            lower += &cells(["avg", "min", "max"]);
            if self.flags.full {
                upper += &format!("{:>42}", "Bus Bandwidth, GB/s");
                lower += &cells(["avg", "max", "min"]);
            }
        }
        format!("{upper}\n{lower}")
    }

    fn table_line(&self, rows: &[Row]) -> String {
        let (first, operation) = (&rows[0], self.case.operation);
        // Ranks other than the root leave these early, so only the slowest has moved all the bytes.
        let is_uneven =
            matches!(operation.collective(), Some(Gather | Gatherv | Scatter | Scatterv));
        let (mut numbers, bandwidths): (Vec<_>, Vec<_>) = if let [row] = rows {
            let (time, bus) = (row.time_us.spread, row.bus_gb_per_s);
            let even = bus.filter(|_| !is_uneven);
            let bus = [even.map(|bus| bus.avg), even.map(|bus| bus.max), bus.map(|bus| bus.min)];
            ([time.avg, time.min, time.max].map(Some).into(), bus.into())
        } else {
            let times = rows.iter().map(|row| Some(row.time_us.spread.avg));
            let ratios = rows[1..].iter().map(|row| Some(row.ratio));
            let bus =
                |row: &Row| row.bus_gb_per_s.map(|bus| if is_uneven { bus.min } else { bus.avg });
            (times.chain(ratios).collect(), rows.iter().map(bus).collect())
        };
        numbers.extend(bandwidths.into_iter().filter(|_| self.flags.full));
        let sizes = [first.count, first.bytes].map(|size| operation.moves_data().then_some(size));
        let numbers = numbers.into_iter().map(|number| number.map(|number| format!("{number:.2}")));
        cells(sizes.map(or_na)) + &cells(numbers.map(or_na))
    }

    fn csv_line(&self, row: &Row) -> String {
        let Row { contender, count, bytes, iterations, time_us: time, route, .. } = row;
        let (name, datatype) = (self.case.operation.name(), self.datatype().unwrap_or_default());
        let Machine { memory, ranks, devices, .. } = &self.machine;
        let times = [time.spread.avg, time.spread.min, time.spread.max, time.p50, time.p99];
        let bus = row.bus_gb_per_s.map_or([None; 3], |bus| [bus.avg, bus.max, bus.min].map(Some));
        let numbers = times.map(Some).into_iter().chain(bus).chain([Some(row.ratio)]);
        let numbers =
            Vec::from_iter(numbers.map(|number| number.map(six_digits).unwrap_or_default()));
        let (staged, mpi_version) =
            (route.staged, route.mpi_version.as_deref().unwrap_or_default());
        let route = [route.transport.as_deref(), route.algorithm, route.flow.as_deref()];
        let (numbers, route) = (numbers.join(","), route.map(Option::unwrap_or_default).join(","));
        let [device, mpi_version] =
            [&devices.join(" + "), mpi_version].map(|text| text.replace([',', '"'], " "));
        format!(
            "{name},{memory},{datatype},{ranks},{contender},{count},{bytes},{iterations},{numbers},\
             {route},{staged},{device},{mpi_version}"
        )
    }
}

/// Says which sizes were not read in place, since their times are not those of the GPUs' links.
fn staging_notes(rows: &[Row]) -> impl Iterator<Item = String> {
    let ways = [(true, "pinned host memory"), (false, "device memory")];
    ways.into_iter().filter_map(|(through_host, memory)| {
        let is_staged = |row: &&Row| row.route.staged && row.route.through_host == through_host;
        let sizes = rows.iter().filter(is_staged).map(|row| row.bytes);
        let (least, most) = (sizes.clone().min()?, sizes.max()?);
        Some(format!("Staged through {memory} on rank 0, at sizes from {least} to {most}"))
    })
}

fn or_na(value: Option<impl ToString>) -> String {
    value.map_or("N/A".into(), |value| value.to_string())
}
