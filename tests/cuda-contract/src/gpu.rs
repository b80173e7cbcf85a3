//! The steps that many cases share. Nothing is freed: every case has a process of its own.

use crate::driver::{IpcHandle, check, ipc_open, symbol};
use crate::{code, cu};
use std::ffi::{CStr, CString};
use std::time::Duration;

/// The PTX of `kernels/probes.cu`.
pub const PTX: &str = include_str!("../kernels/probes.ptx");
/// The granularity of mapped memory.
pub const CHUNK: usize = 2 << 20;

/// A device whose primary context is current, with a non-blocking stream and the probe kernels.
pub struct Gpu {
    /// The ordinal.
    pub device: usize,
    /// The primary context.
    pub context: usize,
    /// The stream that the methods use.
    pub stream: usize,
    /// The probe kernels, all loaded.
    pub module: usize,
}

/// A `CUstreamBatchMemOpParams` that writes a 32-bit word.
pub fn write(word: usize, value: usize) -> [usize; 6] {
    [2, word, value, 0, 0, 0]
}

/// A `CUstreamBatchMemOpParams` that waits until a 32-bit word has reached a value.
pub fn wait(word: usize, value: usize) -> [usize; 6] {
    [1, word, value, 0, 0, 0]
}

/// The driver's CUDA version, such as 13000.
pub fn version() -> usize {
    cu!(cuDriverGetVersion(_))
}

/// A new non-blocking stream.
pub fn new_stream() -> usize {
    cu!(cuStreamCreate(_, 1))
}

/// Loads PTX, and returns the code and the module.
pub fn load(ptx: &str) -> (u32, usize) {
    let (text, mut module) = (CString::new(ptx).expect("PTX without NUL"), 0_usize);
    (code!(cuModuleLoadData(&mut module, text.as_c_str())), module)
}

/// Loads every kernel of some PTX, and returns the module.
pub fn load_all(ptx: &str) -> usize {
    let (code, module) = load(ptx);
    check("cuModuleLoadData", code);
    for entry in ptx.split(".entry ").skip(1) {
        let name = CString::new(entry.split('(').next().unwrap_or_default()).expect("no NUL");
        cu!(cuModuleGetFunction(_, module, name.as_c_str()));
    }
    module
}

/// The IPC handle of an allocation.
pub fn export(address: usize) -> IpcHandle {
    let mut handle = IpcHandle([0; 8]);
    cu!(cuIpcGetMemHandle(&mut handle, address));
    handle
}

/// Opens another process's handle.
pub fn import(handle: IpcHandle) -> usize {
    let (code, address) = ipc_open(handle, 1);
    check("cuIpcOpenMemHandle", code);
    address
}

/// A call of `cuMemcpyBatchAsync` with one attribute.
#[derive(Clone, Copy)]
pub struct Batch {
    /// Whether to use the entry point of CUDA 13.
    pub v2: bool,
    /// The `CUmemcpySrcAccessOrder`.
    pub order: u32,
    /// 1 is `PREFER_OVERLAP_WITH_COMPUTE`.
    pub flags: u32,
}

impl Batch {
    /// One stream-ordered batch for each entry point that the driver has, the newest first.
    pub fn available() -> Vec<Self> {
        let all = [true, false].map(|v2| Self { v2, order: 1, flags: 0 });
        all.into_iter().filter(|batch| symbol(batch.name()).is_some()).collect()
    }

    /// The symbol.
    pub fn name(self) -> &'static str {
        if self.v2 { "cuMemcpyBatchAsync_v2" } else { "cuMemcpyBatchAsync" }
    }

    /// Submits copies, each a destination, a source and a size, and returns the code.
    pub fn submit(self, copies: &[[usize; 3]], stream: usize) -> u32 {
        let column = |at: usize| copies.iter().map(|copy| copy[at]).collect::<Vec<_>>();
        let [to, from, sizes] = [0, 1, 2].map(column);
        let (to, from, sizes, count) = (&to[..], &from[..], &sizes[..], copies.len());
        let (attribute, first) = (&[self.order, 0, 0, 0, 0, self.flags], &0_usize);
        if self.v2 {
            code!(cuMemcpyBatchAsync_v2(to, from, sizes, count, attribute, first, 1, stream))
        } else {
            code!(cuMemcpyBatchAsync(
                to,
                from,
                sizes,
                count,
                attribute,
                first,
                1,
                &mut 0_usize,
                stream
            ))
        }
    }
}

