//! A queue that is searched by key.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

/// How many entries a search passes over before it indexes them.
const SCAN_LIMIT: usize = 16;

/// Entries of equal keys leave in the order in which they came.
///
/// Most entries are asked for in about that order, and cost what they would in a `VecDeque`. Those
/// that a longer search passes over move to an index, so no order of use takes quadratic time.
pub struct KeyedQueue<K, V> {
    recent: VecDeque<(K, V)>,
    /// All are older than `recent`. The number orders equal keys.
    indexed: BTreeMap<(K, u64), V>,
    last_number: u64,
}

/// Where a search has found its entry.
enum Found {
    Recent(usize),
    Indexed(u64),
}

impl<K, V> Default for KeyedQueue<K, V> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), indexed: BTreeMap::new(), last_number: 0 }
    }
}

impl<K: Copy + Ord, V> KeyedQueue<K, V> {
    /// The number of entries.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.recent.len() + self.indexed.len()
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds an entry after all others.
    #[inline(always)]
    pub fn push(&mut self, key: K, value: V) {
        self.recent.push_back((key, value));
    }

    /// Removes the oldest entry with this key.
    #[inline(always)]
    pub fn pop(&mut self, key: K) -> Option<V> {
        if self.indexed.is_empty() && self.recent.front()?.0 == key {
            return self.recent.pop_front().map(|(_, value)| value);
        }
        match self.search(key)? {
            Found::Recent(index) => self.recent.remove(index).map(|(_, value)| value),
            Found::Indexed(number) => self.indexed.remove(&(key, number)),
        }
    }

    /// The oldest entry with this key.
    #[inline]
    pub fn get(&mut self, key: K) -> Option<&V> {
        match self.search(key)? {
            Found::Recent(index) => self.recent.get(index).map(|(_, value)| value),
            Found::Indexed(number) => self.indexed.get(&(key, number)),
        }
    }

    /// The entry that is next in turn. No entry with its key is older.
    #[inline]
    pub fn front_mut(&mut self) -> Option<&mut V> {
        match self.indexed.is_empty() {
            true => self.recent.front_mut().map(|(_, value)| value),
            false => self.indexed.values_mut().next(),
        }
    }

    /// Removes the entry that [`front_mut`](Self::front_mut) gives.
    #[inline]
    pub fn pop_front(&mut self) -> Option<V> {
        match self.indexed.is_empty() {
            true => self.recent.pop_front().map(|(_, value)| value),
            false => self.indexed.pop_first().map(|(_, value)| value),
        }
    }

    /// All entries, each in its turn.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.indexed.values().chain(self.recent.iter().map(|(_, value)| value))
    }

    /// As [`values`](Self::values), to change them.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.indexed.values_mut().chain(self.recent.iter_mut().map(|(_, value)| value))
    }

    /// The entries with these keys.
    pub fn range(&mut self, keys: RangeInclusive<K>) -> impl Iterator<Item = &mut V> {
        self.shorten_recent();
        let indexed = self.indexed.range_mut(numbered(&keys)).map(|(_, value)| value);
        let recent = self.recent.iter_mut().filter(move |(key, _)| keys.contains(key));
        indexed.chain(recent.map(|(_, value)| value))
    }

    /// Removes the entries with these keys, and shows each to `removed`.
    pub fn remove_range(&mut self, keys: RangeInclusive<K>, mut removed: impl FnMut(&V)) {
        self.shorten_recent();
        while let Some((&first, value)) = self.indexed.range(numbered(&keys)).next() {
            removed(value);
            self.indexed.remove(&first);
        }
        self.recent.retain(|(key, value)| {
            let is_hit = keys.contains(key);
            if is_hit {
                removed(value);
            }
            !is_hit
        });
    }

    #[inline(never)]
    fn search(&mut self, key: K) -> Option<Found> {
        if !self.indexed.is_empty()
            && let Some((&(first, number), _)) = self.indexed.range((key, 0)..).next()
            && first == key
        {
            return Some(Found::Indexed(number));
        }
        let position = self.recent.iter().position(|entry| entry.0 == key);
        let passed = position.unwrap_or(self.recent.len());
        if passed <= SCAN_LIMIT {
            return position.map(Found::Recent);
        }
        self.index_oldest(passed);
        position.map(|_| Found::Recent(0))
    }

    fn shorten_recent(&mut self) {
        if self.recent.len() > SCAN_LIMIT {
            self.index_oldest(self.recent.len());
        }
    }

    #[cold]
    fn index_oldest(&mut self, count: usize) {
        for (key, value) in self.recent.drain(..count) {
            self.last_number += 1;
            self.indexed.insert((key, self.last_number), value);
        }
    }
}

