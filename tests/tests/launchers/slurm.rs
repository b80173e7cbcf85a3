//! srun, with a real controller and node daemons. The first node of each list is an alias.

use ucc::bootstrap::Job;
use ucc::{Context, Result};

use crate::{assert_no_warning, is_refused, launch, meet};

/// Starting Slurm takes seconds, so one cluster runs all steps, and each is told its hosts.
fn meet_as_told() -> Result<()> {
    meet("srun", &std::env::var("HOSTS").unwrap())
}

#[test]
#[ignore = "needs root and Slurm"]
fn as_root_ranks_meet_wherever_rank_0_is() {
    let script = r#"
        HOSTS=bba srun -N2 -n3 "$@"
        HOSTS=ba srun -N2 --mpi=pmix "$@"
        HOSTS=ba srun -N2 --mpi=pmi2 "$@"
        HOSTS=abb salloc -N2 -n4 srun -w node-a -n1 "$@" : -w alias-b -n2 "$@"
        HOSTS=abb srun -w node-a -n1 "$@" : -w alias-b -n2 "$@"
        # This comes last, since the controller of Slurm 22.05 crashes on the job after it.
        printf '%s\n' node-a alias-b node-a >/run/layout
        HOSTS=aba SLURM_HOSTFILE=/run/layout srun -n3 -m arbitrary "$@"
    "#;
    launch("login", script, 16, meet_as_told).inspect(assert_no_warning);
}

#[test]
#[ignore = "needs root and Slurm"]
fn as_root_another_user_with_a_ranks_variables_is_refused() {
    let script = r#"
        srun -N2 sh -ec '[ $SLURM_PROCID = 0 ] || IS_STRANGER=1 "$@"; exec "$@"' sh "$@"
    "#;
    launch("login", script, 3, || {
        if std::env::var("IS_STRANGER").is_err() {
            return meet("srun", "ba");
        }
        // SAFETY: it has no precondition.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        is_refused("MUNGE does not show it to be of the same user")
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn as_root_a_job_without_munge_is_warned_unless_it_has_a_key() {
    let script = r#"
        rm /run/munge/munge.socket.2
        srun -N2 "$@"
        UCC_JOB_KEY=secret srun -N2 "$@"
    "#;
    launch("login", script, 4, || meet("srun", "ba")).inspect(|outputs| {
        assert_eq!(outputs.concat().matches("a stranger could join").count(), 1, "{outputs:?}")
    });
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn as_root_prterun_runs_inside_an_allocation() {
    // It starts its daemons with srun, so the ranks inherit the variables of that step.
    let script = r#"salloc -N2 -n4 $UCC_TEST_OPENMPI_PREFIX/bin/prterun --allow-run-as-root \
        --bind-to none --host node-a:1,alias-b:2 "$@""#;
    launch("login", script, 3, || meet("PMIx", "abb"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn as_root_a_program_typed_into_a_steps_shell_is_alone() {
    let script = r#"
        echo "$*; exit" | script -qec 'srun -n2 --pty bash --norc' /dev/null
        echo "IS_JOB=1 srun --overlap -n2 sh -c 'timeout 100 $* | cat'; exit" |
            script -qec 'srun -n2 --pty bash --norc' /dev/null
        IS_JOB=1 script -qec "srun -n2 --pty sh -c '$* | cat'" /dev/null
    "#;
    // With --pty, only the first task's output is shown.
    launch("login", script, 4, || {
        let size = if std::env::var("IS_JOB").is_ok() { 2 } else { 1 };
        assert_eq!((Job::from_env()?.size(), Context::from_env()?.world().size()), (size, size));
        Ok(())
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn as_root_an_alias_that_nothing_explains_fails_every_rank() {
    launch("login", r#"srun -N2 env PATH=/nowhere "$@""#, 2, || {
        is_refused("alias-b does not resolve")
    });
}
