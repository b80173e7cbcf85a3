//! Recursive k-ing: recursive doubling and halving with any radix and any number of ranks.

use std::ops::Range;

use super::{Builder, Group, Term};
use crate::Span;

/// The spans that belong to a range of the core.
pub(crate) type Parts<'a> = &'a dyn Fn(Range<usize>) -> Vec<Span>;

/// The members whose number is a product of radices form the core, and exchange with those that
/// differ from them in one digit. Each of the others is an extra, whose proxy is the member before it.
pub(crate) struct RecursiveKnomial<'a> {
    group: Group<'a>,
    core_size: usize,
    /// This member's place in the core, or its proxy's.
    place: usize,
    /// From the nearest peers to the farthest. An extra has none.
    steps: Vec<Step>,
}

/// The exchange over one digit.
#[derive(Clone, Copy)]
struct Step {
    stride: usize,
    radix: usize,
}

impl Step {
    fn reach(self) -> usize {
        self.stride * self.radix
    }

    /// The places whose parts `place` has before an allgather makes this step.
    fn part(self, place: usize) -> Range<usize> {
        let start = place - place % self.stride;
        start..start + self.stride
    }

    /// The place that differs from `place` in having this `digit`.
    fn with_digit(self, place: usize, digit: usize) -> usize {
        place - place % self.reach() + digit * self.stride + place % self.stride
    }

    /// The peers of `place`, going round from it.
    fn peers(self, place: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let digit = place / self.stride;
        (1..self.radix).map(move |turn| self.with_digit(place, (digit + turn) % self.radix))
    }
}

/// Radices of at most `radix` whose product is over half of `size`, and `size` itself unless
/// that takes more rounds than extras do.
fn radices(size: usize, radix: usize) -> Vec<usize> {
    let radix = radix.max(2);
    let powers = size.ilog(radix);
    let mut rounded = vec![radix; powers as usize];
    rounded.extend(Some(size / radix.pow(powers)).filter(|&last| last > 1));

    let (mut exact, mut rest) = (Vec::new(), size);
    while let Some(factor) = (2..=radix.min(rest)).rev().find(|&k| rest.is_multiple_of(k)) {
        exact.push(factor);
        rest /= factor;
    }
    if rest == 1 && exact.len() <= rounded.len() + 2 { exact } else { rounded }
}

impl<'a> RecursiveKnomial<'a> {
    pub fn new(group: Group<'a>, radix: usize) -> Self {
        let mut core_size = 1;
        let mut steps = Vec::new();
        for radix in radices(group.size(), radix) {
            steps.push(Step { stride: core_size, radix });
            core_size *= radix;
        }
        let (me, extras) = (group.me(), group.size() - core_size);
        let place = if me < 2 * extras { me / 2 } else { me - extras };
        let mut knomial = Self { group, core_size, place, steps };
        if knomial.proxy().is_some() {
            knomial.steps.clear();
        }
        knomial
    }

    pub fn core_size(&self) -> usize {
        self.core_size
    }

    /// The members at these places of the core, with their extras.
    pub fn members(&self, places: Range<usize>) -> Range<usize> {
        self.member(places.start)..self.member(places.end)
    }

    /// The team rank that acts for this one, if it is an extra.
    pub fn proxy(&self) -> Option<usize> {
        (self.member(self.place) != self.group.me()).then(|| self.rank(self.place))
    }

    /// The team rank that this one acts for, if it has an extra.
    pub fn extra(&self) -> Option<usize> {
        let next = self.group.me() + 1;
        (next < self.member(self.place + 1)).then(|| self.group.rank(next))
    }

    fn member(&self, place: usize) -> usize {
        place + place.min(self.group.size() - self.core_size)
    }

    fn rank(&self, place: usize) -> usize {
        self.group.rank(self.member(place))
    }

    /// The weight of these places of the core, with their extras.
    fn weight(&self, places: impl Iterator<Item = usize>) -> usize {
        self.group.weight(places.flat_map(|place| self.members(place..place + 1)))
    }

    /// Reduces this member's `own` bytes with those of its extra, if it has one.
    fn take_in_extra(&self, plan: &mut Builder, own: Span, output: Span) {
        let (group, me) = (self.group, self.group.me());
        let extra = self.extra().map(|extra| (extra, group.weight([me + 1])));
        plan.accumulate((own, group.weight([me])), extra, output);
    }

