use std::time::Duration;

use proptest::prelude::*;

use super::core::*;
use super::tuning::AlgorithmName;
use super::*;

static FLAG: Setting<bool> = Setting::new("TL_SHM_SINGLE_COPY", "y", "A flag.").agreed();
static CHUNK: Setting<Bytes> = Setting::new("TL_SHM_CHUNK", "32K", "A size.");
static KNOWN: &[&dyn AnySetting] = &[&FLAG, &CHUNK];

fn config(pairs: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    for (name, value) in pairs {
        config.set(name, value);
    }
    config
}

fn from_text(bytes: impl AsRef<[u8]>) -> Result<Config> {
    file::parse(&file::decode(bytes.as_ref()).map_err(Error::invalid)?, "ucc.conf", Some("OMPI"))
}

fn differences(left: &Config, right: &Config) -> Vec<&'static str> {
    let (left, right) = (left.agreement(KNOWN), right.agreement(KNOWN));
    assert!(left.iter().map(|pair| pair.0).eq(right.iter().map(|pair| pair.0)));
    left.iter().zip(&right).filter(|(left, right)| left != right).map(|pair| pair.0.0).collect()
}

#[test]
fn every_default_is_valid() {
    for setting in SETTINGS {
        assert!(setting.check(setting.default()).is_ok(), "{}", setting.name());
    }
    assert_eq!(Config::default().get(&STALL_TIME).unwrap(), Duration::from_secs(60));
    assert_eq!(Config::default().get(&TIMEOUT).unwrap(), Duration::MAX);
}

#[test]
fn values_read_as_people_write_them() {
    for text in ["4096", "4K", "4kb", "4 KiB", "4096b", "4.0k"] {
        assert_eq!(Bytes::parse(text), Ok(Bytes(4096)), "{text}");
    }
    for text in ["", "k", "-1", "4q", "1.024", "4,096", "99999999999999T", "0x10"] {
        assert!(Bytes::parse(text).is_err(), "{text}");
    }
    for text in ["1.5", "1.5s", "1500ms", "1500000 us", "0.025m"] {
        assert_eq!(Duration::parse(text), Ok(Duration::from_millis(1500)), "{text}");
    }
    for (text, on) in [("Y", true), ("1", true), ("INFO", true), ("debug", true), ("WARN", false)] {
        assert_eq!(Switch::parse(text), Ok(Switch(on)), "{text}");
    }
    assert_eq!(Option::<bool>::parse("Auto"), Ok(None));
    assert_eq!(config(&[("TL_SHM_CHUNK", "")]).get(&CHUNK).unwrap(), Bytes(32 << 10));
}

#[test]
fn name_lists_allow_and_name() {
    let view = |text| {
        let list = NameList::parse(text).unwrap();
        (list.allows("shm"), list.names("shm"), list.allows("ucp"))
    };
    assert_eq!(view("all"), (true, false, true));
    assert_eq!(view("SHM, nccl"), (true, true, false));
    assert_eq!(view("^shm,^nccl"), (false, false, true));
    assert_eq!(view("^all"), (false, false, false));
    assert!(NameList::parse("ucp,^shm").is_err());
}

#[test]
fn a_rule_takes_its_fields_in_any_order() {
    let tune = Tune::parse("allreduce:0-4k:host:[2-8]:inf:@knomial").unwrap();
    assert_eq!(Tune::parse(" @KNOMIAL : inf:[2 - 8]:Host:0-4096:AllReduce #").unwrap(), tune);
    let rule = &tune.0[0];
    assert_eq!((&rule.sizes[..], &rule.team_sizes[..]), (&[(0, 4096)][..], &[(2, 8)][..]));
    assert_eq!(rule.score, Some(u32::MAX));
    assert_eq!(rule.algorithm, Some(AlgorithmName::Name("knomial".into())));
}

