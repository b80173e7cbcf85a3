//! Checks a call's arguments and reduces them to a shape.

use std::sync::Once;

use ucc_plan::{BlockTable, Collective::*, Extent, Shape};

use super::{Buffer, Call, Counts, Direction, Elements, Transfer};
use crate::{Datatype, Error, Result, logging};

/// A call that may run.
pub(crate) struct Checked {
    pub shape: Shape,
    /// The message size that selection goes by, the same on every rank.
    pub selection_bytes: usize,
    pub datatype: Datatype,
    pub uses_src: bool,
    pub uses_dst: bool,
}

impl Checked {
    /// The bytes of the source and of the destination. A side that is unused or has blocks gives 0.
    pub fn bytes(&self, call: &Call) -> [usize; 2] {
        let bytes = |is_used, buffer: &Buffer| match buffer.elements {
            Elements::Count(count) if is_used => count * buffer.datatype.bytes(),
            _ => 0,
        };
        [bytes(self.uses_src, &call.src), bytes(self.uses_dst, &call.dst)]
    }
}

pub(crate) fn check_transfer(transfer: &Transfer, size: usize) -> Result<()> {
    let Transfer { peer, bytes, .. } = *transfer;
    let problem = if peer >= size {
        format!("rank {peer} is not in a team of {size}")
    } else if bytes > 0 && transfer.data.is_null() {
        format!("the buffer is null but has {bytes} bytes")
    } else {
        return Ok(());
    };
    let name = if transfer.direction == Direction::Send { "send" } else { "receive" };
    Err(Error::invalid(format!("{name}: {problem}")))
}

/// Checks `call` for one rank of a team. A vector call's blocks go to `blocks`.
#[inline]
pub(crate) fn check(
    call: &Call,
    rank: usize,
    size: usize,
    blocks: &mut BlockTable,
) -> Result<Checked> {
    check_unnamed(call, rank, size, blocks)
        .map_err(|problem| Error::invalid(format!("{}: {problem}", call.collective)))
}

type Problem = String;

#[inline(always)]
fn check_unnamed(
    call: &Call,
    rank: usize,
    size: usize,
    blocks: &mut BlockTable,
) -> Result<Checked, Problem> {
    let collective = call.collective;
    let root = if collective.has_root() { call.root } else { 0 };
    if root >= size {
        return Err(format!("root {root} is not in a team of {size}"));
    }
    let is_root = rank == root;
    // An address alone says nothing: an empty buffer may lie anywhere, also where another starts.
    let is_aliased = || match (call.src.elements, call.dst.elements) {
        (Elements::Count(src), Elements::Count(dst)) => {
            (call.src.base, src, call.src.datatype) == (call.dst.base, dst, call.dst.datatype)
                && !call.dst.base.is_null()
        }
        _ => false,
    };
    let in_place = match collective {
        Barrier | Fanin | Fanout | Bcast => false,
        Allreduce => {
            // Without elements, ranks must agree whatever their pointers are.
            let is_empty = |side: &Buffer| matches!(side.elements, Elements::Count(0));
            call.in_place || is_aliased() || is_empty(&call.src) && is_empty(&call.dst)
        }
        Reduce => is_root && (call.in_place || is_aliased()),
        Gather | Gatherv | Scatter | Scatterv => is_root && call.in_place,
        _ => call.in_place,
    };
    let (uses_src, uses_dst) = match collective {
        Barrier | Fanin | Fanout => (false, false),
        Bcast => (false, true),
        Gather | Gatherv | Reduce => (!in_place, is_root),
        Scatter | Scatterv => (is_root, !in_place),
        _ => (!in_place, true),
    };
    let src = uses_src.then_some(&call.src);
    let dst = uses_dst.then_some(&call.dst);
    let datatype = dst.or(src).map_or(Datatype::Uint8, |buffer| buffer.datatype);
    if collective.reduces() && uses_src && call.src.datatype != datatype {
        return Err(format!("the source is {} but the destination {datatype}", call.src.datatype));
    }
    if collective.reduces() && datatype.bytes() == 0 {
        return Err("an element has no bytes".into());
    }
    let element_bytes = if collective.reduces() { datatype.bytes() } else { 1 };
    let mut shape = Shape { root, in_place, ..Shape::new(collective, 0, element_bytes) };
    let selection_bytes = if collective.is_vector() {
        fill_blocks(call, &shape, src, dst, rank, size, blocks)?
    } else {
        measure_blocks(&mut shape, src, dst, size)?
    };
    Ok(Checked { shape, selection_bytes, datatype, uses_src, uses_dst })
}

