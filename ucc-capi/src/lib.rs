//! `libucc.so.1`: the C interface of UCC 1.8, as a thin translation onto [`ucc::raw`].
//!
//! The header is generated from the definitions in `abi` and from the exported functions, with
//! their comments.
//!
//! # Safety
//! Every exported function has one contract, which the `SAFETY` comments call "the C contract":
//! - A pointer is null, or valid for what the header says of it. A handle is null or live; that
//!   of a context stays valid for ever.
//! - A struct's fields are initialised only as far as its mask and the call need them, so such
//!   structs are read field by field and never borrowed.
//! - No other thread uses a handle while it is being made or destroyed.

#![allow(clippy::missing_safety_doc, reason = "the crate's documentation has the one contract")]

/// The field of a struct behind a raw pointer, if its mask has this bit.
macro_rules! given {
    ($pointer:ident.$field:ident, $bit:expr) => {
        if (*$pointer).mask & $bit != 0 { Some((*$pointer).$field) } else { None }
    };
}

/// Writes those fields of a struct behind a raw pointer that its mask asks for.
macro_rules! fill {
    ($pointer:ident, $($bit:expr => $field:ident = $value:expr,)*) => {
        $(if (*$pointer).mask & $bit != 0 { (*$pointer).$field = $value; })*
    };
}

mod abi;
mod arguments;
mod callbacks;
mod config;
mod datatype;
mod handles;
mod library;
mod members;
mod one_sided;
mod oob;
mod policy;
mod request_cache;
mod status;
mod unused;