fn numbered<K: Copy>(keys: &RangeInclusive<K>) -> RangeInclusive<(K, u64)> {
    (*keys.start(), 0)..=(*keys.end(), u64::MAX)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::cmp::Ordering;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_list_that_is_scanned(
            actions in prop::collection::vec((0..16u8, 0..24u8), 0..600),
        ) {
            let (mut queue, mut list) = (KeyedQueue::default(), Vec::<(u8, usize)>::new());
            for (value, (action, key)) in actions.into_iter().enumerate() {
                let oldest = list.iter().position(|entry| entry.0 == key);
                match action {
                    0..=2 => assert_eq!(queue.pop(key), oldest.map(|at| list.remove(at).1)),
                    3 => assert_eq!(queue.get(key), oldest.map(|at| &list[at].1)),
                    4 => {
                        let keys = key..=key + 1;
                        let (seen, mut removed) = (queue.range(keys.clone()).count(), Vec::new());
                        queue.remove_range(keys.clone(), |&value| removed.push(value));
                        removed.sort_unstable();
                        let hits = list.extract_if(.., |entry| keys.contains(&entry.0));
                        assert_eq!(removed, Vec::from_iter(hits.map(|entry| entry.1)));
                        assert_eq!(seen, removed.len());
                    }
                    5 if !list.is_empty() => {
                        let front = queue.front_mut().copied();
                        assert_eq!(queue.pop_front(), front);
                        let at = list.iter().position(|entry| Some(entry.1) == front).unwrap();
                        assert!(list[..at].iter().all(|entry| entry.0 != list[at].0));
                        list.remove(at);
                    }
                    _ => {
                        queue.push(key, value);
                        list.push((key, value));
                    }
                }
                assert_eq!((queue.len(), queue.values().count()), (list.len(), list.len()));
            }
        }
    }

    thread_local!(static COMPARISONS: Cell<usize> = const { Cell::new(0) });

    /// A key that counts its comparisons.
    #[derive(Clone, Copy, Eq)]
    struct Counted(usize);

    impl Ord for Counted {
        fn cmp(&self, other: &Self) -> Ordering {
            COMPARISONS.set(COMPARISONS.get() + 1);
            self.0.cmp(&other.0)
        }
    }

    impl PartialOrd for Counted {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            Some(self.cmp(other))
        }
    }

    impl PartialEq for Counted {
        fn eq(&self, other: &Self) -> bool {
            self.cmp(other).is_eq()
        }
    }

    #[test]
    fn ten_times_the_entries_take_at_most_15_times_the_comparisons_in_any_order() {
        let orders: [fn(usize, usize) -> usize; 3] =
            [|at, _| at, |at, all| all - 1 - at, |at, all| at * 7919 % all];
        for order in orders {
            let [few, many] = [5_000, 50_000].map(|all| {
                let mut queue = KeyedQueue::default();
                COMPARISONS.set(0);
                (0..all).for_each(|key| queue.push(Counted(key), key));
                for key in (0..all).map(|at| order(at, all)) {
                    assert_eq!(queue.pop(Counted(key)), Some(key));
                }
                COMPARISONS.get()
            });
            assert!(many <= 15 * few, "{few} and {many}");
        }
    }
}
