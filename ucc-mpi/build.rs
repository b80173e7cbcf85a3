//! Compiles the list of MPI's constants against the MPI that the bindings are made from.

fn main() {
    println!("cargo::rerun-if-changed=src/mpi/constants.c");
    println!("cargo::rustc-check-cfg=cfg(large_counts)");
    #[cfg(feature = "mpi")]
    {
        let mpi = build_probe_mpi::probe().expect("an MPI is found by $MPICC or mpicc");
        let mut build = cc::Build::new();
        build.file("src/mpi/constants.c").includes(mpi.include_paths);
        if String::from_utf8_lossy(&build.expand()).contains("PMPI_Allreduce_c") {
            println!("cargo::rustc-cfg=large_counts");
        }
        build.compile("constants");
    }
}