/// Sets the count of a call whose blocks are all alike, and returns its selection size.
#[inline(always)]
fn measure_blocks(
    shape: &mut Shape,
    src: Option<&Buffer>,
    dst: Option<&Buffer>,
    size: usize,
) -> Result<usize, Problem> {
    let (src_blocks, dst_blocks) = match shape.collective {
        Allgather | Gather => (1, size),
        Alltoall => (size, size),
        ReduceScatter if shape.in_place => (size, size),
        ReduceScatter | Scatter => (size, 1),
        _ => (1, 1),
    };
    let (name, buffer, parts) = match (src, dst) {
        (Some(src), _) if src_blocks == 1 => ("source", src, 1),
        (_, Some(dst)) => ("destination", dst, dst_blocks),
        (Some(src), None) => ("source", src, src_blocks),
        (None, None) => return Ok(0),
    };
    let (count, _) = flat(name, buffer)?;
    let per_block = if parts == 1 { count } else { count / parts };
    if per_block * parts != count {
        return Err(format!(
            "the {name} has {count} elements, not a multiple of the {parts} ranks"
        ));
    }
    let block_bytes = per_block * buffer.datatype.bytes();
    if let (Some(src), Some(dst)) = (src, dst) {
        let (src_bytes, dst_bytes) = (flat("source", src)?.1, flat("destination", dst)?.1);
        let fits = |bytes, blocks| block_bytes.checked_mul(blocks) == Some(bytes);
        if !fits(src_bytes, src_blocks) || !fits(dst_bytes, dst_blocks) {
            return Err(format!(
                "a source of {src_bytes} bytes in {src_blocks} block(s) does not fit a destination \
                 of {dst_bytes} bytes in {dst_blocks}"
            ));
        }
        let (from, to) = (src.base.addr(), dst.base.addr());
        let overlaps = to.wrapping_sub(from) < src_bytes || from.wrapping_sub(to) < dst_bytes;
        if overlaps && src_blocks == dst_blocks && (size > 1 || from != to) {
            return Err("the source and destination overlap, but the call is not in place".into());
        }
    }
    shape.count = if shape.collective.reduces() { per_block } else { block_bytes };
    Ok(block_bytes.saturating_mul(src_blocks.max(dst_blocks)))
}

/// Lists the blocks of a vector call, and returns its selection size. The plan's bounds check relies
/// on their number, and on the rank's own block being equally long on both sides.
fn fill_blocks(
    call: &Call,
    shape: &Shape,
    src: Option<&Buffer>,
    dst: Option<&Buffer>,
    rank: usize,
    size: usize,
    table: &mut BlockTable,
) -> Result<usize, Problem> {
    table.src.clear();
    table.dst.clear();
    let collective = shape.collective;
    let mut total = 0;
    if let Some(dst) = dst {
        total = match collective {
            Scatterv => single("destination", dst, &mut table.dst)?,
            _ => list("destination", dst, size, collective == ReduceScatterv, &mut table.dst)?,
        };
        // These counts describe every rank's result, and only in place are they all in the buffer.
        if collective == ReduceScatterv && dst.base.is_null() {
            let bytes = if shape.in_place { total } else { table.dst[rank].bytes };
            if bytes > 0 {
                return Err(format!("the destination is null but has {bytes} bytes"));
            }
        }
    }
    match (src, collective) {
        (None, _) => {}
        (Some(src), ReduceScatterv) => {
            let bytes = flat("source", src)?.1;
            if bytes != total {
                return Err(format!("the source has {bytes} bytes but the counts make {total}"));
            }
            std::mem::swap(&mut table.src, &mut table.dst);
            table.dst.push(Extent { offset: 0, bytes: table.src[rank].bytes });
        }
        (Some(src), Alltoallv | Scatterv) => {
            list("source", src, size, false, &mut table.src)?;
        }
        (Some(src), _) => {
            single("source", src, &mut table.src)?;
        }
    }
    let own = |blocks: &[Extent]| blocks.get(rank).or(blocks.first()).map(|block| block.bytes);
    if let (Some(sent), Some(received)) = (own(&table.src), own(&table.dst))
        && sent != received
    {
        if sent > received || !call.allows_longer_receives() {
            return Err(format!("rank {rank} sends itself {sent} bytes but expects {received}"));
        }
        table.dst[if collective == Gatherv { rank } else { 0 }].bytes = sent;
        warn_of_longer_receive(sent, received);
    }
    Ok(if matches!(collective, Allgatherv | ReduceScatterv) { total } else { 0 })
}

