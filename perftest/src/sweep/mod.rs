//! The size sweep, which is what `ucc_perftest` does without a subcommand.

mod flags;
mod full;
mod report;
mod row;

use ucc::Collective::{Alltoall, Alltoallv};

pub use self::flags::Sweep;
use self::report::Report;
use self::row::{Row, Volume};
use crate::check::Buffers;
use crate::contender::{Cold, Entrant, Library, Local, PlainCopy, UccScheme};
use crate::error::{Result, refuse};
use crate::layout::{Calls, Case, Layout, Size};
use crate::memory::Array;
use crate::rank::{MemoryKind, Rank};
use crate::rivals::{OURS, Rivals};
use crate::timing;

impl Sweep {
    /// Runs the sweep on all ranks, and gives the status to exit with.
    pub fn run(&self) -> Result<u8> {
        self.validate()?;
        let ranks = self.operation.is_local().then_some(1);
        let libraries = self.rivals.load(&self.launch, self.memory())?;
        let work = |rank: &Rank| libraries.run(rank, |rivals| self.run_rank(rank, rivals));
        self.launch.run(ranks, self.memory(), &work)
    }

    fn run_rank(&self, rank: &Rank, rivals: &Rivals) -> Result {
        let case = self.case(rank.size())?;
        let (sizes, repeats) = match self.operation.moves_data() {
            true => self.generator()?.sizes(rank, &case, self.factor, self.seed)?,
            false => (vec![Size::Even(0)], 1),
        };
        for size in &sizes {
            size.ensure_countable(&case, rank.size())?;
            if case.in_place {
                ensure_symmetric(size, rank.size())?;
            }
        }
        let mut bench = Bench::new(self, rank, &case, &sizes)?;
        let mut report = Report::new(self, rank, &case)?;
        for size in (0..repeats).flat_map(|_| &sizes) {
            report.add(bench.measure(size, rivals)?)?;
        }
        report.finish()
    }
}

/// In place, a block is replaced by the one that comes from its peer.
fn ensure_symmetric(size: &Size, ranks: usize) -> Result {
    for (from, to) in (0..ranks).flat_map(|from| (from..ranks).map(move |to| (from, to))) {
        let (there, back) = (size.between(from, to), size.between(to, from));
        if there != back {
            refuse!(
                "-i needs equal counts both ways, but rank {from} sends rank {to} {there} elements \
                 and gets {back}"
            );
        }
    }
    Ok(())
}

/// What one rank keeps from size to size.
struct Bench<'a> {
    flags: &'a Sweep,
    rank: &'a Rank,
    case: &'a Case,
    /// A context for each of `--flows`, with its name.
    flows: Vec<(String, ucc::Context)>,
    buffers: Buffers,
    /// The two ends of the plain copy.
    copy_arrays: Option<[Array<u8>; 2]>,
}

impl<'a> Bench<'a> {
    fn new(flags: &'a Sweep, rank: &'a Rank, case: &'a Case, sizes: &[Size]) -> Result<Self> {
        let layouts = sizes.iter().flat_map(|size| Layout::for_each_root(case, size, rank));
        let mut copy_bytes = 0;
        for layout in layouts.filter(|_| flags.baselines) {
            copy_bytes = PlainCopy::bytes(rank, case, &layout)?.unwrap_or(0).max(copy_bytes);
        }
        let buffers = Buffers::for_sizes(rank, case, sizes, 2 * copy_bytes)?;
        let array = || Array::zeroed(rank, copy_bytes.max(1));
        let copy_arrays = if flags.baselines { Some([array()?, array()?]) } else { None };
        let flows = flags.flows.map_or(Ok(Vec::new()), |flows| flows.connect(rank))?;
        Ok(Self { flags, rank, case, flows, buffers, copy_arrays })
    }

    /// Times and checks every contender at one of the sizes that the bench was made for.
    fn measure(&mut self, size: &Size, rivals: &Rivals) -> Result<Vec<Row>> {
        let Self { flags, rank, case, .. } = *self;
        let layouts = Layout::for_each_root(case, size, rank);
        let calls = Calls { rank, case, layouts: &layouts, addresses: self.buffers.addresses() };
        let collective = case.operation.collective();
        let posting = flags.posting;

        let mut entrants = Vec::new();
        let flows = self.flows.iter().map(|(name, context)| (name.as_str(), context));
        let is_default = self.flows.is_empty() && flags.rivals.libucc.is_none();
        for (name, context) in flows.chain(is_default.then(|| (OURS, rank.context()))) {
            entrants.push(if !case.operation.is_local() {
                // SAFETY: the buffers were made for this size and outlive the entrants. The race
                // fills and reads them only between calls.
                Entrant::new(name, unsafe { Library::new(calls, context.world(), posting) }?)
            } else {
                // SAFETY: as for the library.
                Entrant::new(name, unsafe { Local::new(calls, context, size.between(0, 0)) }?)
            });
        }
        // SAFETY: as for the library.
        entrants.extend(unsafe { rivals.entrants(calls, posting.persistent) }?);
        if let (true, Some(gpu)) = (flags.cold, &rank.gpu) {
            // SAFETY: as for the library.
            entrants.push(Entrant::new("cold", unsafe { Cold::new(calls, gpu, posting) }?));
        }
        if let (Some(gpu), Some(arrays)) = (&rank.gpu, &mut self.copy_arrays) {
            let bytes = PlainCopy::bytes(rank, case, &layouts[0])?;
            // SAFETY: the arrays were made for the longest copy.
            entrants
                .push(Entrant::new("plain-copy", unsafe { PlainCopy::new(gpu, arrays, bytes) }?));
            let suits_ucc = rank.memory == MemoryKind::Cuda && rank.node_mates.len() == rank.size();
            if matches!(collective, Some(Alltoall | Alltoallv)) && !case.in_place && suits_ucc {
                // SAFETY: as for the library.
                let scheme = unsafe { UccScheme::new(calls, gpu, size) };
                entrants.push(Entrant::new("ucc-scheme", scheme?));
            }
        }

        let volume = Volume::new(case, size, rank.size());
        let schedule = flags.schedule(volume.is_large);
        let times = timing::race(&mut entrants, calls, &mut self.buffers, schedule)?;
        let first = times[0];
        let rows = entrants.into_iter().zip(times).map(|(mut entrant, times)| {
            let route = entrant.contender.route()?;
            Ok(Row::new(entrant.name, &volume, schedule, times, &first, route))
        });
        rows.collect()
    }
}
