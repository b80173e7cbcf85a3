//! What people who know nccl-tests and OSU reach for.

use serde_json::json;

use crate::run::{BRIEF, Run, column, perftest};
use crate::workloads::on_stand_in;

#[test]
fn names_and_sizes_may_be_given_as_elsewhere() {
    for (flags, collective, datatype, bytes) in [
        ("-c all_reduce -d float --min-bytes 1 --max-bytes 9", "allreduce", "float32", [4, 8]),
        ("-c Broadcast -d half --minbytes 1KB --maxbytes 2k", "bcast", "float16", [1024, 2048]),
    ] {
        let report = perftest(&format!("{flags} {BRIEF}")).json();
        assert_eq!([&report["collective"], &report["datatype"]], [collective, datatype]);
        assert_eq!(column(&report, "bytes"), bytes);
    }
    perftest("--max-bytes 3").is_refused("--max-bytes is less than one float32");
    perftest("--min-bytes 5 --max-bytes 7").is_refused("no whole number of float32");
    let ended = perftest(&format!("-b 1k -e 1KB {BRIEF}")).end();
    let notes = Vec::from_iter(ended.stderr.lines());
    assert!(notes[0].contains("-e 1KB is 1024 elements") && notes[1].contains("was checked"));
    assert_eq!(notes.len(), 2);
    let ended = perftest("staging -m host -b 1KB -e 1k -n 1").end();
    assert_eq!(ended.stderr.matches("-b 1KB is 1024 elements").count(), 1);
}

#[test]
fn the_full_table_has_both_bandwidths_the_check_and_the_route() {
    let flags = format!("-c all_gather -b 16k --np 4 {BRIEF}");
    let table = perftest(&format!("{flags} --format full")).text();
    let last = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert_eq!([last[0], last[1], last[7], last[8]], ["16384", "65536", "checked", "shm,"]);
    let row = &perftest(&flags).json()["results"][0];
    let number = |pointer| row.pointer(pointer).unwrap().as_f64().unwrap();
    let bytes = number("/algorithm_gb_per_s") * number("/time_us/avg") * 1e3;
    assert_eq!(bytes.round(), 4.0 * 65536.0);
    assert_eq!(column(&perftest(&format!("-c fanin {BRIEF}")).json(), "checked"), [false]);
}

#[test]
fn sends_and_receives_are_timed_and_checked() {
    for name in ["sendrecv", "send_latency", "send_bandwidth"] {
        let flags = format!("-c {name} -b 1 -e 64k -f 256 -N 3 {BRIEF}");
        let hosts = ["--np 4 --input fresh", "-p"].map(|more| perftest(&format!("{flags} {more}")));
        let gpus =
            ["", "-T", "--graph"].map(|more| on_stand_in(&format!("{flags} -m cuda {more}")));
        for mut command in hosts.into_iter().chain(gpus) {
            let report = command.json();
            assert_eq!(column(&report, "bytes"), [4, 1024, 1 << 18]);
            assert_eq!(column(&report, "checked"), vec![json!(true); 3]);
        }
    }
    perftest("-c send_latency --np 3").is_refused("between pairs of ranks, and there are 3");
}

#[test]
fn help_lists_the_collectives_and_each_subcommand_speaks_of_itself() {
    let help = perftest("--help").text();
    assert!(ucc::Collective::ALL.iter().all(|collective| help.contains(collective.name())));
    let commands = ["compare", "overlap", "race", "tune", "halo", "staging", "dlrm", "replay"];
    for command in commands {
        let own = perftest(&format!("{command} --help")).text();
        assert!(help.contains(own.lines().next().unwrap()), "{own}");
        let others = ["halo", "tree", "dlrm", "replay", "memcpy"].into_iter();
        let strays =
            others.filter(|other| *other != command && own.contains(&format!(" {other} ")));
        assert_eq!(Vec::from_iter(strays), [""; 0], "{own}");
    }
}
