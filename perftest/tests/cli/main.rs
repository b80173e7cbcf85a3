//! Runs `ucc_perftest` as its users do.

mod generators;
mod launching;
mod refusals;
mod run;
mod sweep;
mod tune;
