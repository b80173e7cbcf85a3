//! The library's life from `MPI_Init` to `MPI_Finalize`, and which communicators it serves.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use mpi_sys::MPI_Comm;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use ucc::internals::config::core::{
    CL_BASIC_TUNE, CL_HIER_TUNE, MPI_ROLL_CALL_TIME, TL_TUNE, TUNE,
};
use ucc::internals::config::{Tune, Value};
use ucc::internals::logging;
use ucc::{Config, Context, Error, Oob, raw};

use crate::communicator::{Communicator, Services};
use crate::datatype::Datatypes;
use crate::mpi::{Mpi, Word, call};
use crate::outcome::{Reason, Served, Tally, Unserved, class_of};
use crate::reduction::Reductions;
use crate::roll_call;

/// Calls that never wait would starve MPI's own traffic, so one in this many polls it anyway.
const CALLS_PER_POLL: u64 = 64;

static JOB: OnceLock<Job> = OnceLock::new();

thread_local! {
    /// The communicators whose attributes' callbacks this thread may be running.
    static BEING_FREED: RefCell<Vec<Word>> = const { RefCell::new(Vec::new()) };
}

pub struct Job {
    services: Services,
    /// The attribute whose deletion tells that a communicator has been freed.
    key: c_int,
    /// `None` once MPI is being finalized.
    open: Mutex<Option<Open>>,
    labels: AtomicU64,
    pub tally: Tally,
}

struct Open {
    context: raw::Context,
    /// What becomes of the calls of each communicator that has had one.
    communicators: FxHashMap<Word, Result<Arc<Communicator>, Reason>>,
}

