//! Questions about an address.

use super::abi::{In, Out};
use super::calls::call;
use super::error::{Code, Result, invalid, valid};
use super::space::{Kind, Region, space};
use super::{context, device, pool};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// Writes exactly as many bytes as the attribute has. Unknown memory gives zeros.
fn answer(out: &Out<u8>, attribute: u32, address: usize, region: Option<&Region>) -> Result {
    let value = region.map_or(0, |region| value_of(attribute, address, region));
    match attribute {
        9 if region.is_none() => out.cast().set(-2),
        2 | 6 | 8 | 9 | 16 => out.cast().set(value as u32),
        10 | 13 | 15 | 21 => out.set(value as u8),
        1 | 3 | 4 | 7 | 11 | 12 | 14 | 17..=20 => out.cast().set(value),
        _ => Err(invalid("no such attribute")),
    }
}

fn value_of(attribute: u32, address: usize, region: &Region) -> usize {
    const HOST: usize = 1;
    const DEVICE: usize = 2;
    let offset = address - region.base;
    let range = || space().reservation_of(address).unwrap_or((region.base, region.len));
    match (attribute, &region.kind) {
        // CONTEXT
        (1, _) => region.context.as_ref().map_or(0, |context| context.handle),
        // MEMORY_TYPE
        (2, Kind::Pinned { .. } | Kind::Registered { .. } | Kind::Alias) => HOST,
        (2, _) => DEVICE,
        // DEVICE_POINTER, HOST_POINTER
        (3, Kind::Registered { alias, .. }) => alias + offset,
        (3, _) => address,
        (4, _) if !region.is_on_device() => region.backing + offset,
        // BUFFER_ID, MEMORY_BLOCK_ID
        (7 | 20, _) => region.id,
        // IS_MANAGED, IS_LEGACY_CUDA_IPC_CAPABLE, MAPPED
        (8, Kind::Managed) | (10, Kind::Device(_)) | (13, _) => 1,
        // DEVICE_ORDINAL
        (9, _) => device::ordinal(region.device) as usize,
        // RANGE_START_ADDR, RANGE_SIZE: the reservation, not what is mapped
        (11, _) => range().0,
        (12, _) => range().1,
        // ACCESS_FLAGS, MEMPOOL_HANDLE
        (16, _) if context::current().is_ok_and(|c| region.is_accessible_to(&c)) => 3,
        (17, Kind::Pooled(_)) => pool::default_pool(region.device),
        // MAPPING_SIZE, MAPPING_BASE_ADDR
        (18, _) => region.len,
        (19, _) => region.base,
        _ => 0,
    }
}

/// As any call may, a query reports an earlier fault of the memory's context.
fn look_up(address: usize) -> Result<Option<Arc<Region>>> {
    let region = space().find(address).filter(|region| !region.is_freed.load(SeqCst));
    region.iter().flat_map(|region| &region.context).try_for_each(|context| context.healthy())?;
    Ok(region)
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: Out<u8>, attribute: u32, address: usize) -> u32 {
    call("cuPointerGetAttribute", || {
        let region = look_up(address)?;
        valid(region.is_some(), "CUDA does not know the address")?;
        answer(&out, attribute, address, region.as_deref())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: In<u32>,
    outs: In<Out<u8>>,
    address: usize,
) -> u32 {
    call("cuPointerGetAttributes", || {
        let region = look_up(address)?;
        let mut asked = attributes.slice(count as usize)?.iter().zip(outs.slice(count as usize)?);
        asked.try_for_each(|(&attribute, out)| {
            valid(matches!(attribute, 1..=4 | 6..=14 | 17 | 21), "this call lacks the attribute")?;
            answer(out, attribute, address, region.as_deref())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<usize>, len: Out<usize>, address: usize) -> u32 {
    call("cuMemGetAddressRange", || {
        context::current()?;
        let region = space().find(address).ok_or(Code::NotFound.because("it is not allocated"))?;
        base.set_optional(region.base);
        len.set_optional(region.len);
        Ok(())
    })
}
