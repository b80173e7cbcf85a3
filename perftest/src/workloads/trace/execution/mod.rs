//! PyTorch execution traces. A call is one of three kinds of node, by the backend that ran it.
//!
//! NCCL writes `record_param_comms`, and this library's backend `ucc:` nodes. Both name the group,
//! and follow the dispatcher's `c10d::` node for the same call, which is all that Gloo leaves.

mod operators;
mod pairs;
mod param_comms;
mod side;

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::Value;
use serde_json::value::RawValue;

use self::side::Side;
use super::entry::{Ending, Format, Group, Recording, letters};
use super::json::{Fields, label, number, numbers, string};

enum Node {
    Declaration,
    ParamComms,
    /// Each of these holds the operation's name.
    Ours(String),
    Dispatched(String),
}

impl Node {
    /// What a node of this name is, unless it is computation.
    fn named(name: &str) -> Option<Self> {
        match (name.strip_prefix("c10d::"), name.strip_prefix("ucc:"), &*letters(name)) {
            (Some("check_for_nan"), ..) => None,
            (Some(operation), ..) => Some(Self::Dispatched(operation.into())),
            (_, Some(operation), _) => Some(Self::Ours(operation.into())),
            (.., "recordparamcomms") => Some(Self::ParamComms),
            (.., "processgroupinit") => Some(Self::Declaration),
            _ => None,
        }
    }
}

pub fn read(file: &str, texts: Vec<&RawValue>) -> Result<Recording> {
    let mut nodes = Vec::new();
    for (position, text) in (1..).zip(&texts) {
        // Nearly all nodes are computation, and are not worth parsing.
        let marks = ["param_comms", "process_group:init", "\"c10d::", "\"ucc:"];
        if !marks.iter().any(|mark| text.get().contains(mark)) {
            continue;
        }
        let read = Fields::parse(text).and_then(|fields| {
            let (name, id) = (fields.required("name", string)?, fields.required("id", number)?);
            nodes.extend(Node::named(&name).map(|node| (id, node, fields)));
            Ok(())
        });
        read.with_context(|| format!("entry {position} of \"nodes\""))?;
    }
    let mut reader = Reader {
        recording: Recording::new(file, Format::Execution),
        declared: HashMap::new(),
        requests: HashMap::new(),
    };
    reader.recording.skipped = texts.len() - nodes.len();
    // Nodes are written as they end, and numbered as they start.
    nodes.sort_by_key(|(id, node, _)| (!matches!(node, Node::Declaration), *id));
    let recorded_twice = pairs::recorded_twice(&nodes);
    let has_nccl = nodes.iter().any(|(_, node, _)| matches!(node, Node::ParamComms));
    let may_be_nccls =
        |fields| has_nccl && Side::of(fields, "input").is_ok_and(|it| it.is_on_gpu());
    for (id, node, fields) in &nodes {
        let read = match node {
            Node::Declaration => reader.declare(*id, fields),
            Node::ParamComms => reader.param_comms(*id, fields),
            Node::Ours(name) => reader.ours(*id, name, fields),
            Node::Dispatched(_) if recorded_twice.contains(id) => Ok(()),
            // To replay it might be to run one of NCCL's calls twice.
            Node::Dispatched(_) if may_be_nccls(fields) => {
                reader.recording.unpaired += 1;
                Ok(())
            }
            Node::Dispatched(name) => reader.dispatched(*id, name, fields),
        };
        read.with_context(|| format!("node {id}"))?;
    }
    Ok(reader.recording)
}

struct Reader {
    recording: Recording,
    /// By name, and by the number that old schemas use for it.
    declared: HashMap<String, Group>,
    /// By sequence number, the requests that a wait may be for, oldest first.
    requests: HashMap<String, Vec<Ending>>,
}

impl Reader {
    fn declare(&mut self, id: usize, node: &Fields) -> Result<()> {
        let text = Side::of(node, "input")?.values.first().and_then(Value::as_str);
        // PyTorch cuts long strings short. The calls then have to say what their groups are.
        let Ok(groups) = serde_json::from_str::<Vec<Value>>(text.unwrap_or_default()) else {
            return Ok(());
        };
        for group in groups {
            let fields = Fields::of(group)?;
            let name = fields.get("pg_name").or(fields.get("pg_id")).map(label).unwrap_or_default();
            let ranks = match fields.get("ranks") {
                // The oldest form maps each rank of the job to its rank in the group.
                Some(Value::Object(places)) => {
                    let member = |(rank, place): (&String, _)| {
                        Ok((number(place)?, number(&Value::from(&**rank))?))
                    };
                    let mut members = places.iter().map(member).collect::<Result<Vec<_>>>()?;
                    members.sort_unstable();
                    members.into_iter().map(|(_, rank)| rank).collect()
                }
                _ => fields.optional("ranks", numbers)?.unwrap_or_default(),
            };
            if let (Some(size), []) = (fields.optional("group_size", number)?, &ranks[..]) {
                self.recording.expect_world(size, id)?;
            }
            let group = Group { name: name.clone(), ranks };
            let aliases = ["uid", "backend_id"].into_iter().filter_map(|key| fields.get(key));
            self.declared.extend(aliases.map(label).chain([name]).map(|key| (key, group.clone())));
        }
        Ok(())
    }
}
