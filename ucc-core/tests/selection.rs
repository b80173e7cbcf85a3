//! Selection as a user steers it.

use ucc_core::config::Config;
use ucc_core::select::{Choice, Layer, Query, Selector};
use ucc_core::{ErrorKind, Result};
use ucc_plan::Collective::{self, *};
use ucc_plan::{Algorithm, Shape, Topology, algorithms, default_algorithm};

/// Selection never runs a generator, so these need none. `rab` rates only large calls.
static HIER: [Algorithm; 2] = [
    Algorithm::new(Allreduce, "rab", "", |_, _| {})
        .numbered(0)
        .requiring(|_, topology| topology.nodes().len() > 1)
        .scored(|case| if case.bytes >= 1 << 20 { 50 } else { 0 }),
    Algorithm::new(Allreduce, "split_rail", "", |_, _| {})
        .numbered(1)
        .requiring(|_, topology| topology.nodes().len() > 1),
];

#[derive(Clone, Copy)]
struct Call {
    collective: Collective,
    bytes: usize,
    on_device: bool,
    nodes: u64,
    ppn: u64,
    transports: &'static [&'static str],
}

const LOCAL: Call = Call {
    collective: Allreduce,
    bytes: 64,
    on_device: false,
    nodes: 1,
    ppn: 4,
    transports: &["shm"],
};
const WIDE: Call = Call { nodes: 2, ppn: 2, transports: &["shm", "ucp"], ..LOCAL };
const WIDE_AND_LARGE: Call = Call { bytes: 1 << 20, ..WIDE };

fn selector(config: &Config) -> Result<Selector> {
    let basic = Layer { name: "basic", algorithms: algorithms() };
    Selector::new(config, &[Layer { name: "hier", algorithms: &HIER }, basic])
}

/// Reads `NAME=value` pairs, separated by spaces.
fn config(settings: &str) -> Config {
    let mut config = Config::default();
    for (name, value) in settings.split(' ').filter_map(|pair| pair.split_once('=')) {
        config.set(name, value);
    }
    config
}

impl Call {
    fn ask<T>(self, ask: impl FnOnce(&Query) -> T) -> T {
        let Self { collective, bytes, on_device, transports, .. } = self;
        let shape = Shape::new(collective, bytes, 1);
        let topology = Topology::new((0..self.nodes * self.ppn).map(|rank| rank / self.ppn));
        ask(&Query { shape: &shape, bytes, on_device, topology: &topology, transports })
    }

    fn under(self, config: &Config) -> Result<Choice> {
        let selector = selector(config)?;
        let (choice, candidates) =
            self.ask(|query| (selector.select(query), selector.explain(query)));
        let explained = candidates.iter().filter(|each| each.selected).map(|each| each.choice.id);
        assert!(explained.eq(choice.iter().map(|choice| choice.id)));
        let choice = choice?;
        assert!(choice.id < 1024);
        assert!(std::ptr::eq(selector.algorithm(choice.id).unwrap(), choice.algorithm));
        Ok(choice)
    }

    fn choice(self, settings: &str) -> Choice {
        self.under(&config(settings)).unwrap()
    }

    fn name(self, settings: &str) -> &'static str {
        self.choice(settings).algorithm.name
    }
}

#[test]
fn defaults_follow_the_algorithms_own_scores_on_any_memory() {
    for collective in Collective::ALL {
        for (bytes, ppn) in [(0, 1), (8, 2), (4096, 7), (1 << 24, 4), (1 << 16, 100)] {
            let call = Call { collective, bytes, ppn, ..LOCAL };
            let best = call.ask(|q| default_algorithm(algorithms(), bytes, q.shape, q.topology));
            assert_eq!(call.name(""), best.unwrap().name);
            assert_eq!(Call { on_device: true, ..call }.choice("").id, call.choice("").id);
        }
    }
}

#[test]
fn every_algorithm_can_be_asked_for() {
    for algorithm in algorithms() {
        let Algorithm { collective, name, .. } = *algorithm;
        let settings = format!("TL_SHM_TUNE={collective}:@{name}");
        assert_eq!(Call { collective, ..LOCAL }.name(&settings), name);
    }
}

#[test]
fn numbers_are_those_of_ucc() {
    assert_eq!(LOCAL.name("TL_UCP_TUNE=allreduce:@1"), "sra_knomial");
    assert_eq!(LOCAL.name("TL_UCP_TUNE=allreduce:@4"), "ring");
    assert_eq!(WIDE.name("CL_HIER_TUNE=allreduce:@1"), "split_rail");
    let on_gpus = Call { collective: Allgatherv, transports: &["shm", "cuda"], ..LOCAL };
    assert_eq!(on_gpus.name("TL_CUDA_TUNE=allgatherv:@1"), "ring");
    assert_eq!(on_gpus.name("TL_SHM_TUNE=allgatherv:@1"), "knomial");
}

