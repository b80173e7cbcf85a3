//! Stream capture, and the calls that it forbids.

use super::abi::{Out, this_thread};
use super::calls::call;
use super::error::{Code, Error, Result, ensure, valid};
use super::graph::{GRAPHS, Graph};
use super::queue::Work;
use super::stream::{self, STREAMS, Stream};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

pub struct Capture {
    graph: usize,
    origin: usize,
    thread: i32,
    mode: u32,
    /// Also once it has ended.
    invalid: AtomicBool,
}

/// Where a stream or an event stands in a capture.
#[derive(Clone)]
pub struct Position {
    pub capture: Arc<Capture>,
    /// The nodes that come before it.
    after: BTreeSet<usize>,
    /// Enough of them that the others come before these.
    latest: BTreeSet<usize>,
}

impl Capture {
    pub fn invalidate(&self, code: Code, why: &'static str) -> Error {
        self.invalid.store(true, SeqCst);
        code.because(why)
    }

    pub fn check(&self) -> Result {
        ensure(!self.invalid.load(SeqCst), Code::StreamCaptureInvalidated, "the capture is over")
    }
}

impl Position {
    pub fn add(&mut self, work: Work) -> Result {
        self.capture.check()?;
        let node = GRAPHS.get(self.capture.graph)?.add(work, std::mem::take(&mut self.latest));
        self.after.insert(node);
        self.latest.insert(node);
        Ok(())
    }
}

impl Stream {
    pub fn position(&self) -> Option<Position> {
        self.capture.lock().unwrap().clone()
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.lock().unwrap().is_some()
    }

    pub fn refuse_in_capture(&self) -> Result {
        let Some(Position { capture, .. }) = self.position() else { return Ok(()) };
        Err(capture.invalidate(Code::StreamCaptureUnsupported, "the stream is capturing"))
    }

    /// Waits for a captured event, which draws the stream into that capture.
    pub fn join(&self, event: Position) -> Result {
        event.capture.check()?;
        if self.is_legacy() {
            return Err(event.capture.invalidate(Code::StreamCaptureImplicit, "the legacy stream"));
        }
        let mut position = self.capture.lock().unwrap();
        let position = position.get_or_insert_with(|| event.clone());
        if !Arc::ptr_eq(&position.capture, &event.capture) {
            return Err(position.capture.invalidate(Code::StreamCaptureMerge, "two captures"));
        }
        position.after.extend(event.after);
        position.latest.extend(event.latest);
        Ok(())
    }
}

/// For calls such as `cuMemAlloc`, which a graph would not repeat.
pub fn refuse_unsafe_call() -> Result {
    let thread_mode = THREAD_MODE.get();
    for Position { capture, .. } in STREAMS.all().iter().filter_map(|stream| stream.position()) {
        let forbidden = match capture.thread == this_thread() {
            true => thread_mode != RELAXED && capture.mode != RELAXED,
            false => thread_mode == GLOBAL && capture.mode == GLOBAL,
        };
        if forbidden {
            return Err(
                capture.invalidate(Code::StreamCaptureUnsupported, "a capture is under way")
            );
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> u32 {
    call("cuThreadExchangeStreamCaptureMode", || {
        let mode =
            mode.filter(|mode| **mode <= RELAXED).ok_or(Code::InvalidValue.because("bad mode"))?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(handle: usize, mode: u32) -> u32 {
    call("cuStreamBeginCapture", || {
        let stream = stream::for_work(handle)?;
        valid(mode <= RELAXED, "no such mode")?;
        ensure(!stream.is_legacy(), Code::StreamCaptureUnsupported, "it is the legacy stream")?;
        ensure(!stream.is_capturing(), Code::IllegalState, "it is capturing already")?;
        let (graph, thread) = (GRAPHS.add(Graph::default()), this_thread());
        let capture = Capture { graph, origin: stream.id, thread, mode, invalid: false.into() };
        let (after, latest) = Default::default();
        let position = Position { capture: capture.into(), after, latest };
        *stream.capture.lock().unwrap() = Some(position);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(handle: usize, out: Out<usize>) -> u32 {
    call("cuStreamEndCapture", || {
        let stream = stream::find(handle)?;
        out.set_optional(0);
        let position =
            stream.position().ok_or(Code::IllegalState.because("it is not capturing"))?;
        let capture = &position.capture;
        ensure(capture.origin == stream.id, Code::StreamCaptureUnmatched, "it began elsewhere")?;
        let may_end = capture.mode == RELAXED || capture.thread == this_thread();
        ensure(may_end, Code::StreamCaptureWrongThread, "another thread began it")?;
        for stream in STREAMS.all() {
            stream.capture.lock().unwrap().take_if(|other| Arc::ptr_eq(&other.capture, capture));
        }
        let graph = GRAPHS.remove(capture.graph)?;
        capture.check()?;
        capture.invalid.store(true, SeqCst);
        let joined = position.after.len() == graph.node_count();
        ensure(joined, Code::StreamCaptureUnjoined, "a forked stream has not joined")?;
        out.set(capture.graph)?;
        GRAPHS.put(capture.graph, graph);
        Ok(())
    })
}

/// The `CUstreamCaptureStatus`, and the graph if it is active.
fn status(handle: usize) -> Result<(u32, Option<usize>)> {
    let stream = stream::find(handle)?;
    let blocked = stream.implicit_dependencies().iter().any(|other| other.is_capturing());
    ensure(!blocked, Code::StreamCaptureImplicit, "a blocking stream is capturing")?;
    Ok(match stream.position() {
        None => (0, None),
        Some(position) if position.capture.check().is_ok() => (1, Some(position.capture.graph)),
        Some(_) => (2, None),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(handle: usize, out: Out<u32>) -> u32 {
    call("cuStreamIsCapturing", || out.set(status(handle)?.0))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    handle: usize,
    out: Out<u32>,
    id: Out<usize>,
    graph: Out<usize>,
    nodes: Out<usize>,
    node_count: Out<usize>,
) -> u32 {
    call("cuStreamGetCaptureInfo", || {
        let (status, active) = status(handle)?;
        if let Some(active) = active {
            id.set_optional(active);
            graph.set_optional(active);
            // Nodes have no handles here.
            nodes.set_optional(0);
            node_count.set_optional(0);
        }
        out.set(status)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v3(
    handle: usize,
    out: Out<u32>,
    id: Out<usize>,
    graph: Out<usize>,
    nodes: Out<usize>,
    edges: Out<usize>,
    node_count: Out<usize>,
) -> u32 {
    edges.set_optional(0);
    cuStreamGetCaptureInfo_v2(handle, out, id, graph, nodes, node_count)
}
