//! The groups that a rank belongs to.

use ucc_plan::compose::{Builder, Call, Case, Group, Tree};
use ucc_plan::{Extent, Topology};

/// Shared memory writes a span once for many readers, so a node's tree is wide.
const NODE_RADIX: usize = 16;

/// Whether some node has several ranks. Otherwise a hierarchy saves nothing.
pub fn shares_nodes(case: &Case) -> bool {
    case.size() > case.topology.nodes().len()
}

/// Whether blocks are so many and so short that a message for each costs more than it saves.
pub fn tiny_blocks(case: &Case) -> bool {
    case.size() > 64 && case.block_bytes() <= 1 << 10
}

/// The number of ranks on the smallest node.
pub fn rail_count(topology: &Topology) -> usize {
    topology.nodes().iter().map(Vec::len).min().unwrap_or(1)
}

/// The ranks on this one's node, in rising order.
pub fn node<'a>(call: &Call<'a>) -> Group<'a> {
    let ranks = &call.topology.nodes()[call.topology.node_of(call.rank)];
    Group::of(ranks, call.rank).expect("a rank is on its own node")
}

/// Calls `body` for each part of the ranks' blocks. A vector call's are taken by windows, since
/// a plan does not know their lengths.
pub fn in_block_fragments(
    plan: &mut Builder,
    call: &Call,
    default_fragment: usize,
    body: impl Fn(&mut Builder, Extent),
) {
    let pipeline = call.pipeline_or(default_fragment, 2);
    if call.shape.collective.is_vector() {
        plan.windowed(pipeline.fragment_bytes, |plan| body(plan, call.whole_block()));
    } else {
        plan.pipelined(call.block_bytes(), pipeline, body);
    }
}

/// One rank for each node, and this rank's way to its own.
pub struct Leaders<'a> {
    topology: &'a Topology,
    ranks: Vec<usize>,
    rank: usize,
    root_node: usize,
    /// The tree over this node, from its leader.
    pub node_tree: Tree,
}

impl<'a> Leaders<'a> {
    pub fn new(call: &Call<'a>) -> Self {
        let (topology, root) = (call.topology, call.shape.root);
        let root_node = topology.node_of(root);
        let mut ranks: Vec<_> = topology.nodes().iter().map(|node| node[0]).collect();
        ranks[root_node] = root;
        let own_node = topology.node_of(call.rank);
        let leader = topology.nodes()[own_node].partition_point(|&rank| rank < ranks[own_node]);
        let node_tree = Tree::knomial(node(call).rooted_at(leader), call.radix_or(NODE_RADIX));
        Self { topology, ranks, rank: call.rank, root_node, node_tree }
    }

    /// The leaders, counted from the root, if this rank is one.
    pub fn group(&self) -> Option<Group<'_>> {
        Some(Group::of(&self.ranks, self.rank)?.rooted_at(self.root_node).for_nodes(self.topology))
    }

    /// Trees over the whole team: the `network`'s over the leaders, with each node's hung below.
    pub fn trees<const N: usize>(&self, network: impl FnOnce(Group) -> [Tree; N]) -> [Tree; N] {
        match self.group() {
            Some(leaders) => network(leaders).map(|tree| tree.grafted(&self.node_tree)),
            None => std::array::from_fn(|_| self.node_tree.clone()),
        }
    }
}

/// The rails, as one rank sees them. A node's `k`th rank *drives* rail `k` if there is one, and
/// otherwise *rides* on rail `k % count`, whose driver on that node carries its data.
pub struct Rails<'a> {
    topology: &'a Topology,
    rank: usize,
    pub count: usize,
    pub node: Group<'a>,
    /// Those of this rank's rail, one for each node.
    drivers: Vec<usize>,
}

impl<'a> Rails<'a> {
    pub fn new(call: &Call<'a>, count: usize) -> Self {
        let node = node(call);
        let drivers = call.topology.nodes().iter().map(|ranks| ranks[node.me() % count]).collect();
        Self { topology: call.topology, rank: call.rank, count, node, drivers }
    }

    /// The drivers of this rank's rail, by node, if it is one of them.
    pub fn group(&self) -> Option<Group<'_>> {
        Some(Group::of(&self.drivers, self.rank)?.for_nodes(self.topology))
    }

    /// The rank that carries this one's data over the network.
    pub fn driver(&self) -> usize {
        self.node.rank(self.node.me() % self.count)
    }

    /// For each node, its ranks on `rail`: the driver, then the riders.
    pub fn by_node(&self, rail: usize) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        let nodes = self.topology.nodes().iter();
        nodes.map(move |ranks| ranks[rail..].iter().copied().step_by(self.count))
    }

    /// The ranks whose data this driver carries.
    pub fn riders(&self) -> impl Iterator<Item = usize> {
        let places = (self.node.me()..self.node.size()).step_by(self.count).skip(1);
        places.map(|place| self.node.rank(place))
    }

    /// For each rank of this node, `list` of the rail that it drives, or an empty one.
    pub fn for_drivers<T>(&self, list: impl Fn(usize) -> Vec<T>) -> impl Iterator<Item = Vec<T>> {
        (0..self.node.size()).map(move |rail| if rail < self.count { list(rail) } else { vec![] })
    }
}
