//! Device memory, on the stand-in driver.

use std::process::Command;

use ucc::Collective;
use ucc_fake_cuda::FakeCuda;

use crate::run::{BRIEF, Run, column, perftest};

fn on(driver: FakeCuda, flags: &str) -> Command {
    let mut command = perftest(flags);
    command.envs(driver.env());
    command
}

fn sweep(flags: &str) -> Command {
    on(FakeCuda::new(), &format!("-m cuda -b 1 -e 5k -f 70 {BRIEF} {flags}"))
}

#[test]
fn the_table_names_the_device_and_the_setting_chooses_the_flow() {
    let table = sweep("-c alltoall -F").text();
    let device = table.lines().find(|line| line.starts_with("Device:"));
    assert!(device.is_some_and(|line| line.contains("simulated")), "{table}");
    for (answer, flow) in [("y", "copy-engine"), ("n", "executor")] {
        let report =
            sweep("-c alltoall").env("UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE", answer).json();
        assert_eq!(column(&report, "flow"), [flow; 3]);
        assert_eq!(column(&report, "staged"), [false; 3]);
        assert!(report["devices"][0].as_str().unwrap().contains("simulated"));
    }
}

#[test]
fn every_collective_passes_its_check_in_both_flows() {
    let modes = ["--np 3 -S 1", "--threads -i -T", "-p -T -S 1", "-m cuda-mng -p"];
    for collective in Collective::ALL {
        for mode in modes {
            let report = sweep(&format!("-c {collective} --flows both {mode}")).json();
            assert_eq!(column(&report, "contender")[..2], ["copy-engine", "executor"]);
        }
    }
}

#[test]
fn streaming_puts_several_calls_on_the_stream() {
    for mode in ["", "-p", "-p --threads"] {
        let flags = format!("-c alltoall -T --iteration-mode streaming -e 1 -n 300 {mode}");
        assert_eq!(sweep(&flags).json()["stream_ordered"], true);
    }
}

#[test]
fn baselines_run_beside_both_flows() {
    let all = ["copy-engine", "executor", "plain-copy", "ucc-scheme"];
    let matrix = "-c alltoallv --gen matrix:kind=3@token_size=1@num_tokens=4";
    for ranks in ["--np 3", "--np 3 --threads"] {
        for (flags, contenders) in [("-c alltoall -e 1", 4), (matrix, 4), ("-c allreduce -e 1", 3)]
        {
            let flags = format!("-m cuda {flags} {ranks} --flows both --baselines {BRIEF}");
            let report = on(FakeCuda::new().devices(2), &flags).json();
            assert_eq!(column(&report, "contender"), all[..contenders]);
        }
    }
    let table = sweep("-c alltoall --baselines -F").text();
    assert!(
        table.contains("         ucc  plain-copy  ucc-scheme  plain-copy  ucc-scheme"),
        "{table}"
    );
}

/// How often the ranks of a run call a function of the driver, all together.
fn driver_calls(flags: &str, function: &str) -> u64 {
    let folder = crate::run::folder(&format!("calls-{function}"));
    let mut command = on(FakeCuda::new(), &format!("-m cuda -c alltoall -w 0 {flags}"));
    command.env("FAKE_CUDA_REPORT", &folder).text();
    let reports = std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let text: String = reports.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let counts = text.lines().filter_map(|line| {
        line.strip_prefix(function)?
            .trim_start_matches("_v2")
            .strip_prefix('=')?
            .parse::<u64>()
            .ok()
    });
    counts.sum()
}

#[test]
fn each_way_to_post_makes_the_driver_calls_that_it_names() {
    // Two ranks make five timed calls and one that is checked.
    let batch = "cuMemcpyBatchAsync";
    assert_eq!(driver_calls("-n 5 --flows executor --baselines", batch), 12);
    assert_eq!(driver_calls("-n 5 --legacy-stream", batch), 0);
    assert_eq!(driver_calls("-n 5 --graph", "cuGraphLaunch"), 12);
    let opens = |flags| driver_calls(flags, "cuIpcOpenMemHandle");
    assert_eq!(opens("-n 5 --cold") - opens("-n 5"), 12);
}

