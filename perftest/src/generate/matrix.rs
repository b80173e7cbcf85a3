//! Random alltoallv traffic, as a mixture of experts makes it: each token goes to a group of ranks.

use super::Options;
use crate::cli::one_of;
use crate::error::{Result, refuse};
use crate::layout::Size;
use crate::random::Random;

/// The most random choices that one matrix may take: a few seconds' worth.
const MOST_CHOICES: usize = 1 << 30;

/// How tokens choose their ranks. The order is that of UCC's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// All other ranks are equally likely.
    Normal,
    /// Two ranks are twice as likely as the rest.
    Biased,
    /// The size of a token's group varies.
    RandomGroup,
    /// The size of each message does too.
    RandomGroupAndSize,
}

impl Kind {
    fn parse(text: &str) -> Result<Self, String> {
        let kinds = [Self::Normal, Self::Biased, Self::RandomGroup, Self::RandomGroupAndSize];
        let names = ["normal", "biased", "random_tgt_group", "random_tgt_group_random_msg_size"];
        let index = names.iter().position(|name| name.eq_ignore_ascii_case(text));
        let kind = index.or(text.parse().ok()).and_then(|index| kinds.get(index).copied());
        kind.ok_or_else(|| format!("{}, or 0 to 3", one_of(names)))
    }
}

/// What a matrix is drawn from.
#[derive(Clone, Debug, PartialEq)]
pub struct Traffic {
    kind: Kind,
    token_kilobytes: usize,
    tokens: usize,
    group: usize,
}

impl Traffic {
    pub(super) fn new(options: &Options) -> Result<Self, String> {
        Ok(Self {
            kind: options.get("kind", Kind::parse)?.unwrap_or(Kind::Normal),
            token_kilobytes: options.positive("token_size", 16)?,
            tokens: options.positive("num_tokens", 2048)?,
            group: options.positive("tgt_group_size", 8)?,
        })
    }

    /// Draws the counts. No rank sends to itself.
    pub fn matrix(&self, ranks: usize, element_bytes: usize, seed: u64) -> Result<Size> {
        if ranks < 2 {
            refuse!("--gen matrix needs at least 2 ranks");
        }
        if self.tokens.saturating_mul(self.group).saturating_mul(ranks) > MOST_CHOICES {
            refuse!("--gen matrix: ranks x num_tokens x tgt_group_size exceeds {MOST_CHOICES}");
        }
        let mut random = Random::new(&[seed]);
        // A rank's chance is its share of these lots.
        let mut lots = Vec::from_iter(0..ranks);
        if self.kind == Kind::Biased {
            let first = random.below(ranks);
            let second = (first + 1 + random.below(ranks - 1)) % ranks;
            lots.extend([first, second]);
        }
        let row = |from| {
            let lots = Vec::from_iter(lots.iter().copied().filter(|&to| to != from));
            let mut row = vec![0usize; ranks];
            for _ in 0..self.tokens {
                for _ in 0..self.group_size(ranks, &mut random) {
                    let count = self.kilobytes(&mut random).saturating_mul(1000 / element_bytes);
                    let to = lots[random.below(lots.len())];
                    row[to] = row[to].saturating_add(count);
                }
            }
            row
        };
        Ok(Size::Matrix((0..ranks).map(row).collect()))
    }

    fn group_size(&self, ranks: usize, random: &mut Random) -> usize {
        match self.kind {
            Kind::Normal | Kind::Biased => self.group,
            _ => (random.normal(self.group as f64, 1.0) as usize).clamp(1, ranks - 1),
        }
    }

    fn kilobytes(&self, random: &mut Random) -> usize {
        match self.kind {
            Kind::RandomGroupAndSize => random.normal(self.token_kilobytes as f64, 1.0) as usize,
            _ => self.token_kilobytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(kind: Kind, seed: u64) -> Vec<Vec<usize>> {
        let traffic = Traffic { kind, token_kilobytes: 2, tokens: 2000, group: 4 };
        let Ok(Size::Matrix(rows)) = traffic.matrix(8, 4, seed) else { panic!("no matrix") };
        rows
    }

    #[test]
    fn every_token_goes_to_other_ranks_as_the_seed_says() {
        let rows = draw(Kind::Normal, 1);
        for (rank, row) in rows.iter().enumerate() {
            assert_eq!((row[rank], row.iter().sum()), (0, 2000 * 4 * 500));
        }
        assert_eq!(rows, draw(Kind::Normal, 1));
        assert_ne!(rows, draw(Kind::Normal, 2));
    }

    #[test]
    fn a_biased_matrix_favours_two_ranks() {
        let rows = draw(Kind::Biased, 0);
        let mut loads = Vec::from_iter((0..8).map(|to| rows.iter().map(|row| row[to]).sum()));
        loads.sort_unstable();
        let ratio = |a: usize, b: usize| a as f64 / b as f64;
        assert!(ratio(loads[5], loads[0]) < 1.1 && ratio(loads[6], loads[5]) > 1.7, "{loads:?}");
    }
}
