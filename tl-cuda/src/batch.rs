//! Many copies, or many signals, in one driver call. The caller has made the context current.

use std::ffi::c_uint;
use std::mem::MaybeUninit;

use cudarc::driver::sys::{
    CUstream, CUstreamBatchMemOpParams, CUstreamBatchMemOpType, CUstreamWaitValue_flags,
};
use ucc_core::Result;
use ucc_core::device::{Signal, Target, Transfer};

use crate::driver::Driver;

/// `CUmemcpyAttributes`, which cudarc lays out differently from one version feature to the next.
#[repr(C)]
pub(crate) struct CopyAttributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

impl CopyAttributes {
    fn new(avoid_sms: bool) -> Self {
        // Earlier work on the stream may still be writing the source.
        const IN_STREAM_ORDER: u32 = 1;
        const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;
        let flags = if avoid_sms { PREFER_OVERLAP_WITH_COMPUTE } else { 0 };
        Self { source_order: IN_STREAM_ORDER, location_hints: [0; 4], flags }
    }
}

/// The most copies in one batch, whose arrays are on the stack.
const COPIES: usize = 256;
/// The driver's limit for one batch of memory operations.
const SIGNALS: usize = 255;

/// Enqueues copies through the driver. With `local_on_sms` it may use SMs for the local ones,
/// which a copy engine moves far more slowly.
pub(crate) unsafe fn copy(
    driver: &Driver,
    on: &Target,
    transfers: &[Transfer],
    local_on_sms: bool,
) -> Result<()> {
    let stream = on.stream.0 as CUstream;
    // A batch is refused on the legacy stream (handles 0 and 1) and during capture.
    let may_batch = on.stream.0 > 1 && !on.capturing;
    for transfers in transfers.chunks(COPIES) {
        // SAFETY: the caller vouches for the stream and the memory.
        if may_batch && unsafe { copy_as_batch(driver, stream, transfers, local_on_sms) }? {
            continue;
        }
        for &Transfer { to, from, bytes, .. } in transfers {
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
    transfers: &[Transfer],
    local_on_sms: bool,
) -> Result<bool> {
    let mut columns = [[MaybeUninit::<usize>::uninit(); COPIES]; 3];
    let on_sms = |transfer: &&Transfer| local_on_sms && transfer.local;
    let on_engines = transfers.iter().filter(|transfer| !on_sms(transfer));
    let (count, boundary) = (transfers.len(), on_engines.clone().count());
    for (row, transfer) in on_engines.chain(transfers.iter().filter(on_sms)).enumerate() {
        columns[0][row].write(transfer.to);
        columns[1][row].write(transfer.from);
        columns[2][row].write(transfer.bytes);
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
    if status.is_missing() {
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
pub(crate) unsafe fn signal(driver: &Driver, on: &Target, signals: &[Signal]) -> Result<()> {
    for signals in signals.chunks(SIGNALS) {
        let mut operations = [MaybeUninit::<CUstreamBatchMemOpParams>::uninit(); SIGNALS];
        for (slot, signal) in operations.iter_mut().zip(signals) {
            slot.write(operation(*signal));
        }
        let (stream, count) = (on.stream.0 as CUstream, signals.len() as c_uint);
        // SAFETY: the first `count` operations are written, and the caller vouches for their words.
        unsafe { driver.cuStreamBatchMemOp_v2(stream, count, operations.as_mut_ptr().cast(), 0) }
            .check()?;
    }
    Ok(())
}

/// Every write keeps its fence: the `_v2` calls do not support the flag that drops it, and the engine
/// relies on writes appearing in order.
fn operation(signal: Signal) -> CUstreamBatchMemOpParams {
    use CUstreamBatchMemOpType::*;
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    match signal {
        Signal::Write { word, value } => {
            operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
            operation.writeValue.address = word as u64;
            operation.writeValue.__bindgen_anon_1.value = value;
        }
        Signal::Wait { word, bits } => {
            operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
            operation.waitValue.address = word as u64;
            operation.waitValue.__bindgen_anon_1.value = bits;
            operation.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as c_uint;
        }
    }
    operation
}
