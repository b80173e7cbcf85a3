//! Finds the device that holds a call's buffers. That asks the driver, so no lock may be held.

use std::cell::Cell;
use std::sync::Arc;

use ucc_plan::{BlockTable, Extent};

use crate::accelerator::{Accelerator, DeviceId, Presence};
use crate::call::{Buffer, Call, Elements, Memory, Transfer, validate};
use crate::members::TeamMembers;
use crate::{Error, ErrorKind, Result};

/// The device that holds some of a call's buffers, if any does.
pub(crate) type Located = Result<Option<DeviceId>>;

pub(crate) struct Locator {
    accelerator: Option<Arc<dyn Accelerator>>,
    /// Whether memory of unknown kind could be a device's.
    may_find_memory: bool,
}

pub(crate) fn no_accelerator() -> Error {
    Error::new(ErrorKind::NotSupported, "this context has no GPU component")
}

impl Locator {
    pub fn new(accelerator: Option<Arc<dyn Accelerator>>) -> Self {
        let presence = accelerator.as_ref().map_or(Presence::Absent, |it| it.presence());
        Self { accelerator, may_find_memory: presence != Presence::Absent }
    }

    /// Whether memory is known to be the host's without a query.
    #[inline(always)]
    pub fn is_host(&self, declared: Memory) -> bool {
        declared == Memory::Host || declared == Memory::Unknown && !self.may_find_memory
    }

    #[inline(always)]
    pub fn device_of_call(&self, call: &Call, members: &TeamMembers) -> Located {
        if self.is_host(call.src.memory) && self.is_host(call.dst.memory) {
            return Ok(None);
        }
        self.query_call(call, members)
    }

    /// Only validation tells which sides are used, and where their blocks are.
    #[inline(never)]
    fn query_call(&self, call: &Call, members: &TeamMembers) -> Located {
        thread_local!(static BLOCKS: Cell<BlockTable> = Cell::default());
        let mut blocks = BLOCKS.try_with(Cell::take).unwrap_or_default();
        let checked = validate::check(call, members.rank, members.peers.len(), &mut blocks)?;
        let side = |is_used: bool, buffer: &Buffer, blocks: &[Extent]| match buffer.elements {
            _ if !is_used => Ok(None),
            _ if call.collective.is_vector() => self.device_of_blocks(buffer, blocks),
            Elements::Count(0) => Ok(None),
            _ => self.device_at(buffer.base, buffer.memory),
        };
        let dst = side(checked.uses_dst, &call.dst, &blocks.dst)?;
        let src = side(checked.uses_src, &call.src, &blocks.src)?;
        let _ = BLOCKS.try_with(|spare| spare.set(blocks));
        Ok(dst.or(src))
    }

    fn device_of_blocks(&self, buffer: &Buffer, blocks: &[Extent]) -> Located {
        // Displacements from null are addresses, perhaps of different kinds of memory.
        let queries = if buffer.base.is_null() { usize::MAX } else { 1 };
        let blocks = blocks.iter().filter(|block| block.bytes > 0).take(queries);
        let starts = blocks.map(|block| buffer.base.wrapping_add(block.offset));
        let mut devices = starts.map(|start| self.device_at(start, buffer.memory));
        devices.find_map(Result::transpose).transpose()
    }

    #[inline]
    pub fn device_of_transfers(&self, transfers: &[Transfer]) -> Located {
        let mut with_data = transfers.iter().filter(|it| it.bytes > 0);
        with_data.try_fold(None, |first, it| Ok(first.or(self.device_at(it.data, it.memory)?)))
    }

    #[inline]
    pub fn device_at(&self, data: *mut u8, declared: Memory) -> Located {
        if self.is_host(declared) {
            return Ok(None);
        }
        let device = self.accelerator.as_ref().ok_or_else(no_accelerator)?.locate(data as usize)?;
        if device.is_none() && declared == Memory::Device {
            let message = format!("{data:p} is declared as device memory, but no GPU knows it");
            return Err(Error::invalid(message));
        }
        Ok(device)
    }
}
