//! Finds the fastest of a few ways to do one job, from the times that they take as the job runs.
//!
//! Every way is tried at first. The fastest is then used, and sampled now and then. The others are
//! tried again at intervals that keep their losses within a budget, or at once if the cost of the
//! fastest changes. It reads no clock: the caller reports costs, in any unit.

/// The share of all time that regular trials may lose.
const TRIAL_BUDGET: f32 = 0.005;
/// The same for the trials that follow a change of cost.
const CHANGE_BUDGET: f32 = 0.004;
/// How much of that may be saved up, in the cost of one use of the fastest way.
const CHANGE_SAVINGS: f32 = 24.0;
/// A cost that has moved by one of these factors shows that the input or the placement has changed.
/// It falls a little anyway as the caches warm.
const RISE: f32 = 1.35;
const FALL: f32 = 1.6;
/// A way takes over only if it costs at most this share of the present one.
const WINS: f32 = 0.96;
/// A trial's samples count once they no longer fall to this share of the one before.
const WARMING: f32 = 0.9;
/// A trial ends early if its first two samples both cost this many times the best.
const HOPELESS: f32 = 1.5;
/// A trial counts as losing at least this share, since timing and switching are not free.
const LEAST_LOSS: f32 = 0.08;
/// How many times sooner a way is tried again after each of its first trials, for which the caches
/// may have been cold.
const EARLY_RETRIALS: [f32; 2] = [8.0, 2.0];
/// The first uses of a job find its buffers cold, so these samples count for nothing.
const COLD_SAMPLES: u8 = 2;
/// The uses before the first trial of a way that is expected to lose.
const DEFERRAL: f32 = 64.0;
const MOST_SAMPLES: usize = 7;

/// How a job of some size is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampling {
    /// Outside trials, one in so many uses is timed. It is a power of two.
    pub interval: u8,
    /// How many samples make one estimate.
    samples: u8,
    /// The expected cost, in percent of the least, above which a way's first trial is put off.
    deferred_from: u8,
    /// How many choosers share the budgets.
    sharers: u8,
}

impl Sampling {
    /// Short copies are noisy and dear to time. Long ones are few.
    #[inline]
    pub fn for_bytes(bytes: usize) -> Self {
        let (interval, samples) = match bytes {
            0..=0x1000 => (64, MOST_SAMPLES as u8),
            0x1001..=0x4000 => (64, 5),
            0x4001..=0x8000 => (32, 5),
            0x8001..=0x2_0000 => (16, 3),
            0x2_0001..=0x8_0000 => (8, 3),
            _ => (8, 1),
        };
        Self {
            interval,
            samples,
            deferred_from: if bytes > 1 << 20 { 120 } else { 150 },
            sharers: 1,
        }
    }

    /// For one of several jobs that end together, so that a trial in any of them delays them all.
    pub fn shared_by(self, sharers: u8) -> Self {
        Self { sharers: sharers.max(1), ..self }
    }
}

#[derive(Debug)]
struct Candidate {
    way: u8,
    trials: u8,
    /// Its cost over that of the best way at its last trial, or what was expected before its first.
    ratio: f32,
    /// The uses of the best way that must pass before the next trial.
    wait: f32,
    /// Whether its next trial is paid for from the budget for changes.
    follows_change: bool,
}

/// The choice for one job. Ways are numbered by the caller.
#[derive(Debug)]
pub struct Chooser {
    candidates: Vec<Candidate>,
    sampling: Sampling,
    best: usize,
    on_trial: Option<usize>,
    /// The last two estimates for the best way, and the one against which a change is judged.
    cost: f32,
    earlier_cost: f32,
    settled_cost: f32,
    change_savings: f32,
    /// Whether the best way's estimate comes from outside a trial.
    is_settled: bool,
    cold_samples: u8,
    /// The first sample after a switch, which finds the caches as another way left them.
    warm_up: Option<f32>,
    samples: Vec<f32>,
}

impl Chooser {
    /// Chooses among `ways`, of which there is at least one. Each comes with the cost that is
    /// expected of it, in any unit, which sets the order of the first trials.
    pub fn new(ways: impl IntoIterator<Item = (u8, f32)>, sampling: Sampling) -> Self {
        let candidate =
            |(way, ratio)| Candidate { way, trials: 0, ratio, wait: 0.0, follows_change: false };
        let mut candidates = Vec::from_iter(ways.into_iter().map(candidate));
        candidates.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
        let least = candidates[0].ratio;
        for candidate in &mut candidates {
            candidate.ratio /= least;
            if 100.0 * candidate.ratio > sampling.deferred_from.into() {
                candidate.wait = DEFERRAL * f32::from(sampling.sharers);
            }
        }
        Self {
            candidates,
            sampling,
            best: 0,
            on_trial: Some(0),
            cost: f32::INFINITY,
            earlier_cost: f32::INFINITY,
            settled_cost: f32::INFINITY,
            change_savings: CHANGE_SAVINGS,
            is_settled: false,
            cold_samples: COLD_SAMPLES,
            warm_up: None,
            samples: Vec::with_capacity(MOST_SAMPLES),
        }
    }

