//! The library's collectives on a source that no peer has mapped yet.

use ucc::cuda::{Gpu, Stream};

use super::{Contender, Library, Posting};
use crate::error::Result;
use crate::layout::{Calls, Side};
use crate::memory::Array;

/// Copies the source to a new allocation before each call.
pub struct Cold<'a> {
    calls: Calls<'a>,
    posting: Posting,
    stream: Stream,
    /// The prepared call, and its source.
    prepared: Option<(Library<'a>, Array<u8>)>,
}

impl<'a> Cold<'a> {
    /// Prepares for the calls.
    ///
    /// # Safety
    /// As for [`Library::new`].
    pub unsafe fn new(calls: Calls<'a>, gpu: &Gpu, posting: Posting) -> Result<Self> {
        Ok(Self { calls, posting, stream: Stream::new(gpu)?, prepared: None })
    }
}

impl Contender for Cold<'_> {
    fn prepare(&mut self, root: usize) -> Result {
        let Calls { rank, case, layouts, addresses: [src, dst] } = self.calls;
        let layout = &layouts[root];
        let bytes = layout.extent(Side::Src) * case.datatype.bytes();
        // The last source is still there, so this one has another address.
        let mut copy = Array::zeroed(rank, bytes.max(1))?;
        // SAFETY: both hold the layout's source, and the copy is awaited.
        unsafe { self.stream.copy(copy.as_mut_ptr(), src, bytes) }?;
        self.stream.synchronize()?;
        let (layouts, addresses) = (std::slice::from_ref(layout), [copy.as_mut_ptr(), dst]);
        let calls = Calls { rank, case, layouts, addresses };
        // SAFETY: the contract of `new`, and the source is dropped after the call.
        self.prepared = Some((unsafe { Library::new(calls, rank.world(), self.posting) }?, copy));
        Ok(())
    }

    fn run(&mut self, roots: &[usize]) -> Result {
        let (library, _) = self.prepared.as_mut().expect("a call is prepared first");
        roots.iter().try_for_each(|_| library.run(&[0]))
    }
}
