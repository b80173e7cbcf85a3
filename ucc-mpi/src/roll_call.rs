//! Finds the processes of `MPI_COMM_WORLD` that have this library.
//!
//! One that lacks it is running its program by now, and would take any message or collective of ours
//! for its own. So they meet in MPI's name service, which it never sees. A leader publishes its rank,
//! the others vote for it, and it sends the list to those whose votes it has seen in time. A process
//! is in at most one list, so lateness can cost speed but never agreement.

use std::ffi::{CStr, CString, c_int};
use std::time::{Duration, Instant};

use mpi_sys::{MPI_Comm, MPI_Info};
use ucc::internals::{host, logging};

use crate::mpi::{Mpi, call};
use crate::outcome::Served;

const TAG: c_int = 0;
const LEADER: &str = "leader";
/// Where rank 0 is missing, each rank waits this much longer than the one before to take its place.
const STAGGER: Duration = Duration::from_millis(5);
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
/// Between two looks at whether the leader has closed the list without this process.
const CLOSED_CHECK: Duration = Duration::from_millis(250);

struct RollCall<'a> {
    mpi: &'a Mpi,
    rank: c_int,
    size: c_int,
    patience: Duration,
    /// Tells this job's names from those of others that share the service.
    job: u64,
    published: Vec<[CString; 2]>,
}

/// Makes a communicator of the processes that have found each other. With no `patience`, or no name
/// service, all are taken to have the library.
///
/// # Safety
/// MPI has just been initialised, and returns its errors.
pub unsafe fn meet(mpi: &Mpi, patience: Duration) -> Served<MPI_Comm> {
    // SAFETY: the caller's contract.
    let ((rank, size), parent) =
        unsafe { (mpi.position(mpi.world)?, call!(mpi.PMPI_Comm_get_parent(; parent))?) };
    let name = std::env::var_os("PMIX_NAMESPACE");
    let job = host::digest(&name);
    let mut roll_call = RollCall { mpi, rank, size, patience, job, published: Vec::new() };
    if size == 1 || patience.is_zero() {
        return roll_call.all_but(&[]);
    }
    if parent != mpi.no_comm && name.is_none() {
        logging::emit!(Info, "this spawned job has no name to meet under, so MPI keeps its calls");
        return roll_call.alone();
    }
    match roll_call.find_leader() {
        None => roll_call.all_but(&[]),
        Some(leader) if leader == rank => roll_call.lead(),
        Some(leader) => roll_call.follow(leader),
    }
}

