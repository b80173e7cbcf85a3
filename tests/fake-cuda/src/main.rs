//! Prints the folder that holds the stand-in's `libcuda.so`, for `scripts/with-fake-cuda`.

use std::process::ExitCode;
use ucc_fake_cuda::Version;

fn main() -> ExitCode {
    let wanted = std::env::args().nth(1).unwrap_or(Version::default().name().into());
    let Some(version) = Version::ALL.into_iter().find(|version| version.name() == wanted) else {
        let known = Version::ALL.map(Version::name).join(", ");
        eprintln!("the stand-in has no driver version {wanted:?}; choose one of {known}");
        return ExitCode::FAILURE;
    };
    println!("{}", version.folder().display());
    ExitCode::SUCCESS
}
