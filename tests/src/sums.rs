//! Floating-point reductions whose bits depend on the order, and the bits that rank order gives.
//!
//! The reference is the manual's, in plain Rust, and shares no code with the library.

use std::ops::Range;

use ucc::Collective::{self, *};
use ucc::{Datatype, Memory, Op, Result, Team, bf16, f16, raw};

use crate::mix;

/// The real floating-point types.
pub const FLOATS: [Datatype; 4] =
    [Datatype::Float16, Datatype::Bfloat16, Datatype::Float32, Datatype::Float64];

/// A prime, so that no block or vector register meets the same elements each time.
const PERIOD: usize = 251;

/// Runs a call on a source and a destination, wherever it puts them, and returns its algorithm.
pub type Runner<'a> = &'a dyn Fn(raw::Call, [&mut [u8]; 2]) -> Result<&'static str>;

/// Runs a call on host memory.
pub fn on_host(team: &Team, mut call: raw::Call, sides: [&mut [u8]; 2]) -> Result<&'static str> {
    [call.src.base, call.dst.base] = sides.map(<[u8]>::as_mut_ptr);
    // SAFETY: the sides are as long as the call says, and outlive the wait.
    let mut request = unsafe { team.raw().init(&call) }?;
    request.post()?;
    request.wait().map(|()| request.route().algorithm)
}

