//! What a context tells its peers at set-up.

use ucc_base::process::Process;
use ucc_base::{Error, ErrorKind, Result, host};

use crate::lease::{Lease, LeaseReader};

/// It stands before the address of the context's worker.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct AddressHeader {
    pub key: u64,
    /// The address of a lease that holds while the context is open.
    pub lease: u64,
    /// The true node, whatever `UCC_NODE_ID` says.
    node: u64,
    /// The machine, if UCX uses its shared memory, or else 0.
    shared_machine: u64,
    process: u32,
    revocations_fd: i32,
    has_peer_failure: u64,
    /// UCX's major and minor release.
    version: [u32; 2],
}

impl AddressHeader {
    pub fn new(lease: &Lease, version: [u32; 3], has_peer_failure: bool) -> Self {
        Self {
            key: lease.lessor.key,
            lease: lease.address(),
            node: host::node_id(),
            shared_machine: 0,
            process: std::process::id(),
            revocations_fd: lease.lessor.fd(),
            has_peer_failure: has_peer_failure.into(),
            version: [version[0], version[1]],
        }
    }

    pub fn sharing_memory(self, shares_memory: bool) -> Self {
        Self { shared_machine: if shares_memory { host::machine_id() } else { 0 }, ..self }
    }

    /// `None` unless this process can see the context's.
    pub fn lease_reader(&self) -> Option<LeaseReader> {
        (self.node == host::node_id())
            .then(|| LeaseReader::new(Process::new(self.process), self.key, self.revocations_fd))
    }

    pub fn with_address(&self, worker: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(self), worker].concat()
    }

    /// A peer's header and the address of its worker, if this context can talk to it.
    pub fn admit<'a>(&self, address: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let refusal = |cause: &str| Error::new(ErrorKind::Transport, cause);
        let parts = address.split_at_checked(size_of::<Self>()).filter(|it| !it.1.is_empty());
        let (header, worker) = parts.ok_or_else(|| refusal("its UCX address is cut short"))?;
        let header: Self = bytemuck::pod_read_unaligned(header);
        // UCX aborts the process on a message of another release that it does not expect.
        if header.version != self.version {
            let [theirs, ours] =
                [header.version, self.version].map(|[major, minor]| format!("{major}.{minor}"));
            return Err(refusal(&format!(
                "the ranks have different releases of UCX, {ours} and {theirs}; give all the same \
                 one, by UCC_TL_UCP_LIBRARY if need be"
            )));
        }
        if header.has_peer_failure != self.has_peer_failure {
            return Err(refusal(
                "only some ranks use UCX's peer-failure mode; give all the same \
                 UCC_TL_UCP_PEER_FAILURE, y or n",
            ));
        }
        // UCX would name processes by numbers that mean others there, and no lease can be read.
        let shares_memory =
            self.shared_machine != 0 && header.shared_machine == self.shared_machine;
        if shares_memory && header.node != self.node {
            return Err(refusal(
                "UCX's shared memory does not work between process namespaces; set UCX_TLS=^sm",
            ));
        }
        Ok((header, worker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_of_the_same_release_and_mode_is_admitted() {
        let lease = crate::lease::Lessor::new(2, false).lease();
        let header = |version, mode| AddressHeader::new(&lease, version, mode);
        let ours = header([1, 22, 0], true);
        let patched = header([1, 22, 3], true).with_address(b"x");
        assert_eq!(ours.admit(&patched).unwrap().1, b"x");
        assert!((0..patched.len()).all(|length| ours.admit(&patched[..length]).is_err()));
        let others = [(13, true, "1.22 and 1.13"), (22, false, "UCC_TL_UCP_PEER_FAILURE")];
        for (minor, mode, words) in others {
            let address = header([1, minor, 1], mode).with_address(b"x");
            let error = ours.admit(&address).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
        let contained = AddressHeader { node: !ours.node, ..ours };
        assert!(ours.admit(&contained.with_address(b"x")).is_ok());
        let address = contained.sharing_memory(true).with_address(b"x");
        let error = ours.sharing_memory(true).admit(&address).err().unwrap().to_string();
        assert!(error.contains("UCX_TLS=^sm"), "{error}");
    }
}
