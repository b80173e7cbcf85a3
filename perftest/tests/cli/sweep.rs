//! The sweep on host memory, and its formats.

use ucc::internals::Reducer;
use ucc::{Collective, Datatype, Op};

use crate::run::{BRIEF, Run, column, folder, perftest};

/// A table with each measured number blanked out, and its place kept.
fn without_times(table: &str) -> String {
    let blank = |cell: &[u8]| {
        if cell.contains(&b'.') { *b"           #" } else { cell.try_into().unwrap() }
    };
    let line = |line: &str| match line.contains('.') {
        true if line.starts_with("Total time: ") && line.ends_with(" ms") => "Total".to_owned(),
        true => String::from_utf8(line.as_bytes().chunks(12).flat_map(blank).collect()).unwrap(),
        false => line.to_owned(),
    };
    Vec::from_iter(table.lines().map(line)).join("\n")
}

#[test]
fn the_table_has_the_lines_and_columns_of_ucc() {
    let table = perftest("-c alltoall -F -m host -b 1k -e 2k -d float32 -n 4 -w 2").text();
    let expected = [
        "Collective:             Alltoall",
        "Memory type:            host",
        "Datatype:               float32",
        "Reduction:              N/A",
        "Inplace:                0",
        "Warmup:                 ",
        "  small                 2",
        "  large                 2",
        "Iterations:             ",
        "  small                 4",
        "  large                 4",
        "",
        "       Count        Size                Time, us                       Bus Bandwidth, GB/s",
        "                                 avg         min         max         avg         max         min",
        "        2048        8192           #           #           #           #           #           #",
        "        4096       16384           #           #           #           #           #           #",
        "Total",
    ];
    assert_eq!(without_times(&table), expected.join("\n"));

    let barrier = without_times(&perftest(&format!("-c barrier -e 1k {BRIEF}")).text());
    assert!(barrier.contains("Inplace:                N/A\n"), "{barrier}");
    assert!(
        barrier
            .ends_with("max\n         N/A         N/A           #           #           #\nTotal")
    );
}

#[test]
fn every_collective_passes_its_check_in_every_mode() {
    let modes = [
        "--np 1 -M local",
        "--np 3 -r 2 -M global",
        "--np 3 -i -S 1 --threads",
        "-p -S 1 -r 1 --buffers shared",
    ];
    for collective in Collective::ALL {
        for mode in modes.into_iter().chain(["-i -p --iteration-mode streaming -d int16 -o max"]) {
            let report =
                perftest(&format!("-c {collective} -b 0 -e 40k -f 33 {mode} {BRIEF}")).json();
            let sizes = if collective.moves_data() { 5 } else { 1 };
            assert_eq!(column(&report, "count").len(), sizes, "{collective} {mode}");
        }
    }
}

#[test]
fn every_reduction_agrees_with_the_reference() {
    for (datatype, op) in
        Datatype::predefined().flat_map(|it| Op::predefined().map(move |op| (it, op)))
    {
        let flags =
            format!("-c reducedt -N 7 -d {datatype} -o {} -b 1001 --threads {BRIEF}", op.name());
        match Reducer::new(datatype, &op) {
            Ok(_) => assert_eq!(perftest(&flags).json()["reduction"], op.name()),
            Err(error) => perftest(&flags).is_refused(&error.to_string()),
        }
    }
}

#[test]
fn local_operations_count_every_buffer_in_their_bandwidth() {
    for (flags, blocks) in
        [("memcpy", 2.0), ("memcpy -N 3", 6.0), ("reducedt_strided -N 4 -o avg", 5.0)]
    {
        let report = perftest(&format!("-c {flags} -b 10k {BRIEF}")).json();
        let row = &report["results"][0];
        let [rate, time] =
            ["bus_gb_per_s", "time_us"].map(|field| row[field]["avg"].as_f64().unwrap());
        assert!((rate * time * 1000.0 / 40960.0 - blocks).abs() < 1e-6, "{row}");
    }
}

#[test]
fn json_and_csv_say_what_ran() {
    let run = |format| {
        let mut command = perftest(&format!("-c allreduce -b 32k -e 64k -w 0 --format {format}"));
        command.env("UCC_TUNE", "allreduce:@ring").text()
    };
    let report: serde_json::Value = serde_json::from_str(&run("json")).unwrap();
    assert_eq!((&report["format_version"], &report["ranks"]), (&1.into(), &2.into()));
    assert_eq!(report["hosts"].as_array().unwrap().len(), 1);
    assert_eq!(column(&report, "iterations"), [1000, 200]);
    assert_eq!(column(&report, "algorithm"), ["ring"; 2]);
    assert_eq!(column(&report, "transport"), ["shm"; 2]);
    let time = |field: &str| report["results"][0]["time_us"][field].as_f64().unwrap();
    assert!(0.0 < time("p50") && time("p50") <= time("p99") && time("min") <= time("max"));

    let csv = run("csv");
    let lines = Vec::from_iter(csv.lines().map(|line| Vec::from_iter(line.split(','))));
    assert!(lines.len() == 3 && lines.iter().all(|line| line.len() == lines[0].len()), "{csv}");
    let field = |name| lines[2][lines[0].iter().position(|title| *title == name).unwrap()];
    assert_eq!(
        ["bytes", "transport", "algorithm", "staged"].map(field),
        ["262144", "shm", "ring", "false"]
    );
    assert!(field("p99_us").parse::<f64>().unwrap() > 0.0);
}

#[test]
fn a_plot_has_both_charts() {
    let folder = folder("plot");
    for flags in ["-c alltoall -b 0 -e 4k -f 8", "-c allreduce --np 1"] {
        perftest(&format!("{flags} --plot out.svg {BRIEF}")).current_dir(&folder).text();
        let svg = std::fs::read_to_string(folder.join("out.svg")).unwrap();
        assert!(
            ["<svg", "Time, µs", "Bus bandwidth", "<circle"].iter().all(|part| svg.contains(part))
        );
    }
}

#[test]
fn a_barrier_has_no_datatype() {
    let report = perftest(&format!("-c barrier {BRIEF}")).json();
    assert_eq!(report.get("datatype"), Some(&serde_json::Value::Null));
    let csv = perftest(&format!("-c barrier --format csv {BRIEF}")).text();
    assert!(csv.contains("\nbarrier,host,,2,ucc,"), "{csv}");
}
