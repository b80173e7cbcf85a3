//! The library's collectives.

use ucc::raw::{self, Buffer, Call, Counts, Elements};
use ucc::{Collective, Memory};

use super::{Contender, Route};
use crate::error::Result;
use crate::layout::{Case, Layout, Side};
use crate::rank::Rank;

/// How calls are started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Posting {
    /// Whether requests are made once, outside the timing.
    pub persistent: bool,
}

/// Calls a collective of the library.
pub struct Library<'a> {
    team: &'a raw::Team,
    /// One for each root.
    calls: Vec<Call<'a>>,
    /// As many again, if they are persistent.
    requests: Vec<raw::Request>,
    next: usize,
}

impl<'a> Library<'a> {
    /// Prepares the calls that have these layouts.
    ///
    /// # Safety
    /// `addresses` are of a source and a destination that hold the layouts and outlive the value.
    /// Nothing else uses them while it runs.
    pub unsafe fn new(
        rank: &Rank,
        team: &'a ucc::Team,
        collective: Collective,
        (case, layouts): (&Case, &'a [Layout]),
        addresses: [*mut u8; 2],
        posting: Posting,
    ) -> Result<Self> {
        let memory = if rank.gpu.is_some() { Memory::Device } else { Memory::Host };
        let call = |layout| describe(collective, case, layout, addresses, memory);
        let (team, calls) = (team.raw(), Vec::from_iter(layouts.iter().map(call)));
        let persistent = calls.iter().filter(|_| posting.persistent);
        // SAFETY: the caller's contract, and `run` awaits each request that it posts.
        let requests =
            persistent.map(|call| unsafe { team.init(call) }).collect::<Result<_, _>>()?;
        Ok(Self { team, calls, requests, next: 0 })
    }

    #[inline]
    fn advance(&mut self) -> usize {
        let index = self.next;
        self.next = if index + 1 == self.calls.len() { 0 } else { index + 1 };
        index
    }
}

impl Contender for Library<'_> {
    fn run(&mut self, calls: usize) -> Result {
        for _ in 0..calls {
            let index = self.advance();
            match self.requests.get_mut(index) {
                Some(request) => request.post().and_then(|()| request.wait())?,
                // SAFETY: the contract of `new`.
                None => unsafe { self.team.run(&self.calls[index]) }?,
            }
        }
        Ok(())
    }

    fn rewind(&mut self) {
        self.next = 0;
    }

    fn route(&mut self) -> Result<Route> {
        // SAFETY: the request is never posted.
        let route = unsafe { self.team.init(&self.calls[0]) }?.route();
        let transport = Some(route.transports.join("+")).filter(|names| !names.is_empty());
        Ok(Route { transport, algorithm: Some(route.algorithm), flow: None })
    }
}

fn describe<'a>(
    collective: Collective,
    case: &Case,
    layout: &'a Layout,
    [src, dst]: [*mut u8; 2],
    memory: Memory,
) -> Call<'a> {
    use Collective::{Allgatherv, Alltoallv, Gatherv, ReduceScatterv, Scatterv};

    let mut src = Buffer::new(src, layout.extent(Side::Src), case.datatype, memory);
    let mut dst = Buffer::new(dst, layout.extent(Side::Dst), case.datatype, memory);
    let blocks = |counts| Elements::Blocks { counts: Counts::Usize(counts), displacements: None };
    if matches!(collective, Alltoallv | Scatterv) {
        src.elements = blocks(&layout.sent);
    }
    if matches!(collective, Allgatherv | Alltoallv | Gatherv | ReduceScatterv) {
        dst.elements = blocks(&layout.received);
    }
    let mut call = Call::new(collective, src, dst);
    (call.op, call.root, call.in_place) = (case.op.clone(), layout.root, case.in_place);
    call
}
