//! Copies and fills. Ranges are checked at the call, and again when the stream reaches them.

use super::abi::{In, Out};
use super::calls::{call, tally};
use super::capture::refuse_unsafe_call;
use super::error::{Code, Result, ensure, invalid, valid};
use super::queue::Gpu;
use super::space::{Span, space};
use super::stream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The bytes that copies have taken from each GPU to another.
pub static FROM_PEERS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Host,
    Device,
    Either,
}
use Side::{Device, Either, Host};

impl Span {
    fn is_pageable(&self) -> bool {
        self.region.is_none()
    }

    fn is_on_device(&self) -> bool {
        self.region.as_ref().is_some_and(|region| region.is_on_device())
    }

    fn on(self, side: Side) -> Result<Self> {
        valid(side != Device || !self.is_pageable(), "a device pointer is unknown to CUDA")?;
        valid(side != Host || !self.is_on_device(), "a host pointer is device memory")?;
        Ok(self)
    }
}

struct Transfer {
    to: usize,
    from: usize,
    len: usize,
    /// Whether each end was CUDA's memory at the call. It must stay so.
    sides: [Side; 2],
    /// The source's bytes, if they were read at the call.
    staged: Option<Vec<u8>>,
}

impl Transfer {
    fn new(to: usize, from: usize, len: usize, sides: [Side; 2]) -> Result<(Self, [Span; 2])> {
        let space = space();
        let ends = [space.resolve(to, len)?.on(sides[0])?, space.resolve(from, len)?.on(sides[1])?];
        let sides = ends.each_ref().map(|end| if end.is_pageable() { Host } else { Device });
        Ok((Self { to, from, len, sides, staged: None }, ends))
    }

    fn read_now(&mut self, source: &Span) {
        let mut bytes = vec![0; self.len];
        // SAFETY: the span is checked, or is pageable memory that the caller vouches for.
        unsafe { std::ptr::copy(source.backing as *const u8, bytes.as_mut_ptr(), self.len) };
        self.staged = Some(bytes);
    }

    fn run(&self) -> Result {
        let freed = |_| invalid("a copy uses memory that was freed, closed or unregistered");
        let end = |address, side| space().resolve(address, self.len)?.on(side);
        let to = end(self.to, self.sides[0]).map_err(freed)?;
        let from = match &self.staged {
            Some(bytes) => Span { backing: bytes.as_ptr() as usize, region: None },
            None => end(self.from, self.sides[1]).map_err(freed)?,
        };
        let device = |end: &Span| Some(end.region.as_ref()?.kind.physical()?.identity.device);
        if let (Some(from), Some(to)) = (device(&from), device(&to))
            && from != to
        {
            FROM_PEERS[from].fetch_add(self.len as u64, Relaxed);
        }
        // SAFETY: as in `read_now`.
        unsafe { std::ptr::copy(from.backing as *const u8, to.backing as *mut u8, self.len) };
        Ok(())
    }
}

fn overlap(a: usize, a_len: usize, b: usize, b_len: usize) -> bool {
    a < b + b_len && b < a + a_len
}

/// `stream` is `None` for the synchronous calls. Even those return early, as CUDA allows, unless
/// the host could notice: a copy to the device may still be under way.
fn copy(to: usize, from: usize, len: usize, sides: [Side; 2], stream: Option<usize>) -> Result {
    let is_synchronous = stream.is_none();
    let stream = stream::for_work(stream.unwrap_or(0))?;
    if len == 0 {
        return Ok(());
    }
    let (mut transfer, [target, source]) = Transfer::new(to, from, len, sides)?;
    valid(to == from || !overlap(to, len, from, len), "source and destination overlap")?;
    if stream.is_capturing() {
        return stream.submit(move |_| transfer.run());
    }
    if is_synchronous {
        refuse_unsafe_call()?;
    }
    if source.is_pageable() {
        if is_synchronous || !target.is_on_device() {
            stream.synchronize()?;
        }
        transfer.read_now(&source);
    }
    stream.submit(move |_| transfer.run())?;
    let host_would_notice =
        !target.is_on_device() || !(source.is_on_device() || source.is_pageable());
    if target.is_pageable() || is_synchronous && host_would_notice {
        stream.synchronize()?;
    }
    Ok(())
}