#[test]
fn every_field_narrows_a_rule() {
    let settings = "TL_SHM_TUNE=allreduce,reduce:16-4k:host:[2-8]:inf:@dbt";
    assert_eq!(LOCAL.name(settings), "dbt");
    for outside in [
        Call { collective: Bcast, ..LOCAL },
        Call { bytes: 15, ..LOCAL },
        Call { on_device: true, ..LOCAL },
        Call { ppn: 9, ..LOCAL },
        Call { transports: &["mine"], ..LOCAL },
    ] {
        assert_eq!(outside.name(settings), outside.name(""));
    }
}

#[test]
fn the_higher_score_owns_a_boundary_and_else_the_upper_range() {
    let around = |rules: &str| {
        [4095, 4096, 4097]
            .map(|bytes| Call { bytes, ..LOCAL }.name(&format!("TL_UCP_TUNE={rules}")))
    };
    assert_eq!(around("0-4k:20:@ring#4k-inf:15:@dbt"), ["ring", "ring", "dbt"]);
    assert_eq!(around("0-4k:15:@ring#4k-inf:20:@dbt"), ["ring", "dbt", "dbt"]);
    assert_eq!(around("4k-inf:@dbt#0-4k:@ring"), ["ring", "dbt", "dbt"]);
    assert_eq!(around("@dbt#0-4k:inf:@ring"), ["ring", "ring", "dbt"]);
    assert_eq!(around("@dbt#4k-4k:@ring"), ["dbt", "ring", "dbt"]);
    assert_eq!(Call { bytes: 0, ..LOCAL }.name("TUNE=0-4k:@ring"), "ring");
}

#[test]
fn ucp_tuning_reaches_host_calls_of_other_teams() {
    let on_device = Call { on_device: true, ..LOCAL };
    assert_eq!(LOCAL.name("TL_UCP_TUNE=@ring"), "ring");
    assert_eq!(on_device.name("TL_UCP_TUNE=@ring"), LOCAL.name(""));
    assert_eq!(LOCAL.name("TL_UCP_TUNE=inf:@ring TL_SHM_TUNE=@dbt"), "dbt");
    assert_eq!(WIDE.name("TL_UCP_TUNE=inf:@ring TL_SHM_TUNE=@dbt"), "ring");
    assert_eq!(LOCAL.name("TUNE=@dbt TL_UCP_TUNE=@ring"), "ring");
    assert_eq!(Call { transports: &["my_net"], ..LOCAL }.name("TL_MY_NET_TUNE=@ring"), "ring");
}

#[test]
fn a_score_of_zero_switches_off() {
    let usual = LOCAL.name("");
    assert_ne!(LOCAL.name(&format!("TL_SHM_TUNE=allreduce:0:@{usual}")), usual);
    assert_eq!(LOCAL.name("TL_UCP_TUNE=allreduce:0"), usual);
    assert_eq!(LOCAL.name("TL_SHM_TUNE=0#allreduce:inf"), usual);
    assert_eq!(WIDE.name("TL_SHM_TUNE=0"), WIDE.name(""));
    assert_eq!(WIDE.name("CL_BASIC_TUNE=0"), "rab");
    for (call, settings) in [(LOCAL, "TL_SHM_TUNE=0"), (WIDE_AND_LARGE, "TUNE=allreduce:0")] {
        let error = call.under(&config(settings)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotSupported);
        assert!(error.to_string().contains("TUNE gives it the score 0"), "{error}");
    }
}

#[test]
fn layers_compete_by_score() {
    for (call, settings, layer) in [
        (WIDE, "", "basic"),
        (WIDE, "CLS=hier", "hier"),
        (WIDE, "CL_HIER_TUNE=allreduce:inf", "hier"),
        (WIDE, "CL_HIER_TUNE=allreduce:5:@rab", "basic"),
        (WIDE, "TUNE=@rab", "hier"),
        (WIDE, "TUNE=allreduce:@0", "basic"),
        (WIDE_AND_LARGE, "", "hier"),
        (WIDE_AND_LARGE, "CLS=^hier", "basic"),
        (WIDE_AND_LARGE, "CL_HIER_TUNE=0", "basic"),
        (WIDE_AND_LARGE, "TL_UCP_TUNE=@ring", "basic"),
        (WIDE_AND_LARGE, "TL_UCP_TUNE=@ring CLS=basic,hier", "hier"),
        (LOCAL, "CLS=hier CL_HIER_TUNE=inf:@rab", "basic"),
    ] {
        assert_eq!(call.choice(settings).layer, layer, "{settings}");
    }
}

