//! Chooses a call's algorithm and its params, from only what all ranks share.
//!
//! Each layer offers one algorithm with a score, and the highest score wins. Unless a rule says
//! otherwise, a layer offers the algorithm that rates the call best, at UCC's score for the layer.

mod params;
mod rules;
mod tuned;

use ucc_plan::{Accumulation, Algorithm, Params, Shape, Topology};

use crate::config::{Config, core};
use crate::{Error, ErrorKind, Reducer, Result};
use params::ParamSettings;
pub use rules::asks_for_one_sided_alltoallv;
use rules::{Rules, Side, Verdict};
use tuned::Tuned;

/// Set in the id of a device call whose params differ from a host call's. Ranks that such a setting
/// splits then see a mismatch, rather than run different plans under one id.
const DEVICE_PARAMS: u16 = 512;

/// A family of algorithms.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// Its name in `UCC_CLS`: `basic` for the flat algorithms, or `hier`.
    pub name: &'static str,
    /// Its algorithms.
    pub algorithms: &'static [Algorithm],
}

impl Layer {
    fn is_flat(&self) -> bool {
        self.name == "basic"
    }

    /// The score at which it offers a call, unless a rule gives another.
    pub fn usual_score(&self) -> u32 {
        if self.is_flat() { 10 } else { 50 }
    }
}

/// A call, as far as selection may know it.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// The call.
    pub shape: &'a Shape,
    /// UCC's message size: see [`Algorithm::default_score`].
    pub bytes: usize,
    /// Whether the buffers are in device memory. Only the user's settings look at it.
    pub on_device: bool,
    /// The team.
    pub topology: &'a Topology,
    /// The transports that the team uses, in the same order on all ranks.
    pub transports: &'a [&'static str],
}

/// An algorithm, ready to write its plan.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The algorithm.
    pub algorithm: &'static Algorithm,
    /// The name of its layer.
    pub layer: &'static str,
    /// What the user has set for it.
    pub params: Params,
    /// Below 1,024, and equal on ranks that chose alike.
    pub id: u16,
    /// The score at which its layer offered it, or 0 if it did not.
    pub score: u32,
    /// Whether a `TUNE` rule had a part in the offer.
    pub tuned: bool,
}

/// One line of [`Selector::explain`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The algorithm, with the params that it would get.
    pub choice: Choice,
    /// Whether it can plan the call.
    pub supported: bool,
    /// Whether it is what [`Selector::select`] gives.
    pub selected: bool,
    /// Why it is selected or not.
    pub reason: String,
}

/// A layer with its settings.
struct Member {
    layer: Layer,
    first_id: usize,
    /// Whether `UCC_CLS` allows it.
    allowed: bool,
    /// Whether `UCC_CLS` lists it.
    listed: bool,
    /// `UCC_TUNE`, then the layer's own.
    rules: Vec<Tuned<Rules>>,
    params: Vec<ParamSettings>,
}

/// What one layer makes of a call.
struct Offer<'a> {
    member: &'a Member,
    verdict: Verdict<'a>,
    position: Option<usize>,
    /// At 0 it is not offered.
    score: u32,
    /// The variable behind the offer, or behind its absence.
    by: Option<&'a str>,
}

/// The algorithms of a context, with the user's rules for them.
pub struct Selector {
    /// The flat layer is the first.
    members: Vec<Member>,
    transport_rules: Tuned<Rules>,
    is_reproducible: bool,
}

impl Selector {
    /// Reads the settings of selection. One of `layers` must be `basic`.
    pub fn new(config: &Config, layers: &[Layer]) -> Result<Self> {
        let mut layers = layers.to_vec();
        layers.sort_by_key(|layer| (!layer.is_flat(), layer.name));
        let algorithms: usize = layers.iter().map(|layer| layer.algorithms.len()).sum();
        if !layers.first().is_some_and(Layer::is_flat) || algorithms > DEVICE_PARAMS.into() {
            let message = format!("expected a basic layer, and at most {DEVICE_PARAMS} algorithms");
            return Err(Error::invalid(message));
        }
        let is_reproducible = config.get(&core::REPRODUCIBLE)?;
        let read_rules = |setting, layer: &Layer, scope: &[Layer]| {
            Tuned::read(config, setting, |mut tune, transport, entry| {
                rules::check(&tune, scope, transport, entry)?;
                // In rules for all layers, numbers and bare scores speak of the flat one.
                if scope.len() > 1 && !layer.is_flat() {
                    tune.0.retain(|rule| rule.names_algorithm() || rule.switches_off());
                }
                let rules = Rules::resolve(&tune, layer, transport, entry);
                if is_reproducible {
                    rules.check_rank_order(layer, &layers[0], entry)?;
                }
                Ok(rules)
            })
        };
        let wanted = config.get(&core::CLS)?;
        let (mut members, mut first_id) = (Vec::new(), 0);
        for layer in &layers {
            let mut rules = vec![read_rules(&core::TUNE, layer, &layers)?];
            match layer.name {
                "basic" => rules.push(read_rules(&core::CL_BASIC_TUNE, layer, &[*layer])?),
                "hier" => rules.push(read_rules(&core::CL_HIER_TUNE, layer, &[*layer])?),
                _ => {}
            }
            let params = layer.algorithms.iter().map(|each| ParamSettings::read(config, each));
            let params = params.collect::<Result<_>>()?;
            let (allowed, listed) = (wanted.allows(layer.name), wanted.names(layer.name));
            members.push(Member { layer: *layer, first_id, allowed, listed, rules, params });
            first_id += layer.algorithms.len();
        }
        let transport_rules = read_rules(&core::TL_TUNE, &layers[0], &layers[..1])?;
        Ok(Self { members, transport_rules, is_reproducible })
    }

