//! One rank's GPU, memory from every allocator, and calls checked against the reference.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cudarc::driver::sys;
use ucc::cuda::{self, DeviceBuffer, Gpu, Stream};
use ucc::{Collective, Context, Memory, Result, Team, raw};
use ucc_tests::{Case, Prepared};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Device,
    Managed,
    Pinned,
    /// `cuMemAllocAsync`, as behind cudarc's `CudaSlice`.
    Pool,
    /// Chunks side by side in one range, as behind PyTorch's `expandable_segments`.
    Virtual,
    Pageable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Post {
    HostDriven,
    OnStream,
}

pub const POSTS: [Post; 2] = [Post::HostDriven, Post::OnStream];

pub struct Rig<'a> {
    pub team: &'a Team,
    pub gpu: Gpu,
    pub stream: Stream,
}

/// Bytes from one allocator.
pub struct Block {
    pub start: *mut u8,
    pub bytes: usize,
    free: Option<Box<dyn FnOnce()>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.free.take().into_iter().for_each(|free| free());
    }
}

/// A case with its buffers, and its request.
pub struct Loaded {
    pub request: raw::Request,
    pub prepared: Prepared,
    /// The source and the destination.
    pub buffers: [Block; 2],
    /// What the stream copies into them before the call, and where it puts them afterwards.
    inputs: [Block; 2],
    outputs: [Block; 2],
}

impl<'a> Rig<'a> {
    /// The ranks take the visible GPUs in turn.
    pub fn new(context: &'a Context) -> Result<Self> {
        Self::on_gpu(context.world(), context.world().rank() % Gpu::count()?)
    }

    pub fn on_gpu(team: &'a Team, ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        gpu.select()?;
        Ok(Self { team, stream: Stream::new(&gpu)?, gpu })
    }

    pub fn allocate(&self, allocator: Allocator, bytes: usize) -> Result<Block> {
        let buffer = |memory| -> Result<(usize, Box<dyn FnOnce()>)> {
            let buffer = DeviceBuffer::<u8>::zeroed_in(&self.gpu, memory, bytes)?;
            Ok((buffer.as_ptr() as usize, Box::new(move || drop(buffer))))
        };
        let (start, free) = match allocator {
            Allocator::Device => buffer(cuda::MemoryKind::Device)?,
            Allocator::Managed => buffer(cuda::MemoryKind::Managed)?,
            Allocator::Pinned => buffer(cuda::MemoryKind::Pinned)?,
            Allocator::Pool => from_pool(bytes.max(1)),
            Allocator::Virtual => from_chunks(bytes.max(1)),
            Allocator::Pageable => {
                let mut vector = vec![0_u8; bytes];
                (vector.as_mut_ptr() as usize, Box::new(move || drop(vector)) as _)
            }
        };
        Ok(Block { start: start as *mut u8, bytes, free: Some(free) })
    }

    pub fn upload(&self, allocator: Allocator, bytes: &[u8]) -> Result<Block> {
        let block = self.allocate(allocator, bytes.len())?;
        self.write(&block, bytes)?;
        Ok(block)
    }

    pub fn write(&self, block: &Block, bytes: &[u8]) -> Result<()> {
        assert_eq!(block.bytes, bytes.len());
        // SAFETY: both are that long, and live until the stream is idle.
        unsafe { self.stream.copy(block.start, bytes.as_ptr(), bytes.len()) }?;
        self.stream.synchronize()
    }

    pub fn read(&self, block: &Block) -> Result<Vec<u8>> {
        let mut bytes = vec![0; block.bytes];
        // SAFETY: both are that long, and live until the stream is idle.
        unsafe { self.stream.copy(bytes.as_mut_ptr(), block.start, block.bytes) }?;
        self.stream.synchronize().map(|()| bytes)
    }

    pub fn load(&self, case: &Case) -> Result<Loaded> {
        self.load_in(case, [Allocator::Device; 2])
    }

    /// Makes the request. The buffers hold rubbish until the call is posted.
    pub fn load_in(&self, case: &Case, allocators: [Allocator; 2]) -> Result<Loaded> {
        let prepared = case.prepare(self.team);
        let sides = [&prepared.src.bytes, &prepared.dst.bytes];
        let pair = |make: &dyn Fn(usize) -> Result<Block>| Ok([make(0)?, make(1)?]);
        let buffers = pair(&|side| self.allocate(allocators[side], sides[side].len()))?;
        let inputs = pair(&|side| self.upload(Allocator::Device, sides[side]))?;
        let outputs = pair(&|side| self.allocate(Allocator::Device, sides[side].len()))?;
        let call = prepared.call(buffers[0].start, buffers[1].start, Memory::Unknown);
        // SAFETY: the buffers stay with the request, which every test waits for.
        let request = unsafe { self.team.raw().init(&call) }?;
        Ok(Loaded { request, prepared, buffers, inputs, outputs })
    }

    /// Gives a loaded call the data of another case of the same shape.
    pub fn reload(&self, loaded: &mut Loaded, case: &Case) -> Result<()> {
        loaded.prepared = case.prepare(self.team);
        self.write(&loaded.inputs[0], &loaded.prepared.src.bytes)?;
        self.write(&loaded.inputs[1], &loaded.prepared.dst.bytes)
    }

