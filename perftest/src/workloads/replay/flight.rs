//! One call of a trace with its buffers: filled, posted, awaited and checked.

use std::ops::Range;

use ucc::{
    Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, Blocks, Element, Gather,
    Op, Operation, RecvFrom, Reduce, ReduceScatter, ReduceScatterv, Request, Scatter, SendTo, Team,
    bf16, f16,
};

use crate::error::Result;
use crate::layout::{Content, packed_ranges};
use crate::memory::Array;
use crate::rank::Rank;
use crate::workloads::data::Data;
use crate::workloads::trace::{Call, Dtype, Kind};

/// A call that can be run again and again.
pub trait Flight {
    fn fill(&mut self, data: Data) -> Result;
    fn post(&mut self, team: &Team) -> Result;
    fn wait(&mut self) -> Result;
    fn check(&mut self, data: Data, what: &dyn Fn() -> String) -> Result;
}

/// What each part of a buffer holds.
type Pieces = Vec<(Range<usize>, Content)>;

/// A descriptor's input and output. A broadcast has only one of them on each rank.
type Sides<O, T> = fn(&mut O) -> [Option<&mut Array<T>>; 2];

struct Typed<O: Send + 'static, T: Element> {
    /// It is in the request while the call runs.
    operation: Option<O>,
    request: Option<Request<O>>,
    sides: Sides<O, T>,
    pieces: [Pieces; 2],
}

const AT_REST: &str = "the schedule waits for each call once, after posting it";

impl<O: Operation + Send + 'static, T: Element> Flight for Typed<O, T> {
    fn fill(&mut self, data: Data) -> Result {
        let [Some(input), _] = (self.sides)(self.operation.as_mut().expect(AT_REST)) else {
            return Ok(());
        };
        self.pieces[0].iter().try_for_each(|(at, content)| data.fill(input, at.clone(), *content))
    }

    fn post(&mut self, team: &Team) -> Result {
        self.request = Some(team.post(self.operation.take().expect(AT_REST))?);
        Ok(())
    }

    fn wait(&mut self) -> Result {
        self.operation = Some(self.request.take().expect(AT_REST).wait()?);
        Ok(())
    }

    fn check(&mut self, data: Data, what: &dyn Fn() -> String) -> Result {
        let [_, Some(output)] = (self.sides)(self.operation.as_mut().expect(AT_REST)) else {
            return Ok(());
        };
        let mut pieces = self.pieces[1].iter();
        pieces.try_for_each(|(at, content)| data.check(output, at.clone(), *content, what))
    }
}

fn flight<O: Operation + Send + 'static, T: Element>(
    operation: O,
    sides: Sides<O, T>,
    pieces: [Pieces; 2],
) -> Box<dyn Flight> {
    Box::new(Typed { operation: Some(operation), request: None, sides, pieces })
}

/// Allocates the buffers of `call`, which `team` runs.
pub fn prepare(rank: &Rank, team: &Team, call: &Call) -> Result<Box<dyn Flight>> {
    let reduction = match call.dtype {
        _ if !call.kind.reduces() => return movement(rank, team, call),
        Dtype::Uint8 => reduction::<u8>,
        Dtype::Int8 => reduction::<i8>,
        Dtype::Int16 => reduction::<i16>,
        Dtype::Int32 => reduction::<i32>,
        Dtype::Int64 => reduction::<i64>,
        Dtype::Float16 => reduction::<f16>,
        Dtype::Bfloat16 => reduction::<bf16>,
        // Complex numbers add part by part.
        Dtype::Float32 | Dtype::Complex64 => reduction::<f32>,
        Dtype::Float64 | Dtype::Complex128 => reduction::<f64>,
    };
    reduction(rank, team, call)
}

/// A call's input and output, each empty unless this rank `uses` it.
fn buffers<T: Element>(rank: &Rank, call: &Call, uses: [bool; 2]) -> Result<[Array<T>; 2]> {
    let scale = call.dtype.bytes() / size_of::<T>();
    let array =
        |count: usize, is_used| Array::zeroed(rank, if is_used { count * scale } else { 0 });
    Ok([array(call.input, uses[0])?, array(call.output, uses[1])?])
}

/// The blocks of the input and the output, in elements of `T`. Without splits they are even.
fn counts<T>(team: &Team, call: &Call) -> [Vec<usize>; 2] {
    let scale = call.dtype.bytes() / size_of::<T>();
    [(&call.in_split, call.input), (&call.out_split, call.output)].map(|(split, count)| match split
        [..]
    {
        [] => vec![count / team.size() * scale; team.size()],
        _ => split.iter().map(|count| count * scale).collect(),
    })
}

