//! The tools that algorithms are written with.

mod blocks;
mod builder;
mod call;
mod case;
mod group;
mod knomial;
mod span;
mod tree;

pub use blocks::Blocks;
pub use builder::{Builder, Pipeline, Term};
pub use call::Call;
pub use case::{Case, Score};
pub use group::Group;
pub(crate) use knomial::RecursiveKnomial;
pub use tree::Tree;
pub(crate) use tree::knomial_links;
