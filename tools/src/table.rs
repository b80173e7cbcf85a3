//! Text in aligned columns.

/// Lays out rows of cells. The columns in `numeric` are aligned to the right.
pub fn table(rows: &[Vec<String>], numeric: std::ops::Range<usize>) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0)
    };
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(column, cell)| match width(column) {
            width if numeric.contains(&column) => format!("{cell:>width$}"),
            width => format!("{cell:width$}"),
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
