//! Finds the CUDA driver and calls it.
//!
//! cudarc's own wrappers panic on a missing symbol, and read the status as an enum that a newer
//! driver can overstep. So this table takes cudarc's library and types, and keeps statuses as
//! integers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cudarc::driver::sys::{
    self, CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUipcMemHandle, CUmodule, CUstream,
    CUstreamBatchMemOpParams, CUuserObject,
};
use ucc_base::{Error, ErrorKind, Result};
use ucc_gpu::hal::Presence;

use crate::status::{MISSING, Status};

/// `CUmemcpyAttributes`, which cudarc lays out differently from one version feature to the next.
#[repr(C)]
pub(crate) struct CopyAttributes {
    pub source_order: u32,
    location_hints: [u32; 4],
    pub flags: u32,
}

impl CopyAttributes {
    pub fn new(avoid_sms: bool) -> Self {
        // Earlier work on the stream may still be writing the source.
        const IN_STREAM_ORDER: u32 = 1;
        const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;
        let flags = if avoid_sms { PREFER_OVERLAP_WITH_COMPUTE } else { 0 };
        Self { source_order: IN_STREAM_ORDER, location_hints: [0; 4], flags }
    }
}

macro_rules! driver {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// Hands the table to another macro.
        #[cfg(test)]
        macro_rules! entry_points {
            ($reader:ident) => { $reader! { $($name($($argument: $type),*);)* } };
        }
        #[cfg(test)]
        pub(crate) use entry_points;

        /// The driver's entry points, by their exact names.
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            get_name: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            pub fn resolve(library: &libloading::Library) -> Self {
                // SAFETY: each symbol has the signature that cuda.h gives it.
                let get_name = unsafe { library.get("cuGetErrorName").ok().map(|f| *f) };
                // SAFETY: as above.
                unsafe { Self { get_name, $($name: library.get(stringify!($name)).ok().map(|f| *f),)* } }
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Status {
                ucc_base::lock::assert_may_call_driver();
                // SAFETY: the caller keeps the function's contract.
                let code = self.$name.map_or(MISSING, |call| unsafe { call($($argument),*) });
                Status { code, call: stringify!($name), get_name: self.get_name }
            })*
        }
    };
}

// Device addresses are `usize` here: CUDA runs on 64-bit hosts only.
driver! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, bytes: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: sys::CUdevice_attribute, device: c_int);
    cuDeviceGetPCIBusId(id: *mut u8, bytes: c_int, device: c_int);
    cuDeviceGetP2PAttribute(value: *mut c_int, attribute: sys::CUdevice_P2PAttribute,
        device: c_int, peer: c_int);
    cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut usize, bytes: usize);
    cuMemAllocManaged(address: *mut usize, bytes: usize, flags: c_uint);
    cuMemHostAlloc(address: *mut usize, bytes: usize, flags: c_uint);
    cuMemFree_v2(address: usize);
    cuMemFreeHost(address: usize);
    cuMemHostRegister_v2(host: usize, bytes: usize, flags: c_uint);
    cuMemHostUnregister(host: usize);
    cuMemHostGetDevicePointer_v2(address: *mut usize, host: usize, flags: c_uint);
    cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: CUstream);
    cuMemcpyBatchAsync(to: *const usize, from: *const usize, bytes: *const usize, count: usize,
        attributes: *const CopyAttributes, firsts: *const usize, kinds: usize, failed: *mut usize,
        stream: CUstream);
    cuMemcpyBatchAsync_v2(to: *const usize, from: *const usize, bytes: *const usize, count: usize,
        attributes: *const CopyAttributes, firsts: *const usize, kinds: usize, stream: CUstream);
    cuMemsetD8Async(address: usize, value: u8, bytes: usize, stream: CUstream);
    cuPointerGetAttributes(count: c_uint, attributes: *const sys::CUpointer_attribute,
        values: *const *mut u64, address: usize);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: usize);
    cuIpcOpenMemHandle_v2(address: *mut usize, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: usize);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamBatchMemOp_v2(stream: CUstream, count: c_uint,
        operations: *mut CUstreamBatchMemOpParams, flags: c_uint);
    cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut c_uint, id: *mut u64,
        graph: *mut CUgraph, nodes: *mut c_void, count: *mut usize);
    cuStreamBeginCapture_v2(stream: CUstream, mode: sys::CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuUserObjectCreate(object: *mut CUuserObject, data: *mut c_void,
        destroy: unsafe extern "C" fn(*mut c_void), references: c_uint, flags: c_uint);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_char);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void);
}