impl Gpu {
    /// Initialises the driver and opens a device.
    pub fn open(device: usize) -> Self {
        cu!(cuInit(0));
        let context = cu!(cuDevicePrimaryCtxRetain(_, device));
        cu!(cuCtxSetCurrent(context));
        Self { device, context, stream: new_stream(), module: load_all(PTX) }
    }

    /// A `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> usize {
        cu!(cuDeviceGetAttribute(_, attribute, self.device))
    }

    /// Waits for the stream.
    pub fn synchronize(&self) {
        cu!(cuStreamSynchronize(self.stream));
    }

    /// Sets memory to a byte, and waits.
    pub fn fill(&self, address: usize, byte: u8, len: usize) -> usize {
        cu!(cuMemsetD8Async(address, byte, len, self.stream));
        self.synchronize();
        address
    }

    /// A new allocation that holds one byte throughout.
    pub fn filled(&self, byte: u8, len: usize) -> usize {
        self.fill(cu!(cuMemAlloc_v2(_, len)), byte, len)
    }

    /// Reads memory after the stream's earlier work.
    pub fn read<T: Copy + Default>(&self, address: usize, count: usize) -> Vec<T> {
        let mut values = vec![T::default(); count];
        cu!(cuMemcpyAsync(&mut values[..], address, count * size_of::<T>(), self.stream));
        self.synchronize();
        values
    }

    /// Whether all these bytes are `byte`.
    pub fn holds(&self, address: usize, byte: u8, len: usize) -> bool {
        self.read::<u8>(address, len).iter().all(|&found| found == byte)
    }

    /// Launches a probe kernel, and returns the code.
    pub fn try_launch(
        &self,
        name: &CStr,
        shape: [usize; 2],
        fields: &[usize],
        stream: usize,
    ) -> u32 {
        let (function, [blocks, threads]) = (cu!(cuModuleGetFunction(_, self.module, name)), shape);
        code!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &fields.as_ptr(), 0))
    }

    /// Launches a probe kernel on the stream, with so many blocks and threads.
    pub fn launch(&self, name: &CStr, shape: [usize; 2], fields: &[usize]) {
        check("cuLaunchKernel", self.try_launch(name, shape, fields, self.stream));
    }

    /// Submits stream memory operations.
    pub fn signal(&self, operations: &[[usize; 6]]) {
        cu!(cuStreamBatchMemOp_v2(self.stream, operations.len(), operations, 0));
    }

    /// What the GPU's clock will show after `span`.
    pub fn deadline(&self, span: Duration) -> usize {
        let now = cu!(cuMemAlloc_v2(_, 8));
        self.launch(c"probe_clock", [1, 1], &[now]);
        self.read::<usize>(now, 1)[0] + span.as_nanos() as usize
    }

    /// Fills every thread slot of every SM for `span`, and returns once the kernel has had time
    /// to start.
    pub fn occupy(&self, span: Duration) {
        let (sms, threads_per_sm) = (self.attribute(16), self.attribute(39));
        let shape = [sms * threads_per_sm / 512, 512];
        self.launch(c"probe_spin", shape, &[self.deadline(span)]);
        std::thread::sleep(span / 20);
    }

    /// Captures what `record` submits to the stream, and returns the executable graph.
    pub fn capture(&self, record: impl FnOnce()) -> usize {
        cu!(cuStreamBeginCapture_v2(self.stream, 0));
        record();
        let mut graph = 0_usize;
        cu!(cuStreamEndCapture(self.stream, &mut graph));
        let executable = cu!(cuGraphInstantiateWithFlags(_, graph, 0));
        cu!(cuGraphDestroy(graph));
        executable
    }

    /// A `CUmemAllocationProp` for this device.
    pub fn properties(&self) -> [u32; 8] {
        [1, 0, 1, self.device as u32, 0, 0, 0, 0]
    }

    /// A new chunk of memory for [`Self::map`].
    pub fn chunk(&self) -> usize {
        cu!(cuMemCreate(_, CHUNK, &self.properties(), 0))
    }

    /// Maps chunks side by side at the start of a reservation that has room for one more.
    pub fn map(&self, chunks: &[usize]) -> usize {
        let len = chunks.len() * CHUNK;
        let base = cu!(cuMemAddressReserve(_, len + CHUNK, 0, 0, 0));
        for (index, &chunk) in chunks.iter().enumerate() {
            cu!(cuMemMap(base + index * CHUNK, CHUNK, 0, chunk, 0));
        }
        cu!(cuMemSetAccess(base, len, &[1, self.device as u32, 3], 1));
        base
    }
}
