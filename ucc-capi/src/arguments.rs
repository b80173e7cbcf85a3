//! Turns `ucc_coll_args_t` into a request, reading only the fields that this rank uses.

use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use ucc::internals::Bindings;
use ucc::raw::{self, Buffer, Call, Counts, Direction, Elements, Transfer};
use ucc::{Collective, Collective::*, Memory, Result};

use crate::abi::*;
use crate::datatype::{datatype, reduction};
use crate::policy::Policy;
use crate::request_cache::ArgsKey;
use crate::status::{invalid, required, unsupported};

/// The tag of an active set that has none: one past those that a client can give.
const NO_TAG: u32 = 1 << ucc_coll_id_t::BITS;

type Side = Option<*const ucc_coll_side_t>;

/// A client's arguments. The `unsafe` blocks here all rest on the contract of [`Self::new`].
#[derive(Clone, Copy)]
pub struct Arguments {
    args: *const ucc_coll_args_t,
    mask: u64,
    flags: u64,
    has_signed_displacements: bool,
}

impl Arguments {
    /// # Safety
    /// `args` is not null, and keeps the C contract while the result lives. Its buffers stay valid
    /// while a request that is made from it runs.
    #[inline(always)]
    pub unsafe fn new(args: *const ucc_coll_args_t, has_signed_displacements: bool) -> Self {
        // SAFETY: the caller's contract.
        let (mask, flags) =
            unsafe { ((*args).mask, given!(args.flags, UCC_COLL_ARGS_FIELD_FLAGS)) };
        Self { args, mask, flags: flags.unwrap_or(0), has_signed_displacements }
    }

    #[inline(always)]
    pub fn callback(&self) -> ucc_coll_callback_t {
        let Self { args, .. } = *self;
        // SAFETY: see the type.
        let callback = unsafe { given!(args.cb, UCC_COLL_ARGS_FIELD_CB) };
        callback.unwrap_or(ucc_coll_callback_t { cb: None, data: std::ptr::null_mut() })
    }

    #[inline(always)]
    pub fn request(&self, team: &raw::Team, policy: &Policy) -> Result<raw::Request> {
        if self.mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET != 0 {
            return self.active_set(team);
        }
        let in_place = self.has(UCC_COLL_ARGS_FLAG_IN_PLACE);
        if let Some(left) = self.collective().ok().filter(|&it| policy.leaves_to_mpi(it, in_place))
        {
            // It takes no place in the team's order, since some ranks may never bring it here.
            return Err(unsupported(format!(
                "this {left} is served only with UCC_MPI_SERVE_ALL=y"
            )));
        }
        let mut call = Call::new(Barrier, Buffer::NONE, Buffer::NONE);
        self.describe_or_skip(&mut call, team, policy)?;
        if self.has_signed_displacements && call.collective.is_vector() {
            // SAFETY: see the type.
            return unsafe { init_with_signed_displacements(team, &call) };
        }
        // SAFETY: see the type.
        unsafe { team.init(&call) }
    }

    /// Whether it is an alltoallv whose destination displacements lie in the peers' buffers.
    #[inline(always)]
    pub fn is_one_sided(&self, policy: &Policy) -> bool {
        policy.has_one_sided_alltoallv
            && self.may_be_one_sided()
            && matches!(self.collective(), Ok(Alltoallv))
            && !self.has(UCC_COLL_ARGS_FLAG_IN_PLACE)
    }

    /// Fills `call`. One that is refused keeps its place in the team's order.
    #[inline(always)]
    pub fn describe_or_skip(
        &self,
        call: &mut Call,
        team: &raw::Team,
        policy: &Policy,
    ) -> Result<()> {
        (call.tag, call.is_from_mpi) = (self.tag(), policy.serves_mpi);
        self.describe(call, team).inspect_err(|_| team.skip_call(self.tag()))
    }

    #[inline(always)]
    fn describe(&self, call: &mut Call, team: &raw::Team) -> Result<()> {
        let args = self.args;
        let collective = self.collective()?;
        call.collective = collective;
        call.in_place = self.has(UCC_COLL_ARGS_FLAG_IN_PLACE);
        call.is_blocking = self.has(UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY);
        call.timeout = self.timeout()?;
        if collective.has_root() {
            // SAFETY: see the type.
            call.root = unsafe { (*args).root } as usize;
        }
        let (src, dst) = self.sides(collective, call.root, team);
        if let Some(src) = src {
            match collective {
                Alltoallv | Scatterv => self.blocks(src, team.size(), true, &mut call.src)?,
                _ => self.flat(src, &mut call.src)?,
            }
        }
        if let Some(dst) = dst {
            match collective {
                Allgatherv | Alltoallv | Gatherv | ReduceScatterv => {
                    self.blocks(dst, team.size(), collective != ReduceScatterv, &mut call.dst)?
                }
                _ => self.flat(dst, &mut call.dst)?,
            }
        }
        if let (true, Some(side)) = (collective.reduces(), dst.or(src)) {
            // SAFETY: see the type.
            call.op = unsafe {
                let is_vector = collective == ReduceScatterv;
                let handle =
                    if is_vector { (*side).info_v.datatype } else { (*side).info.datatype };
                reduction(handle, || (*args).op)?
            };
        }
        Ok(())
    }

