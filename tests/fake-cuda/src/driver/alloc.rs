//! Plain, managed, pinned and registered memory.

use super::abi::Out;
use super::calls::call;
use super::capture::refuse_unsafe_call;
use super::context::{self, Context};
use super::error::{Code, Result, ensure, invalid, valid};
use super::physical::{self, Physical};
use super::settings::{SETTINGS, mode};
use super::space::{Kind, PAGE, Region, space};
use crate::Mode;
use std::sync::Arc;

/// The flag of both `cuMemHostAlloc` and `cuMemHostRegister`.
const DEVICE_MAP: u32 = 2;

fn allocating(len: usize) -> Result<Arc<Context>> {
    let context = context::current()?;
    refuse_unsafe_call()?;
    valid(len > 0, "the size is 0")?;
    context.may_drain();
    Ok(context)
}

fn allocate_on_host(out: Out<usize>, len: usize, kind: Kind) -> Result {
    let region = Region::on_host(len, kind, &allocating(len)?)?;
    out.set(space().insert(region))
}

fn free(base: usize, is_right_kind: fn(&Kind) -> bool) -> Result {
    let context = context::current()?;
    refuse_unsafe_call()?;
    let region = space().starting_at(base)?;
    valid(is_right_kind(&region.kind), "this call does not free this kind of memory")?;
    context.may_drain();
    if let Kind::Device(memory) = &region.kind
        && mode(Mode::StrictIpc)
        && memory.is_open_elsewhere()
    {
        context.fail(Code::IllegalAddress.because("memory is freed while a peer has it open"));
        return context.healthy();
    }
    space().remove(base);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<usize>, len: usize) -> u32 {
    call("cuMemAlloc", || {
        let context = allocating(len)?;
        let memory = Physical::create(context.device, len)?;
        out.set(space().place(None, Kind::Device(memory), Some(context))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(out: Out<usize>, len: usize, flags: u32) -> u32 {
    call("cuMemAllocManaged", || {
        valid(matches!(flags, 1 | 2), "the flags must be ATTACH_GLOBAL or ATTACH_HOST")?;
        ensure(len <= SETTINGS.memory, Code::OutOfMemory, "above FAKE_CUDA_MEMORY_MIB")?;
        allocate_on_host(out, len, Kind::Managed)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(base: usize) -> u32 {
    call("cuMemFree", || match base {
        0 => Ok(()),
        _ => free(base, |kind| matches!(kind, Kind::Device(_) | Kind::Pooled(_) | Kind::Managed)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> u32 {
    call("cuMemGetInfo", || {
        let used = physical::in_use(Some(context::current()?.device));
        free.set_optional(SETTINGS.memory.saturating_sub(used));
        total.set_optional(SETTINGS.memory);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<usize>, len: usize, flags: u32) -> u32 {
    call("cuMemHostAlloc", || {
        valid(flags < 8, "unknown flags")?;
        allocate_on_host(out, len, Kind::Pinned { is_mapped: flags & DEVICE_MAP != 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(out: Out<usize>, len: usize) -> u32 {
    call("cuMemAllocHost", || allocate_on_host(out, len, Kind::Pinned { is_mapped: true }))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(base: usize) -> u32 {
    call("cuMemFreeHost", || free(base, |kind| matches!(kind, Kind::Pinned { .. })))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(base: usize, len: usize, flags: u32) -> u32 {
    call("cuMemHostRegister", || {
        let context = allocating(len)?;
        valid(flags < 16 && base.checked_add(len).is_some(), "bad flags or size")?;
        let mut space = space();
        ensure(
            !space.overlaps(base, len),
            Code::HostMemoryAlreadyRegistered,
            "CUDA knows the range",
        )?;
        space.resolve(base, len)?;
        let alias = space.take(len + base % PAGE, PAGE)? + base % PAGE;
        space.insert(Region::new(alias, len, base, Kind::Alias, &context));
        let kind = Kind::Registered { alias, is_mapped: flags & DEVICE_MAP != 0 };
        space.insert(Region::new(base, len, base, kind, &context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(base: usize) -> u32 {
    call("cuMemHostUnregister", || {
        ensure(space().find(base).is_some(), Code::HostMemoryNotRegistered, "unknown address")?;
        free(base, |kind| matches!(kind, Kind::Registered { .. }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: u32) -> u32 {
    call("cuMemHostGetDevicePointer", || {
        context::current()?;
        valid(flags == 0, "the flags must be 0")?;
        let region = space().find(address).ok_or(invalid("the memory is not pinned"))?;
        match region.kind {
            Kind::Pinned { is_mapped: true } => out.set(address),
            Kind::Registered { alias, is_mapped: true } => out.set(alias + (address - region.base)),
            _ => Err(invalid("the memory is not pinned with DEVICEMAP")),
        }
    })
}
