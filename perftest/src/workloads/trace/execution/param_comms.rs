//! The `record_param_comms` nodes.
//!
//! The inputs are `[tensors, sequence, group, rank, name, in_split, out_split]`, without the tensors
//! for a wait or barrier. Newer ones add the group's first rank, stride and size, and `isAsyncOp`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::super::entry::{Call, Dtype, Ending, Entry, Group, Kind, Verb};
use super::super::json::{Fields, label, number, numbers, string};
use super::Reader;
use super::side::{Side, in_elements};

const MAX_GROUP_SIZE: usize = 1 << 20;

/// The place of the operation's name among the inputs.
fn name_at(inputs: &Side) -> Option<usize> {
    [3, 4].into_iter().find(|&at| match inputs.values.get(at..at + 3) {
        Some([name, sent, received]) => name.is_string() && sent.is_array() && received.is_array(),
        _ => false,
    })
}

pub(super) fn operation<'a>(inputs: &Side<'a>) -> Option<&'a str> {
    inputs.values[name_at(inputs)?].as_str()
}

impl Reader {
    pub(super) fn param_comms(&mut self, id: usize, node: &Fields) -> Result<()> {
        let inputs = Side::of(node, "input")?;
        let name_at = name_at(&inputs);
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
                let open = self.requests.entry(label(sequence)).or_default();
                // Many versions name no group in a wait. It is then for the latest such request.
                let at = open.iter().rposition(|it| scope.is_empty() || *it == request);
                let request = match at {
                    // The last stays, since a request may be waited for twice.
                    Some(at) if open.len() > 1 => open.remove(at),
                    Some(at) => open[at].clone(),
                    None => request,
                };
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
            (call.input, call.output) = (inputs.elements(0)?, outputs.elements(0)?);
            let dtype = inputs.dtype().or(outputs.dtype()).context("its tensor has no type")?;
            call.dtype = Dtype::from_name(dtype)?;
            self.recording.sparse += usize::from(kind == Kind::Allreduce && inputs.is_sparse(0));
        }
        if matches!(kind, Kind::Alltoall | Kind::Alltoallv) {
            call.in_split = in_elements(numbers(in_split).context("in_split")?, call.input)?;
            call.out_split = in_elements(numbers(out_split).context("out_split")?, call.output)?;
        }
        self.requests.entry(label(sequence)).or_default().push(request.clone());
        self.recording.entries.push(Entry::Call { call, ending: request.clone(), owner: None });
        // The recorded library may have buffered a blocking send.
        if kind == Kind::Barrier || kind != Kind::Send && layout.get(3) == Some(&false.into()) {
            self.recording.entries.push(Entry::Wait(Some(request)));
        }
        Ok(())
    }

    /// The declared group, or else the one that `layout` describes, or else the whole job.
    pub(super) fn group(&self, key: &str, is_numbered: bool, layout: &[Value]) -> Result<Group> {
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
