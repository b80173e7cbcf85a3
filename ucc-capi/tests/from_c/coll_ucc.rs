//! Stock Open MPI on this library.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::*;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let (include, lib) = (open_mpi_prefix().join("include"), open_mpi_prefix().join("lib"));
    compile("mpi", |cc| {
        cc.arg("-isystem").arg(include).arg(source("tests/c/mpi.c")).arg(lib.join("libmpi.so"));
        cc.args(["-rdynamic", "-ldl", "-Wl,--allow-shlib-undefined"]);
        cc.arg(format!("-Wl,-rpath,{}", lib.display()))
    })
});

fn mpirun(ranks: usize, scenario: &str) -> Command {
    let mut mpirun = watched(open_mpi_prefix().join("bin/mpirun"));
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    mpirun.args(["--mca", "pml", "ob1", "--mca", "btl", "self,sm", "-np", &ranks.to_string()]);
    mpirun.env("OMPI_MCA_coll_ucc_enable", "1").env("OMPI_MCA_coll_ucc_priority", "100");
    mpirun.arg("-x").arg(format!("LD_PRELOAD={}", library().display()));
    mpirun.arg(&*PROGRAM).arg(scenario).arg(library()).env_remove("LD_LIBRARY_PATH");
    mpirun
}

#[test]
#[ignore = "needs MPI"]
fn serves_every_collective() {
    for ranks in [2, 5] {
        let output = succeed(mpirun(ranks, "correct").env("UCC_MPI_SERVE_ALL", "y"));
        assert_says(&output, &["all is well"]);
        assert!(!output.contains("[ucc "), "the library complained:\n{output}");
    }
}

#[test]
#[ignore = "needs MPI"]
fn ranks_may_mix_datatypes_wherever_they_may_on_ucc() {
    assert_says(&succeed(&mut mpirun(3, "mixed_datatypes")), &["all is well"]);
}

#[test]
#[ignore = "needs MPI"]
fn erroneous_programs_end_with_the_cause() {
    for scenario in ["different_counts", "different_operations", "different_collectives"] {
        let (is_ok, output) = run(&mut mpirun(2, scenario));
        assert!(!is_ok && !output.contains("all is well"), "{output}");
        assert_says(&output, &["ranks disagree", "UCC_ABORT_ON_ERROR"]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn longer_receives_run_with_one_warning() {
    let output = succeed(&mut mpirun(2, "longer_receives"));
    assert_eq!(output.matches("MPI demands equal").count(), 2, "one on each rank:\n{output}");
}

#[test]
#[ignore = "needs MPI"]
fn a_wait_never_sleeps() {
    assert_says(&succeed(&mut mpirun(2, "long_wait")), &["all is well"]);
}

#[test]
#[ignore = "needs MPI"]
fn a_preload_that_was_never_used_says_so_once() {
    let output = succeed(mpirun(2, "long_wait").env("OMPI_MCA_coll_ucc_enable", "0"));
    assert_eq!(output.matches("never used it").count(), 1, "{output}");
    assert_says(&output, &["libucc_mpi.so"]);
    assert_eq!(succeed(watched("true").env("LD_PRELOAD", library())), "");
}
