//! Preloads the library into MPI programs that check their own results, under each family of MPI.

#[path = "../../../tests/common/command.rs"]
mod command;
mod support;

use command::{run, succeed};
use support::{Mpi, check_counts};
use ucc_fake_cuda::FakeCuda;

const EVERYTHING: &str = "threads movement reductions absolute_addresses communicators \
    both_names_meet calls_that_mpi_keeps pending_traffic a_collective_inside_free \
    a_collective_inside_finalize";

fn serves_every_collective(mpi: &Mpi) {
    for (ranks, scenarios) in [(1, "movement reductions"), (2, EVERYTHING), (5, EVERYTHING)] {
        let log = succeed(&mut mpi.preloaded(ranks, mpi.program(), scenarios));
        check_counts(&log, ranks);
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
        let reasons = "non-blocking: 1; neighborhood: 1; intercommunicator: 1; \
            communicator being freed: 3; non-commutative operation: 1";
        assert_eq!(log.contains(reasons), ranks > 1, "{log}");
    }
}

fn a_last_broadcast_outlives_its_root(mpi: &Mpi) {
    check_counts(&succeed(&mut mpi.preloaded(3, mpi.program(), "the_root_finalizes_first")), 3);
}

fn serves_fortran(mpi: &Mpi) {
    for binding in mpi.fortran_bindings() {
        check_counts(&succeed(&mut mpi.preloaded(3, &mpi.fortran_program(binding), "")), 3);
    }
}

fn serves_device_buffers_on_the_stand_in_driver(mpi: &Mpi) {
    let mut job = mpi.preloaded(3, mpi.program(), "device");
    check_counts(&succeed(job.envs(FakeCuda::new().devices(2).env())), 3);
}

fn longer_receives_run_with_one_warning(mpi: &Mpi) {
    let log = succeed(&mut mpi.preloaded(2, mpi.program(), "longer_receives"));
    check_counts(&log, 2);
    assert_eq!(log.matches("MPI demands equal lengths").count(), 2, "one on each rank:\n{log}");
}

fn errors_go_to_the_handler(mpi: &Mpi) {
    let log = succeed(&mut mpi.preloaded(2, mpi.program(), "errors"));
    check_counts(&log, 2);
    assert!(log.contains("MPI_Bcast on rank 1: root 2") && log.contains("ranks disagree"), "{log}");

    let (is_ok, log) = run(&mut mpi.preloaded(2, mpi.program(), "a_rank_skips_a_call"));
    assert!(!is_ok && log.contains("MPI_Barrier on rank 0: rank 1 is gone"), "{log}");
}

fn a_bad_setting_on_one_rank_leaves_all_to_mpi(mpi: &Mpi) {
    let good = mpi.process(true, mpi.program(), "both_names_meet");
    let bad = [&["env".into(), "UCC_TIMEOUT=soon".into()], &good[..]].concat();
    let log = succeed(&mut mpi.job(&[(1, good), (1, bad)]));
    assert_eq!(log.matches("MPI keeps every call: ").count(), 2, "{log}");
    assert!(log.contains("rank 1: bad value UCC_TIMEOUT"), "{log}");
}

fn processes_may_lack_the_library(mpi: &Mpi) {
    for layout in [[true, false, true], [false, true, true]] {
        let processes = layout.map(|has_it| (1, mpi.process(has_it, mpi.program(), "outsiders")));
        let call_roll = |time| succeed(mpi.job(&processes).env("UCC_MPI_ROLL_CALL_TIME", time));
        let mut log = call_roll("1.5s");
        for time in ["3s", "6s"] {
            // On a busy machine a process can be late, and then rightly counts as lacking it.
            if log.contains("2 of 3 processes") {
                log = call_roll(time);
            }
        }
        assert_eq!(log.matches("1 of 3 processes").count(), 1, "{log}");
        let count = "served 1 calls, and passed 1 on to MPI; processes without the library";
        assert_eq!(log.matches(count).count(), 2, "{log}");
    }
}

/// Some processes now vote too late, or lead a list of their own.
fn a_hasty_roll_call_still_agrees(mpi: &Mpi) {
    for time in ["1us", "1ms", "0"] {
        let mut job = mpi.preloaded(4, mpi.program(), "both_names_meet outsiders");
        succeed(job.env("UCC_MPI_ROLL_CALL_TIME", time));
    }
}

