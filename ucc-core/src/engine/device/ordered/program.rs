//! The host's side of a script that is on a stream or in a graph: it does the chores, sees the end,
//! and after a failure releases the stream. None of this calls the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::super::station::revoke;
use super::super::{STREAM_LANE, token};
use super::script::{Awaited, Chore, ENDED, FIRST_CHORE, POSITION, SERVED, Script, WANTED};
use crate::device::Target;
use crate::endpoint::{Sink, Token};
use crate::engine::{Engine, OperationId};
use crate::transport::PeerId;
use crate::{Error, Result, logging};

/// How long a stream may show no sign of life before its device is checked for a fault.
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);

/// The programs of the whole process that are on a stream or in a graph.
static LISTED: AtomicUsize = AtomicUsize::new(0);

/// Whether a stream may be waiting for this process, so that waiting for a device could deadlock.
pub(in super::super) fn holds_any_stream() -> bool {
    LISTED.load(SeqCst) > 0
}

/// Counts in [`LISTED`].
struct Listing;

impl Listing {
    fn new() -> Self {
        LISTED.fetch_add(1, SeqCst);
        Self
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LISTED.fetch_sub(1, SeqCst);
    }
}

pub(in super::super) struct Program {
    script: Arc<Script>,
    /// The driver holds a clone for as long as a graph has the script.
    graph: Option<Arc<()>>,
    /// The identity of the stream of its last run.
    stream: Option<u64>,
    listing: Option<Listing>,
    /// The number of the last run that was enqueued.
    posted: u32,
    next_chore: usize,
    /// The position and the ended run that were last seen.
    seen: (u32, u32),
    quiet_since: Option<Instant>,
    health_check: Option<JoinHandle<Result<()>>>,
    failure: Option<Error>,
    /// The device has faulted, so the stream will never reach the end.
    pub(super) is_dead: bool,
}

impl Program {
    pub(super) fn eager(script: Arc<Script>) -> Self {
        Self {
            script,
            graph: None,
            stream: None,
            listing: None,
            posted: 0,
            next_chore: 0,
            seen: (0, 0),
            quiet_since: None,
            health_check: None,
            failure: None,
            is_dead: false,
        }
    }

    pub(super) fn captured(script: Arc<Script>, graph: Arc<()>) -> Self {
        Self { graph: Some(graph), listing: Some(Listing::new()), ..Self::eager(script) }
    }

    pub(super) fn script(&self) -> Arc<Script> {
        self.script.clone()
    }

    /// Whether a run on this stream would come after the last.
    pub(super) fn is_followed_on(&self, target: &Target) -> bool {
        self.stream == Some(target.identity)
    }

    /// Whether the stream was inside the call when it was last seen.
    pub(super) fn is_entered(&self) -> bool {
        self.seen.0 != 0
    }

