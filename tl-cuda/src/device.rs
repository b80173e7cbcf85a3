//! CUDA as the runtime sees it.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock, Weak};

use cudarc::driver::sys::CUstream;
use ucc_base::config::{Config, core};
use ucc_base::lock::{DRIVER, Mutex};
use ucc_base::{Datatype, Error, ErrorKind, Op, Result, logging};
use ucc_gpu::hal::{
    Allocation, CopyOp, Device, DeviceDriver, DeviceId, Flow, KeepAlive, MappingRef, Marker,
    MemoryHandle, Policy, Presence, RawStream, ReduceOp, Region, Space, StreamInfo, StreamMemOp,
};
use ucc_gpu::{Accelerator, GpuRuntime};

use crate::distance::{Distance, Reach};
use crate::kernels::{Grid, Kernels};
use crate::memory::{self, Block, Registration};
use crate::sharing::{self, Sharing};
use crate::signal::SignalKernel;
use crate::{Event, Gpu, MemoryKind, Stream, batch, driver, settings, target};

/// The accelerator of a context. It loads nothing. Device memory works without cuda in `UCC_TLS`
/// too, staged through the host.
pub fn entry(config: &Config) -> Result<Arc<dyn Accelerator>> {
    let cuda = Cuda::new(config)?;
    let lists = [config.get(&core::TLS)?, config.get(&core::CL_BASIC_TLS)?];
    let reads_peers = lists.iter().all(|list| list.allows(cuda.name()));
    Ok(Arc::new(GpuRuntime::new(Arc::new(cuda), reads_peers)))
}

/// The CUDA driver as the hardware layer. It uses the driver only once the program has loaded it.
#[derive(Clone, Copy, Debug)]
pub struct Cuda {
    policy: Policy,
    max_sms: Option<NonZeroUsize>,
    mapped_bytes: Option<usize>,
    sms_above: usize,
    peer_distance: Distance,
}

impl Cuda {
    /// Reads the component's [settings](crate::SETTINGS).
    pub fn new(config: &Config) -> Result<Self> {
        let flow = |copy_engine| if copy_engine { Flow::CopyEngine } else { Flow::Executor };
        let host_bytes = config.get(&settings::HOST_STAGING_CHUNK)?.0;
        let device_bytes = config.get(&settings::DEVICE_STAGING_CHUNK)?.0;
        let max_sms = config.get(&settings::MAX_SMS)?;
        if max_sms == 0 {
            let message = "UCC_TL_CUDA_MAX_SMS is 0, but a kernel needs at least one SM";
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(Self {
            policy: Policy {
                alltoall_flow: flow(config.get(&settings::ALLTOALL_USE_COPY_ENGINE)?),
                other_flow: flow(config.get(&settings::USE_COPY_ENGINE)?),
                host_chunk_bytes: host_bytes.clamp(4 << 10, 1 << 30).next_multiple_of(4 << 10),
                device_chunk_bytes: device_bytes.clamp(4 << 10, 1 << 40).next_multiple_of(4 << 10),
            },
            max_sms: NonZeroUsize::new(max_sms).filter(|_| max_sms != usize::MAX),
            mapped_bytes: config.get(&settings::IPC_CACHE_SIZE)?.map(|bytes| bytes.0),
            sms_above: match config.get(&settings::LOCAL_COPY_USE_SMS)? {
                None => batch::LARGEST_LOCAL_ON_ENGINE,
                Some(true) => 0,
                Some(false) => usize::MAX,
            },
            peer_distance: config.get(&settings::PEER_DISTANCE)?,
        })
    }
}

impl DeviceDriver for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn presence(&self) -> Presence {
        driver::presence()
    }

    fn policy(&self) -> Policy {
        self.policy
    }

    #[inline]
    fn locate(&self, address: usize) -> Result<Option<Allocation>> {
        driver::already_loaded().map_or(Ok(None), |driver| memory::locate(driver, address))
    }

    unsafe fn stream_info(&self, stream: RawStream) -> Result<StreamInfo> {
        // SAFETY: the caller's contract.
        unsafe { target::of(stream) }
    }

    unsafe fn open(&self, id: DeviceId) -> Result<Arc<dyn Device>> {
        let gpu = Gpu::of_context(driver::initialised()?, id)?;
        gpu.retain_if_primary()?;
        Ok(Arc::new(CudaDevice {
            gpu,
            grid: Grid::new(gpu.multiprocessors()?, self.max_sms),
            mapped_bytes: self.mapped_bytes,
            signal_kernel: OnceLock::new(),
            sms_above: self.sms_above,
            reach: Reach::new(&gpu, self.peer_distance)?,
            context: PerContext::of(gpu)?,
        }))
    }
}

/// What all ranks in one CUDA context share.
struct PerContext {
    sharing: Mutex<Sharing, DRIVER>,
    /// Without them, copies go through the driver and reductions through the host.
    kernels: Option<Kernels>,
}

static CONTEXTS: Mutex<Vec<(DeviceId, Weak<PerContext>)>, DRIVER> = Mutex::new(Vec::new());

impl PerContext {
    fn of(gpu: Gpu) -> Result<Arc<Self>> {
        let mut contexts = CONTEXTS.lock();
        contexts.retain(|(_, context)| context.strong_count() > 0);
        let known = contexts.iter().find(|(id, _)| *id == gpu.id);
        if let Some(context) = known.and_then(|(_, context)| context.upgrade()) {
            return Ok(context);
        }
        let kernels = Kernels::load(&gpu).inspect_err(|error| {
            logging::defer!(
                Warn,
                "the GPU cannot run the library's kernels, so the host will reduce: {error}"
            );
        });
        let sharing = Mutex::new(Sharing::new(gpu)?);
        let context = Arc::new(Self { sharing, kernels: kernels.ok() });
        contexts.push((gpu.id, Arc::downgrade(&context)));
        Ok(context)
    }
}

