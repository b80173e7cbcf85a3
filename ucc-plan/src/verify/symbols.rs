//! Symbolic data: which ranks' inputs a byte holds, and how they were combined.

use std::collections::HashMap;

use super::FaultKind::{Weight, WrongOperands};
use super::Flaw;

/// A tree of reductions over ranks' inputs. Equal trees are equal symbols, and the first symbols
/// are the ranks' inputs themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Symbol {
    tree: u32,
    /// Whether a step has taken a partial result, which was rounded, as an input.
    is_rounded_twice: bool,
}

impl Symbol {
    pub fn input(rank: usize) -> Self {
        Self { tree: rank as u32, is_rounded_twice: false }
    }
}

/// A symbol, applied to the inputs' bytes from `position` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub symbol: Symbol,
    pub position: usize,
    pub bytes: usize,
}

/// A set of ranks.
#[derive(Clone, Debug, Default)]
pub(super) struct RankSet(Vec<u64>);

impl RankSet {
    pub fn of(rank: usize) -> Self {
        let mut words = vec![0; rank / 64 + 1];
        words[rank / 64] = 1 << (rank % 64);
        Self(words)
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, more)| *word |= more);
    }

    fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}

/// All symbols of one run.
pub(super) struct Symbols {
    team_size: usize,
    element_bytes: usize,
    contributors: Vec<RankSet>,
    folds: HashMap<(u32, u32), u32>,
}

impl Symbols {
    pub fn new(team_size: usize, element_bytes: usize) -> Self {
        let contributors = (0..team_size).map(RankSet::of).collect();
        Self { team_size, element_bytes, contributors, folds: HashMap::new() }
    }

    /// `left op right`, for data of equal length.
    pub fn fold(&mut self, left: Vec<Run>, right: Vec<Run>) -> Result<Vec<Run>, Flaw> {
        let (mut left, mut right) = (left.into_iter().peekable(), right.into_iter().peekable());
        let mut result = Vec::new();
        while let (Some(a), Some(b)) = (left.peek_mut(), right.peek_mut()) {
            let (position, bytes) = (a.position, a.bytes.min(b.bytes));
            if position != b.position {
                let detail = format!("combines byte {position} with byte {}", b.position);
                return Err(WrongOperands.because(detail));
            }
            if !(position.is_multiple_of(self.element_bytes)
                && bytes.is_multiple_of(self.element_bytes))
            {
                return Err(WrongOperands.because("cuts an element"));
            }
            result.push(Run { symbol: self.combine(a.symbol, b.symbol)?, position, bytes });
            for run in [a, b] {
                run.position += bytes;
                run.bytes -= bytes;
            }
            left.next_if(|run| run.bytes == 0);
            right.next_if(|run| run.bytes == 0);
        }
        Ok(result)
    }

    /// Takes data as an input of a reduction, which the plan gives this `weight`.
    pub fn weigh(&self, runs: &mut [Run], weight: usize) -> Result<(), Flaw> {
        for Run { symbol, .. } in runs {
            let ranks = self.contributors[symbol.tree as usize].len();
            if ranks != weight {
                return Err(Weight.because(format!("{ranks} ranks have the weight {weight}")));
            }
            symbol.is_rounded_twice |= ranks > 1;
        }
        Ok(())
    }

    /// Whether one step has made it of all ranks' inputs, from the first to the last.
    pub fn is_in_rank_order(&self, symbol: Symbol) -> bool {
        let fold = |so_far, rank| self.folds.get(&(so_far, rank)).copied();
        !symbol.is_rounded_twice
            && (1..self.team_size as u32).try_fold(0, fold) == Some(symbol.tree)
    }

    pub fn holds_all(&self, symbol: Symbol) -> bool {
        self.contributors[symbol.tree as usize].len() == self.team_size
    }

    fn combine(&mut self, left: Symbol, right: Symbol) -> Result<Symbol, Flaw> {
        let next = self.contributors.len() as u32;
        let tree = *self.folds.entry((left.tree, right.tree)).or_insert(next);
        if tree == next {
            let [left, right] = [left, right].map(|side| &self.contributors[side.tree as usize]);
            let mut both = left.clone();
            both.add(right);
            if both.len() < left.len() + right.len() {
                return Err(WrongOperands.because("takes a rank's contribution twice"));
            }
            self.contributors.push(both);
        }
        Ok(Symbol { tree, is_rounded_twice: left.is_rounded_twice || right.is_rounded_twice })
    }
}