    pub(super) fn has_chores(&self) -> bool {
        !self.script.chores.is_empty()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn is_on_stream(&self) -> bool {
        self.listing.is_some()
    }

    pub fn chore_done(&self, index: usize) {
        self.script.own.get(FIRST_CHORE + index).store(SERVED, SeqCst);
    }

    /// Returns whether a stream may still be in the call.
    pub fn fail(&mut self, error: &Error) -> bool {
        revoke(&self.script.sent);
        if self.graph.is_some() {
            // No request is there to report it.
            logging::defer!(
                Error,
                "a call in a graph has failed, and its replays give no valid data: {error}"
            );
        }
        self.failure = Some(error.clone());
        self.is_on_stream()
    }

    fn position(&self) -> u32 {
        self.script.own.get(POSITION).load(SeqCst)
    }

    /// The words that the stream is at, and that it cannot pass yet.
    fn awaited(&self) -> impl Iterator<Item = &Awaited> {
        let position = self.position();
        let waits =
            (position as usize).checked_sub(1).and_then(|index| self.script.waits.get(index));
        // A word that the stream has passed looks the same, so it must not have moved meanwhile.
        waits.into_iter().flatten().filter(move |awaited| {
            awaited.words.get(awaited.index).load(SeqCst) & awaited.bits == 0
                && self.position() == position
        })
    }

    /// Lets the stream through its present waits. Peers' streams are theirs to release.
    fn release_stream(&self) {
        for awaited in self.awaited() {
            awaited.words.get(awaited.index).fetch_or(awaited.bits, SeqCst);
        }
        (0..self.script.chores.len()).for_each(|index| self.chore_done(index));
    }

    /// Looks at the stream, and says whether it has moved.
    fn observe(&mut self) -> bool {
        let ended = self.script.own.get(ENDED);
        // Every replay writes the same number, which is cleared to tell it from the next.
        let has_replayed =
            self.graph.is_some() && ended.load(SeqCst) != 0 && ended.swap(0, SeqCst) != 0;
        let now = (self.position(), ended.load(SeqCst));
        let has_moved = std::mem::replace(&mut self.seen, now) != now || has_replayed;
        if has_moved {
            self.quiet_since = None;
        }
        has_moved
    }

    fn is_in_call(&self) -> bool {
        !self.is_dead
            && if self.graph.is_some() { self.is_entered() } else { self.seen.1 != self.posted }
    }

    /// Asks the driver about a stream that has long been quiet. Another thread does the asking,
    /// since the driver may be blocked behind that very stream.
    fn check_health(&mut self) -> Result<()> {
        if let Some(check) = self.health_check.take_if(|check| check.is_finished()) {
            self.quiet_since = None;
            check.join().unwrap_or(Ok(())).inspect_err(|_| self.is_dead = true)?;
        }
        if self.health_check.is_none()
            && self.quiet_since.get_or_insert_with(Instant::now).elapsed() > HEALTH_INTERVAL
        {
            let station = self.script.supplies.station.clone();
            let thread = std::thread::Builder::new().name("ucc-gpu-check".into());
            self.health_check = thread.spawn(move || station.check_health()).ok();
            self.quiet_since = None;
        }
        Ok(())
    }
}

impl Engine {
    fn program(&mut self, id: OperationId) -> &mut Program {
        self.operation_mut(id).device_state().program.as_mut().expect("the operation has a program")
    }

    pub(super) fn install(&mut self, id: OperationId, mut program: Program) {
        if let Some(failure) = self.team_failure(self.team_of(id)) {
            program.fail(&failure);
        }
        if program.is_on_stream() {
            self.devices.ordered.push(id);
        }
        self.devices.programs.insert((self.operation(id).job.team_id, id));
        self.operation_mut(id).device_state().program = Some(program);
    }

    /// Notes that one more run is about to be enqueued, and returns its number.
    pub(super) fn start_program(&mut self, id: OperationId, target: &Target) -> Result<u32> {
        if !self.operation(id).is_running() {
            self.begin(id)?;
            self.devices.ordered.push(id);
        } else if let Some(failure) = self.team_failure(self.team_of(id)) {
            return Err(failure);
        }
        self.operation_mut(id).restart_clock();
        let program = self.program(id);
        program.listing.get_or_insert_with(Listing::new);
        (program.stream, program.quiet_since) = (Some(target.identity), None);
        program.posted = program.posted.wrapping_add(1);
        let (run, moved) = (program.posted, program.script.counters);
        self.devices.count(moved);
        Ok(run)
    }

    pub(in super::super) fn poll_programs(&mut self) -> bool {
        let mut moved = false;
        // From the back, since a program that ends takes itself out.
        for index in (0..self.devices.ordered.len()).rev() {
            moved |= self.poll_program(self.devices.ordered[index]);
        }
        moved
    }

    fn poll_program(&mut self, id: OperationId) -> bool {
        let is_running = self.operation(id).is_running();
        let program = self.program(id);
        let is_forsaken = program.graph.as_ref().is_some_and(|graph| Arc::strong_count(graph) == 1);
        let ended_before = program.seen.1;
        let mut moved = program.observe();
        let (is_in_call, has_failed) = (program.is_in_call(), program.has_failed());
        if moved {
            // A timeout is for one run.
            let is_new_run = program.graph.is_some() || program.seen.1 != ended_before;
            let operation = self.operation_mut(id);
            if is_new_run { operation.restart_clock() } else { operation.stall = None }
        }
        if has_failed {
            self.program(id).release_stream();
        } else if is_in_call {
            // Only a graph is ever entered unannounced.
            if !is_running && self.begin(id).is_err() {
                return moved;
            }
            moved |= self.do_chores(id);
            self.check_peers(id);
        }
        if !is_in_call {
            if is_running {
                self.end_program(id);
            }
            if is_forsaken {
                self.devices.ordered.retain(|&other| other != id);
                self.release(id);
            }
            return moved || is_running;
        }
        if let Err(cause) = self.program(id).check_health() {
            self.fail_on_device(id, &cause);
        }
        moved
    }

