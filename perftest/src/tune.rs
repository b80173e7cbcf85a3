//! `ucc_perftest tune`: races the algorithms, and writes the winners as selection rules.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use ucc::internals::scale::Job;
use ucc::{Collective, Datatype};

use crate::check::Buffers;
use crate::contender::{Contender, Entrant, Library, Posting};
use crate::error::{Error, Result, refuse};
use crate::launch::LaunchFlags;
use crate::layout::{Calls, Case, Layout, Operation, Side, Size};
use crate::memory::amount;
use crate::output::{self, Machine};
use crate::rank::{MemoryKind, Rank};
use crate::timing::{self, Schedule};
use crate::{cli, generate};

/// How much faster than the default an algorithm must be. Less could be noise.
const MARGIN: f64 = 1.05;
/// It must be so this many times in a row, since one race can be won by noise.
const RACES_TO_WIN: usize = 3;
/// The factor from one measured size to the next.
const FACTOR: usize = 4;
/// About so many bytes pass through a rank's buffer for each algorithm and size.
const BYTES_PER_RACE: usize = 64 << 20;

/// Measures the algorithms on this machine, and writes the fastest to a ucc.conf.
#[derive(Args, Debug)]
pub struct Tune {
    /// The collectives, with commas between them [default: all]
    #[arg(short = 'c', value_name = "NAMES", value_delimiter = ',', value_parser = cli::collective)]
    collectives: Vec<Collective>,

    /// The first count of float32 elements, per peer for alltoall [default: 1]
    #[arg(short = 'b', value_name = "COUNT", value_parser = cli::elements::<1>)]
    min_count: Option<cli::Elements>,

    /// The last count [default: 1M, or -b if that is more]
    #[arg(short = 'e', value_name = "COUNT", value_parser = cli::elements::<1>)]
    max_count: Option<cli::Elements>,

    /// The kind of memory
    #[arg(short = 'm', value_name = "MEMORY", default_value = "host", ignore_case = true)]
    memory: MemoryKind,

    /// Timed calls of each algorithm at each size [default: 20 to 500, by size]
    #[arg(short = 'n', value_name = "N", value_parser = cli::at_least::<1>)]
    iterations: Option<usize>,

    /// The file to write
    #[arg(long, value_name = "FILE", default_value = "ucc.conf")]
    output: PathBuf,

    /// Replace the file if it exists
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    launch: LaunchFlags,
}

/// The outcome of a race at one size.
struct Heat {
    /// The size that selection goes by.
    bytes: usize,
    /// How many times as fast as the default each other algorithm was.
    speedups: Vec<(&'static str, f64)>,
}

/// A range of sizes in which an algorithm beat the default.
#[derive(Debug, PartialEq)]
struct Win {
    from: usize,
    /// The first size past it, or 0 for a collective whose selection has no size.
    until: usize,
    algorithm: &'static str,
    /// The least of its speedups.
    speedup: f64,
}

impl Tune {
    /// Tunes on all ranks, and gives the status to exit with.
    pub fn run(&self) -> Result<u8> {
        let ends = cli::Ends([&self.min_count, &self.max_count]);
        let [first, last] = cli::count_range(ends.counts(), [1, 1 << 20])?;
        let sizes = generate::exponential(first, last, FACTOR);
        self.launch.run(None, self.memory, &|rank| {
            ends.remind(rank, "");
            self.run_rank(rank, &sizes)
        })
    }