    /// The way to use next.
    #[inline]
    pub fn way(&self) -> u8 {
        self.candidates[self.on_trial.unwrap_or(self.best)].way
    }

    /// What a way costs beside the best, which is a guess at its cost in a like job.
    pub fn ratio(&self, way: u8) -> Option<f32> {
        self.candidates.iter().find(|it| it.way == way).map(|it| it.ratio)
    }

    /// Whether every use should be timed, and not one in [`Sampling::interval`].
    #[inline]
    pub fn is_on_trial(&self) -> bool {
        self.on_trial.is_some()
    }

    /// Takes in what one use of `way` cost. It may be a way that was current some uses ago.
    pub fn record(&mut self, way: u8, cost: f32) {
        if way != self.way() {
            let late = self.candidates.iter().position(|candidate| candidate.way == way);
            if let Some(index) = late.filter(|&index| index != self.best) {
                self.charge(index, 1.0, cost);
            }
            return;
        }
        if self.cold_samples > 0 {
            return self.cold_samples -= 1;
        }
        let Some(warm_up) = self.warm_up else { return self.warm_up = Some(cost) };
        let is_warming = self.samples.is_empty() && cost < WARMING * warm_up;
        if self.on_trial.is_some() && is_warming && cost < HOPELESS * self.cost {
            return self.warm_up = Some(cost);
        }
        self.samples.push(cost);
        let is_hopeless = self.on_trial.is_some()
            && self.samples.len() == 1
            && warm_up.min(cost) > HOPELESS * self.cost;
        if self.samples.len() < self.sampling.samples.into() && !is_hopeless {
            return;
        }
        self.samples.sort_by(f32::total_cmp);
        let (median, uses) = (self.samples[self.samples.len() / 2], self.samples.len() as f32);
        self.samples.clear();
        // Noise only ever adds time, so a lone sample is checked against the one before it.
        let median = if uses == 1.0 { median.min(warm_up) } else { median };
        let way_before = self.way();
        match self.on_trial {
            Some(index) => self.end_trial(index, uses + 1.0, median),
            None => self.note_best(uses * f32::from(self.sampling.interval), median),
        }
        let is_due = |&index: &usize| index != self.best && self.candidates[index].wait <= 0.0;
        self.on_trial = (0..self.candidates.len()).find(is_due);
        self.warm_up = (self.way() == way_before).then_some(cost);
    }

    fn end_trial(&mut self, index: usize, uses: f32, cost: f32) {
        let candidate = &mut self.candidates[index];
        (candidate.trials, candidate.wait) = (candidate.trials.saturating_add(1), 0.0);
        // The way back finds the caches cold too.
        let uses = uses + 1.0;
        if cost >= WINS * self.cost {
            candidate.ratio = cost / self.cost;
            return self.charge(index, uses, cost);
        }
        let (loser, loser_cost) = (std::mem::replace(&mut self.best, index), self.cost);
        (self.cost, self.earlier_cost, self.settled_cost) = (cost, cost, cost);
        if loser != index {
            let tried = self.candidates.iter_mut().filter(|it| it.trials > 0);
            tried.for_each(|it| it.ratio *= loser_cost / cost);
            (self.candidates[loser].trials, self.candidates[loser].wait) = (1, 0.0);
            // An estimate from before the trials may be out of date, so that way is tried at once.
            if !std::mem::take(&mut self.is_settled) {
                self.charge(loser, uses, loser_cost);
            }
        }
        self.candidates[index].ratio = 1.0;
    }

    /// Delays a way's next trial until the budget covers what these uses of it have lost.
    fn charge(&mut self, index: usize, uses: f32, cost: f32) {
        // The upper bound keeps one use that was off its core from barring a way for ever.
        let excess = (cost / self.cost - 1.0).min(4.0);
        let loss = uses * excess.max(LEAST_LOSS);
        let loss = loss * f32::from(self.sampling.sharers);
        let share = TRIAL_BUDGET / (self.candidates.len() - 1) as f32;
        let candidate = &mut self.candidates[index];
        // Cold caches seldom explain a hopeless result, so it skips the earliest retrial.
        let retrials = candidate.trials.saturating_sub(1).max(u8::from(excess > HOPELESS - 1.0));
        let sooner = EARLY_RETRIALS.get(usize::from(retrials));
        candidate.wait += loss / share / sooner.unwrap_or(&1.0);
        if candidate.follows_change {
            self.change_savings -= loss;
        }
    }

    fn note_best(&mut self, uses: f32, cost: f32) {
        (self.earlier_cost, self.cost, self.is_settled) = (self.cost, cost, true);
        self.change_savings = CHANGE_SAVINGS.min(self.change_savings + uses * CHANGE_BUDGET);
        let (low, high) = (cost.min(self.earlier_cost), cost.max(self.earlier_cost));
        let has_changed = low > RISE * self.settled_cost || FALL * high < self.settled_cost;
        let tries_all = has_changed && self.change_savings > 0.0;
        if tries_all {
            self.settled_cost = cost;
        }
        for candidate in &mut self.candidates {
            candidate.wait = if tries_all { 0.0 } else { candidate.wait - uses };
            candidate.follows_change = tries_all;
        }
    }
}

#[cfg(test)]
mod tests;
