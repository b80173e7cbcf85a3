//! Typed settings, read from the environment and from `ucc.conf`.
//!
//! From weakest to strongest, a value comes from its default, the file, `UCC_X` in the
//! environment, a client's `OMPI_UCC_X`, and [`Config::set`].

pub mod core;
mod file;
pub mod names;
pub mod section;
mod setting;
#[cfg(test)]
mod tests;
pub mod tuning;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

pub use self::core::SETTINGS;
use crate::host::digest;
use crate::{Error, ErrorKind, Result, logging};
pub use file::decode;
use section::{Machine, Section, TeamCondition};
pub use setting::{AnySetting, Setting};
pub use tuning::{BySize, Pipeline, Tune};
pub use value::{Bytes, FastPathList, NameList, Switch, Value};

/// One value as the user gave it.
#[derive(Clone)]
pub struct Entry {
    /// The name with its prefixes.
    pub variable: String,
    /// The text, not yet parsed.
    pub value: String,
    /// Where it was given.
    pub origin: String,
}

/// Entries by their names without prefix.
pub type Entries = BTreeMap<String, Entry>;

// The job's key is a secret, and a configuration may well end up in a log.
impl fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = if self.variable.ends_with("_KEY") { "(hidden)" } else { &self.value };
        write!(formatter, "{}={value} ({})", self.variable, self.origin)
    }
}

impl Entry {
    /// Parses the value.
    pub fn read<T: Value>(&self, setting: &Setting<T>) -> Result<T> {
        setting.read(&self.value).map_err(|why| self.refuse(&why))
    }

    /// The error for a bad value.
    pub fn refuse(&self, why: &str) -> Error {
        let Self { variable, value, origin } = self;
        Error::new(ErrorKind::Config, format!("bad value {variable}='{value}' ({origin}): {why}"))
    }
}

/// The values of settings, as the manual's settings page lists them.
///
/// The default has none: it reads neither the environment nor a file.
#[derive(Clone, Debug, Default)]
pub struct Config {
    entries: Entries,
    sections: Vec<Section>,
    /// Stands in for this machine when sections are matched.
    machine: Option<Machine>,
}

fn bare_name(name: &str) -> String {
    let name = name.trim().to_uppercase();
    name.strip_prefix("UCC_").unwrap_or(&name).to_owned()
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let quotes = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];
    let inside =
        quotes.iter().find_map(|&(open, close)| text.strip_prefix(open)?.strip_suffix(close));
    inside.map_or(text, str::trim)
}

/// Logs a warning, unless this process has already given it.
pub fn warn_once(warning: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = GIVEN.lock().insert(warning.clone());
    if is_new {
        logging::emit!(Warn, "{warning}");
    }
}

impl Config {
    /// Installs the stderr logger at the configured level, unless the program has a logger.
    #[doc(hidden)] // Not API.
    pub fn init_logging(&self) -> Result<()> {
        logging::init(self.get(&core::LOG_LEVEL)?, self.get(&core::COLL_TRACE)?.0);
        Ok(())
    }

