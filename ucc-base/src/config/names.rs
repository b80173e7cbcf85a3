//! Which setting a name means, and what to say about one that means none.

use super::{AnySetting, NameList, Value};

/// The start of a setting that exists once for each transport.
const ANY_TRANSPORT: &str = "TL_<NAME>_";

/// The transports that UCC or this library has.
const TRANSPORTS: [&str; 8] = ["UCP", "SHM", "CUDA", "SELF", "NCCL", "RCCL", "SHARP", "MLX5"];

/// Settings of UCC's that have no effect here, variables of launchers and installers, and UCX's.
/// The first word is the prefix of the others, and `*` stands for any ending.
const WITHOUT_EFFECT: [(&str, &str); 6] = [
    (
        "",
        "PROFILE_* LOG_FILE LOG_FILE_SIZE LOG_FILE_ROTATE LOG_BUFFER LOG_DATA_SIZE \
         LOG_PRINT_ENABLE LOG_LEVEL_TRIGGER CHECK_ASYMMETRIC_DT \
         LOCK_FREE_PROGRESS_Q TEAM_IDS_POOL_SIZE INTERNAL_OOB THROTTLE_PROGRESS \
         NODE_LOCAL_ID USE_TUNING MIN_TEAM_SIZE WARN_UNUSED_ENV_VARS MC_* EC_* \
         CL_DOCA_* TL_SELF_* TL_NCCL_* TL_RCCL_* TL_SHARP_* TL_MLX5_* TLCP_* PT_*",
    ),
    (
        "",
        "JOB_* RANK SIZE WORLD_SIZE LOCAL_RANK LOCAL_SIZE MASTER_ADDR MASTER_PORT BOOTSTRAP_TIMEOUT \
         RUN_* TEST_* UCX_* \
         HOME DIR ROOT PATH PREFIX VERSION INSTALL_* INCLUDE_* LIB_*",
    ),
    ("CL_BASIC_", "LOG_LEVEL USE_TUNING MIN_TEAM_SIZE"),
    (
        "CL_HIER_",
        "LOG_LEVEL USE_TUNING MIN_TEAM_SIZE TLS NODE_SBGP_TLS NODE_LEADERS_SBGP_TLS NET_SBGP_TLS \
         FULL_SBGP_TLS ALLTOALLV_SPLIT_NODE_THRESH",
    ),
    (
        "TL_UCP_",
        "LOG_LEVEL MIN_TEAM_SIZE ALLTOALLV_HYBRID_* ALLTOALL_ONESIDED_* ALLREDUCE_SLIDING_WIN_* \
         GATHERV_LINEAR_NUM_POSTS SCATTERV_LINEAR_NUM_POSTS SCATTER_KN_ENABLE_RECV_ZCOPY \
         REDUCE_AVG_PRE_OP REDUCE_SCATTER_RING_BIDIRECTIONAL REDUCE_SCATTERV_RING_BIDIRECTIONAL \
         USE_TOPO RANKS_REORDERING PRECONNECT NPOLLS OOB_NPOLLS PRE_REG_MEM SERVICE_* \
         LOCAL_COPY_TYPE MEMTYPE_COPY_ENABLE EXPORTED_MEMORY_HANDLE",
    ),
    (
        "TL_CUDA_",
        "LOG_LEVEL MIN_TEAM_SIZE MAX_CONCURRENT SCRATCH_SIZE ALLGATHER_RING_* \
         REDUCE_SCATTER_RING_* TOPO_CACHE_ENABLE NVLS_* ALLTOALL_USE_COPY_ENGINE",
    ),
];

fn without_effect() -> impl Iterator<Item = String> {
    WITHOUT_EFFECT.iter().flat_map(|(prefix, names)| {
        names.split_whitespace().map(move |name| format!("{prefix}{name}"))
    })
}

