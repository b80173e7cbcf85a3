//! The team, and the three safe ways to run an operation on it.

use std::fmt;

use crate::operation::{Work, submit};
use crate::request::Held;
use crate::{Barrier, Error, Operation, Persistent, Request, Result, raw};

/// Ranks that call collectives together. It may be shared between threads, and keeps its context
/// alive.
///
/// Collectives match in the order in which each rank calls [`run`](Self::run),
/// [`post`](Self::post) or [`persistent`](Self::persistent). Threads that call at the same time
/// therefore use a team each, or give their calls tags.
///
/// A refused argument leaves the team usable. Any other error fails it for good, on every rank.
pub struct Team(raw::Team);

impl Team {
    /// This rank's position, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Runs an operation to its end. Its buffers may be borrowed.
    ///
    /// After warm-up it allocates nothing.
    #[inline]
    pub fn run(&self, mut operation: impl Operation) -> Result<()> {
        // SAFETY: the pointers hold while `operation` is left alone, and the raw calls neither
        // return nor unwind while they use them.
        submit(&self.0, &mut operation, |work| unsafe {
            match work {
                Work::Collective(call) => self.0.run(&call),
                Work::Transfers(transfers, timeout) => self.0.run_transfers(transfers, timeout),
            }
        })
    }

    /// Starts an operation and returns at once. The request owns the buffers until the end.
    ///
    /// ```
    /// use ucc::{Allreduce, Op};
    ///
    /// ucc::run_threads(2, |context| {
    ///     let request = context.world().post(Allreduce::in_place(vec![1.5; 100], Op::Sum))?;
    ///     // ... compute ...
    ///     assert_eq!(request.wait()?.dst, [3.0; 100]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ucc::Error>(())
    /// ```
    ///
    /// Borrowed buffers do not compile, since a request can be forgotten:
    ///
    /// ```compile_fail,E0597
    /// # fn borrow(world: &ucc::Team) {
    /// let mut data = vec![1.5; 100];
    /// std::mem::forget(world.post(ucc::Allreduce::in_place(&mut data, ucc::Op::Sum)));
    /// # }
    /// ```
    pub fn post<T: Operation + Send + 'static>(&self, operation: T) -> Result<Request<T>> {
        let mut held = Held::new(&self.0, operation, |_| {})?;
        held.post()?;
        Ok(Request::new(held))
    }

    /// Puts an operation on a stream. It follows the stream's earlier work, and later work may use its
    /// buffers, which are device or pinned memory, with no wait on the host.
    ///
    /// All ranks post it this way, in the same order. This blocks until the peers have done so, and
    /// does not wait for the stream. Sends and receives that depend on each other go in one group.
    pub fn post_on<T: Operation + Send + 'static>(
        &self,
        operation: T,
        stream: &crate::cuda::Stream,
    ) -> Result<Request<T>> {
        let mut held = Held::new(&self.0, operation, |_| {})?;
        held.post_on(stream)?;
        Ok(Request::new(held))
    }

    /// Prepares an operation that can be started any number of times.
    pub fn persistent<T: Operation + Send + 'static>(&self, operation: T) -> Result<Persistent<T>> {
        Persistent::new(&self.0, operation)
    }

    /// Waits until every rank has called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.run(Barrier::new())
    }

    /// Makes a team for each colour, ordered by key and then by rank. All ranks call it, and those
    /// without a colour get `None`.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        Ok(self.0.split(color, key)?.map(Self))
    }

    /// Makes a team of these ranks, in this order, or returns `None` if this one is not listed.
    ///
    /// It sends no message, so only the members need call it. It works on a failed team too.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Self>> {
        Ok(self.0.subset(ranks)?.map(Self))
    }

    /// Makes a team of the ranks that still live, in the same order. All of those call it, whether
    /// this team has failed or not, and all get the same team, even if more ranks die meanwhile.
    ///
    /// A rank that dies late in this call may be in the new team. That team then fails as any other
    /// would, and can be shrunk in turn. A rank that lives and does not call it is waited for, up to
    /// `UCC_TIMEOUT`.
    ///
    /// ```
    /// # fn step(team: &ucc::Team) -> ucc::Result<()> { team.barrier() }
    /// # ucc::run_threads(2, |context| {
    /// let mut team = context.world().duplicate()?;
    /// while let Err(error) = step(&team) {
    ///     if error.kind() != ucc::ErrorKind::PeerLost {
    ///         return Err(error);
    ///     }
    ///     team = team.shrink()?;
    /// }
    /// # Ok(()) })?;
    /// # Ok::<(), ucc::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        self.0.shrink().map(Self)
    }

    /// Makes a team of all ranks, whose rank `i` is this team's `order[i]`.
    pub fn reorder(&self, order: &[usize]) -> Result<Self> {
        let team = if order.len() == self.size() { self.subset(order)? } else { None };
        team.ok_or_else(|| {
            Error::invalid(format!("an order lists each of the {} ranks once", self.size()))
        })
    }

    /// Makes a team of the same ranks, whose calls never match this one's.
    pub fn duplicate(&self) -> Result<Self> {
        self.reorder(&Vec::from_iter(0..self.size()))
    }

    /// The node that `rank` runs on. Nodes are numbered from 0, by their lowest rank.
    pub fn node_of(&self, rank: usize) -> Option<usize> {
        (rank < self.size()).then(|| self.0.topology().node_of(rank))
    }

    /// Fails the team on every rank. Running calls end with an error, also on other threads.
    pub fn abort(&self, reason: &str) {
        self.0.abort(reason);
    }

    /// The error that has failed the team, if this rank knows of one.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure()
    }

    /// Drops the team, and returns any error that has reached this rank by now. That tells a rank
    /// which only sent in its last call that the others called something else.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }

    /// The team in the raw tier. Its calls take their turn with the safe ones.
    #[inline]
    pub fn raw(&self) -> &raw::Team {
        &self.0
    }
}

impl From<raw::Team> for Team {
    fn from(team: raw::Team) -> Self {
        Self(team)
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut team = formatter.debug_struct("Team");
        team.field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
