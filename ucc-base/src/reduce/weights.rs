//! How one step of an average scales its operands.

/// How many ranks' contributions each input of a reduction holds.
///
/// A partial result of a floating-point average is its sum divided by [`scale`](Self::scale) of its
/// weight. So it is no greater than the greatest contribution, and as precise as their mean
/// unless it is subnormal.
///
/// A step multiplies each input by its scale, adds, and divides by the [`divisor`](Self::divisor).
/// For an element that this takes beyond the type's greatest number, it does the same with the
/// factors and the divisor multiplied by 2^-32. If that sum is
/// finite, the result is held within the type's range.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    inputs: &'a [usize],
    total: usize,
    team: usize,
}

impl<'a> Weights<'a> {
    /// 2^-32, which leaves room for the sum of any team.
    pub(super) const HEADROOM: f32 = 1.0 / (1_u64 << 32) as f32;

    /// Takes the weight of each input, which is 1 for a rank's own data, and the team's size.
    #[inline]
    pub fn new(inputs: &'a [usize], team: usize) -> Self {
        Self { inputs, total: inputs.iter().sum(), team }
    }

    /// The weight of each input.
    #[inline]
    pub fn inputs(self) -> &'a [usize] {
        self.inputs
    }

    /// The least power of two that is not below `weight`. Dividing by it changes no digit.
    #[inline]
    pub fn scale(weight: usize) -> usize {
        weight.next_power_of_two()
    }

    /// The weight of the output.
    #[inline]
    pub fn total(self) -> usize {
        self.total
    }

    /// Whether the output holds every rank's contribution.
    #[inline]
    pub fn completes(self) -> bool {
        self.total == self.team
    }

    /// What a floating-point average's sum is divided by.
    #[inline]
    pub fn divisor(self) -> usize {
        if self.completes() { self.team } else { Self::scale(self.total) }
    }
}
