//! Finds the dispatcher's nodes whose calls a backend has recorded too, so that each counts once.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::super::entry::{Kind, Verb};
use super::super::json::{Fields, number};
use super::side::Side;
use super::{Node, param_comms};

/// What two nodes for the same call have in common.
struct Likeness {
    kind: Option<Kind>,
    is_on_gpu: bool,
    /// The elements in the first two inputs.
    sizes: [Option<usize>; 2],
}

impl Likeness {
    fn of(node: &Node, fields: &Fields) -> Option<Self> {
        let inputs = Side::of(fields, "input").ok()?;
        let name = match node {
            Node::Declaration => return None,
            Node::ParamComms => param_comms::operation(&inputs)?,
            Node::Ours(name) | Node::Dispatched(name) => name,
        };
        let kind = match Verb::from_name(name) {
            Ok(Verb::Call(Kind::Alltoallv)) => Some(Kind::Alltoall),
            Ok(Verb::Call(kind)) => Some(kind),
            Ok(_) => return None,
            Err(_) => None,
        };
        let sizes = [0, 1].map(|at| inputs.elements(at).ok());
        Some(Self { kind, is_on_gpu: inputs.is_on_gpu(), sizes })
    }

    /// Whether a backend's `node`, which is like `own`, may be for this dispatched call.
    fn fits(&self, node: &Node, own: &Self) -> bool {
        self.kind == own.kind
            && match node {
                _ if own.kind == Some(Kind::Barrier) => true,
                Node::Ours(_) => own.sizes.contains(&self.sizes[0]),
                _ => self.is_on_gpu == own.is_on_gpu,
            }
    }
}

/// The ids of those nodes. `nodes` are in the order in which they started.
pub(super) fn recorded_twice(nodes: &[(usize, Node, Fields)]) -> HashSet<usize> {
    let (mut dispatched, mut paired) = (HashMap::new(), HashSet::new());
    let mut transfers = BTreeMap::<_, Vec<usize>>::new();
    let mut latest = None;
    for (id, node, fields) in nodes {
        let Some(own) = Likeness::of(node, fields) else { continue };
        let previous = latest.replace(*id);
        let batch = transfers.entry((own.kind, own.is_on_gpu)).or_default();
        if matches!(node, Node::Dispatched(_)) {
            batch.extend(own.kind.is_some_and(Kind::is_transfer).then_some(*id));
            dispatched.insert(*id, own);
            continue;
        }
        let is_nccls = matches!(node, Node::ParamComms);
        let fits = |id: &usize| dispatched.get(id).is_some_and(|it| it.fits(node, &own));
        // NCCL makes some calls of others, such as an uneven allgather of broadcasts.
        let is_part = |id: &usize| is_nccls && dispatched.get(id).is_some_and(|it| it.is_on_gpu);
        // A parent alone proves nothing: one of Gloo's calls stays the parent until it ends.
        let parent = fields.get("ctrl_deps").or(fields.get("parent"));
        let parent = parent.and_then(|it| number(it).ok()).filter(|id| fits(id) || is_part(id));
        let mut partner = parent.filter(|id| !paired.contains(id)).or(previous.filter(fits));
        // NCCL may record a batch of transfers after all of them.
        if is_nccls && partner.is_none() {
            partner = std::iter::from_fn(|| batch.pop()).find(|id| !paired.contains(id));
        }
        paired.extend(partner);
    }
    paired
}
