//! A set of numbers that mostly come in runs.

use std::collections::BTreeMap;

/// A set that is full forgets its highest run for each new one.
const MOST_RUNS: usize = 1 << 14;

/// The last number of each run, by its first.
#[derive(Default)]
pub(super) struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    #[inline]
    pub fn contains(&self, number: u64) -> bool {
        self.0.range(..=number).next_back().is_some_and(|(_, &last)| number <= last)
    }

    pub fn insert(&mut self, number: u64) {
        if self.contains(number) {
            return;
        }
        let last = number.checked_add(1).and_then(|next| self.0.remove(&next)).unwrap_or(number);
        match self.0.range_mut(..number).next_back() {
            Some((_, end)) if *end + 1 == number => *end = last,
            _ => {
                if self.0.len() == MOST_RUNS {
                    self.0.pop_last();
                }
                self.0.insert(number, last);
            }
        }
    }
}

#[test]
fn runs_merge_in_any_order_and_a_full_set_keeps_the_lowest_and_the_newest() {
    let mut set = RangeSet::default();
    [5, 3, u64::MAX, 4, 7, 4].into_iter().for_each(|number| set.insert(number));
    assert_eq!(set.0, BTreeMap::from([(3, 5), (7, 7), (u64::MAX, u64::MAX)]));
    (10..100_000).step_by(2).for_each(|number| set.insert(number));
    assert!(
        set.0.len() == MOST_RUNS && set.contains(4) && set.contains(99_998) && !set.contains(6)
    );
}
