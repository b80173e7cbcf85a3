//! UCC's one-sided alltoallv, in which each sender says where its blocks land.
//!
//! Ranks never write each other's memory here. So an alltoall first tells the receivers, and sends
//! and receives follow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ucc::raw::{self, Buffer, Call, Counts, Direction, Elements, Transfer};
use ucc::{Collective, Datatype, Memory, Result, Team};

use crate::status::invalid;

/// The tags from here on are no client's.
const FIRST_TAG: u32 = 1 << 31;

/// What a sender tells a receiver of its block.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Notice {
    offset: usize,
    bytes: usize,
    tag: usize,
}

pub struct OneSided {
    team: Arc<Team>,
    sends: Vec<Transfer>,
    dst: (*mut u8, Memory),
    timeout: Option<Duration>,
    /// The alltoall's source and destination.
    _told: Vec<Notice>,
    heard: Vec<Notice>,
    /// The sends and receives of the latest run.
    transfers: Option<raw::Request>,
}

impl OneSided {
    /// Also makes the request of the alltoall, which may run only while the result lives.
    pub fn new(team: &Arc<Team>, call: &Call) -> Result<(Box<Self>, raw::Request)> {
        // Runs of different requests may get to their sends in any order.
        static TAGS: AtomicU32 = AtomicU32::new(0);
        let (tag, Call { src, dst, .. }) = (TAGS.fetch_add(1, Relaxed) | FIRST_TAG, call);
        let (mut sends, mut told) = (Vec::new(), Vec::new());
        for peer in 0..team.size() {
            let ([count, start], [_, place]) = (block(src, peer), block(dst, peer));
            let bytes =
                count.checked_mul(src.datatype.bytes()).filter(|&it| it <= isize::MAX as usize);
            let Some(bytes) = bytes else {
                team.raw().skip_call(call.tag);
                return Err(invalid(format!(
                    "{count} elements of {} exceed any memory",
                    src.datatype
                )));
            };
            let first = src.base.wrapping_add(start.wrapping_mul(src.datatype.bytes()));
            sends.push(Transfer::new(Direction::Send, peer, tag, first, bytes, src.memory));
            let offset = place.wrapping_mul(dst.datatype.bytes());
            told.push(Notice { offset, bytes, tag: tag as usize });
        }
        let mut heard = told.clone();
        let [from, to] = [&mut told, &mut heard].map(|notices| {
            let bytes = size_of_val(&notices[..]);
            Buffer::new(notices.as_mut_ptr().cast(), bytes, Datatype::Uint8, Memory::Host)
        });
        let mut alltoall = Call::new(Collective::Alltoall, from, to);
        (alltoall.tag, alltoall.timeout) = (call.tag, call.timeout);
        // SAFETY: the result holds both lists, and reads `heard` only between runs.
        let request = unsafe { team.raw().init(&alltoall) }?;
        let (team, dst, timeout) = (Arc::clone(team), (dst.base, dst.memory), call.timeout);
        let this = Self { team, sends, dst, timeout, _told: told, heard, transfers: None };
        Ok((Box::new(this), request))
    }

    /// Makes the request that moves the blocks.
    ///
    /// # Safety
    /// The alltoall has just succeeded. The call's buffers are valid while the result runs, the
    /// destination wherever the peers have said.
    pub unsafe fn transfers(&mut self) -> Result<&raw::Request> {
        let (base, memory) = self.dst;
        let receive = |(peer, &Notice { offset, bytes, tag }): (usize, &Notice)| {
            Transfer::new(
                Direction::Recv,
                peer,
                tag as u32,
                base.wrapping_add(offset),
                bytes,
                memory,
            )
        };
        let all = self.heard.iter().enumerate().map(receive).chain(self.sends.iter().copied());
        let all = Vec::from_iter(all.filter(|transfer| transfer.bytes > 0));
        // SAFETY: the caller's contract.
        let request = unsafe { self.team.raw().init_transfers(&all, self.timeout) };
        // The peers have passed the call's only check, and would wait for this rank.
        let request = request.inspect_err(|error| self.team.abort(&error.to_string()))?;
        Ok(self.transfers.insert(request))
    }
}

/// A block's count and displacement.
fn block(side: &Buffer, rank: usize) -> [usize; 2] {
    let Elements::Blocks { counts, displacements: Some(starts) } = side.elements else {
        unreachable!("both sides of an alltoallv have displacements")
    };
    [counts, starts].map(|numbers| match numbers {
        Counts::U32(numbers) => numbers[rank] as usize,
        Counts::U64(numbers) => numbers[rank] as usize,
        _ => unreachable!("UCC has these two widths"),
    })
}
