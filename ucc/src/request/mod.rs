//! Operations that go on while their caller does something else.

mod held;
mod persistent;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

pub(crate) use held::Held;
pub use persistent::Persistent;

use crate::{Result, Route};

/// An operation that has been [posted](crate::Team::post). It owns the buffers, and gives them back
/// at the end.
///
/// It moves on inside any call to the library, and all the time if the context has a
/// [progress thread](crate::ContextBuilder::progress_thread). It is also a [`Future`]; without
/// that thread its task polls without rest.
///
/// Dropping it lets the operation finish on its own, so the other ranks are not let down.
#[must_use = "the buffers come back from `wait`"]
pub struct Request<T: Send + 'static>(Option<Held<T>>);

const ENDED: &str = "the request was used after its future had ended";

impl<T: Send + 'static> Request<T> {
    pub(crate) fn new(held: Held<T>) -> Self {
        Self(Some(held))
    }

    /// Makes progress once, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&mut self) -> bool {
        self.0.as_mut().expect(ENDED).test().unwrap_or(true)
    }

    /// Waits for the end, and returns the descriptor with its buffers.
    pub fn wait(self) -> Result<T> {
        let (operation, outcome) = self.finish();
        outcome.map(|()| operation)
    }

    /// As [`wait`](Self::wait), but the buffers come back after an error too.
    pub fn finish(self) -> (T, Result<()>) {
        self.0.expect(ENDED).finish()
    }

    /// The algorithm and transports that serve the operation.
    pub fn route(&self) -> Route {
        self.0.as_ref().expect(ENDED).route()
    }
}

impl<T: Send + 'static> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<T>> {
        ready!(self.0.as_mut().expect(ENDED).poll(task.waker()))?;
        Poll::Ready(Self(self.0.take()).wait())
    }
}

// The operation is on the heap, and is never pinned.
impl<T: Send + 'static> Unpin for Request<T> {}

impl<T: Send + 'static> fmt::Debug for Request<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}
