//! `--vs` and `--libucc` with libraries that have UCC's C interface, and `race`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ucc::Collective;
use ucc_fake_cuda::FakeCuda;

use crate::run::{BRIEF, PROGRAM, Run, column, folder, perftest, watched};

/// Our own `libucc.so.1`. Cargo does not build a cdylib for tests, so this does.
static OURS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(PROGRAM).parent().unwrap();
    let profile = folder.file_name().unwrap().to_str().unwrap().replace("debug", "dev");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--offline", "--package", "ucc-capi", "--profile", &profile]);
    assert!(cargo.arg("--target-dir").arg(folder.parent().unwrap()).status().unwrap().success());
    folder.join("libucc.so.1")
});

fn open_mpi_prefix() -> PathBuf {
    let prefix = std::env::var_os("UCC_TEST_OPENMPI_PREFIX");
    prefix.expect("UCC_TEST_OPENMPI_PREFIX names a conda prefix with openmpi=5 and ucc=1.8").into()
}

fn versus(library: &Path, flags: &str) -> Command {
    let mut command = perftest(flags);
    command.arg("--vs").arg(library);
    command
}

#[test]
fn every_collective_is_right_through_the_c_interface() {
    for collective in Collective::ALL {
        for mode in ["--np 3 --input fresh", "-i -p -d int64 -o max --input static"] {
            let flags = format!("-c {collective} -b 1 -e 9001 -f 9001 -S 1 {mode} {BRIEF}");
            let report = versus(&OURS, &flags).json();
            assert_eq!(column(&report, "contender")[..2], ["ucc", "libucc"]);
            assert!(mode.ends_with(report["input"].as_str().unwrap()));
        }
    }
    let mut on_gpu = versus(&OURS, &format!("-c alltoall -m cuda {BRIEF}"));
    assert_eq!(column(&on_gpu.envs(FakeCuda::new().env()).json(), "contender"), ["ucc", "libucc"]);
}

#[test]
fn race_pairs_each_library_with_the_first() {
    let race = || {
        let mut command = perftest("race -c bcast,barrier --bytes 8,4k --input fresh --libucc");
        command.arg(&*OURS).arg(format!("--vs=again={}", OURS.display()));
        command
    };
    let report = race().json();
    assert_eq!(column(&report, "contender"), ["ucc", "again"].repeat(3));
    assert_eq!(column(&report, "block_bytes"), [8, 8, 4096, 4096, 0, 0]);
    assert!(column(&report, "ratio").iter().step_by(2).all(|ratio| *ratio == 1.0), "{report}");
    let table = race().text();
    assert!(table.contains("Time, us       again\nbcast") && table.lines().count() == 5, "{table}");
}

