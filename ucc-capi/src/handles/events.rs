//! Execution engines: posts that wait for an event, or that are ordered on a CUDA stream.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};
use ucc::raw::RawStream;
use ucc::{Error, ErrorKind, Result};

use super::context::Context;
use super::request::Started;
use super::team::Team;
use crate::abi::*;
use crate::status::{behind, guard, hand_out, invalid, required, take_back, unsupported};

struct ExecutionEngine {
    context: &'static Context,
    /// `None` for a CPU thread.
    stream: Option<RawStream>,
    queues: Mutex<Queues>,
    has_news: Condvar,
}

#[derive(Default)]
struct Queues {
    /// Requests that each wait for an event.
    waiting: VecDeque<Started>,
    /// Events that came while no request waited.
    early_events: usize,
    /// The requests whose posts the client has not been told of.
    posted: VecDeque<ucc_coll_req_h>,
}

impl ExecutionEngine {
    fn announce(&self, request: ucc_coll_req_h) {
        self.queues.lock().posted.push_back(request);
        self.has_news.notify_one();
    }

    /// Adds a request or an event, and posts the oldest request if there is now one of each.
    fn pair(&self, add: impl FnOnce(&mut Queues)) {
        let mut queues = self.queues.lock();
        add(&mut queues);
        if queues.early_events > 0
            && let Some(request) = queues.waiting.pop_front()
        {
            queues.early_events -= 1;
            drop(queues);
            self.announce(request.handle());
            request.post_deferred();
        }
    }
}

fn post_event(req: ucc_coll_req_h) -> ucc_ev_t {
    let ev_context = std::ptr::null_mut();
    ucc_ev_t { ev_type: UCC_EVENT_COLLECTIVE_POST, ev_context, ev_context_size: 0, req }
}

/// # Safety
/// The C contract.
unsafe fn check_trigger(event: *const ucc_ev_t) -> Result<()> {
    // SAFETY: the caller's contract.
    match unsafe { (*required(event, "event")?.as_ptr()).ev_type } {
        UCC_EVENT_COMPUTE_COMPLETE => Ok(()),
        other => {
            Err(unsupported(format!("only UCC_EVENT_COMPUTE_COMPLETE is a trigger, not {other}")))
        }
    }
}

/// Makes an execution engine for a team's requests. A CUDA stream must outlive its engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_create(
    team: ucc_team_h,
    params: *const ucc_ee_params_t,
    ee: *mut ucc_ee_h,
) -> ucc_status_t {
    guard("ucc_ee_create", || {
        let handle = required(ee, "ee")?;
        required(params, "params")?;
        // SAFETY: the C contract.
        let (team, kind) = unsafe { (behind::<Team>(team, "team")?, (*params).ee_type) };
        team.ready()?;
        let stream = match kind {
            UCC_EE_CPU_THREAD => None,
            UCC_EE_CUDA_STREAM => {
                // SAFETY: the C contract.
                Some(RawStream(unsafe { (*params).ee_context }.expose_provenance()))
            }
            UCC_EE_ROCM_STREAM => return Err(unsupported("ROCm streams are not supported")),
            _ => return Err(invalid(format!("{kind} is no type of execution engine"))),
        };
        let (queues, has_news) = Default::default();
        let engine = ExecutionEngine { context: team.context, stream, queues, has_news };
        // SAFETY: the C contract.
        Ok(unsafe { hand_out(engine, handle) })
    })
}

/// Posts event's req in the engine's order; its ev_type is UCC_EVENT_COMPUTE_COMPLETE. A CUDA stream
/// runs the collective after its earlier work and before its later work. On a CPU thread, it waits
/// for one ucc_ee_set_event. The engine reports the post as an event: on a stream, before this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_triggered_post(
    ee: ucc_ee_h,
    event: *mut ucc_ev_t,
) -> ucc_status_t {
    const NAME: &str = "ucc_collective_triggered_post";
    guard(NAME, || {
        // SAFETY: the C contract.
        let engine = unsafe { check_trigger(event).and(behind::<ExecutionEngine>(ee, "ee")) }?;
        engine.context.raw()?;
        // SAFETY: the C contract; the event is not null.
        let request = unsafe { Started::new((*event).req) }?;
        if engine.stream.is_some() {
            let handle = request.handle();
            let status = request.post(NAME, engine.stream);
            if status == UCC_OK {
                engine.announce(handle);
            }
            return Ok(status);
        }
        engine.pair(|queues| queues.waiting.push_back(request));
        Ok(UCC_OK)
    })
}

/// Gives a CPU thread's engine a UCC_EVENT_COMPUTE_COMPLETE, which posts the request that has
/// waited longest, or else the next to come. The event stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_set_event(ee: ucc_ee_h, event: *mut ucc_ev_t) -> ucc_status_t {
    guard("ucc_ee_set_event", || {
        // SAFETY: the C contract.
        let engine = unsafe { check_trigger(event).and(behind::<ExecutionEngine>(ee, "ee")) }?;
        if engine.stream.is_some() {
            return Err(invalid(
                "a CUDA stream's engine takes no events: the stream orders its work",
            ));
        }
        engine.pair(|queues| queues.early_events += 1);
        Ok(UCC_OK)
    })
}

/// Takes the engine's oldest event, or returns UCC_ERR_NOT_FOUND. ucc_ee_ack_event frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_get_event(ee: ucc_ee_h, event: *mut *mut ucc_ev_t) -> ucc_status_t {
    guard("ucc_ee_get_event", || {
        let handle = required(event, "event")?;
        // SAFETY: the C contract.
        let posted =
            unsafe { behind::<ExecutionEngine>(ee, "ee") }?.queues.lock().posted.pop_front();
        // SAFETY: the C contract.
        Ok(posted.map_or(UCC_ERR_NOT_FOUND, |req| unsafe { hand_out(post_event(req), handle) }))
    })
}

/// Frees an event that ucc_ee_get_event gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_ack_event(ee: ucc_ee_h, event: *mut ucc_ev_t) -> ucc_status_t {
    guard("ucc_ee_ack_event", || {
        required(ee, "ee")?;
        // SAFETY: the C contract.
        unsafe { take_back(required(event, "event")?.as_ptr()) };
        Ok(UCC_OK)
    })
}

/// Waits for the engine's oldest event, and moves it into event. It needs no acknowledgement.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_wait(ee: ucc_ee_h, event: *mut ucc_ev_t) -> ucc_status_t {
    guard("ucc_ee_wait", || {
        let place = required(event, "event")?;
        // SAFETY: the C contract.
        let engine: &ExecutionEngine = unsafe { behind(ee, "ee") }?;
        engine.context.raw()?;
        let mut queues = engine.queues.lock();
        let request = loop {
            match queues.posted.pop_front() {
                Some(request) => break request,
                None => engine.has_news.wait(&mut queues),
            }
        };
        // SAFETY: the C contract.
        unsafe { place.write(post_event(request)) };
        Ok(UCC_OK)
    })
}

/// Frees an execution engine. Requests that still wait for an event end with an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_ee_destroy(ee: ucc_ee_h) -> ucc_status_t {
    guard("ucc_ee_destroy", || {
        // SAFETY: the C contract; `ucc_ee_create` made the box.
        let engine =
            unsafe { Box::from_raw(required(ee, "ee")?.cast::<ExecutionEngine>().as_ptr()) };
        for request in engine.queues.into_inner().waiting {
            let message = "its execution engine was destroyed before the event came";
            request.complete(Err(Error::new(ErrorKind::Aborted, message)));
        }
        Ok(UCC_OK)
    })
}
