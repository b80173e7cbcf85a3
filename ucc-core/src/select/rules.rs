//! `TUNE` rules, checked against the algorithms that exist, and what they say about a call.

use ucc_plan::Algorithm;
use ucc_plan::Collective::{self, *};

use super::tuned::Tuned;
use super::{Layer, Query};
use crate::Result;
use crate::config::names::nearest;
use crate::config::tuning::{AlgorithmName, Rule};
use crate::config::{Config, Entry, Tune, core, warn_once};

/// UCC's algorithms that have no counterpart here, with their numbers in its tl/ucp.
const LACKING: [(Collective, &str, Option<usize>); 9] = [
    (Allgather, "neighbor", Some(2)),
    (Allgather, "sparbit", Some(4)),
    (Allreduce, "sliding_window", Some(2)),
    (Allreduce, "nvls", None),
    (Alltoall, "onesided", Some(2)),
    (Alltoallv, "hybrid", Some(1)),
    (Alltoallv, "onesided", Some(2)),
    (ReduceScatter, "nvls", None),
    (ReduceScatterv, "nvls", None),
];

/// Which of two ranges that meet at the call's size is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Below,
    Above,
}

/// A rule for one collective. Its algorithm is a position in the layer's list.
struct Resolved {
    collective: Collective,
    algorithm: Option<usize>,
    rule: Rule,
}

/// The rules of one variable for one layer.
pub(super) struct Rules {
    variable: String,
    resolved: Vec<Resolved>,
}

/// UCC's tl/cuda numbers its algorithms apart from tl/ucp.
fn cuda_name(collective: Collective, number: usize) -> Option<&'static str> {
    let names: &[&str] = match collective {
        Allgather | Allgatherv | ReduceScatter | ReduceScatterv => {
            &["auto", "ring", "linear", "nvls"]
        }
        Allreduce => &["nvls"],
        Bcast => &["linear"],
        _ => &[],
    };
    names.get(number).copied()
}

/// What a rule's `@algorithm` comes to for one collective.
enum Found {
    At(usize),
    /// `@auto`.
    Default,
    Lacking(&'static str),
    Unknown,
}

fn find(layer: &Layer, transport: &str, collective: Collective, wanted: &AlgorithmName) -> Found {
    let (name, number) = match wanted {
        AlgorithmName::Name(name) => (Some(name.as_str()), None),
        AlgorithmName::Number(n) if transport == "cuda" => (cuda_name(collective, *n), None),
        AlgorithmName::Number(n) => (None, Some(*n)),
    };
    let is_wanted = |algorithm: &Algorithm| {
        let by_name =
            |name| algorithm.answers_to(name) || name == "linear" && algorithm.name == "direct";
        let by_number = number.is_some() && algorithm.ucc_number.map(|n| n as usize) == number;
        algorithm.collective == collective && (by_number || name.is_some_and(by_name))
    };
    let lacking = LACKING.iter().find(|lacking| {
        let is_wanted = name == Some(lacking.1) || number.is_some() && lacking.2 == number;
        layer.is_flat() && lacking.0 == collective && is_wanted
    });
    match (layer.algorithms.iter().position(is_wanted), lacking) {
        (Some(position), _) => Found::At(position),
        (None, Some(lacking)) => Found::Lacking(lacking.1),
        (None, None) if name == Some("auto") => Found::Default,
        (None, None) => Found::Unknown,
    }
}

fn collectives_of(rule: &Rule) -> &[Collective] {
    if rule.collectives.is_empty() { &Collective::ALL } else { &rule.collectives }
}

/// Whether a rule asks for UCC's one-sided alltoallv, which gives a call's displacements another
/// meaning.
pub fn asks_for_one_sided_alltoallv(config: &Config) -> Result<bool> {
    let asks = |rule: &Rule| {
        let is_named = match &rule.algorithm {
            Some(AlgorithmName::Name(name)) => name == "onesided",
            Some(AlgorithmName::Number(n)) => LACKING.contains(&(Alltoallv, "onesided", Some(*n))),
            None => false,
        };
        is_named && rule.score != Some(0) && collectives_of(rule).contains(&Alltoallv)
    };
    let has_rule = |setting| {
        let by_entry = Tuned::read(config, setting, |tune: Tune, _, _| Ok(tune.0.iter().any(asks)));
        by_entry.map(|by_entry| by_entry.values().any(|&asks| asks))
    };
    Ok(has_rule(&core::TL_TUNE)? || has_rule(&core::TUNE)?)
}

/// Refuses a rule whose algorithm none of its collectives has in any of `layers`.
pub(super) fn check(tune: &Tune, layers: &[Layer], transport: &str, entry: &Entry) -> Result<()> {
    for rule in &tune.0 {
        let Some(wanted) = &rule.algorithm else { continue };
        let is_known = |layer| {
            let mut found = collectives_of(rule).iter().map(|&c| find(layer, transport, c, wanted));
            found.any(|found| !matches!(found, Found::Unknown))
        };
        if layers.iter().any(is_known) {
            continue;
        }
        let all = layers.iter().flat_map(|layer| layer.algorithms);
        let all = all.filter(|algorithm| collectives_of(rule).contains(&algorithm.collective));
        let mut names: Vec<_> = all.map(|algorithm| algorithm.name).collect();
        names.sort_unstable();
        names.dedup();
        let wanted = match wanted {
            AlgorithmName::Name(name) => name.clone(),
            AlgorithmName::Number(number) => number.to_string(),
        };
        let hint = nearest(&wanted, &names).map(|name| format!(" (did you mean @{name}?)"));
        let choices = if names.is_empty() { "none".into() } else { names.join(", ") };
        let hint = hint.unwrap_or_default();
        return Err(
            entry.refuse(&format!("there is no @{wanted}{hint}; the choices are {choices}"))
        );
    }
    Ok(())
}

impl Rules {
    /// Keeps what `tune` says about `layer`.
    pub fn resolve(tune: &Tune, layer: &Layer, transport: &str, entry: &Entry) -> Self {
        let mut resolved = Vec::new();
        for rule in &tune.0 {
            for &collective in collectives_of(rule) {
                let found =
                    rule.algorithm.as_ref().map(|name| find(layer, transport, collective, name));
                let algorithm = match found {
                    None | Some(Found::Default) => None,
                    Some(Found::At(position)) => Some(position),
                    Some(Found::Unknown) => continue,
                    // The C interface gives its results by the default algorithm.
                    Some(Found::Lacking("onesided")) => continue,
                    Some(Found::Lacking(name)) => {
                        let variable = &entry.variable;
                        warn_once(format!(
                            "{variable}: {collective} has no {name} here, so that rule is ignored"
                        ));
                        continue;
                    }
                };
                resolved.push(Resolved { collective, algorithm, rule: rule.clone() });
            }
        }
        Self { variable: entry.variable.clone(), resolved }
    }