/// Says once that a program has relied on what the MPI standard forbids.
#[cold]
pub(crate) fn warn_of_longer_receive(sent: usize, expected: usize) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        logging::defer!(
            Warn,
            "a gatherv or scatterv expects {expected} bytes, but is sent {sent}. The rest is left \
             alone, though MPI demands equal lengths"
        );
    });
}

/// The elements and bytes of a side that has one count.
#[inline(always)]
fn flat(name: &str, buffer: &Buffer) -> Result<(usize, usize), Problem> {
    let Elements::Count(count) = buffer.elements else {
        return Err(format!("the {name} takes one count, not one for each rank"));
    };
    let bytes = to_bytes(name, count, buffer.datatype)?;
    if bytes > 0 && buffer.base.is_null() {
        return Err(format!("the {name} is null but has {count} elements"));
    }
    Ok((count, bytes))
}

fn single(name: &str, buffer: &Buffer, blocks: &mut Vec<Extent>) -> Result<usize, Problem> {
    let bytes = flat(name, buffer)?.1;
    blocks.push(Extent { offset: 0, bytes });
    Ok(bytes)
}

/// Lists the blocks of a side that has a count for each rank, and returns their bytes.
fn list(
    name: &str,
    buffer: &Buffer,
    size: usize,
    is_packed: bool,
    blocks: &mut Vec<Extent>,
) -> Result<usize, Problem> {
    let Elements::Blocks { counts, displacements } = buffer.elements else {
        return Err(format!("the {name} needs a count for each rank"));
    };
    let displacements = displacements.filter(|_| !is_packed);
    for (what, numbers) in [("counts", Some(counts)), ("displacements", displacements)] {
        if let Some(given) = numbers.map(|numbers| numbers.len()).filter(|&given| given != size) {
            return Err(format!("the {name} has {given} {what} for {size} ranks"));
        }
    }
    let Some(total) = scale(counts, displacements, buffer.datatype, blocks) else {
        return Err(format!("the {name}'s counts of {} exceed any memory", buffer.datatype));
    };
    match null_block(buffer, blocks).filter(|_| !is_packed) {
        Some(rank) => Err(format!("the {name} is null but has elements for rank {rank}")),
        None => Ok(total),
    }
}

/// Lists the blocks of an alltoallv that is not in place, and says whether it is valid.
/// [`check`] does the same more slowly, and tells why not.
#[inline(always)]
pub(crate) fn list_alltoallv(
    [src, dst]: [&Buffer; 2],
    rank: usize,
    size: usize,
    table: &mut BlockTable,
) -> bool {
    let list = |buffer: &Buffer, blocks: &mut Vec<Extent>| {
        let Elements::Blocks { counts, displacements } = buffer.elements else { return false };
        counts.len() == size
            && displacements.is_none_or(|numbers| numbers.len() == size)
            && scale(counts, displacements, buffer.datatype, blocks).is_some()
            && null_block(buffer, blocks).is_none()
    };
    list(src, &mut table.src)
        && list(dst, &mut table.dst)
        && table.src[rank].bytes == table.dst[rank].bytes
}

/// Turns elements into bytes. Returns those of all blocks, unless they exceed any memory.
#[inline(always)]
fn scale(
    counts: Counts,
    displacements: Option<Counts>,
    datatype: Datatype,
    blocks: &mut Vec<Extent>,
) -> Option<usize> {
    let element = datatype.bytes();
    blocks.resize(counts.len(), Extent::default());
    let mut elements = 0usize;
    counts.apply(blocks, |block, count| {
        *block =
            Extent { offset: elements.wrapping_mul(element), bytes: count.wrapping_mul(element) };
        elements = elements.saturating_add(count);
    });
    if let Some(displacements) = displacements {
        displacements.apply(blocks, |block, start| block.offset = start.wrapping_mul(element));
    }
    elements.checked_mul(element).filter(|&bytes| isize::try_from(bytes).is_ok())
}

#[inline(always)]
fn null_block(buffer: &Buffer, blocks: &[Extent]) -> Option<usize> {
    let is_null = |block: &Extent| block.bytes > 0 && block.offset == 0;
    buffer.base.is_null().then(|| blocks.iter().position(is_null)).flatten()
}

#[inline(always)]
fn to_bytes(name: &str, count: usize, datatype: Datatype) -> Result<usize, Problem> {
    let bytes = count.checked_mul(datatype.bytes()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| format!("the {name}'s {count} elements of {datatype} exceed any memory"))
}
