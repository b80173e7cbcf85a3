//! Stream-ordered post: the whole plan goes on the caller's stream at once.
//!
//! The ranks first settle each message ([`rendezvous`]). That gives a [`script`], which a persistent
//! request enqueues again with no further word to its peers. The engine watches it as a [`program`].
//!
//! A message that is read in place has one word of shared host memory. Its sender's stream writes
//! `FULL` and later waits for `EMPTY`; its receiver's waits for `FULL`, reads, and writes `EMPTY`.
//! The values never change, so a graph can replay them. For anything else the stream asks the host
//! to do a chore, and waits for it.
//!
//! The driver is called here without the engine's lock, since it can block behind a stream that
//! waits for a chore. No wait is enqueued whose release needs a later driver call of this process.

mod compile;
mod program;
mod rendezvous;
mod script;
mod server;

use std::sync::Arc;

use ucc_plan::Area;

pub(super) use program::{Program, holds_any_stream};
pub(super) use rendezvous::Tally;

use super::pieces::Pieces;
use super::station::Fleet;
use super::steps::{Operand, Steps};
use super::supplies::Supplies;
use super::work::Arithmetic;
use crate::device::{Flow, RawStream, Target};
use crate::engine::numbering::TRANSFER_CALL;
use crate::engine::{Engine, OperationId};
use crate::roster::Roster;
use crate::{Context, Error, ErrorKind, Reducer, Result};
use rendezvous::Rendezvous;
use script::Script;

/// A call with all its rounds written out, in the order of the stream.
struct Outline {
    rounds: Vec<Steps>,
    roster: Arc<Roster>,
    team_id: u64,
    flow: Flow,
    reducer: Option<Reducer>,
    pieces: Pieces,
    /// Whether any round may wait for its receivers before it has staged all its pieces.
    is_in_lockstep: bool,
    /// An address in each of the caller's allocations, with the allocation's id.
    buffers: Vec<(usize, u64)>,
}

/// Enqueues an operation. After `Ok`, it ends through `finish`, unless it was only captured.
///
/// # Safety
/// The stream is live.
pub(crate) unsafe fn post_on(context: &Context, id: OperationId, stream: RawStream) -> Result<()> {
    let shared = context.shared();
    let fleet = shared.lock().devices.fleet()?;
    // SAFETY: the caller's contract.
    let target =
        unsafe { fleet.driver.target(stream) }.map_err(|cause| refuse(context, id, cause))?;
    let served = fleet.clone();
    context.start_stream_thread(move |shared| server::serve_streams(shared, &served.lender))?;
    if target.capturing {
        // The graph gets an operation of its own, which outlives the request.
        let twin = shared.lock().twin_of(id)?;
        let script =
            prepare(context, twin, fleet, &target).inspect_err(|_| shared.lock().release(twin))?;
        let graph = Arc::new(());
        let staging = script.supplies.staging;
        {
            let mut engine = shared.lock();
            engine.note_staging(id, staging);
            engine.install(twin, Program::captured(script.clone(), graph.clone()));
        }
        // SAFETY: the caller's contract.
        unsafe { script.supplies.station.device.tie_to_graph(&target, graph) };
        // SAFETY: as above.
        return unsafe { enqueue(context, twin, &script, &target, 1) };
    }

    let script = match settled_script(context, id, &fleet, &target)? {
        Some(script) => script,
        None => {
            let script = prepare(context, id, fleet, &target)?;
            let mut engine = shared.lock();
            engine.note_staging(id, script.supplies.staging);
            engine.install(id, Program::eager(script.clone()));
            script
        }
    };
    let run = shared.lock().start_program(id, &target)?;
    // SAFETY: the caller's contract.
    unsafe { enqueue(context, id, &script, &target, run) }
}

fn refuse(context: &Context, id: OperationId, cause: Error) -> Error {
    let mut engine = context.shared().lock();
    let slot = engine.team_of(id);
    engine.refuse(slot, cause)
}

