//! `ucc_perftest tune`.

use std::path::Path;

use crate::run::{BRIEF, Run, column, folder, perftest};

#[test]
fn the_library_follows_the_file_that_tune_writes() {
    let folder = folder("tune");
    let output = perftest("tune -e 64 -n 3 --threads").current_dir(&folder).text();
    let path = folder.canonicalize().unwrap().join("ucc.conf");
    assert!(output.contains(&format!("UCC_CONFIG_FILE='{}'", path.display())), "{output}");
    // Which algorithms win is up to the machine, so each rule is held to its own word.
    assert_rules_hold(&path);
}

/// Asserts that a file from `tune` on 2 ranks loads and is followed. It gives the number of rules.
pub fn assert_rules_hold(path: &Path) -> usize {
    let selected = |flags: String| {
        let mut command = perftest(&format!("{flags} -d int8 {BRIEF}"));
        column(&command.env("UCC_CONFIG_FILE", path).json(), "algorithm")
    };
    assert_eq!(selected("-c barrier".into()).len(), 1);
    let text = std::fs::read_to_string(path).unwrap();
    let rules = text.lines().filter_map(|line| line.strip_prefix("UCC_TUNE="));
    let rules = Vec::from_iter(rules.flat_map(|rules| rules.split('#')));
    for rule in &rules {
        let parts = Vec::from_iter(rule.split([':', '-']));
        let (collective, bytes) = (parts[0], parts[1].parse::<usize>().unwrap());
        let blocks = if ["allreduce", "bcast", "reduce"].contains(&collective) { 1 } else { 2 };
        let algorithm = selected(format!("-c {collective} -b {0} -e {0}", bytes / blocks));
        assert_eq!(algorithm, [rule.split_once('@').unwrap().1], "{rule}");
    }
    rules.len()
}

#[test]
fn it_replaces_a_file_only_when_asked() {
    let folder = folder("tune-again");
    let path = folder.join("ucc.conf");
    std::fs::write(&path, "# Mine\n").unwrap();
    perftest("tune -c barrier -n 3").current_dir(&folder).is_refused("ucc.conf exists");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "# Mine\n");
    perftest("tune -c barrier -n 3 --force").current_dir(&folder).text();
    assert!(
        std::fs::read_to_string(&path).unwrap().starts_with("# From ucc_perftest tune: 2 ranks")
    );
}
