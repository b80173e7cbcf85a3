//! Before each collective on a stream, the ranks tell each other on the host what they call.
//!
//! A rank that repeats a call does not wait for this exchange. The others do, and so learn of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ucc::raw::{Buffer, Call};
use ucc::{Collective, Datatype, Error, ErrorKind, Memory, Result};

use super::Teams;

/// What one rank calls.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Intent {
    /// That of the call's shape, or 0 if the rank cannot keep it.
    pub digest: u64,
    bytes: u64,
    collective: u32,
    repeats: u16,
    is_full: u16,
}

impl Intent {
    pub fn new(of: Collective, bytes: usize, digest: u64, repeats: bool, is_full: bool) -> Self {
        let (repeats, is_full) = (repeats.into(), is_full.into());
        Self { digest, bytes: bytes as u64, collective: of as u32, repeats, is_full }
    }

    /// Whether the rank has enqueued the kept call of that shape.
    pub fn repeats(&self) -> bool {
        self.repeats != 0
    }

    /// Whether the rank must drop some kept calls before it takes another.
    pub fn is_full(&self) -> bool {
        self.is_full != 0
    }

    /// Only in an alltoallv can a rank rightly have another shape than one that repeats.
    fn fits(&self, repeat: &Self) -> bool {
        let both = [self, repeat].map(|it| it.collective);
        self.digest == repeat.digest || !self.repeats() && both == [Collective::Alltoallv as u32; 2]
    }

    fn describe(&self) -> String {
        let name = Collective::ALL.get(self.collective as usize).map_or("a call", |it| it.name());
        format!("{name} of {} bytes", self.bytes)
    }
}

/// The exchanges of all groups that were left to a progress thread, and have not ended.
static DETACHED: AtomicUsize = AtomicUsize::new(0);

/// Whether this process has enqueued a repeat that some rank has yet to call.
#[pyo3::pyfunction]
pub fn is_ahead_of_peers() -> bool {
    DETACHED.load(SeqCst) > 0
}

/// Every rank's intent. Dropping it fails the group if they conflict.
pub struct Announcement {
    teams: Arc<Teams>,
    intents: Vec<Intent>,
    is_detached: bool,
}

impl Announcement {
    /// Starts the exchange, and leaves it to the progress thread.
    pub fn send(teams: &Arc<Teams>, mine: Intent, timeout: Option<Duration>) -> Result<()> {
        let mut this = Self::new(teams, mine);
        this.is_detached = true;
        DETACHED.fetch_add(1, SeqCst);
        teams.main().context().start_progress_thread()?;
        // SAFETY: the request keeps the intents until it has ended.
        let mut request = unsafe { teams.main().init(&this.call(timeout)) }?;
        request.post().map(|()| request.detach(Box::new(this)))
    }

    /// Waits for all ranks.
    pub fn exchange(teams: &Arc<Teams>, mine: Intent, timeout: Option<Duration>) -> Result<Self> {
        let mut this = Self::new(teams, mine);
        // SAFETY: the intents outlive the run.
        unsafe { teams.main().run(&this.call(timeout)) }?;
        this.check().map(|()| this)
    }

    pub fn intents(&self) -> &[Intent] {
        &self.intents
    }

    fn new(teams: &Arc<Teams>, mine: Intent) -> Self {
        let intents = vec![mine; teams.main().size()];
        Self { teams: Arc::clone(teams), intents, is_detached: false }
    }

    fn call(&mut self, timeout: Option<Duration>) -> Call<'static> {
        let (base, bytes) = (self.intents.as_mut_ptr().cast(), size_of_val(&*self.intents));
        let all = Buffer::new(base, bytes, Datatype::Uint8, Memory::Host);
        let mut call = Call::new(Collective::Allgather, Buffer::NONE, all);
        (call.in_place, call.timeout) = (true, timeout);
        call
    }

    fn check(&self) -> Result<()> {
        let find = |test: &dyn Fn(&Intent) -> bool| {
            self.intents.iter().enumerate().find(|(_, intent)| test(intent))
        };
        let Some((first, repeat)) = find(&Intent::repeats) else { return Ok(()) };
        let Some((other, odd)) = find(&|it| !it.fits(repeat)) else { return Ok(()) };
        let (repeat, odd) = (repeat.describe(), odd.describe());
        let detail = if repeat == odd { " with other arguments" } else { "" };
        let message = format!(
            "ranks disagree: rank {first} called {repeat}, but rank {other} called {odd}{detail}"
        );
        Err(self.teams.fail(Error::at_rank(ErrorKind::Mismatch, other, message)))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        drop(self.check());
        DETACHED.fetch_sub(self.is_detached.into(), SeqCst);
    }
}
