//! Tests the library as its clients use it: from C programs, which are in `tests/c`.

mod abi;
mod clients;
mod coll_ucc;
mod header;
mod support;