    fn run_rank(&self, rank: &Rank, sizes: &[Size]) -> Result {
        let path = self.output.display();
        if rank.size() < 2 {
            refuse!("tune needs at least 2 ranks");
        }
        if rank.is_first() {
            if self.output.symlink_metadata().is_ok() && !self.force {
                refuse!(
                    "{path} exists; name another file with --output, or replace it with --force"
                );
            }
            output::ensure_writable(&self.output)?;
        }
        let machine = Machine::survey(rank)?;
        let is_wanted =
            |it: &Collective| self.collectives.is_empty() || self.collectives.contains(it);
        let collectives = Vec::from_iter(Collective::ALL.into_iter().filter(is_wanted));
        let sizes_of = |it: Collective| if it.moves_data() { sizes } else { &[Size::Even(0)] };
        let steps = collectives.iter().map(|&collective| sizes_of(collective).len()).sum();
        let bar = output::progress_bar(rank, steps);
        let mut wins = Vec::new();
        for collective in collectives {
            bar.set_message(collective.name());
            let heats = self.race(rank, collective, sizes_of(collective), || bar.inc(1))?;
            wins.extend(winners(&heats).into_iter().map(|win| (collective, win)));
        }
        drop(bar);
        if !rank.is_first() {
            return Ok(());
        }
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(true).create_new(!self.force);
        let text = self.configuration(&machine, &wins);
        (file.open(&self.output).and_then(|mut file| file.write_all(text.as_bytes())))
            .map_err(|error| Error::Failed(format!("cannot write {path}: {error}")))?;
        let lines: String = wins.iter().map(|win| describe(win) + "\n").collect();
        let rules = wins.len();
        // The job that reads the file may start in another folder.
        let path = std::path::absolute(&self.output).unwrap_or_else(|_| self.output.clone());
        let path = path.to_string_lossy().replace('\'', r"'\''");
        output::print(format!(
            "{lines}Wrote {rules} rule(s). To use them: export UCC_CONFIG_FILE='{path}'"
        ))
    }

    /// Races a collective's algorithms against the default, each in a context that forces it.
    fn race(
        &self,
        rank: &Rank,
        collective: Collective,
        sizes: &[Size],
        step: impl Fn(),
    ) -> Result<Vec<Heat>> {
        let datatype = Datatype::Float32;
        let case = Case::plain(Operation::Collective(collective), datatype);
        let mut buffers = Buffers::for_sizes(rank, &case, sizes, 0)?;

        let mut contexts = vec![(None, rank.connect(&[("TUNE", "")])?)];
        let layers = ucc::internals::layers();
        for algorithm in layers.iter().flat_map(|layer| layer.algorithms) {
            if algorithm.collective == collective {
                let rule = format!("{collective}:inf:@{}", algorithm.name);
                contexts.push((Some(algorithm.name), rank.connect(&[("TUNE", &rule)])?));
            }
        }

        let mut heats = Vec::new();
        for size in sizes {
            let layouts = Layout::for_each_root(&case, size, rank);
            let addresses = buffers.addresses();
            let calls = Calls { rank, case: &case, layouts: &layouts, addresses };
            let (mut entrants, mut names) = (Vec::new(), Vec::new());
            for (forced, context) in &contexts {
                // SAFETY: the buffers were made for this size and outlive the entrants. The race
                // fills and reads them only between calls.
                let mut library =
                    unsafe { Library::new(calls, context.world(), Posting::default()) }?;
                // An algorithm that cannot take this call leaves it to the default.
                let name = library.route()?.algorithm.unwrap_or_default();
                if forced.is_none_or(|forced| forced == name) && !names.contains(&name) {
                    entrants.push(Entrant::new(name, library));
                    names.push(name);
                }
            }
            let at_root = Layout::new(&case, size, 0, 0, rank.size());
            let bytes = at_root.extent(Side::Src).max(at_root.extent(Side::Dst)) * datatype.bytes();
            let iterations =
                self.iterations.unwrap_or((BYTES_PER_RACE / bytes.max(1)).clamp(20, 500));
            let plan = Schedule::isolated(iterations.div_ceil(10), iterations);
            let mut speedups = vec![f64::INFINITY; names.len()];
            for _ in 0..RACES_TO_WIN {
                let times = timing::race(&mut entrants, calls, &mut buffers, plan)?;
                for (least, time) in speedups.iter_mut().zip(&times) {
                    *least = least.min(times[0].p50 / time.p50);
                }
                if speedups.iter().all(|&speedup| speedup < MARGIN) {
                    break;
                }
            }
            let speedups = names.into_iter().zip(speedups).collect();
            let job = Job::new(collective, size.between(0, 0) * datatype.bytes(), 1, rank.size());
            heats.push(Heat { bytes: job.collective_bytes(), speedups });
            step();
        }
        Ok(heats)
    }

