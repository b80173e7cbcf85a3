//! `--vs mpi`, under the mpirun on the path.

use ucc::Collective::{self, Fanin, Fanout, ReduceScatter, ReduceScatterv};

use crate::run::{BRIEF, PROGRAM, Run, column, watched};

#[test]
#[ignore = "needs MPI"]
fn mpi_gives_the_same_results_and_gets_a_ratio() {
    for collective in Collective::ALL.into_iter().filter(|it| !matches!(it, Fanin | Fanout)) {
        let has_in_place = !matches!(collective, ReduceScatter | ReduceScatterv);
        for mode in ["", "-i -d int32 -o bxor"].into_iter().take(1 + usize::from(has_in_place)) {
            let mut command = watched("mpirun");
            command.envs(
                ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|it| (it, "1")),
            );
            command.env("OMPI_MCA_rmaps_base_oversubscribe", "1");
            command.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
            let flags = format!("-c {collective} -b 1001 -S 1 --vs mpi {mode} {BRIEF}");
            let report = command.args(["-np", "2", PROGRAM]).args(flags.split_whitespace()).json();
            assert_eq!(column(&report, "contender"), ["ucc", "mpi"]);
            let mpi = &report["results"][1];
            assert!(mpi["transport"].is_null() && mpi["mpi_version"].is_string(), "{report}");
            let [ours, theirs] =
                [0, 1].map(|row| report["results"][row]["time_us"]["avg"].as_f64().unwrap());
            let ratio = report["results"][1]["ratio"].as_f64().unwrap();
            assert!((ratio * ours / theirs - 1.0).abs() < 1e-9, "{report}");
        }
    }
}
