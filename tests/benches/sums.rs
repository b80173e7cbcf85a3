//! The time of the reproducible mode over that of the default, on one node and across nodes:
//! `cargo bench -p ucc-tests --bench sums`. Arguments such as `2x4`, for 2 nodes of 4 ranks, pick
//! the layouts. Nodes are pretended, and need UCX.
//!
//! Each rank has a context in either mode, and the two take turns. A figure is the median of the
//! turns' ratios, and a turn's time is that of its slowest rank.

use std::process::Command;
use std::time::Instant;

use ucc::Collective::{self, Allreduce, Reduce, ReduceScatter, ReduceScatterv};
use ucc::launch::Launcher;
use ucc::{Context, Datatype, Memory, Op, Result, Team, raw};

const LAYOUTS: [&str; 7] = ["1x2", "1x3", "1x4", "1x8", "4x1", "2x2", "2x4"];
/// Those of the whole vector.
const BYTES: [usize; 5] = [64, 4 << 10, 64 << 10, 1 << 20, 16 << 20];
const TURNS: usize = 9;
const TURN_SECONDS: f64 = 0.004;

/// The seconds of a call on the slowest rank.
fn time(team: &Team, call: &raw::Call, calls: usize) -> Result<f64> {
    // SAFETY: the call's buffers outlive each wait.
    let mut request = unsafe { team.raw().init(call) }?;
    let mut run = || request.post().and_then(|()| request.wait());
    run()?;
    team.barrier()?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| run())?;
    let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
    team.run(ucc::Allreduce::in_place(&mut seconds, Op::Max))?;
    Ok(seconds[0])
}

fn ratio(teams: [&Team; 2], collective: Collective, in_place: bool, bytes: usize) -> Result<f64> {
    let size = teams[0].size();
    let count = (bytes / 4).next_multiple_of(size);
    let (mut src, mut dst) = (vec![1.0_f32; count], vec![1.0_f32; count]);
    let side = |data: &mut [f32], count| {
        raw::Buffer::new(data.as_mut_ptr().cast(), count, Datatype::Float32, Memory::Host)
    };
    let dst_count = if matches!(collective, Allreduce | Reduce) { count } else { count / size };
    let mut call = raw::Call::new(collective, side(&mut src, count), side(&mut dst, dst_count));
    call.in_place = in_place;
    let counts = vec![count / size; size];
    if collective == ReduceScatterv {
        let counts = raw::Counts::Usize(&counts);
        call.dst = call.dst.with_elements(raw::Elements::Blocks { counts, displacements: None });
    }
    let calls = (TURN_SECONDS / time(teams[0], &call, 2)?).ceil() as usize;
    let mut ratios = Vec::new();
    for turn in 0..TURNS {
        let mut seconds = [0.0; 2];
        for mode in [turn % 2, 1 - turn % 2] {
            seconds[mode] = time(teams[mode], &call, calls)?;
        }
        ratios.push(seconds[1] / seconds[0]);
    }
    ratios.sort_by(f64::total_cmp);
    Ok(ratios[TURNS / 2])
}

fn rank() -> Result<()> {
    let build = |reproducible| Context::builder().reproducible(reproducible).build();
    let contexts = [build(false)?, build(true)?];
    let teams = contexts.each_ref().map(Context::world);
    let calls = [Allreduce, Reduce, ReduceScatter, ReduceScatterv].map(|it| (it, false));
    for (collective, in_place) in calls.into_iter().chain([(Allreduce, true)]) {
        let mut row =
            format!("{:20}", format!("{collective}{}", [" ", " in place"][in_place as usize]));
        for bytes in BYTES {
            row += &format!("{:10.2}", ratio(teams, collective, in_place, bytes)?);
        }
        if teams[0].rank() == 0 {
            println!("{row}");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if std::env::var_os("UCC_RANK").is_some() {
        return rank();
    }
    let program = std::env::current_exe().expect("this program has a file");
    let mut layouts = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    if layouts.is_empty() {
        layouts.extend(LAYOUTS.map(String::from));
    }
    for layout in layouts {
        let numbers = layout.split_once('x').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let (nodes, ranks_each): (usize, usize) = numbers.expect("a layout is NODESxRANKS");
        let sizes = String::from_iter(BYTES.map(|bytes| format!("{bytes:10}")));
        println!("{:20}{sizes}", format!("{layout}, bytes:"));
        let outcome = Launcher::new(nodes * ranks_each).run(|rank| {
            let mut command = Command::new(&program);
            command.env("UCC_NODE_ID", (rank / ranks_each).to_string());
            command
        })?;
        assert_eq!(outcome.exit_code(), 0, "the job of {layout} has failed");
    }
    Ok(())
}
