//! Conformance on host memory, with real processes as ranks. One binary, since each costs a link.

mod algorithms;
mod allocation;
mod descriptors;
mod extension;
mod halo;
mod launchers;
mod layering;
mod lifetimes;
mod protocols;
mod reductions;
mod requests;
mod teams;

use ucc::{Config, Context, ContextBuilder, Result};

/// A builder with these settings on top of the environment's.
fn configured(settings: &[(&str, &str)]) -> Result<ContextBuilder> {
    let mut config = Config::from_env()?;
    for (name, value) in settings {
        config.set(name, value);
    }
    Ok(Context::builder().config(config))
}

/// The `TUNE` rule that makes one algorithm serve its collective wherever it can.
fn forcing(algorithm: &ucc::raw::Algorithm) -> String {
    format!("{}:inf:@{}", algorithm.collective, algorithm.name)
}

fn algorithms(layer: &str) -> &'static [ucc::raw::Algorithm] {
    let layers = ucc::components::layers();
    layers.iter().find(|other| other.name == layer).expect("the layer is built in").algorithms
}
