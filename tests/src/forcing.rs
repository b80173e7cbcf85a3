//! Runs cases with each algorithm of a layer in turn.

use std::collections::HashSet;

use ucc::internals::Algorithm;
use ucc::{Collective, Config, Context, ContextBuilder, Result};

use crate::Case;

/// A builder with these settings on top of the environment's.
pub fn configured(settings: &[(&str, &str)]) -> Result<ContextBuilder> {
    let mut config = Config::from_env()?;
    for (name, value) in settings {
        config.set(name, value);
    }
    Ok(Context::builder().config(config))
}

/// The `TUNE` rule that makes one algorithm serve its collective wherever it can.
pub fn forcing(algorithm: &Algorithm) -> String {
    format!("{}:inf:@{}", algorithm.collective, algorithm.name)
}

/// The algorithms of a built-in layer.
pub fn algorithms(layer: &str) -> &'static [Algorithm] {
    let layers = ucc::internals::layers();
    layers.iter().find(|other| other.name == layer).expect("the layer is built in").algorithms
}

/// Splits a layer into sets with at most one algorithm for each collective, to share a context.
fn batches(layer: &str) -> Vec<Vec<&'static Algorithm>> {
    let of = |collective| algorithms(layer).iter().filter(move |it| it.collective == collective);
    let batch = |index| Vec::from_iter(Collective::ALL.iter().filter_map(|&c| of(c).nth(index)));
    (0..).map(batch).take_while(|batch| !batch.is_empty()).collect()
}

/// Runs the cases with each of a layer's algorithms, and returns those that were never selected.
/// `finish` may add to the builder of each context.
pub fn force_each_with(
    layer: &str,
    settings: &[(&str, &str)],
    cases: &[Case],
    finish: impl Fn(ContextBuilder) -> ContextBuilder,
) -> Result<Vec<String>> {
    let mut unused: HashSet<_> = algorithms(layer).iter().map(forcing).collect();
    let variable = format!("UCC_CL_{}_TUNE", layer.to_uppercase());
    for batch in batches(layer) {
        let rules = Vec::from_iter(batch.iter().copied().map(forcing)).join("#");
        let context = finish(configured(&[settings, &[(&variable, &rules)]].concat())?).build()?;
        // Only a failed job's output is shown.
        println!("{rules} with {settings:?}");
        for algorithm in batch {
            for case in cases.iter().filter(|case| case.collective == algorithm.collective) {
                let route = case.check(context.world())?;
                if (route.layer, route.algorithm) == (layer, algorithm.name) {
                    unused.remove(&forcing(algorithm));
                }
            }
        }
    }
    Ok(unused.into_iter().collect())
}

/// As [`force_each_with`], with the built-in transports.
pub fn force_each(layer: &str, settings: &[(&str, &str)], cases: &[Case]) -> Result<Vec<String>> {
    force_each_with(layer, settings, cases, |builder| builder)
}