impl Job {
    /// `None` while every call goes to MPI.
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        JOB.get()
    }

    /// # Safety
    /// MPI has just been initialised.
    pub unsafe fn start() {
        // An MPI's `MPI_Init` may call its own `MPI_Init_thread`.
        static START: Once = Once::new();
        START.call_once(|| {
            // A bad setting is reported when the context is made, where the other ranks hear of it.
            let config = Config::from_env().unwrap_or_default();
            drop(config.init_logging().or_else(|_| Config::default().init_logging()));
            let started = Mpi::load()
                // SAFETY: the caller's contract.
                .map(|mpi| unsafe { Self::connect(Box::leak(Box::new(mpi)), &config) })
                .and_then(|job| job.map_err(|unserved| Error::from(unserved).to_string()));
            if let Err(why) = started {
                logging::emit!(Warn, "libucc_mpi.so stands aside, and MPI keeps every call: {why}");
            }
        });
    }

    unsafe fn connect(mpi: &'static Mpi, config: &Config) -> Served {
        let patience = config.get(&MPI_ROLL_CALL_TIME);
        let patience = patience.or_else(|_| Config::default().get(&MPI_ROLL_CALL_TIME))?;
        // SAFETY: the contract of `start`, and the callbacks have the types that MPI calls them by.
        unsafe {
            let members = returning_errors(mpi, || roll_call::meet(mpi, patience))?;
            call!(mpi.PMPI_Comm_set_errhandler(members, mpi.constant("ERRORS_RETURN")))?;
            let (rank, size) = mpi.position(members)?;
            let mut oob = MpiOob { mpi, members, rank, size, result: None };
            let context = Context::builder().build_with(&mut oob)?.raw().clone();
            let new_key = |on_delete| {
                let mut key = 0;
                call!(mpi.PMPI_Comm_create_keyval(
                    Some(no_copy),
                    Some(on_delete),
                    &mut key,
                    null_mut()
                ))
                .map(|()| key)
            };
            // `MPI_Finalize` deletes these first, and the oldest last: after the program's own,
            // whose callbacks may still call collectives.
            call!(mpi.PMPI_Comm_set_attr(
                mpi.constant("COMM_SELF"),
                new_key(on_finalize)?,
                null_mut()
            ))?;
            let (datatypes, reductions) = (Datatypes::new(mpi, members), Reductions::new(mpi));
            let rules_ask_memory = switches_off_by_memory(config);
            let job = Self {
                services: Services { mpi, datatypes, reductions, members, rank, rules_ask_memory },
                key: new_key(on_free)?,
                open: Mutex::new(Some(Open { context, communicators: FxHashMap::default() })),
                labels: AtomicU64::new(0),
                tally: Tally::default(),
            };
            JOB.get_or_init(|| job);
        }
        Ok(())
    }

    /// Has `collective` serve a call, and gives its code. `None` leaves the call to MPI.
    ///
    /// # Safety
    /// MPI's contract.
    #[inline(always)]
    pub unsafe fn serve(
        &'static self,
        name: &str,
        handle: MPI_Comm,
        collective: impl FnOnce(&Communicator) -> Served,
    ) -> Option<c_int> {
        let known = self.open.lock().as_ref()?.communicators.get(&Word::of(handle)).cloned();
        // SAFETY: the caller's contract.
        let comm = known.or_else(|| unsafe { self.adopt(handle) })?;
        let comm = comm.inspect_err(|&reason| self.tally.count_passed(reason)).ok()?;
        if let Err(unserved) = collective(&comm) {
            // SAFETY: the caller's contract.
            return unsafe { self.give_up(name, handle, &comm, unserved) };
        }
        if self.tally.count_served().is_multiple_of(CALLS_PER_POLL) {
            self.services.poll_mpi();
        }
        Some(0)
    }

    /// Has `free` free a communicator. Its callbacks may call collectives on it, which go to MPI:
    /// an entry made for those would outlive it, and serve the next one with its handle.
    pub fn release(&self, handle: MPI_Comm, free: impl FnOnce() -> c_int) -> c_int {
        self.forget(handle);
        // A program may free communicators as it exits, when this thread's variables are gone.
        let _ = BEING_FREED.try_with(|handles| handles.borrow_mut().push(Word::of(handle)));
        let code = free();
        let _ = BEING_FREED.try_with(|handles| handles.borrow_mut().pop());
        code
    }

    fn forget(&self, handle: MPI_Comm) {
        let entry = self.open.lock().as_mut().map(|it| it.communicators.remove(&Word::of(handle)));
        drop(entry);
    }

    #[cold]
    unsafe fn give_up(
        &self,
        name: &str,
        handle: MPI_Comm,
        comm: &Communicator,
        unserved: Unserved,
    ) -> Option<c_int> {
        let (code, error) = match unserved {
            Unserved::Passed(reason) => {
                self.tally.count_passed(reason);
                return None;
            }
            Unserved::Refused(code, error) => {
                comm.team.skip_call(None);
                (code, error)
            }
            Unserved::Failed(error) => (class_of(&error), error),
        };
        logging::emit!(Error, "{name} on rank {}: {error}", comm.team.rank());
        // SAFETY: the contract of `serve`.
        unsafe { (self.services.mpi.PMPI_Comm_call_errhandler)(handle, code) };
        Some(code)
    }

    /// Decides on a communicator at its first call. `None` leaves a bad handle for MPI to report.
    #[cold]
    unsafe fn adopt(&'static self, handle: MPI_Comm) -> Option<Result<Arc<Communicator>, Reason>> {
        let mpi = self.services.mpi;
        if handle == mpi.no_comm || Word::of(handle) == Word::of(0) {
            return None;
        }
        if BEING_FREED.try_with(|handles| handles.borrow().contains(&Word::of(handle))) == Ok(true)
        {
            return Some(Err(Reason::BeingFreed));
        }
        // SAFETY: the contract of `serve`.
        let entry = match unsafe { self.make_team(handle) } {
            Ok(team) => Ok(Arc::new(Communicator { team, services: &self.services })),
            Err(Unserved::Passed(reason)) => Err(reason),
            Err(_) => return None,
        };
        // SAFETY: as above.
        unsafe { call!(mpi.PMPI_Comm_set_attr(handle, self.key, null_mut())) }.ok()?;
        self.open.lock().as_mut()?.communicators.insert(Word::of(handle), entry.clone());
        Some(entry)
    }

    /// A communicator is served if all its processes have met. Each can tell that alone, and alike.
    unsafe fn make_team(&self, handle: MPI_Comm) -> Served<raw::Team> {
        let Services { mpi, members, .. } = self.services;
        // SAFETY: the contract of `serve`, and both lists have an entry for each rank.
        let (ranks, label) = unsafe {
            if call!(mpi.PMPI_Comm_test_inter(handle; is_inter))? != 0 {
                return Err(Unserved::Passed(Reason::Intercommunicator));
            }
            let (_, size) = mpi.position(handle)?;
            let (own, mut ranks) = (Vec::from_iter(0..size), vec![0; size as usize]);
            let mut group = call!(mpi.PMPI_Comm_group(handle; group))?;
            let mut all = call!(mpi.PMPI_Comm_group(members; group))?;
            call!(mpi.PMPI_Group_translate_ranks(
                group,
                size,
                own.as_ptr(),
                all,
                ranks.as_mut_ptr()
            ))?;
            call!(mpi.PMPI_Group_free(&mut group))?;
            call!(mpi.PMPI_Group_free(&mut all))?;
            if ranks.contains(&mpi.constant("UNDEFINED")) {
                return Err(Unserved::Passed(Reason::Outsiders));
            }
            // Threads may first use two communicators of the same ranks in either order.
            let mut label = self.labels.fetch_add(1, Relaxed) + 1;
            call!(mpi.PMPI_Bcast((&raw mut label).cast(), 1, mpi.constant("UINT64_T"), 0, handle))?;
            (Vec::from_iter(ranks.into_iter().map(|rank| rank as usize)), label)
        };
        let context = self.open.lock().as_ref().map(|open| open.context.clone());
        Ok(context.ok_or_else(|| Error::invalid("MPI is finalized"))?.team(&ranks, label)?)
    }
}