fn whole<T: Element>(array: &Array<T>, content: Content) -> Pieces {
    vec![(0..array.len(), content)]
}

fn blocks(counts: &[usize], content: impl Fn(usize) -> Content) -> Pieces {
    packed_ranges(counts).zip((0..).map(content)).collect()
}

fn reduction<T: Element>(rank: &Rank, team: &Team, call: &Call) -> Result<Box<dyn Flight>> {
    let (own, root) = (team.rank(), call.peer);
    let has_result = call.kind != Kind::Reduce || own == root;
    let [src, dst] = buffers::<T>(rank, call, [true, has_result])?;
    let [in_counts, _] = counts::<T>(team, call);
    let operand = |block| Content::Operand { from: own, block };
    let pieces = match call.kind {
        Kind::Allreduce | Kind::Reduce => {
            [whole(&src, operand(0)), whole(&dst, Content::Reduced { block: 0 })]
        }
        _ => [blocks(&in_counts, operand), whole(&dst, Content::Reduced { block: own })],
    };
    Ok(match call.kind {
        Kind::Allreduce => flight(Allreduce::new(src, dst, Op::Sum), both!(src, dst), pieces),
        Kind::Reduce => flight(Reduce::new(src, dst, Op::Sum, root), both!(src, dst), pieces),
        Kind::ReduceScatter => {
            flight(ReduceScatter::new(src, dst, Op::Sum), both!(src, dst), pieces)
        }
        _ => flight(ReduceScatterv::new(src, dst, in_counts, Op::Sum), both!(src, dst), pieces),
    })
}

/// Calls that do no arithmetic move bytes, whatever their type.
fn movement(rank: &Rank, team: &Team, call: &Call) -> Result<Box<dyn Flight>> {
    let (own, peer) = (team.rank(), call.peer);
    let sends = match call.kind {
        Kind::Send => Some(true),
        Kind::Recv => Some(false),
        Kind::Bcast => Some(own == peer),
        _ => None,
    };
    let [src, dst] = buffers::<u8>(rank, call, sends.map_or([true; 2], |sends| [sends, !sends]))?;
    let [in_counts, out_counts] = counts::<u8>(team, call);
    let data = |from, block| Content::Data { from, block };
    let pieces = match call.kind {
        Kind::Alltoall | Kind::Alltoallv => {
            [blocks(&in_counts, |to| data(own, to)), blocks(&out_counts, |from| data(from, own))]
        }
        Kind::Allgather | Kind::Allgatherv | Kind::Gather => {
            [whole(&src, data(own, 0)), blocks(&out_counts, |from| data(from, 0))]
        }
        Kind::Scatter => [blocks(&in_counts, |to| data(own, to)), whole(&dst, data(peer, own))],
        _ => [whole(&src, data(own, 0)), whole(&dst, data(peer, 0))],
    };
    Ok(match call.kind {
        Kind::Allgather => flight(Allgather::new(src, dst), both!(src, dst), pieces),
        Kind::Allgatherv => {
            let operation = Allgatherv::new(src, Blocks::packed(dst, out_counts));
            flight(operation, both!(src, dst.buffer), pieces)
        }
        Kind::Alltoall => flight(Alltoall::new(src, dst), both!(src, dst), pieces),
        Kind::Alltoallv => {
            let (src, dst) = (Blocks::packed(src, in_counts), Blocks::packed(dst, out_counts));
            flight(Alltoallv::new(src, dst), both!(src.buffer, dst.buffer), pieces)
        }
        Kind::Gather => flight(Gather::new(src, dst, peer), both!(src, dst), pieces),
        Kind::Scatter => flight(Scatter::new(src, dst, peer), both!(src, dst), pieces),
        Kind::Bcast if own == peer => {
            flight(Bcast::new(src, peer), |call| [Some(&mut call.buffer), None], pieces)
        }
        Kind::Bcast => flight(Bcast::new(dst, peer), |call| [None, Some(&mut call.buffer)], pieces),
        Kind::Send => {
            flight(SendTo::new(src, peer, call.tag), |call| [Some(&mut call.buffer), None], pieces)
        }
        Kind::Recv => flight(
            RecvFrom::new(dst, peer, call.tag),
            |call| [None, Some(&mut call.buffer)],
            pieces,
        ),
        _ => flight::<_, u8>(Barrier::new(), |_| [None, None], pieces),
    })
}

/// The [`Sides`] of a descriptor that has both.
macro_rules! both {
    ($($input:ident).+, $($output:ident).+) => {
        |call| [Some(&mut call.$($input).+), Some(&mut call.$($output).+)]
    };
}
use both;
