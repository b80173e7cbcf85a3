//! Summaries of times.

use serde::Serialize;

/// The mean and the extremes of some values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub avg: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// Summarises at least one value.
    pub fn of(values: &[f64]) -> Self {
        Self {
            avg: values.iter().sum::<f64>() / values.len() as f64,
            min: values.iter().copied().fold(f64::INFINITY, f64::min),
            max: values.iter().copied().fold(f64::NEG_INFINITY, f64::max),
        }
    }
}

/// Samples in order of size.
pub struct Percentiles(Vec<f64>);

impl Percentiles {
    /// Sorts the samples.
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_unstable_by(f64::total_cmp);
        Self(samples)
    }

    /// The value at `percent`, interpolated as numpy does. Without samples it is 0.
    pub fn at(&self, percent: f64) -> f64 {
        let Some(last) = self.0.len().checked_sub(1) else { return 0.0 };
        let position = percent / 100.0 * last as f64;
        let (below, above) = (self.0[position as usize], self.0[position.ceil() as usize]);
        below + (above - below) * position.fract()
    }
}

#[test]
fn percentiles_interpolate() {
    let samples = Percentiles::of(vec![40.0, 10.0, 30.0, 20.0]);
    assert_eq!([0.0, 50.0, 75.0, 100.0].map(|at| samples.at(at)), [10.0, 25.0, 32.5, 40.0]);
    assert_eq!(Spread::of(&[1.0, 5.0, 3.0]), Spread { avg: 3.0, min: 1.0, max: 5.0 });
}