fn encode(datatype: Datatype, value: f64) -> Vec<u8> {
    let bits = match datatype {
        Datatype::Float16 => f16::from_f32(value as f32).to_bits().into(),
        Datatype::Bfloat16 => bf16::from_f32(value as f32).to_bits().into(),
        Datatype::Float32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes()[..datatype.bytes()].to_vec()
}

fn decode(datatype: Datatype, bytes: &[u8]) -> f64 {
    match datatype {
        Datatype::Float16 => f16::from_le_bytes([bytes[0], bytes[1]]).into(),
        Datatype::Bfloat16 => bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
        Datatype::Float32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

/// The greatest number of a type, and the least above zero.
fn extremes(datatype: Datatype) -> (f64, f64) {
    match datatype {
        Datatype::Float16 => (f16::MAX.into(), f16::from_bits(1).into()),
        Datatype::Bfloat16 => (bf16::MAX.into(), bf16::from_bits(1).into()),
        Datatype::Float32 => (f32::MAX.into(), f32::from_bits(1).into()),
        _ => (f64::MAX, f64::from_bits(1)),
    }
}

/// Mostly numbers whose sums round. Some elements are huge, subnormal, zero or not finite.
fn input(datatype: Datatype, rank: usize, index: usize) -> f64 {
    let bits = mix(&[rank as u64, index as u64]);
    let (unit, (greatest, least)) = (bits as i64 as f64 / 2f64.powi(63), extremes(datatype));
    let value = match index % 16 {
        0 => {
            greatest * (0.8 + unit / 5.0).copysign(if index.is_multiple_of(3) { unit } else { 1.0 })
        }
        1 => least * (unit * 20.0).round(),
        2 => 0.0f64.copysign(unit - 0.6),
        3 if bits.is_multiple_of(8) => [f64::INFINITY, f64::NEG_INFINITY, -f64::NAN][index % 3],
        _ => unit * 4f64.powi((bits % 7) as i32 - 3),
    };
    decode(datatype, &encode(datatype, value))
}

fn in_rank_order(datatype: Datatype, op: &Op, terms: &[f64]) -> Vec<u8> {
    // One operation in `f64`, rounded to `f32`, gives what the operation in `f32` does.
    let wide = |value: f64| if datatype.bytes() == 8 { value } else { (value as f32).into() };
    let fold = |scale: f64, step: &dyn Fn(f64, f64) -> f64| {
        terms.iter().map(|term| wide(term * scale)).reduce(step).unwrap()
    };
    let (sum, ranks) = (|scale| fold(scale, &|a, b| wide(a + b)), terms.len() as f64);
    let scale = 0.5f64.powi(32);
    let result = match op {
        _ if terms.iter().any(|term| term.is_nan()) => f64::NAN,
        Op::Sum => sum(1.0),
        Op::Avg if sum(1.0).is_finite() => sum(1.0) / ranks,
        Op::Avg => sum(scale) / (ranks * scale),
        Op::Prod => fold(1.0, &|a, b| decode(datatype, &encode(datatype, a * b))),
        Op::Max => fold(1.0, &|a, b| if b > a { b } else { a }),
        _ => fold(1.0, &|a, b| if b < a { b } else { a }),
    };
    let nan = u64::MAX >> (65 - 8 * datatype.bytes());
    if result.is_nan() {
        nan.to_le_bytes()[..datatype.bytes()].into()
    } else {
        encode(datatype, result)
    }
}

/// An endless vector on each rank, and its reduction. Calls take any stretch of it.
pub struct Sums<'a> {
    team: &'a Team,
    datatype: Datatype,
    op: Op,
    /// One period of this rank's elements, and of the results.
    input: Vec<u8>,
    expected: Vec<u8>,
}

/// The form of one call.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// One of the four that reduce.
    pub collective: Collective,
    /// About how many elements each rank gives.
    pub count: usize,
    /// Picks the first element, the root, and which ranks are in place.
    pub variant: usize,
}

impl Stretch {
    /// Each collective with each count, in variants from `seed` on.
    pub fn all(counts: &[usize], seed: usize) -> impl Iterator<Item = Self> {
        let collectives = [Allreduce, Reduce, ReduceScatter, ReduceScatterv];
        let pairs = collectives.into_iter().flat_map(|it| counts.iter().map(move |&n| (it, n)));
        pairs.zip(seed..).map(|((collective, count), variant)| Self { collective, count, variant })
    }
}

impl<'a> Sums<'a> {
    /// For a sum, average, product, maximum or minimum of one of the [`FLOATS`].
    pub fn new(team: &'a Team, datatype: Datatype, op: Op) -> Self {
        let column = |index| Vec::from_iter((0..team.size()).map(|it| input(datatype, it, index)));
        let own = (0..PERIOD).flat_map(|it| encode(datatype, input(datatype, team.rank(), it)));
        let expected = (0..PERIOD).flat_map(|it| in_rank_order(datatype, &op, &column(it)));
        let (input, expected) = (own.collect(), expected.collect());
        Self { team, datatype, op, input, expected }
    }

    /// Checks a call bit for bit, and returns its algorithm.
    pub fn check(&self, stretch: Stretch, run: Runner) -> Result<&'static str> {
        let (algorithm, result, expected) = self.run(stretch, run)?;
        if result != expected {
            let at = result.iter().zip(&expected).position(|(got, wanted)| got != wanted);
            panic!("{} {:?}, {stretch:?} by {algorithm}: byte {at:?}", self.datatype, self.op);
        }
        Ok(algorithm)
    }

    /// Checks an average that may take any order, and returns its algorithm. It is finite where
    /// the reference is, and off by no more than rounding at each rank explains.
    pub fn check_roughly(&self, stretch: Stretch, run: Runner) -> Result<&'static str> {
        let (algorithm, result, expected) = self.run(stretch, run)?;
        let (datatype, size) = (self.datatype, self.datatype.bytes());
        let epsilon = match datatype {
            Datatype::Float16 => f16::EPSILON.into(),
            Datatype::Bfloat16 => bf16::EPSILON.into(),
            Datatype::Float32 => f32::EPSILON.into(),
            _ => f64::EPSILON,
        };
        let pairs = result.chunks(size).zip(expected.chunks(size));
        for (index, (got, wanted)) in self.part(stretch).zip(pairs).take(2 * PERIOD) {
            let terms = (0..self.team.size()).map(|rank| input(datatype, rank, index % PERIOD));
            let step = terms.map(f64::abs).fold(0.0, f64::max) * epsilon + extremes(datatype).1;
            let (value, exact) = (decode(datatype, got), decode(datatype, wanted));
            let is_close =
                exact.is_finite() && (value - exact).abs() <= step * self.team.size() as f64;
            assert!(got == wanted || is_close, "{datatype} by {algorithm}: {value} for {exact}");
        }
        Ok(algorithm)
    }

    /// The elements of each rank's block, or of the one vector.
    fn counts(&self, Stretch { collective, count, variant }: Stretch) -> Vec<usize> {
        let (size, block) = (self.team.size(), count.div_ceil(self.team.size()));
        match collective {
            ReduceScatter => vec![block; size],
            ReduceScatterv => Vec::from_iter((0..size).map(|rank| block * ((rank + variant) % 3))),
            _ => vec![count],
        }
    }

    /// The elements of the endless vector that this rank gets.
    fn part(&self, stretch: Stretch) -> Range<usize> {
        let (counts, rank, first) = (self.counts(stretch), self.team.rank(), stretch.variant);
        let (before, own) = match stretch.collective {
            Reduce if rank != stretch.variant % self.team.size() => (0, 0),
            Allreduce | Reduce => (0, counts[0]),
            _ => (counts[..rank].iter().sum(), counts[rank]),
        };
        first + before..first + before + own
    }

    /// Returns the algorithm, this rank's result, and the reference.
    fn run(&self, stretch: Stretch, run: Runner) -> Result<(&'static str, Vec<u8>, Vec<u8>)> {
        let Stretch { collective, variant, .. } = stretch;
        let (counts, part, size) =
            (self.counts(stretch), self.part(stretch), self.datatype.bytes());
        let cut = |period: &[u8], first: usize, count: usize| {
            period.repeat(count / PERIOD + 2)[first % PERIOD * size..][..count * size].to_vec()
        };
        let (total, root) = (counts.iter().sum(), variant % self.team.size());
        let in_place = match collective {
            Allreduce => variant % 2 == 1,
            Reduce => variant % 2 == 1 && self.team.rank() == root,
            _ => (variant + self.team.rank()) % 2 == 1,
        };
        let mut src = cut(&self.input, variant, total);
        let mut dst = if in_place { src.clone() } else { vec![0xa5; part.len() * size] };
        let side = |bytes: &[u8]| {
            let base = std::ptr::null_mut();
            raw::Buffer::new(base, bytes.len() / size, self.datatype, Memory::Unknown)
        };
        let mut call = raw::Call::new(collective, side(&src), side(&dst));
        (call.op, call.root, call.in_place) = (self.op.clone(), root, in_place);
        if collective == ReduceScatterv {
            let counts = raw::Counts::Usize(&counts);
            call.dst =
                call.dst.with_elements(raw::Elements::Blocks { counts, displacements: None });
        }
        let algorithm = run(call, [&mut src, &mut dst])?;
        let start = if in_place { (part.start - variant) * size } else { 0 };
        let result = dst[start..][..part.len() * size].to_vec();
        Ok((algorithm, result, cut(&self.expected, part.start, part.len())))
    }
}
