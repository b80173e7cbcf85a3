//! The chooser on tables of measured costs.

use super::*;

/// Microseconds by the single copy, AVX2, AVX-512, `rep movsb` and streaming stores, with fresh and
/// with unchanged input, for a hand-written exchange on 2 cores of a Xeon (Emerald Rapids).
const XEON: [(usize, [[f32; 5]; 2]); 8] = [
    (4 << 10, [[2.4, 1.3, 1.4, 1.6, 1.4], [1.3, 1.3, 1.6, 1.4, 1.3]]),
    (16 << 10, [[4.9, 4.1, 3.5, 3.4, 4.8], [2.3, 3.5, 4.0, 3.2, 4.4]]),
    (64 << 10, [[11., 15., 13., 12., 17.], [6.1, 13., 14., 10., 16.]]),
    (256 << 10, [[44., 52., 51., 49., 66.], [19., 56., 52., 43., 63.]]),
    (1 << 20, [[205., 290., 280., 264., 266.], [177., 271., 244., 241., 260.]]),
    // Allreduce from here on.
    (64 << 10, [[14., 13., 8.5, 10., 13.], [6.8, 11., 12., 8.9, 13.]]),
    (1 << 20, [[211., 236., 234., 195., 219.], [137., 205., 203., 188., 220.]]),
    (8 << 20, [[1834., 1794., 1840., 1629., 1829.], [1218., 1654., 1480., 1484., 1908.]]),
];

/// The same by the single copy, AVX2, `rep movsb` and streaming stores, for this library's alltoall
/// on an EPYC (Zen 3): between cores that share no cache, with fresh and with unchanged input.
const ZEN_3: [(usize, [[f32; 4]; 2]); 4] = [
    (16 << 10, [[11.1, 7.5, 7.2, 5.2], [8.6, 6.5, 6.5, 3.8]]),
    (64 << 10, [[26., 28., 28., 17.], [16., 23., 24., 12.4]]),
    (256 << 10, [[81., 112., 112., 59.], [52., 102., 104., 52.5]]),
    (1 << 20, [[290., 499., 516., 254.], [175., 432., 434., 205.]]),
];

/// A job whose costs vary by 4%, with one use in 50 interrupted.
struct Job {
    chooser: Chooser,
    uses: u64,
    last_way: u8,
}

impl Job {
    fn new(ways: usize, bytes: usize) -> Self {
        let chooser =
            Chooser::new((0..ways as u8).map(|way| (way, 1.0)), Sampling::for_bytes(bytes));
        Self { chooser, uses: 0, last_way: 0 }
    }

    /// The mean cost of so many more uses, over that of the best way. The first use after a switch
    /// costs as much as the slower of the two ways.
    fn run(&mut self, costs: &[f32], uses: usize) -> f32 {
        let mut total = 0.0;
        for _ in 0..uses {
            self.uses += 1;
            let (way, chooser) = (self.chooser.way(), &mut self.chooser);
            let last_way = std::mem::replace(&mut self.last_way, way);
            let cost = costs[usize::from(way)].max(costs[usize::from(last_way)]);
            total += f64::from(cost);
            if chooser.is_on_trial() || self.uses.is_multiple_of(chooser.sampling.interval.into()) {
                let random = (0..3)
                    .fold(self.uses, |x, _| (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15))
                    >> 32;
                let noise = 0.98 + (random % 41) as f32 / 1000.0;
                chooser.record(way, cost * noise * if random % 50 == 7 { 20.0 } else { 1.0 });
            }
        }
        total as f32 / uses as f32 / costs.iter().copied().fold(f32::INFINITY, f32::min)
    }
}

fn tables() -> impl Iterator<Item = (usize, [&'static [f32]; 2])> {
    let xeon = XEON.iter().map(|(bytes, [fresh, same])| (*bytes, [&fresh[..], &same[..]]));
    xeon.chain(ZEN_3.iter().map(|(bytes, [fresh, same])| (*bytes, [&fresh[..], &same[..]])))
}

#[test]
fn once_settled_it_costs_under_two_percent_more_than_the_best_way() {
    for (bytes, inputs) in tables() {
        for costs in inputs {
            let mut job = Job::new(costs.len(), bytes);
            job.run(costs, 2000);
            let ratio = job.run(costs, 100_000);
            assert!(ratio < 1.02, "{costs:?}: {ratio}");
        }
    }
}

#[test]
fn it_is_near_the_best_way_after_forty_uses() {
    for (bytes, inputs) in tables() {
        for costs in inputs {
            let mut job = Job::new(costs.len(), bytes);
            job.run(costs, 40);
            let ratio = job.run(costs, 1000);
            assert!(ratio < 1.06, "{costs:?}: {ratio}");
        }
    }
}

#[test]
fn it_follows_the_input_there_and_back() {
    for (bytes, inputs) in tables() {
        let mut job = Job::new(inputs[0].len(), bytes);
        for costs in inputs.into_iter().cycle().take(6) {
            job.run(costs, 20_000);
            let ratio = job.run(costs, 20_000);
            assert!(ratio < 1.03, "{costs:?}: {ratio}");
        }
    }
}

#[test]
fn a_change_in_the_cost_of_the_chosen_way_is_answered_at_once() {
    let (near, far) = ([12., 10.5, 11., 15.5], [16., 23., 24., 12.4]);
    let mut job = Job::new(4, 64 << 10);
    job.run(&near, 50_000);
    job.run(&far, 200);
    assert!(job.run(&far, 1000) < 1.03);
}

#[test]
fn costs_that_never_stop_changing_do_not_keep_it_trying() {
    let mut job = Job::new(4, 64 << 10);
    let scales = [1.0, 2.0, 0.5].into_iter().cycle().take(1500);
    let ratios = scales.map(|scale| job.run(&[26., 28., 28., 17.].map(|cost| cost * scale), 60));
    let mean = ratios.skip(100).sum::<f32>() / 1400.0;
    assert!(mean < 1.03, "{mean}");
}

#[test]
fn a_like_job_spares_the_first_uses_its_hopeless_ways() {
    let (small, large) = (&ZEN_3[2].1[0], &ZEN_3[3].1[0]);
    let mut like = Job::new(4, 256 << 10);
    like.run(small, 1000);
    let mut job = Job::new(4, 8 << 20);
    job.chooser = Chooser::new(
        (0..4).map(|way| (way, like.chooser.ratio(way).unwrap())),
        job.chooser.sampling,
    );
    let ways = Vec::from_iter((0..400).map(|_| (job.chooser.way(), job.run(large, 1)).0));
    assert!(ways[..60].iter().all(|way| [0, 3].contains(way)), "{ways:?}");
    assert!(ways.contains(&1) && ways.contains(&2));
}

#[test]
fn a_single_way_is_never_on_trial_again() {
    let mut job = Job::new(1, 64 << 10);
    job.run(&[5.0], 6);
    for cost in [5.0, 50.0, 0.0] {
        job.run(&[cost], 100);
        assert!(!job.chooser.is_on_trial());
    }
}
