//! The out-of-band channel among threads of one process.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::{concatenate, left_early};
use crate::{Oob, Result};

/// One rank's end of an allgather within a process. It never blocks. A rank that drops its end
/// fails the exchanges that it has not joined.
pub struct ThreadOob {
    rank: usize,
    /// How many exchanges this rank has started, and of how many it has the result.
    started: u64,
    finished: u64,
    blocks: bool,
    group: Arc<Group>,
}

struct Group {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By number. All ranks share one copy of each.
    exchanges: BTreeMap<u64, Exchange>,
    /// The first exchange that can never end, and the rank that has left without joining it.
    first_abandoned: Option<(u64, usize)>,
}

struct Exchange {
    parts: Vec<Vec<u8>>,
    joined: usize,
    result: Option<Arc<Result<Vec<u8>>>>,
    finished: usize,
}

impl ThreadOob {
    /// The ends for `size` ranks, in rank order.
    pub fn group(size: usize) -> Vec<Self> {
        let group = Arc::new(Group { size, state: Mutex::default(), changed: Condvar::new() });
        let end =
            |rank| Self { rank, started: 0, finished: 0, blocks: false, group: group.clone() };
        (0..size).map(end).collect()
    }

    /// Has `poll` sleep until the exchange ends, so that many ranks leave the cores to the last.
    pub(crate) fn blocking(mut self) -> Self {
        self.blocks = true;
        self
    }
}

impl Oob for ThreadOob {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.group.size
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        let (size, mut state) = (self.group.size, self.group.state.lock());
        let exchange = state.exchanges.entry(self.started).or_insert_with(|| Exchange {
            parts: vec![Vec::new(); size],
            joined: 0,
            result: None,
            finished: 0,
        });
        self.started += 1;
        exchange.parts[self.rank] = mine.to_vec();
        exchange.joined += 1;
        if exchange.joined == size {
            exchange.result = Some(Arc::new(concatenate(&std::mem::take(&mut exchange.parts))));
            self.group.changed.notify_all();
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let (number, mut state) = (self.finished, self.group.state.lock());
        loop {
            if let Some(exchange) = state.exchanges.get_mut(&number)
                && let Some(result) = exchange.result.clone()
            {
                self.finished += 1;
                exchange.finished += 1;
                if exchange.finished == self.group.size {
                    state.exchanges.remove(&number);
                }
                drop(state);
                return Arc::unwrap_or_clone(result).map(Some);
            }
            match state.first_abandoned {
                Some((first, rank)) if first <= number => return Err(left_early(rank)),
                _ if self.blocks => self.group.changed.wait(&mut state),
                _ => return Ok(None),
            }
        }
    }
}

impl Drop for ThreadOob {
    fn drop(&mut self) {
        let mut state = self.group.state.lock();
        // Of equals the first stays, since the others may have left because of it.
        if state.first_abandoned.is_none_or(|(first, _)| self.started < first) {
            state.first_abandoned = Some((self.started, self.rank));
            self.group.changed.notify_all();
        }
    }
}
