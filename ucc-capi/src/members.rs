//! Who belongs to a new team: from its parameters, or from a vote in its parent.

use std::sync::Arc;

use ucc::raw::{self, Buffer, Call, MAX_TEAM_SIZE};
use ucc::{Collective, Datatype, Memory, Result};

use crate::abi::*;
use crate::status::{invalid, required};

/// The context ranks of a team without an OOB, if its parameters list them.
///
/// # Safety
/// The C contract.
pub unsafe fn listed(params: *const ucc_team_params_t) -> Result<Option<Vec<usize>>> {
    // SAFETY: the caller's contract.
    unsafe {
        if (*params).mask & UCC_TEAM_PARAM_FIELD_EP_MAP != 0 {
            return mapped(&raw const (*params).ep_map).map(Some);
        }
        let size = given!(params.team_size, UCC_TEAM_PARAM_FIELD_TEAM_SIZE);
        match (given!(params.ep_list, UCC_TEAM_PARAM_FIELD_EP_LIST), size) {
            (Some(list), Some(size)) => {
                let list = required(list, "ep_list")?;
                tabulate(size, |rank| list.add(rank as usize).read()).map(Some)
            }
            (Some(_), None) => Err(invalid("ep_list needs team_size")),
            (None, size) => size.map(|size| tabulate(size, |rank| rank)).transpose(),
        }
    }
}

/// # Safety
/// The C contract.
unsafe fn mapped(map: *const ucc_ep_map_t) -> Result<Vec<usize>> {
    // SAFETY: the caller's contract; the type says which member of the union is set.
    unsafe {
        let size = (*map).ep_num;
        match (*map).r#type {
            UCC_EP_MAP_FULL => tabulate(size, |rank| rank),
            UCC_EP_MAP_STRIDED => {
                let ucc_ep_map_strided { start, stride } = (*map).rule.strided;
                tabulate(size, |rank| start.wrapping_add(rank.wrapping_mul(stride as u64)))
            }
            UCC_EP_MAP_ARRAY => {
                let array = required((*map).rule.array.map, "ep_map.array.map")?;
                match (*map).rule.array.elem_size {
                    4 => {
                        tabulate(size, |rank| array.cast::<u32>().add(rank as usize).read().into())
                    }
                    8 => tabulate(size, |rank| array.cast::<u64>().add(rank as usize).read()),
                    other => Err(invalid(format!("ep_map.array.elem_size is {other}, not 4 or 8"))),
                }
            }
            UCC_EP_MAP_CB => {
                let function = (*map).rule.cb.cb.ok_or_else(|| invalid("ep_map.cb.cb is NULL"))?;
                tabulate(size, |rank| function(rank, (*map).rule.cb.cb_ctx))
            }
            other => Err(invalid(format!("{other} is no type of ep_map"))),
        }
    }
}

fn tabulate(size: u64, context_rank: impl Fn(u64) -> u64) -> Result<Vec<usize>> {
    if !(1..=MAX_TEAM_SIZE as u64).contains(&size) {
        return Err(invalid(format!("a team has 1 to {MAX_TEAM_SIZE} ranks, not {size}")));
    }
    Ok((0..size).map(|rank| context_rank(rank) as usize).collect())
}

/// An allgather in which each rank of a team says whether it joins a new one.
pub struct Vote {
    parent: Arc<raw::Team>,
    request: Option<raw::Request>,
    /// For each rank, whether it joins, and its endpoint.
    ballots: Vec<[u64; 2]>,
}

impl Vote {
    pub fn start(parent: Arc<raw::Team>, joins: bool, endpoint: u64) -> Result<Self> {
        let mut ballots = vec![[joins.into(), endpoint]; parent.size()];
        let (base, count) = (ballots.as_mut_ptr().cast(), 2 * ballots.len());
        let all = Buffer::new(base, count, Datatype::Uint64, Memory::Host);
        let mut call = Call::new(Collective::Allgather, Buffer::NONE, all);
        call.in_place = true;
        // SAFETY: the ballots are read only after the request ends, and outlive it: see `drop`.
        let mut request = unsafe { parent.init(&call) }?;
        request.post()?;
        Ok(Self { parent, request: Some(request), ballots })
    }

    /// Makes progress once, and says whether all ballots are in.
    pub fn is_over(&mut self) -> Result<bool> {
        self.request.as_mut().map_or(Ok(true), raw::Request::test)
    }

    /// The team of those that join, ordered by endpoint, if this rank is among them.
    pub fn team(&self) -> Result<Option<raw::Team>> {
        let joins = |&rank: &usize| self.ballots[rank][0] != 0;
        let mut ranks: Vec<usize> = (0..self.ballots.len()).filter(joins).collect();
        ranks.sort_by_key(|&rank| self.ballots[rank][1]);
        if ranks.contains(&self.parent.rank()) { self.parent.subset(&ranks) } else { Ok(None) }
    }
}

impl Drop for Vote {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            request.detach(Box::new(std::mem::take(&mut self.ballots)));
        }
    }
}
