//! The out-of-band channel of an MPI program.

use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::{Oob, Result};

/// The ranks of an MPI communicator, which meet by `MPI_Allgather`.
pub struct MpiOob<'a, C> {
    communicator: &'a C,
    result: Option<Vec<u8>>,
}

impl<'a, C: Communicator> MpiOob<'a, C> {
    /// A channel over `communicator`, which is no intercommunicator.
    pub fn new(communicator: &'a C) -> Self {
        Self { communicator, result: None }
    }
}

impl<C: Communicator> Oob for MpiOob<'_, C> {
    fn rank(&self) -> usize {
        self.communicator.rank() as usize
    }

    fn size(&self) -> usize {
        self.communicator.size() as usize
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        let mut all = vec![0; mine.len() * self.size()];
        self.communicator.all_gather_into(mine, &mut all[..]);
        self.result = Some(all);
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.result.take())
    }
}
