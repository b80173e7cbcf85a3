//! Numbers each run of a team's calls alike on all its ranks, and remembers the latest.
//!
//! An untagged call is counted when it is made, and each later run of it gets a number derived from
//! that. Tagged calls are counted for each tag, when they are posted. So a run's messages never
//! match another's, whatever became of the calls before it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use ucc_proto::endpoint::CALL_BITS;
use ucc_proto::signature::Signature;

use super::ranges::RangeSet;

/// How many of the latest calls of each kind a late message or a probe can be compared with.
const HISTORY: usize = 64;
/// Marks the number of a tagged call. Below it are the tag, and which use of the tag it is.
const TAGGED: u64 = 1 << (CALL_BITS - 1);
const USE_BITS: u32 = CALL_BITS - 1 - u16::BITS;
/// Untagged calls have the numbers below this.
const UNTAGGED_CALLS: u64 = TAGGED >> 1;
/// From one run of a call to its next. At the golden ratio of all numbers, two runs share a number
/// only if the distance of their calls times that of their runs exceeds 10^13.
const RUN_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15 >> (64 - UNTAGGED_CALLS.ilog2()) | 1;
/// The uses of a tag that a refusal skips, which are more than can be in flight. Peers may post the
/// refused call later than others of its tag, and none of those may take its place.
const REFUSED_USES: u32 = (1 << 20) + 1;
/// The call number of all sends and receives.
pub(super) const TRANSFER_CALL: u64 = UNTAGGED_CALLS;
/// The call number of the chunks that a stream has the host send.
pub const STAGED_CALL: u64 = UNTAGGED_CALLS + 1;

/// The user's tag for the run with this number.
pub(super) fn tag_of(call: u64) -> Option<u16> {
    (call >= TAGGED).then_some((call >> USE_BITS) as u16)
}

/// Where the number of a task's next run comes from.
#[derive(Clone, Copy, Default)]
pub(super) enum Series {
    #[default]
    Transfers,
    Untagged {
        next: u64,
    },
    Tagged(u16),
}

impl Series {
    /// The number of the next run, or the tag that the team counts it by.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<u64, u16> {
        match self {
            Self::Untagged { next } => {
                Ok(std::mem::replace(next, (*next + RUN_STRIDE) % UNTAGGED_CALLS))
            }
            Self::Transfers => Ok(TRANSFER_CALL),
            Self::Tagged(tag) => Err(*tag),
        }
    }
}

pub(super) struct Numbering {
    next_untagged: u64,
    /// The next use of each tag that has had one.
    next_uses: FxHashMap<u16, u32>,
    untagged: Box<[(u64, Signature); HISTORY]>,
    tagged: VecDeque<(u64, Signature)>,
    refused: RangeSet,
}

impl Default for Numbering {
    fn default() -> Self {
        let (next_untagged, next_uses, tagged, refused) = Default::default();
        let untagged = Box::new([(u64::MAX, Signature::default()); HISTORY]);
        Self { next_untagged, next_uses, untagged, tagged, refused }
    }
}

impl Numbering {
    /// Gives a new call its place in the team's order.
    #[inline(always)]
    pub fn add(&mut self, tag: Option<u16>, signature: Signature) -> Series {
        if let Some(tag) = tag {
            return Series::Tagged(tag);
        }
        let next = self.next_untagged;
        self.next_untagged = (next + 1) % UNTAGGED_CALLS;
        self.untagged[next as usize % HISTORY] = (next, signature);
        Series::Untagged { next }
    }

    /// The number of the next run with this tag.
    #[inline(never)]
    pub fn use_tag(&mut self, tag: u16, signature: Signature) -> u64 {
        let number = self.next_tagged(tag, 1);
        self.tagged.drain(..self.tagged.len().saturating_sub(HISTORY - 1));
        self.tagged.push_back((number, signature));
        number
    }

    fn next_tagged(&mut self, tag: u16, uses: u32) -> u64 {
        let next_use = self.next_uses.entry(tag).or_default();
        loop {
            let number = TAGGED | u64::from(tag) << USE_BITS | u64::from(*next_use);
            *next_use = (*next_use + uses) % (1 << USE_BITS);
            // The uses wrap around, and a refused number stays refused.
            if !self.refused.contains(number) {
                return number;
            }
        }
    }

    /// Counts the next run of a series as refused. If other ranks accept theirs, they then get an
    /// error, and not the data of this rank's next run.
    #[cold]
    pub fn refuse(&mut self, series: &mut Series) {
        let number = series.advance().unwrap_or_else(|tag| self.next_tagged(tag, REFUSED_USES));
        if number != TRANSFER_CALL {
            self.refused.insert(number);
        }
    }

    /// The signature that this rank gave the run with this number, if it remembers.
    pub fn recall(&self, call: u64) -> Option<Signature> {
        if self.refused.contains(call) {
            return Some(Signature::REFUSED);
        }
        let tagged = (call >= TAGGED).then_some(&self.tagged).into_iter().flatten();
        let mut candidates = tagged.chain([&self.untagged[call as usize % HISTORY]]);
        candidates.find(|entry| entry.0 == call).map(|entry| entry.1)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_runs_share_a_number_and_all_fit_the_header() {
        let next_untagged = (1 << 32) - 1;
        let mut numbering = Numbering { next_untagged, ..Numbering::default() };
        numbering.next_uses.insert(u16::MAX, (1 << USE_BITS) - 2);
        let mut seen = HashSet::from([0, TRANSFER_CALL, STAGED_CALL]);
        for tag in [None, Some(0), Some(1), Some(u16::MAX)].repeat(200) {
            let mut series = numbering.add(tag, Signature::TRANSFER);
            for _ in 0..200 {
                let use_tag = |tag| numbering.use_tag(tag, Signature::TRANSFER);
                let number = series.advance().unwrap_or_else(use_tag);
                assert!(seen.insert(number) && number >> CALL_BITS == 0, "{tag:?} got {number:#x}");
            }
            numbering.refuse(&mut series);
        }
        assert!(seen.iter().all(|&number| numbering.recall(number) != Some(Signature::REFUSED)));
    }
}
