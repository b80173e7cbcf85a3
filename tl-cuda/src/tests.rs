//! Holds the crate to NVIDIA's own `libcuda.so` and `cuda.h`. Neither needs a GPU.

use std::io::Write;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cudarc::driver::sys::{self, CUstreamBatchMemOpParams};

use crate::driver::{CopyAttributes, Driver};
use crate::status::{CALL_REQUIRES_NEWER_DRIVER, Status};

/// A file of conda-forge's `cuda-compat` or `cuda-cudart-dev`.
fn nvidias(file: &str) -> PathBuf {
    let prefix = std::env::var_os("UCC_TEST_CUDA_PREFIX").expect("UCC_TEST_CUDA_PREFIX is not set");
    Path::new(&prefix).join(file)
}

/// Tells what an argument points to. The methods for pointers take precedence over the trait's.
struct Argument<T>(PhantomData<T>);

trait NoPointer {
    fn pointee_bytes(&self) -> usize {
        0
    }
}

impl<T> NoPointer for Argument<T> {}

impl<T> Argument<*const T> {
    fn pointee_bytes(&self) -> usize {
        size_of::<T>()
    }
}

impl<T> Argument<*mut T> {
    fn pointee_bytes(&self) -> usize {
        size_of::<T>()
    }
}

/// Each entry point's name, and the sizes of its arguments and of what they point to.
macro_rules! signatures {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        [$((stringify!($name), vec![$((size_of::<$type>(), Argument::<$type>(PhantomData).pointee_bytes())),*])),*]
    };
}

fn entry_points() -> Vec<(&'static str, Vec<(usize, usize)>)> {
    use std::ffi::*;
    use sys::*;
    crate::driver::entry_points!(signatures).into()
}

#[test]
#[ignore = "needs NVIDIA's libcuda.so (scripts/test)"]
fn every_entry_point_is_in_the_real_driver() {
    // SAFETY: loading the driver has no preconditions.
    let library = unsafe { libloading::Library::new(nvidias("cuda-compat/libcuda.so.1")) }.unwrap();
    let library = Box::leak(Box::new(library));
    for name in entry_points().into_iter().map(|it| it.0) {
        // SAFETY: it is not called.
        assert!(unsafe { library.get::<fn()>(name) }.is_ok(), "the driver has no {name}");
    }

    // A program that has only loaded it has no device memory, and its errors have names.
    let driver = Box::leak(Box::new(Driver::resolve(library)));
    assert!(crate::memory::locate(driver, 1 << 40).unwrap().is_none());
    // SAFETY: the call writes one integer.
    let error = unsafe { driver.cuDeviceGetCount(&mut 0) }.check().unwrap_err();
    assert!(error.to_string().ends_with("CUDA_ERROR_NOT_INITIALIZED (3)"), "{error}");
}

/// A pointer to bytes or to an opaque type agrees with any other.
const PRELUDE: &str = "
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cstddef>
#include <tuple>
template <class F> struct Entry;
template <class... A> struct Entry<CUresult(A...)> { using Arguments = std::tuple<A...>; };
template <class F, int N> using Argument = std::tuple_element_t<N, typename Entry<F>::Arguments>;
template <class F> constexpr int arity = std::tuple_size_v<typename Entry<F>::Arguments>;
template <class P> constexpr int pointee_bytes = sizeof(*P());
";

/// Compiles assertions that each C expression has its value.
fn assert_in_header(facts: impl IntoIterator<Item = (String, usize)>) {
    let assertion = |(what, value)| format!("static_assert(size_t({what}) == {value});\n");
    let source = String::from_iter(facts.into_iter().map(assertion));
    let target = if cfg!(target_arch = "aarch64") { "sbsa" } else { std::env::consts::ARCH };
    let mut compiler = Command::new(std::env::var("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-fsyntax-only", "-xc++", "-", "-isystem"])
        .arg(nvidias(&format!("targets/{target}-linux/include")))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    write!(compiler.stdin.take().unwrap(), "{PRELUDE}{source}").unwrap();
    assert!(compiler.wait().unwrap().success(), "cuda.h disagrees");
}

#[test]
#[ignore = "needs NVIDIA's cuda.h (scripts/test)"]
fn every_entry_point_has_the_arguments_of_the_real_header() {
    let mut facts = Vec::new();
    for (name, arguments) in entry_points() {
        facts.push((format!("arity<decltype({name})>"), arguments.len()));
        for (index, (bytes, pointee_bytes)) in arguments.into_iter().enumerate() {
            let theirs = format!("Argument<decltype({name}), {index}>");
            facts.push((format!("sizeof({theirs})"), bytes));
            facts.extend(
                (pointee_bytes > 1).then(|| (format!("pointee_bytes<{theirs}>"), pointee_bytes)),
            );
        }
    }
    assert_in_header(facts);
}

