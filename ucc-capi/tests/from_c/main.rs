//! Tests the library as its clients use it: from C programs, which are in `tests/c`.

mod abi;
mod clients;
mod coll_ucc;
#[path = "../../../tests/common/command.rs"]
mod command;
mod header;
mod support;
