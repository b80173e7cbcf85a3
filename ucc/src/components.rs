//! The components of this build. Nothing else in the library names a transport or a layer.

use ucc_core::Components;
use ucc_core::config::{self, AnySetting, NameList};
use ucc_core::logging;
use ucc_core::select::Layer;

use crate::transport::{Reach, TransportEntry};
use crate::{Config, Error, ErrorKind, Result, bootstrap};

struct BuiltIn {
    name: &'static str,
    settings: &'static [&'static dyn AnySetting],
    /// Tries the component out, and describes what it found.
    probe: fn(&Config) -> Result<String>,
    /// Describes its packet transport, if it has one. It loads nothing.
    entry: Option<fn() -> TransportEntry>,
}

/// Best first.
static TRANSPORTS: &[BuiltIn] = &[
    BuiltIn {
        name: "shm",
        settings: ucc_tl_shm::settings::SETTINGS,
        probe: |_| ucc_tl_shm::SharedMemory::new(1).map(|_| "host memory within a node".into()),
        entry: Some(ucc_tl_shm::entry),
    },
    BuiltIn {
        name: "cuda",
        settings: ucc_tl_cuda::SETTINGS,
        probe: |_| Ok(ucc_tl_cuda::Gpu::names()?.join(", ")),
        entry: None,
    },
    BuiltIn {
        name: "ucp",
        settings: ucc_tl_ucp::settings::SETTINGS,
        probe: ucc_tl_ucp::describe,
        entry: Some(ucc_tl_ucp::entry),
    },
];

/// The layers and their algorithms.
pub fn layers() -> Vec<Layer> {
    vec![
        Layer { name: "basic", algorithms: ucc_plan::algorithms() },
        Layer { name: "hier", algorithms: ucc_cl_hier::algorithms() },
    ]
}

/// Every setting of the library.
pub fn settings() -> Vec<&'static dyn AnySetting> {
    let own: &[&dyn AnySetting] = &[&bootstrap::TIMEOUT];
    let of_transports = TRANSPORTS.iter().flat_map(|transport| transport.settings);
    config::SETTINGS.iter().chain(own).chain(of_transports).copied().collect()
}

/// A transport or a layer, and whether it can be used here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Component {
    /// Its name in `UCC_TLS` or `UCC_CLS`.
    pub name: &'static str,
    /// Whether it is a transport, as opposed to a layer of algorithms.
    pub is_transport: bool,
    /// What it offers here, or why it cannot be used.
    pub status: Result<String>,
}

/// Tries out every component that `config` allows. That loads their libraries, and may be slow.
pub fn components(config: &Config) -> Result<Vec<Component>> {
    let (tls, cls) = (config.get(&config::core::TLS)?, config.get(&config::core::CLS)?);
    let excluded = |by| Err(Error::new(ErrorKind::Config, format!("{by} leaves it out")));
    let transports = TRANSPORTS.iter().map(|&BuiltIn { name, probe, .. }| {
        let status = if allows(&tls, name) { probe(config) } else { excluded("UCC_TLS") };
        Component { name, is_transport: true, status }
    });
    let layers = layers().into_iter().map(|Layer { name, algorithms }| {
        let offer = format!("{} algorithms", algorithms.len());
        let status = if cls.allows(name) { Ok(offer) } else { excluded("UCC_CLS") };
        Component { name, is_transport: false, status }
    });
    Ok(transports.chain(layers).collect())
}

/// What a context is made of: the built-in components and the user's, as far as `UCC_TLS` allows.
pub(crate) fn assemble(config: &Config, users: &[TransportEntry]) -> Result<Components> {
    let tls = config.get(&config::core::TLS)?;
    let mut components = Components::default();
    (components.layers, components.settings) = (layers(), settings());
    components.accelerator = Some(ucc_tl_cuda::entry(config)?);
    components.transports.extend(users.iter().filter(|entry| tls.allows(entry.name())).cloned());
    let allowed = TRANSPORTS.iter().filter(|transport| allows(&tls, transport.name));
    components.transports.extend(allowed.filter_map(|transport| Some(transport.entry?())));
    let transports = &mut components.transports;
    for (index, name) in transports.iter().map(TransportEntry::name).enumerate() {
        if transports[..index].iter().any(|earlier| earlier.name() == name) {
            return Err(Error::invalid(format!("two transports are called {name}")));
        }
    }
    // In UCC the other layers have lists of their own, so this one alone never cuts ranks off.
    let basic = config.get(&config::core::CL_BASIC_TLS)?;
    if !transports.is_empty() && !transports.iter().any(|entry| allows(&basic, entry.name())) {
        static WARNING: std::sync::Once = std::sync::Once::new();
        WARNING.call_once(|| {
            logging::emit!(Warn, "UCC_CL_BASIC_TLS has no effect: it allows no transport here")
        });
    }
    transports
        .sort_by_key(|entry| (!allows(&basic, entry.name()), entry.reach() == Reach::Network));
    Ok(components)
}

/// Whether `UCC_TLS` allows a built-in transport. Naming cuda brings shm along, since a node's GPU
/// ranks meet in its mailbox.
pub fn allows(tls: &NameList, name: &str) -> bool {
    tls.allows(name) || (name == "shm" && tls.names("cuda"))
}
