//! Makes the team of those ranks that still live.

use super::Team;
use crate::agreement::Agreement;
use crate::call::{Direction, Memory, Transfer};
use crate::{Error, ErrorKind, Result};

/// The most swaps in flight, so that memory does not grow with the square of the team.
const SWAPS_AT_ONCE: usize = 64;

impl Team {
    /// Agrees with the other living ranks on who is left, and makes their team, in the same order.
    pub fn shrink(&self) -> Result<Self> {
        self.context().check_owner()?;
        let (me, size) = (self.rank(), self.size());
        let mut agreement = Agreement::new(me, size, |rank| self.has_lost(rank));
        // Ranks may have made different teams before they heard of the failure, so these are
        // counted apart from those.
        let team_of = |ranks: &[usize], purpose| {
            Ok(self.labelled_subset(ranks, purpose)?.expect("a rank lists itself"))
        };
        // A team for each pair, so that a death fails no swap between the living.
        let pair_with = |rank: usize| match rank == me {
            true => Ok(None),
            false => team_of(&[me.min(rank), me.max(rank)], "pair").map(Some),
        };
        let pairs = (0..size).map(pair_with).collect::<Result<Vec<_>>>()?;
        // Both ranks of a pair put their swap in the same batch.
        let batch_of = |rank: &usize| (me + rank) % size / SWAPS_AT_ONCE;
        while !agreement.peers().is_empty() {
            let mut peers = agreement.peers().to_vec();
            peers.sort_by_key(batch_of);
            for batch in peers.chunk_by(|a, b| batch_of(a) == batch_of(b)) {
                let teams = batch.iter().filter_map(|&rank| pairs[rank].as_ref());
                for (&rank, reply) in batch.iter().zip(swap(teams, agreement.message())) {
                    match reply {
                        Ok(reply) => agreement.hear(rank, Some(&reply)),
                        Err(_) if self.has_lost(rank) => agreement.hear(rank, None),
                        Err(error) => return Err(no_agreement(rank, &error)),
                    }
                }
            }
            agreement.end_round();
        }
        if agreement.is_lost(me) {
            let message = format!("the other ranks have lost contact with rank {me}");
            return Err(Error::at_rank(ErrorKind::PeerLost, me, message));
        }
        team_of(&Vec::from_iter((0..size).filter(|&rank| !agreement.is_lost(rank))), "survivors")
    }
}

/// Sends `message` to the other rank of each pair, and returns what those have sent.
fn swap<'a>(pairs: impl Iterator<Item = &'a Team>, message: &[u8]) -> Vec<Result<Vec<u8>>> {
    let post = |pair: &Team| {
        let (peer, mut reply) = (1 - pair.rank(), vec![0; message.len()]);
        let ends =
            [(Direction::Send, message.as_ptr().cast_mut()), (Direction::Recv, reply.as_mut_ptr())];
        let transfers =
            ends.map(|(way, data)| Transfer::new(way, peer, 0, data, message.len(), Memory::Host));
        // SAFETY: both buffers are left alone until the wait below has returned.
        let mut request = unsafe { pair.init_transfers(&transfers, None) }?;
        request.post().map(|()| (request, reply))
    };
    let posted = Vec::from_iter(pairs.map(post));
    let wait = |(request, reply): (super::Request, _)| request.wait().map(|()| reply);
    posted.into_iter().map(|posted| posted.and_then(wait)).collect()
}

/// The error for a swap with a rank that still lives.
fn no_agreement(rank: usize, error: &Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::PeerLost => "it has given up, or has left this rank out".to_owned(),
        _ => format!("in the team of the two, {error}"),
    };
    let message = format!("cannot agree with rank {rank} on the survivors: {cause}");
    Error::at_rank(error.kind(), rank, message)
}
