//! What is known of some of a job's ranks.

use std::collections::BTreeMap;

use crate::card::{Card, Token};
use crate::snapshot::Snapshot;

/// Snapshots that were taken at about the same time.
#[derive(Default)]
pub struct Survey(BTreeMap<Token, (Card, Snapshot)>);

impl Survey {
    pub(crate) fn insert(&mut self, card: Card, snapshot: Snapshot) {
        self.0.insert(card.token, (card, snapshot));
    }

    /// A rank, if it was asked.
    pub fn get(&self, token: Token) -> Option<&(Card, Snapshot)> {
        self.0.get(&token)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// All that were asked, by their world ranks.
    pub fn ranks(&self) -> Vec<&(Card, Snapshot)> {
        let mut ranks = Vec::from_iter(self.0.values());
        ranks.sort_by_key(|(card, _)| card.rank);
        ranks
    }
}