    /// Fills the buffers and posts. On a stream, the results are copied away and the buffers
    /// overwritten straight after the call, with no wait on the host in between.
    pub fn post(&self, loaded: &mut Loaded, post: Post) -> Result<()> {
        self.copy_pair(&loaded.buffers, &loaded.inputs)?;
        if post == Post::HostDriven {
            self.stream.synchronize()?;
            return loaded.request.post();
        }
        // SAFETY: the stream and the buffers live until `verify` or the request's end.
        unsafe { loaded.request.post_on(self.stream.raw()) }?;
        self.copy_pair(&loaded.outputs, &loaded.buffers)?;
        self.copy_pair(&loaded.buffers, &loaded.inputs)
    }

    /// Waits for the call, on a stream without polling the library, and checks every byte.
    pub fn verify(&self, loaded: &mut Loaded, post: Post) -> Result<ucc::Route> {
        if post == Post::OnStream {
            self.stream.synchronize()?;
        }
        loaded.request.wait()?;
        let [src, dst] = if post == Post::HostDriven { &loaded.buffers } else { &loaded.outputs };
        (loaded.prepared.src.bytes, loaded.prepared.dst.bytes) = (self.read(src)?, self.read(dst)?);
        loaded.prepared.verify();
        Ok(loaded.request.route())
    }

    pub fn run(&self, loaded: &mut Loaded, post: Post) -> Result<ucc::Route> {
        // The copies that fill the buffers must be done before an error frees those.
        self.post(loaded, post).inspect_err(|_| drop(self.stream.synchronize()))?;
        self.verify(loaded, post)
    }

    pub fn check(&self, case: &Case, post: Post) -> Result<ucc::Route> {
        self.run(&mut self.load(case)?, post)
    }

    /// Every collective, in and out of place, posted both ways.
    pub fn check_all(&self, counts: &[usize]) -> Result<()> {
        for case in Case::all(counts) {
            let mut loaded = self.load(&case)?;
            POSTS.iter().try_for_each(|&post| self.run(&mut loaded, post).map(drop))?;
        }
        Ok(())
    }

    fn copy_pair(&self, to: &[Block; 2], from: &[Block; 2]) -> Result<()> {
        // SAFETY: the blocks of a pair are equally long, and live until the stream is idle.
        to.iter()
            .zip(from)
            .try_for_each(|(to, from)| unsafe { self.stream.copy(to.start, from.start, to.bytes) })
    }
}

/// Keeps a stream busy, as a long kernel would, until it is opened.
pub struct Gate(DeviceBuffer<u32>);

impl Gate {
    pub fn new(rig: &Rig) -> Result<Self> {
        DeviceBuffer::zeroed_in(&rig.gpu, cuda::MemoryKind::Pinned, 1).map(Self)
    }

    pub fn hold(&self, stream: &Stream) {
        let (stream, flag) = (stream.raw().0 as sys::CUstream, self.0.as_ptr() as u64);
        // SAFETY: the stream is live, and every test keeps the gate until the stream has passed.
        succeed(unsafe { sys::cuStreamWaitValue32_v2(stream, flag, 1, 0) });
    }

    pub fn open(&self) {
        // SAFETY: the flag is aligned host memory, which the GPU only reads.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast_mut()) }.store(1, SeqCst);
    }
}

pub fn alltoall(count: usize) -> Case {
    Case::new(Collective::Alltoall, count)
}

#[track_caller]
pub fn succeed(result: sys::CUresult) {
    assert_eq!(result, sys::CUresult::CUDA_SUCCESS);
}

fn from_pool(bytes: usize) -> (usize, Box<dyn FnOnce()>) {
    let (mut start, default_stream) = (0, std::ptr::null_mut());
    // SAFETY: a context is current, and the memory is freed once.
    unsafe {
        succeed(sys::cuMemAllocAsync(&mut start, bytes, default_stream));
        succeed(sys::cuStreamSynchronize(default_stream));
        (start as usize, Box::new(move || succeed(sys::cuMemFreeAsync(start, default_stream))))
    }
}

/// The middle of the block is where one chunk ends and the next begins.
fn from_chunks(bytes: usize) -> (usize, Box<dyn FnOnce()>) {
    const CHUNK: usize = 2 << 20;
    let size = (bytes / 2).next_multiple_of(CHUNK) + bytes.div_ceil(2).next_multiple_of(CHUNK);
    let middle = (bytes / 2).next_multiple_of(CHUNK);
    // SAFETY: a context is current, the structs are plain data, and the range is freed once.
    unsafe {
        let mut location: sys::CUmemLocation = std::mem::zeroed();
        location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        succeed(sys::cuCtxGetDevice(&mut location.id));
        let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes =
            sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        properties.location = location;
        let mut start = 0;
        succeed(sys::cuMemAddressReserve(&mut start, size, 0, 0, 0));
        let chunks = (start..start + size as u64).step_by(CHUNK);
        for chunk in chunks.clone() {
            let mut handle = 0;
            succeed(sys::cuMemCreate(&mut handle, CHUNK, &properties, 0));
            succeed(sys::cuMemMap(chunk, CHUNK, 0, handle, 0));
            succeed(sys::cuMemRelease(handle));
        }
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        succeed(sys::cuMemSetAccess(start, size, &sys::CUmemAccessDesc { location, flags }, 1));
        let free = move || {
            chunks.for_each(|chunk| succeed(sys::cuMemUnmap(chunk, CHUNK)));
            succeed(sys::cuMemAddressFree(start, size));
        };
        (start as usize + middle - bytes / 2, Box::new(free))
    }
}
