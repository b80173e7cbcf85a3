//! The nodes whose inputs are a call's arguments: the dispatcher's, and this library's backend's.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::super::entry::{Call, Dtype, Ending, Entry, Group, Kind, Verb};
use super::super::json::{Fields, label, number, numbers};
use super::Reader;
use super::side::{Side, in_elements};

/// Where a node has each argument.
struct Arguments<'a> {
    inputs: Side<'a>,
    /// The places of the input and the output tensors.
    tensors: [usize; 2],
    peer: Option<&'a Value>,
    tag: Option<&'a Value>,
    /// The places of the input and the output split, unless each rank has a tensor.
    splits: Option<[usize; 2]>,
}

fn kind_of(name: &str) -> Result<Kind> {
    match Verb::from_name(name)? {
        Verb::Call(kind) => Ok(kind),
        _ => bail!("{name:?} is no call"),
    }
}

impl Reader {
    /// Reads `[outputs, inputs, group, ..]`, or `[tensors, group, ..]` of a call in place. The first
    /// number is the root or peer, and the second a transfer's tag. The group is only `<Object>`.
    pub(super) fn dispatched(&mut self, id: usize, name: &str, node: &Fields) -> Result<()> {
        let (kind, inputs) = (kind_of(name)?, Side::of(node, "input")?);
        let is_in_place = !inputs.values.get(1).is_some_and(Value::is_array);
        let mut numbers = inputs.values.iter().filter(|value| value.is_number());
        let splits = inputs.values.get(3).is_some_and(Value::is_array).then_some([4, 3]);
        let (peer, tag, tensors) = (numbers.next(), numbers.next(), [usize::from(!is_in_place), 0]);
        let whole_job = self.declared.get("0").cloned().unwrap_or_default();
        // Groups that are made after the recording starts are not declared, so there may be any.
        self.recording.guesses_groups = true;
        self.add(id, kind, whole_job, Arguments { inputs, tensors, peer, tag, splits })
    }

    /// Reads `[inputs, outputs, group, root or peer, tag, async_op, in_split, out_split]`.
    pub(super) fn ours(&mut self, id: usize, name: &str, node: &Fields) -> Result<()> {
        let inputs = Side::of(node, "input")?;
        let [_, _, group, peer, tag, ..] = inputs.values else {
            bail!("its inputs are not [inputs, outputs, group, peer, tag, ..]");
        };
        let group = self.group(&label(group), false, &[])?;
        let is_split = |at| inputs.each(at).is_ok_and(|tensors| tensors.len() <= 1);
        let splits = (inputs.values.len() >= 8 && is_split(0) && is_split(1)).then_some([6, 7]);
        let (peer, tag) = (Some(peer), Some(tag));
        self.add(
            id,
            kind_of(name)?,
            group,
            Arguments { inputs, tensors: [0, 1], peer, tag, splits },
        )
    }

    fn add(&mut self, id: usize, kind: Kind, group: Group, arguments: Arguments) -> Result<()> {
        let Arguments { inputs, tensors: [from, to], peer, tag, splits } = arguments;
        let mut call = Call::new(id, kind, self.recording.group(group)?);
        if kind.has_root() || kind.is_transfer() {
            call.peer = number(peer.unwrap_or_default()).context("its root or peer")?;
        }
        if kind.is_transfer() {
            call.tag = number(tag.unwrap_or_default()).context("its tag")?.try_into()?;
        }
        if kind != Kind::Barrier {
            (call.input, call.output) = (inputs.elements(from)?, inputs.elements(to)?);
            call.dtype = Dtype::from_name(inputs.dtype().context("its tensor has no type")?)?;
            self.recording.sparse += usize::from(kind == Kind::Allreduce && inputs.is_sparse(from));
        }
        if matches!(kind, Kind::Alltoall | Kind::Alltoallv) {
            let split = |at: usize, elements| {
                in_elements(numbers(inputs.values.get(at).unwrap_or_default())?, elements)
            };
            (call.in_split, call.out_split) = match splits {
                Some([sent, received]) => (split(sent, call.input)?, split(received, call.output)?),
                None => (inputs.each(from)?, inputs.each(to)?),
            };
        }
        // These nodes have no waits. A send may have been buffered, and a receive may be an irecv.
        let is_blocking = inputs.values.iter().find_map(Value::as_bool) == Some(false);
        let is_at_once = kind == Kind::Barrier || is_blocking && !kind.is_transfer();
        let ending = if is_at_once { Ending::AtOnce } else { Ending::Open };
        self.recording.entries.push(Entry::Call { call, ending, owner: None });
        Ok(())
    }
}
