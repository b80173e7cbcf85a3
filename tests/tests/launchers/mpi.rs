//! The launchers of Open MPI and MPICH.

use std::ffi::{CString, c_int, c_void};

use ucc::bootstrap::Job;
use ucc::{Context, ErrorKind};

use crate::{assert_no_warning, is_refused, launch, meet};

const OPEN_MPI_4: &str = "/usr/bin/mpirun.openmpi --allow-run-as-root --bind-to none";
const OPEN_MPI_5: &str = "$UCC_TEST_OPENMPI_PREFIX/bin/mpirun --allow-run-as-root --bind-to none";
const PRTERUN: &str = "$UCC_TEST_OPENMPI_PREFIX/bin/prterun --allow-run-as-root --bind-to none";
const MPICH: &str = "$UCC_TEST_MPICH_PREFIX/bin/mpiexec -launcher-exec /run/bin/ssh";
/// Each of those takes this flag.
const HOSTS: &str = "--host node-b:1,node-a:2 -n 3";

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn as_root_each_launcher_starts_a_job_from_a_login_node() {
    let by_port = format!("{MPICH} -pmi-port");
    for (command, name) in [
        (OPEN_MPI_4, "mpirun"),
        (OPEN_MPI_5, "mpirun"),
        (PRTERUN, "PMIx"),
        (MPICH, "mpiexec"),
        (&by_port, "mpiexec"),
    ] {
        launch("login", &format!(r#"{command} {HOSTS} "$@""#), 3, || meet(name, "baa"))
            .inspect(assert_no_warning);
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn as_root_launchers_that_give_no_size_start_a_job_on_one_node() {
    for (command, name) in [(PRTERUN, "PMIx"), (&format!("{MPICH} -pmi-port"), "mpiexec")] {
        launch("node-a", &format!(r#"{command} --host node-a:2 -n 2 "$@""#), 2, || {
            meet(name, "aa")
        });
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn as_root_one_launch_runs_programs_in_turn() {
    // The others find rank 0's earlier address long before it listens again.
    let in_turn = r#""$@"; "$@"; [ $PMIX_RANK != 0 ] || sleep 3; "$@""#;
    for command in [OPEN_MPI_4, OPEN_MPI_5] {
        let script = format!(r#"{command} {HOSTS} sh -ec '{in_turn}' script "$@""#);
        launch("login", &script, 9, || meet("mpirun", "baa"));
    }
}

fn load(library: &str) -> *mut c_void {
    let path = CString::new(library).unwrap();
    // SAFETY: loading an MPI starts nothing.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    assert!(!handle.is_null(), "{library}");
    handle
}

/// Calls a function of an MPI library that takes no argument, or only null pointers.
fn call(library: &str, function: &str) {
    let (handle, function) = (load(library), CString::new(function).unwrap());
    // SAFETY: as said above.
    unsafe {
        let function: Option<unsafe extern "C" fn(usize, usize) -> c_int> =
            std::mem::transmute(libc::dlsym(handle, function.as_ptr()));
        assert_eq!(function.unwrap()(0, 0), 0);
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn as_root_the_program_may_start_mpi_before_or_after() {
    let within = |prefix| format!("{}/lib/libmpi.so", std::env::var(prefix).expect(prefix));
    for (command, name, library) in [
        (OPEN_MPI_4, "mpirun", "libmpi.so.40".to_owned()),
        (OPEN_MPI_5, "mpirun", within("UCC_TEST_OPENMPI_PREFIX")),
        (MPICH, "mpiexec", within("UCC_TEST_MPICH_PREFIX")),
    ] {
        // The server of PMIx 5.0 can take a client that has ended its session for lost, and the
        // fence in a later MPI_Init then hangs.
        for mpi_is_first in [true, false].into_iter().filter(|&it| it || command != OPEN_MPI_5) {
            launch("login", &format!(r#"{command} --host node-a,node-b -n 2 "$@""#), 2, || {
                if !mpi_is_first {
                    Job::from_env()?.connect()?;
                }
                call(&library, "MPI_Init");
                meet(name, "ab")?;
                call(&library, "MPI_Finalize");
                Ok(())
            });
        }
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn as_root_a_program_that_links_open_mpi_5_and_has_an_address_may_start_it_later() {
    let variables = "-x UCC_MASTER_ADDR=node-a -x UCC_MASTER_PORT=24000";
    launch("login", &format!(r#"{OPEN_MPI_5} {variables} -H node-a,node-b "$@""#), 2, || {
        let library =
            format!("{}/lib/libmpi.so", std::env::var("UCC_TEST_OPENMPI_PREFIX").unwrap());
        load(&library);
        let job = Job::from_env()?;
        // That the id is the key shows that PMIx is left alone.
        let by_id =
            Job::at(1, 2, "node-a", 24000, Some(&std::env::var("PMIX_NAMESPACE").unwrap()))?;
        if job.rank() == 0 { job } else { by_id }.connect()?;
        call(&library, "MPI_Init");
        meet("mpirun", "ab")?;
        call(&library, "MPI_Finalize");
        Ok(())
    });
}

#[test]
#[ignore = "needs root and Open MPI"]
fn as_root_the_jobs_id_admits_no_stranger() {
    let script = format!(r#"{OPEN_MPI_5} -x UCC_MASTER_PORT=24000 -H node-a,node-b "$@""#);
    launch("login", &script, 2, || {
        if Context::from_env()?.world().rank() == 1 {
            let id = std::env::var("PMIX_NAMESPACE").unwrap();
            let error = Job::at(1, 2, "node-a", 24000, Some(&id))?.connect().err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
        meet("mpirun", "ab")
    });
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn as_root_a_wrong_address_ends_the_job_at_once() {
    // Rank 0 is still waiting when the launcher ends it. mpirun does that if another rank fails.
    for (command, status) in [(MPICH, 0), (OPEN_MPI_5, 1)] {
        let rank = format!(r#"sh -c 'UCC_MASTER_ADDR=login "$@"; exit {status}' rank "$@""#);
        launch("login", &format!("! {command} --host node-a,node-b -n 2 {rank}"), 1, || {
            is_refused("rank 0 listens, but rank 1 cannot reach it at login")
        });
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn as_root_without_pmix_the_variables_serve_or_the_error_says_what_to_set() {
    // As in a container that is given only some variables.
    let stripped = r#"-H node-a,node-b bash -c 'unset ${!PMIX_SERVER*}; exec "$@"' rank "$@""#;
    launch("node-a", &format!("{OPEN_MPI_4} {stripped}"), 2, || meet("mpirun", "ab"));
    launch("node-a", &format!("{OPEN_MPI_5} {stripped}"), 2, || is_refused("set UCC_MASTER_ADDR"));
}
