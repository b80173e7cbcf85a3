//! The environment that puts a child process on the stand-in.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The CUDA version of the simulated driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// No batched copy.
    V12_4,
    /// `cuMemcpyBatchAsync`.
    V12_8,
    /// Also `cuMemcpyBatchAsync_v2`.
    #[default]
    V13_0,
    /// Refuses stream writes to another GPU's memory.
    V13_1,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: [Self; 4] = [Self::V12_4, Self::V12_8, Self::V13_0, Self::V13_1];

    /// For example `"12.8"`.
    pub fn name(self) -> &'static str {
        ["12.4", "12.8", "13.0", "13.1"][self as usize]
    }

    /// The folder that holds this version's `libcuda.so`.
    pub fn folder(self) -> PathBuf {
        Path::new(env!("OUT_DIR")).join(self.name())
    }
}

/// Behaviour that a real driver may show and that correct code survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// All streams of a context share one in-order queue.
    OneQueue,
    /// Allocating, pinning, freeing, unmapping, setting access, opening or closing an IPC handle and
    /// loading a module wait for all streams of the context.
    Draining,
    /// As `Draining`, and other threads cannot submit work meanwhile.
    DriverLock,
    /// Stream memory operations fail with `CUDA_ERROR_NOT_SUPPORTED`.
    NoMemOps,
    /// A process that ends with driver objects alive lists them and exits with status 70.
    LeakCheck,
    /// Freeing memory that another process has open, which CUDA leaves undefined, is a fault.
    StrictIpc,
}

impl Mode {
    pub(crate) const ALL: [Self; 6] = [
        Self::OneQueue,
        Self::Draining,
        Self::DriverLock,
        Self::NoMemOps,
        Self::LeakCheck,
        Self::StrictIpc,
    ];

    pub(crate) fn name(self) -> &'static str {
        ["one-queue", "draining", "driver-lock", "no-memops", "leak-check", "strict-ipc"]
            [self as usize]
    }
}

/// A simulated machine: by default driver 13.0 and one GPU.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FakeCuda {
    version: Version,
    variables: BTreeMap<&'static str, OsString>,
}

impl FakeCuda {
    /// The default machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the driver version.
    pub fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    /// Sets the number of GPUs, which may be 0.
    pub fn devices(self, count: usize) -> Self {
        self.set("FAKE_CUDA_DEVICES", count.to_string())
    }

    /// Gives peer access only within groups of `size` consecutive GPUs; 1 means none at all.
    pub fn peer_group(self, size: usize) -> Self {
        self.set("FAKE_CUDA_PEER_GROUP", size.to_string())
    }

    /// Limits what one process may allocate on a GPU, counting freed memory that peers keep open.
    pub fn memory_mib(self, mib: usize) -> Self {
        self.set("FAKE_CUDA_MEMORY_MIB", mib.to_string())
    }

    /// Sets the usual bound of the delay before a stream operation; 0 turns delays off.
    pub fn delay_us(self, microseconds: u64) -> Self {
        self.set("FAKE_CUDA_DELAY_US", microseconds.to_string())
    }

    /// Seeds the delays and the order of copies within a batch.
    pub fn seed(self, seed: u64) -> Self {
        self.set("FAKE_CUDA_SEED", seed.to_string())
    }

    /// Prints the broken rule behind each error that the driver returns.
    pub fn log(self) -> Self {
        self.set("FAKE_CUDA_LOG", "1")
    }

    /// Adds a mode.
    pub fn mode(self, mode: Mode) -> Self {
        self.append("FAKE_CUDA_MODES", mode.name())
    }

    /// Makes the `nth` call (from 1) of `name` in each process return `code`.
    pub fn fail(self, name: &str, nth: u64, code: u32) -> Self {
        self.append("FAKE_CUDA_FAIL", &format!("{name}:{nth}:{code}"))
    }

    /// Makes every call of `name` return `code`.
    pub fn fail_always(self, name: &str, code: u32) -> Self {
        self.append("FAKE_CUDA_FAIL", &format!("{name}:all:{code}"))
    }

    /// Makes each process write its counters into `folder` at exit, for [`crate::read_reports`].
    pub fn report_to(self, folder: &Path) -> Self {
        self.set("FAKE_CUDA_REPORT", folder)
    }

    /// The variables to give to [`std::process::Command::envs`].
    pub fn env(&self) -> Vec<(String, OsString)> {
        let mut path = self.version.folder().into_os_string();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            path.extend([":".into(), inherited]);
        }
        let variables = self.clone().set("LD_LIBRARY_PATH", path).variables;
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    fn set(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name, value.into());
        self
    }

    fn append(mut self, name: &'static str, item: &str) -> Self {
        self.variables.entry(name).or_default().push(format!("{item},"));
        self
    }
}