fn a_profiler_sees_the_calls_in_either_order(mpi: &Mpi) {
    let [ours, profiler] = [mpi.library(), &mpi.profiler()].map(|it| it.display().to_string());
    let process = |libraries: String| {
        let program = mpi.process(false, mpi.program(), "pending_traffic");
        (1, [&["env".into(), format!("LD_PRELOAD={libraries}")], &program[..]].concat())
    };
    let processes = [format!("{ours}:{profiler}"), format!("{profiler}:{ours}"), ours].map(process);
    let log = succeed(&mut mpi.job(&processes));
    check_counts(&log, 3);
    assert_eq!(log.matches("sees a barrier, and has started: 1").count(), 2, "{log}");
}

fn stands_aside_for_the_wrong_mpi(mpi: &Mpi) {
    let mut process = vec!["env".into(), format!("LD_PRELOAD={}", mpi.other().library().display())];
    process.extend(mpi.process(false, mpi.program(), "calls_that_mpi_keeps absolute_addresses"));
    let log = succeed(&mut mpi.job(&[(2, process)]));
    assert!(log.contains("stands aside") && log.contains("it is built for"), "{log}");
}

/// They are mpi4py's own tests.
fn serves_mpi4py(mpi: &Mpi) {
    let log = succeed(&mut mpi.mpi4py_tests(2));
    let served = log.split("libucc_mpi.so served ").skip(1).map(|rest| rest.split(' ').next());
    let served = Vec::from_iter(served.map(|count| count.unwrap().parse::<u32>().unwrap()));
    assert!(served.len() == 2 && served.iter().all(|&count| count > 1000), "{log}");
}

macro_rules! under_each_mpi {
    ($($test:ident)*) => {
        under_each_mpi!(@ open_mpi OPEN_MPI $($test)*);
        under_each_mpi!(@ mpich MPICH $($test)*);
    };
    (@ $module:ident $mpi:ident $($test:ident)*) => {
        mod $module {$(
            #[test]
            #[ignore = "needs MPI"]
            fn $test() {
                super::$test(&crate::support::$mpi);
            }
        )*}
    };
}

under_each_mpi! {
    serves_every_collective
    a_last_broadcast_outlives_its_root
    serves_fortran
    serves_device_buffers_on_the_stand_in_driver
    longer_receives_run_with_one_warning
    errors_go_to_the_handler
    a_bad_setting_on_one_rank_leaves_all_to_mpi
    processes_may_lack_the_library
    a_hasty_roll_call_still_agrees
    a_profiler_sees_the_calls_in_either_order
    stands_aside_for_the_wrong_mpi
    serves_mpi4py
}

#[test]
#[ignore = "needs MPI"]
fn mpich_has_its_large_count_calls_served() {
    let mpi = &support::MPICH;
    check_counts(&succeed(&mut mpi.preloaded(3, &mpi.large_program(), "movement reductions")), 3);
}

#[test]
#[ignore = "needs MPI"]
fn open_mpi_keeps_a_communicator_that_joins_two_jobs() {
    let mpi = &support::OPEN_MPI;
    let mut job = mpi.preloaded(2, mpi.program(), "spawn");
    // Spawned processes inherit mpirun's environment, and reach their parents by TCP.
    job.env("LD_PRELOAD", mpi.library()).env("OMPI_MCA_btl", "self,tcp");
    check_counts(&succeed(job.env("OMPI_MCA_btl_tcp_if_include", "lo")), 4);
}

#[test]
#[ignore = "needs MPI"]
fn stands_aside_for_a_serial_stub() {
    let mpi = &support::MPICH;
    // It needs no launcher, and MPICH's can die of SIGPIPE if a program ends at once.
    let process = mpi.process(true, &mpi.serial_program(), "");
    let log = succeed(command::watched(&process[0]).args(&process[1..]));
    assert!(log.contains("stands aside") && log.contains("no profiling interface"), "{log}");
}

#[test]
#[ignore = "needs MPI"]
fn a_rule_passes_calls_on_unless_it_names_a_kind_of_memory() {
    let mpi = &support::MPICH;
    let with_rule =
        |rule| run(mpi.preloaded(2, mpi.program(), "absolute_addresses").env("UCC_TUNE", rule));
    let (is_ok, log) = with_rule("bcast:0");
    assert!(is_ok && log.matches("selection rule: 1").count() == 2, "{log}");
    let (is_ok, log) = with_rule("bcast:host:0");
    assert!(!is_ok && log.contains("names a kind of memory"), "{log}");
}