static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();

/// Loads the driver, and does not initialise it.
fn load() -> Option<&'static Driver> {
    let resolve = || {
        // By this name it is the copy that the program already uses, if any. cudarc tries
        // `libcuda.so` first, which may be the toolkit's stub for linking.
        // SAFETY: loading the driver has no preconditions.
        let loaded = unsafe { libloading::Library::new("libcuda.so.1") };
        match loaded {
            Ok(library) => Some(Driver::resolve(Box::leak(Box::new(library)))),
            // SAFETY: loading the driver has no preconditions; `culib` panics only if it is absent.
            Err(_) => unsafe { sys::is_culib_present().then(|| Driver::resolve(sys::culib())) },
        }
    };
    DRIVER.get_or_init(resolve).as_ref()
}

/// Loads and initialises the driver. That makes no context.
pub(crate) fn initialised() -> Result<&'static Driver> {
    let unusable = |cause: String| Error::new(ErrorKind::NotSupported, cause);
    let driver =
        load().ok_or_else(|| unusable("no CUDA driver (libcuda.so.1) was found".into()))?;
    // SAFETY: the call takes no pointer, and may be repeated.
    let status = unsafe { driver.cuInit(0) };
    status.check().map_err(|error| unusable(format!("no usable GPU: {error}")))?;
    Ok(driver)
}

/// The driver, if the program has loaded it. Otherwise no pointer can be a device's.
#[inline]
pub(crate) fn already_loaded() -> Option<&'static Driver> {
    match DRIVER.get() {
        Some(Some(driver)) => Some(driver),
        _ => is_mapped().then(load).flatten(),
    }
}

/// Looks for the kernel's driver, also under WSL and on Tegra, or for a library that the user supplies.
pub(crate) fn presence() -> Presence {
    let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let libraries = std::env::split_paths(&folders).map(|folder| folder.join("libcuda.so.1"));
    let devices =
        ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"].map(Into::into);
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES");
    if !devices.into_iter().chain(libraries).any(|path| path.exists()) && already_loaded().is_none()
    {
        Presence::Absent
    } else if visible.is_some_and(|list| list.is_empty() || list == "-1") {
        Presence::Hidden
    } else {
        Presence::Visible
    }
}

/// Whether libcuda is among the loaded libraries, which are searched only when they have changed.
fn is_mapped() -> bool {
    static SEARCHED: AtomicU64 = AtomicU64::new(0);
    const FOUND: c_int = 1;
    const UNCHANGED: c_int = 2;

    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        adds: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and `adds` is the integer below.
        let (info, adds) = unsafe { (&*info, &mut *adds.cast::<u64>()) };
        *adds = info.dlpi_adds;
        if *adds == SEARCHED.load(Relaxed) {
            return UNCHANGED;
        }
        // SAFETY: every entry's name is a C string, perhaps empty.
        let path = unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes();
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        if file.starts_with(b"libcuda.so") { FOUND } else { 0 }
    }

    let mut adds = 0_u64;
    // SAFETY: `visit` reads only what the loader gives it, and `adds` outlives the call.
    let outcome = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut adds).cast()) };
    if outcome == 0 {
        SEARCHED.store(adds, Relaxed);
    }
    outcome == FOUND
}

/// Runs a driver call that writes one value, and returns the value.
macro_rules! fetch {
    ($driver:expr, $name:ident(_ $(, $argument:expr)*)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        $driver.$name(value.as_mut_ptr() $(, $argument)*).check().map(|()| value.assume_init())
    }};
}
pub(crate) use fetch;
