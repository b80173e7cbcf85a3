//! Spatially parallel convolution: each rank convolves a tile, and gets its halo from the others.

mod convolution;
mod report;

use clap::{Args, ValueEnum};
use serde::Serialize;
use ucc::halo::{HaloExchange, Rect, Tiling};

use self::convolution::{Convolution, Image, Shape, interior_and_rim};
use self::report::{Outcome, Phases, RankOutcome};
use super::compute::nothing_else;
use super::data::first_difference;
use super::{Common, Stopwatch, iterations, product};
use crate::cli::{at_least, count};
use crate::error::{Error, Result, refuse};
use crate::memory::{self, Array};
use crate::output;
use crate::rank::{MemoryKind, Rank};

/// The undivided convolution is timed at most this often.
const SEQUENTIAL_ITERATIONS: usize = 10;

#[derive(Args)]
#[command(mut_arg("np", crate::launch::np_default("one for each part")))]
pub struct Halo {
    /// The side of the square image
    #[arg(long, default_value_t = 8, value_parser = at_least::<1>)]
    image_size: usize,

    /// Images convolved together
    #[arg(long, default_value_t = 1, value_parser = at_least::<1>)]
    batch_size: usize,

    /// The halo's width h. The kernel's side is 2h + 1
    #[arg(long, default_value_t = 1, value_parser = count)]
    halo_len: usize,

    /// Iterations before the timed ones
    #[arg(long, default_value_t = 10, value_parser = iterations::<0>)]
    warmup: usize,

    /// Timed iterations
    #[arg(long, default_value_t = 100, value_parser = iterations::<1>)]
    iterations: usize,

    /// Channels of the image
    #[arg(long, default_value_t = 1, value_parser = at_least::<1>)]
    in_channels: usize,

    /// Channels of the result
    #[arg(long, default_value_t = 256, value_parser = at_least::<1>)]
    out_channels: usize,

    /// The number of tiles, one for each rank [default: the job's ranks, or 4]
    #[arg(long, value_parser = at_least::<1>)]
    num_spatial_parts: Option<usize>,

    /// How the image is cut [default: square if the ranks allow it, or else vertical]
    #[arg(long, ignore_case = true)]
    slice_method: Option<Slices>,

    /// The same as -m host
    #[arg(long = "CPU", alias = "cpu")]
    cpu: bool,

    /// Check the received halo in every iteration, as is always done
    #[arg(long)]
    enable_val_recv_tensors: bool,

    /// Check against the undivided convolution in every iteration, not only the first and last
    #[arg(long)]
    enable_val_conv: bool,

    /// Likewise, against the convolution of the tile as cut from the image with its halo
    #[arg(long)]
    enable_val_small_conv: bool,

    /// Add in a fixed order, as is always done
    #[arg(long)]
    enable_deterministic: bool,

    /// Make the kernel one cell high
    #[arg(long)]
    enable_one_h_dim_kernel: bool,

    /// Make the kernel one cell wide
    #[arg(long)]
    enable_one_w_dim_kernel: bool,

    /// Wait for the halo before computing anything, which shows the whole time of the exchange
    #[arg(long)]
    no_overlap: bool,

    /// Leave out the timing of the undivided convolution
    #[arg(long)]
    no_sequential: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Debug, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Slices {
    Square,
    Vertical,
    Horizontal,
}

impl Halo {
    pub fn run(&self) -> Result<u8> {
        let memory = self.common.memory(self.cpu.then_some(("--CPU", MemoryKind::Host)))?;
        let shape = self.shape()?;
        let parts = self.num_spatial_parts.unwrap_or(4);
        if let Some(ranks) = self.common.launch.np.or(self.num_spatial_parts) {
            self.tiling(&shape, ranks)?;
        }
        self.common.launch.run(Some(parts), memory, &|rank| self.run_rank(rank, shape))
    }

