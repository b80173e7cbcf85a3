//! The types and constants of UCC's ABI. The header lists them in this order.

#![allow(non_camel_case_types, dead_code, reason = "these are all of C's names")]

/// Declares C enums as integers and constants: a client may pass any value, which a Rust enum
/// must never hold.
macro_rules! c_enums {
    ($($(#[doc = $doc:literal])* #[repr($integer:ty)] enum $name:ident {
        $($(#[doc = $item_doc:literal])* $item:ident = $value:expr,)*
    })*) => {$(
        $(#[doc = $doc])*
        pub type $name = $integer;
        $($(#[doc = $item_doc])* pub const $item: $name = $value;)*
    )*};
}

mod basics;
mod collectives;
mod setup;

pub use basics::*;
pub use collectives::*;
pub use setup::*;
