//! PyTorch execution traces, whose `record_param_comms` nodes are the calls.
//!
//! Schema 1.0.1 has `inputs` and `input_types`, and later ones `inputs.values` and `inputs.types`.
//! The inputs are `[tensors, sequence, group, rank, name, in_split, out_split]`, without the
//! tensors for a wait or barrier. Newer ones add the group's first rank, stride and size.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use super::entry::{Call, Dtype, Ending, Entry, Format, Group, Kind, Recording, Verb, letters};
use super::json::{Fields, label, number, numbers, string, total};

const MAX_GROUP_SIZE: usize = 1 << 20;

pub fn read(file: &str, nodes: Vec<&RawValue>) -> Result<Recording> {
    let (mut calls, mut declarations) = (Vec::new(), Vec::new());
    for (position, text) in (1..).zip(nodes) {
        // Nearly all nodes are computation, and are not worth parsing.
        if !["param_comms", "process_group:init"].iter().any(|name| text.get().contains(name)) {
            continue;
        }
        let read = Fields::parse(text).and_then(|node| {
            let (name, id) = (node.required("name", string)?, node.required("id", number)?);
            match &*letters(&name) {
                "recordparamcomms" => calls.push((id, node)),
                "processgroupinit" => declarations.push((id, node)),
                _ => {}
            }
            Ok(())
        });
        read.with_context(|| format!("entry {position} of \"nodes\""))?;
    }
    let recording = Recording::new(file, Format::Execution);
    let mut reader = Reader { recording, declared: HashMap::new() };
    for (id, node) in &declarations {
        reader.declare(*id, node).with_context(|| format!("node {id}"))?;
    }
    // Nodes are written as they end, and numbered as they start.
    calls.sort_by_key(|(id, _)| *id);
    for (id, node) in &calls {
        reader.call(*id, node).with_context(|| format!("node {id}"))?;
    }
    Ok(reader.recording)
}

struct Reader {
    recording: Recording,
    /// By name, and by the number that old schemas use for it.
    declared: HashMap<String, Group>,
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

    fn call(&mut self, id: usize, node: &Fields) -> Result<()> {
        let inputs = Side::of(node, "input")?;
        let is_name = |&at: &usize| match inputs.values.get(at..at + 3) {
            Some([name, sent, received]) => {
                name.is_string() && sent.is_array() && received.is_array()
            }
            _ => false,
        };
        let name_at = [3, 4].into_iter().find(is_name);
        let Some([sequence, group, rank, name, in_split, out_split, layout @ ..]) =
            name_at.map(|at| &inputs.values[at - 3..])
        else {
            bail!("its inputs are not [tensors, sequence, group, rank, name, in_split, out_split]");
        };
        let key = label(group.get(0).unwrap_or(group));
        // Old waits give 0 for their group, so a numbered group is no part of a request's name.
        let scope = if group.is_number() { "" } else { &key };
        let request = Ending::Request(format!("{scope}/{}", label(sequence)));
        let kind = match Verb::from_name(&string(name)?)? {
            Verb::Call(kind) => kind,
            Verb::Init | Verb::Batch => return Ok(()),
            Verb::Wait => {
                self.recording.entries.push(Entry::Wait(Some(request)));
                return Ok(());
            }
        };
        let group = self.group(&key, group.is_number(), layout)?;
        let mut call = Call::new(id, kind, self.recording.group(group)?);
        if kind.has_root() || kind.is_transfer() {
            call.peer = number(rank).context("its root or peer")?;
        }
        if kind != Kind::Barrier {
            ensure!(name_at == Some(4), "its {} has no tensor", kind.name());
            let outputs = Side::of(node, "output")?;
            (call.input, call.output) = (inputs.elements()?, outputs.elements()?);
            let dtype = inputs.dtype().or(outputs.dtype()).context("its tensor has no type")?;
            call.dtype = Dtype::from_name(dtype)?;
        }
        if matches!(kind, Kind::Alltoall | Kind::Alltoallv) {
            call.in_split = in_elements(numbers(in_split).context("in_split")?, call.input)?;
            call.out_split = in_elements(numbers(out_split).context("out_split")?, call.output)?;
        }
        let ending = if kind == Kind::Barrier { Ending::AtOnce } else { request };
        self.recording.entries.push(Entry::Call { call, ending, owner: None });
        Ok(())
    }

    /// The declared group, or else the one that `layout` describes, or else the whole job.
    fn group(&self, key: &str, is_numbered: bool, layout: &[Value]) -> Result<Group> {
        if let Some(group) = self.declared.get(key) {
            return Ok(group.clone());
        }
        // The number is an address, which differs between ranks.
        let name = if is_numbered { String::new() } else { key.to_owned() };
        let layout: Vec<_> = layout.iter().map_while(|value| number(value).ok()).collect();
        let ranks = match layout[..] {
            [first, stride, size, ..] if stride > 0 || size == 1 => {
                ensure!(size <= MAX_GROUP_SIZE, "its group has {size} ranks");
                (0..size).map(|member| first + member * stride).collect()
            }
            _ => Vec::new(),
        };
        Ok(Group { name, ranks })
    }
}

/// PyTorch splits a tensor's first dimension, whose rows may hold many elements.
fn in_elements(split: Vec<usize>, elements: usize) -> Result<Vec<usize>> {
    let rows = total(&split)?;
    let is_whole = rows > 0 && elements > 0 && elements.is_multiple_of(rows);
    let width = if is_whole { elements / rows } else { 1 };
    Ok(split.into_iter().map(|rows| rows * width).collect())
}

/// A node's inputs or outputs.
struct Side<'a> {
    values: &'a [Value],
    first_type: &'a str,
}

impl<'a> Side<'a> {
    fn of(node: &'a Fields, side: &str) -> Result<Self> {
        let (values, types) = match node.get(&format!("{side}s")) {
            Some(Value::Object(parts)) => {
                let part = |name| parts.iter().find(|part| letters(part.0) == name).map(|p| p.1);
                (part("values"), part("types"))
            }
            values => (values, node.get(&format!("{side}_types"))),
        };
        let values = values.and_then(Value::as_array);
        let values = values.with_context(|| format!("it has no list of {side}s"))?;
        let first_type = types.and_then(|types| types.get(0)?.as_str()).unwrap_or_default();
        Ok(Self { values, first_type })
    }

    /// The elements of all tensors in the first value.
    fn elements(&self) -> Result<usize> {
        self.values.first().map_or(Ok(0), elements)
    }

    /// The `T` of the first `Tensor(T)`.
    fn dtype(&self) -> Option<&'a str> {
        let start = self.first_type.to_ascii_lowercase().find("tensor(")? + "tensor(".len();
        let name = self.first_type[start..].split(')').next()?;
        (!name.contains("nullptr")).then_some(name)
    }
}

/// A tensor is `[id, storage, offset, elements, bytes of one, device]`. Lists of them nest.
fn elements(tensors: &Value) -> Result<usize> {
    match tensors.as_array().map(Vec::as_slice) {
        Some(list) if list.iter().all(Value::is_array) => {
            total(&list.iter().map(elements).collect::<Result<Vec<_>>>()?)
        }
        Some([_, _, _, count, _, ..]) => number(count).context("the size of its tensor"),
        _ => bail!("its tensor is not [id, storage, offset, elements, element size, device]"),
    }
}