#[test]
fn results_are_right_in_graphs_on_the_legacy_stream_and_in_every_kind_of_memory() {
    for collective in ["alltoall", "allreduce -d bfloat16", "scatter -S 1"] {
        for mode in ["--graph", "--legacy-stream --cold"] {
            assert_eq!(sweep(&format!("-c {collective} {mode}")).json()["stream_ordered"], true);
        }
        for kind in ["pool", "virtual"] {
            let report = sweep(&format!("-c {collective} -T --buffers {kind}")).json();
            assert_eq!(report["buffers"], kind);
            assert_eq!(column(&report, "staged"), [true; 3]);
        }
    }
}

/// The ranks close the GPU at once after opening it, while its first write may be under way.
#[test]
fn a_graph_among_threads_is_refused_and_leaves_no_work_behind() {
    for seed in 1..=12 {
        let mut refused = sweep("--graph --threads --np 8");
        refused.env("FAKE_CUDA_DELAY_US", "50000").env("FAKE_CUDA_SEED", seed.to_string());
        refused.is_refused("context");
    }
}

#[test]
fn local_operations_use_the_librarys_kernels() {
    for flags in
        ["memcpy -N 3 --flows both", "reducedt -N 5 -d bfloat16 -o avg", "reducedt_strided"]
    {
        assert_eq!(
            column(&sweep(&format!("-c {flags}")).json(), "flow").pop().unwrap(),
            "executor"
        );
    }
    sweep("-c reducedt -d int128").is_refused("no kernel for sum of int128");
}

#[test]
fn there_is_a_rank_for_each_gpu_and_memory_is_counted_for_each() {
    let driver = || FakeCuda::new().devices(3).memory_mib(64);
    assert_eq!(on(driver(), &format!("-m cuda {BRIEF}")).json()["ranks"], 3);
    on(driver(), "-m cuda --np 6 -b 5M").is_refused("2 rank(s) need 80 MiB of GPU memory");
}

#[test]
fn the_table_says_when_a_refused_mapping_sends_the_data_through_the_host() {
    let flags = format!("-m cuda -c alltoall --np 2 -b 1 -e 4 {BRIEF}");
    let ended = on(FakeCuda::new().fail_always("cuIpcOpenMemHandle", 1), &flags).end();
    let note = "Staged through pinned host memory on rank 0, at sizes from 8 to 32";
    assert!(ended.stdout.contains(note), "{ended:?}");
    assert_eq!(ended.stderr.matches("cannot map the GPU memory").count(), 2, "{ended:?}");
    assert!(!on(FakeCuda::new(), &flags).text().contains("Staged"));
}

#[test]
fn a_driver_error_ends_the_run_with_one_line() {
    let driver = FakeCuda::new().fail("cuLaunchKernel", 3, 719);
    let ended = on(driver, "-m cuda -c alltoall --flows executor").end();
    assert_eq!(
        (ended.code, ended.stderr.matches("ucc_perftest: ").count()),
        (Some(1), 1),
        "{ended:?}"
    );
}

#[test]
fn overlap_reports_both_slowdowns_for_each_flow() {
    let overlap = |flags| on(FakeCuda::new(), &format!("overlap -e 1k -n 2 --kernel-ms 2 {flags}"));
    for (flags, knows_about_sms) in
        [("", true), ("-c allreduce -T -p", true), ("--processes", false)]
    {
        let ended = overlap(flags).args(["--format", "json"]).end();
        assert_eq!(ended.code, Some(0), "{ended:#?}");
        let report: serde_json::Value = serde_json::from_str(&ended.stdout).unwrap();
        let control_has_failed = report["results"][1]["needs_sms"] == false;
        assert_eq!(ended.stderr.contains("says nothing here"), control_has_failed, "{ended:#?}");
        assert_eq!(column(&report, "flow"), ["copy-engine", "executor"]);
        for row in report["results"].as_array().unwrap() {
            assert_eq!(row["needs_sms"].is_boolean(), knows_about_sms);
            for part in ["collective", "kernel"] {
                assert!(row[part]["slowdown"].as_f64().unwrap() > 0.0, "{row}");
            }
        }
    }
    let table = overlap("").end().stdout;
    assert!(table.contains("simulated") && table.contains("Needs SMs"), "{table}");
}

#[test]
fn tune_writes_rules_for_device_memory() {
    let folder = crate::run::folder("tune-device");
    on(FakeCuda::new(), "tune -m cuda -c allreduce -e 4 -n 2").current_dir(&folder).text();
    let text = std::fs::read_to_string(folder.join("ucc.conf")).unwrap();
    assert!(text.contains("cuda memory") && !text.contains(":host:"), "{text}");
}
