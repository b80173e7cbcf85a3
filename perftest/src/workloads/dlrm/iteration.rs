//! One training iteration of one rank, without the MLPs' arithmetic.

use std::ops::Range;

use ucc::{Allreduce, Alltoallv, Blocks, Element, InPlace, Op, Persistent};

use super::batch::{Bags, Inputs};
use super::embedding::{Concatenation, Embeddings};
use super::expected::Expected;
use super::model::Model;
use super::report::Samples;
use super::{Dlrm, Stopwatch};
use crate::error::{Error, Result};
use crate::memory::{self, Array};
use crate::rank::Rank;
use crate::workloads::data::{first_difference, wrong};
use crate::workloads::product;
use crate::workloads::trace::basic::Record;

type Layer = Persistent<Allreduce<InPlace, Array<f32>>>;

/// The two buffers of an alltoallv, and the counts for each rank.
struct Exchange<T: Element> {
    sent: Array<T>,
    received: Array<T>,
    send_counts: Vec<usize>,
    receive_counts: Vec<usize>,
}

impl<T: Element> Exchange<T> {
    /// Has room for these counts.
    fn new(rank: &Rank, send_counts: Vec<usize>, receive_counts: Vec<usize>) -> Result<Self> {
        let array = |counts: &[usize]| Array::zeroed(rank, counts.iter().sum());
        let (sent, received) = (array(&send_counts)?, array(&receive_counts)?);
        Ok(Self { sent, received, send_counts, receive_counts })
    }

    /// Gives the bytes received.
    fn run(&mut self, rank: &Rank) -> Result<usize> {
        let sent = Blocks::packed(&self.sent, &self.send_counts);
        let received = Blocks::packed(&mut self.received, &self.receive_counts);
        rank.world().run(Alltoallv::new(sent, received))?;
        Ok(self.receive_counts.iter().sum::<usize>() * size_of::<T>())
    }

    fn download(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.receive_counts.iter().sum()];
        self.received.download(0, &mut values)?;
        Ok(values)
    }

    fn record(&self, dtype: &'static str) -> Record {
        Record::alltoallv(dtype, &self.send_counts, &self.receive_counts)
    }
}

pub struct Trainer<'a> {
    flags: &'a Dlrm,
    model: &'a Model,
    inputs: &'a Inputs,
    rank: &'a Rank,
    /// The tables of each rank.
    owned: Vec<Range<usize>>,
    lengths: Exchange<i64>,
    indices: Exchange<i64>,
    forward: Exchange<f32>,
    backward: Exchange<f32>,
    embeddings: Embeddings,
    concatenation: Concatenation,
    /// A line for each of the rank's samples, with all tables side by side.
    features: Array<f32>,
    feature_gradients: Array<f32>,
    top: Vec<Layer>,
    bottom: Vec<Layer>,
}

