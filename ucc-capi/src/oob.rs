//! The client's out-of-band allgather, as an [`Oob`].

use std::ffi::c_void;
use std::ptr::NonNull;

use ucc::internals::LoadedLibrary;
use ucc::{Error, ErrorKind, Oob, Result};

use crate::abi::*;
use crate::status::invalid;

pub struct ClientOob {
    client: ucc_oob_coll_t,
    running: Option<Exchange>,
    is_blocking: bool,
}

/// The client may use both buffers until its request is freed.
struct Exchange {
    request: *mut c_void,
    _mine: Vec<u8>,
    all: Vec<u8>,
}

// SAFETY: the callbacks run only inside the client's own calls, on the thread that it chose.
unsafe impl Send for ClientOob {}

impl ClientOob {
    /// # Safety
    /// The callbacks behave as the header says while the result lives.
    pub unsafe fn new(client: ucc_oob_coll_t) -> Result<Self> {
        let ucc_oob_coll_t { allgather, req_test, req_free, n_oob_eps, oob_ep, .. } = client;
        if allgather.is_none() || req_test.is_none() || req_free.is_none() {
            return Err(invalid("the OOB needs all of allgather, req_test and req_free"));
        }
        if oob_ep >= n_oob_eps {
            return Err(invalid(format!("oob_ep is {oob_ep}, but n_oob_eps is {n_oob_eps}")));
        }
        Ok(Self { client, running: None, is_blocking: false })
    }

    /// Makes each poll last until its exchange has ended. An MPI's allgather takes a step for each
    /// test, up to one for each rank, so the pauses between polls would add up.
    pub fn blocking(mut self) -> Self {
        self.is_blocking = true;
        self
    }

    /// Whether the callbacks are those of the program's MPI itself.
    pub fn is_of_mpi(&self) -> bool {
        let code = self.client.allgather.and_then(|function| NonNull::new(function as *mut c_void));
        let libraries = code.and_then(LoadedLibrary::around).zip(LoadedLibrary::of_mpi());
        libraries.is_some_and(|(own, mpi)| own.path() == mpi.path())
    }
}

fn failure(callback: &str, status: ucc_status_t) -> Error {
    Error::new(ErrorKind::Transport, format!("the OOB's {callback} failed with status {status}"))
}

impl Oob for ClientOob {
    fn rank(&self) -> usize {
        self.client.oob_ep as usize
    }

    fn size(&self) -> usize {
        self.client.n_oob_eps as usize
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        let (mut mine, mut all) = (mine.to_vec(), vec![0; mine.len() * self.size()]);
        let (from, to, bytes) = (mine.as_mut_ptr().cast(), all.as_mut_ptr().cast(), mine.len());
        let mut request = std::ptr::null_mut();
        let allgather = self.client.allgather.expect("checked in new");
        // SAFETY: the contract of `new`, and both buffers are kept until the exchange ends.
        let status = unsafe { allgather(from, to, bytes, self.client.coll_info, &raw mut request) };
        if status < UCC_OK {
            return Err(failure("allgather", status));
        }
        self.running = Some(Exchange { request, _mine: mine, all });
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(Exchange { request, .. }) = self.running else { return Ok(None) };
        let (test, free) = self.client.req_test.zip(self.client.req_free).expect("checked in new");
        let status = loop {
            // SAFETY: the contract of `new`; the request has not been freed.
            match unsafe { test(request) } {
                status @ ..=UCC_OK => break status,
                _ if self.is_blocking => std::thread::yield_now(),
                _ => return Ok(None),
            }
        };
        // SAFETY: as above, and the request is forgotten below.
        unsafe { free(request) };
        let all = self.running.take().map(|exchange| exchange.all);
        if status < UCC_OK { Err(failure("req_test", status)) } else { Ok(all) }
    }
}

impl Drop for ClientOob {
    fn drop(&mut self) {
        // An exchange cannot be cancelled, so the client may still write to its buffer.
        std::mem::forget(self.running.take());
    }
}