struct CudaDevice {
    gpu: Gpu,
    grid: Grid,
    mapped_bytes: Option<usize>,
    /// Loaded only where it is needed.
    signal_kernel: OnceLock<Result<SignalKernel>>,
    sms_above: usize,
    reach: Reach,
    context: Arc<PerContext>,
}

impl Device for CudaDevice {
    fn export(&self, of: &Allocation, address: usize, same_process: bool) -> Option<MemoryHandle> {
        // Pool, virtual and managed memory are sure to be reachable only in their own context.
        let is_alone = || CONTEXTS.lock().iter().filter(|it| it.1.strong_count() > 0).count() == 1;
        let reachable = of.shareable || (same_process && is_alone());
        if !reachable || of.space != Space::Device || of.device != self.gpu.id {
            return None;
        }
        self.context.sharing.lock().export(of, address, !same_process)
    }

    unsafe fn import(
        &self,
        handle: &MemoryHandle,
        bytes: usize,
        reference: Option<Box<dyn MappingRef>>,
        may_close: bool,
    ) -> Result<Option<Region>> {
        if !self.reach.includes(sharing::gpu_of(handle)) {
            return sharing::not_mapped("its GPU is beyond UCC_TL_CUDA_PEER_DISTANCE");
        }
        self.context.sharing.lock().import(handle, bytes, reference, self.mapped_bytes, may_close)
    }

    fn is_local(&self, handle: &MemoryHandle) -> bool {
        self.reach.is_own(sharing::gpu_of(handle))
    }

    fn retire_dead(&self) {
        self.context.sharing.lock().retire_dead();
    }

    fn close_retired(&self) -> bool {
        self.context.sharing.lock().close_retired()
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<(Allocation, KeepAlive)> {
        let memory = if space == Space::Pinned { MemoryKind::Pinned } else { MemoryKind::Device };
        let block = Block::new(&self.gpu, memory, bytes)?;
        let allocation = memory::locate(self.gpu.driver, block.address)?.ok_or_else(|| {
            Error::new(ErrorKind::Transport, "the CUDA driver does not know its own allocation")
        })?;
        Ok((Allocation { start: block.address, bytes, ..allocation }, Arc::new(block)))
    }

    unsafe fn register(&self, host: usize, bytes: usize) -> Result<Region> {
        // SAFETY: the caller keeps the pages mapped.
        let (registration, address) = unsafe { Registration::new(&self.gpu, host, bytes) }?;
        Ok(Region { address, keep_alive: registration.map(|it| Arc::new(it) as KeepAlive) })
    }

    fn create_stream(&self) -> Result<(StreamInfo, KeepAlive)> {
        let stream = Stream::urgent(&self.gpu)?;
        // SAFETY: the stream is live.
        Ok((unsafe { target::running(&self.gpu, stream.raw()) }?, Arc::new(stream)))
    }

    unsafe fn is_idle(&self, on: &StreamInfo) -> Result<bool> {
        let _current = self.gpu.enter_beside_capture()?;
        // SAFETY: the caller's contract.
        unsafe { self.gpu.driver.cuStreamQuery(on.stream.0 as CUstream) }.ready()
    }

    fn can_reduce(&self, datatype: Datatype, op: &Op) -> bool {
        self.context.kernels.as_ref().is_some_and(|all| all.reducer(datatype, op).is_some())
    }

    unsafe fn copy(&self, on: &StreamInfo, copies: &[CopyOp], flow: Flow) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match (flow, &self.context.kernels) {
                (Flow::Executor, Some(kernels)) => kernels.copy(on.stream, self.grid, copies),
                _ => batch::copy(&self.gpu, on, copies, self.sms_above),
            }
        }
    }

    unsafe fn reduce(&self, on: &StreamInfo, reduction: &ReduceOp<'_>) -> Result<()> {
        let missing =
            || Error::new(ErrorKind::NotSupported, "the reduction kernels are not loaded");
        let kernels = self.context.kernels.as_ref().ok_or_else(missing)?;
        // SAFETY: the caller's contract.
        unsafe { kernels.reduce(on.stream, self.grid, reduction) }
    }

    unsafe fn mem_ops(&self, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { batch::mem_ops(&self.gpu, on, ops) }
    }

    unsafe fn mem_ops_by_kernel(&self, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()> {
        let kernel = self.signal_kernel.get_or_init(|| SignalKernel::load(&self.gpu));
        // SAFETY: the caller's contract.
        unsafe { kernel.as_ref().map_err(Error::clone)?.launch(on.stream, ops) }
    }

    unsafe fn mark(&self, on: &StreamInfo) -> Result<Box<dyn Marker>> {
        let event = Event::new(&self.gpu)?;
        // SAFETY: the event is live, and the caller vouches for the stream.
        self.gpu.call(|it| unsafe { it.cuEventRecord(event.handle(), on.stream.0 as CUstream) })?;
        Ok(Box::new(event))
    }

    unsafe fn tie_to_graph(&self, on: &StreamInfo, owner: KeepAlive) {
        // SAFETY: the caller's contract.
        if let Err(error) = unsafe { target::tie_to_graph(&self.gpu, on, owner) } {
            logging::defer!(
                Debug,
                "a captured call keeps its resources until its team is gone: {error}"
            );
        }
    }
}

impl Drop for CudaDevice {
    /// No thread may be left to see that a peer wants its memory back.
    fn drop(&mut self) {
        self.context.sharing.lock().close_spare();
    }
}
