//! The out-of-band channel over which ranks first find each other.

use std::task::Poll;

use crate::{Error, ErrorKind, MAX_TEAM_SIZE, Result, host};

const MAX_CONTRIBUTION_BYTES: usize = 1 << 20;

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

/// An [`Oob`] whose answers are checked, since transports act on the addresses that it carries.
/// Its rank and size are asked for once.
pub(crate) struct CheckedOob<'a> {
    oob: &'a mut dyn Oob,
    pub rank: usize,
    pub size: usize,
}

impl<'a> CheckedOob<'a> {
    pub fn new(oob: &'a mut dyn Oob) -> Result<Self> {
        let (rank, size) = (oob.rank(), oob.size());
        if rank >= size || size > MAX_TEAM_SIZE {
            let message = format!(
                "rank {rank} of {size} is impossible: teams have 1 to {MAX_TEAM_SIZE} ranks"
            );
            return Err(Error::invalid(message));
        }
        Ok(Self { oob, rank, size })
    }

    /// Gives every rank all ranks' bytes, of any lengths, or else the first rank's error.
    pub async fn share(&mut self, mine: Result<Vec<u8>>) -> Result<Result<Vec<Vec<u8>>>> {
        Ok(self.share_each(mine).await?.into_iter().collect())
    }

    /// Gives every rank each rank's bytes or its error.
    pub async fn share_each(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Result<Vec<u8>>>> {
        // 0, or 1 more than the kind of error.
        let (status, mut bytes) = match mine {
            Ok(bytes) => (0, bytes),
            Err(error) => (u32::from(error.kind().number()) + 1, error.to_string().into_bytes()),
        };
        if !bytes.is_empty() {
            bytes.extend(checksum(self.rank, &bytes));
        }
        let summaries = self.allgather(bytemuck::bytes_of(&[status, bytes.len() as u32])).await?;
        let summaries: Vec<[u32; 2]> =
            summaries.chunks(8).map(bytemuck::pod_read_unaligned).collect();
        let longest = summaries.iter().map(|[_, length]| *length as usize).max().unwrap_or(0);
        if longest > MAX_CONTRIBUTION_BYTES {
            return Err(Error::new(
                ErrorKind::Transport,
                "the bootstrap allgather returned garbage",
            ));
        }
        bytes.resize(longest, 0);
        let joined = if longest == 0 { Vec::new() } else { self.allgather(&bytes).await? };
        let of_rank = |rank: usize| {
            let bytes = &joined[rank * longest..][..summaries[rank][1] as usize];
            match bytes.split_last_chunk() {
                None if bytes.is_empty() => Ok(Vec::new()),
                Some((bytes, sum)) if *sum == checksum(rank, bytes) => Ok(bytes.to_vec()),
                _ => Err(wrong_data(rank)),
            }
        };
        let outcome = |rank: usize| match (summaries[rank][0], of_rank(rank)?) {
            (0, bytes) => Ok(Ok(bytes)),
            (status, text) => {
                let message = format!("rank {rank}: {}", String::from_utf8_lossy(&text));
                Ok(Err(Error::at_rank(ErrorKind::from_number((status - 1) as u8), rank, message)))
            }
        };
        (0..self.size).map(outcome).collect()
    }

    async fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        self.oob.start(mine)?;
        let poll = |_: &mut std::task::Context| {
            self.oob.poll().transpose().map_or(Poll::Pending, Poll::Ready)
        };
        let all = std::future::poll_fn(poll).await?;
        if all.len() != mine.len() * self.size {
            let message = format!(
                "the bootstrap allgather returned {} bytes, not {} for each of {} ranks",
                all.len(),
                mine.len(),
                self.size
            );
            return Err(Error::invalid(message));
        }
        if all[self.rank * mine.len()..][..mine.len()] != *mine {
            return Err(wrong_data(self.rank));
        }
        Ok(all)
    }
}

fn checksum(rank: usize, bytes: &[u8]) -> [u8; 8] {
    host::digest((rank, bytes)).to_le_bytes()
}

fn wrong_data(rank: usize) -> Error {
    let message = format!(
        "the bootstrap allgather does not have rank {rank}'s data in place {rank}, \
         or the library's version differs"
    );
    Error::invalid(message)
}
