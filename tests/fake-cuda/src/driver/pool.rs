//! The stream-ordered allocator.

use super::abi::{In, Out, Table, unique_id};
use super::calls::call;
use super::error::{Code, Result, ensure, invalid, valid};
use super::physical::Physical;
use super::space::{Kind, space};
use super::stream::{self, Stream};
use super::vmm::{Access, FILE_DESCRIPTOR, Properties};
use super::{device, ipc};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub struct Pool {
    pub handle: usize,
    pub is_default: bool,
    /// A bit for each device that has access. Peer access between contexts does not count.
    pub access: AtomicU64,
    device: usize,
    origin: Origin,
}

enum Origin {
    Private,
    /// The empty allocation stands for the pool when it is exported.
    Exportable(Arc<Physical>),
    Imported,
}

pub static POOLS: Table<Pool> = Table::new();

fn create(handle: usize, device: usize, origin: Origin) -> Arc<Pool> {
    let (is_default, access) = (handle == default_handle(device), AtomicU64::new(1 << device));
    let pool = Arc::new(Pool { handle, is_default, access, device, origin });
    POOLS.put(handle, pool.clone());
    pool
}

fn default_handle(device: usize) -> usize {
    0x800 + 16 * device
}

fn default_pool(device: usize) -> Arc<Pool> {
    let handle = default_handle(device);
    POOLS.get(handle).unwrap_or_else(|_| create(handle, device, Origin::Private))
}

fn not_capturing(stream: &Stream) -> Result {
    ensure(!stream.is_capturing(), Code::NotSupported, "the stand-in has no graph memory nodes")
}

fn allocate(out: Out<usize>, len: usize, pool: Arc<Pool>, stream: &Stream) -> Result {
    not_capturing(stream)?;
    valid(!matches!(pool.origin, Origin::Imported), "an imported pool cannot allocate")?;
    if len == 0 {
        return out.set(0);
    }
    let handle_types = matches!(pool.origin, Origin::Exportable(_)).into();
    let memory = Physical::create(pool.device, len, handle_types)?;
    out.set(space().place(None, Kind::Pooled(memory, pool), None)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(out: Out<usize>, ordinal: i32) -> u32 {
    call("cuDeviceGetDefaultMemPool", || {
        out.set(default_pool(device::from_ordinal(ordinal)?).handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(out: Out<usize>, ordinal: i32) -> u32 {
    call("cuDeviceGetMemPool", || out.set(default_pool(device::from_ordinal(ordinal)?).handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(out: Out<usize>, properties: In<Properties>) -> u32 {
    call("cuMemPoolCreate", || {
        let device = properties.get()?.device()?;
        let origin = match properties.get()?.handle_types {
            FILE_DESCRIPTOR => Origin::Exportable(Physical::create(device, 0, FILE_DESCRIPTOR)?),
            _ => Origin::Private,
        };
        out.set(create(unique_id(), device, origin).handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(handle: usize) -> u32 {
    call("cuMemPoolDestroy", || {
        valid(!POOLS.get(handle)?.is_default, "a default pool cannot be destroyed")?;
        POOLS.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAccess(handle: usize, access: In<Access>, count: usize) -> u32 {
    call("cuMemPoolSetAccess", || {
        let pool = POOLS.get(handle)?;
        access.slice(count)?.iter().try_for_each(|access| access.apply(pool.device, &pool.access))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<usize>, len: usize, stream: usize) -> u32 {
    call("cuMemAllocAsync", || {
        let stream = stream::for_work(stream)?;
        allocate(out, len, default_pool(stream.context.device), &stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    out: Out<usize>,
    len: usize,
    pool: usize,
    stream: usize,
) -> u32 {
    call("cuMemAllocFromPoolAsync", || {
        allocate(out, len, POOLS.get(pool)?, &*stream::for_work(stream)?)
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
        valid(matches!(region.kind, Kind::Pooled(..) | Kind::Device(_)), "wrong kind of memory")?;
        let id = region.id;
        stream.submit(move |_| {
            let mut space = space();
            valid(space.starting_at(base)?.id == id, "the memory was freed twice")?;
            space.remove(base);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolExportToShareableHandle(
    out: Out<i32>,
    pool: usize,
    kind: u32,
    flags: u64,
) -> u32 {
    call("cuMemPoolExportToShareableHandle", || {
        valid(flags == 0 && kind == FILE_DESCRIPTOR, "bad flags or handle type")?;
        match &POOLS.get(pool)?.origin {
            Origin::Exportable(token) => out.set(token.export()?),
            _ => Err(invalid("the pool was not created with a handle type")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolImportFromShareableHandle(
    out: Out<usize>,
    fd: usize,
    kind: u32,
    flags: u64,
) -> u32 {
    call("cuMemPoolImportFromShareableHandle", || {
        valid(flags == 0 && kind == FILE_DESCRIPTOR, "bad flags or handle type")?;
        let device = Physical::import(std::process::id(), fd as i32)?.identity.device;
        out.set(create(unique_id(), device, Origin::Imported).handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolExportPointer(out: Out<ipc::Handle>, base: usize) -> u32 {
    call("cuMemPoolExportPointer", || match &space().starting_at(base)?.kind {
        Kind::Pooled(memory, _) if memory.handle_types != 0 => {
            out.set(ipc::Handle::new(memory, base))
        }
        _ => Err(invalid("the memory is not from an exportable pool")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolImportPointer(out: Out<usize>, pool: usize, exported: In<[u8; 64]>) -> u32 {
    call("cuMemPoolImportPointer", || {
        let pool = POOLS.get(pool)?;
        valid(matches!(pool.origin, Origin::Imported), "the pool is not imported")?;
        // SAFETY: a handle is 64 bytes of plain integers; the caller's may be unaligned.
        let exported: ipc::Handle = unsafe { std::mem::transmute(*exported.get()?) };
        let memory = exported.open()?;
        out.set(space().place(None, Kind::Pooled(memory, pool), None)?)
    })
}
