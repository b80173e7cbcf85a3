//! Reads int64 tensors that `torch.save` wrote: a zip archive of a pickle and raw storages.
//!
//! The pickle is only taken apart. Nothing that it names is run.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;

/// The most bytes of one file, decompressed, and of the tensors made from it.
const SIZE_LIMIT: u64 = 4 << 30;
const PICKLE_LIMIT: u64 = 1 << 20;
/// A list holds tensors, whose arguments hold a storage, whose description holds its name.
const MAX_DEPTH: u8 = 8;

/// The rows of a two-dimensional tensor, or the one-dimensional tensors of a list.
pub fn rows(file: impl Read + Seek) -> Result<Vec<Vec<i64>>> {
    let mut archive = ZipArchive::new(file).context("it is no file of torch.save, from 1.6 on")?;
    let prefix = archive.file_names().find_map(|name| name.strip_suffix("data.pkl"));
    let prefix = prefix.context("it has no data.pkl")?.to_owned();
    let mut member = |name: &str, limit: u64| {
        let (member, mut bytes) = (archive.by_name(&format!("{prefix}{name}"))?, Vec::new());
        ensure!(member.size() <= limit, "it is over the limit of {limit} bytes, decompressed");
        member.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    let root = unpickle(&member("data.pkl", PICKLE_LIMIT)?).context("its pickle")?;
    let tensors = match &root {
        Item::List(tensors, _) if Tensor::of(&root).is_none() => &tensors[..],
        _ => std::slice::from_ref(&root),
    };
    let (mut rows, mut left, mut storage) = (Vec::new(), SIZE_LIMIT, (None, Vec::new()));
    for tensor in tensors {
        let tensor = Tensor::of(tensor).context("it holds something other than int64 tensors")?;
        if storage.0 != Some(tensor.storage) {
            storage = (Some(tensor.storage), member(&format!("data/{}", tensor.storage), left)?);
            left -= storage.1.len() as u64 / 2;
        }
        let ([height, width], [down, across]) = (tensor.shape, tensor.strides);
        // An empty row still takes three words.
        let bytes = height.checked_mul(width.saturating_add(3)).and_then(|n| n.checked_mul(8));
        left =
            bytes.and_then(|bytes| left.checked_sub(bytes)).context("its tensors are too large")?;
        let element = |row: u64, column: u64| {
            let at = row.checked_mul(down)?.checked_add(column.checked_mul(across)?)?;
            let bytes = storage.1.as_chunks().0.get(at.checked_add(tensor.offset)? as usize)?;
            Some(i64::from_le_bytes(*bytes))
        };
        for row in 0..height {
            let row = (0..width).map(|column| element(row, column)).collect::<Option<_>>();
            rows.push(row.context("a tensor is larger than its storage")?);
        }
    }
    Ok(rows)
}

/// A Python value. A call is the list of its function and its arguments.
#[derive(Clone)]
enum Item {
    Number(u64),
    Text(Rc<str>),
    /// With how deeply it nests.
    List(Rc<Vec<Item>>, u8),
    Other,
}

struct Tensor<'a> {
    storage: &'a str,
    offset: u64,
    shape: [u64; 2],
    strides: [u64; 2],
}

impl<'a> Tensor<'a> {
    fn of(item: &'a Item) -> Option<Self> {
        use Item::{List, Number, Text};
        let items =
            |item: &'a Item| if let List(items, _) = item { Some(&items[..]) } else { None };
        let pair = |item, first| match items(item)? {
            [Number(only)] => Some([first, *only]),
            [Number(first), Number(second)] => Some([*first, *second]),
            _ => None,
        };
        let [Text(function), arguments] = items(item)? else { return None };
        let [storage, Number(offset), shape, strides, ..] = items(arguments)? else { return None };
        let [_, Text(kind), Text(storage), ..] = items(storage)? else { return None };
        let (offset, shape, strides) = (*offset, pair(shape, 1)?, pair(strides, 0)?);
        let is_known = &**function == "_rebuild_tensor_v2" && &**kind == "LongStorage";
        is_known.then_some(Self { storage, offset, shape, strides })
    }
}

