//! The team handle.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use ucc::bootstrap::ThreadOob;
use ucc::{Error, Oob, Result, raw};

use super::context::{self, Context};
use crate::abi::*;
use crate::library::note_sync_type;
use crate::members::{self, SetUp};
use crate::oob::ClientOob;
use crate::status::{behind, guard, invalid, required, unsupported};

pub struct Team {
    state: State,
    pub context: &'static Context,
    /// The numbers 0 to size - 1, once a client has asked for them.
    endpoints: OnceLock<Vec<u64>>,
}

enum State {
    Ready(Arc<ucc::Team>),
    Pending(SetUp),
    /// This rank helped to make the team, but is not in it.
    Excluded,
    Failed(Error),
}

impl Team {
    #[inline(always)]
    pub fn ready(&self) -> Result<&Arc<ucc::Team>> {
        match &self.state {
            State::Ready(team) => Ok(team),
            other => Err(other.why_unusable()),
        }
    }

    /// Lets go of everything that belongs to the team's context.
    ///
    /// # Safety
    /// The team is live, and nothing else uses it.
    pub unsafe fn orphan(mut team: NonNull<Self>) {
        // SAFETY: the caller's contract.
        unsafe { team.as_mut() }.state = State::Failed(context::destroyed());
    }

    fn register(context: &'static Context, state: State) -> ucc_team_h {
        let team = Box::new(Self { state, context, endpoints: OnceLock::new() });
        let team = NonNull::from(Box::leak(team));
        context.teams.lock().push(team);
        team.as_ptr().cast()
    }
}

impl State {
    fn of(team: Option<ucc::Team>) -> Self {
        team.map_or(Self::Excluded, |team| Self::Ready(Arc::new(team)))
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        match self {
            Self::Failed(error) => error.clone(),
            Self::Excluded => invalid("this rank is not included in the team"),
            _ => invalid("the team is not ready: call ucc_team_create_test until it gives UCC_OK"),
        }
    }

    /// # Safety
    /// The C contract.
    unsafe fn start(context: &raw::Context, params: *const ucc_team_params_t) -> Result<Self> {
        // SAFETY: the caller's contract.
        let (oob, id, endpoint, range, sync_type) = unsafe {
            (
                given!(params.oob, UCC_TEAM_PARAM_FIELD_OOB).map(|oob| ClientOob::new(oob)),
                given!(params.id, UCC_TEAM_PARAM_FIELD_ID),
                given!(params.ep, UCC_TEAM_PARAM_FIELD_EP),
                given!(params.ep_range, UCC_TEAM_PARAM_FIELD_EP_RANGE),
                given!(params.sync_type, UCC_TEAM_PARAM_FIELD_SYNC_TYPE),
            )
        };
        note_sync_type(sync_type);
        let is_contiguous = range == Some(UCC_COLLECTIVE_EP_RANGE_CONTIG);
        // A root is named by its endpoint, which the core takes for its rank.
        let check_endpoint = |rank: usize| match endpoint.filter(|&ep| ep != rank as u64) {
            Some(ep) if is_contiguous => {
                Err(invalid(format!("ep is {ep}, but this is the team's rank {rank}")))
            }
            Some(ep) => {
                Err(unsupported(format!("ep is {ep}, but can only be the team's rank, {rank}")))
            }
            None => Ok(()),
        };
        if let Some(oob) = oob.transpose()? {
            // SAFETY: the caller's contract.
            unsafe { members::size(params, Some(oob.size() as u64)) }?;
            // Otherwise oob_ep is the endpoint, as in UCC.
            if is_contiguous {
                check_endpoint(oob.rank())?;
            }
            let mut pending = context.start_team(Box::new(oob));
            return Ok(Self::Pending(Box::new(move || {
                pending.poll().map_ok(|it| Some(it.into()))
            })));
        }
        let position = context.position();
        let (me, world) = position.unwrap_or((0, 1));
        // SAFETY: the caller's contract.
        let ranks = unsafe { members::listed(params, world) }?;
        // A refusal after the team is made would leave this rank one team ahead of its peers.
        ranks.iter().position(|&rank| rank == me).map_or(Ok(()), check_endpoint)?;
        let team = if position.is_none() && ranks.len() == 1 {
            context.start_team(Box::new(ThreadOob::group(1).remove(0))).wait()?
        } else {
            context.team(&ranks, id.unwrap_or(u64::MAX))?
        };
        Ok(Self::of(Some(team.into())))
    }
}

