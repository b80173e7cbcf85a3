//! `compare`, on reports of this build and of earlier releases.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::run::{BRIEF, Run, folder, perftest};

fn compare(old: &Path, new: &Path, flags: &str) -> Command {
    let mut command = perftest(&format!("compare {flags}"));
    command.args([old, new]);
    command
}

#[test]
fn a_slower_or_missing_result_fails_only_when_asked() {
    let folder = folder("compare");
    let [old, new, plot] =
        ["old.json", "new & <odd>\u{1}.json", "plot.svg"].map(|name| folder.join(name));
    let mut report = perftest(&format!("-b 1 -e 4 {BRIEF}")).json();
    let mut save = |path: &Path, times: &[f64]| {
        let results = report["results"].as_array_mut().unwrap();
        results.truncate(times.len());
        results.iter_mut().zip(times).for_each(|(it, &time)| it["time_us"]["avg"] = time.into());
        fs::write(path, format!("\u{feff}{report:#}").replace('\n', "\r\n")).unwrap();
    };
    save(&old, &[1.0, 2.0, 4.0]);
    save(&new, &[0.5, 2.0, 64.0]);
    let table = compare(&old, &new, "--fail-above 16").arg("--plot").arg(&plot).text();
    let last = Vec::from_iter(table.lines().nth(3).unwrap().split_whitespace());
    assert_eq!(last, ["ucc", "16", "4.00", "64.00", "16.00"]);
    assert!(table.contains("Geometric mean: 2.000"), "{table}");
    let svg = fs::read_to_string(plot).unwrap();
    assert!(svg.contains("ucc-rs new/old") && svg.contains("new &amp; &lt;odd&gt;\u{fffd}.json"));

    let failed = compare(&old, &new, "--fail-above 1.1").end();
    assert_eq!((failed.code, failed.stdout.matches("regression").count()), (Some(1), 1));
    save(&new, &[1.0, 2.0]);
    assert!(compare(&old, &new, "").text().contains("N/A"));
    assert_eq!(compare(&old, &new, "--fail-above 1.1").end().code, Some(1));
}

#[test]
fn each_released_report_equals_itself_and_others_are_refused() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    for release in fs::read_dir(&samples).unwrap() {
        for name in ["sweep", "overlap", "staging", "halo", "tree", "dlrm", "replay"] {
            let file = release.as_ref().unwrap().path().join(format!("{name}.json"));
            assert!(compare(&file, &file, "--fail-above 1").text().contains("mean: 1.000"));
        }
    }
    let [sweep, halo, csv] =
        ["sweep.json", "halo.json", "sweep.csv"].map(|it| samples.join("0.1.0").join(it));
    compare(&sweep, &halo, "").is_refused("benchmark: sweep in the old and halo in the new");
    compare(&sweep, &csv, "").is_refused("sweep.csv: it is not the output of --format json");
    let later = folder("compare-later").join("later.json");
    let mut report: Value = serde_json::from_slice(&fs::read(&sweep).unwrap()).unwrap();
    report["buffers"] = Value::Null;
    fs::write(&later, report.to_string()).unwrap();
    assert!(compare(&sweep, &later, "").text().contains("in the old and the default in the new"));
    report["results"][0].as_object_mut().unwrap().remove("contender");
    fs::write(&later, report.to_string()).unwrap();
    compare(&sweep, &later, "").is_refused("result 1 has no contender");
    report["format_version"] = 99.into();
    fs::write(&later, report.to_string()).unwrap();
    compare(&sweep, &later, "").is_refused("format_version 99 is a later release's");
}
