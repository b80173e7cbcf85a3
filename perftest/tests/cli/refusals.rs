//! What cannot run gets one line and the status 2.

use crate::run::{Run, perftest};

#[test]
fn bad_flags_are_named() {
    for (flags, cause) in [
        ("--fast", "'--fast'"),
        ("-x", "'-x'"),
        ("-b", "'-b <COUNT>'"),
        ("-c allredcue", "allgatherv, allreduce, alltoall"),
        ("-d real", "float32"),
        ("-m rocm", "host, cuda, cuda-mng"),
        ("-b 1x", "such as 512, 4k or 8M"),
        ("-b 2k -e 1k", "-b (2048) is above -e (1024)"),
        ("-f 1", "at least 2"),
        ("-n 0", "at least 1"),
        ("--np 0", "1 to 4096 ranks"),
        ("-M remote", "none, local, global"),
        ("-o band", "float32"),
        ("-c reducedt -N 1", "-N must be from 2"),
        ("--gen exp:min=4@max=2", "min (4) is above max (2)"),
        ("--gen matrix:kind=1", "need -c alltoallv"),
        ("-T", "-T needs -m cuda"),
        ("overlap -c barrier", "moves data"),
        ("--baselines", "needs -m cuda"),
        ("--flows both", "needs -m cuda"),
        ("-m cuda --buffers shared", "needs -m host"),
        ("--graph", "--graph needs -m cuda"),
        ("--buffers pool", "need -m cuda"),
        ("-m cuda -c bcast --cold", "that has a source"),
        ("--vs mpi", "--vs mpi needs"),
        ("-c barrier --plot a.svg", "moves data"),
        ("--plot a.png", "must end in .svg"),
        ("tune -c allreduce,nothing", "'nothing'"),
    ] {
        perftest(flags).is_refused(cause);
    }
}

#[test]
fn what_the_ranks_find_is_said_once() {
    for ranks in ["--np 4", "--np 4 --threads"] {
        let perftest = |flags| perftest(&format!("{flags} {ranks}"));
        perftest("-c bcast -r 4").is_refused("the ranks are 0 to 3");
        perftest("-c alltoall -e 1T").is_refused("of host memory");
        perftest("-c alltoall -e 1T --buffers shared").is_refused("of host memory");
        perftest("-c alltoall -b 8000000T").is_refused("exceed any memory");
        perftest("--plot /no/such/folder.svg").is_refused("cannot write /no/such/folder.svg");
        perftest("").env("UCC_TIMEOUT", "soon").is_refused("UCC_TIMEOUT");
    }
}

#[test]
fn without_a_gpu_the_refusal_points_to_the_host() {
    perftest("-m cuda").env("CUDA_VISIBLE_DEVICES", "").is_refused("use -m host");
    perftest("overlap").env("CUDA_VISIBLE_DEVICES", "").is_refused("needs a GPU");
}
