//! What a GPU collective is measured against: a plain copy, and the steps that UCC takes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ucc::cuda::{Event, Gpu, Stream};
use ucc::internals::hal::{
    CopyOp, Device, DeviceDriver, Flow, MEMORY_HANDLE_BYTES, Region, StreamInfo,
};

use super::{Contender, open_device};
use crate::error::{Error, Result, refuse};
use crate::layout::{Calls, Case, Layout, Size};
use crate::memory::Array;
use crate::rank::{Rank, RankKind};

/// One copy on each GPU, which reads and writes as much as the ranks on that GPU must together.
pub struct PlainCopy<'a> {
    /// Only the first rank on a GPU copies.
    work: Option<(Stream, &'a mut [Array<u8>; 2])>,
    bytes: usize,
}

impl<'a> PlainCopy<'a> {
    /// The length of this rank's copy. All ranks call it.
    pub fn bytes(rank: &Rank, case: &Case, layout: &Layout) -> Result<Option<usize>> {
        let traffic = rank.gather(layout.traffic() * case.datatype.bytes())?;
        let on_this_gpu: usize = rank.gpu_mates.iter().map(|&mate| traffic[mate]).sum();
        Ok(rank.is_first_on_gpu().then_some(on_this_gpu / 2))
    }

    /// Copies the first `bytes` of one array to the other, or watches if there are none.
    ///
    /// # Safety
    /// The arrays have that many bytes.
    pub unsafe fn new(
        gpu: &Gpu,
        arrays: &'a mut [Array<u8>; 2],
        bytes: Option<usize>,
    ) -> Result<Self> {
        let stream = bytes.map(|_| Stream::new(gpu)).transpose()?;
        Ok(Self { work: stream.map(|stream| (stream, arrays)), bytes: bytes.unwrap_or(0) })
    }
}

impl Contender for PlainCopy<'_> {
    fn run(&mut self, roots: &[usize]) -> Result {
        let Some((stream, [from, to])) = &mut self.work else { return Ok(()) };
        for _ in roots {
            // SAFETY: the arrays are long enough, and stay borrowed until the copy is done.
            unsafe { stream.copy(to.as_mut_ptr(), from.as_mut_ptr(), self.bytes) }?;
            stream.synchronize()?;
        }
        Ok(())
    }

    fn has_result(&self) -> bool {
        false
    }

    fn is_idle(&self) -> bool {
        self.work.is_none()
    }
}

/// Where ranks that are threads find each other's events.
static READY_EVENTS: Mutex<BTreeMap<usize, Arc<Event>>> = Mutex::new(BTreeMap::new());

/// An alltoall(v) by the steps of UCC's copy-engine flow: record an event, a host barrier, a wait
/// for each peer, one batch of copies, an event that the host polls, and a second host barrier.
pub struct UccScheme<'a> {
    world: &'a ucc::Team,
    stream: Stream,
    ready: Arc<Event>,
    done: Event,
    device: Arc<dyn Device>,
    target: StreamInfo,
    /// Each peer's event. A process waits for its own in their place, which costs no more.
    peers_ready: Vec<Arc<Event>>,
    copies: Vec<CopyOp>,
    _mappings: Vec<Region>,
}

impl<'a> UccScheme<'a> {
    /// Maps the peers' sources. All ranks call it.
    ///
    /// # Safety
    /// As for [`Library::new`](super::Library::new), and the layout is not in place.
    pub unsafe fn new(calls: Calls<'a>, gpu: &Gpu, size: &Size) -> Result<Self> {
        let Calls { rank, case, layouts, addresses: [src, dst] } = calls;
        let (me, width) = (rank.index(), case.datatype.bytes());
        let are_threads = rank.kind == RankKind::Threads;
        let events = || READY_EVENTS.lock().unwrap_or_else(PoisonError::into_inner);
        let ready = Arc::new(Event::new(gpu)?);
        events().insert(me, Arc::clone(&ready));

        let (driver, device, allocation) = open_device(rank.context().raw().config(), src)?;
        let Some(descriptor) = device.export(&allocation, src.addr(), are_threads) else {
            refuse!("--baselines: the other ranks cannot map the source of rank {me}");
        };
        let descriptors =
            rank.gather::<[u64; MEMORY_HANDLE_BYTES / 8]>(bytemuck::cast(descriptor))?;
        let (mut peers_ready, mut copies, mut _mappings) = (Vec::new(), Vec::new(), Vec::new());
        for peer in (me..rank.size()).chain(0..me) {
            let skipped: usize = (0..me).map(|to| size.between(peer, to) * width).sum();
            let block = &layouts[0].outputs[peer];
            let bytes = block.elements.len() * width;
            let handle = bytemuck::cast(descriptors[peer]);
            let source = match peer == me {
                true => Region { address: src.addr(), keep_alive: None },
                // SAFETY: the peer has just exported it.
                false => unsafe { device.import(&handle, skipped + bytes, None, true) }
                    .map_err(|why| why.to_string())
                    .and_then(|region| region.ok_or("its GPU is out of reach".into()))
                    .map_err(|why| {
                        Error::Refused(format!("--baselines: cannot map rank {peer}: {why}"))
                    })?,
            };
            let (to, from) = (dst.addr() + block.elements.start * width, source.address + skipped);
            // UCC gives every copy the hint to stay off the SMs.
            copies.extend((bytes > 0).then_some(CopyOp { to, from, bytes, local: false }));
            _mappings.push(source);
            let owner = if are_threads { peer } else { me };
            peers_ready.extend(events().get(&owner).filter(|_| peer != me).cloned());
        }
        rank.world().barrier()?;
        events().remove(&me);
        let (stream, done) = (Stream::new(gpu)?, Event::new(gpu)?);
        // SAFETY: the stream is live, and is kept beside its target.
        let (world, target) = (rank.world(), unsafe { driver.stream_info(stream.raw()) }?);
        Ok(Self { world, stream, ready, done, device, target, peers_ready, copies, _mappings })
    }

    fn call(&self) -> ucc::Result<()> {
        self.stream.record(&self.ready)?;
        self.world.barrier()?;
        self.peers_ready.iter().try_for_each(|ready| self.stream.wait(ready))?;
        // SAFETY: the contract of `new`. Peers keep their sources until the second barrier.
        unsafe { self.device.copy(&self.target, &self.copies, Flow::CopyEngine) }?;
        self.stream.record(&self.done)?;
        while !self.done.is_done()? {
            std::hint::spin_loop();
        }
        self.world.barrier()
    }
}

impl Contender for UccScheme<'_> {
    fn run(&mut self, roots: &[usize]) -> Result {
        // After an error, copies may still be queued.
        let drain = |_: &ucc::Error| drop(self.stream.synchronize());
        Ok(roots.iter().try_for_each(|_| self.call()).inspect_err(drain)?)
    }
}
