//! Draws charts of lines side by side, as SVG.

use std::path::{Path, PathBuf};

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::error::{Error, Result};
use crate::memory::amount;
use crate::output::six_digits;

/// Colours that stay apart for colour-blind readers.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const FONT: &str = "sans-serif";

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// One chart. Both axes are logarithmic, so zeros have no place in it.
pub struct Panel {
    pub label: &'static str,
    /// Whether x is in bytes. Otherwise it is a row of a table, from 1.
    pub is_by_size: bool,
    pub series: Vec<Series>,
}

/// One line.
pub struct Series {
    name: String,
    points: Vec<(f64, f64)>,
}

impl Series {
    /// Sorts points into lines by their names, in the order in which those first come.
    pub fn group(points: impl Iterator<Item = (String, f64, f64)>) -> Vec<Self> {
        let (mut all, mut places) = (Vec::new(), std::collections::HashMap::new());
        for (name, x, y) in points.filter(|(_, x, y)| *x > 0.0 && *y > 0.0 && y.is_finite()) {
            let place = *places.entry(name.clone()).or_insert(all.len());
            all.extend((place == all.len()).then(|| Self { name, points: Vec::new() }));
            all[place].points.push((x, y));
        }
        all.iter_mut().for_each(|it: &mut Self| it.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
        all
    }
}

/// Reads the name of a file to draw in.
pub fn path(text: &str) -> Result<PathBuf, String> {
    match Path::new(text).extension().is_none_or(|it| it.eq_ignore_ascii_case("svg")) {
        true => Ok(text.into()),
        false => Err("--plot draws SVG, so its file must end in .svg".into()),
    }
}

/// Writes an SVG file.
pub fn draw(path: &Path, title: &str, panels: &[Panel]) -> Result {
    let failed = |why: &dyn std::error::Error| {
        Error::Failed(format!("cannot write {}: {why}", path.display()))
    };
    let mut svg = String::new();
    // XML has no way to write a control character.
    let title = title.replace(char::is_control, "\u{fffd}");
    draw_all(&mut svg, &title, panels).map_err(|error| failed(&error))?;
    std::fs::write(path, svg).map_err(|error| failed(&error))
}

fn draw_all(svg: &mut String, title: &str, panels: &[Panel]) -> Drawn {
    let page = SVGBackend::with_string(svg, (1100, 460)).into_drawing_area();
    page.fill(&WHITE)?;
    let areas = page.titled(title, (FONT, 22))?.split_evenly((1, panels.len()));
    areas.iter().zip(panels).try_for_each(|(area, panel)| draw_panel(area, panel))?;
    page.present()
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel) -> Drawn {
    let range = |of: fn(&(f64, f64)) -> f64| {
        let values = || panel.series.iter().flat_map(|series| &series.points).map(of);
        let (low, high) = (values().reduce(f64::min), values().reduce(f64::max));
        low.unwrap_or(1.0) / 1.5..high.unwrap_or(1.0) * 1.5
    };
    let sizes = range(|point| point.0).log_scale().base(2.0);
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(sizes, range(|point| point.1).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style((FONT, 15))
        .x_labels(8)
        .x_label_formatter(&|&x| {
            if panel.is_by_size { amount(x.round() as usize) } else { six_digits(x) }
        })
        .y_label_formatter(&|value| six_digits(*value))
        .x_desc(if panel.is_by_size { "Size" } else { "Row" })
        .y_desc(panel.label)
        .draw()?;

    for (Series { name, points }, colour) in panel.series.iter().zip(COLOURS.iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart
            .draw_series(LineSeries::new(points.clone(), style).point_size(3))?
            .label(name)
            .legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15));
    legend.background_style(WHITE.mix(0.8)).draw()
}
