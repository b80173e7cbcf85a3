//! A client of the key-value store that torchrun keeps for its workers, in PyTorch 2.2 or later.

use std::io::{self, Read, Write};
use std::time::Duration;

use crate::bootstrap::socket;

const VALIDATE: u8 = 0;
const COMPARE_AND_SET: u8 = 2;
/// What the store wants to hear first.
const MAGIC: u32 = 0x3c85_f7ce;
/// The store was there before the workers, so it answers at once or never.
const PATIENCE: Duration = Duration::from_secs(30);

/// Sets an entry unless another rank has been first, and gives its value, which is as long.
pub(super) fn agree(
    host: &str,
    port: u16,
    name: &str,
    proposal: &str,
    timeout: Duration,
) -> io::Result<String> {
    let patience = PATIENCE.min(timeout).max(Duration::from_millis(1));
    let mut store = socket::connect_tcp(host, port, patience)?;
    store.set_read_timeout(Some(patience))?;
    let mut request = [&[VALIDATE][..], &MAGIC.to_ne_bytes(), &[COMPARE_AND_SET]].concat();
    // An empty expected value stands for an entry that is not there.
    for text in [name, "", proposal] {
        request.extend((text.len() as u64).to_ne_bytes());
        request.extend(text.as_bytes());
    }
    store.write_all(&request)?;
    let (mut length, mut value) = ([0; 8], vec![0; proposal.len()]);
    store.read_exact(&mut length)?;
    if u64::from_ne_bytes(length) != value.len() as u64 {
        return Err(io::Error::other("its answer is no key"));
    }
    store.read_exact(&mut value)?;
    String::from_utf8(value).map_err(io::Error::other)
}
