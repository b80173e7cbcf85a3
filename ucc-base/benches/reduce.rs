//! Host reductions beside `memcpy` and a scalar loop. Throughput counts the output's bytes.

#![allow(missing_docs, reason = "criterion's macros write public functions")]

use std::hint::black_box;
use std::ops::Add;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use half::{bf16, f16};
use ucc_base::Datatype::*;
use ucc_base::{Fold, Op, Reducer, Weights};

/// Sums the vectors' bytes as `T`s. Volatile reads keep the compiler from vectorising it.
fn scalar_sum<T: Pod + Add<Output = T>>(output: &mut [u64], left: &[u64], right: &[u64]) {
    let (left, right) = (cast_slice::<_, T>(left), cast_slice::<_, T>(right));
    for ((output, left), right) in cast_slice_mut::<_, T>(output).iter_mut().zip(left).zip(right) {
        // SAFETY: references are valid for reads.
        *output = unsafe { std::ptr::read_volatile(left) + std::ptr::read_volatile(right) };
    }
}

type ScalarSum = fn(&mut [u64], &[u64], &[u64]);

const SCALAR_SUMS: [(&str, ScalarSum); 5] = [
    ("int32", scalar_sum::<i32>),
    ("float16", scalar_sum::<f16>),
    ("bfloat16", scalar_sum::<bf16>),
    ("float32", scalar_sum::<f32>),
    ("float64", scalar_sum::<f64>),
];

fn reductions(criterion: &mut Criterion) {
    for (label, bytes) in [("8KiB", 8 << 10), ("128KiB", 128 << 10), ("64MiB", 64 << 20)] {
        let mut group = criterion.benchmark_group(label);
        group.throughput(Throughput::Bytes(bytes as u64));
        // These bytes are a normal number in every floating-point type.
        let [mut output, left, right] =
            [(); 3].map(|()| vec![0x3f3f_3f3f_3f3f_3f3f_u64; bytes / 8]);
        group
            .bench_function("memcpy", |b| b.iter(|| black_box(&mut output).copy_from_slice(&left)));
        for (name, sum) in SCALAR_SUMS {
            group.bench_function(format!("scalar/{name}/sum"), |b| {
                b.iter(|| sum(black_box(&mut output), &left, &right));
            });
        }
        let types = [Int8, Int32, Int64, Float16, Bfloat16, Float32, Float64, Float32Complex];
        for datatype in types {
            for op in [Op::Sum, Op::Prod, Op::Max, Op::LogicalAnd, Op::Avg] {
                let Ok(reducer) = Reducer::new(datatype, &op) else { continue };
                let (output, left, right) = (output.as_mut_ptr(), left.as_ptr(), right.as_ptr());
                // SAFETY: the three vectors are apart, and each has `bytes`.
                let run = || unsafe {
                    reducer.combine(output.cast(), left.cast(), right.cast(), bytes).unwrap();
                    reducer.divide(output.cast(), bytes, 3);
                };
                group.bench_function(format!("{datatype}/{}", op.name()), |b| b.iter(run));
            }
        }
        let more = [left.clone(), right.clone()];
        let inputs = &[&left, &right, &more[0], &more[1]].map(|input| input.as_ptr().cast());
        let (output, weights) = (output.as_mut_ptr().cast(), Weights::new(&[1; 4], 4));
        for datatype in [Float16, Bfloat16, Float32] {
            for op in [Op::Sum, Op::Avg] {
                let reducer = Reducer::new(datatype, &op).unwrap();
                // SAFETY: the five vectors are apart, and each has `bytes`.
                let run = || unsafe { reducer.fold(&Fold { output, inputs, bytes, weights }) };
                group.bench_function(format!("{datatype}/{} of 4", op.name()), |b| b.iter(run));
            }
        }
        group.finish();
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400));
    targets = reductions
}
criterion_main!(benches);