    fn configuration(&self, machine: &Machine, wins: &[(Collective, Win)]) -> String {
        let (ranks, memory) =
            (machine.ranks, if self.memory.is_device() { "cuda" } else { "host" });
        let hardware = [&machine.processors[..], &machine.devices].concat().join(", ");
        let mut text =
            format!("# From ucc_perftest tune: {ranks} ranks, {memory} memory, {hardware}\n");
        text.extend(wins.iter().map(|win| format!("# {}\n", describe(win))));
        let rule = |(collective, win): &(Collective, Win)| {
            let Win { from, until, algorithm, .. } = win;
            let last = until.checked_sub(1).map_or("inf".into(), |last| last.to_string());
            format!("{collective}:{from}-{last}:{memory}:[{ranks}]:inf:@{algorithm}")
        };
        match Vec::from_iter(wins.iter().map(rule)).join("#") {
            rules if rules.is_empty() => text + "# No algorithm beat the default.\n",
            rules => format!("{text}UCC_TUNE={rules}\n"),
        }
    }
}

fn describe((collective, win): &(Collective, Win)) -> String {
    let sizes = match win.until {
        0 => "at every size".into(),
        until => format!("from {} to {}", amount(win.from), amount(until)),
    };
    let Win { algorithm, speedup, .. } = win;
    format!("{collective} {sizes}: {algorithm} is {speedup:.2} times as fast as the default")
}

/// The ranges in which the default lost. Each reaches halfway to the next size on either side.
fn winners(heats: &[Heat]) -> Vec<Win> {
    let mut wins: Vec<Win> = Vec::new();
    for group in heats.chunk_by(|a, b| a.bytes == b.bytes) {
        // Where one rule covers several heats, their geometric mean decides.
        let mean = |&(name, _): &(&'static str, f64)| {
            let of = |heat: &Heat| Some(heat.speedups.iter().find(|it| it.0 == name)?.1.ln());
            Some((name, (group.iter().map(of).sum::<Option<f64>>()? / group.len() as f64).exp()))
        };
        let best = group[0].speedups.iter().filter_map(mean).max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((algorithm, speedup)) = best.filter(|best| best.1 >= MARGIN) else { continue };
        let (from, until) = (group[0].bytes / FACTOR.isqrt(), group[0].bytes * FACTOR.isqrt());
        match wins.last_mut() {
            Some(last) if last.algorithm == algorithm && last.until == from => {
                (last.until, last.speedup) = (until, last.speedup.min(speedup));
            }
            _ => wins.push(Win { from, until, algorithm, speedup }),
        }
    }
    wins
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heat(bytes: usize, ring: f64, bruck: f64) -> Heat {
        Heat { bytes, speedups: vec![("direct", 1.0), ("ring", ring), ("bruck", bruck)] }
    }

    fn ranges(heats: &[Heat]) -> Vec<(usize, usize, &str)> {
        winners(heats).iter().map(|win| (win.from, win.until, win.algorithm)).collect()
    }

    #[test]
    fn clear_wins_become_ranges_and_neighbours_merge() {
        let heats =
            [heat(4, 0.5, 2.0), heat(16, 1.02, 0.9), heat(64, 1.5, 1.2), heat(256, 1.3, 0.1)];
        assert_eq!(ranges(&heats), [(2, 8, "bruck"), (32, 512, "ring")]);
    }

    #[test]
    fn a_rule_without_sizes_must_win_on_the_whole() {
        assert_eq!(ranges(&[heat(0, 2.0, 1.2), heat(0, 0.4, 1.1)]), [(0, 0, "bruck")]);
    }
}
