//! Handles of mapped memory. Collectives take any memory, so a handle only stands for a mapping.

use std::sync::LazyLock;

use super::context::Context;
use crate::abi::*;
use crate::status::{behind, guard, hand_out, invalid, required, take_back};

const MAGIC: [u8; 8] = *b"ucc-memh";

static PROCESS: LazyLock<u64> = LazyLock::new(ucc::internals::host::unique_token);

/// Clients copy these bytes to other ranks, into memory of any alignment.
#[derive(Clone, Copy)]
#[repr(C)]
struct Mapping {
    magic: [u8; 8],
    /// The process and the address that it was made at, which tell it from a copy.
    origin: (u64, usize),
}

/// Whether the handle is one that this library has allocated, and not the client's copy.
///
/// # Safety
/// The C contract.
unsafe fn is_original(memh: *mut ucc_mem_map_mem_h) -> ucc::Result<bool> {
    // SAFETY: the caller's contract.
    let handle = required(unsafe { required(memh, "memh")?.read() }, "*memh")?;
    // SAFETY: as above.
    match unsafe { handle.cast::<Mapping>().read_unaligned() } {
        Mapping { magic: MAGIC, origin } => Ok(origin == (*PROCESS, handle.addr().get())),
        _ => Err(invalid("*memh is no handle that ucc_mem_map has exported, and no copy of one")),
    }
}

/// Exports one segment as a handle of memh_size bytes, or imports a copy of such bytes at *memh.
/// Collectives accept the handles, and are as fast without them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_mem_map(
    context: ucc_context_h,
    mode: ucc_mem_map_mode_t,
    params: *const ucc_mem_map_params_t,
    memh_size: *mut usize,
    memh: *mut ucc_mem_map_mem_h,
) -> ucc_status_t {
    guard("ucc_mem_map", || {
        // SAFETY: the C contract.
        unsafe { behind::<Context>(context, "context") }?.raw()?;
        let (size, handle) = (required(memh_size, "memh_size")?, required(memh, "memh")?);
        // SAFETY: the C contract, and `hand_out` has written the handle.
        unsafe {
            match mode {
                UCC_MEM_MAP_MODE_EXPORT => match behind(params.cast_mut(), "params")? {
                    &ucc_mem_map_params_t { n_segments: 1, segments } => {
                        _ = required(segments, "segments")?
                    }
                    other => {
                        return Err(invalid(format!(
                            "a mapping has 1 segment, not {}",
                            other.n_segments
                        )));
                    }
                },
                UCC_MEM_MAP_MODE_EXPORT_OFFLOAD => _ = is_original(memh)?,
                UCC_MEM_MAP_MODE_IMPORT | UCC_MEM_MAP_MODE_IMPORT_OFFLOAD => {
                    is_original(memh)?;
                    size.write(0);
                    return Ok(UCC_OK);
                }
                _ => return Err(invalid(format!("{mode} is no mode of mapping"))),
            }
            hand_out(Mapping { magic: MAGIC, origin: (*PROCESS, 0) }, handle);
            (*handle.read().cast::<Mapping>()).origin.1 = handle.read().addr();
            size.write(size_of::<Mapping>());
        }
        Ok(UCC_OK)
    })
}

/// Frees an exported handle, and sets *memh to NULL. The memory of an imported one stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_mem_unmap(memh: *mut ucc_mem_map_mem_h) -> ucc_status_t {
    guard("ucc_mem_unmap", || {
        // SAFETY: the C contract, and an original is a box of `ucc_mem_map`.
        unsafe {
            let is_ours = is_original(memh)?;
            let handle = memh.replace(std::ptr::null_mut());
            if is_ours {
                take_back(handle.cast::<Mapping>());
            }
        }
        Ok(UCC_OK)
    })
}