    /// What this rank uses as the call's source and destination.
    #[inline(always)]
    fn sides(&self, collective: Collective, root: usize, team: &raw::Team) -> (Side, Side) {
        let (is_root, is_apart) = (root == team.rank(), !self.has(UCC_COLL_ARGS_FLAG_IN_PLACE));
        // SAFETY: see the type.
        let (src, dst) = unsafe { (&raw const (*self.args).src, &raw const (*self.args).dst) };
        match collective {
            Barrier | Fanin | Fanout => (None, None),
            // It is refused next, and which side it would use is anyone's guess.
            _ if root >= team.size() => (None, None),
            Bcast => (None, Some(src)),
            Gather | Gatherv | Reduce if !is_root => (Some(src), None),
            Scatter | Scatterv if !is_root => (None, Some(dst)),
            Scatter | Scatterv => (Some(src), is_apart.then_some(dst)),
            _ => (is_apart.then_some(src), Some(dst)),
        }
    }

    /// Splits a plain host call into what a cached request must share with it, and the rest.
    #[inline(always)]
    pub fn for_cache(&self, team: &raw::Team) -> Option<(ArgsKey, Bindings)> {
        const OWN_MATCHING: u64 = UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
        if self.mask & OWN_MATCHING != 0 || self.has(UCC_COLL_ARGS_FLAG_TIMEOUT) {
            return None;
        }
        // SAFETY: see the type.
        match unsafe { (*self.args).coll_type } {
            UCC_COLL_TYPE_ALLGATHER => self.split(Allgather, team),
            UCC_COLL_TYPE_ALLREDUCE => self.split(Allreduce, team),
            UCC_COLL_TYPE_ALLTOALL => self.split(Alltoall, team),
            UCC_COLL_TYPE_ALLTOALLV
                if !self.has_signed_displacements && !self.may_be_one_sided() =>
            {
                self.split(Alltoallv, team)
            }
            UCC_COLL_TYPE_BARRIER => self.split(Barrier, team),
            UCC_COLL_TYPE_BCAST => self.split(Bcast, team),
            UCC_COLL_TYPE_GATHER => self.split(Gather, team),
            UCC_COLL_TYPE_REDUCE => self.split(Reduce, team),
            UCC_COLL_TYPE_REDUCE_SCATTER => self.split(ReduceScatter, team),
            UCC_COLL_TYPE_SCATTER => self.split(Scatter, team),
            _ => None,
        }
    }

    /// Inlined once for each collective, which settles most of its questions.
    #[inline(always)]
    fn split(&self, collective: Collective, team: &raw::Team) -> Option<(ArgsKey, Bindings)> {
        // SAFETY: see the type.
        let root = if collective.has_root() { unsafe { (*self.args).root } } else { 0 };
        let (src, dst) = self.sides(collective, root as usize, team);
        let (src_side, dst_side) = (self.plain(src, collective)?, self.plain(dst, collective)?);
        let has_op = collective.reduces() && dst.or(src).is_some();
        // SAFETY: see the type; a predefined datatype has no reduction of its own.
        let op = if has_op { u64::from(unsafe { (*self.args).op }) } else { 0 };
        let kinds = collective as u64 | src_side.datatype << 8 | dst_side.datatype << 16 | op << 32;
        let bases = [src_side.buffer.cast(), dst_side.buffer.cast()];
        let memory = [src_side, dst_side].map(|side| match side.mem_type {
            UCC_MEMORY_TYPE_HOST => Memory::Host,
            _ => Memory::Unknown,
        });
        Some((
            [kinds, self.flags, root, src_side.count, dst_side.count],
            Bindings { bases, memory },
        ))
    }

    /// A side of a predefined datatype that is not declared to be on a device. Blocks count as 0.
    #[inline(always)]
    fn plain(&self, side: Side, collective: Collective) -> Option<ucc_coll_buffer_info_t> {
        let (buffer, count, datatype, mem_type) = match side {
            None => (std::ptr::null_mut(), 0, 0, UCC_MEMORY_TYPE_HOST),
            // SAFETY: see the type; the call uses this side.
            Some(side) if collective.is_vector() => unsafe {
                ((*side).info_v.buffer, 0, (*side).info_v.datatype, (*side).info_v.mem_type)
            },
            // SAFETY: as above.
            Some(side) => return Some(unsafe { (*side).info }).filter(is_plain),
        };
        Some(ucc_coll_buffer_info_t { buffer, count, datatype, mem_type }).filter(is_plain)
    }