impl<'a> Trainer<'a> {
    pub fn new(
        flags: &'a Dlrm,
        model: &'a Model,
        inputs: &'a Inputs,
        rank: &'a Rank,
    ) -> Result<Self> {
        let (ranks, batch) = (rank.size(), inputs.mini_batch_size);
        let owned = Vec::from_iter((0..ranks).map(|rank| model.tables_of(rank, ranks)));
        let longest =
            Vec::from_iter((0..model.tables.len()).map(|table| inputs.longest_bag(table)));
        let most = longest.iter().copied().fold(1, usize::max);
        let longest = |table: usize| longest[table];
        let (own, width) = (owned[rank.index()].clone(), model.width(0..model.tables.len()));
        product("the lookups", &[ranks, batch, width, most])?;

        // What a sample takes in each rank's tables, as the counts of an exchange with their owners.
        let to_owners = |of_table: &dyn Fn(usize) -> usize| {
            let count = |tables: &Range<usize>| batch * tables.clone().map(of_table).sum::<usize>();
            (Vec::from_iter(owned.iter().map(count)), vec![count(&own); ranks])
        };
        let (lengths, indices) = (to_owners(&|_| 1), to_owners(&longest));
        let vectors = to_owners(&|table| model.tables[table].width);
        let tables = Vec::from_iter(own.map(|table| (table, model.tables[table], longest(table))));

        let total = |(a, b): &(Vec<usize>, Vec<usize>)| a.iter().chain(b).sum::<usize>();
        let cells =
            tables.iter().map(|(_, t, longest)| (t.rows + 2 * ranks * batch * longest) * t.width);
        let layers = model.top.iter().chain(&model.bottom).copied();
        let floats = cells.chain(layers).sum::<usize>() + 5 * total(&vectors);
        let bytes = 4 * floats + 8 * 4 * (total(&lengths) + total(&indices));
        memory::ensure_room(rank, bytes, "use smaller tables or batches")?;

        let layer = |&weights: &usize| -> Result<Layer> {
            let gradients = Array::zeroed(rank, weights)?;
            Ok(rank.world().persistent(Allreduce::in_place(gradients, Op::Sum))?)
        };
        let widths = Vec::from_iter(owned.iter().map(|tables| model.width(tables.clone())));
        Ok(Self {
            flags,
            model,
            inputs,
            rank,
            owned,
            lengths: Exchange::new(rank, lengths.0, lengths.1)?,
            indices: Exchange::new(rank, indices.0, indices.1)?,
            forward: Exchange::new(rank, vectors.1.clone(), vectors.0.clone())?,
            backward: Exchange::new(rank, vectors.0, vectors.1)?,
            embeddings: Embeddings::new(rank, flags.common.seed, &tables, ranks * batch)?,
            concatenation: Concatenation::new(rank, &widths, batch)?,
            features: Array::zeroed(rank, batch * width)?,
            feature_gradients: Array::zeroed(rank, batch * width)?,
            top: model.top.iter().map(layer).collect::<Result<_>>()?,
            bottom: model.bottom.iter().map(layer).collect::<Result<_>>()?,
        })
    }

    /// Makes the iteration's data, runs and times it, and checks every result.
    pub fn iterate(&mut self, iteration: u64) -> Result<Samples> {
        let (rank, own) = (self.rank, self.rank.index());
        let (inputs, model, seed) = (self.inputs, self.model, self.flags.common.seed);
        let expected = Expected { inputs, model, seed, ranks: rank.size(), iteration };
        let bags = Vec::from_iter((0..model.tables.len()).map(|table| expected.bags(own, table)));
        for (number, layer) in self.top.iter_mut().chain(&mut self.bottom).enumerate() {
            expected.layer(number).fill_operand(&mut layer.get_mut()?.dst, own)?;
        }
        let gradients = expected.feature_gradients(own);
        rank.world().barrier()?;
        let samples = self.timed(&bags, &gradients)?;
        // The checks must not take the core of a rank that is still being timed.
        rank.world().barrier()?;
        self.check(&expected, &bags)?;
        Ok(samples)
    }

    /// The regions follow each other, in the order of [`super::report::REGIONS`].
    fn timed(&mut self, bags: &[Bags], gradients: &[f32]) -> Result<Samples> {
        let (rank, batch) = (self.rank, self.inputs.mini_batch_size);
        let line_up = || if self.flags.perf_debug { rank.world().barrier() } else { Ok(()) };
        let (mut samples, mut watch) = (Samples::default(), Stopwatch::start());
        let mut regions = samples.iter_mut();
        let mut end = |bytes: usize| {
            *regions.next().expect("there are 16 regions") = [watch.lap(), bytes as f64];
        };

        let lengths = bags.iter().flat_map(Bags::iter).map(|bag| bag.len() as i64);
        let lengths = Vec::from_iter(lengths);
        let indices = Vec::from_iter(bags.iter().flat_map(|bags| &bags.indices).copied());
        end(0);
        self.lengths.sent.upload(0, &lengths)?;
        self.indices.sent.upload(0, &indices)?;
        end(size_of_val(&lengths[..]) + size_of_val(&indices[..]));
        line_up()?;
        end(0);
        end(self.lengths.run(rank)?);

        let lengths = self.lengths.download()?;
        self.count_indices(bags, &lengths)?;
        line_up()?;
        end(0);
        end(self.indices.run(rank)?);

        self.embeddings.regroup(&lengths, &self.indices.download()?, batch)?;
        end(0);
        self.embeddings.forward(&mut self.forward.sent)?;
        line_up()?;
        end(0);
        end(self.forward.run(rank)?);
        self.concatenation.join(&self.forward.received, &mut self.features)?;
        end(0);

        self.feature_gradients.upload(0, gradients)?;
        line_up()?;
        end(size_of_val(gradients));
        end(reduce(&mut self.top)?);
        self.concatenation.split(&self.feature_gradients, &mut self.backward.sent)?;
        line_up()?;
        end(0);
        end(self.backward.run(rank)?);
        self.embeddings.backward(&mut self.backward.received)?;
        line_up()?;
        end(0);
        end(reduce(&mut self.bottom)?);
        Ok(samples)
    }

