//! The library's collectives on a source that no peer has mapped yet.

use ucc::Collective;
use ucc::cuda::{Gpu, Stream};

use super::{Contender, Library, Posting};
use crate::error::Result;
use crate::layout::{Case, Layout, Side};
use crate::memory::Array;
use crate::rank::Rank;

/// Copies the source to a new allocation before each call.
pub struct Cold<'a> {
    rank: &'a Rank,
    collective: Collective,
    call: (&'a Case, &'a [Layout]),
    addresses: [*mut u8; 2],
    posting: Posting,
    stream: Stream,
    next: usize,
    /// The prepared call, and its source.
    prepared: Option<(Library<'a>, Array<u8>)>,
}

impl<'a> Cold<'a> {
    /// Prepares for the calls that have these layouts.
    ///
    /// # Safety
    /// As for [`Library::new`].
    pub unsafe fn new(
        (rank, gpu): (&'a Rank, &Gpu),
        collective: Collective,
        call: (&'a Case, &'a [Layout]),
        addresses: [*mut u8; 2],
        posting: Posting,
    ) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        Ok(Self { rank, collective, call, addresses, posting, stream, next: 0, prepared: None })
    }
}

impl Contender for Cold<'_> {
    fn prepare(&mut self) -> Result {
        let Self { rank, collective, call: (case, layouts), addresses: [src, dst], .. } = *self;
        let layout = &layouts[self.next];
        self.next = (self.next + 1) % layouts.len();
        let bytes = layout.extent(Side::Src) * case.datatype.bytes();
        // The last source is still there, so this one has another address.
        let mut copy = Array::zeroed(rank, bytes.max(1))?;
        // SAFETY: both hold the layout's source, and the copy is awaited.
        unsafe { self.stream.copy(copy.as_mut_ptr(), src, bytes) }?;
        self.stream.synchronize()?;
        let (call, addresses) = ((case, std::slice::from_ref(layout)), [copy.as_mut_ptr(), dst]);
        // SAFETY: the contract of `new`, and the source is dropped after the call.
        let library =
            unsafe { Library::new(rank, rank.world(), collective, call, addresses, self.posting) };
        self.prepared = Some((library?, copy));
        Ok(())
    }

    fn run(&mut self, calls: usize) -> Result {
        self.prepared.as_mut().expect("a call is prepared first").0.run(calls)
    }

    fn rewind(&mut self) {
        self.next = 0;
    }
}