    /// Reads the `UCC_*` variables and the configuration file.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(None, None)
    }

    /// Like [`from_env`](Self::from_env). With the prefix `OMPI`, `OMPI_UCC_X` overrides `UCC_X`.
    /// `file` takes the place of `UCC_CONFIG_FILE`.
    #[doc(hidden)] // Not API.
    pub fn from_env_with(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
        Self::from_variables(&variables.collect(), prefix, file)
    }

    /// Reads one file, and nothing from the environment.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        file::read(path.as_ref(), None)
    }

    fn from_variables(
        variables: &BTreeMap<String, String>,
        prefix: Option<&str>,
        file: Option<&Path>,
    ) -> Result<Self> {
        let prefix = prefix.map(|prefix| prefix.trim_end_matches('_')).filter(|p| !p.is_empty());
        let mut entries = Entries::new();
        for start in std::iter::once("UCC_".into()).chain(prefix.map(|p| format!("{p}_UCC_"))) {
            entries.extend(variables.iter().filter_map(|(variable, value)| {
                let name = variable.strip_prefix(&start)?.to_uppercase();
                let (variable, value) = (variable.clone(), unquoted(value).into());
                Some((name, Entry { variable, value, origin: "from the environment".into() }))
            }));
        }
        let named = entries.get(core::CONFIG_FILE.name()).map(|entry| entry.value.as_str());
        let path = match (file, named) {
            (Some(path), _) => Some(path.to_owned()),
            (None, Some("")) => None,
            (None, Some(path)) if !path.eq_ignore_ascii_case("auto") => Some(PathBuf::from(path)),
            _ => file::find_default(variables.get("HOME").map(String::as_str)),
        };
        let mut config =
            path.map(|path| file::read(&path, prefix)).transpose()?.unwrap_or_default();
        // The environment overrides the whole file, its sections included.
        for (name, entry) in entries {
            config.insert(name, entry);
        }
        Ok(config)
    }

    fn insert(&mut self, name: String, entry: Entry) {
        for section in &mut self.sections {
            section.entries.remove(&name);
        }
        self.entries.insert(name, entry);
    }

    /// Sets a value, whatever the environment and the file say. `name` may start with `UCC_`.
    /// The value is checked when a context is made from it.
    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        let name = bare_name(name);
        let (variable, value) = (format!("UCC_{name}"), unquoted(value).into());
        self.insert(name, Entry { variable, value, origin: "set by the program".into() });
        self
    }

    /// The value of `setting`. An error names the variable, its value and where it came from.
    pub fn get<T: Value>(&self, setting: &Setting<T>) -> Result<T> {
        match self.entries.get(setting.name()) {
            Some(entry) => entry.read(setting),
            None => {
                let (variable, value) =
                    (format!("UCC_{}", setting.name()), setting.default().into());
                Entry { variable, value, origin: "the default".into() }.read(setting)
            }
        }
    }

    /// The names (without `UCC_`) and values given for `setting`, outside sections. There is at
    /// most one, unless the setting exists for each transport.
    #[doc(hidden)] // Not API.
    pub fn given<'a>(
        &'a self,
        setting: &'a dyn AnySetting,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let given = self.entries.iter().filter(move |(name, _)| names::means(name, setting));
        given.map(|(name, entry)| (name.as_str(), entry.value.as_str()))
    }

    /// Checks every value against `known` and the core's own settings, and logs each of
    /// [`warnings`](Self::warnings) once per process.
    #[doc(hidden)] // Not API.
    pub fn validate(&self, known: &[&'static dyn AnySetting]) -> Result<()> {
        self.warnings(known).into_iter().for_each(warn_once);
        for (name, entry) in self.all_entries() {
            for setting in with_core(known).iter().filter(|setting| names::means(name, **setting)) {
                setting.check(&entry.value).map_err(|why| entry.refuse(&why))?;
            }
        }
        Ok(())
    }

    /// One line for each name, value or section that is probably a mistake.
    #[doc(hidden)] // Not API.
    pub fn warnings(&self, known: &[&'static dyn AnySetting]) -> Vec<String> {
        let known = with_core(known);
        let misspelt = self.all_entries().filter_map(|(name, entry)| {
            let in_value = || names::complaint_about_value(name, &entry.value);
            Some((entry, names::complaint(name, &known).or_else(in_value)?))
        });
        let in_sections = self.sections.iter().flat_map(|section| &section.entries);
        let misplaced = in_sections
            .filter(|(name, _)| known.iter().any(|s| names::means(name, *s) && !tunes(*s)))
            .map(|(_, entry)| (entry, "has no effect in a section; put it above the first".into()));
        let line =
            |(entry, why): (&Entry, String)| format!("{} ({}) {why}", entry.variable, entry.origin);
        let unmet = self.sections.iter().filter_map(|Section { condition, origin, .. }| {
            Some(format!("the section at {origin} never applies: {}", condition.complaint()?))
        });
        misspelt.chain(misplaced).map(line).chain(unmet).collect()
    }

    /// A digest for each agreed setting of `known` and the core, by name, and one for the file's
    /// sections that fit this machine. Ranks with equal lists select alike. All spellings of a
    /// value have one digest, and the list's names depend on `known` alone.
    #[doc(hidden)] // Not API.
    pub fn agreement(&self, known: &[&'static dyn AnySetting]) -> Vec<(&'static str, u64)> {
        let mut agreed: Vec<_> = with_core(known).into_iter().filter(|s| s.is_agreed()).collect();
        agreed.sort_by_key(|setting| setting.name());
        agreed.dedup_by_key(|setting| setting.name());
        let canonical = |entries: &Entries, setting: &dyn AnySetting, skip_default: bool| {
            let default = setting.check(setting.default());
            let given = entries.iter().filter(|(name, _)| names::means(name, setting));
            let given = given.map(|(name, entry)| (name, setting.check(&entry.value)));
            let changed = given.filter(|(_, value)| !skip_default || *value != default);
            changed.map(|pair| format!("{pair:?}")).collect::<String>()
        };
        let mut sections = String::new();
        for (condition, entries) in self.sections() {
            let values: String = agreed.iter().map(|s| canonical(entries, *s, false)).collect();
            if !values.is_empty() {
                sections += &format!("{condition:?}{values}");
            }
        }
        let settings =
            agreed.iter().map(|s| (s.name(), digest(canonical(&self.entries, *s, true))));
        settings.chain([("CONFIG_FILE (its sections for this CPU)", digest(sections))]).collect()
    }

    /// The entries outside sections.
    #[doc(hidden)] // Not API.
    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// The sections that fit this machine, in the file's order.
    #[doc(hidden)] // Not API.
    pub fn sections(&self) -> impl Iterator<Item = (TeamCondition, &Entries)> {
        let machine = || self.machine.unwrap_or_else(Machine::here);
        self.sections.iter().filter_map(move |s| Some((s.condition.on(machine)?, &s.entries)))
    }

    fn all_entries(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.entries.iter().chain(self.sections.iter().flat_map(|section| &section.entries))
    }
}

fn with_core(known: &[&'static dyn AnySetting]) -> Vec<&'static dyn AnySetting> {
    let is_new = |setting: &&&dyn AnySetting| SETTINGS.iter().all(|s| s.name() != setting.name());
    SETTINGS.iter().chain(known.iter().filter(is_new)).copied().collect()
}

/// Whether selection reads `setting`, and so a section may hold it.
fn tunes(setting: &dyn AnySetting) -> bool {
    ["TUNE", "RADIX", "NUM_POSTS", "PIPELINE"].iter().any(|end| setting.name().ends_with(end))
}
