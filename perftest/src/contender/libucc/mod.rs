//! The same call in any `libucc.so.1`, through UCC's C interface.

mod abi;
mod team;

use std::ffi::c_int;
use std::ptr::null_mut;

use ucc::Collective::*;
use ucc::Op;

pub use self::team::{UccLibrary, UccTeam};
use super::{Contender, int_blocks};
use crate::error::{Result, refuse};
use crate::layout::{Calls, Layout, Side};
use crate::rank::MemoryKind;

/// Calls a collective as a C program does: init, post, progress and finalize.
pub struct Libucc<'a> {
    team: &'a UccTeam<'a>,
    /// One for each root.
    calls: Vec<abi::Args>,
    /// As many again, if they are persistent.
    requests: Vec<abi::Request>,
    /// The counts and displacements that the calls point to.
    _blocks: [[Vec<c_int>; 2]; 2],
}

impl<'a> Libucc<'a> {
    /// Prepares the calls.
    ///
    /// # Safety
    /// As for [`Library::new`](super::Library::new).
    pub unsafe fn new(calls: Calls, team: &'a UccTeam<'a>, is_persistent: bool) -> Result<Self> {
        let Calls { rank, case, layouts, addresses } = calls;
        let Some(collective) = case.operation.collective() else {
            refuse!("a libucc.so.1 has no {}", case.operation.name());
        };
        let is_vector = [
            matches!(collective, Alltoallv | Scatterv),
            matches!(collective, Allgatherv | Alltoallv | Gatherv | ReduceScatterv),
        ];
        let blocks = |side: Side, counts| match is_vector[side as usize] {
            true => int_blocks(counts, 1),
            false => Ok(Default::default()),
        };
        let blocks =
            [blocks(Side::Src, &layouts[0].sent)?, blocks(Side::Dst, &layouts[0].received)?];
        // The codes of UCC's enumerations follow the order of the library's lists.
        let (datatype, code) = ((case.datatype.code() as u64) << 3, 1 << collective as u32);
        let op = Op::predefined().position(|it| it.name() == case.op.name());
        let op = op.expect("flags name only what is predefined") as u32;
        let memory = match rank.memory {
            MemoryKind::Host | MemoryKind::Shared => 0,
            MemoryKind::Cuda | MemoryKind::Pool | MemoryKind::Virtual => 1,
            MemoryKind::Managed => 2,
        };
        let describe = |layout: &Layout| {
            let buffer = |side: Side| {
                let (address, count) = (addresses[side as usize], layout.extent(side) as u64);
                if !is_vector[side as usize] {
                    return abi::Buffer { even: abi::Even { address, count, datatype, memory } };
                }
                let [counts, displacements] = blocks[side as usize].each_ref().map(Vec::as_ptr);
                let blocks = abi::Blocks { address, counts, displacements, datatype, memory };
                abi::Buffer { blocks }
            };
            let flags = if layout.in_place { abi::IN_PLACE } else { 0 }
                | if is_persistent { abi::PERSISTENT } else { 0 };
            abi::Args {
                mask: if flags == 0 { 0 } else { abi::ARGS_FLAGS },
                collective: code,
                src: buffer(if collective == Bcast { layout.bcast_side() } else { Side::Src }),
                dst: buffer(Side::Dst),
                op,
                flags,
                root: layout.root as u64,
                after: [0; _],
            }
        };
        let calls = layouts.iter().map(describe).collect();
        let mut libucc = Self { team, calls, requests: Vec::new(), _blocks: blocks };
        for index in (0..layouts.len()).filter(|_| is_persistent) {
            let request = libucc.init(index)?;
            libucc.requests.push(request);
        }
        Ok(libucc)
    }

    #[inline]
    fn init(&mut self, index: usize) -> Result<abi::Request> {
        let (library, mut request) = (self.team.library, null_mut());
        let init = library.functions.ucc_collective_init;
        // SAFETY: the contract of `new`, which has worked out the arguments.
        let status = unsafe { init(&mut self.calls[index], &mut request, self.team.team) };
        library.check("ucc_collective_init", status).map(|()| request)
    }
}

impl Contender for Libucc<'_> {
    fn run(&mut self, roots: &[usize]) -> Result {
        let (team, library) = (self.team, self.team.library);
        let ucc = &library.functions;
        for &index in roots {
            let kept = self.requests.get(index).copied();
            let request = kept.map_or_else(|| self.init(index), Ok)?;
            // SAFETY: the request is live until it is finalised, and starts with its status.
            unsafe {
                library.check("ucc_collective_post", (ucc.ucc_collective_post)(request))?;
                team.complete("a collective", || request.read_volatile())?;
                if kept.is_none() {
                    let status = (ucc.ucc_collective_finalize)(request);
                    library.check("ucc_collective_finalize", status)?;
                }
            }
        }
        Ok(())
    }

    fn progress(&self) {
        self.team.progress();
    }
}

impl Drop for Libucc<'_> {
    fn drop(&mut self) {
        for &request in &self.requests {
            // SAFETY: the request is live, and `run` has waited for it.
            unsafe { (self.team.library.functions.ucc_collective_finalize)(request) };
        }
    }
}