    /// Refuses a rule that asks `layer` for a reduction that is not reproducible.
    pub fn check_rank_order(&self, layer: &Layer, flat: &Layer, entry: &Entry) -> Result<()> {
        let asking = self.resolved.iter().filter(|it| it.rule.score != Some(0));
        let mut named = asking.filter_map(|it| Some(&layer.algorithms[it.algorithm?]));
        let Some(&Algorithm { collective, name, .. }) =
            named.find(|it| it.collective.reduces() && !it.keeps_rank_order)
        else {
            return Ok(());
        };
        let fit = flat.algorithms.iter().filter(|it| it.collective == collective);
        let choices = Vec::from_iter(fit.filter(|it| it.keeps_rank_order).map(|it| it.name));
        Err(entry.refuse(&format!(
            "the {name} {collective} adds partial results in an order of its own, and \
             UCC_REPRODUCIBLE=y needs one sum in rank order; the choices are {}",
            choices.join(", ")
        )))
    }

    pub fn verdict(&self, layer: &Layer, query: &Query, side: Side) -> Verdict<'_> {
        let mut verdict = Verdict::default();
        for Resolved { collective, algorithm, rule } in &self.resolved {
            if *collective != query.shape.collective || !covers(rule, query, side) {
                continue;
            }
            let (mut said, by) = (Verdict::default(), self.variable.as_str());
            match (*algorithm, rule.score) {
                (Some(position), Some(0)) => said.banned.push((position, by)),
                (Some(position), score) => {
                    let fits = layer.algorithms[position].supports(query.shape, query.topology);
                    said.named = fits.then_some(Named { position, score, by });
                }
                (None, score) => said.score = score.map(|score| (score, by)),
            }
            verdict.add(said, layer);
        }
        verdict
    }
}

fn covers(rule: &Rule, query: &Query, side: Side) -> bool {
    let (bytes, ranks) = (query.bytes, query.topology.size());
    let has_size = |&(low, high): &(usize, usize)| {
        let outer_end = if side == Side::Below { low } else { high };
        let is_shared_end = bytes == outer_end && low < high && bytes != 0 && bytes != usize::MAX;
        (low..=high).contains(&bytes) && !is_shared_end
    };
    let has_ranks = |&(low, high): &(usize, usize)| (low..=high).contains(&ranks);
    (rule.sizes.is_empty() || rule.sizes.iter().any(has_size))
        && (rule.team_sizes.is_empty() || rule.team_sizes.iter().any(has_ranks))
        && rule.memories.is_none_or(|memories| memories.covers(query.on_device))
}

/// An algorithm that a rule asks for.
#[derive(Clone, Copy)]
pub(super) struct Named<'a> {
    pub position: usize,
    pub score: Option<u32>,
    pub by: &'a str,
}

/// What rules say about one layer in one call, each part with the variable that said it.
#[derive(Default)]
pub(super) struct Verdict<'a> {
    pub named: Option<Named<'a>>,
    /// From a rule that names no algorithm.
    pub score: Option<(u32, &'a str)>,
    /// Algorithms that were given the score 0.
    pub banned: Vec<(usize, &'a str)>,
}

impl<'a> Verdict<'a> {
    /// Of two named algorithms the higher score wins. In all else `later` does.
    pub fn add(&mut self, later: Self, layer: &Layer) {
        let score = |named: Named| named.score.unwrap_or(layer.usual_score());
        if later.named.map(score) >= self.named.map(score) {
            self.named = later.named;
        }
        self.score = later.score.or(self.score);
        self.banned.extend(later.banned);
    }

    /// The variable that switches off all that these rules speak for.
    pub fn withdrawn_by(&self) -> Option<&'a str> {
        let has_own_score = self.named.is_some_and(|named| named.score.is_some());
        self.score.filter(|&(score, _)| score == 0 && !has_own_score).map(|(_, by)| by)
    }

    pub fn banned_by(&self, position: usize) -> Option<&'a str> {
        self.banned.iter().find(|banned| banned.0 == position).map(|banned| banned.1)
    }
}