    /// What a reduction needs of its algorithm in this team.
    #[inline]
    pub fn accumulation(&self, reducer: &Reducer, topology: &Topology) -> Accumulation {
        if self.is_reproducible && reducer.depends_on_order() {
            Accumulation::Reproducible
        } else if !reducer.accumulates() {
            Accumulation::Pairwise
        } else if reducer.element_bytes() == 2 && topology.nodes().len() == 1 {
            Accumulation::RoundOnce
        } else {
            Accumulation::AtOnce
        }
    }

    /// The algorithm for a call. It fails only if the user's rules leave none.
    pub fn select(&self, query: &Query) -> Result<Choice> {
        let offers = self.offers(query);
        let best = best(&offers).and_then(|offer| Some(offer.choice(offer.position?, query)));
        best.ok_or_else(|| {
            let (collective, bytes) = (query.shape.collective, query.bytes);
            let cause = offers[0].by.map(|by| format!(": {by} gives it the score 0"));
            let cause = cause.unwrap_or_default();
            let message = format!("no algorithm takes this {collective} of {bytes} bytes{cause}");
            Error::new(ErrorKind::NotSupported, message)
        })
    }

    /// The algorithm behind a [`Choice::id`].
    pub fn algorithm(&self, id: u16) -> Option<&'static Algorithm> {
        let mut all = self.members.iter().flat_map(|member| member.layer.algorithms);
        all.nth((id & !DEVICE_PARAMS).into())
    }

    /// Every algorithm of the call's collective, with why it is selected or not.
    pub fn explain(&self, query: &Query) -> Vec<Candidate> {
        let offers = self.offers(query);
        let winner = best(&offers);
        let mut candidates = Vec::new();
        for offer in &offers {
            let wins = winner.is_some_and(|winner| std::ptr::eq(winner, offer));
            for (position, algorithm) in offer.member.layer.algorithms.iter().enumerate() {
                if algorithm.collective == query.shape.collective {
                    let supported = algorithm.supports(query.shape, query.topology);
                    let selected = wins && offer.position == Some(position);
                    let reason = offer.reason(position, query, selected);
                    let choice = offer.choice(position, query);
                    candidates.push(Candidate { choice, supported, selected, reason });
                }
            }
        }
        candidates
    }

    /// A size at which two ranges meet belongs to the higher score, and else to the upper range.
    fn offers(&self, query: &Query) -> Vec<Offer<'_>> {
        let [below, above] = [Side::Below, Side::Above].map(|side| self.offers_on(side, query));
        let score = |offers: &[Offer]| best(offers).map(|offer| offer.score);
        if score(&below) > score(&above) { below } else { above }
    }

    fn offers_on(&self, side: Side, query: &Query) -> Vec<Offer<'_>> {
        let mut offers: Vec<Offer> = Vec::with_capacity(self.members.len());
        let mut from_transports = Some(self.transport_verdict(side, query));
        let no_transport = from_transports.as_ref().and_then(Verdict::withdrawn_by);
        let mut flat_rating = 0;
        for member in &self.members {
            let layer = &member.layer;
            let mut verdict = Verdict::default();
            for rules in member.rules.iter().filter_map(|tuned| tuned.get("", query.topology)) {
                verdict.add(rules.verdict(layer, query, side), layer);
            }
            let withdrawn_by = verdict.withdrawn_by().or(no_transport);
            verdict.add(from_transports.take().unwrap_or_default(), layer);

            let named = verdict.named.filter(|named| verdict.banned_by(named.position).is_none());
            let favourite = favourite(layer, &verdict, query);
            let rating = favourite.map_or(0, |(_, rating)| rating);
            let asked = named.and_then(|named| named.score).or(verdict.score.map(|score| score.0));
            let volunteers = offers.first().is_none_or(|flat| {
                let flat_is_named = flat.verdict.named.is_some() && !member.listed;
                rating > flat_rating && !flat_is_named || !flat.member.allowed || flat.score == 0
            });
            let position = named.map(|named| named.position).or(favourite.map(|best| best.0));
            let score = match asked {
                _ if withdrawn_by.is_some() || position.is_none() => 0,
                // A call that no allowed layer takes is still better served than refused.
                _ if !member.allowed => layer.is_flat().into(),
                Some(score) => score,
                None if named.is_some() || volunteers => layer.usual_score(),
                None => 0,
            };
            let by = withdrawn_by.or(named.map(|named| named.by));
            let by = by.or(verdict.score.map(|score| score.1));
            let by = by.or(verdict.banned.first().map(|banned| banned.1));
            if layer.is_flat() {
                flat_rating = rating;
            }
            offers.push(Offer { member, verdict, position, score, by });
        }
        offers
    }

    /// Peers' routes are fixed, so a transport's score of 0 counts only when all the team's
    /// transports have it.
    fn transport_verdict(&self, side: Side, query: &Query) -> Verdict<'_> {
        let flat = &self.members[0].layer;
        let (mut all, mut withdrawn, mut serving) = (Verdict::default(), None, 0);
        for transport in query.transports {
            let rules = self.transport_rules.get(transport, query.topology);
            let verdict = rules.map(|rules| rules.verdict(flat, query, side)).unwrap_or_default();
            if verdict.withdrawn_by().is_some() {
                withdrawn = Some(verdict);
            } else {
                all.add(verdict, flat);
                serving += 1;
            }
        }
        if let Some(withdrawn) = withdrawn.filter(|_| serving == 0) {
            return withdrawn;
        }
        let borrowed = self.transport_rules.borrowed(query.transports);
        let borrowed = borrowed.filter(|_| !query.on_device && all.named.is_none());
        match borrowed.map(|rules| rules.verdict(flat, query, side)) {
            Some(mut borrowed) if borrowed.withdrawn_by().is_none() => {
                borrowed.add(all, flat);
                borrowed
            }
            _ => all,
        }
    }
}

