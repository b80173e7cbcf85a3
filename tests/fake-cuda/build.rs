//! Builds one `libcuda.so` per driver version, each in a folder of its own under `OUT_DIR`.
//!
//! Such a library holds the project's kernels, compiled for the host, and the symbols that only
//! some versions have. It depends on this package's cdylib, where `dlsym` finds all the others.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const KERNEL_FOLDERS: [&str; 4] =
    ["tl-cuda/kernels", "ucc/kernels", "perftest/kernels", "tests/cuda-contract/kernels"];
const VERSIONS: [(&str, u32); 4] =
    [("12.4", 12040), ("12.8", 12080), ("13.0", 13000), ("13.1", 13010)];

fn compiler() -> Command {
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-std=c++17", "-fPIC", "-fno-exceptions", "-fno-rtti", "-Inative"]);
    command
}

fn run(command: &mut Command) {
    let status = command.status().expect("the stand-in CUDA driver needs a C++ compiler (CXX)");
    assert!(status.success(), "{command:?} failed");
}

fn kernel_sources(root: &Path) -> Vec<PathBuf> {
    let mut sources = Vec::new();
    for folder in KERNEL_FOLDERS.map(|folder| root.join(folder)) {
        println!("cargo::rerun-if-changed={}", folder.display());
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
        sources.extend(files.filter(|path| path.extension().is_some_and(|e| e == "cu")));
    }
    sources.sort();
    sources
}

/// The names come from the committed PTX, so kernels that a macro defines are found too.
fn compile_kernels(source: &Path, stem: &Path) -> PathBuf {
    let ptx = fs::read_to_string(source.with_extension("ptx")).unwrap_or_default();
    let mut unit = format!("#include \"cuda_on_host.h\"\n#include {source:?}\n");
    for entry in ptx.split(".entry ").skip(1) {
        writeln!(unit, "FAKE_CUDA_KERNEL({})", entry.split('(').next().unwrap().trim()).unwrap();
    }
    let (wrapper, object) = (stem.with_extension("cpp"), stem.with_extension("o"));
    fs::write(&wrapper, unit).unwrap();
    // The sanitizers serve only to call kernel_runtime.cpp at each access; their runtimes stay out.
    run(compiler()
        .args(["-O1", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"])
        .args(["-fsanitize=thread,alignment", "-c", "-o"])
        .args([&object, &wrapper]));
    object
}

fn main() {
    println!("cargo::rerun-if-changed=native");
    println!("cargo::rerun-if-env-changed=CXX");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let root = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../..");

    let mut objects = vec![out.join("runtime.o")];
    run(compiler().args(["-O2", "-c", "native/kernel_runtime.cpp", "-o"]).arg(&objects[0]));
    for (index, source) in kernel_sources(&root).iter().enumerate() {
        objects.push(compile_kernels(source, &out.join(format!("kernels{index}"))));
    }

    // The cdylib does not exist yet, so link against an empty library of its name.
    let placeholder = out.join("placeholder.so");
    run(compiler()
        .args(["-shared", "-DPLACEHOLDER", "-Wl,-soname,libucc_fake_cuda.so"])
        .args(["native/libcuda.cpp", "-o"])
        .arg(&placeholder));
    for (name, version) in VERSIONS {
        let folder = out.join(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        run(compiler()
            .args(["-shared", "native/libcuda.cpp", &format!("-DVERSION={version}")])
            .args(&objects)
            .arg(&placeholder)
            // Cargo's LD_LIBRARY_PATH may hold the copy of an older `cargo build`, which must lose.
            .arg("-Wl,--disable-new-dtags")
            .args(["-Wl,-z,defs,-z,nodelete,-Bsymbolic,-rpath,$ORIGIN/../../../../deps", "-o"])
            .arg(folder.join("libcuda.so")));
        std::os::unix::fs::symlink("libcuda.so", folder.join("libcuda.so.1")).unwrap();
    }
}