    /// The blocks of an alltoallv that is not in place.
    #[inline(always)]
    pub fn alltoallv_blocks<'a>(&self, ranks: usize) -> Option<[Elements<'a>; 2]> {
        // SAFETY: see the type.
        let (src, dst) = unsafe { (&raw const (*self.args).src, &raw const (*self.args).dst) };
        Some([self.numbers(src, ranks, true).ok()?, self.numbers(dst, ranks, true).ok()?])
    }

    /// Whether UCC's one-sided algorithms take the call.
    #[inline(always)]
    fn may_be_one_sided(&self) -> bool {
        let has_flags = self.mask & UCC_COLL_ARGS_FIELD_FLAGS != 0;
        self.mask & UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER != 0
            && (!has_flags || self.has(UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS))
    }

    #[inline(always)]
    fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn collective(&self) -> Result<Collective> {
        // SAFETY: see the type.
        let bit = unsafe { (*self.args).coll_type };
        // `ALL` is in the order of the bits.
        let known =
            Collective::ALL.get(bit.trailing_zeros() as usize).filter(|_| bit.is_power_of_two());
        known.copied().ok_or_else(|| invalid(format!("{bit:#x} is no collective")))
    }

    #[inline(always)]
    fn tag(&self) -> Option<u16> {
        let Self { args, .. } = *self;
        // SAFETY: see the type.
        unsafe { given!(args.tag, UCC_COLL_ARGS_FIELD_TAG) }
    }

    #[inline(always)]
    fn timeout(&self) -> Result<Option<Duration>> {
        if !self.has(UCC_COLL_ARGS_FLAG_TIMEOUT) {
            return Ok(None);
        }
        // SAFETY: see the type.
        match unsafe { (*self.args).timeout } {
            seconds @ 0.0.. => {
                Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(invalid(format!("a timeout cannot be {seconds} seconds"))),
        }
    }

    /// Fills `buffer` field by field: copying a freshly written one stalls the CPU.
    #[inline(always)]
    fn flat(&self, side: *const ucc_coll_side_t, buffer: &mut Buffer) -> Result<()> {
        // SAFETY: see the type; the call uses this side.
        unsafe {
            let info = &raw const (*side).info;
            buffer.base = (*info).buffer.cast();
            buffer.datatype = datatype((*info).datatype)?;
            buffer.memory = memory((*info).mem_type)?;
            buffer.elements = Elements::Count((*info).count as usize);
        }
        Ok(())
    }

    #[inline(always)]
    fn blocks(
        &self,
        side: *const ucc_coll_side_t,
        ranks: usize,
        is_displaced: bool,
        buffer: &mut Buffer,
    ) -> Result<()> {
        buffer.elements = self.numbers(side, ranks, is_displaced)?;
        // SAFETY: see the type; the call uses this side.
        unsafe {
            let info = &raw const (*side).info_v;
            buffer.base = (*info).buffer.cast();
            buffer.datatype = datatype((*info).datatype)?;
            buffer.memory = memory((*info).mem_type)?;
        }
        Ok(())
    }

    /// The counts and displacements of a side that has blocks.
    #[inline(always)]
    fn numbers<'a>(
        &self,
        side: *const ucc_coll_side_t,
        ranks: usize,
        is_displaced: bool,
    ) -> Result<Elements<'a>> {
        // SAFETY: see the type; the call uses this side.
        let counts = required(unsafe { (*side).info_v.counts }, "counts")?;
        let counts = self.array(counts, ranks, UCC_COLL_ARGS_FLAG_COUNT_64BIT);
        if !is_displaced {
            return Ok(Elements::Blocks { counts, displacements: None });
        }
        // SAFETY: as above.
        let starts = required(unsafe { (*side).info_v.displacements }, "displacements")?;
        let starts = self.array(starts, ranks, UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
        Ok(Elements::Blocks { counts, displacements: Some(starts) })
    }

    #[inline(always)]
    fn array<'a>(&self, first: NonNull<u64>, ranks: usize, wide_flag: u64) -> Counts<'a> {
        // SAFETY: see the type; the flag gives the width, and there is one number for each rank.
        unsafe {
            match self.has(wide_flag) {
                true => Counts::U64(slice::from_raw_parts(first.as_ptr(), ranks)),
                false => Counts::U32(slice::from_raw_parts(first.as_ptr().cast(), ranks)),
            }
        }
    }

    /// A bcast among some ranks: the root sends to each of the others.
    #[inline(never)]
    fn active_set(&self, team: &raw::Team) -> Result<raw::Request> {
        let collective = self.collective()?;
        if collective != Bcast {
            return Err(unsupported(format!("only bcast takes an active set, not {collective}")));
        }
        let args = self.args;
        // SAFETY: see the type.
        let (set, root, side, count) = unsafe {
            (
                (*args).active_set,
                (*args).root as usize,
                &raw const (*args).src,
                (*args).src.info.count,
            )
        };
        let members = members_of(set, team.size())?;
        for (who, rank) in [("this rank", team.rank()), ("the root", root)] {
            if !members.clone().any(|member| member == rank) {
                return Err(invalid(format!("{who}, {rank}, is not in the active set")));
            }
        }
        let mut buffer = Buffer::NONE;
        self.flat(side, &mut buffer)?;
        let Buffer { base: data, datatype, memory, .. } = buffer;
        let bytes = (count as usize).checked_mul(datatype.bytes());
        let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes
            .ok_or_else(|| invalid(format!("{count} elements of {datatype} exceed any memory")))?;
        let (tag, timeout) = (self.tag().map_or(NO_TAG, u32::from), self.timeout()?);
        let transfer = |direction, peer| Transfer::new(direction, peer, tag, data, bytes, memory);
        // SAFETY: see the type.
        let init = |transfers: &[Transfer]| unsafe { team.init_transfers(transfers, timeout) };
        let mut sends =
            members.filter(|&peer| peer != root).map(|peer| transfer(Direction::Send, peer));
        match set.size {
            _ if team.rank() != root => init(&[transfer(Direction::Recv, root)]),
            ..=2 => init(sends.next().as_slice()),
            _ => init(&sends.collect::<Vec<_>>()),
        }
    }
}

