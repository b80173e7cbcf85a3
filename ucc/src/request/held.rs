//! A raw request together with the operation whose buffers it uses.

use std::mem::ManuallyDrop;
use std::task::{Poll, Waker};

use aliasable::boxed::AliasableBox;

use crate::operation::{Work, submit};
use crate::{Operation, Result, Route, raw};

/// Keeps the operation at one address, and out of reach while its request runs. Forgetting it
/// leaks both. Dropping it leaves the operation with the request until that ends.
pub(crate) struct Held<T: Send + 'static> {
    request: ManuallyDrop<raw::Request>,
    /// Moving a plain box would claim that it is the only pointer to its content.
    operation: ManuallyDrop<AliasableBox<T>>,
    is_running: bool,
}

impl<T: Operation + Send + 'static> Held<T> {
    /// `inspect` sees the very arguments that the request is made with.
    pub fn new(team: &raw::Team, operation: T, inspect: impl FnOnce(&Work)) -> Result<Self> {
        let mut operation = AliasableBox::from_unique(Box::new(operation));
        // SAFETY: the request's pointers hold while the operation is left alone,
        // which this type sees to whenever the request runs.
        let request = unsafe {
            submit(team, &mut *operation, |work| {
                inspect(&work);
                match work {
                    Work::Collective(call) => team.init(&call),
                    Work::Transfers(transfers, timeout) => team.init_transfers(transfers, timeout),
                }
            })?
        };
        let (request, operation) = (ManuallyDrop::new(request), ManuallyDrop::new(operation));
        Ok(Self { request, operation, is_running: false })
    }

    /// Describes the operation anew and gives the request those pointers, since lending the
    /// operation has invalidated the old ones. With `posts` it also starts the request.
    ///
    /// # Safety
    /// The request is not running. `check` fails unless the addresses, counts and ranks are those
    /// that it was made with.
    #[inline]
    pub unsafe fn rebind(
        &mut self,
        rank: usize,
        check: impl FnOnce(&Work) -> Result<()>,
        posts: bool,
    ) -> Result<()> {
        let Self { request, operation, is_running } = self;
        let refusal = RefuseOnDrop(request);
        operation.describe(rank, move |work| {
            check(&work)?;
            let (call, timeout) = match &work {
                Work::Collective(call) => (Some(call), call.timeout),
                Work::Transfers(transfers, timeout) => {
                    // The request knows these by their addresses.
                    transfers.iter().for_each(|transfer| _ = transfer.data.expose_provenance());
                    (None, *timeout)
                }
            };
            *is_running = posts;
            // SAFETY: the caller's contract, and as in `new`.
            let rebound = unsafe { refusal.0.rebind(call, timeout, posts) };
            rebound.inspect_err(|_| *is_running = refusal.0.outcome().is_none())?;
            std::mem::forget(refusal);
            Ok(())
        })
    }
}

/// Counts a start that fails or unwinds, or this rank's next run would meet the others' present one.
struct RefuseOnDrop<'a>(&'a mut raw::Request);

impl Drop for RefuseOnDrop<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.refuse_start();
    }
}

impl<T: Send + 'static> Held<T> {
    pub fn post(&mut self) -> Result<()> {
        // Set first, so that the buffers are kept if the post unwinds.
        self.is_running = true;
        self.request.post().inspect_err(|_| self.is_running = self.request.outcome().is_none())
    }

    pub fn post_on(&mut self, stream: &crate::cuda::Stream) -> Result<()> {
        self.is_running = true;
        // SAFETY: the stream is borrowed, and the buffers are held until the stream is through the
        // call. If it is capturing, `Graph::launch` leaves them to its caller.
        let posted = unsafe { self.request.post_on(stream.raw()) };
        self.is_running = posted.is_ok() || self.request.outcome().is_none();
        posted
    }

    pub fn test(&mut self) -> Result<bool> {
        let ended = self.request.test();
        self.is_running = matches!(ended, Ok(false));
        ended
    }

    pub fn wait(&mut self) -> Result<()> {
        let outcome = self.request.wait();
        self.is_running = false;
        outcome
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let outcome = self.request.poll(waker);
        self.is_running = outcome.is_pending();
        if self.is_running && !self.request.context().has_progress_thread() {
            // Nothing else would move the request on.
            waker.wake_by_ref();
        }
        outcome
    }

    pub fn route(&self) -> Route {
        self.request.route()
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// # Safety
    /// The next post follows a [`rebind`](Self::rebind).
    pub unsafe fn get(&self) -> Option<&T> {
        (!self.is_running).then(|| &**self.operation)
    }

    /// # Safety
    /// As for [`get`](Self::get).
    pub unsafe fn get_mut(&mut self) -> Option<&mut T> {
        (!self.is_running).then(|| &mut **self.operation)
    }

    /// Waits if the request runs, and gives the operation back whatever the outcome.
    pub fn finish(mut self) -> (T, Result<()>) {
        let outcome = self.wait();
        // SAFETY: `drop` does not run.
        let (_request, operation) = unsafe { ManuallyDrop::new(self).take() };
        (*AliasableBox::into_unique(operation), outcome)
    }

    /// # Safety
    /// `self` is not used afterwards.
    unsafe fn take(&mut self) -> (raw::Request, AliasableBox<T>) {
        // SAFETY: the caller's contract.
        unsafe { (ManuallyDrop::take(&mut self.request), ManuallyDrop::take(&mut self.operation)) }
    }
}

impl<T: Send + 'static> Drop for Held<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        let (request, operation) = unsafe { self.take() };
        if self.is_running {
            request.detach(Box::new(operation));
        }
    }
}
