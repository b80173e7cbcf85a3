//! The out-of-band channel over which ranks first find each other.

use crate::Result;

/// An allgather among the ranks of a context or team that is being made.
///
/// The library keeps one exchange in flight, on the caller's thread, with the same length on every
/// rank, and holds no lock during these calls. It does not use the channel afterwards.
pub trait Oob {
    /// This rank's position.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Starts an exchange. It may also finish it, and keep the result for [`poll`](Self::poll).
    fn start(&mut self, mine: &[u8]) -> Result<()>;

    /// Every rank's bytes, joined in rank order, once they have all arrived.
    fn poll(&mut self) -> Result<Option<Vec<u8>>>;
}
