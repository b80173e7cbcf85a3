//! What released versions wrote and took, in `samples/<version>`. Those files never change.

use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::run::{BRIEF, Run, perftest};
use crate::workloads::on_stand_in;

/// Each sample's name, and the flags that made it.
const REPORTS: [(&str, &str); 8] = [
    ("sweep", "-c allreduce -b 8 -e 8 -n 3 -w 1"),
    ("overlap", "overlap -e 1k -n 2 --kernel-ms 2 --flows copy-engine"),
    ("halo", "halo -m host --np 1 --iterations 2"),
    ("tree", "tree --np 2 -d 10 -i 2 --verbose"),
    ("staging", "staging 10 -m host -n 2"),
    ("dlrm", "dlrm -m host --num-batches 1 --warmup-batches 0"),
    ("replay", "replay dlrm_np2 -m host -n 1"),
    ("replay-dry-run", "replay dlrm_np2 --dry-run"),
];

fn releases() -> Vec<PathBuf> {
    let samples = read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")).unwrap();
    let releases = Vec::from_iter(samples.map(|release| release.unwrap().path()));
    assert!(!releases.is_empty());
    releases
}

fn sample(release: &Path, name: &str) -> String {
    read_to_string(release.join(name)).unwrap()
}

fn report(release: &Path, name: &str) -> Value {
    serde_json::from_str(&sample(release, &format!("{name}.json"))).unwrap()
}

/// Asserts that `new` has every field of `old`, with the same type. It may have more.
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (name, old) in old {
                let path = format!("{path}.{name}");
                assert_keeps(old, new.get(name).unwrap_or_else(|| panic!("{path} is gone")), &path);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            assert!(old.is_empty() || !new.is_empty(), "{path} is empty");
            old.iter().zip(new).for_each(|(old, new)| assert_keeps(old, new, path));
        }
        (Value::Null, _) => {}
        (Value::Number(old), Value::Number(new)) => {
            assert!(old.is_f64() || !new.is_f64(), "{path}")
        }
        _ => assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{path}"),
    }
}

#[test]
fn json_reports_keep_their_fields() {
    for release in releases() {
        for (name, flags) in REPORTS {
            let mut command = if name == "overlap" { on_stand_in(flags) } else { perftest(flags) };
            let (old, new) = (report(&release, name), command.current_dir(&release).json());
            assert_keeps(&old, &new, name);
            for field in ["format_version", "benchmark"] {
                assert!(!old[field].is_null() && old[field] == new[field], "{name}.{field}");
            }
        }
    }
}

#[test]
fn csv_columns_keep_their_places() {
    let new = perftest(&format!("--format csv {BRIEF}")).text();
    for release in releases() {
        let old = sample(&release, "sweep.csv");
        let [old, new] = [&old, &new].map(|csv| format!("{},", csv.lines().next().unwrap()));
        assert!(new.starts_with(&old), "{new}");
    }
}

#[test]
fn a_trace_holds_the_same_calls() {
    let calls = |report: Value| {
        let rows = report["collectives"].as_array().unwrap().iter();
        Vec::from_iter(rows.map(|row| ["collective", "calls", "bytes"].map(|it| row[it].clone())))
    };
    for release in releases() {
        let new = perftest("replay dlrm_np2 -m host -n 1").current_dir(&release).json();
        assert_eq!(calls(new), calls(report(&release, "replay")));
    }
}

#[test]
fn each_rule_of_a_tuned_file_selects_its_algorithm() {
    for release in releases() {
        assert!(crate::tune::assert_rules_hold(&release.join("ucc.conf")) > 0);
    }
}

#[test]
fn flags_stay() {
    for release in releases() {
        for line in sample(&release, "flags.txt").lines() {
            let (command, flags) = line.split_once(':').unwrap();
            let help = perftest(&format!("{} --help", &command["ucc_perftest".len()..])).text();
            for flag in flags.split_whitespace() {
                let is_listed = |line: &str| {
                    let words = line.split([' ', ',']).filter(|word| !word.is_empty());
                    words.take_while(|word| word.starts_with('-')).any(|word| word == flag)
                };
                assert!(help.lines().any(is_listed), "{command} {flag}");
            }
        }
    }
}
