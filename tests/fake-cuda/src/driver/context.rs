//! Contexts, the thread's stack of them, and peer access.

use super::abi::{Out, Table, unique_id};
use super::calls::{call, tally};
use super::error::{Code, Error, Result, ensure, valid};
use super::queue::{Mark, Queue};
use super::settings::mode;
use super::space::space;
use super::{capture, device, event, kernel, stream};
use crate::Mode;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock, Weak};

pub struct Context {
    pub handle: usize,
    /// Unlike the handle of a primary context, it changes when the context is made anew.
    pub id: usize,
    pub device: usize,
    pub peers: Mutex<BTreeSet<usize>>,
    /// Also those of destroyed streams, whose work still runs.
    pub queues: Mutex<Vec<Weak<Queue>>>,
    /// Submissions share it; a draining call takes it in [`Mode::DriverLock`].
    pub driver_lock: RwLock<()>,
    fault: AtomicU32,
}

static CONTEXTS: Table<Context> = Table::new();
/// The references to each device's primary context.
static PRIMARY: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    // Never dropped, because other thread-local destructors may still call the driver.
    static STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn stack<T>(change: impl FnOnce(&mut Vec<usize>) -> T) -> T {
    STACK.with(|stack| change(&mut stack.borrow_mut()))
}

fn primary_handle(device: usize) -> usize {
    0x100 + 16 * device
}

fn find(handle: usize) -> Result<Arc<Context>> {
    CONTEXTS.get(handle).map_err(|_| Code::InvalidContext.because("no such context"))
}

/// The thread's context, even if it has faulted.
fn top() -> Result<Arc<Context>> {
    let handle = stack(|stack| stack.last().copied());
    let handle =
        handle.ok_or(Code::InvalidContext.because("this thread has no current context"))?;
    find(handle).map_err(|_| Code::ContextIsDestroyed.because("the current context is destroyed"))
}

pub fn current() -> Result<Arc<Context>> {
    let context = top()?;
    context.healthy()?;
    Ok(context)
}

impl Context {
    fn create(handle: usize, device: usize) {
        tally("contexts");
        let (peers, queues, driver_lock, fault) = Default::default();
        let context = Self { handle, id: unique_id(), device, peers, queues, driver_lock, fault };
        CONTEXTS.put(handle, Arc::new(context));
    }

    pub fn healthy(&self) -> Result {
        match self.fault.load(SeqCst) {
            0 => Ok(()),
            code => Err(Error { code, why: "the context has faulted" }),
        }
    }

    /// From now on the context runs nothing, and every call on it fails.
    pub fn fail(&self, error: Error) {
        if self.fault.compare_exchange(0, error.code, SeqCst, SeqCst).is_ok() {
            let pid = std::process::id();
            eprintln!("stand-in CUDA driver [{pid}]: GPU fault {}: {}", error.code, error.why);
        }
    }

    fn drain(&self) {
        let queues = self.queues.lock().unwrap().clone();
        let ends: Vec<Mark> = queues.iter().filter_map(Weak::upgrade).map(|q| q.end()).collect();
        ends.iter().for_each(Mark::wait);
    }

    /// For the calls that a real driver may hold until the device is idle.
    pub fn may_drain(&self) {
        let lock = mode(Mode::DriverLock).then(|| self.driver_lock.write().unwrap());
        if lock.is_some() || mode(Mode::Draining) {
            self.drain();
        }
    }

    fn destroy(&self) -> Result {
        self.drain();
        CONTEXTS.remove(self.handle)?;
        stream::STREAMS.retain(|stream| stream.context.id != self.id);
        event::EVENTS.retain(|event| event.context.id != self.id);
        kernel::MODULES.retain(|module| module.context.id != self.id);
        space().remove_all_of(self);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<usize>, ordinal: i32) -> u32 {
    call("cuDevicePrimaryCtxRetain", || {
        let device = device::from_ordinal(ordinal)?;
        let mut references = PRIMARY.lock().unwrap();
        if find(primary_handle(device)).is_err() {
            Context::create(primary_handle(device), device);
        }
        *references.entry(device).or_default() += 1;
        out.set(primary_handle(device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> u32 {
    call("cuDevicePrimaryCtxRelease", || {
        let device = device::from_ordinal(ordinal)?;
        let mut references = PRIMARY.lock().unwrap();
        let references = references.entry(device).or_default();
        ensure(*references > 0, Code::InvalidContext, "released more often than retained")?;
        *references -= 1;
        if *references == 0 { find(primary_handle(device))?.destroy() } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) -> u32 {
    call("cuDevicePrimaryCtxGetState", || {
        active.set(find(primary_handle(device::from_ordinal(ordinal)?)).is_ok().into())?;
        flags.set(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(out: Out<usize>, _flags: u32, ordinal: i32) -> u32 {
    call("cuCtxCreate", || {
        let handle = unique_id();
        Context::create(handle, device::from_ordinal(ordinal)?);
        stack(|stack| stack.push(handle));
        out.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(handle: usize) -> u32 {
    call("cuCtxDestroy", || {
        let context = find(handle)?;
        let is_primary = handle == primary_handle(context.device);
        ensure(!is_primary, Code::InvalidContext, "a primary context is released, not destroyed")?;
        stack(|stack| stack.pop_if(|top| *top == handle));
        context.destroy()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: usize) -> u32 {
    call("cuCtxPushCurrent", || find(handle).map(|_| stack(|stack| stack.push(handle))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Out<usize>) -> u32 {
    call("cuCtxPopCurrent", || {
        out.set_optional(
            stack(Vec::pop).ok_or(Code::InvalidContext.because("the stack is empty"))?,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: usize) -> u32 {
    call("cuCtxSetCurrent", || {
        let next = if handle == 0 { None } else { Some(find(handle)?.handle) };
        stack(Vec::pop);
        stack(|stack| stack.extend(next));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<usize>) -> u32 {
    call("cuCtxGetCurrent", || out.set(stack(|stack| stack.last().copied().unwrap_or(0))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<i32>) -> u32 {
    call("cuCtxGetDevice", || out.set(device::ordinal(top()?.device)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(handle: usize, out: Out<usize>) -> u32 {
    call("cuCtxGetId", || out.set(if handle == 0 { top() } else { find(handle) }?.id))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> u32 {
    call("cuCtxGetStreamPriorityRange", || {
        current()?;
        least.set_optional(0);
        greatest.set_optional(-5);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    call("cuCtxSynchronize", || {
        let context = current()?;
        stream::of_context(&context).iter().try_for_each(|stream| stream.refuse_in_capture())?;
        context.drain();
        context.healthy()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: usize, flags: u32) -> u32 {
    call("cuCtxEnablePeerAccess", || {
        let (context, peer) = (current()?, find(peer)?);
        valid(flags == 0, "the flags must be 0")?;
        ensure(peer.id != context.id, Code::InvalidContext, "the peer is the current context")?;
        capture::refuse_unsafe_call()?;
        let possible = device::are_peers(context.device, peer.device);
        ensure(possible, Code::PeerAccessUnsupported, "the devices are not peers")?;
        let is_new = context.peers.lock().unwrap().insert(peer.id);
        ensure(is_new, Code::PeerAccessAlreadyEnabled, "it is enabled already")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: usize) -> u32 {
    call("cuCtxDisablePeerAccess", || {
        let was_enabled = current()?.peers.lock().unwrap().remove(&find(peer)?.id);
        ensure(was_enabled, Code::PeerAccessNotEnabled, "it is not enabled")
    })
}
