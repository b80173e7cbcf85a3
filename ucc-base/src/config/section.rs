//! Sections of a configuration file: tuning for certain machines and teams.

use std::sync::LazyLock;

use ucc_plan::Topology;

use super::Entries;
use super::value::bounds;

/// The settings under one `[...]` line.
#[derive(Clone, Debug)]
pub(crate) struct Section {
    pub condition: Condition,
    pub entries: Entries,
    /// The file and line.
    pub origin: String,
}

/// Each vendor's models, as [`Machine::from_cpuinfo`] names them.
const MODELS: [(&str, &str); 4] = [
    ("intel", "sandybridge ivybridge haswell broadwell skylake unknown"),
    ("amd", "naples rome milan genoa unknown"),
    ("nvidia", "grace unknown"),
    ("unknown", "unknown"),
];

/// What a section asks of the machine and the team.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Condition {
    vendor: Option<String>,
    model: Option<String>,
    /// Its number of sockets is a placeholder, which [`on`](Self::on) fills in.
    team: TeamCondition,
}

impl Condition {
    /// Reads what stands between the brackets.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let tight = text.split('=').map(str::trim).collect::<Vec<_>>().join("=").to_lowercase();
        let mut condition = Self::default();
        for pair in tight.split([' ', '\t', ',']).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = super::unquoted(value);
            match key {
                "vendor" if !value.is_empty() => condition.vendor = Some(value.into()),
                "model" if !value.is_empty() => condition.model = Some(value.into()),
                "team_size" => condition.team.team_size = Some(bounds(value)?),
                "ppn" => condition.team.ppn = Some(bounds(value)?),
                "nnodes" => condition.team.nnodes = Some(bounds(value)?),
                "sock" => condition.team.sock = Some((bounds(value)?, 1)),
                _ => {
                    return Err(format!(
                        "`{pair}` is no condition: expected vendor=, model=, team_size=, ppn=, \
                         nnodes= or sock=, each with a value"
                    ));
                }
            }
        }
        Ok(condition)
    }

    /// Why no machine can meet it, if that is so.
    pub(super) fn complaint(&self) -> Option<String> {
        let fits = |asked: &Option<String>, name| asked.as_ref().is_none_or(|asked| asked == name);
        let of_vendor = MODELS.iter().filter(|(vendor, _)| fits(&self.vendor, *vendor));
        let models = Vec::from_iter(of_vendor.flat_map(|(_, models)| models.split(' ')));
        let (key, asked, mut known) = match models[..] {
            [] => ("vendor", &self.vendor, MODELS.map(|(vendor, _)| vendor).into()),
            _ if models.iter().any(|model| fits(&self.model, *model)) => return None,
            _ => ("model", &self.model, models),
        };
        known.retain(|&name| name != "unknown");
        Some(format!("{key}={} is none of {}", asked.as_ref()?, known.join(", ")))
    }

    /// What remains to be asked of a team on `machine`, or `None` if the machine does not fit.
    pub fn on(&self, machine: impl Fn() -> Machine) -> Option<TeamCondition> {
        let fits = self.vendor.as_ref().is_none_or(|vendor| vendor == machine().vendor)
            && self.model.as_ref().is_none_or(|model| model == machine().model);
        let sock = || self.team.sock.map(|(range, _)| (range, machine().sockets));
        fits.then(|| TeamCondition { sock: sock(), ..self.team })
    }
}

/// What a section asks of a team. The default asks nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TeamCondition {
    team_size: Option<(usize, usize)>,
    ppn: Option<(usize, usize)>,
    nnodes: Option<(usize, usize)>,
    /// Ranks per socket, and the sockets over which a node's ranks are taken to spread evenly.
    sock: Option<((usize, usize), usize)>,
}

impl TeamCondition {
    /// Whether the team meets it.
    pub fn holds(&self, topology: &Topology) -> bool {
        let within = |(low, high): (usize, usize), value: usize| (low..=high).contains(&value);
        let each_node = |range, parts| {
            topology.nodes().iter().all(|ranks| within(range, ranks.len().div_ceil(parts)))
        };
        self.team_size.is_none_or(|range| within(range, topology.size()))
            && self.nnodes.is_none_or(|range| within(range, topology.nodes().len()))
            && self.ppn.is_none_or(|range| each_node(range, 1))
            && self.sock.is_none_or(|(range, sockets)| each_node(range, sockets))
    }
}

/// A machine, under the names that UCC's sections use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Machine {
    pub vendor: &'static str,
    pub model: &'static str,
    pub sockets: usize,
}

impl Machine {
    pub fn here() -> Self {
        static HERE: LazyLock<Machine> = LazyLock::new(|| {
            Machine::from_cpuinfo(&std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
        });
        *HERE
    }

    pub(super) fn from_cpuinfo(cpuinfo: &str) -> Self {
        let values = |key: &'static str| {
            let pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            pairs.filter(move |pair| pair.0.trim() == key).map(|pair| pair.1.trim())
        };
        let number = |key| values(key).next().and_then(|value| value.parse().ok()).unwrap_or(0u32);
        let maker = values("vendor_id").chain(values("CPU implementer")).next().unwrap_or("");
        let part = values("CPU part").next().unwrap_or("");
        let (vendor, model) = match (maker, number("cpu family"), number("model")) {
            ("GenuineIntel", 6, 0x3a | 0x3e) => ("intel", "ivybridge"),
            ("GenuineIntel", 6, 0x2a | 0x2d) => ("intel", "sandybridge"),
            ("GenuineIntel", 6, 0x3c | 0x3f | 0x45 | 0x46) => ("intel", "haswell"),
            ("GenuineIntel", 6, 0x3d | 0x47 | 0x4f | 0x56) => ("intel", "broadwell"),
            ("GenuineIntel", 6, 0x4e | 0x55 | 0x5e) => ("intel", "skylake"),
            ("GenuineIntel", ..) => ("intel", "unknown"),
            ("AuthenticAMD", 0x17, 0x01 | 0x29) => ("amd", "naples"),
            ("AuthenticAMD", 0x17, 0x31) => ("amd", "rome"),
            ("AuthenticAMD", 0x19, 0x00 | 0x01) => ("amd", "milan"),
            ("AuthenticAMD", 0x19, 0x11) => ("amd", "genoa"),
            ("AuthenticAMD", ..) => ("amd", "unknown"),
            // Like UCC, this takes every Neoverse V2 for a Grace.
            ("0x41", ..) if part == "0xd4f" => ("nvidia", "grace"),
            ("0x4e", ..) => ("nvidia", "unknown"),
            _ => ("unknown", "unknown"),
        };
        let packages: std::collections::BTreeSet<_> = values("physical id").collect();
        let sockets = match (packages.len(), model) {
            // Arm's cpuinfo names no packages.
            (0, "grace") => values("processor").count().div_ceil(72),
            (packages, _) => packages,
        };
        Self { vendor, model, sockets: sockets.max(1) }
    }
}
