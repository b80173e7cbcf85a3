//! Reaching another rank's device memory: by its address within a process, else by CUDA IPC.

use std::collections::HashMap;
use std::ffi::c_uint;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUcontext, CUipcMem_flags, CUipcMemHandle, CUresult};
use ucc_base::{Error, ErrorKind, Result, logging};
use ucc_gpu::hal::{Allocation, MappingRef, MemoryHandle, Region};

use crate::Gpu;
use crate::driver::fetch;
use crate::gpu::{device_at, uuid_of};

/// Names this process. A pid would not, since namespaces reuse them.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The most allocations whose handles are remembered.
const HANDLES: usize = 4096;
/// The most allocations of one process that stay mapped.
const MAPPINGS: usize = 256;
/// So many stay mapped whatever their size, so that a loop over huge buffers opens nothing.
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
    /// Dropped after the mapping is closed.
    reference: Option<Box<dyn MappingRef>>,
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
}

impl Cached {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.mapping) == 1
    }

    fn is_evicted(&self) -> bool {
        self.mapping.reference.as_ref().is_some_and(|reference| reference.is_evicted())
    }
}

/// By allocation id, which unlike an address is never reused.
type Cache = HashMap<u64, Cached>;

/// One context's handles and mappings. The driver allows one context to open a handle, so all
/// ranks in it share this.
pub(crate) struct Sharing {
    gpu: Gpu,
    uuid: [u8; 16],
    handles: HashMap<u64, [u8; 64]>,
    /// By process.
    mappings: HashMap<u64, Cache>,
    /// Mappings that wait for a moment when closing them may block.
    retired: Vec<Cached>,
    /// Whether kernels and copies here can reach the memory of another GPU or context.
    reachable: HashMap<([u8; 16], u64), bool>,
    clock: u64,
}

impl Sharing {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (handles, mappings, retired, reachable) = Default::default();
        let uuid = uuid_of(gpu.driver, gpu.device)?;
        Ok(Self { gpu, uuid, handles, mappings, retired, reachable, clock: 0 })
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
            return Some(*handle);
        }
        let _current = self.gpu.enter_beside_capture().ok()?;
        // SAFETY: the call writes one handle.
        let handle = unsafe { fetch!(self.gpu.driver, cuIpcGetMemHandle(_, of.start)) };
        let handle = handle.inspect_err(|error| logging::defer!(Debug, "{error}")).ok()?;
        if self.handles.len() >= HANDLES {
            self.handles.clear();
        }
        Some(*self.handles.entry(of.id).or_insert(bytemuck::cast(handle.reserved)))
    }

    /// Maps what a handle names. A new mapping retires those of the same process that are
    /// stale, evicted by their owner, or beyond `budget` bytes.
    pub fn import(
        &mut self,
        handle: &MemoryHandle,
        bytes: usize,
        reference: Option<Box<dyn MappingRef>>,
        budget: usize,
        may_close: bool,
    ) -> Result<Region> {
        let shared: Shared = bytemuck::pod_read_unaligned(handle);
        let end = shared.offset.checked_add(bytes as u64);
        if end.is_none_or(|end| end > shared.bytes) {
            return Err(unreachable("it ends outside its allocation"));
        }
        if !self.can_reach(&shared) {
            return Err(unreachable("the GPUs have no peer access"));
        }
        if shared.process == *PROCESS {
            let address = shared.start.wrapping_add(shared.offset) as usize;
            return Ok(Region { address, keep_alive: None });
        }

        self.clock += 1;
        let cache = self.mappings.entry(shared.process).or_default();
        if !cache.contains_key(&shared.id) {
            let range = shared.start..shared.start.saturating_add(shared.bytes);
            let (gpu, retired) = (self.gpu, &mut self.retired);
            let open = |retired: &mut Vec<_>| {
                retired.retain(|_| !may_close);
                open(gpu, &shared).transpose()
            };
            make_room(cache, &range, budget, retired);
            let address = open(retired).or_else(|| {
                // Small allocations share a block, so a stale one can be in the way unseen.
                retire(cache, retired, |_| true);
                open(retired)
            });
            let address = address.ok_or_else(|| unreachable("a stale mapping is in the way"))??;
            let mapping = Arc::new(Mapping { gpu: self.gpu, address, reference });
            cache.insert(shared.id, Cached { range, last_use: 0, mapping });
        }
        let cached = cache.get_mut(&shared.id).expect("it was found or inserted");
        cached.last_use = self.clock;
        let address = cached.mapping.address + shared.offset as usize;
        Ok(Region { address, keep_alive: Some(cached.mapping.clone()) })
    }

    pub fn close_retired(&mut self) {
        self.retired.clear();
    }

    /// Closes the idle mappings that keep peers from freeing their memory.
    pub fn close_pooled(&mut self) {
        for cache in self.mappings.values_mut() {
            retire(cache, &mut self.retired, |old| old.mapping.reference.is_some());
        }
        self.close_retired();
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

fn unreachable(cause: &str) -> Error {
    Error::new(ErrorKind::NotSupported, cause)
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

/// A mapping keeps memory alive after its owner has freed it, so few are kept.
fn make_room(cache: &mut Cache, new: &Range<u64>, budget: usize, retired: &mut Vec<Cached>) {
    // Live allocations do not overlap, so whatever overlaps the new one has been freed.
    retire(cache, retired, |old| old.range.start < new.end && new.start < old.range.end);
    retire(cache, retired, Cached::is_evicted);
    let size = |range: &Range<u64>| range.end - range.start;
    while cache.len() >= ALWAYS_KEPT {
        let bytes = cache.values().map(|old| size(&old.range)).fold(size(new), u64::saturating_add);
        let is_over = cache.len() >= MAPPINGS || bytes > budget as u64;
        let oldest = cache.values().filter(|old| old.is_idle()).map(|old| old.last_use).min();
        let Some(oldest) = oldest.filter(|_| is_over) else { break };
        retire(cache, retired, |old| old.last_use == oldest);
    }
}

fn retire(cache: &mut Cache, retired: &mut Vec<Cached>, goes: impl Fn(&Cached) -> bool) {
    retired.extend(cache.extract_if(|_, old| old.is_idle() && goes(old)).map(|(_, old)| old));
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