#[test]
fn an_unknown_algorithm_is_refused_unless_ucc_has_it() {
    let error = selector(&config("TL_UCP_TUNE=allreduce:@rign")).err().unwrap().to_string();
    assert!(error.contains("UCC_TL_UCP_TUNE") && error.contains("did you mean @ring?"), "{error}");
    assert!(selector(&config("TL_UCP_TUNE=allreduce:@9")).is_err());
    let foreign = "TL_UCP_TUNE=allreduce:@2#allgather:@sparbit TL_NCCL_TUNE=allgatherv:@p2p";
    assert_eq!(LOCAL.name(foreign), LOCAL.name(""));
}

#[test]
fn a_radix_of_one_is_refused() {
    let error = selector(&config("TL_UCP_BCAST_KN_RADIX=0-4k:1,2")).err().unwrap().to_string();
    assert!(error.contains("UCC_TL_UCP_BCAST_KN_RADIX") && error.contains("at least 2"), "{error}");
}

#[test]
fn params_reach_their_own_algorithm() {
    let radices = "TL_UCP_ALLREDUCE_KN_RADIX=0-64:host:3,4 TL_UCP_ALLREDUCE_SRA_KN_RADIX=7";
    let radix = |call: Call, more| call.choice(&format!("{radices} {more}")).params.radix;
    assert_eq!(radix(LOCAL, "TUNE=@knomial"), Some(3));
    assert_eq!(radix(Call { bytes: 65, ..LOCAL }, "TUNE=@knomial"), Some(4));
    assert_eq!(radix(LOCAL, "TUNE=@sra_knomial TL_UCP_KN_RADIX=0"), Some(7));
    assert_eq!(radix(LOCAL, "TUNE=@sra_knomial TL_UCP_KN_RADIX=5"), Some(5));
    assert_eq!(radix(LOCAL, "TUNE=@ring"), None);

    let alltoall = Call { collective: Alltoall, ..WIDE };
    assert_eq!(
        alltoall.choice("TUNE=@0 TL_UCP_ALLTOALL_PAIRWISE_NUM_POSTS=0").params.window,
        Some(4)
    );

    let pipeline =
        "TUNE=@1 TL_UCP_ALLREDUCE_SRA_KN_PIPELINE=thresh=1k:fragsize=4K:nfrags=4:pdepth=3:parallel";
    let cuts =
        [1 << 10, 8 << 10, 1 << 20].map(|bytes| Call { bytes, ..LOCAL }.choice(pipeline).params);
    assert_eq!(cuts.map(|params| params.fragment_bytes.unwrap()), [usize::MAX, 2 << 10, 4 << 10]);
    assert_eq!(cuts[2].pipeline_depth, Some(3));
    for (name, setting) in
        [("two_shot", "ALLREDUCE_TWO_SHOT"), ("ring", "ALLREDUCE_RING"), ("dbt", "DBT")]
    {
        let settings = format!("TUNE=@{name} TL_SHM_{setting}_PIPELINE=fragsize=16");
        assert_eq!(LOCAL.choice(&settings).params.fragment_bytes, Some(16));
    }
}

#[test]
fn ranks_that_a_radix_splits_by_memory_get_different_ids() {
    let settings = "TUNE=@knomial TL_SHM_KN_RADIX=0-inf:host:3";
    assert_ne!(Call { on_device: true, ..LOCAL }.choice(settings).id, LOCAL.choice(settings).id);
}

#[test]
fn sections_apply_to_their_teams_and_transport() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("sections.conf");
    let text = "UCC_TL_UCP_TUNE=@ring\n[nnodes=1-2]\nUCC_TL_UCP_TUNE=@dbt\n\
                [team_size=4 ppn=2]\nUCC_TL_UCP_TUNE=@knomial\n[vendor=nobody]\nUCC_TL_UCP_TUNE=0\n";
    std::fs::write(&path, text).unwrap();
    let mut config = Config::from_file(&path).unwrap();
    let calls = [WIDE, Call { ppn: 3, ..WIDE }, Call { nodes: 3, ..WIDE }, LOCAL];
    let names = |config: &Config| calls.map(|call| call.under(config).unwrap().algorithm.name);
    assert_eq!(names(&config), ["knomial", "dbt", "ring", "ring"]);
    assert_eq!(names(config.clone().set("TL_UCP_USE_TUNING", "n")), ["ring"; 4]);
    assert_eq!(names(config.set("TL_UCP_TUNE", "@two_shot")), ["two_shot"; 4]);
}
