//! The out-of-band channel among threads of one process.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{concatenate, left_early};
use crate::{Oob, Result};

/// One rank's end of an allgather within a process. It never blocks. A rank that drops its end
/// fails the exchanges that it has not joined.
pub struct ThreadOob {
    rank: usize,
    members: Arc<Mutex<Vec<Member>>>,
}

#[derive(Clone)]
struct Member {
    /// What each rank has given and this one has not yet taken.
    inbox: Vec<VecDeque<Vec<u8>>>,
    gone: bool,
}

impl ThreadOob {
    /// The ends for `size` ranks, in rank order.
    pub fn group(size: usize) -> Vec<Self> {
        let member = Member { inbox: vec![VecDeque::new(); size], gone: false };
        let members = Arc::new(Mutex::new(vec![member; size]));
        (0..size).map(|rank| Self { rank, members: members.clone() }).collect()
    }
}

impl Oob for ThreadOob {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.lock().len()
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        for member in self.members.lock().iter_mut() {
            member.inbox[self.rank].push_back(mine.to_vec());
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let mut members = self.members.lock();
        let inbox = &members[self.rank].inbox;
        let mut missing = (0..inbox.len()).filter(|&rank| inbox[rank].is_empty()).peekable();
        if missing.peek().is_some() {
            let gone = missing.find(|&rank| members[rank].gone);
            return gone.map_or(Ok(None), |rank| Err(left_early(rank)));
        }
        let inbox = members[self.rank].inbox.iter_mut();
        concatenate(&inbox.filter_map(VecDeque::pop_front).collect::<Vec<_>>()).map(Some)
    }
}

impl Drop for ThreadOob {
    fn drop(&mut self) {
        self.members.lock()[self.rank].gone = true;
    }
}
