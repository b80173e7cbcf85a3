//! `ucc_info`, each time in an environment of its own.

use std::path::Path;
use std::process::Command;

/// The exit code, the output and the errors.
fn run(flags: &str, variables: &[(&str, &str)]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucc_info"));
    command.env_clear().envs(variables.iter().copied()).args(flags.split_whitespace());
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, errors)
}

/// The output of a run that must succeed without a warning.
fn output(flags: &str, variables: &[(&str, &str)]) -> String {
    let (code, out, errors) = run(flags, variables);
    assert_eq!((code, errors.as_str()), (0, ""));
    out
}

/// The words of the first line that has `marker`.
fn line(text: &str, marker: &str) -> String {
    let line = text.lines().find(|line| line.contains(marker));
    let line = line.unwrap_or_else(|| panic!("no `{marker}` in:\n{text}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn the_version_shows_whatever_the_settings() {
    for flag in ["-v", "-V", "--version"] {
        assert!(output(flag, &[("UCC_TLS", "^")]).contains(env!("CARGO_PKG_VERSION")));
    }
}

#[test]
fn scores_and_the_build_have_the_forms_of_ucc() {
    assert_eq!(line(&output("-s", &[]), "CLs"), "Default CLs scores: basic=10 hier=50");
    let build = output("-b", &[]);
    assert!(build.lines().all(|line| line.starts_with("#define ")), "{build}");
    assert!(line(&build, "COMPILER").contains("rustc 1."));
    assert!(line(&build, "TARGET").contains(std::env::consts::ARCH));
}

#[test]
fn components_say_why_they_are_not_usable() {
    let text = output("", &[("UCC_TLS", "^cuda,ucp"), ("UCC_CLS", "basic")]);
    assert_eq!(line(&text, "tl/cuda"), "tl/cuda not usable UCC_TLS leaves it out");
    assert_eq!(line(&text, "cl/hier"), "cl/hier not usable UCC_CLS leaves it out");
    assert!(line(&text, "cl/basic").starts_with("cl/basic usable"));
}

#[test]
fn algorithms_have_the_numbers_of_ucc() {
    let text = output("-A", &[]);
    assert!(line(&text, "sra_knomial").starts_with("1 : sra_knomial :"));
    assert!(line(&text, " rab ").starts_with("0 : rab :"));
    assert!(line(&text, "two_shot").starts_with("- : two_shot :"));
}

/// Each sample is a release's `ucc_info -c`, less its help, with `UCP` for `<NAME>`. It never changes.
#[test]
fn released_settings_keep_their_names_and_values() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    for release in std::fs::read_dir(samples).unwrap() {
        let path = release.unwrap().path().join("ucc.conf");
        let listed = output("-c", &[("UCC_CONFIG_FILE", path.to_str().unwrap())]);
        let sample = std::fs::read_to_string(&path).unwrap();
        for setting in sample.lines().filter(|line| !line.starts_with("UCC_CONFIG_FILE=")) {
            assert!(listed.lines().any(|line| line == setting), "{setting}");
        }
    }
}

#[test]
fn the_listed_settings_load_as_a_file() {
    let tune = "allreduce:0-4k:@0#bcast:@dbt";
    let listed = output("-caf", &[("UCC_TL_UCP_TUNE", tune), ("UCC_TIMEOUT", "5s")]);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("listed.conf");
    std::fs::write(&path, &listed).unwrap();
    let again = output("-c", &[("UCC_CONFIG_FILE", path.to_str().unwrap())]);
    for text in [listed, again] {
        for wanted in [&format!("UCC_TL_UCP_TUNE={tune}"), "UCC_TIMEOUT=5s", "UCC_TLS=all"] {
            assert!(text.lines().any(|line| line == wanted), "{wanted}");
        }
    }
}

#[test]
fn a_misspelt_name_gets_one_warning() {
    let (code, _, errors) = run("-c", &[("UCC_STAL_TIME", "5")]);
    assert_eq!((code, errors.lines().count()), (0, 1));
    assert!(errors.contains("did you mean UCC_STALL_TIME?"), "{errors}");
    assert_eq!(run("-c", &[("UCC_STAL_TIME", "5"), ("UCC_LOG_LEVEL", "ERROR")]).2, "");
}

#[test]
fn explain_counts_the_selected_plans() {
    let call = "--explain allreduce --size 1M --nodes 4 --ppn 1";
    let text =
        output(call, &[("UCC_TL_UCP_TUNE", "allreduce:@knomial"), ("UCC_TL_UCP_KN_RADIX", "2")]);
    assert_eq!(line(&text, "selected:"), "selected: basic/knomial, radix 2");

    // Each of 4 ranks sends 6 quarters of the vector, and talks to its 2 neighbours.
    let text = output(&call.replace("1M", "4K"), &[("UCC_TL_UCP_TUNE", "@ring")]);
    assert_eq!(line(&text, "*"), "* basic/ring 6 24 24 24576 2 follows from UCC_TL_UCP_TUNE");

    let text = output("--explain alltoall --size 100 --nodes 2 --ppn 2 --compare", &[]);
    assert!(line(&text, "basic/direct").contains("basic/direct 1 12 8 800 2"), "{text}");

    let text = output("--explain bcast --ppn 2", &[("UCC_CL_BASIC_TLS", "ucp")]);
    assert_eq!(line(&text, "transports:"), "transports: ucp");
}

#[test]
fn explain_shows_the_busiest_link_and_the_signals_of_a_gpu_call() {
    let explain = |call: &str| output(&format!("--explain {call} --ppn 8 --memory cuda"), &[]);
    let text = explain("alltoall --size 1000");
    assert!(line(&text, "rounds").ends_with("busiest link bytes flag writes flag waits why"));
    assert!(line(&text, "*").starts_with("* basic/direct 1 56 0 0 0 7000 3 14"), "{text}");
    let text = explain("bcast --size 64M --compare");
    assert!(line(&text, "basic/direct").contains(&format!(" {} 3 7 ", 7 * (64 << 20))), "{text}");
    assert!(line(&explain("bcast --nodes 2"), "rounds").ends_with("busiest link bytes why"));
    assert!(line(&explain("allreduce --size 1T --compare"), "*").contains("two_shot"));
}

#[test]
fn explain_shows_few_rounds_for_small_calls_at_scale() {
    let text = output("--explain allreduce --nodes 512 --ppn 8", &[]);
    let rounds: usize = line(&text, "*").split(' ').nth(2).unwrap().parse().unwrap();
    assert!((2..=24).contains(&rounds), "{text}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (flags, variable, cause) in [
        ("--explain alreduce", None, "expected one of allgather"),
        ("--explain bcast --size 4q", None, "expected a size"),
        ("--explain bcast --size inf", None, "the most is 1T"),
        ("--explain bcast --nodes 0", None, "--nodes"),
        ("--explain bcast --nodes 9999 --ppn 9999", None, "at most 16384"),
        ("--nodes 2", None, "--explain"),
        ("--explain bcast --nodes 2", Some(("UCC_TLS", "shm")), "needs ucp"),
        ("--explain bcast", Some(("UCC_TUNE", "bcast:0")), "UCC_TUNE gives it the score 0"),
        ("-c", Some(("UCC_TL_UCP_ALLREDUCE_KN_RADIX", ":")), "UCC_TL_UCP_ALLREDUCE_KN_RADIX"),
        ("-c", Some(("UCC_TL_UCP_TUNE", "bcast:@rab")), "there is no @rab"),
        ("-c", Some(("UCC_CONFIG_FILE", "/")), "cannot read /"),
    ] {
        let (code, out, errors) = run(flags, variable.as_slice());
        assert!(code != 0 && out.is_empty() && errors.contains(cause), "{flags}: {errors}");
    }
}

#[test]
fn the_settings_page_is_up_to_date() {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/settings.md");
    assert!(
        std::fs::read_to_string(page).unwrap() == output("--markdown", &[]),
        "run: cargo run -p ucc-tools --bin ucc_info -- --markdown > docs/settings.md"
    );
}
