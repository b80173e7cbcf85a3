//! The library's collectives, sends and receives.

use clap::Args;
use serde::Serialize;
use ucc::cuda::{Graph, Stream};
use ucc::raw::RawStream;
use ucc::raw::{self, Buffer, Call, Counts, Direction, Elements, Transfer};
use ucc::{Collective, Memory};

use super::{Contender, Route};
use crate::error::Result;
use crate::layout::{Calls, Layout, Operation, Pattern, Piece, Side};

/// How calls are started.
#[derive(Args, Clone, Copy, Debug, Default, Serialize)]
#[command(about = None, long_about = None)]
pub struct Posting {
    /// Use persistent requests
    #[arg(short = 'p')]
    pub persistent: bool,

    /// Post each call on a CUDA stream (UCC's triggered post)
    #[arg(short = 'T')]
    #[arg(default_value_ifs = [("legacy_stream", "true", "true"), ("graph", "true", "true")])]
    pub stream_ordered: bool,

    /// As -T, on the legacy default stream, which is PyTorch's
    #[arg(long)]
    pub legacy_stream: bool,

    /// As -T, with each call captured in a CUDA graph and replayed
    #[arg(long, conflicts_with = "legacy_stream")]
    pub graph: bool,
}

/// What one request does.
enum Step<'a> {
    Collective(Call<'a>),
    Transfers(Vec<Transfer>),
}

impl Step<'_> {
    /// # Safety
    /// As for [`raw::Team::init`].
    unsafe fn init(&self, team: &raw::Team) -> ucc::Result<raw::Request> {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Collective(call) => team.init(call),
                Self::Transfers(transfers) => team.init_transfers(transfers, None),
            }
        }
    }
}

/// Calls the library.
pub struct Library<'a> {
    team: &'a raw::Team,
    /// Those of each root's call, one call after another.
    steps: Vec<Step<'a>>,
    steps_per_call: usize,
    /// As many again, if they are persistent.
    requests: Vec<raw::Request>,
    /// And again, if they are captured.
    graphs: Vec<Graph>,
    /// Where calls go, if they are stream-ordered.
    target: Option<RawStream>,
    /// That stream, unless it is the legacy one.
    stream: Option<Stream>,
    /// The requests on it that are not persistent.
    queued: Vec<raw::Request>,
}

impl<'a> Library<'a> {
    /// Prepares the calls, which are not local.
    ///
    /// # Safety
    /// The source and the destination hold the layouts and outlive the value.
    /// Nothing else uses them while it runs.
    pub unsafe fn new(given: Calls<'a>, team: &'a ucc::Team, posting: Posting) -> Result<Self> {
        let steps = match given.case.operation {
            Operation::Transfers(pattern) => transfers(given, pattern),
            _ => given.layouts.iter().map(|it| Step::Collective(describe(given, it))).collect(),
        };
        let steps_per_call = steps.len() / given.layouts.len();
        let (team, gpu) = (team.raw(), given.rank.gpu.as_ref());
        let persistent = steps.iter().filter(|_| posting.persistent);
        // SAFETY: the caller's contract, and `run` awaits each request that it posts.
        let requests =
            persistent.map(|step| unsafe { step.init(team) }).collect::<Result<_, _>>()?;
        let has_own_stream = posting.stream_ordered && !posting.legacy_stream;
        let stream = gpu.filter(|_| has_own_stream).map(Stream::urgent).transpose()?;
        let target =
            stream.as_ref().map(Stream::raw).or(posting.legacy_stream.then_some(RawStream(0)));
        let mut graphs = Vec::new();
        if let Some(stream) = stream.as_ref().filter(|_| posting.graph) {
            for step in &steps {
                // SAFETY: the caller's contract, and `run` awaits each replay.
                let mut request = unsafe { step.init(team) }?;
                // SAFETY: as above.
                graphs.push(stream.capture(|| unsafe { request.post_on(stream.raw()) })?);
            }
        }
        Ok(Self {
            team,
            steps,
            steps_per_call,
            requests,
            graphs,
            target,
            stream,
            queued: Vec::new(),
        })
    }

    /// Launches all graphs, and only then waits.
    fn replay(&self, mut steps: impl Iterator<Item = usize>) -> ucc::Result<()> {
        let stream = self.stream.as_ref().expect("graphs were captured on it");
        // SAFETY: the contract of `new`, and the stream is awaited.
        let launched = steps.try_for_each(|index| unsafe { self.graphs[index].launch(stream) });
        // A replay has no request that could fail.
        launched.and(stream.synchronize()).and(self.team.failure().map_or(Ok(()), Err))
    }

