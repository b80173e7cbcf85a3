//! The simulated machine, read once from the environment.

use crate::Mode;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::str::FromStr;
use std::sync::LazyLock;
use std::{env, process};

pub struct Settings {
    /// The machine's own number for each ordinal.
    pub visible: Vec<usize>,
    pub peer_group: usize,
    pub nvlink_group: usize,
    pub memory: usize,
    pub delay_us: u64,
    pub seed: u64,
    pub log: bool,
    modes: Vec<Mode>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    visible: visible_devices(number("FAKE_CUDA_DEVICES", 1).min(64)),
    peer_group: number("FAKE_CUDA_PEER_GROUP", 64).max(1),
    nvlink_group: number("FAKE_CUDA_NVLINK_GROUP", 1).max(1),
    memory: number::<usize>("FAKE_CUDA_MEMORY_MIB", 4096).saturating_mul(1 << 20),
    delay_us: number("FAKE_CUDA_DELAY_US", 100),
    seed: seed_of_this_rank(),
    log: number("FAKE_CUDA_LOG", 0) != 0,
    modes: list("FAKE_CUDA_MODES", |name| Mode::ALL.into_iter().find(|mode| mode.name() == name)),
});

pub fn mode(mode: Mode) -> bool {
    SETTINGS.modes.contains(&mode)
}

/// A mistyped setting must not let a test pass on a gentler machine than it asked for.
fn reject(name: &str, value: &str) -> ! {
    eprintln!("stand-in CUDA driver: {name} cannot be {value:?} (see tests/fake-cuda/README.md)");
    process::exit(2)
}

fn number<T: FromStr>(name: &str, default: T) -> T {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| reject(name, &text)))
}

pub fn list<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Vec<T> {
    let text = env::var(name).unwrap_or_default();
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| parse(item).unwrap_or_else(|| reject(name, item))).collect()
}

/// Ranks must fall out of step, so their rank variables go into the seed.
fn seed_of_this_rank() -> u64 {
    let mut hasher = DefaultHasher::new();
    number("FAKE_CUDA_SEED", 1u64).hash(&mut hasher);
    let ranks = env::vars_os().filter(|(name, _)| name.as_encoded_bytes().ends_with(b"RANK"));
    ranks.for_each(|variable| variable.hash(&mut hasher));
    hasher.finish()
}

pub fn uuid(device: usize) -> [u8; 16] {
    let mut uuid = *b"?simulated GPU..";
    uuid[0] = device as u8;
    uuid
}

/// As in CUDA, the list ends at the first entry that names no device.
fn visible_devices(count: usize) -> Vec<usize> {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return (0..count).collect() };
    let hex = |device| uuid(device).map(|byte| format!("{byte:02x}")).concat();
    let find = |entry: &str| match entry.strip_prefix("GPU-") {
        Some(prefix) => {
            (0..count).find(|&device| hex(device).starts_with(&prefix.replace('-', "")))
        }
        None => entry.parse().ok().filter(|&device| device < count),
    };
    list.split(',').map(str::trim).map_while(find).collect()
}
