//! Many copies, or stream memory operations, in one driver call.

use std::ffi::c_uint;
use std::mem::MaybeUninit;

use cudarc::driver::sys::{
    CUstream, CUstreamBatchMemOpParams, CUstreamBatchMemOpType, CUstreamWaitValue_flags,
};
use ucc_base::Result;
use ucc_gpu::hal::{CopyOp, StreamInfo, StreamMemOp};

use crate::Gpu;
use crate::driver::{CopyAttributes, Driver};
use crate::status::MISSING;

/// The most copies in one batch, whose arrays are on the stack.
const COPIES: usize = 256;
/// The driver's limit for one batch of memory operations.
const MEM_OPS: usize = 255;

/// Above this a copy engine is much slower than SMs within one GPU. From CUDA 13.1 on, the hint to
/// overlap with compute forces one.
pub(crate) const LARGEST_LOCAL_ON_ENGINE: usize = 128 << 10;

/// Enqueues copies through the driver. It may use SMs for local ones of more than `sms_above` bytes.
pub(crate) unsafe fn copy(
    gpu: &Gpu,
    on: &StreamInfo,
    copies: &[CopyOp],
    sms_above: usize,
) -> Result<()> {
    let stream = on.stream.0 as CUstream;
    // A batch is refused on the legacy stream (handles 0 and 1) and during capture.
    let may_batch = on.stream.0 > 1 && !on.capturing;
    for copies in copies.chunks(COPIES) {
        let (driver, _current) = (gpu.driver, gpu.enter()?);
        // SAFETY: the caller vouches for the stream and the memory.
        if may_batch && unsafe { copy_as_batch(driver, stream, copies, sms_above) }? {
            continue;
        }
        for &CopyOp { to, from, bytes, .. } in copies {
            // SAFETY: as above.
            unsafe { driver.cuMemcpyAsync(to, from, bytes, stream) }.check()?;
        }
    }
    Ok(())
}

/// Returns `false` if the driver cannot batch.
unsafe fn copy_as_batch(
    driver: &Driver,
    stream: CUstream,
    copies: &[CopyOp],
    sms_above: usize,
) -> Result<bool> {
    let mut columns = [[MaybeUninit::<usize>::uninit(); COPIES]; 3];
    let on_sms = |copy: &&CopyOp| copy.local && copy.bytes > sms_above;
    let on_engines = copies.iter().filter(|copy| !on_sms(copy));
    let (count, boundary) = (copies.len(), on_engines.clone().count());
    for (row, copy) in on_engines.chain(copies.iter().filter(on_sms)).enumerate() {
        columns[0][row].write(copy.to);
        columns[1][row].write(copy.from);
        columns[2][row].write(copy.bytes);
    }
    let [to, from, bytes] = columns.each_ref().map(|column| column.as_ptr().cast());
    let attributes = [CopyAttributes::new(boundary > 0), CopyAttributes::new(false)];
    let firsts = [0, boundary];
    let kinds = if boundary == 0 || boundary == count { 1 } else { 2 };
    let (attributes, firsts) = (attributes.as_ptr(), firsts.as_ptr());

    // SAFETY: the first `count` rows are written, and the caller vouches for what they name.
    let mut status = unsafe {
        driver.cuMemcpyBatchAsync_v2(to, from, bytes, count, attributes, firsts, kinds, stream)
    };
    if status.code == MISSING {
        // SAFETY: as above.
        status = unsafe {
            driver.cuMemcpyBatchAsync(
                to, from, bytes, count, attributes, firsts, kinds, &mut 0, stream,
            )
        };
    }
    if status.is_unsupported() {
        return Ok(false);
    }
    status.check().map(|()| true)
}

/// Enqueues writes and waits as stream memory operations, which take no SM.
pub(crate) unsafe fn mem_ops(gpu: &Gpu, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()> {
    for ops in ops.chunks(MEM_OPS) {
        let mut operations = [MaybeUninit::<CUstreamBatchMemOpParams>::uninit(); MEM_OPS];
        for (slot, op) in operations.iter_mut().zip(ops) {
            slot.write(operation(*op));
        }
        let (count, first) = (ops.len() as c_uint, operations.as_mut_ptr().cast());
        // SAFETY: the first `count` operations are written, and the caller vouches for their flags.
        gpu.call(|it| unsafe { it.cuStreamBatchMemOp_v2(on.stream.0 as _, count, first, 0) })?;
    }
    Ok(())
}

/// Every write keeps its fence: the `_v2` calls do not support the flag that drops it, and the
/// runtime relies on writes appearing in order.
fn operation(op: StreamMemOp) -> CUstreamBatchMemOpParams {
    use CUstreamBatchMemOpType::*;
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    match op {
        StreamMemOp::Write { flag, value } => {
            operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
            operation.writeValue.address = flag as u64;
            operation.writeValue.__bindgen_anon_1.value = value;
        }
        StreamMemOp::Wait { flag, bits: value } | StreamMemOp::WaitAtLeast { flag, value } => {
            operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
            operation.waitValue.address = flag as u64;
            operation.waitValue.__bindgen_anon_1.value = value;
            operation.waitValue.flags = match op {
                StreamMemOp::Wait { .. } => CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND,
                _ => CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ,
            } as c_uint;
        }
    }
    operation
}