    /// Reduces whole vectors among the core and this member's extra. Peers fold in the same
    /// order, so all get the same bits.
    pub fn allreduce(&self, plan: &mut Builder, input: Span, output: Span) {
        // A round cannot overwrite what it sends, so results alternate, ending in the output.
        let mut spare = None;
        let mut target = |plan: &mut Builder, steps_left: usize| match steps_left % 2 {
            0 => output,
            _ => *spare.get_or_insert_with(|| plan.scratch_for(output)),
        };
        let mut sum = input;
        if self.extra().is_some() || self.steps.is_empty() {
            sum = target(plan, self.steps.len());
            self.take_in_extra(plan.round(), input, sum);
        }
        for (step, steps_left) in self.steps.iter().zip((0..self.steps.len()).rev()) {
            let next = Some(target(plan, steps_left)).filter(|&next| next != sum);
            let next = next.unwrap_or_else(|| plan.scratch_for(output));
            let places = (0..step.radix).map(|digit| step.with_digit(self.place, digit));
            let terms = places.map(|place| {
                let is_own = place == self.place;
                let term = if is_own { Term::Local(sum) } else { Term::Peer(self.rank(place)) };
                (term, self.weight(step.part(place)))
            });
            plan.round()
                .multicast(step.peers(self.place).map(|peer| self.rank(peer)), [sum])
                .reduce(terms, next);
            sum = next;
        }
        plan.round().copy(sum, output);
    }

    /// Reduces every member's `input`, leaving each place of the core its own part in `work`.
    pub fn scatter_reduce<'p>(&self, plan: &mut Builder, mut input: Parts<'p>, work: Parts<'p>) {
        let all = 0..self.core_size;
        if let Some(proxy) = self.proxy() {
            plan.round().send(proxy, input(all));
        } else if self.extra().is_some() || self.steps.is_empty() {
            plan.round();
            for (own, sum) in input(all.clone()).into_iter().zip(work(all)) {
                self.take_in_extra(plan, own, sum);
            }
            input = work;
        }
        for step in self.steps.iter().rev() {
            plan.round();
            for peer in step.peers(self.place) {
                plan.send(self.rank(peer), input(step.part(peer)));
            }
            // So far a place has reduced those that differ from it in higher digits alone.
            let weight = |place: usize| {
                self.weight((place % step.reach()..self.core_size).step_by(step.reach()))
            };
            let peers = step.peers(self.place).rev().map(|peer| (self.rank(peer), weight(peer)));
            let (peers, part) = (Vec::from_iter(peers), step.part(self.place));
            let own_weight = weight(self.place);
            for (own, sum) in input(part.clone()).into_iter().zip(work(part)) {
                plan.accumulate((own, own_weight), peers.iter().copied(), sum);
            }
            input = work;
        }
    }

    /// Gives every member all parts, when each place of the core has its own.
    pub fn allgather(&self, plan: &mut Builder, parts: Parts) {
        self.spread(plan, parts, |_, _| true);
    }

    /// Gives every member all parts of place 0: a scatter, and an allgather of what is missing.
    pub fn scatter_allgather(&self, plan: &mut Builder, parts: Parts) {
        for step in self.steps.iter().rev().filter(|step| self.place.is_multiple_of(step.stride)) {
            plan.round();
            match step.with_digit(self.place, 0) {
                first if first != self.place => {
                    plan.recv(self.rank(first), parts(step.part(self.place)));
                }
                _ => step.peers(self.place).for_each(|peer| {
                    plan.send(self.rank(peer), parts(step.part(peer)));
                }),
            }
        }
        self.spread(plan, parts, |place, step| !place.is_multiple_of(step.reach()));
    }

    /// Gives place 0 all parts, when each place of the core has its own.
    pub fn gather(&self, plan: &mut Builder, parts: Parts) {
        for step in self.steps.iter().filter(|step| self.place.is_multiple_of(step.stride)) {
            plan.round();
            match step.with_digit(self.place, 0) {
                first if first != self.place => {
                    plan.send(self.rank(first), parts(step.part(self.place)));
                }
                _ => step.peers(self.place).for_each(|peer| {
                    plan.recv(self.rank(peer), parts(step.part(peer)));
                }),
            }
        }
    }

    /// An allgather in which a place only receives in the steps whose parts it `lacks`.
    fn spread(&self, plan: &mut Builder, parts: Parts, lacks: impl Fn(usize, Step) -> bool) {
        for &step in &self.steps {
            let takers = step.peers(self.place).filter(|&peer| lacks(peer, step));
            plan.round()
                .multicast(takers.map(|peer| self.rank(peer)), parts(step.part(self.place)));
            for peer in step.peers(self.place).rev().filter(|_| lacks(self.place, step)) {
                plan.recv(self.rank(peer), parts(step.part(peer)));
            }
        }
        if let Some(proxy) = self.proxy() {
            plan.round().recv(proxy, parts(0..self.core_size));
        } else if let Some(extra) = self.extra() {
            plan.round().send(extra, parts(0..self.core_size));
        }
    }
}
