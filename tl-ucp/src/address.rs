//! What a context tells its peers at set-up.

use ucc_base::{Error, ErrorKind, Result};

/// It stands before the address of the context's worker.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed)]
pub(crate) struct AddressHeader {
    pub key: u64,
    /// UCX's major, minor and release.
    pub version: [u32; 3],
}

impl AddressHeader {
    pub fn with_address(&self, worker: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(self), worker].concat()
    }

    /// A peer's key and the address of its worker, if this context can talk to it.
    pub fn admit<'a>(&self, address: &'a [u8]) -> Result<(u64, &'a [u8])> {
        let refusal = |cause| Error::new(ErrorKind::Transport, cause);
        let parts = address.split_at_checked(size_of::<Self>()).filter(|it| !it.1.is_empty());
        let (header, worker) =
            parts.ok_or_else(|| refusal("its UCX address is cut short".into()))?;
        let Self { key, version: theirs } = *bytemuck::from_bytes(header);
        let ours = self.version;
        // UCX aborts the process on a message of another release that it does not expect.
        if theirs[..2] != ours[..2] {
            let [theirs, ours] = [theirs, ours].map(|[major, minor, _]| format!("{major}.{minor}"));
            return Err(refusal(format!(
                "the ranks have different releases of UCX, {ours} and {theirs}; give all the same \
                 one, by UCC_TL_UCP_LIBRARY if need be"
            )));
        }
        Ok((key, worker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_of_the_same_release_is_admitted() {
        let ours = AddressHeader { key: 1, version: [1, 22, 0] };
        let patched = AddressHeader { key: 2, version: [1, 22, 3] }.with_address(b"x");
        assert_eq!(ours.admit(&patched).unwrap(), (2, &b"x"[..]));
        assert!((0..patched.len()).all(|length| ours.admit(&patched[..length]).is_err()));
        let older = AddressHeader { key: 2, version: [1, 13, 1] }.with_address(b"x");
        let error = ours.admit(&older).unwrap_err().to_string();
        assert!(error.contains("1.22 and 1.13"), "{error}");
    }
}
