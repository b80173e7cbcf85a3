//! The one source of the simulation's decisions.

/// Takes decisions from a fuzzer's bytes while they last, and then from a seeded generator.
pub struct Dice {
    script: std::vec::IntoIter<u8>,
    state: u64,
}

impl Dice {
    pub fn new(seed: u64, script: &[u8]) -> Self {
        Self { script: Vec::from(script).into_iter(), state: seed }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        if let Some(byte) = self.script.next() {
            return usize::from(byte) * bound.div_ceil(256) % bound;
        }
        // SplitMix64.
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
