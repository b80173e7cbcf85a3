//! Who belongs to a new team: from its parameters, or from a vote in its parent.

use std::sync::Arc;
use std::task::Poll;

use ucc::raw::MAX_TEAM_SIZE;
use ucc::{Allgather, Request, Result, Team};

use crate::abi::*;
use crate::status::{invalid, required};

/// The size of a team, if its parameters give one. `of_oob` is that of their OOB.
///
/// # Safety
/// The C contract.
pub unsafe fn size(params: *const ucc_team_params_t, of_oob: Option<u64>) -> Result<Option<u64>> {
    // SAFETY: the caller's contract.
    let (stated, of_map) = unsafe {
        (
            given!(params.team_size, UCC_TEAM_PARAM_FIELD_TEAM_SIZE),
            map(params).map(|it| (*it).ep_num),
        )
    };
    let sizes = [("n_oob_eps", of_oob), ("ep_map.ep_num", of_map), ("team_size", stated)];
    let mut sizes = sizes.into_iter().filter_map(|(name, size)| Some((name, size?)));
    let Some((name, size)) = sizes.next() else { return Ok(None) };
    match sizes.find(|(_, other)| *other != size) {
        Some((field, other)) => Err(invalid(format!("{field} is {other}, but {name} is {size}"))),
        None => Ok(Some(size)),
    }
}

/// The context ranks of a team without an OOB. Unless its parameters list them, it has all `world`.
///
/// # Safety
/// The C contract.
pub unsafe fn listed(params: *const ucc_team_params_t, world: usize) -> Result<Vec<usize>> {
    // SAFETY: the caller's contract.
    let (size, map, list) = unsafe {
        (size(params, None)?, map(params), given!(params.ep_list, UCC_TEAM_PARAM_FIELD_EP_LIST))
    };
    match (size, map, list) {
        // SAFETY: the caller's contract.
        (Some(size), Some(map), _) => unsafe { mapped(map, size) },
        (Some(size), None, Some(list)) => {
            let list = required(list, "ep_list")?;
            // SAFETY: the caller's contract.
            tabulate(size, |rank| unsafe { list.add(rank as usize).read() })
        }
        (None, _, Some(_)) => Err(invalid("ep_list needs team_size")),
        (size, ..) => tabulate(size.unwrap_or(world as u64), |rank| rank),
    }
}

/// # Safety
/// The C contract.
unsafe fn map(params: *const ucc_team_params_t) -> Option<*const ucc_ep_map_t> {
    // SAFETY: the caller's contract.
    let (mask, map) = unsafe { ((*params).mask, &raw const (*params).ep_map) };
    (mask & UCC_TEAM_PARAM_FIELD_EP_MAP != 0).then_some(map)
}

/// # Safety
/// The C contract. The map's type says which member of its union is set.
unsafe fn mapped(map: *const ucc_ep_map_t, size: u64) -> Result<Vec<usize>> {
    // SAFETY: the caller's contract.
    match unsafe { (*map).r#type } {
        UCC_EP_MAP_FULL => tabulate(size, |rank| rank),
        UCC_EP_MAP_STRIDED => {
            // SAFETY: the caller's contract.
            let ucc_ep_map_strided { start, stride } = unsafe { (*map).rule.strided };
            tabulate(size, |rank| start.wrapping_add(rank.wrapping_mul(stride as u64)))
        }
        UCC_EP_MAP_ARRAY => {
            // SAFETY: the caller's contract.
            let ucc_ep_map_array { map, elem_size } = unsafe { (*map).rule.array };
            let array = required(map, "ep_map.array.map")?;
            let (narrow, wide) = (array.cast::<u32>(), array.cast::<u64>());
            match elem_size {
                // SAFETY: the array has a number of this size for each rank.
                4 => tabulate(size, |rank| unsafe { narrow.add(rank as usize).read() }.into()),
                // SAFETY: as above.
                8 => tabulate(size, |rank| unsafe { wide.add(rank as usize).read() }),
                other => Err(invalid(format!("ep_map.array.elem_size is {other}, not 4 or 8"))),
            }
        }
        UCC_EP_MAP_CB => {
            // SAFETY: the caller's contract.
            let ucc_ep_map_cb { cb, cb_ctx } = unsafe { (*map).rule.cb };
            let function = cb.ok_or_else(|| invalid("ep_map.cb.cb is NULL"))?;
            // SAFETY: the client gave this function and its data for this purpose.
            tabulate(size, |rank| unsafe { function(rank, cb_ctx) })
        }
        other => Err(invalid(format!("{other} is no type of ep_map"))),
    }
}

fn tabulate(size: u64, context_rank: impl Fn(u64) -> u64) -> Result<Vec<usize>> {
    if !(1..=MAX_TEAM_SIZE as u64).contains(&size) {
        return Err(invalid(format!("a team has 1 to {MAX_TEAM_SIZE} ranks, not {size}")));
    }
    Ok((0..size).map(|rank| context_rank(rank) as usize).collect())
}

/// Goes on with a team's set-up. At its end it gives the team, unless this rank is not in it.
pub type SetUp = Box<dyn FnMut() -> Poll<Result<Option<Team>>>>;

/// Starts an allgather in which each rank of `parent` says whether it joins a new team, whose ranks
/// are ordered by endpoint.
pub fn vote(parent: Arc<Team>, joins: bool, endpoint: u64) -> Result<SetUp> {
    let ballots = vec![[joins.into(), endpoint]; parent.size()];
    let mut request = Some(parent.post(Allgather::in_place(ballots))?);
    Ok(Box::new(move || {
        let Some(ended) = request.take_if(Request::test) else { return Poll::Pending };
        let ballots = ended.wait()?.dst;
        let mut ranks = Vec::from_iter((0..ballots.len()).filter(|&rank| ballots[rank][0] != 0));
        ranks.sort_by_key(|&rank| ballots[rank][1]);
        Poll::Ready(if joins { parent.subset(&ranks) } else { Ok(None) })
    }))
}
