//! The header, the exported symbols and the installation.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use crate::header::Header;
use crate::support::*;

const HEADER: &str = "include/ucc/api/ucc.h";

/// Types that UCC leaves unnamed, each with a field that has it.
const UNNAMED: [(&str, &str); 4] = [
    ("ucc_generic_dt_reduce_t", "ucc_generic_dt_ops_t *)0)->reduce"),
    ("ucc_coll_side_t", "ucc_coll_args_t *)0)->src"),
    ("ucc_active_set_t", "ucc_coll_args_t *)0)->active_set"),
    ("ucc_coll_memh_t", "ucc_coll_args_t *)0)->src_memh"),
];

#[test]
fn header_is_current() {
    let generated = Header::generate().text;
    if std::env::var_os("UCC_TEST_BLESS").is_some() {
        std::fs::write(source(HEADER), &generated).unwrap();
    }
    let is_current = std::fs::read_to_string(source(HEADER)).unwrap() == generated;
    assert!(is_current, "{HEADER} is stale; run this test with UCC_TEST_BLESS=1");
}

#[test]
fn header_is_valid_c_and_cpp() {
    for (compiler, language) in [("cc", ["-xc", "-std=c11"]), ("c++", ["-xc++", "-std=c++11"])] {
        let strict = ["-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Werror"];
        succeed(Command::new(compiler).args(language).args(strict).arg(source(HEADER)));
    }
}

#[test]
fn exports_the_38_functions_under_the_soname() {
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library()));
    let exported: BTreeSet<_> = symbols.lines().filter_map(|it| it.rsplit(' ').next()).collect();
    assert_eq!(exported, Header::generate().functions.keys().map(String::as_str).collect());
    assert_eq!(exported.len(), 38);
    let dynamic = succeed(Command::new("readelf").arg("-d").arg(library()));
    assert!(dynamic.lines().any(|it| it.contains("SONAME") && it.contains("[libucc.so.1]")));
}

/// A program that prints every size, offset and constant, and compiles only if each function has
/// the type that we give it.
fn probe(header: &Header) -> String {
    let mut lines = vec!["#include <ucc/api/ucc.h>".to_string()];
    lines.extend(UNNAMED.map(|(name, field)| format!("#define {name} __typeof__((({field})")));
    lines.push(
        r#"#define SHOW(number) printf("%s = %lld\n", #number, (long long)(number));"#.into(),
    );
    lines.extend(header.functions.iter().map(|(name, pointer)| format!("{pointer} = {name};")));
    lines.push("int main(void) { puts(UCC_VERSION_STRING);".into());
    let macros = ["UCC_API_VERSION", "UCC_BIT(40)", "UCC_MASK(40)", "UCC_PREDEFINED_DT(5)"];
    let constants = header.constants.iter().map(String::as_str).chain(macros);
    lines.extend(constants.map(|name| format!("SHOW({name}) SHOW(sizeof({name}))")));
    for (name, fields) in &header.types {
        lines.push(format!("SHOW(sizeof({name})) SHOW(_Alignof({name}))"));
        for field in fields {
            lines.push(format!(
                "SHOW(offsetof({name}, {field})) SHOW(sizeof((({name} *)0)->{field}))"
            ));
        }
    }
    lines.join("\n") + "\n}\n"
}

/// The names that start with `ucc_` or `UCC_` in a header and those it includes.
fn names_in(include: &Path) -> BTreeSet<String> {
    let mut preprocessor = Command::new("cc");
    preprocessor.args(["-E", "-P", "-dD", "-I"]).arg(include).arg(include.join("ucc/api/ucc.h"));
    let text = succeed(&mut preprocessor);
    let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter(|word| word.to_lowercase().starts_with("ucc_")).map(String::from).collect()
}

#[test]
#[ignore = "needs MPI"]
fn layouts_and_constants_are_those_of_ucc() {
    let (ours, theirs) = (source("include"), open_mpi_prefix().join("include"));
    std::fs::write(scratch("probe.c"), probe(&Header::generate())).unwrap();
    let facts = |name, include: &Path| {
        let program =
            compile(name, |cc| cc.arg("-I").arg(include).arg(scratch("probe.c")).arg(library()));
        succeed(watched(program).env("LD_LIBRARY_PATH", &*LIBRARY_FOLDER))
    };
    let (our_facts, their_facts) = (facts("probe-ours", &ours), facts("probe-theirs", &theirs));
    assert_says(&our_facts, &["sizeof(ucc_coll_args_t) = 200\n", "UCC_ERR_TIMED_OUT = -8\n"]);
    for (our_fact, their_fact) in our_facts.lines().zip(their_facts.lines()) {
        assert_eq!(our_fact, their_fact);
    }
    let missing: Vec<_> = names_in(&theirs).difference(&names_in(&ours)).cloned().collect();
    assert_eq!(missing, ["UCC_DEF_H_", "UCC_GIT_REVISION", "UCC_STATUS_H_"]);
}

#[test]
fn the_example_builds_against_an_installation() {
    let prefix = scratch("prefix");
    let _ = std::fs::remove_dir_all(&prefix);
    succeed(Command::new(source("../scripts/install-c")).arg(&prefix).arg(library()));

    // What pkg-config would make of the file, which spares this test one more tool.
    let package = std::fs::read_to_string(prefix.join("lib/pkgconfig/ucc.pc")).unwrap();
    let value = |key| package.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    let expand = |flag: &str| {
        let flag = flag.replace("${libdir}", value("libdir="));
        flag.replace("${includedir}", value("includedir=")).replace("${prefix}", value("prefix="))
    };
    let flags = value("Cflags:").split_whitespace().chain(value("Libs:").split_whitespace());
    let example =
        compile("allreduce", |cc| cc.arg(source("examples/allreduce.c")).args(flags.map(expand)));
    let output = succeed(watched(example).env_remove("LD_LIBRARY_PATH"));
    assert_says(&output, &["rank 0: the sum is 10", "rank 3: the sum is 10"]);
}