macro_rules! copies {
    ($($blocking:ident $blocking_name:literal, $queued:ident $queued_name:literal, $sides:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $blocking(to: usize, from: usize, len: usize) -> u32 {
            call($blocking_name, || copy(to, from, len, $sides, None))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $queued(to: usize, from: usize, len: usize, stream: usize) -> u32 {
            call($queued_name, || copy(to, from, len, $sides, Some(stream)))
        }
    )*};
}

copies! {
    cuMemcpy "cuMemcpy", cuMemcpyAsync "cuMemcpyAsync", [Either, Either];
    cuMemcpyHtoD_v2 "cuMemcpyHtoD", cuMemcpyHtoDAsync_v2 "cuMemcpyHtoDAsync", [Device, Host];
    cuMemcpyDtoH_v2 "cuMemcpyDtoH", cuMemcpyDtoHAsync_v2 "cuMemcpyDtoHAsync", [Host, Device];
    cuMemcpyDtoD_v2 "cuMemcpyDtoD", cuMemcpyDtoDAsync_v2 "cuMemcpyDtoDAsync", [Device, Device];
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: usize,
    _: usize,
    from: usize,
    _: usize,
    len: usize,
    stream: usize,
) -> u32 {
    call("cuMemcpyPeerAsync", || copy(to, from, len, [Device, Device], Some(stream)))
}

fn fill<T: Copy + Send + Sync + 'static>(
    to: usize,
    value: T,
    count: usize,
    stream: Option<usize>,
) -> Result {
    let queue = stream::for_work(stream.unwrap_or(0))?;
    if count == 0 {
        return Ok(());
    }
    valid(to.is_multiple_of(size_of::<T>()), "the address is misaligned")?;
    let target = move || space().resolve(to, count.saturating_mul(size_of::<T>()))?.on(Device);
    let host_would_notice = !target()?.is_on_device();
    queue.submit(move |_| {
        let target = target()?;
        // SAFETY: the span is checked and aligned.
        (0..count).for_each(|i| unsafe { (target.backing as *mut T).add(i).write(value) });
        Ok(())
    })?;
    if stream.is_none() && host_would_notice { queue.synchronize() } else { Ok(()) }
}

macro_rules! fills {
    ($($blocking:ident $blocking_name:literal, $queued:ident, $value:ty;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $blocking(to: usize, value: $value, count: usize) -> u32 {
            call($blocking_name, || fill(to, value, count, None))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $queued(to: usize, value: $value, count: usize, stream: usize) -> u32 {
            call(stringify!($queued), || fill(to, value, count, Some(stream)))
        }
    )*};
}

fills! {
    cuMemsetD8_v2 "cuMemsetD8", cuMemsetD8Async, u8;
    cuMemsetD16_v2 "cuMemsetD16", cuMemsetD16Async, u16;
    cuMemsetD32_v2 "cuMemsetD32", cuMemsetD32Async, u32;
}

/// `CUmemcpyAttributes`.
#[repr(C)]
struct Attributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

const STREAM_ORDER: u32 = 1;

/// No copy may write what another reads or writes.
fn independent(batch: &[Transfer]) -> bool {
    let mut targets: Vec<_> = batch.iter().map(|copy| (copy.to, copy.len)).collect();
    targets.sort_unstable();
    let source_is_written = |copy: &Transfer| {
        let before_end = targets.partition_point(|&(to, _)| to < copy.from + copy.len);
        targets[..before_end].last().is_some_and(|&(to, len)| overlap(to, len, copy.from, copy.len))
    };
    targets.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0)
        && !batch.iter().any(|copy| copy.to != copy.from && source_is_written(copy))
}

fn run_shuffled(batch: &[Transfer], gpu: &mut Gpu) -> Result {
    let mut left: Vec<&Transfer> = batch.iter().collect();
    while !left.is_empty() {
        if gpu.below(batch.len() as u64) == 0 {
            gpu.dawdle();
        }
        left.swap_remove(gpu.below(left.len() as u64) as usize).run()?;
    }
    Ok(())
}

/// Both versions of `cuMemcpyBatchAsync`, which native/libcuda.cpp exports.
#[unsafe(no_mangle)]
extern "C" fn fake_cuda_copy_batch(
    to: In<usize>,
    from: In<usize>,
    lens: In<usize>,
    count: usize,
    attributes: In<Attributes>,
    firsts: In<usize>,
    attribute_count: usize,
    failed: Out<usize>,
    stream: usize,
) -> u32 {
    call("cuMemcpyBatchAsync", || {
        failed.set_optional(usize::MAX);
        let stream = stream::for_work(stream)?;
        valid(!stream.is_legacy(), "the legacy stream cannot take a batch")?;
        // The capture stays valid, so a caller that ignores this gets a graph without the copies.
        ensure(!stream.is_capturing(), Code::StreamCaptureUnsupported, "it cannot be captured")?;
        valid((1..=count).contains(&attribute_count), "it needs 1 to `count` attributes")?;
        let (attributes, firsts) =
            (attributes.slice(attribute_count)?, firsts.slice(attribute_count)?);
        let ordered = firsts[0] == 0 && firsts.is_sorted_by(|a, b| a < b);
        valid(ordered && firsts[attribute_count - 1] < count, "bad attribute indices")?;
        let (to, from, lens) = (to.slice(count)?, from.slice(count)?, lens.slice(count)?);

        let mut batch = Vec::new();
        for index in 0..count {
            failed.set_optional(index);
            let attribute = &attributes[firsts.partition_point(|&first| first <= index) - 1];
            valid(
                (1..=3).contains(&attribute.source_order) && attribute.flags <= 1,
                "bad attribute",
            )?;
            valid(lens[index] > 0, "a copy is empty")?;
            let (mut copy, [_, source]) =
                Transfer::new(to[index], from[index], lens[index], [Either; 2])?;
            if attribute.source_order != STREAM_ORDER {
                copy.read_now(&source);
            }
            if attribute.flags != 0 {
                tally("hinted copies");
            }
            batch.push(copy);
        }
        failed.set_optional(usize::MAX);
        valid(independent(&batch), "copies in the batch depend on each other")?;
        stream.submit(move |gpu| run_shuffled(&batch, gpu))
    })
}
