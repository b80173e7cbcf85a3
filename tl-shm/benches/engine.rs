//! What the engine costs: an alltoall of 8-byte blocks between two cores, beside the same exchange
//! written by hand, and what changing counts and a new team add. Run it with `cargo bench -p ucc-tl-shm`.

#[path = "../tests/common/mod.rs"]
mod common;

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use criterion::Criterion;
use ucc_core::config::Config;
use ucc_core::{Buffer, Call, Collective, Counts, Datatype, Elements, Memory, Team};

const SLOTS: usize = 16;

#[repr(align(128))]
struct Slot {
    number: AtomicU64,
    payload: AtomicU64,
}

/// An exchange keeps its ranks within a step of each other, so these rings need no credits.
static RINGS: [[Slot; SLOTS]; 2] =
    [const { [const { Slot { number: AtomicU64::new(0), payload: AtomicU64::new(0) } }; SLOTS] };
        2];

#[derive(Clone, Copy, Debug)]
enum Way {
    HandWritten,
    /// One request, posted and awaited again and again.
    Persistent,
    /// Validation, selection and a new request in every call.
    Blocking,
    /// A blocking alltoallv.
    SteadyCounts,
    /// The same, with other counts in every call.
    ChangingCounts,
    /// Making a team, one barrier on it, and dropping it.
    NewTeam,
}

const WAYS: [Way; 6] = {
    use Way::*;
    [HandWritten, Persistent, Blocking, SteadyCounts, ChangingCounts, NewTeam]
};

struct Rank {
    team: Team,
    exchanges: u64,
}

impl Rank {
    fn new(rank: usize, board: &common::Board, core: usize) -> Self {
        // SAFETY: the set is initialised, and of the size given.
        unsafe {
            let mut cores: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(core, &mut cores);
            libc::sched_setaffinity(0, size_of_val(&cores), &cores);
        }
        Self { team: common::join(rank, board, Config::default()), exchanges: 0 }
    }

    fn time(&mut self, way: Way, calls: u64) -> Duration {
        let (mut src, mut dst) = ([1 + self.team.rank() as u64; 2], [0u64; 2]);
        let buffer = |data: &mut [u64; 2]| {
            Buffer::new(data.as_mut_ptr().cast(), 2, Datatype::Uint64, Memory::Host)
        };
        let call = Call::new(Collective::Alltoall, buffer(&mut src), buffer(&mut dst));
        // SAFETY: both arrays outlive the request, which is awaited after each post.
        let mut request = unsafe { self.team.init(&call) }.unwrap();
        request.post().and_then(|()| request.wait()).unwrap();
        dst.fill(0);
        let start = Instant::now();
        for number in 0..calls as usize {
            match way {
                Way::HandWritten => self.exchange(black_box(&src), black_box(&mut dst)),
                Way::Persistent => request.post().and_then(|()| request.wait()).unwrap(),
                // SAFETY: both arrays outlive the call.
                Way::Blocking => unsafe { self.team.run(black_box(&call)) }.unwrap(),
                Way::SteadyCounts => self.alltoallv(8, &mut src, &mut dst),
                Way::ChangingCounts => {
                    self.alltoallv(8 - (calls as usize - 1 - number) % 4, &mut src, &mut dst)
                }
                Way::NewTeam => {
                    let barrier = Call::new(Collective::Barrier, Buffer::NONE, Buffer::NONE);
                    // SAFETY: the call has no buffers.
                    unsafe { self.team.subset(&[1, 0]).unwrap().unwrap().run(&barrier) }.unwrap();
                }
            }
        }
        let elapsed = start.elapsed();
        assert!(matches!(way, Way::NewTeam) || *black_box(&dst) == [1, 2]);
        elapsed
    }

    fn alltoallv(&self, bytes: usize, src: &mut [u64; 2], dst: &mut [u64; 2]) {
        let counts = [bytes; 2];
        let elements = Elements::Blocks {
            counts: Counts::Usize(&counts),
            displacements: Some(Counts::Usize(&[0, 8])),
        };
        let blocks = |data: &mut [u64; 2]| {
            Buffer::new(data.as_mut_ptr().cast(), 0, Datatype::Uint8, Memory::Host)
                .with_elements(elements)
        };
        // SAFETY: the blocks lie in the arrays, which outlive the call.
        unsafe { self.team.run(&Call::new(Collective::Alltoallv, blocks(src), blocks(dst))) }
            .unwrap();
    }

    fn exchange(&mut self, src: &[u64; 2], dst: &mut [u64; 2]) {
        let (me, peer) = (self.team.rank(), 1 - self.team.rank());
        self.exchanges += 1;
        let index = self.exchanges as usize % SLOTS;
        RINGS[me][index].payload.store(src[peer], Relaxed);
        RINGS[me][index].number.store(self.exchanges, Release);
        dst[me] = src[me];
        while RINGS[peer][index].number.load(Acquire) != self.exchanges {}
        dst[peer] = RINGS[peer][index].payload.load(Relaxed);
    }
}

fn allowed_cores() -> Vec<usize> {
    // SAFETY: the set is initialised, and of the size given.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&cores), &mut cores);
        (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &cores)).collect()
    }
}

/// Criterion times one way after another, and the distance between two cores can change meanwhile.
fn compare_by_turns(mut time: impl FnMut(Way, u64) -> Duration) {
    const TURNS: usize = 301;
    const CALLS: u64 = 2000;
    let mut nanoseconds = |way| time(way, CALLS).as_secs_f64() * 1e9 / CALLS as f64;
    let turns: Vec<[f64; WAYS.len()]> = (0..TURNS).map(|_| WAYS.map(&mut nanoseconds)).collect();
    let median = |figure: &dyn Fn(&[f64; WAYS.len()]) -> f64| {
        let mut figures: Vec<f64> = turns.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[TURNS / 2]
    };
    for (index, way) in WAYS.iter().enumerate() {
        let (each, extra) = (median(&|turn| turn[index]), median(&|turn| turn[index] - turn[0]));
        println!("by turns, {way:?}: {each:.0} ns a call, {extra:+.0} ns over hand-written");
    }
}

fn main() {
    let [first, second, ..] = allowed_cores()[..] else { panic!("this benchmark needs two cores") };
    let board = common::board(2);
    let (orders, inbox) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rank = Rank::new(1, &board, second);
            for (way, calls) in inbox {
                rank.time(way, calls);
            }
        });
        let mut rank = Rank::new(0, &board, first);
        let mut time = move |way, calls| {
            orders.send((way, calls)).unwrap();
            rank.time(way, calls)
        };
        let mut criterion = Criterion::default().configure_from_args();
        for way in WAYS {
            let name = format!("two cores/{way:?}");
            criterion
                .bench_function(&name, |bencher| bencher.iter_custom(|calls| time(way, calls)));
        }
        compare_by_turns(time);
    });
}
