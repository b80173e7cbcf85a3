//! Builds the library and the programs for each MPI, and starts jobs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock};

use crate::command::{succeed, watched};

/// Debian's, which has no UCC.
pub static OPEN_MPI: LazyLock<Mpi> =
    LazyLock::new(|| Mpi::new("openmpi", "/usr".into(), ".openmpi"));
pub static MPICH: LazyLock<Mpi> =
    LazyLock::new(|| Mpi::new("mpich", tool("UCC_TEST_MPICH_PREFIX"), ""));

pub struct Mpi {
    name: &'static str,
    prefix: PathBuf,
    /// What follows the names of its programs.
    suffix: &'static str,
    folder: PathBuf,
    library: OnceLock<PathBuf>,
    program: OnceLock<PathBuf>,
}

/// A command line.
type Process = Vec<String>;

fn tool(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("scripts/test sets {variable}")).into()
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

impl Mpi {
    fn new(name: &'static str, prefix: PathBuf, suffix: &'static str) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ucc-mpi").join(name);
        std::fs::create_dir_all(&folder).unwrap();
        Self { name, prefix, suffix, folder, library: OnceLock::new(), program: OnceLock::new() }
    }

    pub fn other(&self) -> &'static Self {
        if self.name == "mpich" { &OPEN_MPI } else { &MPICH }
    }

    fn bin(&self, program: &str) -> PathBuf {
        self.prefix.join("bin").join(format!("{program}{}", self.suffix))
    }

    /// `UCC_TEST_MPI_INSTALLS` may name a folder with a ready prefix for each MPI.
    pub fn library(&self) -> &Path {
        // The builds for all MPIs share the target folder.
        static BUILD: Mutex<()> = Mutex::new(());
        self.library.get_or_init(|| {
            let ready =
                std::env::var_os("UCC_TEST_MPI_INSTALLS").map(|it| Path::new(&it).join(self.name));
            let prefix = ready.unwrap_or_else(|| {
                let (_turn, mut install) =
                    (BUILD.lock(), Command::new(source("../scripts/install-mpi")));
                install.arg(&self.folder).arg("--debug").env("MPICC", self.bin("mpicc"));
                succeed(&mut install);
                self.folder.clone()
            });
            prefix.join("lib/libucc_mpi.so")
        })
    }

    fn compile(&self, wrapper: &str, name: &str, files: &[&str], flags: &[&str]) -> PathBuf {
        let (mut compiler, program) = (Command::new(self.bin(wrapper)), self.folder.join(name));
        compiler.env("MPICH_CC", "cc").env("MPICH_FC", "gfortran");
        compiler.args(files.iter().map(|file| source("tests/programs").join(file)));
        compiler.args(flags).arg("-o").arg(&program).arg("-Wl,--allow-shlib-undefined");
        succeed(compiler.arg(format!("-Wl,-rpath,{}/lib", self.prefix.display())));
        program
    }

    fn c_program(&self, name: &str, define: &str) -> PathBuf {
        let files = ["harness.c", "movement.c", "reductions.c", "jobs.c"];
        self.compile(
            "mpicc",
            name,
            &files,
            &["-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-ldl", define],
        )
    }

    pub fn program(&self) -> &Path {
        self.program.get_or_init(|| self.c_program("collectives", "-ULARGE"))
    }

    pub fn large_program(&self) -> PathBuf {
        self.c_program("large", "-DLARGE")
    }

    /// Module files are for one release of the compiler, and conda's are not for Debian's.
    pub fn fortran_bindings(&self) -> &[&str] {
        let all = &["-UMODULE", "-DMODULE=mpi", "-DMODULE=mpi_f08"];
        if self.name == "mpich" { &all[..1] } else { all }
    }

    pub fn fortran_program(&self, binding: &str) -> PathBuf {
        self.compile("mpif90", "sums", &["sums.F90"], &[binding, "-fallow-argument-mismatch"])
    }

    pub fn profiler(&self) -> PathBuf {
        self.compile("mpicc", "profiler.so", &["profiler.c"], &["-shared", "-fPIC"])
    }

    /// A program that links a serial stub in place of an MPI.
    pub fn serial_program(&self) -> PathBuf {
        let [stub, program] = ["libstub.so", "serial"].map(|name| self.folder.join(name));
        let cc = |output: &Path| {
            let mut cc = Command::new("cc");
            cc.arg(source("tests/programs/serial.c")).arg("-o").arg(output);
            cc
        };
        succeed(cc(&stub).args(["-DSTUB", "-shared", "-fPIC"]));
        succeed(cc(&program).arg(&stub));
        program
    }

    pub fn process(&self, has_library: bool, program: &Path, arguments: &str) -> Process {
        let preload = || format!("LD_PRELOAD={}", self.library().display());
        let start = has_library.then(|| ["env".into(), preload(), "HAS_LIBRARY=y".into()]);
        let line = start.into_iter().flatten().chain([program.display().to_string()]);
        line.chain(arguments.split_whitespace().map(String::from)).collect()
    }

    /// A [`watched`] job of so many of each process.
    pub fn job(&self, processes: &[(usize, Process)]) -> Command {
        let mut job = watched(self.bin("mpiexec"));
        job.env_remove("LD_LIBRARY_PATH").env("UCC_LOG_LEVEL", "info");
        job.env("UCC_MPI_ROLL_CALL_TIME", "60s");
        if self.name == "mpich" {
            job.args(["-launcher", "fork", "-hosts", "127.0.0.1"]);
        } else {
            job.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
            job.env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,vader");
        }
        for (index, (ranks, process)) in processes.iter().enumerate() {
            job.args((index > 0).then_some(":")).args(["-np", &ranks.to_string()]).args(process);
        }
        job
    }

    pub fn preloaded(&self, ranks: usize, program: &Path, arguments: &str) -> Command {
        self.job(&[(ranks, self.process(true, program, arguments))])
    }

    pub fn mpi4py_tests(&self, ranks: usize) -> Command {
        let folder = tool("UCC_TEST_MPI4PY");
        let python = folder.join("bin/python");
        let mut job = self.preloaded(
            ranks,
            &python,
            "-B test/main.py -q test_cco_buf test_cco_vec test_cco_obj",
        );
        job.current_dir(folder).env("MPI4PY_MPIABI", self.name);
        job.env("LD_LIBRARY_PATH", self.prefix.join("lib"));
        job
    }
}

/// Holds the library's count of calls to what each of so many processes has said that it expects.
#[track_caller]
pub fn check_counts(log: &str, processes: usize) {
    let expected = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("expect: ")));
    assert_eq!(expected.len(), processes, "{log}");
    for line in &expected {
        let times = expected.iter().filter(|other| *other == line).count();
        assert_eq!(log.matches(&format!("INFO {line}")).count(), times, "`{line}` in:\n{log}");
    }
}
