//! Virtual memory management: reserved addresses, and chunks of memory mapped into them.

use super::abi::{In, Out, Table};
use super::calls::call;
use super::device::{self, Location};
use super::error::{Code, Result, ensure, invalid, valid};
use super::physical::Physical;
use super::space::{Kind, Region, Space, space};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const GRANULARITY: usize = 2 << 20;
const PINNED: u32 = 1;
/// PyTorch's expandable segments ask for it. Nothing here exports them.
const FILE_DESCRIPTOR: u32 = 1;
const NO_HANDLE: &str = "no such memory handle";

pub static HANDLES: Table<Physical> = Table::new();

/// How `CUmemAllocationProp` begins.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

impl Properties {
    fn device(&self) -> Result<usize> {
        valid(self.kind == PINNED, "the allocation type must be PINNED")?;
        let is_known = matches!(self.handle_types, 0 | FILE_DESCRIPTOR);
        ensure(is_known, Code::NotSupported, "the stand-in has no such handle type")?;
        self.location.device()
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    /// Changes the set of devices that may use memory on `owner`.
    fn apply(&self, owner: usize, devices: &AtomicU64) -> Result {
        let device = self.location.device()?;
        ensure(device::reaches(device, owner), Code::InvalidDevice, "the devices are not peers")?;
        match self.flags {
            0 => devices.fetch_and(!(1 << device), SeqCst),
            1 => return Err(Code::NotSupported.because("the stand-in has no read-only memory")),
            3 => devices.fetch_or(1 << device, SeqCst),
            _ => return Err(invalid("unknown access flags")),
        };
        Ok(())
    }
}

/// These calls need no context, but may wait for the current one.
fn may_drain() {
    if let Ok(context) = super::context::current() {
        context.may_drain();
    }
}

fn whole_granules(len: usize) -> Result {
    valid(len > 0 && len.is_multiple_of(GRANULARITY), "the size is no multiple of the granularity")
}

/// The mappings that make up exactly this range.
fn mappings(space: &Space, base: usize, len: usize) -> Result<Vec<Arc<Region>>> {
    let (mut found, mut covered) = (Vec::new(), 0);
    while covered < len {
        let region = space.starting_at(base + covered)?;
        valid(matches!(region.kind, Kind::Mapped(_)), "cuMemMap did not map this")?;
        covered += region.len;
        found.push(region);
    }
    valid(covered == len, "the range ends inside a mapping")?;
    Ok(found)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    out: Out<usize>,
    properties: In<Properties>,
    _: u32,
) -> u32 {
    call("cuMemGetAllocationGranularity", || {
        properties.get()?.device().and_then(|_| out.set(GRANULARITY))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    out: Out<usize>,
    len: usize,
    properties: In<Properties>,
    flags: u64,
) -> u32 {
    call("cuMemCreate", || {
        let properties = properties.get()?;
        whole_granules(len)?;
        valid(flags == 0, "the flags must be 0")?;
        out.set(HANDLES.add(Physical::create(properties.device()?, len)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: usize) -> u32 {
    call("cuMemRelease", || HANDLES.remove(handle).map(drop).map_err(|_| invalid(NO_HANDLE)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    out: Out<usize>,
    len: usize,
    alignment: usize,
    _hint: usize,
    flags: u64,
) -> u32 {
    call("cuMemAddressReserve", || {
        whole_granules(len)?;
        valid(flags == 0 && alignment.count_ones() <= 1, "bad flags or alignment")?;
        let mut space = space();
        let base = space.take(len, alignment.max(GRANULARITY))?;
        space.reservations.insert(base, len);
        out.set(base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(base: usize, len: usize) -> u32 {
    call("cuMemAddressFree", || {
        let mut space = space();
        valid(space.reservation_of(base) == Some((base, len)), "no such reservation")?;
        valid(!space.overlaps(base, len), "memory is still mapped there")?;
        space.reservations.remove(&base);
        space.give_back(base);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(base: usize, len: usize, offset: usize, handle: usize, flags: u64) -> u32 {
    call("cuMemMap", || {
        let memory = HANDLES.get(handle).map_err(|_| invalid(NO_HANDLE))?;
        valid(flags == 0 && base.is_multiple_of(GRANULARITY), "bad flags or alignment")?;
        let whole = offset == 0 && len == memory.identity.len;
        ensure(whole, Code::NotSupported, "only a whole allocation can be mapped")?;
        let mut space = space();
        let reserved = space.reservation_of(base).is_some_and(|(at, size)| base + len <= at + size);
        valid(reserved && !space.overlaps(base, len), "the range is not reserved, or is mapped")?;
        space.place(Some(base), Kind::Mapped(memory), None).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(base: usize, len: usize) -> u32 {
    call("cuMemUnmap", || {
        may_drain();
        let mut space = space();
        mappings(&space, base, len)?.iter().for_each(|region| space.remove(region.base));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(base: usize, len: usize, access: In<Access>, count: usize) -> u32 {
    call("cuMemSetAccess", || {
        may_drain();
        for region in mappings(&space(), base, len)? {
            access.slice(count)?.iter().try_for_each(|a| a.apply(region.device, &region.access))?;
        }
        Ok(())
    })
}
