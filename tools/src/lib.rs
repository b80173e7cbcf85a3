//! What the programs of this package share. It is not API.

pub mod table;
