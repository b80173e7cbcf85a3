//! `ucc_rs._native`: checks a call's tensors, and runs the call on the raw tier without the GIL.
//!
//! The module is private to the package. `ucc_rs/_native.pyi` has the signatures.
//!
//! No thread of the library ever takes the GIL, so holding it while taking the library's lock
//! cannot deadlock.

mod arguments;
mod call;
mod context;
mod dlpack;
mod queue;
mod request;
mod streams;
mod team;
mod tensors;
mod torch;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::arguments::Operation;
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::context::Context;
    #[pymodule_export]
    use crate::queue::{announce, next_announced};
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::streams::{Streams, Word, is_ahead_of_peers};
    #[pymodule_export]
    use crate::team::Team;
    #[pymodule_export]
    use crate::torch::Predicate;

    #[pyo3::pyfunction]
    fn empty_cache(py: pyo3::Python<'_>) {
        py.detach(ucc::cuda::empty_cache);
    }
}