/// The script of an earlier start, if the peers are sure to use theirs again.
fn settled_script(
    context: &Context,
    id: OperationId,
    fleet: &Fleet,
    target: &Target,
) -> Result<Option<Arc<Script>>> {
    let invalid = |message| Err(Error::new(ErrorKind::InvalidArgument, message));
    let mut engine = context.shared().lock();
    let operation = engine.operation_mut(id);
    // A send may meet another receive each time.
    let (is_running, is_collective) = (operation.is_running(), operation.job.call != TRANSFER_CALL);
    let program = operation.device_state().program.as_ref();
    if is_running && !program.is_some_and(Program::is_on_stream) {
        return invalid("the request is still running");
    }
    let follows = is_collective && program.is_some_and(|program| program.is_followed_on(target));
    let script = program.map(Program::script).filter(|_| is_collective);
    if is_running && !follows {
        // The words of a script serve one run at a time, and only one stream can see to that.
        crate::request::wait(context, &mut engine, id)?;
    }
    drop(engine);
    let Some(script) = script else { return Ok(None) };
    if script.supplies.station.id != target.device {
        return invalid("the request was first posted on a stream of another GPU");
    }
    for &(address, allocation) in &script.buffers {
        let now = fleet.driver.locate(address).map_err(|cause| refuse(context, id, cause))?;
        if now.is_none_or(|now| now.id != allocation) {
            return invalid(
                "a buffer has been freed since the request was first posted on a stream",
            );
        }
    }
    Ok(Some(script))
}

/// Meets the peers and writes the script. The operation runs only meanwhile.
fn prepare(
    context: &Context,
    id: OperationId,
    fleet: Arc<Fleet>,
    target: &Target,
) -> Result<Arc<Script>> {
    let shared = context.shared();
    // The peers are on their way to the rendezvous, and must hear if this rank cannot come.
    let fail = |cause| shared.lock().device_failure(id, &cause);
    let station = fleet.station(target.device).map_err(fail)?;
    let engine = shared.lock();
    // Earlier calls on streams end by themselves, unless a peer first waits for a plain post here.
    let may_block = engine.devices.plain.is_empty() || !holds_any_stream();
    let scratch_bytes = engine.operation(id).job.planned.plan.scratch_bytes;
    drop(engine);
    let mut supplies = Supplies::new(fleet, station, may_block);
    let scratch = supplies.lend_scratch(scratch_bytes).map_err(fail)?;
    let mut outline = shared.lock().outline(id, scratch, &supplies.fleet);
    outline.check_buffers(&mut supplies).map_err(|cause| refuse(context, id, cause))?;

    let mut rendezvous = Rendezvous::open(context, id, target.capturing)?;
    if target.capturing && rendezvous.finds_shared_context(&outline.roster, target.device)? {
        rendezvous.close()?;
        return Err(rendezvous::capture_refusal());
    }
    let script = compile::script(outline, supplies, &mut rendezvous, target);
    let script = script.map_err(|error| rendezvous.fail(&error))?;
    rendezvous.close()?;
    Ok(Arc::new(script))
}

/// # Safety
/// The stream is live.
unsafe fn enqueue(
    context: &Context,
    id: OperationId,
    script: &Script,
    target: &Target,
    run: u32,
) -> Result<()> {
    context.wake_stream_thread();
    // SAFETY: the caller's contract. The engine holds the script until the stream is through it.
    let Err(cause) = (unsafe { script.enqueue(context, target, run) }) else { return Ok(()) };
    // SAFETY: as above.
    let can_end = unsafe { script.enqueue_end(target, run, &[]) }.is_ok();
    let mut engine = context.shared().lock();
    let error = engine.device_failure(id, &cause);
    if let Some(program) = &mut engine.operation_mut(id).device_state().program {
        program.is_dead |= !can_end;
    }
    // A run that has begun reports its error when the stream has let go of the buffers.
    if target.capturing { Err(error) } else { Ok(()) }
}

