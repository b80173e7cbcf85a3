//! Draws time and bandwidth against size, with a line for each contender.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::row::Row;
use crate::error::{Error, Result};
use crate::memory::amount;

/// Colours that stay apart for colour-blind readers.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const FONT: &str = "sans-serif";

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// Writes an SVG file.
pub fn draw(path: &Path, title: &str, rows: &[Row]) -> Result {
    let failed = |why: &dyn std::error::Error| {
        Error::Failed(format!("cannot write {}: {why}", path.display()))
    };
    let mut svg = String::new();
    draw_both(&mut svg, title, rows).map_err(|error| failed(&error))?;
    std::fs::write(path, svg).map_err(|error| failed(&error))
}

fn draw_both(svg: &mut String, title: &str, rows: &[Row]) -> Drawn {
    let page = SVGBackend::with_string(svg, (1100, 460)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, right) = page.titled(title, (FONT, 22))?.split_horizontally(550);
    let time = |row: &Row| row.time_us.spread.avg;
    let bandwidth = |row: &Row| row.bus_gb_per_s.map_or(0.0, |bus| bus.avg);
    panel(&left, "Time, µs", rows, time)?;
    panel(&right, "Bus bandwidth, GB/s", rows, bandwidth)?;
    page.present()
}

/// A chart with two logarithmic axes, on which zeros have no place.
fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    label: &str,
    rows: &[Row],
    value: fn(&Row) -> f64,
) -> Drawn {
    let shown = Vec::from_iter(rows.iter().filter(|row| row.bytes > 0 && value(row) > 0.0));
    let range = |of: &dyn Fn(&Row) -> f64| {
        let values = || shown.iter().map(|row| of(row));
        let (low, high) = (values().reduce(f64::min), values().reduce(f64::max));
        low.unwrap_or(1.0) / 1.5..high.unwrap_or(1.0) * 1.5
    };
    let sizes = range(&|row| row.bytes as f64).log_scale().base(2.0);
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(sizes, range(&value).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style((FONT, 15))
        .x_labels(8)
        .x_label_formatter(&|bytes| amount(bytes.round() as usize))
        .y_label_formatter(&|value| super::report::six_digits(*value))
        .x_desc("Size")
        .y_desc(label)
        .draw()?;

    let mut names = Vec::new();
    for row in &shown {
        if !names.contains(&&row.contender) {
            names.push(&row.contender);
        }
    }
    for (name, colour) in names.into_iter().zip(COLOURS.into_iter().cycle()) {
        let own = shown.iter().filter(|row| &row.contender == name);
        let mut points = Vec::from_iter(own.map(|row| (row.bytes as f64, value(row))));
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let style = colour.filled().stroke_width(2);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(points, style).point_size(3))?.label(name).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15));
    legend.background_style(WHITE.mix(0.8)).draw()
}