/// Starts to make a team on one context; num_contexts must be 1. Without an OOB in params, it
/// sends no message, and teams that have the same members and id match in the order of making.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_create_post(
    contexts: *mut ucc_context_h,
    num_contexts: u32,
    params: *const ucc_team_params_t,
    team: *mut ucc_team_h,
) -> ucc_status_t {
    guard("ucc_team_create_post", || {
        let (contexts, handle) = (required(contexts, "contexts")?, required(team, "team")?);
        required(params, "params")?;
        if num_contexts != 1 {
            let refuse = if num_contexts == 0 { invalid } else { unsupported };
            return Err(refuse(format!("a team has one context, not {num_contexts}")));
        }
        // SAFETY: the C contract.
        let context: &Context = unsafe { behind(contexts.read(), "context") }?;
        // SAFETY: the C contract.
        let state = unsafe { State::start(context.raw()?, params) }?;
        // SAFETY: the C contract.
        unsafe { handle.write(Team::register(context, state)) };
        Ok(UCC_OK)
    })
}

/// Starts to make a team of those ranks of parent that pass a non-zero included, ordered by my_ep.
/// It counts as one of the parent's collectives. Every rank gets a handle to test and destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_create_from_parent(
    my_ep: u64,
    included: u32,
    parent: ucc_team_h,
    team: *mut ucc_team_h,
) -> ucc_status_t {
    guard("ucc_team_create_from_parent", || {
        let handle = required(team, "team")?;
        // SAFETY: the C contract.
        let parent: &Team = unsafe { behind(parent, "team") }?;
        let vote = members::vote(Arc::clone(parent.ready()?), included != 0, my_ep)?;
        // SAFETY: the C contract.
        unsafe { handle.write(Team::register(parent.context, State::Pending(vote))) };
        Ok(UCC_OK)
    })
}

/// Goes on making a team, and returns UCC_INPROGRESS until that has ended. A team that failed
/// must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_create_test(team: ucc_team_h) -> ucc_status_t {
    guard("ucc_team_create_test", || {
        // SAFETY: the C contract.
        match &unsafe { behind::<Team>(team, "team") }?.state {
            State::Ready(_) | State::Excluded => return Ok(UCC_OK),
            State::Failed(error) => return Err(error.clone()),
            State::Pending(_) => {}
        }
        // SAFETY: the team is still being made, so by the C contract nothing else uses it.
        let state = unsafe { &mut (*team.cast::<Team>()).state };
        if let State::Pending(set_up) = state
            && let Poll::Ready(team) = set_up()
        {
            *state = team.map_or_else(State::Failed, State::of);
            return if let State::Failed(error) = state { Err(error.clone()) } else { Ok(UCC_OK) };
        }
        // The client spins on this, perhaps on the core that a peer needs.
        std::thread::yield_now();
        Ok(UCC_INPROGRESS)
    })
}

/// Fills the attributes that attr's mask names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_get_attr(
    team: ucc_team_h,
    attr: *mut ucc_team_attr_t,
) -> ucc_status_t {
    guard("ucc_team_get_attr", || {
        required(attr, "attr")?;
        // SAFETY: the C contract.
        let team: &Team = unsafe { behind(team, "team") }?;
        let (rank, size) = team.ready().map(|it| (it.rank() as u64, it.size() as u64))?;
        let endpoints = || team.endpoints.get_or_init(|| (0..size).collect()).as_ptr().cast_mut();
        let no_memory = ucc_mem_map_params_t { segments: std::ptr::null_mut(), n_segments: 0 };
        // SAFETY: the C contract.
        unsafe {
            fill!(attr,
                UCC_TEAM_ATTR_FIELD_POST_ORDERING => ordering = UCC_COLLECTIVE_INIT_ORDERED,
                UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS => outstanding_colls = (raw::MAX_REQUESTS - crate::request_cache::SLOTS) as u64,
                UCC_TEAM_ATTR_FIELD_EP => ep = rank,
                UCC_TEAM_ATTR_FIELD_EP_RANGE => ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
                UCC_TEAM_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
                UCC_TEAM_ATTR_FIELD_MEM_PARAMS => mem_params = no_memory,
                UCC_TEAM_ATTR_FIELD_SIZE => size = size as u32,
                UCC_TEAM_ATTR_FIELD_EPS => eps = endpoints(),
            );
        }
        Ok(UCC_OK)
    })
}

/// Frees a team at once, without waiting for other ranks; its requests stay valid. It frees the
/// team also when it returns an error, which means that the ranks disagreed in their last calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_destroy(team: ucc_team_h) -> ucc_status_t {
    const NAME: &str = "ucc_team_destroy";
    guard(NAME, || {
        let pointer = required(team, "team")?.cast::<Team>();
        // SAFETY: the C contract; `register` made the box.
        let Team { state, context, .. } = *unsafe { Box::from_raw(pointer.as_ptr()) };
        context.teams.lock().retain(|other| *other != pointer);
        let State::Ready(team) = state else { return Ok(UCC_OK) };
        context.cache.clear();
        // A failure that is known already must not make the clean-up after it fail too.
        let healthy = Arc::into_inner(team).filter(|team| team.failure().is_none());
        match healthy.map(ucc::Team::close) {
            Some(Err(error)) if error.kind() == ucc::ErrorKind::Mismatch => {
                Ok(context.fail(NAME, &error))
            }
            _ => Ok(UCC_OK),
        }
    })
}
