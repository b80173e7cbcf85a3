//! The ranks that take part in a building block.

use crate::Topology;

/// A team or a part of it, as one member sees it. Members count from 0, and plans name peers by
/// their [`rank`](Self::rank) in the team.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    ranks: Option<&'a [usize]>,
    size: usize,
    me: usize,
    rotation: usize,
    /// Set if each member stands for its node.
    nodes: Option<&'a Topology>,
}

impl<'a> Group<'a> {
    /// The whole team.
    pub fn team(size: usize, rank: usize) -> Self {
        Self { ranks: None, size, me: rank, rotation: 0, nodes: None }
    }

    /// The given team ranks, if `rank` is among them.
    pub fn of(ranks: &'a [usize], rank: usize) -> Option<Self> {
        let me = ranks.iter().position(|&member| member == rank)?;
        Some(Self { ranks: Some(ranks), size: ranks.len(), me, rotation: 0, nodes: None })
    }

    /// The same ranks, each of which brings the contributions of its whole node to a reduction.
    pub fn for_nodes(self, topology: &'a Topology) -> Self {
        Self { nodes: Some(topology), ..self }
    }

    /// The same ranks, counted from member `root`.
    pub fn rooted_at(self, root: usize) -> Self {
        Self { me: self.behind(root), rotation: (self.rotation + root) % self.size, ..self }
    }

    /// The number of members.
    pub fn size(self) -> usize {
        self.size
    }

    /// The member whose plan is being written.
    pub fn me(self) -> usize {
        self.me
    }

    /// The team rank of `member`.
    pub fn rank(self, member: usize) -> usize {
        let index = self.wrap(member + self.rotation);
        self.ranks.map_or(index, |ranks| ranks[index])
    }

    /// How many ranks' contributions these members bring to a reduction.
    pub fn weight(self, members: impl IntoIterator<Item = usize>) -> usize {
        let node_size =
            |team: &Topology, member| team.nodes()[team.node_of(self.rank(member))].len();
        members.into_iter().map(|member| self.nodes.map_or(1, |team| node_size(team, member))).sum()
    }

    /// The member `distance` places further round the ring, at most a full turn.
    pub fn ahead(self, distance: usize) -> usize {
        self.wrap(self.me + distance)
    }

    /// The member `distance` places back round the ring, at most a full turn.
    pub fn behind(self, distance: usize) -> usize {
        self.wrap(self.me + self.size - distance)
    }

    /// The other members, going forward. Each starts at another, so none is everyone's first.
    pub fn others_ahead(self) -> impl Iterator<Item = usize> + Clone {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// The other members, going back: the order in which they come to this one going forward.
    pub fn others_behind(self) -> impl Iterator<Item = usize> + Clone {
        (1..self.size).map(move |distance| self.behind(distance))
    }

    /// The powers of `radix` below the size: the strides of a logarithmic algorithm.
    pub(crate) fn strides(self, radix: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(1usize), move |stride| stride.checked_mul(radix))
            .take_while(move |&stride| stride < self.size)
    }

    /// The distances of one step of such an algorithm: `stride` times each digit but 0.
    pub(crate) fn hops(self, stride: usize, radix: usize) -> impl Iterator<Item = usize> + Clone {
        (stride..self.size.min(stride.saturating_mul(radix))).step_by(stride)
    }

    fn wrap(self, index: usize) -> usize {
        if index >= self.size { index - self.size } else { index }
    }
}
