//! PARAM's `basic` format, with sizes in elements, and that of its dlrm.py, with sizes in bytes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::value::RawValue;

use super::entry::{
    Call, Dtype, Ending, Entry, FIRST_MEMBER, Format, Group, Kind, Recording, Verb, letters,
};
use super::json::{Fields, flag, label, number, numbers, string, total};

pub(super) fn read(file: &str, entries: Vec<&RawValue>) -> Result<Recording> {
    let recording = Recording::new(file, Format::Basic);
    let mut reader = Reader { recording, declared: HashMap::new() };
    for (entry, text) in (1..).zip(entries) {
        let read = Fields::parse(text).and_then(|fields| reader.entry(entry, &fields));
        read.with_context(|| format!("entry {entry}"))?;
    }
    Ok(reader.recording)
}

struct Reader {
    recording: Recording,
    /// The ranks of each `pg_id` seen with some.
    declared: HashMap<String, Vec<usize>>,
}

impl Reader {
    fn entry(&mut self, entry: usize, fields: &Fields) -> Result<()> {
        if fields.get("comms").is_none() && fields.get("compute").is_some() {
            self.recording.skipped += 1;
            return Ok(());
        }
        let name = fields.required("comms", string)?;
        // PARAM gives -1 to entries that have no request.
        let request = fields.get("req").map(label).filter(|request| request != "-1");
        let request = request.map(Ending::Request);
        let entry = match Verb::from_name(&name)? {
            Verb::Init => return self.group(entry, fields).map(drop),
            Verb::Wait => Entry::Wait(request),
            Verb::Batch => Entry::Wait(Some(Ending::WithBatch)),
            Verb::Call(kind) => {
                let group = self.group(entry, fields)?;
                let mut call = Call::new(entry, kind, self.recording.group(group)?);
                if kind != Kind::Barrier {
                    self.sizes(&mut call, fields)?;
                }
                let owner = ends(&mut call, fields)?;
                let ending = if fields.optional("use_batch", flag)? == Some(true) {
                    Ending::WithBatch
                } else if kind == Kind::Send || letters(&name) == "irecv" {
                    // The recorded library may have buffered a blocking send.
                    request.unwrap_or(Ending::Open)
                } else {
                    request.unwrap_or(Ending::AtOnce)
                };
                Entry::Call { call, ending, owner }
            }
        };
        self.recording.entries.push(entry);
        Ok(())
    }

    fn group(&mut self, entry: usize, fields: &Fields) -> Result<Group> {
        let name = fields.get("pg_id").map(label).unwrap_or_default();
        let mut ranks = fields.optional("global_ranks", numbers)?.unwrap_or_default();
        if ranks.is_empty() {
            ranks = self.declared.get(&name).cloned().unwrap_or_default();
        } else if !name.is_empty() {
            self.declared.insert(name.clone(), ranks.clone());
        }
        match (fields.optional("world_size", number)?, ranks.len()) {
            (None, _) => {}
            (Some(size), 0) => self.recording.expect_world(size, entry)?,
            (Some(size), members) => {
                ensure!(size == members, "\"world_size\" is {size}, but its group has {members}");
            }
        }
        Ok(Group { name, ranks })
    }

    fn sizes(&mut self, call: &mut Call, fields: &Fields) -> Result<()> {
        call.dtype = Dtype::from_name(&fields.required("dtype", string)?)?;
        if matches!(call.kind, Kind::Alltoall | Kind::Alltoallv) {
            call.in_split = fields.optional("in_split", numbers)?.unwrap_or_default();
            call.out_split = fields.optional("out_split", numbers)?.unwrap_or_default();
        }
        if let Some(input) = fields.optional("in_msg_size", number)? {
            call.input = input;
            call.output = fields.required("out_msg_size", number)?;
            return Ok(());
        }
        self.recording.format = Format::Dlrm;
        let (bytes, dtype) = (fields.optional("msg_size", number)?, call.dtype);
        let bytes = bytes.context("\"in_msg_size\" is missing, and so is \"msg_size\"")?;
        ensure!(bytes % dtype.bytes() == 0, "\"msg_size\" {bytes} is no whole number of {dtype}");
        // With splits it counts now the bytes sent and now those received, so they decide.
        let count = |split: &[usize]| match split {
            [] => Ok(bytes / dtype.bytes()),
            _ => total(split),
        };
        (call.input, call.output) = (count(&call.in_split)?, count(&call.out_split)?);
        Ok(())
    }
}

/// Sets the root or peer, and gives the rank that a send or receive says it runs on.
fn ends(call: &mut Call, fields: &Fields) -> Result<Option<usize>> {
    let (own, other) = match call.kind {
        Kind::Send => ("src_rank", "dst_rank"),
        Kind::Recv => ("dst_rank", "src_rank"),
        kind if kind.has_root() => {
            call.peer = fields.optional("root", number)?.unwrap_or(FIRST_MEMBER);
            return Ok(None);
        }
        _ => return Ok(None),
    };
    let Some(peer) = fields.optional(other, number)? else { bail!("{other:?} is missing") };
    call.peer = peer;
    fields.optional(own, number)
}

/// An entry of the `basic` format, for writing.
#[derive(Debug, Default, Serialize)]
pub struct Record {
    comms: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    req: Option<usize>,
    world_size: usize,
    #[serde(flatten)]
    data: Option<Data>,
}

#[derive(Debug, Serialize)]
struct Data {
    in_msg_size: usize,
    out_msg_size: usize,
    dtype: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    in_split: Vec<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    out_split: Vec<usize>,
}

impl Record {
    /// A blocking alltoallv.
    pub fn alltoallv(dtype: &'static str, sent: &[usize], received: &[usize]) -> Self {
        let (in_msg_size, out_msg_size) = (sent.iter().sum(), received.iter().sum());
        let (in_split, out_split) = (sent.to_vec(), received.to_vec());
        let data = Some(Data { in_msg_size, out_msg_size, dtype, in_split, out_split });
        Self { comms: "all_to_allv", req: None, world_size: sent.len(), data }
    }

    /// An allreduce that runs until the [`wait`](Self::wait) for `request`.
    pub fn allreduce(dtype: &'static str, count: usize, request: usize, ranks: usize) -> Self {
        let (in_split, out_split) = (Vec::new(), Vec::new());
        let data = Data { in_msg_size: count, out_msg_size: count, dtype, in_split, out_split };
        Self { comms: "all_reduce", req: Some(request), world_size: ranks, data: Some(data) }
    }

    pub fn wait(request: usize, ranks: usize) -> Self {
        Self { comms: "wait", req: Some(request), world_size: ranks, data: None }
    }

    pub fn barrier(ranks: usize) -> Self {
        Self { comms: "barrier", req: None, world_size: ranks, data: None }
    }
}

/// The text of a file, with an entry on each line.
pub fn write(records: &[Record]) -> Result<String> {
    let lines: Result<Vec<_>, _> = records.iter().map(serde_json::to_string).collect();
    Ok(format!("[\n{}\n]\n", lines?.join(",\n")))
}
