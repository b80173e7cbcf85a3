//! A map from ranges of bytes to values.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges by their start. Neighbours of equal value are one range.
#[derive(Clone, Debug)]
pub(super) struct RangeMap<V>(BTreeMap<usize, (usize, V)>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Copy + PartialEq> RangeMap<V> {
    pub fn set(&mut self, range: Range<usize>, value: V) {
        if range.is_empty() {
            return;
        }
        let mut merged = range.clone();
        let mut before = range.end + 1;
        while let Some((&start, &(end, old))) = self.0.range(..before).next_back()
            && end >= range.start
        {
            before = start;
            self.0.remove(&start);
            if old == value {
                merged = merged.start.min(start)..merged.end.max(end);
                continue;
            }
            if start < range.start {
                self.0.insert(start, (range.start, old));
            }
            if end > range.end {
                self.0.insert(range.end, (end, old));
            }
        }
        self.0.insert(merged.start, (merged.end, value));
    }

    /// The mapped parts of `range`, from the last to the first.
    pub fn backwards(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, V)> {
        let below = self.0.range(..range.end).rev();
        below
            .map(move |(&start, &(end, value))| (start.max(range.start)..end.min(range.end), value))
            .take_while(|(part, _)| !part.is_empty())
    }

    pub fn overlaps(&self, range: Range<usize>) -> bool {
        self.backwards(range).next().is_some()
    }

    pub fn covers(&self, range: Range<usize>) -> bool {
        self.backwards(range.clone()).map(|(part, _)| part.len()).sum::<usize>() == range.len()
    }
}

#[cfg(test)]
mod tests {
    use super::RangeMap;

    #[test]
    fn agrees_with_an_array() {
        let (mut map, mut array) = (RangeMap::default(), [None; 23]);
        for turn in 0..2000 {
            let start = turn * turn / 7 % 19;
            let (range, value) = (start..start + turn % 5, turn / 3 % 3);
            map.set(range.clone(), value);
            array[range].fill(Some(value));

            let mut seen = [None; 23];
            map.backwards(0..23).for_each(|(part, value)| seen[part].fill(Some(value)));
            assert_eq!(seen, array);
            let runs = array.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count();
            assert_eq!(map.backwards(0..23).count(), runs);
        }
    }
}