/// If `name` is the per-transport setting `pattern`, the transport that it names.
pub fn transport_in<'a>(name: &'a str, pattern: &str) -> Option<&'a str> {
    let ending = pattern.strip_prefix(ANY_TRANSPORT)?;
    let transport = name.strip_prefix("TL_")?.strip_suffix(ending)?.strip_suffix('_')?;
    // Only TUNE is unambiguous enough to follow a name that has underscores itself.
    let (first, more) = transport.split_once('_').map_or((transport, false), |cut| (cut.0, true));
    let plausible = !more || (ending == "TUNE" && !TRANSPORTS.contains(&first));
    (!first.is_empty() && plausible).then_some(transport)
}

/// Whether `name` is `setting`, or one transport's instance of it.
pub fn means(name: &str, setting: &dyn AnySetting) -> bool {
    name == setting.name() || transport_in(name, setting.name()).is_some()
}

/// The candidate closest to `name`, if it is close enough to have been meant.
pub fn nearest<T: AsRef<str>>(name: &str, all: impl IntoIterator<Item = T>) -> Option<T> {
    let distance = |candidate: &T| strsim::osa_distance(name, candidate.as_ref());
    let close = |candidate: &T| distance(candidate) <= (name.len() / 3).clamp(1, 8);
    all.into_iter()
        .filter(|c| name.len() <= 2 * c.as_ref().len())
        .min_by_key(distance)
        .filter(close)
}

/// The warning for a name that was probably a mistake.
pub(super) fn complaint(name: &str, known: &[&dyn AnySetting]) -> Option<String> {
    let transport = name.strip_prefix("TL_").and_then(|rest| rest.split('_').next());
    let declares =
        |transport| known.iter().any(|s| s.name().starts_with(&format!("TL_{transport}_")));
    let stranger = transport.filter(|t| !TRANSPORTS.contains(t) && !declares(*t));
    if known.iter().any(|setting| means(name, *setting)) {
        let meant = nearest(stranger?, TRANSPORTS)?;
        let meant = name.replacen(stranger?, meant, 1);
        return Some(format!("names no transport of this library; did you mean UCC_{meant}?"));
    }
    let covers =
        |other: String| other.strip_suffix('*').map_or(name == other, |p| name.starts_with(p));
    if without_effect().any(covers) {
        return None;
    }
    let ours = known.iter().map(|s| s.name().replace("<NAME>", transport.unwrap_or("UCP")));
    let meant = nearest(name, ours.chain(without_effect().filter(|other| !other.ends_with('*'))));
    // A transport that is absent has not declared its settings, so little can be said of them.
    let absent = transport.is_some_and(|transport| transport != "UCP" && !declares(transport));
    match meant {
        Some(meant) if !absent || strsim::osa_distance(name, &meant) <= 2 => {
            Some(format!("is no setting; did you mean UCC_{meant}?"))
        }
        _ if absent => None,
        _ => Some("is no setting; `ucc_info -c` lists them".into()),
    }
}

/// The warning for a value that is valid, but probably does not mean what it was meant to.
pub(super) fn complaint_about_value(name: &str, value: &str) -> Option<String> {
    // A file's value has lost the space before a `#` at its start.
    let is_spaced = |at| value[..at].ends_with([' ', '\t']) || at == 0 && value.starts_with("# ");
    let spaced = value.match_indices('#').find(|&(at, _)| is_spaced(at));
    if let Some((at, _)) = spaced.filter(|_| name.ends_with("TUNE")) {
        return Some(format!(
            "takes `{}` as a rule, not as a comment; remove the space before `#`, or the rule",
            &value[at..]
        ));
    }
    misspelt_component(name, value)
}

/// The warning for a component in a list that is nearly one that exists. Any other name may be a
/// transport of the user's, or one of UCC's that this library lacks.
fn misspelt_component(name: &str, value: &str) -> Option<String> {
    let components: &[&str] = match name {
        "TLS" | "CL_BASIC_TLS" => &TRANSPORTS,
        "CLS" => &["BASIC", "HIER"],
        _ => return None,
    };
    NameList::parse(value).ok()?.listed.iter().find_map(|listed| {
        let meant = nearest(&listed.to_uppercase(), components)?.to_lowercase();
        (meant != *listed).then(|| format!("lists `{listed}`; did you mean {meant}?"))
    })
}
