//! The inputs or outputs of a node, and the tensors among them.
//!
//! Schema 1.0.1 has `inputs` and `input_types`, and later ones `inputs.values` and `inputs.types`.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::super::entry::letters;
use super::super::json::{Fields, number, total};

/// PyTorch splits a tensor's first dimension, whose rows may hold many elements.
pub fn in_elements(split: Vec<usize>, elements: usize) -> Result<Vec<usize>> {
    let rows = total(&split)?;
    let is_whole = rows > 0 && elements > 0 && elements.is_multiple_of(rows);
    let width = if is_whole { elements / rows } else { 1 };
    Ok(split.into_iter().map(|rows| rows * width).collect())
}

/// A node's inputs or outputs.
pub struct Side<'a> {
    pub values: &'a [Value],
    types: &'a [Value],
}

impl<'a> Side<'a> {
    pub fn of(node: &'a Fields, side: &str) -> Result<Self> {
        let (values, types) = match node.get(&format!("{side}s")) {
            Some(Value::Object(parts)) => {
                let part = |name| parts.iter().find(|part| letters(part.0) == name).map(|p| p.1);
                (part("values"), part("types"))
            }
            values => (values, node.get(&format!("{side}_types"))),
        };
        let values = values.and_then(Value::as_array);
        let values = values.with_context(|| format!("it has no list of {side}s"))?;
        Ok(Self { values, types: types.and_then(Value::as_array).map_or(&[], Vec::as_slice) })
    }

    /// The elements of all tensors in one value.
    pub fn elements(&self, index: usize) -> Result<usize> {
        self.values.get(index).map_or(Ok(0), elements)
    }

    /// The elements of each tensor in one value, which is a list.
    pub fn each(&self, index: usize) -> Result<Vec<usize>> {
        self.values
            .get(index)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .map(elements)
            .collect()
    }

    /// The `T` of the first `Tensor(T)`.
    pub fn dtype(&self) -> Option<&'a str> {
        self.types.iter().filter_map(Value::as_str).find_map(|text| {
            let start = text.to_ascii_lowercase().find("tensor(")? + "tensor(".len();
            text[start..].split(')').next().filter(|name| !name.contains("nullptr"))
        })
    }

    /// Whether a value has a tensor without storage, whose size is recorded as 0.
    pub fn is_sparse(&self, index: usize) -> bool {
        self.values.get(index).is_some_and(is_sparse)
    }

    pub fn is_on_gpu(&self) -> bool {
        self.values.iter().take(2).any(|tensors| tensors.to_string().contains("\"cuda"))
    }
}

fn is_sparse(tensors: &Value) -> bool {
    match tensors.as_array().map(Vec::as_slice) {
        Some(list) if list.iter().all(Value::is_array) => list.iter().any(is_sparse),
        Some([_, _, _, count, width, ..]) => *count == 0 && *width == 0,
        _ => false,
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
