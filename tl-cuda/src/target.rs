//! Streams that the caller owns, and the graphs that they capture.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstream, CUstreamCaptureStatus};
use ucc_base::{Error, Result};
use ucc_gpu::hal::{DeviceId, KeepAlive, RawStream, StreamInfo};

use crate::Gpu;
use crate::driver::{self, Driver, fetch};
use crate::status::Status;

/// # Safety
/// The stream is live.
pub(crate) unsafe fn of(stream: RawStream) -> Result<StreamInfo> {
    let driver =
        driver::already_loaded().ok_or_else(|| unusable("the program has not loaded CUDA"))?;
    let (handle, mut context) = (stream.0 as CUstream, null_mut());
    // SAFETY: the call writes one handle.
    check(unsafe { driver.cuCtxGetCurrent(&mut context) })?;
    let has_current = !context.is_null();
    // Asking a capturing stream for its context can spoil the capture. Whoever captures kernels has
    // that context current.
    // SAFETY: the caller's contract.
    let mut capturing = has_current && unsafe { is_capturing(driver, handle) }?;
    if !capturing {
        // SAFETY: the stream is live, and the call writes one handle.
        check(unsafe { driver.cuStreamGetCtx(handle, &mut context) })?;
    }
    let gpu = Gpu { driver, id: DeviceId(context as usize), device: 0 };
    if !has_current {
        let _current = gpu.enter()?;
        // SAFETY: the caller's contract.
        capturing = unsafe { is_capturing(driver, handle) }?;
    }
    if capturing {
        let (_current, mut identity) = (gpu.enter()?, 0);
        let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the stream is live, and the call writes only the outputs that are not null.
        check(unsafe {
            driver.cuStreamGetCaptureInfo_v2(handle, &mut 0, &mut identity, graph, nodes, count)
        })?;
        return Ok(StreamInfo { stream, identity, device: gpu.id, capturing });
    }
    // SAFETY: the caller's contract.
    unsafe { running(&gpu, stream) }
}

/// # Safety
/// The stream is a live one of this GPU, and is not capturing.
pub(crate) unsafe fn running(gpu: &Gpu, stream: RawStream) -> Result<StreamInfo> {
    // One handle names the per-thread streams of all threads.
    let (_current, mut identity) = (gpu.enter()?, 0);
    // SAFETY: the stream is live, and the call writes one integer.
    check(unsafe { gpu.driver.cuStreamGetId(stream.0 as CUstream, &mut identity) })?;
    Ok(StreamInfo { stream, identity, device: gpu.id, capturing: false })
}

/// # Safety
/// The stream is live.
unsafe fn is_capturing(driver: &Driver, stream: CUstream) -> Result<bool> {
    let mut capture = 0;
    // SAFETY: the stream is live, and the call writes one integer.
    check(unsafe { driver.cuStreamIsCapturing(stream, &mut capture) })?;
    if capture == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED as c_uint {
        return Err(unusable("an earlier call has spoiled its capture"));
    }
    Ok(capture != 0)
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the stream is unusable: {cause}"))
}

/// Any error but a fault is the stream's.
fn check(status: Status) -> Result<()> {
    if status.is_fault() { status.check() } else { status.check().map_err(unusable) }
}

/// Has the graph that is being captured hold `owner`. After an error it is held for ever.
///
/// # Safety
/// The stream is live.
pub(crate) unsafe fn tie_to_graph(gpu: &Gpu, on: &StreamInfo, owner: KeepAlive) -> Result<()> {
    const NO_SYNC: c_uint = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;
    const HAND_OVER: c_uint = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as c_uint;

    unsafe extern "C" fn release(owner: *mut c_void) {
        // SAFETY: the driver calls this once, with the box that is leaked below.
        drop(unsafe { Box::from_raw(owner.cast::<KeepAlive>()) });
    }

    let owner = Box::into_raw(Box::new(owner)).cast();
    let (driver, _current) = (gpu.driver, gpu.enter_beside_capture()?);
    let (stream, mut graph, nodes, count) =
        (on.stream.0 as CUstream, null_mut(), null_mut(), null_mut());
    // SAFETY: the stream is live, and the call writes only the outputs that are not null.
    unsafe { driver.cuStreamGetCaptureInfo_v2(stream, &mut 0, &mut 0, &mut graph, nodes, count) }
        .check()?;
    // SAFETY: `release` takes what `owner` is, and calls no driver.
    let object = unsafe { fetch!(driver, cuUserObjectCreate(_, owner, release, 1, NO_SYNC)) }?;
    // SAFETY: the graph lasts as long as the capture, and the one reference is ours to hand over.
    unsafe { driver.cuGraphRetainUserObject(graph, object, 1, HAND_OVER) }.check()
}
