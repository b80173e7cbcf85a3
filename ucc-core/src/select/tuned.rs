//! A setting's values by transport and by section of the file.

use ucc_plan::Topology;

use crate::Result;
use crate::config::names::{means, transport_in};
use crate::config::section::TeamCondition;
use crate::config::{AnySetting, Config, Entry, Setting, Value, core};

/// UCC runs every host call on this transport, so its users keep their tuning under that name.
const UCP: &str = "ucp";

/// Transports of UCC's that this library lacks. Their tuning names algorithms of their own.
const ABSENT: [&str; 5] = ["nccl", "rccl", "sharp", "mlx5", "self"];

struct Given<T> {
    /// In lower case. It is empty for a setting that exists only once.
    transport: String,
    section: Option<TeamCondition>,
    value: T,
}

/// All values of one setting, from the weakest to the strongest.
pub(super) struct Tuned<T>(Vec<Given<T>>);

impl<T> Tuned<T> {
    /// Reads `setting`. `resolve` takes each value with its transport and entry.
    pub fn read<V: Value>(
        config: &Config,
        setting: &Setting<V>,
        resolve: impl Fn(V, &str, &Entry) -> Result<T>,
    ) -> Result<Self> {
        let mut untuned = Vec::new();
        for (name, entry) in config.entries() {
            if let Some(transport) = transport_in(name, core::USE_TUNING.name())
                && !entry.read(&core::USE_TUNING)?
            {
                untuned.push(transport.to_lowercase());
            }
        }
        let sections = config.sections().map(|(condition, entries)| (Some(condition), entries));
        let mut all = Vec::new();
        for (section, entries) in [(None, config.entries())].into_iter().chain(sections) {
            for (name, entry) in entries.iter().filter(|(name, _)| means(name, setting)) {
                let transport = transport_in(name, setting.name()).unwrap_or("").to_lowercase();
                let is_off = section.is_some() && untuned.contains(&transport);
                if !is_off && !ABSENT.contains(&transport.as_str()) {
                    let value = resolve(entry.read(setting)?, &transport, entry)?;
                    all.push(Given { transport, section, value });
                }
            }
        }
        Ok(Self(all))
    }

    /// Every value, whichever teams it is for.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|given| &given.value)
    }

    /// The value for a team that uses `transport`.
    pub fn get(&self, transport: &str, topology: &Topology) -> Option<&T> {
        let fits = |given: &&Given<T>| {
            given.transport.eq_ignore_ascii_case(transport)
                && given.section.is_none_or(|section| section.holds(topology))
        };
        self.0.iter().rev().find(fits).map(|given| &given.value)
    }

    /// The value of `ucp` for a team that does not use it. Sections are left out, since their
    /// figures were measured on UCX.
    pub fn borrowed(&self, transports: &[&str]) -> Option<&T> {
        let given = self.0.iter().find(|given| given.transport == UCP && given.section.is_none());
        given.filter(|_| !transports.contains(&UCP)).map(|given| &given.value)
    }
}
