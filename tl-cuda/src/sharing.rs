//! Reaching another rank's device memory: by its address within a process, else by CUDA IPC.
//!
//! Opening a handle takes far longer than a call, and a job goes through its buffers in a cycle, in
//! which a cache that is too small never hits. So a mapping stays until its memory is dead.

use std::collections::HashMap;
use std::ffi::c_uint;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUcontext, CUipcMem_flags, CUipcMemHandle, CUresult};
use ucc_base::{Result, logging};
use ucc_gpu::hal::{Allocation, MappingRef, MemoryHandle, Region};

use crate::Gpu;
use crate::driver::fetch;
use crate::gpu::{device_at, uuid_of};

/// Names this process. A pid would not, since namespaces reuse them.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The most allocations whose handles are remembered.
const HANDLES: usize = 4096;
/// So many stay mapped whatever the budget, so that a loop over huge buffers opens nothing.
const ALWAYS_KEPT: usize = 4;

/// What a [`MemoryHandle`] holds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Shared {
    process: u64,
    context: u64,
    gpu: [u8; 16],
    id: u64,
    start: u64,
    bytes: u64,
    offset: u64,
    /// Whether it came from `cuMemAlloc`, the only kind that peer access and IPC cover.
    shareable: u64,
    handle: [u8; 64],
}

/// The UUID of the GPU that has the memory.
pub(crate) fn gpu_of(handle: &MemoryHandle) -> [u8; 16] {
    bytemuck::pod_read_unaligned::<Shared>(handle).gpu
}

/// An allocation of another process, mapped into this one.
struct Mapping {
    gpu: Gpu,
    address: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever enqueued work on it held it until that was done.
        self.gpu.release(|driver| unsafe { driver.cuIpcCloseMemHandle(self.address) });
    }
}

struct Cached {
    /// Where the allocation is in its own process.
    range: Range<u64>,
    last_use: u64,
    mapping: Arc<Mapping>,
    /// Dropped after the mapping is closed.
    reference: Reference,
}

type Reference = Option<Box<dyn MappingRef>>;
/// Mappings that wait for a moment when closing them may block.
type Retired = Vec<(Mapping, Reference)>;

impl Cached {
    /// Whether no request would miss it.
    fn is_spare(&self) -> bool {
        Arc::strong_count(&self.mapping) == 1 && Arc::weak_count(&self.mapping) == 0
    }

    /// Live allocations do not overlap, so then it has been freed.
    fn overlaps(&self, new: &Range<u64>) -> bool {
        self.range.start < new.end && new.start < self.range.end
    }

    fn is_dead(&self) -> bool {
        self.reference.as_ref().is_some_and(|reference| reference.is_dead())
    }
}

/// By allocation id, which unlike an address is never reused.
type Cache = HashMap<u64, Cached>;

/// One context's handles and mappings. The driver allows one context to open a handle, so all
/// ranks in it share this.
pub(crate) struct Sharing {
    gpu: Gpu,
    uuid: [u8; 16],
    /// By allocation id, with those that the driver has refused.
    handles: HashMap<u64, Option<[u8; 64]>>,
    has_warned: bool,
    /// By process.
    mappings: HashMap<u64, Cache>,
    retired: Retired,
    /// Whether kernels and copies here can reach the memory of another GPU or context.
    reachable: HashMap<([u8; 16], u64), bool>,
    clock: u64,
}

