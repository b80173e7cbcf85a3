//! Streams, and the legacy stream's implicit ordering with the blocking ones.

use super::abi::{Out, Table, this_thread, unique_id};
use super::calls::{IN_HOST_FUNCTION, call, injected, tally};
use super::capture::{Position, refuse_unsafe_call};
use super::context::{self, Context};
use super::error::{Code, Error, Result, ensure, invalid, valid};
use super::queue::{Gpu, Mark, Queue, Work};
use super::settings::mode;
use crate::Mode;
use std::sync::{Arc, Mutex, Weak};

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Legacy,
    PerThread(i32),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub id: usize,
    pub context: Arc<Context>,
    pub capture: Mutex<Option<Position>>,
    role: Role,
    queue: Arc<Queue>,
    last: Mutex<Mark>,
}

pub static STREAMS: Table<Stream> = Table::new();

pub fn of_context(context: &Context) -> Vec<Arc<Stream>> {
    STREAMS.all().into_iter().filter(|stream| stream.context.id == context.id).collect()
}

fn create(context: Arc<Context>, role: Role) -> Arc<Stream> {
    let mut queues = context.queues.lock().unwrap();
    queues.retain(|queue| queue.strong_count() > 0);
    let shared = queues.iter().find_map(Weak::upgrade).filter(|_| mode(Mode::OneQueue));
    let queue = shared.unwrap_or_else(|| Queue::new(context.clone()));
    queues.push(Arc::downgrade(&queue));
    drop(queues);
    let (id, last) = (unique_id(), queue.start().into());
    let stream = Arc::new(Stream { id, context, capture: None.into(), role, queue, last });
    STREAMS.put(id, stream.clone());
    stream
}

pub fn find(handle: usize) -> Result<Arc<Stream>> {
    static FIRST_USE: Mutex<()> = Mutex::new(());
    let role = match handle {
        0 | 1 => Role::Legacy,
        2 => Role::PerThread(this_thread()),
        _ => return STREAMS.get(handle).and_then(|s| s.context.healthy().map(|()| s)),
    };
    let context = context::current()?;
    let _once = FIRST_USE.lock().unwrap();
    let known = of_context(&context).into_iter().find(|stream| stream.role == role);
    Ok(known.unwrap_or_else(|| create(context, role)))
}

/// As [`find`], for calls that queue work: they need a current context.
pub fn for_work(handle: usize) -> Result<Arc<Stream>> {
    context::current()?;
    find(handle)
}

impl Stream {
    pub fn is_legacy(&self) -> bool {
        self.role == Role::Legacy
    }

    pub fn is_created(&self) -> bool {
        matches!(self.role, Role::Blocking | Role::NonBlocking)
    }

    /// The streams whose earlier work this one waits for without being asked.
    pub fn implicit_dependencies(&self) -> Vec<Arc<Stream>> {
        if self.role == Role::NonBlocking {
            return Vec::new();
        }
        let mut streams = of_context(&self.context);
        streams.retain(|s| s.role != Role::NonBlocking && s.is_legacy() != self.is_legacy());
        streams
    }

    pub fn last(&self) -> Mark {
        self.last.lock().unwrap().clone()
    }

    /// The points that must be reached before work submitted now may start, apart from our own.
    fn implicit_marks(&self) -> Result<Vec<Mark>> {
        let streams = self.implicit_dependencies();
        if streams.iter().any(|stream| stream.refuse_in_capture().is_err()) {
            return Err(Code::StreamCaptureImplicit.because("a blocking stream is capturing"));
        }
        Ok(streams.iter().map(|stream| stream.last()).filter(|mark| !mark.is_reached()).collect())
    }

    /// Queues the work, or adds it to the graph that is being captured.
    pub fn submit(&self, work: impl Fn(&mut Gpu) -> Result + Send + Sync + 'static) -> Result {
        tally("submissions");
        let mut work: Work = Arc::new(work);
        if let Err(Error { code, why }) = injected("gpu") {
            work = Arc::new(move |_| Err(Error { code, why }));
        }
        if let Some(position) = &mut *self.capture.lock().unwrap() {
            return position.add(work);
        }
        let _shared = self.context.driver_lock.read().unwrap();
        let earlier = self.implicit_marks()?;
        let mut last = self.last.lock().unwrap();
        *last = self.queue.push(Arc::new(move |gpu| {
            earlier.iter().for_each(Mark::wait);
            work(gpu)
        }));
        Ok(())
    }

    fn outstanding(&self) -> Result<Vec<Mark>> {
        self.refuse_in_capture()?;
        let mut marks = if self.is_legacy() { self.implicit_marks()? } else { Vec::new() };
        marks.push(self.last());
        Ok(marks)
    }

    pub fn synchronize(&self) -> Result {
        self.outstanding()?.iter().for_each(Mark::wait);
        self.context.healthy()
    }
}

/// Lets the stream's thread run, since callers poll and cores may be few.
pub fn ready(is_ready: bool, context: &Context) -> Result {
    if !is_ready {
        std::thread::yield_now();
    }
    context.healthy()?;
    ensure(is_ready, Code::NotReady, "work is outstanding")
}

fn create_with_flags(out: Out<usize>, flags: u32) -> Result {
    valid(flags <= 1, "unknown flags")?;
    let role = if flags == 1 { Role::NonBlocking } else { Role::Blocking };
    out.set(create(context::current()?, role).id)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<usize>, flags: u32) -> u32 {
    call("cuStreamCreate", || create_with_flags(out, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(out: Out<usize>, flags: u32, _priority: i32) -> u32 {
    call("cuStreamCreateWithPriority", || create_with_flags(out, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(handle: usize) -> u32 {
    call("cuStreamDestroy", || STREAMS.remove(handle)?.context.healthy())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(handle: usize, out: Out<usize>) -> u32 {
    call("cuStreamGetCtx", || {
        let stream = find(handle)?;
        stream.refuse_in_capture()?;
        out.set(stream.context.handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(handle: usize, out: Out<usize>) -> u32 {
    call("cuStreamGetId", || out.set(find(handle)?.id))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetFlags(handle: usize, out: Out<u32>) -> u32 {
    call("cuStreamGetFlags", || out.set((find(handle)?.role == Role::NonBlocking).into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(handle: usize) -> u32 {
    call("cuStreamQuery", || {
        let stream = find(handle)?;
        refuse_unsafe_call()?;
        ready(stream.outstanding()?.iter().all(Mark::is_reached), &stream.context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(handle: usize) -> u32 {
    call("cuStreamSynchronize", || refuse_unsafe_call().and_then(|()| find(handle)?.synchronize()))
}

pub type HostFunction = extern "C" fn(usize);

pub fn run_host_function(function: HostFunction, argument: usize) {
    IN_HOST_FUNCTION.set(true);
    function(argument);
    IN_HOST_FUNCTION.set(false);
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    handle: usize,
    function: Option<HostFunction>,
    argument: usize,
) -> u32 {
    call("cuLaunchHostFunc", || {
        let function = function.ok_or(invalid("the function is NULL"))?;
        for_work(handle)?.submit(move |_| {
            run_host_function(function, argument);
            Ok(())
        })
    })
}
