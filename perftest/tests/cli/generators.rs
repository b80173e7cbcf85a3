//! `--gen`.

use crate::run::{BRIEF, Run, column, folder, perftest};

const PATTERNS: &str = "\
[collective]
type = ALLTOALLV
counts = {
    5, 0, 70000
    0, 0, 1
    9, 300, 2
}

[collective]
counts = {1, 2, 3,  2, 4, 5,  3, 5, 0}
";

#[test]
fn a_file_gives_a_row_for_each_pattern() {
    let folder = folder("patterns");
    std::fs::write(folder.join("p.ini"), PATTERNS).unwrap();
    let run = |flags| {
        let mut command = perftest(&format!("-c alltoallv {BRIEF} --gen file:name={flags}"));
        command.current_dir(&folder);
        command
    };
    assert_eq!(column(&run("p.ini@nrep=2 --np 3").json(), "count"), [70005, 6, 70005, 6]);
    let file = std::fs::File::open(folder.join("p.ini")).unwrap();
    assert_eq!(column(&run("/dev/stdin --np 3").stdin(file).json(), "count"), [70005, 6]);

    run("p.ini")
        .is_refused("p.ini: line 1: this collective has 9 counts, but 2 ranks need 4; use --np 3");
    run("p.ini --np 3 -i").is_refused("rank 0 sends rank 2 70000 elements and gets 9");
    run("missing.ini").is_refused("cannot read missing.ini");
    run("/dev/zero").is_refused("larger than the limit of 64 MiB");
}

#[test]
fn a_matrix_depends_on_its_seed_alone() {
    let count = |kind, seed| {
        let matrix = format!("matrix:kind={kind}@token_size=2@num_tokens=50@tgt_group_size=2");
        let flags = format!("-c alltoallv --np 4 --gen {matrix} --seed {seed} {BRIEF}");
        column(&perftest(&flags).json(), "count")
    };
    assert_eq!([count("normal", 0), count("1", 0)], [[50 * 2 * 500]; 2]);
    assert_eq!(count("2", 5), count("random_tgt_group", 5));
    assert_ne!(count("3", 5), count("3", 6));
}

#[test]
fn counts_grow_by_the_factor() {
    let counts = |flags| column(&perftest(&format!("{flags} {BRIEF}")).json(), "count");
    assert_eq!(counts("--gen exp:min=1k@max=5k"), [1024, 2048, 4096]);
    assert_eq!(counts("-b 1 -e 10 -f 3"), [1, 3, 9]);
    assert_eq!([counts(""), counts("-b 1k"), counts("-e 4")], [[128], [1024], [4]]);
}
