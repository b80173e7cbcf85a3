//! Finding the driver, and living beside a program that uses it too.

use std::ptr::null_mut;

use cudarc::driver::sys;
use ucc::cuda::{DeviceBuffer, Gpu, Stream};
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Version, count};
use ucc_tests::Ranks;

use crate::rig::{Post, Rig, alltoall, succeed};
use crate::{GpuRanks, ranks};

#[test]
fn stand_in_a_stub_for_linking_does_not_hide_the_driver() {
    let stubs = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-stubs");
    if !Ranks::is_rank() {
        std::fs::create_dir_all(&stubs).unwrap();
        let mut compile = std::process::Command::new(std::env::var("CXX").unwrap_or("c++".into()));
        compile.args(["-shared", "-xc++", "/dev/null", "-o"]).arg(stubs.join("libcuda.so"));
        assert!(compile.status().unwrap().success());
    }
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let path = format!("{}:{}:{inherited}", stubs.display(), Version::V13_0.folder().display());
    Ranks::new(1).env("LD_LIBRARY_PATH", path).run(|_| Gpu::open(0).map(drop));
}

/// cudarc releases it with its last `CudaContext`.
#[test]
fn the_program_may_release_the_primary_context_between_calls() {
    ranks(1).run(|context| {
        for _ in 0..2 {
            let (mut primary, mut data, mut result) = (null_mut(), 0, [0_u8; 8]);
            // SAFETY: the two halves of the allocation are used only while the context is retained.
            unsafe {
                succeed(sys::cuInit(0));
                succeed(sys::cuDevicePrimaryCtxRetain(&mut primary, 0));
                succeed(sys::cuCtxSetCurrent(primary));
                succeed(sys::cuMemAlloc_v2(&mut data, 16));
                succeed(sys::cuMemsetD8_v2(data, 7, 8));
                succeed(sys::cuCtxSynchronize());
                let [src, dst] = [data, data + 8]
                    .map(|at| raw::Buffer::new(at as _, 8, Datatype::Uint8, Memory::Device));
                context.world().raw().run(&raw::Call::new(Collective::Alltoall, src, dst))?;
                succeed(sys::cuMemcpyDtoH_v2(result.as_mut_ptr().cast(), data + 8, 8));
                succeed(sys::cuMemFree_v2(data));
                succeed(sys::cuDevicePrimaryCtxRelease_v2(0));
            }
            assert_eq!(result, [7; 8]);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_is_made_and_read_during_a_capture() {
    ranks(1).run(|_| {
        let gpu = Gpu::open(0)?;
        let read = || DeviceBuffer::from_slice(&gpu, &[1_u8, 2])?.to_vec();
        Stream::new(&gpu)?.capture(|| read().map(|bytes| assert_eq!(bytes, [1, 2]))).map(drop)
    });
}

/// Otherwise its memory would pass for the host's.
#[test]
fn stand_in_a_client_that_mps_has_ended_gets_an_error() {
    Ranks::new(1).on(&FakeCuda::new()).run(|context| {
        let rig = Rig::new(context)?;
        ucc_fake_cuda::fail("cuPointerGetAttributes", 1, 810);
        let error = rig.check(&alltoall(8), Post::HostDriven).unwrap_err();
        assert!(error.to_string().contains("(810)") && count("cuMemcpyBatchAsync") == 0, "{error}");
        Ok(())
    });
}