impl RollCall<'_> {
    /// `None` if there is no name service.
    fn find_leader(&mut self) -> Option<c_int> {
        if self.rank != 0 {
            if let Some(leader) = self.look_up(LEADER) {
                return Some(leader);
            }
            // A failed look-up does not tell a missing name from a missing service.
            self.publish(&format!("here-{}", self.rank), self.rank).then_some(())?;
            let (start, limit) = (Instant::now(), STAGGER * self.rank as u32);
            while start.elapsed() < self.patience.saturating_add(limit) {
                pause(start);
                if let Some(leader) = self.look_up(LEADER) {
                    return Some(leader);
                }
            }
        }
        // Open MPI lets several publish one name, and then answers with the first.
        let is_published = self.publish(LEADER, self.rank);
        self.look_up(LEADER).or(is_published.then_some(self.rank))
    }

    fn lead(&mut self) -> Served<MPI_Comm> {
        let Self { mpi, rank: me, size, .. } = *self;
        let (mut absent, mut voters) = (Vec::from_iter((0..size).filter(|&it| it != me)), vec![]);
        let mut last_vote = Instant::now();
        loop {
            let (is_last_look, before) = (last_vote.elapsed() >= self.patience, voters.len());
            let has_voted = |rank: &mut c_int| self.look_up(&format!("vote-{rank}")) == Some(me);
            voters.extend(absent.extract_if(.., has_voted));
            if voters.len() > before {
                last_vote = Instant::now();
            }
            if absent.is_empty() || is_last_look && voters.len() == before {
                break;
            }
            pause(last_vote);
        }
        let (list, length, int) =
            (absent.as_ptr().cast(), absent.len() as c_int, mpi.constant("INT"));
        for voter in voters {
            // SAFETY: the list has that length, and the voter waits for it.
            unsafe { call!(mpi.PMPI_Send(list, length, int, voter, TAG, mpi.world)) }?;
        }
        let comm = self.all_but(&absent)?;
        if let Some(first) = absent.first() {
            self.publish(&format!("closed-{me}"), me);
            logging::emit!(
                Warn,
                "{} of {size} processes, first rank {first}, lack libucc_mpi.so or did not answer \
                 within UCC_MPI_ROLL_CALL_TIME, so MPI keeps the calls of their communicators",
                absent.len()
            );
        }
        Ok(comm)
    }

    fn follow(&mut self, leader: c_int) -> Served<MPI_Comm> {
        let (mpi, closed) = (self.mpi, format!("closed-{leader}"));
        self.publish(&format!("vote-{}", self.rank), leader);
        let mut last_check = Instant::now();
        let status = loop {
            // SAFETY: a probe takes nothing.
            let (has_come, status) =
                unsafe { call!(mpi.PMPI_Iprobe(leader, TAG, mpi.world; flag, status)) }?;
            if has_come != 0 || last_check.elapsed() >= CLOSED_CHECK {
                // The leader closes the list after all on it have taken theirs, and before its
                // program can send anything. So until then a message is the list.
                if self.look_up(&closed).is_some() {
                    return self.alone();
                }
                last_check = Instant::now();
            }
            match has_come {
                0 => std::thread::sleep(SHORTEST_PAUSE),
                _ => break status,
            }
        };
        let int = mpi.constant("INT");
        // SAFETY: the list has room for the message.
        unsafe {
            let length = call!(mpi.PMPI_Get_count(&status, int; length))?;
            let mut absent = vec![0; length as usize];
            let list = absent.as_mut_ptr().cast();
            call!(mpi.PMPI_Recv(list, length, int, leader, TAG, mpi.world; status))?;
            self.all_but(&absent)
        }
    }

    fn alone(&self) -> Served<MPI_Comm> {
        self.all_but(&Vec::from_iter((0..self.size).filter(|&rank| rank != self.rank)))
    }

    /// Only the new communicator's members call it, and it ends on none before all have.
    fn all_but(&self, absent: &[c_int]) -> Served<MPI_Comm> {
        let (mpi, count) = (self.mpi, absent.len() as c_int);
        // SAFETY: the ranks are distinct ones of the world, and each name was published here.
        unsafe {
            let mut world = call!(mpi.PMPI_Comm_group(mpi.world; group))?;
            let mut present = call!(mpi.PMPI_Group_excl(world, count, absent.as_ptr(); group))?;
            let comm = call!(mpi.PMPI_Comm_create_group(mpi.world, present, TAG; comm))?;
            call!(mpi.PMPI_Group_free(&mut world))?;
            call!(mpi.PMPI_Group_free(&mut present))?;
            // An absent process may be merely late, and will need the names.
            for [name, value] in self.published.iter().filter(|_| absent.is_empty()) {
                (mpi.PMPI_Unpublish_name)(name.as_ptr(), self.no_info(), value.as_ptr());
            }
            Ok(comm)
        }
    }

    fn publish(&mut self, name: &str, rank: c_int) -> bool {
        let [name, value] = [self.full_name(name), c_string(rank.to_string())];
        // SAFETY: both are C strings.
        let code =
            unsafe { (self.mpi.PMPI_Publish_name)(name.as_ptr(), self.no_info(), value.as_ptr()) };
        self.published.extend((code == 0).then_some([name, value]));
        code == 0
    }

    fn look_up(&self, name: &str) -> Option<c_int> {
        let mut value = vec![0_u8; self.mpi.constant::<c_int>("MAX_PORT_NAME") as usize + 1];
        let (mpi, name, room) = (self.mpi, self.full_name(name), value.as_mut_ptr().cast());
        // SAFETY: there is room for the longest value.
        unsafe { call!(mpi.PMPI_Lookup_name(name.as_ptr(), self.no_info(), room)) }.ok()?;
        let rank = CStr::from_bytes_until_nul(&value).ok()?.to_str().ok()?.parse().ok();
        rank.filter(|rank| (0..self.size).contains(rank))
    }

    fn full_name(&self, name: &str) -> CString {
        c_string(format!("ucc-{:x}-{name}", self.job))
    }

    fn no_info(&self) -> MPI_Info {
        self.mpi.constant("INFO_NULL")
    }
}

fn c_string(text: String) -> CString {
    CString::new(text).expect("names and ranks have no NUL")
}

/// Pauses longer as a wait goes on, since one server answers the whole job.
fn pause(since: Instant) {
    std::thread::sleep((since.elapsed() / 8).clamp(SHORTEST_PAUSE, CLOSED_CHECK));
}
