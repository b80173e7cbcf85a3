//! `ucc_perftest race`: several collectives and libraries in one job, as ratios of paired times.

use clap::Args;
use serde::Serialize;
use ucc::{Collective, Datatype};

use crate::check::{Buffers, Input};
use crate::cli;
use crate::contender::{Entrant, Library, Posting};
use crate::error::{Result, refuse};
use crate::launch::LaunchFlags;
use crate::layout::{Calls, Case, Layout, Operation, Size};
use crate::output::{self, Format, Machine, cells};
use crate::rank::{MemoryKind, Rank};
use crate::rivals::{OURS, RivalFlags, Rivals};
use crate::timing::{self, Paired};

const DATATYPE: Datatype = Datatype::Float32;

/// Races libraries on float32 in host memory.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Race {
    /// The collectives, separated by commas
    #[arg(short = 'c', value_name = "NAMES", value_delimiter = ',', value_parser = cli::collective)]
    #[arg(default_value = "alltoall,alltoallv,allreduce,allgather,reduce_scatter,bcast,barrier")]
    collectives: Vec<Collective>,

    /// The sizes of a block, separated by commas
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = block_bytes)]
    #[arg(default_value = "8,256,4k,64k,1M,8M")]
    bytes: Vec<usize>,

    /// How much of the input is written before each call
    #[arg(long, value_name = "KIND", default_value = "static")]
    input: Input,

    /// How to print the results
    #[arg(long, default_value = "table")]
    format: Format,

    #[command(flatten)]
    rivals: RivalFlags,

    #[command(flatten)]
    launch: LaunchFlags,
}

fn block_bytes(text: &str) -> Result<usize, String> {
    let bytes = Some(cli::count(text)?).filter(|bytes| bytes % DATATYPE.bytes() == 0);
    bytes.ok_or_else(|| "a block of float32 has a multiple of 4 bytes".into())
}

/// One contender in one collective at one size.
#[derive(Serialize)]
struct Row {
    collective: &'static str,
    block_bytes: usize,
    contender: String,
    #[serde(flatten)]
    paired: Paired,
    mpi_version: Option<String>,
}

impl Race {
    /// Runs the race on all ranks, and gives the status to exit with.
    pub fn run(&self) -> Result<u8> {
        if !self.rivals.any() {
            refuse!("race needs a library to time: give --vs or --libucc");
        }
        let libraries = self.rivals.load(&self.launch, MemoryKind::Host)?;
        let work = |rank: &Rank| libraries.run(rank, |rivals| self.run_rank(rank, rivals));
        self.launch.run(None, MemoryKind::Host, &work)
    }

    fn run_rank(&self, rank: &Rank, rivals: &Rivals) -> Result {
        #[derive(Serialize)]
        struct Json {
            input: Input,
            results: Vec<Row>,
        }

        let (machine, mut results) = (Machine::survey(rank)?, Vec::new());
        for &collective in &self.collectives {
            for &bytes in if collective.moves_data() { &self.bytes[..] } else { &[0] } {
                let rows = self.measure(rank, rivals, collective, bytes)?;
                if rank.is_first() && self.format == Format::Table {
                    if results.is_empty() {
                        output::print(titles(&machine, &rows))?;
                    }
                    output::print(line(&rows))?;
                }
                results.extend(rows);
            }
        }
        if rank.is_first() && self.format == Format::Json {
            output::print_json("race", Some(&machine), &Json { input: self.input, results })?;
        }
        Ok(())
    }

    fn measure(
        &self,
        rank: &Rank,
        rivals: &Rivals,
        collective: Collective,
        block_bytes: usize,
    ) -> Result<Vec<Row>> {
        let mut case = Case::plain(Operation::Collective(collective), DATATYPE);
        if collective.has_root() {
            case.roots = (0..rank.size()).collect();
        }
        case.bcast_from_source = true;
        let size = Size::Even(block_bytes / DATATYPE.bytes());
        let mut buffers = Buffers::from_malloc(rank, &case, &size)?;
        let layouts = Layout::for_each_root(&case, &size, rank);
        let calls = Calls { rank, case: &case, layouts: &layouts, addresses: buffers.addresses() };

        // SAFETY: the buffers were made for this size and outlive the entrants. The race fills and
        // reads them only between calls.
        let mut entrants = unsafe { rivals.entrants(calls, false) }?;
        if self.rivals.libucc.is_none() {
            // SAFETY: as above.
            let ours = unsafe { Library::new(calls, rank.world(), Posting::default()) };
            entrants.insert(0, Entrant::new(OURS, ours?));
        }
        let times = timing::race_in_pairs(&mut entrants, calls, &mut buffers, self.input)?;
        let rows = entrants.into_iter().zip(times).map(|(mut entrant, paired)| {
            let (collective, contender) = (collective.name(), entrant.name);
            let mpi_version = entrant.contender.route()?.mpi_version;
            Ok(Row { collective, block_bytes, contender, paired, mpi_version })
        });
        rows.collect()
    }
}

fn titles(machine: &Machine, rows: &[Row]) -> String {
    let names = rows[1..].iter().map(|row| row.contender.as_str());
    format!(
        "{} ranks, {}. After {OURS}'s time come the others' times over it.\n{:15}{}",
        machine.ranks,
        machine.processors.join(", "),
        "Collective",
        cells(["Block", "Time, us"].into_iter().chain(names))
    )
}

fn line(rows: &[Row]) -> String {
    let Row { collective, block_bytes, paired, .. } = &rows[0];
    let numbers = [paired.time_us].into_iter().chain(rows[1..].iter().map(|row| row.paired.ratio));
    let numbers = numbers.map(|number| format!("{number:.2}"));
    format!("{collective:15}{}{}", cells([block_bytes]), cells(numbers))
}