    /// Puts all calls on the stream, and only then waits.
    fn run_on_stream(
        &mut self,
        stream: RawStream,
        mut steps: impl Iterator<Item = usize>,
    ) -> ucc::Result<()> {
        let posted = steps.try_for_each(|index| {
            if self.requests.is_empty() {
                // SAFETY: the contract of `new`, and the request is awaited below.
                self.queued.push(unsafe { self.steps[index].init(self.team) }?);
            }
            let request = self.requests.get_mut(index).or(self.queued.last_mut());
            let request = request.expect("there is one or the other");
            // SAFETY: the stream is ours, and keeps the calls apart.
            unsafe { request.post_on(stream) }
        });
        let running = self.requests.iter().chain(&self.queued);
        let ended = running.map(raw::Request::wait).fold(posted, ucc::Result::and);
        self.queued.clear();
        ended
    }
}

impl Contender for Library<'_> {
    fn run(&mut self, roots: &[usize]) -> Result {
        let each = self.steps_per_call;
        let steps = roots.iter().flat_map(move |root| root * each..(root + 1) * each);
        if !self.graphs.is_empty() {
            return Ok(self.replay(steps)?);
        }
        if let Some(stream) = self.target {
            return Ok(self.run_on_stream(stream, steps)?);
        }
        for index in steps {
            match (self.requests.get_mut(index), &self.steps[index]) {
                (Some(request), _) => request.post().and_then(|()| request.wait())?,
                // SAFETY: the contract of `new`.
                (_, Step::Collective(call)) => unsafe { self.team.run(call) }?,
                // SAFETY: as above.
                (_, Step::Transfers(all)) => unsafe { self.team.run_transfers(all, None) }?,
            }
        }
        Ok(())
    }

    fn route(&mut self) -> Result<Route> {
        // Only a call that has run knows what it had to stage.
        // SAFETY: the contract of `new`, and the request is awaited.
        let mut request = unsafe { self.steps[0].init(self.team) }?;
        match self.target {
            // SAFETY: the stream is ours, and idle.
            Some(stream) => unsafe { request.post_on(stream) }?,
            None => request.post()?,
        }
        request.wait()?;
        let route = request.route();
        Ok(Route {
            transport: Some(route.transports.join("+")).filter(|names| !names.is_empty()),
            algorithm: Some(route.algorithm),
            flow: route.flow.map(|flow| flow.to_string()),
            staged: route.staging != ucc::Staging::default(),
            through_host: route.staging.through_host,
            mpi_version: None,
        })
    }
}

/// The steps of one call. Both ranks of a pair have the same message in the same step.
fn transfers<'a>(calls: Calls, pattern: Pattern) -> Vec<Step<'a>> {
    let Calls { rank, case, layouts, addresses } = calls;
    let ([to, from], width) = (pattern.peers(rank.index(), rank.size()), case.datatype.bytes());
    let memory = if rank.gpu.is_some() { Memory::Device } else { Memory::Host };
    let group = |direction, peer, pieces: &[Piece]| {
        let transfer = |Piece { side, elements, .. }: &Piece| {
            let data = addresses[*side as usize].wrapping_add(elements.start * width);
            Transfer::new(direction, peer, 0, data, elements.len() * width, memory)
        };
        let empty = Transfer::new(direction, peer, 0, addresses[0], 0, memory);
        if pieces.is_empty() { vec![empty] } else { pieces.iter().map(transfer).collect() }
    };
    let sends = group(Direction::Send, to, &layouts[0].inputs);
    let receives = group(Direction::Recv, from, &layouts[0].outputs);
    let groups = match pattern {
        Pattern::Ring => vec![[receives, sends].concat()],
        _ if rank.index() < to => vec![sends, receives],
        _ => vec![receives, sends],
    };
    groups.into_iter().map(Step::Transfers).collect()
}

fn describe<'a>(Calls { rank, case, addresses, .. }: Calls, layout: &'a Layout) -> Call<'a> {
    use Collective::{Allgatherv, Alltoallv, Gatherv, ReduceScatterv, Scatterv};

    let collective =
        case.operation.collective().expect("local operations have their own contender");
    let memory = if rank.gpu.is_some() { Memory::Device } else { Memory::Host };
    let buffer = |side: Side| {
        Buffer::new(addresses[side as usize], layout.extent(side), case.datatype, memory)
    };
    let (mut src, mut dst) = (buffer(Side::Src), buffer(Side::Dst));
    if collective == Collective::Bcast {
        dst = buffer(layout.bcast_side());
    }
    let blocks = |counts| Elements::Blocks { counts: Counts::Usize(counts), displacements: None };
    if matches!(collective, Alltoallv | Scatterv) {
        src.elements = blocks(&layout.sent);
    }
    if matches!(collective, Allgatherv | Alltoallv | Gatherv | ReduceScatterv) {
        dst.elements = blocks(&layout.received);
    }
    let mut call = Call::new(collective, src, dst);
    (call.op, call.root, call.in_place) = (case.op.clone(), layout.root, case.in_place);
    call
}
