//! Host reductions beside `memcpy` and a scalar loop. Throughput counts the output's bytes.

#![allow(missing_docs, reason = "criterion's macros write public functions")]

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ucc_core::Datatype::*;
use ucc_core::{Op, Reducer};

/// Volatile reads keep the compiler from vectorising it.
fn scalar_sum(output: &mut [f32], left: &[f32], right: &[f32]) {
    for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
        // SAFETY: references are valid for reads.
        *output = unsafe { std::ptr::read_volatile(left) + std::ptr::read_volatile(right) };
    }
}

fn reductions(criterion: &mut Criterion) {
    for (label, bytes) in [("8KiB", 8 << 10), ("128KiB", 128 << 10), ("64MiB", 64 << 20)] {
        let mut group = criterion.benchmark_group(label);
        group.throughput(Throughput::Bytes(bytes as u64));
        // These bytes are a normal number in every floating-point type.
        let [mut output, left, right] =
            [(); 3].map(|()| vec![f32::from_bits(0x3f3f_3f3f); bytes / 4]);
        group
            .bench_function("memcpy", |b| b.iter(|| black_box(&mut output).copy_from_slice(&left)));
        group.bench_function("scalar/float32/sum", |b| {
            b.iter(|| scalar_sum(black_box(&mut output), &left, &right));
        });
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
