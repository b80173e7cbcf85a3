//! The command line of the driver-contract suite.

use clap::{Parser, Subcommand};
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use ucc_cuda_contract::contract::{Answers, CASES, Case};
use ucc_cuda_contract::gpu::{self, Gpu};
use ucc_cuda_contract::probes::PROBES;
use ucc_cuda_contract::process::{again, supervise};
use ucc_cuda_contract::{cu, driver, exchange, peer};

/// Asks the CUDA driver what ucc-rs assumes about it, and prints the answers.
#[derive(Parser)]
struct Arguments {
    /// The GPU's ordinal
    #[arg(long, global = true, default_value_t = 0)]
    device: usize,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Name the driver and every visible GPU
    Devices,
    /// Ask the contract's questions: all cases, each in a child with a timeout, or one
    Contract { case: Option<String> },
    /// Take the measurements: all probes, each in a child with a timeout, or one
    Probes { probe: Option<String> },
    /// Load every kernel of these PTX files
    Load { files: Vec<PathBuf> },
    /// Allocate, launch one kernel and read back, to see whether a tool can run anything here
    Trivial,
    /// Keep every GPU open and idle until the input closes
    Hold,
    /// Run a small alltoall between three processes
    Exchange(exchange::Options),
    #[command(hide = true)]
    Peer,
}

fn devices() {
    cu!(cuInit(0));
    let version = gpu::version();
    let simulated = if driver::symbol("fake_cuda_marker").is_some() { " (simulated)" } else { "" };
    println!("driver: CUDA {}.{}{simulated}", version / 1000, version % 1000 / 10);
    for device in 0..cu!(cuDeviceGetCount(_)) {
        let mut name = [0_u8; 256];
        cu!(cuDeviceGetName(&mut name, 255, device));
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let [major, minor, sms] =
            [75, 76, 16].map(|which| cu!(cuDeviceGetAttribute(_, which, device)));
        let mib = cu!(cuDeviceTotalMem_v2(_, device)) >> 20;
        println!("GPU {device}: {name}, sm_{major}{minor}, {sms} SMs, {mib} MiB");
    }
}

fn hold() {
    const COMPUTE_MODE: u32 = 20;
    cu!(cuInit(0));
    for device in 0..cu!(cuDeviceGetCount(_)) {
        // In any mode but the default, a context would lock the others out.
        if cu!(cuDeviceGetAttribute(_, COMPUTE_MODE, device)) == 0 {
            cu!(cuDevicePrimaryCtxRetain(_, device));
        }
    }
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
}

fn trivial(device: usize) -> bool {
    let gpu = Gpu::open(device);
    let (to, from) = (gpu.filled(0, 4096), gpu.filled(7, 4096));
    gpu.launch(c"probe_copy", [1, 256], &[to, from, 4096]);
    gpu.holds(to, 7, 4096)
}

fn run_one(cases: &[Case], name: &str, device: usize) -> bool {
    let Some((_, case)) = cases.iter().find(|case| case.0 == name) else {
        let names: Vec<_> = cases.iter().map(|case| case.0).collect();
        eprintln!("cuda-contract: no case {name:?}; choose one of {}", names.join(", "));
        return false;
    };
    let mut answers = Answers::default();
    case(device, &mut answers);
    !answers.failed
}

fn run_all(cases: &[Case], limit: Duration) -> bool {
    let passes = |&(name, _): &Case| {
        println!("{name}");
        let child = again().args(std::env::args_os().skip(1)).arg(name).spawn().expect("a child");
        match supervise(vec![child], limit) {
            Some(status) if status.success() => return true,
            Some(status) => println!("  FAILED  {name}: {status}"),
            None => println!("  FAILED  {name}: no answer in {limit:?}"),
        }
        false
    };
    cases.iter().filter(|case| !passes(case)).count() == 0
}

fn read_ptx(file: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(file).map_err(|error| error.to_string())?;
    let text = text.trim_end_matches('\0');
    let is_ptx = text.contains(".version") && !text.contains('\0');
    if is_ptx { Ok(text.into()) } else { Err("it is not PTX text".into()) }
}

fn load(device: usize, files: &[PathBuf]) -> bool {
    Gpu::open(device);
    files.iter().all(|file| {
        let complain = |why| eprintln!("cuda-contract: {}: {why}", file.display());
        let Ok(ptx) = read_ptx(file).map_err(complain) else { return false };
        let started = std::time::Instant::now();
        gpu::load_all(&ptx);
        let (name, kernels) =
            (file.file_name().unwrap_or_default(), ptx.matches(".entry ").count());
        println!("{}: {kernels} kernels load in {:.1?}", name.display(), started.elapsed());
        true
    })
}

fn main() -> ExitCode {
    let Arguments { device, action } = Arguments::parse();
    let passed = match action {
        Action::Contract { case: Some(name) } => run_one(CASES, &name, device),
        Action::Contract { case: None } => run_all(CASES, Duration::from_secs(15)),
        Action::Probes { probe: Some(name) } => run_one(PROBES, &name, device),
        Action::Probes { probe: None } => run_all(PROBES, Duration::from_secs(25)),
        Action::Load { files } => load(device, &files),
        Action::Exchange(options) => exchange::run(device, options),
        Action::Devices => {
            devices();
            true
        }
        Action::Trivial => trivial(device),
        Action::Hold => {
            hold();
            true
        }
        Action::Peer => {
            peer::serve(device);
            true
        }
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