    fn shape(&self) -> Result<Shape> {
        let Self { batch_size: batch, in_channels, out_channels, image_size: side, .. } = *self;
        let flat = [self.enable_one_h_dim_kernel, self.enable_one_w_dim_kernel];
        let halo = flat.map(|is_flat| if is_flat { 0 } else { self.halo_len });
        let [rows, columns] = halo.map(|halo| halo.saturating_mul(2).saturating_add(side));
        product("the padded image", &[batch, in_channels, rows, columns])?;
        product("the result", &[batch, out_channels, side, side])?;
        let shape = Shape { batch, in_channels, out_channels, side, halo };
        product("the kernel", &[in_channels, out_channels, shape.window()[0], shape.window()[1]])?;
        Ok(shape)
    }

    fn tiling(&self, shape: &Shape, ranks: usize) -> Result<(Slices, Tiling)> {
        if let Some(parts) = self.num_spatial_parts.filter(|&parts| parts != ranks) {
            refuse!("--num-spatial-parts is {parts}, but there are {ranks} ranks: each takes one");
        }
        let side = ranks.isqrt();
        let (slices, grid) = match (self.slice_method, side * side == ranks) {
            (None | Some(Slices::Square), true) => (Slices::Square, [side, side]),
            (Some(Slices::Square), false) => refuse!(
                "square slices need 1, 4, 9, ... ranks, not {ranks}: use vertical or horizontal ones"
            ),
            (None | Some(Slices::Vertical), _) => (Slices::Vertical, [1, ranks]),
            (Some(Slices::Horizontal), _) => (Slices::Horizontal, [ranks, 1]),
        };
        let planes = shape.batch * shape.in_channels;
        Ok((slices, Tiling::new([shape.side; 2], grid, shape.halo, planes)?))
    }

    fn run_rank(&self, rank: &Rank, shape: Shape) -> Result {
        let (slices, tiling) = self.tiling(&shape, rank.size())?;
        let is_sequential = rank.is_first() && !self.no_sequential;
        let own = tiling.tile(rank.index());
        let floats = |tile: &Rect| elements(shape.input(tile)) + elements(shape.output(tile));
        let weights =
            shape.in_channels * shape.out_channels * shape.window().iter().product::<usize>();
        // The checks take two more copies of a tile.
        let need = (3 * floats(&own)).max(if is_sequential { floats(&shape.whole()) } else { 0 });
        let advice = "use a smaller image, or --no-sequential";
        memory::ensure_room(rank, (need + weights) * size_of::<f32>(), advice)?;

        let convolution = Convolution::new(rank, shape, self.common.seed)?;
        let mine = self.run_tile(rank, &tiling, &convolution)?;
        let all = rank.gather(mine)?;
        let sequential_ms = is_sequential.then(|| self.time_undivided(rank, &convolution));
        let outcome =
            Outcome::new(self, &shape, (slices, &tiling), &all, sequential_ms.transpose()?);
        self.common.print(rank, "halo", rank.is_first().then_some(&outcome))?;
        match all.iter().position(|outcome| outcome.failures != [0; 3]) {
            // Failing stops the other ranks, so only the one that prints does.
            Some(failed) if rank.is_first() => {
                Err(Error::Failed(format!("wrong result: a validation failed on rank {failed}")))
            }
            _ => Ok(()),
        }
    }

    fn run_tile(
        &self,
        rank: &Rank,
        tiling: &Tiling,
        convolution: &Convolution,
    ) -> Result<RankOutcome> {
        let mut tile = Tile::new(rank, tiling.tile(rank.index()), convolution)?;
        let mut exchange = HaloExchange::new(rank.world(), tiling, rank.gpu.as_ref())?;
        let mut outcome =
            RankOutcome { halo_bytes: exchange.received_bytes(), ..Default::default() };
        let rounds = self.warmup + self.iterations;
        let bar = output::progress_bar(rank, rounds).with_message("halo");
        for round in 0..rounds {
            let image = Image::new(convolution.shape, self.common.seed, round);
            tile.input.upload(0, &image.cut(&tile.place, false))?;
            rank.world().barrier()?;
            let phases = tile.step(&mut exchange, !self.no_overlap)?;
            if round >= self.warmup {
                outcome.milliseconds.add(&phases, 1e-3 / self.iterations as f64);
            }
            // The checks must not take the core of a rank that is still being timed.
            rank.world().barrier()?;
            let is_end = round == 0 || round + 1 == rounds;
            let wanted = [self.enable_val_conv, self.enable_val_small_conv].map(|on| on || is_end);
            let passed = tile.validate(rank, &image, wanted)?;
            for (failures, passed) in outcome.failures.iter_mut().zip(passed) {
                *failures += usize::from(!passed);
            }
            bar.inc(1);
        }
        Ok(outcome)
    }