#[test]
#[ignore = "needs NVIDIA's cuda.h (scripts/test)"]
fn layouts_and_codes_are_those_of_the_real_header() {
    let (hinted, plain) = (CopyAttributes::new(true), CopyAttributes::new(false));
    macro_rules! memory_operation {
        ($theirs:literal, $($ours:ident).+) => {
            (concat!("offsetof(CUstreamBatchMemOpParams, ", $theirs, ")"), offset_of!(CUstreamBatchMemOpParams, $($ours).+))
        };
    }
    let facts = [
        ("sizeof(CUmemcpyAttributes)", size_of::<CopyAttributes>()),
        ("offsetof(CUmemcpyAttributes, srcAccessOrder)", offset_of!(CopyAttributes, source_order)),
        ("offsetof(CUmemcpyAttributes, flags)", offset_of!(CopyAttributes, flags)),
        ("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", hinted.source_order as usize),
        ("CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE", hinted.flags as usize),
        ("CU_MEMCPY_FLAG_DEFAULT", plain.flags as usize),
        ("CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER", CALL_REQUIRES_NEWER_DRIVER as usize),
        memory_operation!("writeValue.address", writeValue.address),
        memory_operation!("writeValue.value", writeValue.__bindgen_anon_1),
        memory_operation!("waitValue.address", waitValue.address),
        memory_operation!("waitValue.value", waitValue.__bindgen_anon_1),
        memory_operation!("waitValue.flags", waitValue.flags),
    ];
    let names = "ECC_UNCORRECTABLE NVLINK_UNCORRECTABLE CONTAINED ILLEGAL_ADDRESS LAUNCH_TIMEOUT \
        ASSERT HARDWARE_STACK_ERROR ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS INVALID_ADDRESS_SPACE \
        INVALID_PC LAUNCH_FAILED TENSOR_MEMORY_LEAK MPS_CLIENT_TERMINATED EXTERNAL_DEVICE";
    let names = Vec::from_iter(names.split_whitespace().map(|name| format!("CUDA_ERROR_{name}")));
    let is_fault = |&code: &usize| Status { code: code as _, call: "", get_name: None }.is_fault();
    let faults = Vec::from_iter((0..1000).filter(is_fault));
    assert_eq!(faults.len(), names.len());
    let facts = facts.map(|(what, value)| (what.to_owned(), value));
    assert_in_header(facts.into_iter().chain(names.into_iter().zip(faults)));
}

macro_rules! constants {
    ($([$($name:ident)*] in $($place:ident)::+;)*) => {
        [$({
            use $($place)::+::*;
            vec![$((stringify!($name), $name as usize)),*]
        }),*].concat()
    };
}

/// Those that the crate takes from cudarc.
fn constants() -> Vec<(&'static str, usize)> {
    constants! {
        [CUDA_ERROR_ALREADY_MAPPED CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED CUDA_ERROR_NOT_READY
            CUDA_ERROR_NOT_SUPPORTED CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED]
            in sys::CUresult;
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] in sys::CUdevice_attribute;
        [CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED] in sys::CUdevice_P2PAttribute;
        [CU_EVENT_DEFAULT CU_EVENT_DISABLE_TIMING] in sys::CUevent_flags;
        [CU_GRAPH_USER_OBJECT_MOVE] in sys::CUuserObjectRetain_flags;
        [CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS] in sys::CUipcMem_flags;
        [CU_MEMHOSTALLOC_DEVICEMAP CU_MEMHOSTALLOC_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP
            CU_MEMHOSTREGISTER_PORTABLE] in sys;
        [CU_MEMORYTYPE_HOST] in sys::CUmemorytype;
        [CU_MEM_ATTACH_GLOBAL] in sys::CUmemAttach_flags;
        [CU_POINTER_ATTRIBUTE_BUFFER_ID CU_POINTER_ATTRIBUTE_CONTEXT
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
            CU_POINTER_ATTRIBUTE_IS_MANAGED CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            CU_POINTER_ATTRIBUTE_RANGE_SIZE CU_POINTER_ATTRIBUTE_RANGE_START_ADDR]
            in sys::CUpointer_attribute;
        [CU_STREAM_CAPTURE_MODE_RELAXED CU_STREAM_CAPTURE_MODE_THREAD_LOCAL]
            in sys::CUstreamCaptureMode;
        [CU_STREAM_CAPTURE_STATUS_INVALIDATED] in sys::CUstreamCaptureStatus;
        [CU_STREAM_MEM_OP_WAIT_VALUE_32 CU_STREAM_MEM_OP_WRITE_VALUE_32]
            in sys::CUstreamBatchMemOpType;
        [CU_STREAM_NON_BLOCKING] in sys::CUstream_flags;
        [CU_STREAM_WAIT_VALUE_AND CU_STREAM_WAIT_VALUE_GEQ] in sys::CUstreamWaitValue_flags;
        [CU_USER_OBJECT_NO_DESTRUCTOR_SYNC] in sys::CUuserObject_flags;
    }
}

#[test]
#[ignore = "needs NVIDIA's cuda.h (scripts/test)"]
fn constants_are_those_of_the_real_header() {
    assert_in_header(constants().into_iter().map(|(name, value)| (name.to_owned(), value)));
}

#[test]
fn every_constant_in_use_is_compared() {
    let (listed, folder) = (constants(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    for file in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let text = if file.ends_with("tests.rs") {
            Ok(String::new())
        } else {
            std::fs::read_to_string(&file)
        };
        for word in text.unwrap().split(|it: char| !it.is_alphanumeric() && it != '_') {
            let is_constant = word.starts_with("CU_") || word.starts_with("CUDA_ERROR_");
            assert!(
                !is_constant || listed.iter().any(|it| it.0 == word),
                "list {word} of {file:?}"
            );
        }
    }
}