    /// Sets the counts of the exchange of indices, from the bags sent and the lengths received.
    fn count_indices(&mut self, bags: &[Bags], lengths: &[i64]) -> Result {
        let most = self.indices.received.len() as i64;
        let each = lengths.len() / self.owned.len();
        let Exchange { send_counts, receive_counts, received, .. } = &mut self.indices;
        if lengths.iter().all(|length| (0..=most).contains(length)) {
            for (peer, tables) in self.owned.iter().enumerate() {
                send_counts[peer] =
                    bags[tables.clone()].iter().map(|bags| bags.indices.len()).sum();
                receive_counts[peer] = lengths[peer * each..][..each].iter().sum::<i64>() as usize;
            }
            if receive_counts.iter().sum::<usize>() <= received.len() {
                return Ok(());
            }
        }
        Err(Error::Failed("wrong result: received lengths fit no lookup".into()))
    }

    fn check(&self, expected: &Expected, bags: &[Bags]) -> Result {
        let (own, iteration) = (self.rank.index(), expected.iteration);
        let name = |what: &str| format!("{what} of iteration {iteration} on rank {own}");
        let compare = |what, difference: Option<usize>| {
            difference.map_or(Ok(()), |index| Err(wrong(&name(what), index)))
        };
        let (tables, lookups) = (self.owned[own].clone(), self.embeddings.lookups());
        let right = expected.lookups(tables.clone());
        compare("the lengths", first_difference(&lookups.offsets[1..], &right.offsets[1..]))?;
        compare("the indices", first_difference(&lookups.indices, &right.indices))?;
        let features = first_difference(&self.features.to_host()?, &expected.features(bags));
        compare("the pooled embeddings", features)?;
        for (place, table) in tables.enumerate() {
            let (found, right) = (self.embeddings.gradient(place)?, expected.table_gradient(table));
            compare("an embedding's gradient", first_difference(&found, &right))?;
        }
        for (number, layer) in self.top.iter().chain(&self.bottom).enumerate() {
            expected.layer(number).check_sum(&layer.get()?.dst, &|| name("an MLP layer's sum"))?;
        }
        Ok(())
    }

    /// Adds the timed calls of the last iteration to a trace.
    pub fn record(&self, trace: &mut Vec<Record>) {
        let ranks = self.rank.size();
        let line_up = || self.flags.perf_debug.then(|| Record::barrier(ranks));
        let exchange =
            |trace: &mut Vec<_>, record| trace.extend(line_up().into_iter().chain([record]));
        let reduce = |trace: &mut Vec<_>, layers: &[usize]| {
            trace.extend(line_up());
            let requests = trace.len()..trace.len() + layers.len();
            let posts = layers.iter().zip(requests.clone());
            trace.extend(posts.map(|(&count, id)| Record::allreduce("float32", count, id, ranks)));
            trace.extend(requests.map(|request| Record::wait(request, ranks)));
        };
        exchange(trace, self.lengths.record("long"));
        exchange(trace, self.indices.record("long"));
        exchange(trace, self.forward.record("float32"));
        reduce(trace, &self.model.top);
        exchange(trace, self.backward.record("float32"));
        reduce(trace, &self.model.bottom);
    }
}

/// Runs the layers' allreduces, all in flight together, and gives their bytes.
fn reduce(layers: &mut [Layer]) -> Result<usize> {
    layers.iter_mut().try_for_each(Layer::start)?;
    layers.iter_mut().map(|layer| Ok(layer.wait()?.dst.len() * size_of::<f32>())).sum()
}
