//! Stream memory operations.

use super::abi::In;
use super::calls::{call, tally};
use super::context::Context;
use super::error::{Code, Result, ensure, invalid, valid};
use super::kernel::driver_version;
use super::queue::Gpu;
use super::settings::mode;
use super::space::{Kind, space};
use super::stream;
use crate::Mode;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

const WAIT_32: u32 = 1;
const WRITE_32: u32 = 2;
const WAIT_64: u32 = 4;
const WRITE_64: u32 = 5;
const BARRIER: u32 = 6;

/// `CUstreamBatchMemOpParams`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Operation {
    kind: u32,
    address: usize,
    value: u64,
    flags: u32,
    unused: [u64; 2],
}

/// Sleeps until a stream of any process writes the word. The timeout notices stores by a CPU.
fn futex(operation: i32, word: usize, value: u32, timeout_us: i64) {
    let timeout = libc::timespec { tv_sec: 0, tv_nsec: timeout_us * 1000 };
    // SAFETY: the kernel checks the address.
    unsafe { libc::syscall(libc::SYS_futex, word, operation, value, &timeout) };
}

impl Operation {
    fn is_wide(&self) -> bool {
        matches!(self.kind, WAIT_64 | WRITE_64)
    }

    fn is_write(&self) -> bool {
        matches!(self.kind, WRITE_32 | WRITE_64)
    }

    /// Calls `access` with the word's host address, while the word cannot be freed.
    fn with_word<T>(&self, context: &Context, access: impl FnOnce(usize) -> T) -> Result<T> {
        let width = if self.is_wide() { 8 } else { 4 };
        valid(self.address.is_multiple_of(width), "the address is misaligned")?;
        let space = space();
        let span = space.resolve(self.address, width)?;
        let region = span.region.filter(|region| region.is_accessible_to(context));
        let region =
            region.ok_or(invalid("a stream memory operation's address is no device pointer"))?;
        valid(!matches!(region.kind, Kind::Managed), "the address is managed memory")?;
        let remote_write =
            self.is_write() && region.is_on_device() && region.device != context.device;
        ensure(
            !remote_write || driver_version() < 13010,
            Code::NotSupported,
            "a write to another GPU",
        )?;
        Ok(access(span.backing))
    }

    fn check(&self, context: &Context) -> Result {
        match self.kind {
            WAIT_32 | WAIT_64 => valid(self.flags <= 3, "unknown or unsupported wait flags")?,
            WRITE_32 | WRITE_64 => valid(self.flags == 0, "a `_v2` write takes no flags")?,
            BARRIER => return Ok(()),
            _ => return Err(invalid("no such operation")),
        }
        self.with_word(context, drop)
    }

    /// Stores the value if this is a write, and returns the word's address and content.
    fn touch(&self, context: &Context) -> Result<(usize, u64)> {
        self.with_word(context, |word| {
            // SAFETY: the word is aligned and stays mapped during this closure.
            unsafe {
                match self.kind {
                    WRITE_32 => AtomicU32::from_ptr(word as _).store(self.value as u32, SeqCst),
                    WRITE_64 => AtomicU64::from_ptr(word as _).store(self.value, SeqCst),
                    WAIT_32 => return (word, AtomicU32::from_ptr(word as _).load(SeqCst).into()),
                    _ => return (word, AtomicU64::from_ptr(word as _).load(SeqCst)),
                }
            }
            (word, self.value)
        })
    }

    fn is_released_by(&self, found: u64) -> bool {
        // Shifting a 32-bit word to the top makes the same comparisons serve both widths.
        let shift = if self.is_wide() { 0 } else { 32 };
        let (found, wanted) = (found << shift, self.value << shift);
        match self.flags {
            0 => found.wrapping_sub(wanted) as i64 >= 0,
            1 => found == wanted,
            2 => found & wanted != 0,
            _ => !(found | wanted) >> shift != 0,
        }
    }

    fn run(&self, gpu: &mut Gpu) -> Result {
        let mut nap_us = 50;
        while self.kind != BARRIER && gpu.context.healthy().is_ok() {
            let (word, found) = self.touch(&gpu.context)?;
            if self.is_write() {
                futex(libc::FUTEX_WAKE, word, i32::MAX as u32, 0);
                break;
            } else if self.is_released_by(found) {
                break;
            }
            futex(libc::FUTEX_WAIT, word, found as u32, nap_us);
            nap_us = (nap_us * 3 / 2).min(2000);
        }
        Ok(())
    }
}

fn submit(stream: usize, operations: Vec<Operation>) -> Result {
    let stream = stream::for_work(stream)?;
    ensure(!mode(Mode::NoMemOps), Code::NotSupported, "stream memory operations are turned off")?;
    operations.iter().try_for_each(|operation| operation.check(&stream.context))?;
    for operation in operations.iter().filter(|operation| operation.kind != BARRIER) {
        tally(if operation.is_write() { "stream writes" } else { "stream waits" });
    }
    stream.submit(move |gpu| {
        operations.iter().try_for_each(|operation| {
            if gpu.below(operations.len() as u64) == 0 {
                gpu.dawdle();
            }
            operation.run(gpu)
        })
    })
}

macro_rules! single {
    ($($symbol:ident $name:literal, $value:ty, $kind:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(stream: usize, address: usize, value: $value, flags: u32) -> u32 {
            let operation = Operation { kind: $kind, address, value: value.into(), flags, unused: [0; 2] };
            call($name, || submit(stream, vec![operation]))
        }
    )*};
}

single! {
    cuStreamWaitValue32_v2 "cuStreamWaitValue32", u32, WAIT_32;
    cuStreamWaitValue64_v2 "cuStreamWaitValue64", u64, WAIT_64;
    cuStreamWriteValue32_v2 "cuStreamWriteValue32", u32, WRITE_32;
    cuStreamWriteValue64_v2 "cuStreamWriteValue64", u64, WRITE_64;
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBatchMemOp_v2(
    stream: usize,
    count: u32,
    operations: In<Operation>,
    flags: u32,
) -> u32 {
    call("cuStreamBatchMemOp", || {
        valid(
            (1..256).contains(&count) && flags == 0,
            "it takes 1 to 255 operations and no flags",
        )?;
        submit(stream, operations.slice(count as usize)?.to_vec())
    })
}
