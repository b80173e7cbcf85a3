//! Numbers a team's calls alike on all its ranks, and remembers the latest.
//!
//! Untagged calls are counted together, and tagged ones for each tag. So a call's messages never
//! match another's, whatever became of the calls before it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::endpoint::CALL_BITS;
use crate::signature::Signature;

/// How many of the latest calls of each sort a late message or a probe can be compared with.
const HISTORY: usize = 64;
/// Marks the number of a tagged call. Below it are the tag, and which use of the tag it is.
const TAGGED: u64 = 1 << (CALL_BITS - 1);
const USE_BITS: u32 = CALL_BITS - 1 - u16::BITS;
/// Untagged calls have the numbers below this.
const UNTAGGED_CALLS: u64 = TAGGED >> 1;
/// The call number of all sends and receives.
pub(super) const TRANSFER_CALL: u64 = UNTAGGED_CALLS;
/// The call number of the chunks that a stream has the host send.
pub const STAGED_CALL: u64 = UNTAGGED_CALLS + 1;

pub(super) struct Numbering {
    next_untagged: u64,
    /// The next use of each tag that has had one.
    next_uses: FxHashMap<u16, u32>,
    untagged: Box<[(u64, Signature); HISTORY]>,
    tagged: VecDeque<(u64, Signature)>,
    /// These are kept apart, so that the calls that follow do not push them out.
    refused: VecDeque<(u64, Signature)>,
}

impl Default for Numbering {
    fn default() -> Self {
        Self {
            next_untagged: 0,
            next_uses: FxHashMap::default(),
            untagged: Box::new([(u64::MAX, Signature::default()); HISTORY]),
            tagged: VecDeque::new(),
            refused: VecDeque::new(),
        }
    }
}

impl Numbering {
    /// The number of a new call.
    #[inline(always)]
    pub fn next(&mut self, tag: Option<u16>) -> u64 {
        match tag {
            Some(tag) => self.next_tagged(tag),
            None => {
                let number = self.next_untagged;
                self.next_untagged = (number + 1) % UNTAGGED_CALLS;
                number
            }
        }
    }

    #[inline(never)]
    fn next_tagged(&mut self, tag: u16) -> u64 {
        let next_use = self.next_uses.entry(tag).or_default();
        let number = TAGGED | u64::from(tag) << USE_BITS | u64::from(*next_use);
        *next_use = (*next_use + 1) % (1 << USE_BITS);
        number
    }

    #[inline(always)]
    pub fn remember(&mut self, call: u64, signature: Signature) {
        if call < TAGGED {
            self.untagged[call as usize % HISTORY] = (call, signature);
        } else {
            append(&mut self.tagged, call, signature);
        }
    }

    /// Leaves the number of the latest untagged call to the next.
    pub fn take_back(&mut self, call: u64) {
        self.next_untagged = call;
    }

    pub fn remember_refusal(&mut self, call: u64) {
        append(&mut self.refused, call, Signature::REFUSED);
    }

    pub fn recall(&self, call: u64) -> Option<Signature> {
        let tagged = (call >= TAGGED).then_some(&self.tagged).into_iter().flatten();
        let untagged = [&self.untagged[call as usize % HISTORY]];
        let mut candidates = untagged.into_iter().chain(tagged).chain(&self.refused);
        candidates.find(|entry| entry.0 == call).map(|entry| entry.1)
    }
}

#[inline(never)]
fn append(history: &mut VecDeque<(u64, Signature)>, call: u64, signature: Signature) {
    if history.len() == HISTORY {
        history.pop_front();
    }
    history.push_back((call, signature));
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_calls_share_a_number_and_all_fit_the_header() {
        let next_untagged = (1 << 32) - 1;
        let mut numbering = Numbering { next_untagged, ..Numbering::default() };
        numbering.next_uses.insert(u16::MAX, (1 << USE_BITS) - 2);
        let mut seen = HashSet::from([0, TRANSFER_CALL, STAGED_CALL]);
        for tag in [None, Some(0), Some(1), Some(u16::MAX)].repeat(4) {
            let number = numbering.next(tag);
            assert!(seen.insert(number) && number >> CALL_BITS == 0, "{tag:?} got {number:#x}");
        }
    }
}