/// The position and rating of the algorithm that rates the call best. Among those that do not
/// rate it at all, the first stands in.
fn favourite(layer: &Layer, verdict: &Verdict, query: &Query) -> Option<(usize, u32)> {
    let Query { shape, topology, bytes, .. } = *query;
    let usable = layer.algorithms.iter().enumerate().filter(|(position, algorithm)| {
        algorithm.supports(shape, topology) && verdict.banned_by(*position).is_none()
    });
    let rated = usable.map(|(at, algorithm)| (at, algorithm.default_score(bytes, shape, topology)));
    rated.reduce(|best, next| if next.1 >= best.1.max(1) { next } else { best })
}

fn best<'a, 'b>(offers: &'a [Offer<'b>]) -> Option<&'a Offer<'b>> {
    offers.iter().filter(|offer| offer.score > 0).max_by_key(|offer| offer.score)
}

impl Offer<'_> {
    fn choice(&self, position: usize, query: &Query) -> Choice {
        let Member { layer, first_id, params: settings, .. } = self.member;
        let params = settings[position].params(query);
        let on_host = || settings[position].params(&Query { on_device: false, ..*query });
        let mark = if query.on_device && params != on_host() { DEVICE_PARAMS } else { 0 };
        let is_offered = self.position == Some(position);
        Choice {
            algorithm: &layer.algorithms[position],
            layer: layer.name,
            params,
            id: (first_id + position) as u16 | mark,
            score: if is_offered { self.score } else { 0 },
            tuned: is_offered && self.by.is_some(),
        }
    }

    fn reason(&self, position: usize, query: &Query, selected: bool) -> String {
        let algorithm = &self.member.layer.algorithms[position];
        let needs_order = query.shape.accumulation == Accumulation::Reproducible;
        let is_offered = self.position == Some(position);
        match (self.verdict.banned_by(position), self.by) {
            _ if needs_order && !algorithm.keeps_rank_order => "not reproducible".into(),
            _ if !algorithm.supports(query.shape, query.topology) => {
                "does not take this call".into()
            }
            (Some(by), _) => format!("{by} gives it the score 0"),
            _ if !self.member.allowed && selected => "no layer in UCC_CLS takes the call".into(),
            _ if !self.member.allowed => "its layer is not in UCC_CLS".into(),
            (_, Some(by)) if selected => format!("follows from {by}"),
            (_, None) if selected => "the default".into(),
            (_, Some(by)) if self.score == 0 => format!("{by} gives it the score 0"),
            _ if is_offered && self.score > 0 => "another layer scores higher".into(),
            _ => "not preferred".into(),
        }
    }
}
