//! The table of `--format full`, with a line for each size and contender.

use super::row::Row;
use crate::output::cells;

pub fn titles(has_contenders: bool) -> String {
    let numbers =
        ["Count", "Size, B", "avg, us", "p50, us", "p99, us", "algbw, GB/s", "busbw, GB/s"];
    let contender = has_contenders.then_some("Contender");
    cells(contender.into_iter().chain(numbers).chain(["Result"])) + "  Route"
}

pub fn line(row: &Row, has_contenders: bool) -> String {
    let Row { time_us: time, route, .. } = row;
    let numbers = [time.spread.avg, time.p50, time.p99].map(Some).into_iter();
    let numbers = numbers.chain([row.algorithm_gb_per_s, row.bus_gb_per_s.map(|bus| bus.avg)]);
    let numbers = numbers.map(|number| number.map_or("N/A".into(), |it| format!("{it:.2}")));
    let parts = [route.transport.as_deref(), route.algorithm, route.flow.as_deref()];
    let parts =
        parts.into_iter().chain([route.staged.then_some("staged"), route.mpi_version.as_deref()]);
    [
        cells(has_contenders.then_some(&row.contender)),
        cells([row.count, row.bytes]),
        cells(numbers),
        cells([if row.checked { "checked" } else { "N/A" }]),
        format!("  {}", Vec::from_iter(parts.flatten()).join(", ")),
    ]
    .concat()
    .trim_end()
    .to_owned()
}
