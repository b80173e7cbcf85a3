//! Runs the scenarios of `tests/c`, which need only a C compiler.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use ucc_fake_cuda::FakeCuda;

use crate::support::*;

static CLIENT: LazyLock<PathBuf> = LazyLock::new(|| {
    let files =
        "harness life_cycle teams collectives requests request_cache faults one_sided events cuda"
            .split(' ');
    compile("client", |cc| {
        cc.arg("-I")
            .arg(source("include"))
            .args(files.map(|it| source(&format!("tests/c/{it}.c"))));
        cc.arg(library())
            .arg(format!("-Wl,-rpath,{}", LIBRARY_FOLDER.display()))
            .args(["-pthread", "-ldl"])
    })
});

fn with_scenarios(mut command: Command, names: &str, ranks: usize) -> Command {
    command.arg(ranks.to_string()).args(names.split_whitespace()).env_remove("LD_LIBRARY_PATH");
    command
}

fn client(name: &str, ranks: usize) -> Command {
    with_scenarios(watched(&*CLIENT), name, ranks)
}

/// Makes a test of each scenario, with its numbers of ranks and what its log must say.
macro_rules! scenarios {
    ($($name:ident $ranks:tt $($phrase:literal)*;)*) => {$(
        #[test]
        fn $name() {
            for ranks in $ranks {
                let log = succeed(&mut client(stringify!($name), ranks));
                let phrases: &[&str] = &[$($phrase),*];
                assert_says(&log, phrases);
                assert!(!phrases.is_empty() || !log.contains("ERROR"), "{log}");
                assert!(!log.contains("panicked"), "{log}");
            }
        }
    )*};
}

scenarios! {
    attributes [2];
    settings [1] "UCC_TUEN" "did you mean UCC_TUNE" "UCC_TIMEOUT='soon'" "cannot read /";
    contexts_read_the_settings_again [1] "built for UCC 1.9";
    a_bad_setting_on_one_rank_fails_all [2] "rank 1: bad value UCC_TLS";
    synchronous_collectives_are_not_promised [1] "UCC_SYNC_COLLECTIVES has no effect";
    null_handles [1] "ucc_collective_init: team is NULL" "ucc_context_progress: context is NULL";
    team_outlives_context [2] "the context has been destroyed";
    context_closes_during_a_call [2] "closed its context";
    failing_oob [2] "req_test failed" "allgather failed";
    contexts_come_and_go [2];

    teams_from_maps [4];
    team_ids_are_reused [3];
    teams_with_an_oob_alone [3];
    team_of_one_without_any_oob [1];
    teams_from_a_parent [4] "not included";
    bad_teams [2] "elem_size is 3" "ep is 5" "ep is 20" "team_size is 3, but n_oob_eps" "not ready";

    every_collective [1, 2, 3];
    absolute_addresses [3];
    datatypes_may_differ [2];
    unusual_reductions [2] "band" "is no reduction";
    generic_datatypes [3] "not contiguous" "has no reduction";
    bad_arguments [2] "root 7" "is no collective" "counts is NULL" "ROCm" "a timeout cannot be";
    active_sets [4] "is not in the active set" "distinct ranks";

    finalize_inside_the_callback [1, 2];
    post_again_inside_the_callback [2];
    callbacks_may_chain_without_end [1];
    persistent_requests [2] "still in progress";
    progress_on_another_thread [2];
    no_allocation_after_warm_up [2];

    like_calls_have_their_own_buffers_and_arguments [2];
    like_calls_have_their_pointers_checked [2] "is null" "overlap";
    like_calls_have_their_own_blocks [2] "counts is NULL";
    like_calls_have_their_own_callback_and_may_overlap [2] "has been finalized";
    kept_requests_go_with_their_team [2] "closed the team" "has been finalized";

    timeouts [2] "a collective failed";
    mismatched_calls [2] "ranks disagree";
    refusal_on_one_rank [2] "not contiguous";
    mismatch_is_found_at_teardown [2] "ucc_team_destroy" "ranks disagree";
    killed_peer [3] "rank 2 is gone";
    open_mpi_gets_refusals_back [2];
    calls_left_to_open_mpi_take_no_place_in_the_order [2];
    a_shorter_source_at_the_destination_is_not_in_place [2] "does not fit";

    memory_handles [2] "a mapping has 1 segment" "is no handle" "is no mode";
    one_sided_alltoallv [1, 3];
    one_sided_calls_overlap_and_repeat [3];

    thread_engines [2] "was destroyed before the event came";
}