    /// A released stream passes on garbage. So before this rank relies on what its stream has got,
    /// it looks for the failure that was reported first.
    fn is_sound(&mut self, id: OperationId) -> bool {
        self.endpoint.poll_transports(self.caller());
        self.settle();
        let program = self.program(id);
        if let (None, Some(rank)) = (&program.failure, program.script.revoked_sender()) {
            self.fail_revoked(id, rank);
        }
        self.program(id).failure.is_none()
    }

    fn do_chores(&mut self, id: OperationId) -> bool {
        let is_wanted = |program: &Program| {
            let Program { script, next_chore, .. } = program;
            *next_chore < script.chores.len()
                && script.own.get(FIRST_CHORE + next_chore).load(SeqCst) == WANTED
        };
        let mut moved = false;
        while is_wanted(self.program(id)) && self.is_sound(id) {
            let program = self.program(id);
            let (script, index) = (program.script(), program.next_chore);
            (program.next_chore, program.quiet_since) = ((index + 1) % script.chores.len(), None);
            script.own.get(FIRST_CHORE + index).store(0, SeqCst);
            // SAFETY: the stream waits for the chore, and the memory lasts while it is in the call.
            let is_done = unsafe { self.start_chore(&script, index, id) };
            match is_done {
                Ok(true) => self.program(id).chore_done(index),
                Ok(false) => {}
                Err(cause) => self.fail_on_device(id, &cause),
            }
            moved = true;
        }
        moved
    }

    /// Returns whether the chore is done already.
    ///
    /// # Safety
    /// The stream waits for the chore, and its memory lasts until it is done.
    unsafe fn start_chore(
        &mut self,
        script: &Script,
        index: usize,
        id: OperationId,
    ) -> Result<bool> {
        let owner = token(id, STREAM_LANE, index);
        match script.chores[index] {
            Chore::Send { to, envelope, data, bytes } => {
                let data = (data as *const u8, bytes);
                // SAFETY: the caller's contract.
                Ok(unsafe { self.endpoint.send(to, envelope, data, Default::default(), owner) })
            }
            Chore::Recv { from, envelope, data, bytes } => {
                let sink = Sink::cached(data as *mut u8);
                // SAFETY: the caller's contract.
                unsafe { self.endpoint.recv(from, envelope, sink, bytes, owner) };
                Ok(false)
            }
            Chore::Fold { work } => {
                let reducer =
                    script.reducer.as_ref().expect("only a reducing collective has reduce steps");
                // SAFETY: the caller's contract.
                unsafe { script.works[work].fold_on_host(reducer) }.map(|()| true)
            }
        }
    }

    /// Fails the team if the stream waits for a peer that is known to have gone.
    fn check_peers(&mut self, id: OperationId) {
        let operation = self.operation(id);
        let program = operation.device_state.as_ref().and_then(|state| state.program.as_ref());
        let mut awaited = program.into_iter().flat_map(Program::awaited);
        if let Some((peer, cause)) =
            awaited.find_map(|it| Some((it.peer, self.endpoint.loss(it.peer)?.clone())))
        {
            drop(awaited);
            self.on_failed(peer, operation.job.team_id, &cause);
            self.settle();
        }
    }

    fn end_program(&mut self, id: OperationId) {
        self.is_sound(id);
        let program = self.program(id);
        let outcome = program.failure.clone().map_or(Ok(()), Err);
        if program.is_dead {
            program.script.own.revoke();
        }
        if program.graph.is_none() {
            program.listing = None;
            self.devices.ordered.retain(|&other| other != id);
        }
        self.finish(id, outcome);
    }

    /// Each peer that a stream or a posting thread waits for, as `Endpoint::waits` lists its own.
    pub(in crate::engine) fn stream_waits(&self) -> impl Iterator<Item = (PeerId, Option<Token>)> {
        self.devices.ordered.iter().flat_map(move |&id| {
            let operation = self.operation(id);
            let peers = &self.team(operation.team).roster.peers;
            let programs = operation.device_state.iter().flat_map(|state| &state.program);
            let awaited = programs.flat_map(|program| {
                let met = program.script.meeting.load(SeqCst).checked_sub(1);
                program.awaited().map(|awaited| awaited.peer).chain(met.map(|rank| peers[rank]))
            });
            awaited.map(move |peer| (peer, Some(token(id, STREAM_LANE, 0))))
        })
    }
}