impl Sharing {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (handles, mappings, retired, reachable) = Default::default();
        let uuid = uuid_of(gpu.driver, gpu.device)?;
        Ok(Self { gpu, uuid, handles, has_warned: false, mappings, retired, reachable, clock: 0 })
    }

    pub fn export(&mut self, of: &Allocation, at: usize, by_ipc: bool) -> Option<MemoryHandle> {
        Some(bytemuck::cast(Shared {
            process: *PROCESS,
            context: self.gpu.id.0 as u64,
            gpu: self.uuid,
            id: of.id,
            start: of.start as u64,
            bytes: of.bytes as u64,
            offset: (at - of.start) as u64,
            shareable: of.shareable.into(),
            handle: if by_ipc { self.handle(of)? } else { [0; 64] },
        }))
    }

    fn handle(&mut self, of: &Allocation) -> Option<[u8; 64]> {
        if let Some(handle) = self.handles.get(&of.id) {
            return *handle;
        }
        let _current = self.gpu.enter_beside_capture().ok()?;
        // SAFETY: the call writes one handle.
        let handle = unsafe { fetch!(self.gpu.driver, cuIpcGetMemHandle(_, of.start)) };
        if let Err(error) = &handle
            && !std::mem::replace(&mut self.has_warned, true)
        {
            logging::defer!(
                Warn,
                "other processes cannot map GPU memory, so it is staged: {error}"
            );
        }
        if self.handles.len() >= HANDLES {
            self.handles.clear();
        }
        *self.handles.entry(of.id).or_insert(handle.ok().map(|it| bytemuck::cast(it.reserved)))
    }

    /// Maps what a handle names. A new mapping retires those of the same process that are in its way,
    /// or beyond `budget` bytes.
    pub fn import(
        &mut self,
        handle: &MemoryHandle,
        bytes: usize,
        reference: Reference,
        budget: Option<usize>,
        may_close: bool,
    ) -> Result<Option<Region>> {
        let shared: Shared = bytemuck::pod_read_unaligned(handle);
        let end = shared.offset.checked_add(bytes as u64);
        if end.is_none_or(|end| end > shared.bytes) {
            return not_mapped("it ends outside its allocation");
        }
        if !self.can_reach(&shared) {
            return not_mapped("the GPUs have no peer access");
        }
        if shared.process == *PROCESS {
            let address = shared.start.wrapping_add(shared.offset) as usize;
            return Ok(Some(Region { address, keep_alive: None }));
        }

        self.clock += 1;
        let (gpu, retired) = (self.gpu, &mut self.retired);
        let cache = self.mappings.entry(shared.process).or_default();
        if !cache.contains_key(&shared.id) {
            let range = shared.start..shared.start.saturating_add(shared.bytes);
            let open = |retired: &mut Retired| {
                retired.retain(|_| !may_close);
                open(gpu, &shared).transpose()
            };
            make_room(cache, &range, budget, retired);
            let address = open(retired).or_else(|| {
                // Small allocations share a block, so a stale one can be in the way unseen.
                let is_unseen = may_close && !cache.values().any(|old| old.overlaps(&range));
                is_unseen.then(|| retire(cache, retired, |old| old.is_spare() || old.is_dead()))?;
                open(retired)
            });
            let Some(address) = address else { return not_mapped("a stale mapping is in the way") };
            let mapping = Arc::new(Mapping { gpu, address: address? });
            cache.insert(shared.id, Cached { range, last_use: 0, mapping, reference: None });
        }
        let cached = cache.get_mut(&shared.id).expect("it was found or inserted");
        // An owner that has closed its contexts and made a new one has a new lease.
        (cached.last_use, cached.reference) = (self.clock, reference.or(cached.reference.take()));
        let address = cached.mapping.address + shared.offset as usize;
        Ok(Some(Region { address, keep_alive: Some(cached.mapping.clone()) }))
    }

    pub fn retire_dead(&mut self) {
        self.mappings.values_mut().for_each(|it| retire(it, &mut self.retired, Cached::is_dead));
    }

    /// It closes under the lock, so that an import never finds a retired mapping still in its way.
    pub fn close_retired(&mut self) -> bool {
        self.retired.pop().is_some()
    }

    pub fn close_spare(&mut self) {
        self.mappings.values_mut().for_each(|it| retire(it, &mut self.retired, Cached::is_spare));
        self.retired.clear();
    }

    fn can_reach(&mut self, shared: &Shared) -> bool {
        let here = shared.process == *PROCESS;
        if shared.gpu == self.uuid && (!here || shared.context == self.gpu.id.0 as u64) {
            return true;
        }
        let (gpu, context) = (self.gpu, if here { shared.context } else { 0 });
        shared.shareable != 0
            && *self.reachable.entry((shared.gpu, context)).or_insert_with(|| match context {
                0 => may_open(gpu, shared.gpu).unwrap_or(false),
                context => enable_peer_access(gpu, context as CUcontext).is_ok(),
            })
    }
}

pub(crate) fn not_mapped(cause: &str) -> Result<Option<Region>> {
    logging::defer!(Debug, "a peer's device memory is staged: {cause}");
    Ok(None)
}

/// Whether memory of the GPU called `uuid` is worth opening. If that GPU is hidden from this
/// process, only the attempt can tell.
fn may_open(gpu: Gpu, uuid: [u8; 16]) -> Result<bool> {
    for ordinal in 0..Gpu::count()? {
        let peer = device_at(gpu.driver, ordinal)?;
        if uuid_of(gpu.driver, peer)? == uuid {
            // SAFETY: the call writes one integer.
            return Ok(
                unsafe { fetch!(gpu.driver, cuDeviceCanAccessPeer(_, gpu.device, peer)) }? != 0
            );
        }
    }
    Ok(true)
}

fn enable_peer_access(gpu: Gpu, peer: CUcontext) -> Result<()> {
    let _current = gpu.enter_beside_capture()?;
    // SAFETY: a rank of this process has just exposed memory of that context.
    let status = unsafe { gpu.driver.cuCtxEnablePeerAccess(peer, 0) };
    if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        Ok(())
    } else {
        status.check()
    }
}

fn make_room(cache: &mut Cache, new: &Range<u64>, budget: Option<usize>, retired: &mut Retired) {
    retire(cache, retired, |old| old.overlaps(new));
    let size = |range: &Range<u64>| range.end - range.start;
    while let Some(budget) = budget.filter(|_| cache.len() >= ALWAYS_KEPT) {
        let bytes = cache.values().map(|old| size(&old.range)).fold(size(new), u64::saturating_add);
        let oldest = cache.values().filter(|old| old.is_spare()).map(|old| old.last_use).min();
        let Some(oldest) = oldest.filter(|_| bytes > budget as u64) else { break };
        retire(cache, retired, |old| old.last_use == oldest);
    }
}

/// Leaves those that are in use. A request may begin to use one at any moment, without the lock.
fn retire(cache: &mut Cache, retired: &mut Retired, goes: impl Fn(&Cached) -> bool) {
    for (id, old) in Vec::from_iter(cache.extract_if(|_, old| goes(old))) {
        match Arc::try_unwrap(old.mapping) {
            Ok(mapping) => retired.push((mapping, old.reference)),
            Err(mapping) => drop(cache.insert(id, Cached { mapping, ..old })),
        }
    }
}

/// Maps an allocation. Gives `None` if the driver still has an older allocation mapped in its place.
fn open(gpu: Gpu, shared: &Shared) -> Result<Option<usize>> {
    let _current = gpu.enter_beside_capture()?;
    let handle = CUipcMemHandle { reserved: bytemuck::cast(shared.handle) };
    let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
    let mut address = 0;
    // SAFETY: the call writes one address, and the driver checks the handle.
    let status = unsafe { gpu.driver.cuIpcOpenMemHandle_v2(&mut address, handle, flags) };
    if status.is(CUresult::CUDA_ERROR_ALREADY_MAPPED) {
        return Ok(None);
    }
    status.check().map(|()| Some(address))
}