#[test]
fn the_request_cache_is_counted_and_can_be_switched_off() {
    for (setting, is_on) in
        [("all", true), ("^inline", true), ("^request_cache", false), ("^all", false)]
    {
        let scenarios = "like_calls_have_their_own_buffers_and_arguments every_collective";
        let mut command = client(scenarios, 2);
        let log = succeed(command.env("UCC_FAST_PATHS", setting).env("UCC_LOG_LEVEL", "debug"));
        assert_says(&log, &["having taken these paths"]);
        assert_eq!(log.contains("fast.request_cache="), is_on, "{log}");
    }
}

#[test]
fn cuda_on_the_stand_in_driver() {
    for scenario in ["device_memory", "stream_engines", "stream_engines_in_a_graph"] {
        let log = succeed(client(scenario, 2).envs(FakeCuda::new().devices(2).env()));
        assert!(!log.contains("[ucc "), "{log}");
    }
}

#[test]
fn errors_abort_under_open_mpi_unless_told_otherwise() {
    let aborts = |prefix: &str, setting: &str| {
        let mut command = client("one_error", 2);
        let (is_ok, log) = run(command.env("CLIENT", prefix).env("UCC_ABORT_ON_ERROR", setting));
        assert_says(&log, &["ranks disagree"]);
        assert_eq!(
            !is_ok,
            log.contains("UCC_ABORT_ON_ERROR=n") && log.contains("signal 6"),
            "{log}"
        );
        !is_ok
    };
    assert!(aborts("OMPI", "auto") && aborts("OSHMEM", "auto") && aborts("TORCH", "y"));
    assert!(!aborts("OMPI", "n") && !aborts("TORCH", "auto"));
}

/// MPICH gives no prefix. Its OOB's callbacks lie in the library that has MPI's functions.
#[test]
fn mpich_is_known_by_its_callbacks() {
    let mock = compile("libmock_mpi.so", |cc| {
        cc.args(["-shared", "-fPIC"]).arg(source("tests/c/mock_mpi.c"))
    });
    let under_mock = |scenario, is_client: bool| {
        let mut command = client(scenario, 2);
        run(command.env("LD_PRELOAD", &mock).envs(is_client.then_some(("OOB_OF_MPI", "y"))))
    };
    let (is_ok, log) = under_mock("one_error", true);
    assert!(!is_ok && log.contains("UCC_ABORT_ON_ERROR=n"), "{log}");
    assert!(under_mock("one_error", false).0, "a program that merely has an MPI gets its errors");
    assert_eq!(under_mock("unusual_reductions", true), (true, String::new()));
}

#[test]
#[ignore = "needs valgrind"]
fn valgrind_finds_nothing() {
    let scenarios = "attributes settings null_handles team_outlives_context failing_oob \
        context_closes_during_a_call contexts_come_and_go team_ids_are_reused teams_from_a_parent \
        bad_teams every_collective generic_datatypes active_sets finalize_inside_the_callback \
        post_again_inside_the_callback mismatched_calls timeouts thread_engines \
        contexts_read_the_settings_again a_bad_setting_on_one_rank_fails_all absolute_addresses \
        unusual_reductions bad_arguments persistent_requests refusal_on_one_rank \
        like_calls_have_their_own_buffers_and_arguments like_calls_have_their_own_blocks \
        kept_requests_go_with_their_team memory_handles one_sided_calls_overlap_and_repeat";
    // They share one run, since valgrind takes seconds to read and translate the library.
    let mut valgrind = watched("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full"]).arg(&*CLIENT);
    succeed(&mut with_scenarios(valgrind, scenarios, 2));
}
