//! Shows what the library has, how it is set up, and what it would select.

mod explain;
mod listing;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use ucc::internals::select::Selector;
use ucc::{Config, Result, internals};
use ucc_tools::table;

/// Shows what the library has, how it is set up, and what it would select.
///
/// It reads UCC_* variables and ucc.conf as a job does, so it also checks them. With no option it
/// shows the version and the components.
#[derive(Parser)]
#[command(name = "ucc_info")]
struct Arguments {
    /// Show the version
    #[arg(short, long, visible_short_alias = 'V')]
    version: bool,

    /// Show how this program was built
    #[arg(short, long)]
    build: bool,

    /// Show the layers' default scores, which those of TUNE rules compete with
    #[arg(short, long)]
    scores: bool,

    /// Show which components are usable here, and why others are not
    #[arg(short = 't', long)]
    components: bool,

    /// Show every setting with its help and value, as a ucc.conf
    #[arg(short = 'c', long)]
    config: bool,

    /// Show every algorithm with its name and number for TUNE
    #[arg(short = 'A', long)]
    algorithms: bool,

    // Not API: it writes the settings page of the manual.
    #[arg(long, exclusive = true, hide = true)]
    markdown: bool,

    // UCC needs `-caf` for what `-c` shows here.
    #[arg(short, hide = true)]
    all: bool,
    #[arg(short, hide = true)]
    full: bool,

    #[command(flatten)]
    call: explain::Call,
}

fn report(arguments: &Arguments) -> Result<String> {
    let Arguments { version, build, scores, components, config, algorithms, ref call, .. } =
        *arguments;
    if arguments.markdown {
        return Ok(listing::settings_page());
    }
    let is_bare =
        !(version || build || scores || components || config || algorithms || call.is_given());
    let mut parts = Vec::new();
    if version || is_bare {
        parts.push(format!("# ucc-rs version={}\n", env!("CARGO_PKG_VERSION")));
    }
    parts.extend(build.then(listing::build));
    parts.extend(scores.then(listing::scores));
    if components || is_bare || config || call.is_given() {
        let settings = Config::from_env()?;
        settings.init_logging()?;
        settings.validate(&internals::settings())?;
        let selector = Selector::new(&settings, &internals::layers())?;
        if components || is_bare {
            parts.push(listing::components(&settings)?);
        }
        parts.extend(config.then(|| listing::settings(&settings)));
        parts.extend(call.explain(&settings, &selector)?);
    }
    parts.extend(algorithms.then(listing::algorithms));
    Ok(parts.join("\n"))
}

fn main() -> ExitCode {
    let write = |text: String| match std::io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(()),
    };
    match report(&Arguments::parse()).map_err(|error| error.to_string()).and_then(write) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ucc_info: {error}");
            ExitCode::FAILURE
        }
    }
}
