//! How far apart two GPUs are. Peer access says that a read works, and not that it is fast.

use std::ffi::{CStr, c_int};
use std::path::{Path, PathBuf};

use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
use ucc_base::Result;
use ucc_base::config::Value;

use crate::Gpu;
use crate::driver::fetch;
use crate::gpu::{device_at, uuid_of};

/// What lies between two GPUs, from near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    NvLink,
    Switch,
    Switches,
    HostBridge,
    NumaNode,
    System,
}

const NAMES: [(&str, Distance); 6] = {
    use Distance::*;
    [
        ("nv", NvLink),
        ("pix", Switch),
        ("pxb", Switches),
        ("phb", HostBridge),
        ("node", NumaNode),
        ("sys", System),
    ]
};

impl Value for Distance {
    fn parse(text: &str) -> Result<Self, String> {
        let found = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|it| it.1).ok_or_else(|| format!("expected {}", Self::syntax()))
    }

    fn syntax() -> String {
        NAMES.map(|it| it.0).join(", ")
    }
}

/// Which GPUs one may read from, by their UUIDs.
pub(crate) struct Reach {
    own: [u8; 16],
    /// `None` stands for all. A hidden GPU counts as farthest.
    near: Option<Vec<[u8; 16]>>,
}

impl Reach {
    pub fn new(gpu: &Gpu, most: Distance) -> Result<Self> {
        let own = uuid_of(gpu.driver, gpu.device)?;
        if most == Distance::System {
            return Ok(Self { own, near: None });
        }
        let mut near = Vec::new();
        for ordinal in 0..Gpu::count()? {
            let peer = device_at(gpu.driver, ordinal)?;
            if peer == gpu.device || between_gpus(gpu, peer) <= most {
                near.push(uuid_of(gpu.driver, peer)?);
            }
        }
        Ok(Self { own, near: Some(near) })
    }

    pub fn is_own(&self, uuid: [u8; 16]) -> bool {
        uuid == self.own
    }

    pub fn includes(&self, uuid: [u8; 16]) -> bool {
        self.near.as_ref().is_none_or(|near| near.contains(&uuid))
    }
}

fn between_gpus(gpu: &Gpu, peer: c_int) -> Distance {
    // The driver does not name the link, but only NVLink carries atomics between GPUs.
    let atomics = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    // SAFETY: the call writes one integer.
    let answer =
        unsafe { fetch!(gpu.driver, cuDeviceGetP2PAttribute(_, atomics, gpu.device, peer)) };
    if answer.is_ok_and(|has_atomics| has_atomics != 0) {
        return Distance::NvLink;
    }
    let folders = folder_of(gpu, gpu.device).zip(folder_of(gpu, peer));
    folders.map_or(Distance::System, |(ours, theirs)| between_folders(&ours, &theirs))
}

/// A device's folder in sysfs. Its path lists the host bridge, and then each port down to it.
fn folder_of(gpu: &Gpu, device: c_int) -> Option<PathBuf> {
    let mut id = [0; 32];
    // SAFETY: the call writes at most 31 bytes.
    unsafe { gpu.driver.cuDeviceGetPCIBusId(id.as_mut_ptr(), 31, device) }.check().ok()?;
    let id = CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?.to_lowercase();
    Path::new("/sys/bus/pci/devices").join(id).canonicalize().ok()
}

fn between_folders(ours: &Path, theirs: &Path) -> Distance {
    let [a, b] = [ours, theirs].map(|folder| {
        let is_host_bridge = |name: &&std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"pci");
        Vec::from_iter(folder.iter().skip_while(|name| !is_host_bridge(name)))
    });
    let node = |folder: &Path| std::fs::read(folder.join("numa_node")).ok();
    match a.iter().zip(&b).take_while(|(a, b)| a == b).count() {
        0 if node(ours).is_some() && node(ours) == node(theirs) => Distance::NumaNode,
        0 => Distance::System,
        1 => Distance::HostBridge,
        // Below the last switch that they share, each has its own port and itself.
        shared if a.len().max(b.len()) <= shared + 2 => Distance::Switch,
        _ => Distance::Switches,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_distance_follows_from_the_ports_that_two_devices_share() {
        let root = std::env::temp_dir().join(format!("ucc-distance-{}", std::process::id()));
        let device = |path: &str, node: &str| {
            std::fs::create_dir_all(root.join(path)).unwrap();
            std::fs::write(root.join(path).join("numa_node"), node).unwrap();
            root.join(path)
        };
        let ours = device("pci0000:00/00:01.0/01:00.0/02:08.0/03:00.0", "0");
        for (path, node, name) in [
            ("pci0000:00/00:01.0/01:00.0/02:10.0/04:00.0", "0", "PIX"),
            ("pci0000:00/00:01.0/01:00.0/02:14.0/05:00.0/06:00.0/07:00.0", "0", "PXB"),
            ("pci0000:00/00:02.0/10:00.0", "0", "PHB"),
            ("pci0000:40/40:01.0/41:00.0", "0", "NODE"),
            ("pci0000:80/80:01.0/81:00.0", "1", "SYS"),
        ] {
            let theirs = device(path, node);
            let found = [between_folders(&ours, &theirs), between_folders(&theirs, &ours)];
            assert_eq!(found, [Distance::parse(name).unwrap(); 2], "{path}");
        }
        std::fs::remove_dir_all(root).unwrap();
    }
}