/// Knows the opcodes of protocol 2 that lists of tensors take.
fn unpickle(mut bytes: &[u8]) -> Result<Item> {
    fn take<'a>(bytes: &mut &'a [u8], count: u64) -> Result<&'a [u8]> {
        bytes.split_off(..count as usize).context("it is cut short")
    }
    fn number(bytes: &mut &[u8], count: u64) -> Result<u64> {
        Ok(take(bytes, count)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
    fn list(items: Vec<Item>) -> Result<Item> {
        let depth = |item: &Item| if let Item::List(_, depth) = item { *depth } else { 0 };
        let depth = 1 + items.iter().map(depth).max().unwrap_or(0);
        ensure!(depth <= MAX_DEPTH, "it nests too deeply");
        Ok(Item::List(Rc::new(items), depth))
    }
    let text = |bytes: &[u8]| Item::Text(String::from_utf8_lossy(bytes).into());
    let (mut stack, mut marks, mut memo) = (Vec::<Item>::new(), Vec::new(), HashMap::new());
    loop {
        let (opcode, bytes) = (number(&mut bytes, 1)? as u8, &mut bytes);
        let first_operand = match opcode {
            b't' | b'e' => marks.pop().filter(|&mark| mark <= stack.len()),
            0x85..=0x87 => stack.len().checked_sub(usize::from(opcode - 0x84)),
            b'R' => stack.len().checked_sub(2),
            b'a' => stack.len().checked_sub(1),
            _ => Some(stack.len()),
        };
        let operands = stack.split_off(first_operand.context("an opcode lacks its operands")?);
        // The memo's keys have one byte or four.
        let key_bytes = if matches!(opcode, b'q' | b'h') { 1 } else { 4 };
        let item = match opcode {
            b'.' => return stack.pop().context("it holds nothing"),
            0x80 => take(bytes, 1).map(|_protocol| None)?,
            b'(' => {
                marks.push(stack.len());
                None
            }
            // A storage stays the tuple that describes it.
            b'Q' => None,
            b'q' | b'r' => {
                memo.insert(number(bytes, key_bytes)?, stack.last().cloned());
                None
            }
            b'h' | b'j' => memo.get(&number(bytes, key_bytes)?).cloned().flatten(),
            b'K' => Some(Item::Number(number(bytes, 1)?)),
            b'M' => Some(Item::Number(number(bytes, 2)?)),
            b'J' => Some(Item::Number(number(bytes, 4)?)),
            b'X' => Some(text(number(bytes, 4).and_then(|length| take(bytes, length))?)),
            b'c' => {
                let mut lines = bytes.splitn(3, |&byte| byte == b'\n');
                let (name, rest) = lines.nth(1).zip(lines.next()).context("it is cut short")?;
                *bytes = rest;
                Some(text(name))
            }
            b'N' | 0x88 | 0x89 => Some(Item::Other),
            b']' | b')' | b't' | b'R' | 0x85..=0x87 => Some(list(operands)?),
            b'a' | b'e' => match stack.pop() {
                Some(Item::List(items, _)) if items.len() < 1 << 12 => {
                    Some(list([&items[..], &operands].concat())?)
                }
                _ => bail!("it appends to something other than a short list"),
            },
            _ => bail!("it holds something other than tensors and lists (opcode {opcode:#x})"),
        };
        stack.extend(item);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use proptest::prelude::*;

    use super::*;

    /// The pickle of a view of storage "0".
    fn tensor(offset: u8, shape: &[u8], strides: &[u8]) -> Vec<u8> {
        let tuple = |numbers: &[u8]| {
            let numbers = numbers.iter().flat_map(|&number| [b'K', number]);
            Vec::from_iter([b'('].into_iter().chain(numbers).chain([b't']))
        };
        let head = b"ctorch._utils\n_rebuild_tensor_v2\nq\x01((X\x07\0\0\0storage\
            ctorch\nLongStorage\nX\x01\0\0\x000X\x03\0\0\0cpuK\x06tQK";
        let tail = b"\x89ccollections\nOrderedDict\n)RtR";
        [&head[..], &[offset], &tuple(shape), &tuple(strides), tail].concat()
    }

    fn read(pickle: &[u8]) -> Result<Vec<Vec<i64>>> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let storage = Vec::from_iter((10..16_i64).flat_map(i64::to_le_bytes));
        let pickle = [b"\x80\x02", pickle, b"."].concat();
        for (name, bytes) in [("t/data.pkl", pickle), ("t/data/0", storage)] {
            let stored = zip::CompressionMethod::Stored;
            archive.start_file(
                name,
                zip::write::SimpleFileOptions::default().compression_method(stored),
            )?;
            archive.write_all(&bytes)?;
        }
        rows(archive.finish()?)
    }

    #[test]
    fn a_matrix_and_a_list_both_give_rows() {
        assert_eq!(read(&tensor(0, &[2, 3], &[1, 2])).unwrap(), [[10, 12, 14], [11, 13, 15]]);
        let list = [b"](", &tensor(0, &[1], &[1])[..], &tensor(4, &[2], &[1]), b"e"].concat();
        assert_eq!(read(&list).unwrap(), [&[10][..], &[14, 15]]);
        let error = read(&tensor(4, &[3], &[1])).unwrap_err();
        assert_eq!(error.to_string(), "a tensor is larger than its storage");
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_pickle_gives_only_stored_numbers(at: prop::sample::Index, byte: u8) {
            let mut pickle = tensor(0, &[2, 3], &[3, 1]);
            *at.get_mut(&mut pickle) = byte;
            let rows = read(&pickle).unwrap_or_default();
            prop_assert!(rows.concat().iter().all(|number| (10..16).contains(number)));
        }
    }
}
