//! `Context::from_env` under each way to start a job.

use ucc::bootstrap::Job;
use ucc::{Allgather, Context, Result};
use ucc_tests::Ranks;

/// Makes two contexts in turn, and checks who started the job and that all ranks are in it.
fn meet(launcher: Option<&str>, size: usize) -> Result<()> {
    assert_eq!(Job::from_env()?.launcher(), launcher);
    for _ in 0..2 {
        let context = Context::from_env()?;
        let mut ranks = vec![0; size];
        context.world().run(Allgather::new([context.world().rank()], &mut ranks))?;
        assert!(ranks.into_iter().eq(0..size));
    }
    Ok(())
}

/// A job without the harness's own variables, whose ranks are given in `rank_variable`.
fn imitating(size: usize, rank_variable: &str, variables: &str) -> Ranks {
    let job = Ranks::new(size).env("UCC_RANK", "").env("UCC_WORLD_SIZE", "");
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    let job = pairs.fold(job, |job, (name, value)| job.env(name, value));
    (0..size).fold(job, |job, rank| job.rank_env(rank, rank_variable, rank))
}

#[test]
fn no_launcher_is_a_team_of_one() {
    imitating(1, "UNRELATED", "").run_bare(|_| meet(None, 1));
}

#[test]
fn the_variables_of_srun_torchrun_and_mpich() {
    let srun = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1";
    imitating(3, "SLURM_PROCID", srun).run_bare(|_| meet(Some("srun"), 3));
    let torchrun = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=localhost";
    imitating(3, "RANK", torchrun).run_bare(|_| meet(Some("torchrun"), 3));
    imitating(3, "PMI_RANK", "PMI_SIZE=3 MPI_LOCALNRANKS=3").run_bare(|_| meet(Some("mpiexec"), 3));
}

#[test]
fn coordinates_given_by_hand() {
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let job = Ranks::new(3).env("UCC_MASTER_ADDR", free.ip()).env("UCC_MASTER_PORT", free.port());
    job.run_bare(|_| meet(Some("ucc_run"), 3));
}

#[test]
#[ignore = "needs MPI"]
fn open_mpis_mpirun() {
    let mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "3"];
    Ranks::new(3).run_under(&mpirun, || meet(Some("mpirun"), 3));
}
