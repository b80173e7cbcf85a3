//! The stream-ordered allocator, with each device's default pool.

use super::abi::Out;
use super::calls::call;
use super::error::{Code, Result, ensure, valid};
use super::physical::Physical;
use super::space::{Kind, space};
use super::stream::{self, Stream};
use std::sync::atomic::Ordering::SeqCst;

pub fn default_pool(device: usize) -> usize {
    0x800 + 16 * device
}

fn not_capturing(stream: &Stream) -> Result {
    ensure(!stream.is_capturing(), Code::NotSupported, "the stand-in has no graph memory nodes")
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<usize>, len: usize, stream: usize) -> u32 {
    call("cuMemAllocAsync", || {
        let stream = stream::for_work(stream)?;
        not_capturing(&stream)?;
        if len == 0 {
            return out.set(0);
        }
        let memory = Physical::create(stream.context.device, len)?;
        out.set(space().place(None, Kind::Pooled(memory), None)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(base: usize, stream: usize) -> u32 {
    call("cuMemFreeAsync", || {
        let stream = stream::for_work(stream)?;
        not_capturing(&stream)?;
        if base == 0 {
            return Ok(());
        }
        let region = space().starting_at(base)?;
        valid(matches!(region.kind, Kind::Pooled(_) | Kind::Device(_)), "wrong kind of memory")?;
        region.is_freed.store(true, SeqCst);
        let id = region.id;
        stream.submit(move |_| {
            let mut space = space();
            valid(space.starting_at(base)?.id == id, "the memory was freed twice")?;
            space.remove(base);
            Ok(())
        })
    })
}
