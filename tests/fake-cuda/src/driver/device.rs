//! Devices. Inside the driver a device is its number on the machine; callers see ordinals.

use super::abi::Out;
use super::calls::{call, call_early};
use super::error::{Code, Result, ensure, valid};
use super::kernel::driver_version;
use super::settings::{SETTINGS, uuid};

pub const THREADS_PER_SM: i32 = 2048;

pub fn from_ordinal(ordinal: i32) -> Result<usize> {
    let device = SETTINGS.visible.get(ordinal as usize).copied();
    device.ok_or(Code::InvalidDevice.because("no visible device has this ordinal"))
}

pub fn ordinal(device: usize) -> i32 {
    SETTINGS.visible.iter().position(|&visible| visible == device).map_or(-2, |at| at as i32)
}

pub fn are_peers(a: usize, b: usize) -> bool {
    a != b && a / SETTINGS.peer_group == b / SETTINGS.peer_group
}

pub fn reaches(a: usize, b: usize) -> bool {
    a == b || are_peers(a, b)
}

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    const DEVICE: u32 = 1;

    pub fn device(self) -> Result<usize> {
        valid(self.kind == Self::DEVICE, "the location must be a device")?;
        from_ordinal(self.ordinal)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: Out<i32>) -> u32 {
    call_early("cuDriverGetVersion", || out.set(driver_version()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<i32>) -> u32 {
    call("cuDeviceGetCount", || out.set(SETTINGS.visible.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<i32>, ordinal: i32) -> u32 {
    call("cuDeviceGet", || from_ordinal(ordinal).and_then(|_| out.set(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(out: Out<u8>, capacity: i32, ordinal: i32) -> u32 {
    call("cuDeviceGetName", || {
        out.set_text(&format!("Stand-in GPU {} (simulated)", from_ordinal(ordinal)?), capacity)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(out: Out<u8>, capacity: i32, ordinal: i32) -> u32 {
    call("cuDeviceGetPCIBusId", || {
        out.set_text(&format!("0000:{:02x}:00.0", from_ordinal(ordinal)? + 1), capacity)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, ordinal: i32) -> u32 {
    call("cuDeviceGetUuid", || out.set(uuid(from_ordinal(ordinal)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, ordinal: i32) -> u32 {
    cuDeviceGetUuid_v2(out, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, ordinal: i32) -> u32 {
    call("cuDeviceTotalMem", || from_ordinal(ordinal).and_then(|_| out.set(SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<i32>, attribute: u32, ordinal: i32) -> u32 {
    call("cuDeviceGetAttribute", || {
        let device = from_ordinal(ordinal)?;
        valid((1..=147).contains(&attribute), "no such attribute")?;
        out.set(match attribute {
            1..=3 => 1024,               // threads per block, in x, in y
            4 | 106 => 32,               // threads in z, blocks per SM
            5 => i32::MAX,               // blocks in x
            6 | 7 => 65535,              // blocks in y, in z
            8 => 48 << 10,               // shared memory per block
            10 => 32,                    // warp size
            13 => 1_000_000,             // clock in kHz
            16 => 2,                     // SMs: few, because the host runs every thread
            33 => device as i32 + 1,     // PCI bus
            38 => 1 << 20,               // L2 cache
            39 => THREADS_PER_SM,        // threads per SM
            40 => 3,                     // copy engines
            75 => 9,                     // compute capability 9.0
            15 | 31 | 78 | 90 => 1,      // overlap, concurrent kernels, priorities, pre-emption
            19 | 41 | 83 | 89 | 99 => 1, // mapped, unified, managed and registered memory
            102 | 115 => 1,              // VMM and pools
            122 | 123 => 1,              // 64-bit and NOR stream waits
            _ => 0,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(out: Out<i32>, from: i32, to: i32) -> u32 {
    call("cuDeviceCanAccessPeer", || {
        out.set(are_peers(from_ordinal(from)?, from_ordinal(to)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetP2PAttribute(out: Out<i32>, attribute: u32, from: i32, to: i32) -> u32 {
    const ACCESS_SUPPORTED: u32 = 2;
    const ATOMICS_SUPPORTED: u32 = 3;
    call("cuDeviceGetP2PAttribute", || {
        ensure(from != to, Code::InvalidDevice, "both devices are the same")?;
        valid((1..=5).contains(&attribute), "no such attribute")?;
        let (from, to) = (from_ordinal(from)?, from_ordinal(to)?);
        let has_nvlink = from / SETTINGS.nvlink_group == to / SETTINGS.nvlink_group;
        let holds = attribute == ACCESS_SUPPORTED || attribute == ATOMICS_SUPPORTED && has_nvlink;
        out.set((are_peers(from, to) && holds).into())
    })
}
