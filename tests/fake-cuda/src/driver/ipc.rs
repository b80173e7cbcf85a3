//! Legacy memory IPC.

use super::abi::Out;
use super::calls::call;
use super::capture::refuse_unsafe_call;
use super::error::{Code, Result, ensure, invalid, valid};
use super::physical::{Identity, Physical, TOKEN};
use super::space::{Kind, space};
use super::{context, device};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// The 64 bytes of a `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle {
    identity: Identity,
    /// In the exporter's address space.
    base: usize,
    pid: u32,
    fd: i32,
    unused: [u64; 2],
}

const _: () = assert!(size_of::<Handle>() == 64);

impl Handle {
    fn new(memory: &Physical, base: usize) -> Self {
        let (pid, fd) = (std::process::id(), memory.file.as_raw_fd());
        Self { identity: memory.identity, base, pid, fd, unused: [0; 2] }
    }

    fn open(&self) -> Result<Arc<Physical>> {
        let memory = Physical::import(self.pid, self.fd)?;
        valid(memory.identity == self.identity, "the memory is freed")?;
        Ok(memory)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.base < other.base + other.identity.len && other.base < self.base + self.identity.len
    }
}

pub struct Import {
    pub memory: Arc<Physical>,
    handle: Handle,
    opens: AtomicUsize,
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(out: Out<Handle>, address: usize) -> u32 {
    call("cuIpcGetMemHandle", || {
        context::current()?;
        let region = space().starting_at(address)?;
        let Kind::Device(memory) = &region.kind else {
            return Err(invalid("only memory from cuMemAlloc has an IPC handle"));
        };
        out.set(Handle::new(memory, region.base))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(out: Out<usize>, handle: Handle, flags: u32) -> u32 {
    call("cuIpcOpenMemHandle", || {
        let context = context::current()?;
        refuse_unsafe_call()?;
        valid(flags == 1, "the flags must be LAZY_ENABLE_PEER_ACCESS")?;
        let exporter = handle.identity.process;
        ensure(exporter != *TOKEN, Code::InvalidContext, "the handle is this process's own")?;
        let reachable = device::reaches(context.device, handle.identity.device);
        ensure(reachable, Code::PeerAccessUnsupported, "the devices are not peers")?;
        context.may_drain();

        let mut space = space();
        for region in space.regions() {
            let (Kind::Imported(import), Some(owner)) = (&region.kind, &region.context) else {
                continue;
            };
            if import.handle.identity.process != exporter || owner.device != context.device {
                continue;
            }
            let why = "another context on this device has opened that process's memory";
            ensure(owner.id == context.id, Code::InvalidContext, why)?;
            if import.handle.identity == handle.identity {
                import.opens.fetch_add(1, SeqCst);
                return out.set(region.base);
            }
            let why = "an older allocation at the same addresses is still open";
            ensure(!import.handle.overlaps(&handle), Code::AlreadyMapped, why)?;
        }
        let import = Import { memory: handle.open()?, handle, opens: 1.into() };
        out.set(space.place(None, Kind::Imported(import), Some(context))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(base: usize) -> u32 {
    call("cuIpcCloseMemHandle", || {
        let context = context::current()?;
        refuse_unsafe_call()?;
        context.may_drain();
        let mut space = space();
        let region = space.starting_at(base)?;
        let Kind::Imported(import) = &region.kind else { return Err(invalid("it is no import")) };
        ensure(
            region.is_accessible_to(&context),
            Code::InvalidContext,
            "another context opened it",
        )?;
        if import.opens.fetch_sub(1, SeqCst) == 1 {
            space.remove(base);
        }
        Ok(())
    })
}
