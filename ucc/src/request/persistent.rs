//! An operation that is prepared once and started many times.

use std::fmt;
use std::future::poll_fn;

use super::Held;
use crate::operation::Work;
use crate::{Error, Operation, Result, Route, raw};

/// An operation that is checked and planned once, and started any number of times.
///
/// It owns its buffers, and lends them out only between runs. Dropping it during a run lets that
/// run finish on its own.
///
/// ```
/// use ucc::{Allreduce, Op};
///
/// ucc::run_threads(2, |context| {
///     let mut sum = context.world().persistent(Allreduce::new([0], [0], Op::Sum))?;
///     for step in 0..10 {
///         sum.get_mut()?.src[0] = step;
///         sum.start()?;
///         assert_eq!(sum.wait()?.dst, [2 * step]);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), ucc::Error>(())
/// ```
pub struct Persistent<T: Send + 'static> {
    held: Held<T>,
    rank: usize,
    /// The addresses and numbers that the request was made with.
    arguments: Vec<usize>,
}

impl<T: Operation + Send + 'static> Persistent<T> {
    pub(crate) fn new(team: &raw::Team, operation: T) -> Result<Self> {
        let mut arguments = Vec::new();
        let record = |work: &Work| each_argument(work, |argument| arguments.push(argument));
        let held = Held::new(team, operation, record)?;
        Ok(Self { held, rank: team.rank(), arguments })
    }

    /// Starts a run of the descriptor as it is now, with its present timeout and closure.
    ///
    /// It is refused during a run, if a buffer has been replaced or resized, and if the counts,
    /// root, peers, tags or predefined operation have changed.
    pub fn start(&mut self) -> Result<()> {
        self.rebind(true)
    }

    /// Puts a run on a stream, as [`Team::post_on`](crate::Team::post_on) does. It may follow a run
    /// that has not ended. Between processes, only a collective's first start waits for the peers.
    pub fn start_on(&mut self, stream: &crate::cuda::Stream) -> Result<()> {
        // A running operation has not been lent since its last start.
        if !self.held.is_running() {
            self.rebind(false)?;
        }
        self.held.post_on(stream)
    }

    /// Makes progress once, and says whether the run has ended.
    pub fn test(&mut self) -> Result<bool> {
        self.held.test()
    }

    /// Waits for the run to end, if there is one, and lends the descriptor with its buffers.
    pub fn wait(&mut self) -> Result<&T> {
        self.held.wait()?;
        self.get()
    }

    /// As [`wait`](Self::wait), as a future: see [`Request`](crate::Request).
    pub async fn ended(&mut self) -> Result<&T> {
        poll_fn(|task| self.held.poll(task.waker())).await?;
        self.get()
    }

    /// Starts a run and waits for its end.
    pub fn run(&mut self) -> Result<&T> {
        self.start()?;
        self.wait()
    }

    /// The descriptor with its buffers, unless a run has not been seen to end.
    pub fn get(&self) -> Result<&T> {
        // SAFETY: each start rebinds.
        unsafe { self.held.get() }.ok_or_else(running)
    }

    /// As [`get`](Self::get), to change the buffers' contents.
    pub fn get_mut(&mut self) -> Result<&mut T> {
        // SAFETY: each start rebinds.
        unsafe { self.held.get_mut() }.ok_or_else(running)
    }

    /// Waits for any run to end, and gives the descriptor back whatever the outcome.
    pub fn into_inner(self) -> T {
        self.held.finish().0
    }

    /// The algorithm and transports that serve the operation.
    pub fn route(&self) -> Route {
        self.held.route()
    }

    #[inline]
    fn rebind(&mut self, posts: bool) -> Result<()> {
        if self.held.is_running() {
            return Err(running());
        }
        let (mut expected, mut is_same) = (self.arguments.iter(), true);
        let compare = |work: &Work| {
            each_argument(work, |argument| is_same &= expected.next() == Some(&argument));
            if is_same && expected.next().is_none() { Ok(()) } else { Err(changed()) }
        };
        // SAFETY: it is not running, and `compare` is that check.
        unsafe { self.held.rebind(self.rank, compare, posts) }
    }
}

/// Visits every number that says which memory an operation touches, and for whom.
#[inline]
fn each_argument(work: &Work, mut visit: impl FnMut(usize)) {
    match work {
        Work::Collective(call) => {
            visit(call.root);
            visit(call.tag.map_or(usize::MAX, usize::from));
            for side in [&call.src, &call.dst] {
                visit(side.base.addr());
                visit(side.memory as usize);
                match side.elements {
                    raw::Elements::Count(count) => visit(count),
                    raw::Elements::Blocks { counts, displacements } => {
                        for numbers in [Some(counts), displacements] {
                            // Descriptors give no other kind of list.
                            let list = match numbers {
                                Some(raw::Counts::Usize(list)) => list,
                                _ => &[],
                            };
                            visit(list.len());
                            list.iter().copied().for_each(&mut visit);
                        }
                    }
                    _ => unreachable!("descriptors give a count or blocks"),
                }
            }
        }
        Work::Transfers(transfers, _) => {
            for &raw::Transfer { direction, peer, tag, data, bytes, memory, .. } in *transfers {
                let numbers =
                    [direction as usize, peer, tag as usize, data.addr(), bytes, memory as usize];
                numbers.into_iter().for_each(&mut visit);
            }
        }
    }
}

#[cold]
fn changed() -> Error {
    let problem = "a persistent operation's buffers have been replaced or resized, or its counts, \
                   ranks or tags have changed: make a new one";
    Error::invalid(problem)
}

#[cold]
fn running() -> Error {
    Error::invalid("the persistent operation is running: wait for it first")
}

impl<T: Send + 'static> fmt::Debug for Persistent<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut persistent = formatter.debug_struct("Persistent");
        persistent.field("is_running", &self.held.is_running()).finish_non_exhaustive()
    }
}