/// Builds a library that passes calls on to ours, and skips them on one condition.
fn faulty_library(name: &str, condition: &str) -> PathBuf {
    let source = format!(
        "#include <dlfcn.h>
        static int skips, calls;
        int ucc_collective_post(int *status) {{
            int (*post)(int *) = dlsym(dlopen(\"libucc.so.1\", RTLD_NOW), \"ucc_collective_post\");
            calls++;
            skips = {condition};
            return skips ? (*status = 0) : post(status);
        }}
        int ucc_collective_finalize(int *status) {{
            int (*end)(int *) = dlsym(dlopen(\"libucc.so.1\", RTLD_NOW), \"ucc_collective_finalize\");
            return skips ? 0 : end(status);
        }}"
    );
    let (folder, ours) = (folder(name), OURS.parent().unwrap().display());
    std::fs::write(folder.join("faulty.c"), source).unwrap();
    let mut compiler = watched("cc");
    compiler.args(["-shared", "-fPIC", "faulty.c", "-o", "faulty.so", "-Wl,--no-as-needed"]);
    compiler.arg(&*OURS).arg(format!("-Wl,-rpath,{ours}")).current_dir(&folder).text();
    folder.join("faulty.so")
}

#[test]
fn one_wrong_call_among_the_timed_ones_fails_the_run() {
    let library = faulty_library("libucc-skips", "calls == 4");
    for flags in ["-c allreduce -n 9 -w 1 --input static", "race -c allreduce --bytes 8"] {
        let ended = versus(&library, flags).end();
        assert_eq!(ended.code, Some(1), "{ended:#?}");
        assert!(ended.stderr.contains("wrong result of allreduce (libucc)"), "{ended:#?}");
    }
}

#[test]
fn a_barrier_that_does_not_wait_fails_the_run() {
    // A rank that loses its core for the whole delay sees nothing, so there are many sizes.
    let flags = format!("race -c {}", ["barrier"; 50].join(","));
    let ended = versus(&faulty_library("libucc-never-waits", "1"), &flags).end();
    assert!(ended.code == Some(1) && ended.stderr.contains("left before rank 0"), "{ended:#?}");
}

#[test]
fn what_cannot_be_raced_is_refused() {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
    versus(&text, "").is_refused("invalid ELF header");
    versus(Path::new("/no/libucc.so.1"), "").is_refused("cannot load /no/libucc.so.1");
    versus(&text, "").arg("--vs").arg(&*OURS).is_refused("two libraries are called libucc");
    versus(&OURS, "--threads").is_refused("ranks that are processes");
    versus(&OURS, "-c memcpy").is_refused("has no memcpy");
    versus(&OURS, "race --bytes 6").is_refused("multiple of 4");
    perftest("race").is_refused("give --vs");
    perftest("--vs nccl").is_refused("expected mpi, or");
    perftest("-m cuda --input fresh").is_refused("--input needs -m host");
}

#[test]
#[ignore = "needs UCC 1.8"]
fn uccs_own_library_runs_beside_ours() {
    let theirs = open_mpi_prefix().join("lib/libucc.so.1");
    for collective in Collective::ALL {
        let mut command = versus(&theirs, &format!("-c {collective} -b 1001 -S 1 {BRIEF}"));
        command.env("UCX_TLS", "sm,self").arg("--libucc").arg(&*OURS);
        match collective {
            Collective::Scatter => command.is_refused("Operation is not supported"),
            _ => assert_eq!(column(&command.json(), "contender"), ["ucc", "libucc"]),
        }
    }
}

#[test]
#[ignore = "needs UCC 1.8 and Open MPI 5"]
fn the_script_prints_the_table_of_the_readme() {
    let peers = folder("race-peers");
    std::os::unix::fs::symlink(open_mpi_prefix(), peers.join("openmpi")).unwrap();
    let mut script = watched(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/race"));
    script.args(["--perftest", PROGRAM, "--peers", "ucc,ompi", "--runs", "fresh,tcp"]);
    script.args(["--collectives", "alltoall", "--bytes", "8,4k", "--rounds", "1", "--cells"]);
    let ended = script.arg("--libucc").arg(&*OURS).arg("--peers-dir").arg(&peers).end();
    assert_eq!(ended.code, Some(0), "{ended:#?}");
    let numbers = |start: &str| -> Vec<f64> {
        let line = ended.stdout.lines().find(|line| line.starts_with(start)).expect(start);
        line.split('|').filter_map(|cell| cell.trim().parse().ok()).collect()
    };
    let cells = ["| alltoall | 8 B", "| alltoall | 4 KiB"].map(numbers);
    assert!(cells.iter().all(|cell| cell[3] == cell[1].min(cell[2])), "{ended:#?}");
    let (mean, expected) = (numbers("| 2 ranks, fresh")[2], (cells[0][3] * cells[1][3]).sqrt());
    assert!((mean - expected).abs() < 0.01 + 0.005 * (cells[0][3] + cells[1][3]) / expected);
    assert_eq!(numbers("| 2 ranks, TCP").len(), 3, "{ended:#?}");
}
