//! `ucc_rs._native`: the raw tier for Python. It knows addresses, and nothing of tensors.
//!
//! The module is private to the package, which keeps the raw tier's contract: what an address
//! names stays allocated until its call has ended. `ucc_rs/_native.pyi` has the signatures.
//!
//! No thread of the library ever takes the GIL, so holding it while taking the library's lock
//! cannot deadlock.

mod arguments;
mod context;
mod request;
mod team;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::arguments::Operation;
    #[pymodule_export]
    use crate::context::Context;
    #[pymodule_export]
    use crate::request::{Request, announce, next_announced};
    #[pymodule_export]
    use crate::team::Team;
}
