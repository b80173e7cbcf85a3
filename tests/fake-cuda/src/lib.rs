//! A stand-in CUDA driver, for tests on machines without a GPU. It proves logic only: its times
//! mean nothing. `README.md` says what it models.
//!
//! A test puts a child process on it with [`FakeCuda`]:
//!
//! ```no_run
//! use ucc_fake_cuda::{FakeCuda, Mode, Version};
//!
//! let driver = FakeCuda::new().version(Version::V12_8).devices(2).mode(Mode::OneQueue);
//! std::process::Command::new("ucc_perftest").envs(driver.env()).status()?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Inside that child, [`count`], [`leaks`], [`fail`] and [`fault_gpu`] watch and disturb the driver.

mod driver;
mod inspect;
mod setup;

pub use inspect::{count, fail, fault_gpu, is_active, leaks, read_reports, thread_count};
pub use setup::{FakeCuda, Mode, Version};