#[inline(always)]
fn is_plain(side: &ucc_coll_buffer_info_t) -> bool {
    side.datatype <= u8::MAX.into()
        && matches!(side.mem_type, UCC_MEMORY_TYPE_HOST | UCC_MEMORY_TYPE_UNKNOWN)
}

#[inline(always)]
fn memory(kind: ucc_memory_type_t) -> Result<Memory> {
    match kind {
        UCC_MEMORY_TYPE_HOST => Ok(Memory::Host),
        UCC_MEMORY_TYPE_UNKNOWN => Ok(Memory::Unknown),
        UCC_MEMORY_TYPE_CUDA | UCC_MEMORY_TYPE_CUDA_MANAGED => Ok(Memory::Device),
        UCC_MEMORY_TYPE_ROCM | UCC_MEMORY_TYPE_ROCM_MANAGED => {
            Err(unsupported("ROCm memory is not supported"))
        }
        _ => Err(invalid(format!("{kind} is no memory type"))),
    }
}

/// The ranks of an active set, once they are known to be distinct and in the team.
fn members_of(set: ucc_active_set_t, ranks: usize) -> Result<impl Iterator<Item = usize> + Clone> {
    let ucc_active_set_t { start, stride, size } = set;
    let member = move |index: u64| i128::from(start) + i128::from(index) * i128::from(stride);
    let is_in_team = |index| (0..ranks as i128).contains(&member(index));
    let has_size = (1..=ranks as u64).contains(&size) && (stride != 0 || size == 1);
    if !(has_size && is_in_team(0) && is_in_team(size - 1)) {
        return Err(invalid(format!(
            "the active set with start {start}, stride {stride} and size {size} does not name \
             distinct ranks of a team of {ranks}"
        )));
    }
    Ok((0..size).map(move |index| member(index) as usize))
}

/// MPI allows negative displacements, which Open MPI passes as UCC's unsigned 32-bit ones.
///
/// # Safety
/// As for [`raw::Team::init`].
#[inline(never)]
unsafe fn init_with_signed_displacements(team: &raw::Team, call: &Call) -> Result<raw::Request> {
    let widened = [&call.src, &call.dst].map(|side| match side.elements {
        Elements::Blocks { displacements: Some(Counts::U32(numbers)), .. }
            if numbers.iter().any(|number| number.cast_signed() < 0) =>
        {
            Some(numbers.iter().map(|number| number.cast_signed() as u64).collect::<Vec<_>>())
        }
        _ => None,
    });
    let mut call = call.clone();
    for (side, wide) in [&mut call.src, &mut call.dst].into_iter().zip(&widened) {
        if let (Elements::Blocks { displacements, .. }, Some(wide)) = (&mut side.elements, wide) {
            *displacements = Some(Counts::U64(wide));
        }
    }
    // SAFETY: the caller's contract.
    unsafe { team.init(&call) }
}
