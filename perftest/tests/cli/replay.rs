//! `replay`, on traces in folders and archives.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::run::{Run, folder, perftest};
use crate::workloads::{on_stand_in, with_own_flags};

const RANKS: usize = 3;

/// A rank's trace with every operation, on all ranks and on a group of two.
fn trace(rank: usize) -> Vec<u8> {
    let entry = |comms: &str, dtype: &str, [input, output]: [usize; 2], mut more: Value| {
        more["comms"] = comms.into();
        (more["in_msg_size"], more["out_msg_size"]) = (input.into(), output.into());
        more["dtype"] = dtype.into();
        more
    };
    let (next, previous) = ((rank + 1) % RANKS, (rank + 2) % RANKS);
    let splits = json!({"in_split": [0, 1, 20_000], "out_split": vec![[0, 1, 20_000][rank]; 3]});
    let batched = |from, to| json!({"src_rank": from, "dst_rank": to, "use_batch": true});
    let mut entries = vec![
        json!({"comms": "init", "pg_id": 1, "global_ranks": [2, 0]}),
        entry("all_reduce", "bfloat16", [9000, 9000], json!({"req": 1})),
        entry("all_to_all", "long", [6, 6], json!({})),
        entry("all_to_allv", "half", [20_001, 3 * [0, 1, 20_000][rank]], splits),
        json!({"comms": "wait", "req": 1}),
        entry("all_gather", "int", [5, 15], json!({})),
        entry("all_gather", "bool", [rank, 3], json!({})),
        entry("reduce_scatter", "double", [12, 4], json!({})),
        entry("reduce_scatter_base", "int8", [6, rank + 1], json!({})),
        entry("broadcast", "float", [7, 7], json!({"root": 1})),
        entry("reduce", "complex64", [7, 7], json!({"root": 2})),
        entry("gather", "short", [2, 6], json!({"root": 1})),
        entry("scatter", "byte", [6, 2], json!({})),
        entry("recv", "float", [30_000, 30_000], batched(previous, rank)),
        entry("send", "float", [30_000, 30_000], batched(rank, next)),
        json!({"comms": "batch_isend_irecv"}),
        json!({"compute": "gemm", "mm_dim": 8}),
        json!({"comms": "barrier"}),
    ];
    entries.extend((rank != 1).then(|| entry("all_reduce", "int", [3, 3], json!({"pg_id": 1}))));
    serde_json::to_vec_pretty(&entries).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn tar(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

/// A folder of the ranks' files.
fn traces(name: &str) -> PathBuf {
    let folder = folder(name);
    (0..RANKS)
        .for_each(|rank| fs::write(folder.join(format!("{rank}.json")), trace(rank)).unwrap());
    folder
}

fn replay(path: &Path, flags: &str) -> Command {
    let mut command = perftest(&format!("replay -m host -n 2 {flags}"));
    command.arg(path);
    command
}

#[test]
fn every_operation_replays_and_is_timed() {
    let folder = traces("replay-all");
    for flags in ["", "--np 3 --blocking --threads"] {
        let report = replay(&folder, flags).json();
        let rows = report["collectives"].as_array().unwrap();
        assert_eq!((rows.len(), &report["skipped_compute_entries"]), (14, &json!(3)));
        assert!(rows.iter().all(|row| row["latency_us"]["min"].as_f64().unwrap() > 0.0));
        let sum = rows.iter().find(|row| row["collective"] == "allreduce").unwrap();
        assert_eq!([&sum["calls"], &sum["bytes"]], [2, 3 * 18_000 + 2 * 12]);
    }
}

#[test]
fn every_operation_replays_on_the_stand_in() {
    let report = on_stand_in("replay -n 1").arg(traces("replay-cuda")).json();
    assert_eq!((&report["memory"], &report["ranks"]), (&json!("cuda"), &json!(RANKS)));
}

#[test]
fn archives_and_gzipped_files_read_as_the_folder_does() {
    let expected = replay(&traces("replay-plain"), "--dry-run").text();
    let folder = folder("replay-packed");
    let mut files = Vec::from_iter((0..RANKS).rev().map(|rank| match rank {
        1 => (format!("run 7/rank-{rank}.JSON.gz"), gzip(&trace(rank))),
        _ => (format!("run 7/rank-{rank}.json"), trace(rank)),
    }));
    for clutter in ["run 7/._rank-0.json", "run 7/notes 2.txt", "__MACOSX/rank-0.json"] {
        files.push((clutter.to_owned(), b"no trace".to_vec()));
    }
    let mut zip = zip::ZipWriter::new(File::create(folder.join("a.zip")).unwrap());
    for (name, bytes) in &files {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
        let unpacked = folder.join("unpacked").join(name);
        fs::create_dir_all(unpacked.parent().unwrap()).unwrap();
        fs::write(unpacked, bytes).unwrap();
    }
    zip.finish().unwrap();
    fs::write(folder.join("a.tar"), tar(&files)).unwrap();
    fs::write(folder.join("a.tgz"), gzip(&tar(&files))).unwrap();
    for name in ["a.zip", "a.tar", "a.tgz", "unpacked"] {
        assert_eq!(replay(&folder.join(name), "--dry-run").text(), expected, "{name}");
    }
}

#[test]
fn one_file_serves_all_ranks() {
    let file = folder("replay-one").join("trace.json");
    let sizes =
        r#""in_msg_size": 4, "out_msg_size": 4, "dtype": "int", "src_rank": 0, "dst_rank": 2"#;
    let entries =
        ["send", "recv", "all_reduce"].map(|name| format!(r#"{{"comms": "{name}", {sizes}}}"#));
    fs::write(&file, format!("[{}]", entries.join(","))).unwrap();
    assert_eq!(replay(&file, "").json()["ranks"], 3);
    assert_eq!(replay(&file, "--np 4").json()["ranks"], 4);
    replay(&file, "--np 2").is_refused("trace.json: entry 1: rank 2 is not in its group");

    let flags = [1, 2].map(|seed| format!("replay -m host --seed {seed} {}", file.display()));
    fs::write(&file, &entries[2]).unwrap();
    let [first, _] = with_own_flags("replay", flags);
    assert_eq!(first.code, Some(1));
    assert!(first.stderr.contains("wrong result") && first.stderr.contains("trace.json: entry 1"));
}

#[test]
fn a_lone_trace_is_no_rank_and_nothing_is_left_out_without_a_word() {
    let folder = folder("replay-names");
    let barrier = br#"[{"comms": "wait", "req": 7}, {"comms": "barrier"}]"#.to_vec();
    let packed = |names: &[&str]| {
        let files = Vec::from_iter(names.iter().map(|&name| (name.to_owned(), barrier.clone())));
        fs::write(folder.join("a.tar"), tar(&files)).unwrap();
        replay(&folder.join("a.tar"), "--dry-run")
    };
    for name in [
        "et.json",
        "hf_GPT2_et.json",
        "resnet_1gpu.json",
        "et-1.0.json",
        "et_v0.json",
        "trace_0.json",
    ] {
        let text = packed(&[name, "kernel.py"]).text();
        let parts = ["Trace of 2 rank(s)", "All ranks follow", "1 wait(s) for calls that are not"];
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }
    let text = packed(&["et_v2.json", "0.json", "1.json", "schema-1.0.3.json"]).text();
    assert!(text.contains("Trace of 2") && text.contains("et_v2.json, "), "{text}");
    for stem in ["et-1.0.2.", "trace.v2.", "low_rank_8_", "local_rank0_global"] {
        let [a, b, c] = [0, 1, 2].map(|rank| format!("{stem}{rank}.json"));
        assert!(packed(&[&a, "meta.json", &b, &c]).text().contains("Trace of 3"), "{stem}");
    }
    packed(&["a.json", "b.json"]).is_refused("no name has a rank");
    packed(&["chakra.0.et", "chakra.1.et"]).is_refused("a Chakra trace in Protobuf");
}

const BARRIER: &[u8] = br#"[{"comms": "barrier"}]"#;

/// A dry run on a new folder of these files.
fn dry_run(name: &str, files: &[(&str, &[u8])]) -> Command {
    let folder = folder(name);
    for (name, bytes) in files {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), bytes).unwrap();
    }
    replay(&folder, "--dry-run")
}

#[test]
fn a_lone_rank_0_is_the_whole_job_if_it_fits_no_other() {
    for entry in [
        json!({"comms": "barrier", "world_size": 1}),
        json!({"comms": "all_to_all", "msg_size": 8, "in_split": [2], "out_split": [2], "dtype": "int"}),
    ] {
        let text = dry_run("replay-alone", &[("0.json", entry.to_string().as_bytes())]).text();
        assert!(text.contains("Trace of 1 rank(s)") && !text.contains("follow"), "{text}");
    }
}

#[test]
fn what_is_not_read_is_named_with_the_reason() {
    for (name, bytes, reason) in [
        ("node1/2.json", BARRIER, "a subfolder"),
        ("2.json.bz2", b"BZh9", "packed with bzip2"),
        ("2.json.zst", b"", "packed with zstd"),
        ("2.json.bak", BARRIER, "goes on after .json"),
        ("2.et", b"\x08", "a Chakra trace"),
        ("nccl_trace_rank_0", b"\x80\x04\x95", "a Python pickle"),
        ("kineto_rank0.json", br#"{"traceEvents": []}"#, "a profiler timeline"),
    ] {
        let files = [(name, bytes), ("0.json", BARRIER), ("1.json", BARRIER)];
        let text = dry_run("replay-unread", &files).text();
        let parts = ["Trace of 2", reason, name.split('/').next().unwrap()];
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
        dry_run("replay-unread", &[(name, bytes), ("node0/0.json", BARRIER), ("logs/a", b"")])
            .is_refused(reason);
        dry_run("replay-unread", &[files[0], files[1], ("3.json", BARRIER)]).is_refused(reason);
    }
    let file = folder("replay-unread").join("nccl_trace_rank_0");
    fs::write(&file, b"\x80\x04\x95\0\0").unwrap();
    replay(&file, "").is_refused("this is a Python pickle");
}

#[test]
fn a_rank_that_is_a_link_in_an_archive_is_refused() {
    let file = folder("replay-links").join("archive");
    for kind in [tar::EntryType::Link, tar::EntryType::Symlink] {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(BARRIER.len() as u64);
        archive.append_data(&mut header, "0.json", BARRIER).unwrap();
        header.set_size(0);
        header.set_entry_type(kind);
        archive.append_link(&mut header, "1.json", "0.json").unwrap();
        fs::write(&file, archive.into_inner().unwrap()).unwrap();
        replay(&file, "").is_refused("1.json is a link");
    }
    let mut zip = zip::ZipWriter::new(File::create(&file).unwrap());
    zip.add_symlink("1.json", "0.json", zip::write::SimpleFileOptions::default()).unwrap();
    zip.finish().unwrap();
    replay(&file, "").is_refused("1.json is a link");
}

#[test]
fn control_characters_in_names_are_escaped() {
    let run = |name| dry_run("replay-escapes", &[("0.json", BARRIER), (name, BARRIER)]);
    assert!(run("a\x1b[m\nb.json").text().contains(r"a\u{1b}[m\nb.json"));
    run("a\x1b[31m\nb.json").is_refused(r"a\u{1b}[31m\nb.json");
}

#[test]
fn faults_are_named_before_anything_runs() {
    let folder = traces("replay-faults");
    let write = |name: &str, bytes: &[u8]| fs::write(folder.join(name), bytes).unwrap();
    replay(&folder, "--np 2").is_refused("holds 3 ranks");
    replay(&folder.join("absent"), "--np 2").is_refused("cannot open");

    write("1.json", String::from_utf8(trace(1)).unwrap().replace("9000", "9001").as_bytes());
    replay(&folder, "--np 3").is_refused("1.json: entry 2 (rank 1, allreduce of 9001 bfloat16)");
    write("1.json", &trace(1)[..100]);
    replay(&folder, "--np 3").is_refused("1.json: entry 2: the file is cut short");
    write("1.json", &gzip(&trace(1))[..100]);
    replay(&folder, "").is_refused("1.json is damaged");
    fs::remove_file(folder.join("1.json")).unwrap();
    replay(&folder, "").is_refused("rank 1 has no file");

    let archive = gzip(&tar(&Vec::from_iter((0..RANKS).map(|r| (format!("{r}.json"), trace(r))))));
    write("cut.tgz", &archive[..archive.len() - 6]);
    replay(&folder.join("cut.tgz"), "").is_refused("cut.tgz is damaged");
}

#[test]
fn sizes_beyond_the_limits_are_refused() {
    let folder = folder("replay-limits");
    let (file, spaces) = (folder.join("0.json"), vec![b' '; 1 << 20]);
    // It has holes, and so takes no room.
    File::create(&file).unwrap().set_len(2 << 30).unwrap();
    replay(&folder, "").is_refused("0.json: the file is over the limit of 1073741824 bytes");
    fs::write(&file, gzip(&spaces)).unwrap();
    replay(&folder, "--size-limit 64k").is_refused("over the limit of 65536 bytes");
    let clutter = Vec::from_iter((0..20).map(|name| (format!("{name}.bin"), spaces.clone())));
    fs::write(&file, gzip(&tar(&clutter))).unwrap();
    replay(&file, "--size-limit 1M").is_refused("limit of 16777216 bytes");
    let huge = json!([{"comms": "all_reduce", "msg_size": 1_u64 << 40, "dtype": "int"}]);
    fs::write(&file, huge.to_string()).unwrap();
    replay(&folder, "").is_refused("the largest call is");
}