#[test]
fn a_bad_value_names_its_variable_and_its_fault() {
    for (name, value, fault) in [
        ("UCC_TL_UCP_ALLREDUCE_KN_RADIX", ":", "expected a number"),
        ("UCC_TL_UCP_ALLREDUCE_KN_RADIX", "2,4", "expected a number"),
        ("UCC_TL_UCP_TUNE", "allreduce:0-4k", "neither a score nor"),
        ("UCC_TL_UCP_TUNE", "alreduce:@ring", "did you mean allreduce?"),
        ("UCC_TL_UCP_TUNE", "allreduce:4k:@ring", "no range"),
        ("UCC_TL_MY_NET_TUNE", "8k-4k:@ring", "backwards"),
        ("UCC_CL_HIER_TUNE", "allreduce:@0,bcast:@1", "`#` separates"),
        ("UCC_TL_UCP_ALLREDUCE_SRA_KN_PIPELINE", "nfrags=0", "at least 1"),
        ("UCC_TL_SHM_SINGLE_COPY", "maybe", "y or n"),
    ] {
        let error = config(&[(name, value)]).validate(KNOWN).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!([name, value, fault].iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn misspelt_names_get_the_nearest_match() {
    for (name, value, meant) in [
        ("LOG_LEVL", "info", "UCC_LOG_LEVEL?"),
        ("TSL", "ucp", "UCC_TLS?"),
        ("TL_SMH_SINGLE_COPY", "y", "UCC_TL_SHM_SINGLE_COPY?"),
        ("TL_UCP_ALREDUCE_KN_RADIX", "2", "UCC_TL_UCP_ALLREDUCE_KN_RADIX?"),
        ("TL_UPC_TUNE", "inf", "UCC_TL_UCP_TUNE?"),
        ("TL_CUDA_TUNR", "inf", "UCC_TL_CUDA_TUNE?"),
        ("TLS", "cuda,ucx", "mean ucp?"),
        ("NOTHING_LIKE_IT", "1", "ucc_info -c"),
    ] {
        let warnings = config(&[(name, value)]).warnings(KNOWN);
        assert!(matches!(&warnings[..], [only] if only.contains(meant)), "{warnings:?}");
    }
}

#[test]
fn what_only_ucc_has_is_no_fault() {
    let names = "TL_NCCL_SYNC TL_UCP_NPOLLS MC_CUDA_STREAM CL_HIER_NET_SBGP_TLS UCX_TLS \
                 JOB_KEY TL_CUDA_SCRATCH_SIZE TL_MINE_DEPTH TL_MINE_TUNE";
    let mut config = config(&[("TLS", "sharp,nccl,mine"), ("CLS", "basic,doca_urom")]);
    for name in names.split_whitespace() {
        config.set(name, "0");
    }
    config.validate(KNOWN).unwrap();
    assert_eq!(config.warnings(KNOWN), [""; 0]);
}

#[test]
fn the_job_key_is_never_printed() {
    let printed = format!("{:?}", config(&[("JOB_KEY", "secret"), ("TLS", "shm")]));
    assert!(printed.contains("UCC_TLS=shm") && !printed.contains("secret"));
}

#[test]
fn each_source_overrides_the_weaker_ones() {
    let home = std::env::temp_dir().join(format!("ucc-config-{}", std::process::id()));
    std::fs::create_dir_all(&home).unwrap();
    std::fs::write(home.join("ucc.conf"), "UCC_NODE_ID=file\n[ppn=1]\nUCC_TUNE=inf").unwrap();
    let mut variables = BTreeMap::from([("HOME".to_owned(), home.display().to_string())]);
    let mut with = |name: &str, value: &str| {
        variables.insert(name.into(), value.into());
        Config::from_variables(&variables, Some("OMPI"), None)
    };
    let node = |config: Result<Config>| config.unwrap().get(&NODE_ID).unwrap();
    assert_eq!(node(with("TORCH_UCC_NODE_ID", "other client")), "file");
    assert_eq!(node(with("UCC_CONFIG_FILE", "")), "");
    assert!(with("UCC_CONFIG_FILE", "/no/such.conf").unwrap_err().to_string().contains("/no/such"));
    assert!(with("UCC_CONFIG_FILE", "/dev/zero").unwrap_err().to_string().contains("larger than"));
    assert_eq!(node(with("UCC_CONFIG_FILE", "auto")), "file");
    assert_eq!(node(with("UCC_NODE_ID", "plain")), "plain");
    assert_eq!(node(with("OMPI_UCC_NODE_ID", "client")), "client");
    let mut config = with("UCC_TUNE", "@ring").unwrap();
    assert!(config.sections[0].entries.is_empty());
    assert_eq!(config.set("ucc_node_id", "program").get(&NODE_ID).unwrap(), "program");
    std::fs::remove_dir_all(home).unwrap();
}

#[test]
fn files_read_the_same_however_they_are_saved() {
    let clean = "UCC_TLS=shm,ucp\nUCC_TL_SHM_SINGLE_COPY=n\n[team_size=2-4 nnodes=1]\n\
                 UCC_TL_UCP_TUNE=allreduce:0-4k:@0#bcast:@1\n";
    let typed = "# Réglages\n\n  export ucc_tls = \"ucp, shm\"  # both\n; off\n\
                 UCC_TL_SHM_SINGLE_COPY=y\nOMPI_UCC_TL_SHM_SINGLE_COPY\t=\t'No' ; slow here\n\
                 [ team_size = 2-4, nnodes=1 ] # small\n\
                 UCC_TL_UCP_TUNE=allreduce:0-4KB:@0#bcast:@1 # note: measured";
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let reference = from_text(clean).unwrap();
    assert_eq!(differences(&reference, &Config::default()).len(), 3);
    for variant in [typed.into(), utf16, windows.into(), clean.replace('\n', "\r").into()] {
        let config = from_text(variant).unwrap();
        assert_eq!(differences(&config, &reference), [""; 0]);
        assert_eq!(config.warnings(KNOWN), [""; 0]);
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let error = from_text(Vec::from_iter("UCC_TLS=shm\n".encode_utf16().flat_map(unit)));
        assert!(error.unwrap_err().to_string().contains("UTF-16 without a byte-order mark"));
    }
}

#[test]
fn what_looks_like_something_else_or_never_applies_is_warned_of() {
    for (text, warning) in [
        ("[vendor=adm]", "line 1 never applies: vendor=adm is none of intel, amd, nvidia"),
        ("[vendor=amd model=skylake]", "model=skylake is none of naples, rome, milan, genoa"),
        ("[model=zen5]", "model=zen5 is none of sandybridge,"),
        ("UCC_TUNE=allreduce:@ring # bcast:@1", "takes `# bcast:@1` as a rule"),
        ("UCC_TUNE= # bcast:@1", "takes `# bcast:@1` as a rule"),
        ("UCC_CL_BASIC_TLS=upc", "did you mean ucp?"),
    ] {
        let warnings = from_text(text).unwrap().warnings(KNOWN);
        assert!(matches!(&warnings[..], [only] if only.contains(warning)), "{warnings:?}");
    }
    let fine = "UCC_TUNE=@ring # measured\n[vendor=AMD]\n[model=grace]\n[vendor=amd model=unknown]";
    assert_eq!(from_text(fine).unwrap().warnings(KNOWN), [""; 0]);
}

#[test]
fn a_bad_line_is_named() {
    for line in ["UCC_TLS ucp", "[ppn=2", "[cores=2]", "[ppn=many]", "UCC_CLS=hier", "UCC_TLS=^"] {
        let config = from_text(format!("UCC_CLS=basic\n{line}"));
        let error = config.and_then(|config| config.validate(KNOWN)).unwrap_err();
        assert!(error.to_string().contains("ucc.conf, line 2"), "{error}");
    }
    let misplaced = from_text("[ppn=2]\nUCC_TLS=ucp").unwrap().warnings(KNOWN);
    assert!(misplaced[0].contains("no effect in a section"));
}

#[test]
fn agreement_names_the_setting_that_differs() {
    let same = config(&[("TL_SHM_SINGLE_COPY", "1"), ("TL_SHM_CHUNK", "1"), ("TL_UCP_TUNE", "")]);
    assert_eq!(differences(&same, &Config::default()), [""; 0]);
    for (name, value, shown) in [
        ("TL_SHM_SINGLE_COPY", "n", "TL_SHM_SINGLE_COPY"),
        ("CLS", "basic", "CLS"),
        ("TL_UCP_TUNE", "@ring", "TL_<NAME>_TUNE"),
        ("TL_UCP_BCAST_KN_RADIX", "3", "TL_<NAME>_BCAST_KN_RADIX"),
    ] {
        assert_eq!(differences(&config(&[(name, value)]), &same), [shown]);
    }
}

#[test]
fn ranks_whose_cpus_match_different_sections_disagree() {
    let on = |cpuinfo: &str| Config {
        machine: Some(Machine::from_cpuinfo(cpuinfo)),
        ..from_text("[vendor=AMD model=rome]\nUCC_TL_UCP_KN_RADIX=3").unwrap()
    };
    let rome = on("vendor_id\t: AuthenticAMD\ncpu family\t: 23\nmodel\t\t: 49\nmodel name\t: EPYC");
    let skylake = on("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85");
    let grace = on("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f");
    assert_eq!(grace.machine, Some(Machine { vendor: "nvidia", model: "grace", sockets: 1 }));
    assert!(differences(&rome, &skylake)[0].starts_with("CONFIG_FILE"));
    assert_eq!(differences(&grace, &skylake), [""; 0]);
}

/// Text made of the grammars' own pieces, which gets further into them than random bytes do.
const JUMBLE: &str = "(allreduce|host|inf|auto|nfrags|thresh|ppn|UCC_TUNE|UCC_TL_UCP_KN_RADIX|\
                      [0-9]{1,3}|9{25}|[-:#@,=^.;kKé\"' \n\\[\\]]){0,16}";

proptest! {
    #[test]
    fn any_value_is_read_or_refused_by_name(value in JUMBLE) {
        for setting in SETTINGS.iter().chain(KNOWN) {
            let name = setting.name().replace("<NAME>", "UCP");
            if let Err(error) = config(&[(&name, &value)]).validate(KNOWN) {
                prop_assert!(error.to_string().contains(&name));
            }
        }
    }

    #[test]
    fn any_file_is_read_or_refused_by_line(text in JUMBLE, bytes: Vec<u8>) {
        for contents in [text.as_bytes(), &bytes] {
            if let Err(error) = from_text(contents).and_then(|config| config.validate(KNOWN)) {
                prop_assert!(["ucc.conf, line", "zero bytes"].iter().any(|it| error.to_string().contains(it)));
            }
        }
    }

    #[test]
    fn units_scale_exactly(number in 0..1usize << 20, unit in 0..4usize) {
        let bytes = Bytes::parse(&format!("{number}{}", ["", "k", "MB", " GiB"][unit]));
        prop_assert_eq!(bytes, Ok(Bytes(number << (10 * unit))));
        let time = Duration::parse(&format!("{number}{}", ["ns", "us", "ms", ""][unit]));
        prop_assert_eq!(time, Ok(Duration::from_nanos(number as u64 * 1000u64.pow(unit as u32))));
    }

    #[test]
    fn the_order_of_fields_does_not_matter(
        fields in Just(["bcast,reduce", "1k-2k,4k-inf", "cuda", "[3,5-9]", "17", "@2"]).prop_shuffle(),
    ) {
        let usual = Tune::parse("reduce,bcast:1k-2k,4k-inf:cuda:[3,5-9]:17:@2").unwrap();
        prop_assert_eq!(Tune::parse(&fields.join(":")), Ok(usual));
    }

    #[test]
    fn the_first_range_that_holds_a_size_counts(edge in 0..50usize, bytes in 0..120usize, on_device: bool) {
        let radix = BySize::parse(&format!("0-{edge}:host:3,{edge}-100::5,7")).unwrap();
        let expected = match bytes {
            _ if bytes <= edge && !on_device => 3,
            _ if (edge..=100).contains(&bytes) => 5,
            _ => 7,
        };
        prop_assert_eq!(radix.at(bytes, on_device), Some(expected));
    }
}