/// Whether a rule gives the score 0 to one kind of memory.
fn switches_off_by_memory(config: &Config) -> bool {
    let settings = [&TUNE, &TL_TUNE, &CL_BASIC_TUNE, &CL_HIER_TUNE].into_iter();
    let tunes = settings.flat_map(|it| config.given(it)).flat_map(|(_, text)| Tune::parse(text));
    tunes.flat_map(|tune| tune.0).any(|rule| rule.switches_off() && rule.memories.is_some())
}

/// Runs `action` while the errors that belong to no communicator are returned.
unsafe fn returning_errors<T>(mpi: &Mpi, action: impl FnOnce() -> Served<T>) -> Served<T> {
    let mut handlers = Vec::new();
    // SAFETY: the contract of `Job::start`.
    unsafe {
        for comm in [mpi.world, mpi.constant("COMM_SELF")] {
            handlers.push((comm, call!(mpi.PMPI_Comm_get_errhandler(comm; handler))?));
            call!(mpi.PMPI_Comm_set_errhandler(comm, mpi.constant("ERRORS_RETURN")))?;
        }
        let outcome = action();
        for (comm, mut handler) in handlers {
            call!(mpi.PMPI_Comm_set_errhandler(comm, handler))?;
            call!(mpi.PMPI_Errhandler_free(&mut handler))?;
        }
        outcome
    }
}

unsafe extern "C" fn no_copy(
    _: MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a place for the answer.
    unsafe { is_copied.write(0) };
    0
}

unsafe extern "C" fn on_free(handle: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    Job::get().inspect(|job| job.forget(handle));
    0
}

/// Closing the context turns the wait of a rank whose peer has skipped a call into an error.
unsafe extern "C" fn on_finalize(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let Some(job) = Job::get() else { return 0 };
    let (mpi, mut members) = (job.services.mpi, job.services.members);
    let open = job.open.lock().take();
    drop(open);
    // SAFETY: MPI still works, and nothing uses the communicator from here on.
    let rank = unsafe {
        (mpi.PMPI_Comm_free)(&mut members);
        mpi.position(mpi.world).map_or(0, |(rank, _)| rank)
    };
    logging::emit!(Info, "rank {rank}: libucc_mpi.so {}", job.tally);
    0
}

/// The processes that have the library meet by MPI's own allgather.
struct MpiOob {
    mpi: &'static Mpi,
    members: MPI_Comm,
    rank: c_int,
    size: c_int,
    result: Option<Vec<u8>>,
}

impl Oob for MpiOob {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn start(&mut self, mine: &[u8]) -> ucc::Result<()> {
        let (mpi, bytes, byte) = (self.mpi, mine.len() as c_int, self.mpi.constant("BYTE"));
        let all = self.result.insert(vec![0; mine.len() * self.size as usize]).as_mut_ptr().cast();
        // SAFETY: there is room for each member's bytes.
        Ok(unsafe {
            call!(mpi.PMPI_Allgather(
                mine.as_ptr().cast(),
                bytes,
                byte,
                all,
                bytes,
                byte,
                self.members
            ))
        }?)
    }

    fn poll(&mut self) -> ucc::Result<Option<Vec<u8>>> {
        Ok(self.result.take())
    }
}
