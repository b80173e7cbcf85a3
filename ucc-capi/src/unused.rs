//! An MPI without UCC ignores a preloaded `libucc.so.1` without a word, so the library speaks up.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ucc::Config;
use ucc::internals::{LoadedLibrary, logging};

static IS_USED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = warn_if_unused;

pub fn note_use() {
    IS_USED.store(true, Relaxed);
}

extern "C" fn warn_if_unused() {
    let variable = |name| std::env::var(name).ok();
    let is_preloaded = variable("LD_PRELOAD").is_some_and(|list| list.contains("libucc.so"));
    let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"].into_iter().find_map(variable);
    let is_first = rank.is_none_or(|rank| rank == "0");
    if !IS_USED.load(Relaxed) && is_preloaded && is_first && has_run_mpi() {
        let _ = Config::from_env().unwrap_or_default().init_logging();
        logging::emit!(
            Warn,
            "libucc.so.1 was preloaded, but this MPI job never used it for a collective. That needs \
             an MPI that is built with UCC and told to use it (Open MPI by --mca coll_ucc_enable 1 \
             --mca coll_ucc_priority 100), and a call that the MPI does not keep for itself. \
             libucc_mpi.so, from scripts/install-mpi, works under any MPI"
        );
    }
}

fn has_run_mpi() -> bool {
    let function = LoadedLibrary::of_mpi().and_then(|mpi| mpi.symbol("PMPI_Initialized"));
    function.is_some_and(|function| {
        let mut flag = 0;
        // SAFETY: it has this type in every MPI, and may be called at any time.
        unsafe {
            let function: unsafe extern "C" fn(*mut c_int) -> c_int = std::mem::transmute(function);
            function(&mut flag) == 0 && flag != 0
        }
    })
}
