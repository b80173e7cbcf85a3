//! The plan: what one rank does in one collective.

/// One rank's part in a collective. It holds no pointers and no vector counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Lanes run side by side, and none writes what another touches.
    pub lanes: Vec<Lane>,
    /// The size of [`Area::Scratch`].
    pub scratch_bytes: usize,
}

/// Stages that run one after another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    /// The stages, in order.
    pub stages: Vec<Stage>,
}

/// Rounds that run one after another, in one or more passes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    /// The rounds of one pass. There is at least one.
    pub rounds: Vec<Round>,
    /// How the passes differ.
    pub repeat: Repeat,
}

/// How a stage repeats, so that a larger call does not need a larger plan.
/// Scratch spans stay where they are in every pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Repeat {
    /// One pass.
    #[default]
    Once,
    /// Each pass moves the source and destination spans further along.
    Shifted {
        /// The number of passes, at least 1.
        times: usize,
        /// How far each pass is from the one before.
        bytes: usize,
    },
    /// Each pass takes the next window of every span, until the longest is used up. After the
    /// first pass a step with nothing left is skipped.
    Windowed {
        /// The size of a window, a multiple of the element size.
        bytes: usize,
    },
}

/// Independent steps: none writes what another touches.
///
/// A round may hold back its receives until all their senders have reached them, since a GPU
/// takes them as one batch. A send may last until its receiver's round has done so.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// A send is done when its span may be overwritten.
    pub sends: Vec<Message>,
    /// Receives.
    pub recvs: Vec<Message>,
    /// Copies within this rank.
    pub copies: Vec<LocalCopy>,
    /// Reductions, whose inputs may come from peers.
    pub reduces: Vec<Reduce>,
}

/// One end of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The team rank of the other end.
    pub peer: usize,
    /// The same at both ends, and unique among a plan's messages from one rank to another.
    pub tag: u32,
    /// The bytes to send, or their place on arrival.
    pub span: Span,
}

/// A copy between spans of equal length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalCopy {
    /// What is read.
    pub from: Span,
    /// What is written.
    pub to: Span,
}

/// `output = ((inputs[0] op inputs[1]) op inputs[2]) ...`. An average is divided where the
/// weights add up to the team's size.
///
/// The output may be the very span of an input, and overlaps no other. If the call's accumulation is
/// [pairwise](crate::Accumulation::Pairwise), that is the first or the second.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reduce {
    /// At least one input, each as long as the output.
    pub inputs: Vec<Input>,
    /// For each input, how many ranks' contributions it holds.
    pub weights: Vec<usize>,
    /// Where the result goes.
    pub output: Span,
}

/// An input of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Bytes of this rank.
    Local(Span),
    /// What a peer sends.
    Peer {
        /// The sender's team rank.
        peer: usize,
        /// The tag of its [`Message`].
        tag: u32,
    },
}

/// One of the three buffers of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The caller's source.
    Src,
    /// The caller's destination.
    Dst,
    /// Memory that the engine lends for the call.
    Scratch,
}

/// Where a span begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// A byte offset.
    At(usize),
    /// The displacement of this block in the call.
    Block(usize),
}

/// How long a span is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// A number of bytes.
    Bytes(usize),
    /// The length of this block of the source or destination in the call.
    Block(Area, usize),
}

/// An operand of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The buffer.
    pub area: Area,
    /// Where it begins.
    pub start: Start,
    /// How long it is.
    pub length: Length,
}

/// A range of bytes in one area.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The distance from the area's base. It wraps, since a base may be null and a displacement
    /// an address.
    pub offset: usize,
    /// The length.
    pub bytes: usize,
}

/// The blocks of one vector call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// The source's blocks: one for each rank, or a single one.
    pub src: Vec<Extent>,
    /// The destination's blocks: one for each rank, or a single one.
    pub dst: Vec<Extent>,
}

impl BlockTable {
    /// A block of the source or the destination.
    #[inline]
    pub fn block(&self, area: Area, index: usize) -> Extent {
        let blocks = if area == Area::Src { &self.src } else { &self.dst };
        blocks[if blocks.len() == 1 { 0 } else { index }]
    }
}

impl Span {
    /// The span's length in this call, before any window is taken.
    #[inline]
    pub fn whole_bytes(&self, blocks: &BlockTable) -> usize {
        match self.length {
            Length::Bytes(bytes) => bytes,
            Length::Block(area, index) => blocks.block(area, index).bytes,
        }
    }

    /// The most bytes that it covers in one pass of any call, if the plan bounds that.
    pub fn longest_pass(&self, repeat: Repeat) -> Option<usize> {
        match (repeat, self.length) {
            (Repeat::Windowed { bytes: window }, Length::Bytes(bytes)) => Some(bytes.min(window)),
            (Repeat::Windowed { bytes }, _) | (_, Length::Bytes(bytes)) => Some(bytes),
            (_, Length::Block(..)) => None,
        }
    }

    /// The bytes that the span covers in one pass, or `None` if its step is skipped.
    #[inline]
    pub fn extent(&self, blocks: &BlockTable, repeat: Repeat, pass: usize) -> Option<Extent> {
        let start = match self.start {
            Start::At(offset) => offset,
            Start::Block(index) => blocks.block(self.area, index).offset,
        };
        let whole = self.whole_bytes(blocks);
        let (shift, bytes) = match repeat {
            Repeat::Once => (0, whole),
            Repeat::Shifted { bytes, .. } => (pass * bytes, whole),
            Repeat::Windowed { bytes } if pass > 0 && pass * bytes >= whole => return None,
            Repeat::Windowed { bytes } => (pass * bytes, bytes.min(whole - pass * bytes)),
        };
        let offset = if self.area == Area::Scratch { start } else { start.wrapping_add(shift) };
        Some(Extent { offset, bytes })
    }
}

impl Round {
    /// All that the round receives. A reduce's input comes with the span of its output.
    pub fn arrivals(&self) -> impl Iterator<Item = Message> {
        let reduced = self.reduces.iter().flat_map(|reduce| {
            reduce.inputs.iter().filter_map(|input| match *input {
                Input::Peer { peer, tag } => Some(Message { peer, tag, span: reduce.output }),
                Input::Local(_) => None,
            })
        });
        self.recvs.iter().copied().chain(reduced)
    }
}

impl Stage {
    /// How many passes the stage makes in this call.
    #[inline]
    pub fn passes(&self, blocks: &BlockTable) -> usize {
        match self.repeat {
            Repeat::Once => 1,
            Repeat::Shifted { times, .. } => times,
            Repeat::Windowed { bytes } => self.longest_span(blocks).div_ceil(bytes).max(1),
        }
    }

    fn longest_span(&self, blocks: &BlockTable) -> usize {
        let spans = self.rounds.iter().flat_map(|round| {
            let messages = round.sends.iter().chain(&round.recvs).map(|message| message.span);
            let copies = round.copies.iter().map(|copy| copy.to);
            messages.chain(copies).chain(round.reduces.iter().map(|reduce| reduce.output))
        });
        spans.map(|span| span.whole_bytes(blocks)).max().unwrap_or(0)
    }
}
