//! Tests the library as its clients use it: from C programs, which are in `tests/c`.

mod abi;
mod clients;
mod header;
mod open_mpi;
mod support;
