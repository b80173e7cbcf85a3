//! How the survivors of a team agree on who is lost, while more ranks may die. It does no I/O.
//!
//! In each round a rank swaps its set of lost ranks with every rank outside that set, and takes the
//! union. A round in which all sets were equal and nobody died decides it. The rank then sends the
//! decision in one more round, and whoever hears a decision adopts it and passes it on in the same
//! way. So nobody waits for a rank that has returned, and each death adds at most two rounds.

/// One rank's state. It relies on this: a rank is reported lost only if it is.
pub(crate) struct Agreement {
    /// What this round sends.
    message: Message,
    /// What the next round sends, from the replies so far.
    next: Message,
    /// The ranks that this round swaps with.
    peers: Vec<usize>,
    /// Those of them that have replied without a decision.
    undecided: Vec<usize>,
    is_unanimous: bool,
}

/// A byte that says whether the set is decided, and a bit for each rank that is lost.
#[derive(Clone)]
struct Message(Vec<u8>);

impl Message {
    fn is_decided(&self) -> bool {
        self.0[0] != 0
    }

    fn contains(&self, rank: usize) -> bool {
        self.0[1 + rank / 8] & 1 << (rank % 8) != 0
    }

    fn insert(&mut self, rank: usize) {
        self.0[1 + rank / 8] |= 1 << (rank % 8);
    }
}

impl Agreement {
    /// Starts for `rank` of `size`, which knows already of some that are lost.
    pub fn new(rank: usize, size: usize, mut is_lost: impl FnMut(usize) -> bool) -> Self {
        let mut message = Message(vec![0; 1 + size.div_ceil(8)]);
        let others = (0..size).filter(|&other| other != rank);
        let (lost, peers): (Vec<_>, Vec<_>) = others.partition(|&other| is_lost(other));
        lost.into_iter().for_each(|other| message.insert(other));
        Self { next: message.clone(), message, peers, undecided: Vec::new(), is_unanimous: true }
    }

    /// The ranks to swap with in this round. Without any, the agreement has ended.
    pub fn peers(&self) -> &[usize] {
        &self.peers
    }

    /// What to send them. All messages have the same length.
    pub fn message(&self) -> &[u8] {
        &self.message.0
    }

    /// Takes a peer's message of this round, or `None` if it is lost.
    pub fn hear(&mut self, peer: usize, reply: Option<&[u8]>) {
        self.is_unanimous &= reply == Some(self.message());
        let is_undecided = reply.is_some_and(|reply| reply[0] == 0);
        self.undecided.extend(is_undecided.then_some(peer));
        match reply {
            _ if self.next.is_decided() => {}
            None => self.next.insert(peer),
            Some(reply) if is_undecided => {
                self.next.0.iter_mut().zip(reply).for_each(|(own, theirs)| *own |= theirs);
            }
            Some(decision) => self.next.0.copy_from_slice(decision),
        }
    }

    /// Goes on to the next round, once every peer has been heard.
    pub fn end_round(&mut self) {
        self.peers = std::mem::take(&mut self.undecided);
        self.peers.retain(|&peer| !self.message.is_decided() && !self.next.contains(peer));
        self.next.0[0] |= u8::from(std::mem::replace(&mut self.is_unanimous, true));
        self.message.clone_from(&self.next);
    }

    /// Whether `rank` is among the lost.
    pub fn is_lost(&self, rank: usize) -> bool {
        self.message.contains(rank)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    /// The round in which a rank dies, and a bit for each peer that still gets its message. The
    /// bits of the round before say the same of that one, whose sends may not have left yet.
    type Death = Option<(usize, [u8; 2])>;

    fn deaths() -> impl Strategy<Value = Vec<Death>> {
        prop::collection::vec(prop::option::of((0..6usize, any::<[u8; 2]>())), 1..=8)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn survivors_agree_and_each_swap_has_both_sides(deaths in deaths(), known: u64) {
            let size = deaths.len();
            let is_dead = |rank: usize, round| deaths[rank].is_some_and(|death| death.0 <= round);
            let arrives = |from: usize, to: usize, round: usize| match deaths[from] {
                Some((last, reached)) if round + 1 >= last => {
                    round <= last && reached[..=round + 1 - last].iter().all(|it| it >> to & 1 == 1)
                }
                _ => true,
            };
            let mut ranks = Vec::from_iter((0..size).map(|me| {
                Agreement::new(me, size, |rank| is_dead(rank, 0) && known >> (8 * me + rank) & 1 == 1)
            }));
            for round in 0..2 + 2 * deaths.iter().flatten().count() {
                let mut sent = HashMap::new();
                for (me, rank) in ranks.iter().enumerate() {
                    let reached = rank.peers().iter().filter(|&&to| arrives(me, to, round));
                    sent.extend(reached.map(|&to| ((me, to), rank.message().to_vec())));
                }
                for me in (0..size).filter(|&me| !is_dead(me, round)) {
                    for peer in ranks[me].peers().to_vec() {
                        let reply = sent.get(&(peer, me));
                        prop_assert!(reply.is_some() || deaths[peer].is_some(), "{me} would hang");
                        ranks[me].hear(peer, reply.map(Vec::as_slice));
                    }
                    if !ranks[me].peers().is_empty() {
                        ranks[me].end_round();
                    }
                }
            }
            let survivors = Vec::from_iter((0..size).filter(|&rank| deaths[rank].is_none()));
            for &me in &survivors {
                prop_assert!(ranks[me].peers().is_empty());
                for (rank, death) in deaths.iter().enumerate() {
                    let is_lost = ranks[me].is_lost(rank);
                    prop_assert_eq!(is_lost, ranks[survivors[0]].is_lost(rank));
                    prop_assert!(death.is_some() || !is_lost);
                    prop_assert!(is_lost || !matches!(death, Some((0, [0, _]))));
                }
            }
        }
    }
}
