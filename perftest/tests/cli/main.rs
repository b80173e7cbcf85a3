//! Runs `ucc_perftest` as its users do.

mod compare;
mod device;
mod familiar;
mod generators;
mod gpu_check;
mod launching;
mod profile;
mod refusals;
mod released;
mod replay;
mod run;
mod sweep;
mod tune;
mod versus_libucc;
mod versus_mpi;
mod workloads;
