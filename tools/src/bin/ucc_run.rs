//! Starts a program as the ranks of a job on this node.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use clap::Parser;
use ucc::launch::{Launcher, Outcome};

/// What a shell exits with when it cannot start a command.
const CANNOT_START: u8 = 127;

/// Starts a program as the ranks of a job on this node.
///
/// Each rank gets UCC_RANK and UCC_WORLD_SIZE. If one fails or a signal comes, all ranks end, and
/// the exit status is that of the first to fail, or 128 plus the signal.
#[derive(Parser)]
#[command(name = "ucc_run", version)]
struct Arguments {
    /// The number of ranks
    #[arg(short = 'n', long = "np", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=ucc::launch::MAX_RANKS as i64))]
    ranks: u32,

    /// Give each rank cores of its own, if there are enough
    #[arg(long)]
    bind: bool,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let Arguments { ranks, bind, keep_going, command } = Arguments::parse_from(arguments());
    let launcher = Launcher::new(ranks as usize).bind(bind).keep_going(keep_going);
    let outcome = launcher.run(|_| {
        let mut rank = Command::new(&command[0]);
        rank.args(&command[1..]);
        rank
    });
    match outcome {
        Ok(Outcome::Success) => ExitCode::SUCCESS,
        Ok(outcome) => {
            eprintln!("ucc_run: {outcome}");
            outcome.exit_code().into()
        }
        Err(error) => {
            eprintln!("ucc_run: {error}");
            CANNOT_START.into()
        }
    }
}

/// The command line, with a leading `-np` read as mpirun reads it.
fn arguments() -> impl Iterator<Item = OsString> {
    let respell = |(index, word)| if index == 1 && word == "-np" { "--np".into() } else { word };
    std::env::args_os().enumerate().map(respell)
}