    /// The mean milliseconds of the whole image on one rank, while the others rest.
    fn time_undivided(&self, rank: &Rank, convolution: &Convolution) -> Result<f64> {
        let shape = convolution.shape;
        let mut whole = Tile::new(rank, shape.whole(), convolution)?;
        whole.input.upload(0, &Image::new(shape, self.common.seed, 0).cut(&whole.place, true))?;
        let iterations = self.iterations.min(SEQUENTIAL_ITERATIONS);
        let bar = output::progress_bar(rank, iterations).with_message("undivided");
        whole.convolve_all()?;
        let mut watch = Stopwatch::start();
        bar.wrap_iter(0..iterations).try_for_each(|_| whole.convolve_all())?;
        Ok(watch.lap() / 1e3 / iterations as f64)
    }
}

fn elements(sizes: [usize; 4]) -> usize {
    sizes.iter().product()
}

/// A part of the image with its halo, and the result for it.
struct Tile<'a> {
    place: Rect,
    convolution: &'a Convolution,
    input: Array<f32>,
    output: Array<f32>,
}

impl<'a> Tile<'a> {
    fn new(rank: &Rank, place: Rect, convolution: &'a Convolution) -> Result<Self> {
        let input = Array::zeroed(rank, elements(convolution.shape.input(&place)))?;
        let output = Array::zeroed(rank, elements(convolution.shape.output(&place)))?;
        Ok(Self { place, convolution, input, output })
    }

    /// One iteration, and its microseconds.
    fn step(&mut self, exchange: &mut HaloExchange<f32>, overlaps: bool) -> Result<Phases> {
        let Self { place, convolution, input, output } = self;
        let (interior, rim) = interior_and_rim(&convolution.shape, place);
        let (mut phases, mut watch) = (Phases::default(), Stopwatch::start());
        exchange.pack(input)?;
        phases.pack = watch.lap();
        exchange.start()?;
        if !overlaps {
            exchange.wait()?;
        }
        phases.exchange = watch.lap();
        convolution.apply(place, &[interior], (input, output), &mut || Ok(!exchange.test()?))?;
        phases.interior = watch.lap();
        exchange.wait()?;
        phases.exchange += watch.lap();
        exchange.unpack(input)?;
        phases.unpack = watch.lap();
        convolution.apply(place, &rim, (input, output), &mut nothing_else)?;
        phases.rim = watch.lap();
        Ok(phases)
    }

    fn convolve_all(&mut self) -> Result {
        let all = Rect { rows: 0..self.place.rows.len(), columns: 0..self.place.columns.len() };
        let arrays = (&self.input, &mut self.output);
        self.convolution.apply(&self.place, &[all], arrays, &mut nothing_else)
    }

    /// Whether the halo is right, and whether the result passes those of the two convolution
    /// checks that are `wanted`. Every sum is made in one order, so results must be equal.
    fn validate(&self, rank: &Rank, image: &Image, wanted: [bool; 2]) -> Result<[bool; 3]> {
        let expected = image.cut(&self.place, true);
        let mut passed =
            [first_difference(&self.input.to_host()?, &expected).is_none(), true, true];
        if wanted[0] {
            let output = self.output.to_host()?;
            passed[1] = self.convolution.agrees_with_undivided(image, &self.place, &output);
        }
        if wanted[1] {
            let mut small = Tile::new(rank, self.place.clone(), self.convolution)?;
            small.input.upload(0, &expected)?;
            small.convolve_all()?;
            passed[2] = small.output.to_host()? == self.output.to_host()?;
        }
        Ok(passed)
    }
}
