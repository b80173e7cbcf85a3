//! The libraries that `--vs` and `--libucc` name: loads them, and enters them in a race.

use std::path::PathBuf;

use clap::Args;
use ucc::bootstrap::Job;

use crate::contender::{Entrant, Libucc, Mpi, MpiLibrary, UccLibrary, UccTeam};
use crate::error::{Result, refuse};
use crate::launch::LaunchFlags;
use crate::layout::Calls;
use crate::loader;
use crate::rank::{MemoryKind, Rank};

/// The name of the first contender, whether it is built in or comes from `--libucc`.
pub const OURS: &str = "ucc";
const MPI: &str = "mpi";

/// The flags that name other libraries.
#[derive(Args, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Comparisons")]
pub struct RivalFlags {
    /// Also time `mpi`, in a job that its mpirun has started, or the libucc.so.1 at [NAME=]PATH.
    /// It may be repeated
    #[arg(long, value_name = "LIBRARY", value_parser = Rival::parse)]
    vs: Vec<Rival>,

    /// Time this libucc.so.1 through its C interface, in place of the built-in library
    #[arg(long, value_name = "PATH")]
    pub libucc: Option<PathBuf>,

    /// The file of --vs mpi [default: the one that the loader finds]
    #[arg(long, value_name = "PATH")]
    mpi_library: Option<PathBuf>,
}

/// A contender's name, and its `libucc.so.1` unless it is MPI.
#[derive(Clone, Debug, PartialEq)]
struct Rival {
    name: String,
    path: Option<PathBuf>,
}

impl Rival {
    fn parse(text: &str) -> Result<Self, String> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.+".contains(it);
        let is_name = |name: &str| !name.is_empty() && name.chars().all(is_plain);
        let (name, path) = match text.split_once('=').filter(|(name, _)| is_name(name)) {
            _ if text == MPI => return Ok(Self { name: MPI.into(), path: None }),
            Some((OURS | MPI, _)) => return Err(format!("the names {OURS} and {MPI} are taken")),
            Some(parts) => parts,
            None => ("libucc", text),
        };
        if !path.contains(['/', '.']) {
            return Err("expected mpi, or [NAME=]PATH of a libucc.so.1".into());
        }
        Ok(Self { name: name.into(), path: Some(path.into()) })
    }
}

impl RivalFlags {
    /// Whether they name any library.
    pub fn any(&self) -> bool {
        !self.vs.is_empty() || self.libucc.is_some()
    }

    /// Loads the libraries. It precedes the ranks, which would else load a UCX of their own choice.
    pub fn load(&self, launch: &LaunchFlags, memory: MemoryKind) -> Result<Libraries> {
        let has_mpi = self.vs.iter().any(|rival| rival.path.is_none());
        if has_mpi {
            if memory.is_device() || launch.threads {
                refuse!("--vs mpi needs -m host, and ranks that are processes");
            }
            let job = Job::from_env()?;
            if job.launcher().is_none() || launch.np.is_some_and(|np| np != job.size()) {
                refuse!("--vs mpi needs ranks from mpirun: mpirun -np 2 ucc_perftest --vs mpi ...");
            }
        } else if self.mpi_library.is_some() {
            refuse!("--mpi-library needs --vs mpi");
        }
        if self.any() && launch.threads {
            refuse!("--vs and --libucc need ranks that are processes");
        }

        let ours = self.libucc.clone().map(|path| Rival { name: OURS.into(), path: Some(path) });
        let mut rivals: Vec<Rival> = Vec::new();
        for Rival { name, path } in ours.iter().chain(&self.vs) {
            let path = path.as_deref().map(loader::find).transpose()?;
            match rivals.iter().find(|earlier| earlier.name == *name) {
                None => rivals.push(Rival { name: name.clone(), path }),
                Some(earlier) if earlier.path == path => {}
                Some(_) => refuse!("two libraries are called {name}; give each as --vs NAME=PATH"),
            }
        }

        // UCC's modules, and an MPI that was built with UCC, bind to the first library that was
        // loaded under the name libucc.so.1.
        let paths = rivals.iter().filter_map(|rival| rival.path.as_ref());
        let mut modular = paths.filter(|it| it.with_file_name("ucc/libucc_cl_basic.so").exists());
        if let Some(first) = modular.next() {
            if let Some(other) = modular.find(|other| *other != first) {
                let (first, other) = (first.display(), other.display());
                refuse!("{first} and {other} would share UCC's modules; time them in two runs");
            }
            loader::open(first)?;
        }
        let mpi = has_mpi.then(|| MpiLibrary::load(self.mpi_library.as_deref())).transpose()?;
        let mut list = Vec::new();
        for Rival { name, path } in rivals {
            list.push((name, path.as_deref().map(UccLibrary::load).transpose()?));
        }
        Ok(Libraries { mpi, list })
    }
}

/// The loaded libraries.
pub struct Libraries {
    mpi: Option<MpiLibrary>,
    /// In the order of the flags, with `--libucc` first. MPI's entry has only a name.
    list: Vec<(String, Option<UccLibrary>)>,
}

impl Libraries {
    /// Connects all ranks in each library for the time of `work`. All ranks call it, once.
    ///
    /// After an error nothing is taken down, since a peer may be in a call that cannot end.
    pub fn run(&self, rank: &Rank, work: impl FnOnce(&Rivals) -> Result) -> Result {
        self.mpi.iter().try_for_each(|mpi| mpi.start(rank))?;
        let mut teams = Vec::new();
        for (name, library) in &self.list {
            let team = library.as_ref().map(|library| UccTeam::new(library, rank));
            teams.push((name.as_str(), team.transpose()?));
        }
        let rivals = Rivals { mpi: self.mpi.as_ref(), teams };
        work(&rivals)?;
        rank.world().barrier()?;
        rivals.teams.into_iter().filter_map(|(_, team)| team).try_for_each(UccTeam::close)?;
        self.mpi.iter().for_each(MpiLibrary::finish);
        Ok(())
    }
}

/// The libraries on one rank, connected.
pub struct Rivals<'a> {
    mpi: Option<&'a MpiLibrary>,
    teams: Vec<(&'a str, Option<UccTeam<'a>>)>,
}

impl Rivals<'_> {
    /// Each library's way to make the calls.
    ///
    /// # Safety
    /// As for [`Library::new`](crate::contender::Library::new).
    pub unsafe fn entrants(&self, calls: Calls, is_persistent: bool) -> Result<Vec<Entrant<'_>>> {
        let mut entrants = Vec::new();
        for (name, team) in &self.teams {
            if let Some(team) = team {
                // SAFETY: the caller's contract.
                entrants
                    .push(Entrant::new(name, unsafe { Libucc::new(calls, team, is_persistent) }?));
            } else if let Some(mpi) = self.mpi {
                // SAFETY: the caller's contract, and `Libraries::run` has started MPI.
                entrants.push(Entrant::new(name, unsafe { Mpi::new(calls, mpi) }?));
            }
        }
        Ok(entrants)
    }
}

#[test]
fn a_rival_is_mpi_or_a_path_with_a_name() {
    let read = |text| Rival::parse(text).map(|it| format!("{} {:?}", it.name, it.path));
    assert_eq!(read("mpi").unwrap(), "mpi None");
    assert_eq!(read("1.8=libucc.so.1").unwrap(), r#"1.8 Some("libucc.so.1")"#);
    assert_eq!(read("/a=b/libucc.so").unwrap(), r#"libucc Some("/a=b/libucc.so")"#);
    assert!(["nccl", "ucc=./a", "old="].into_iter().all(|text| read(text).is_err()));
}