impl Engine {
    fn outline(&mut self, id: OperationId, scratch: *mut u8, fleet: &Fleet) -> Outline {
        let roster = self.team(self.team_of(id)).roster.clone();
        let operation = self.operation_mut(id);
        let (flow, job) = (fleet.flow_of(operation), &mut operation.job);
        let host_scratch = std::mem::replace(&mut job.bases[Area::Scratch as usize], scratch);
        let mut rounds = Vec::new();
        // The verifier has checked that lanes can run one after another.
        for stage in job.planned.plan.lanes.iter().flat_map(|lane| &lane.stages) {
            for pass in 0..stage.passes(&job.blocks) {
                for round in &stage.rounds {
                    let mut steps = Steps::default();
                    steps.resolve(job, round, stage.repeat, pass);
                    rounds.push(steps);
                }
            }
        }
        job.bases[Area::Scratch as usize] = host_scratch;
        let pieces = Pieces::new(&fleet.policy, job.reducer.as_ref());
        let mut sends = rounds.iter().flat_map(|steps| &steps.sends);
        let may_reuse_slots = sends.any(|end| pieces.ring_bytes(end.bytes) < end.bytes);
        Outline {
            pieces,
            is_in_lockstep: may_reuse_slots && job.planned.lockstep.holds(),
            rounds,
            roster,
            team_id: job.team_id,
            flow,
            reducer: job.reducer.clone(),
            buffers: Vec::new(),
        }
    }

    /// Fails an operation's team, and returns the team's error, which may be an earlier one.
    fn device_failure(&mut self, id: OperationId, cause: &Error) -> Error {
        self.fail_on_device(id, cause);
        self.team_failure(self.team_of(id)).unwrap_or_else(|| cause.clone())
    }

    /// A new operation for the same call.
    fn twin_of(&mut self, id: OperationId) -> Result<OperationId> {
        let operation = self.operation(id);
        let (slot, job, timeout) = (operation.team, operation.job.clone(), operation.timeout);
        if let Some(failure) = self.team_failure(slot) {
            return Err(failure);
        }
        let twin = self.next_free();
        let operation = self.operation_mut(twin);
        (operation.job, operation.timeout, operation.is_blocking) = (job, timeout, false);
        self.claim(twin, slot);
        Ok(twin)
    }
}

impl Outline {
    fn arithmetic(&self) -> Option<Arithmetic<'_>> {
        Arithmetic::of(self.reducer.as_ref(), &self.roster)
    }

    /// Notes the caller's allocations, and refuses memory that a stream cannot reach by itself.
    fn check_buffers(&mut self, supplies: &mut Supplies) -> Result<()> {
        for steps in &self.rounds {
            let ends = steps.sends.iter().chain(&steps.arrivals);
            let ends = ends.filter_map(|end| Some((end.address?, end.bytes)));
            let copies =
                steps.copies.iter().flat_map(|it| [(it.from, it.bytes), (it.to, it.bytes)]);
            let folds = steps.folds.iter().flat_map(|fold| {
                let inputs =
                    steps.operands[fold.operands.clone()].iter().filter_map(
                        |operand| match operand {
                            Operand::Local(address) => Some(*address),
                            Operand::Arrival(_) => None,
                        },
                    );
                inputs.chain([fold.output]).map(|address| (address, fold.bytes))
            });
            for (address, bytes) in ends.chain(copies).chain(folds).filter(|span| span.1 > 0) {
                let known = supplies.known.len();
                let allocation = supplies.allocation(address)?.ok_or_else(|| {
                    let message = format!("a call on a stream needs device or pinned memory, and {address:#x} is neither");
                    Error::new(ErrorKind::InvalidArgument, message)
                })?;
                if supplies.known.len() > known {
                    self.buffers.push((address, allocation.id));
                }
                supplies.place(address, bytes)?;
            }
        }
        Ok(())
    }
}
