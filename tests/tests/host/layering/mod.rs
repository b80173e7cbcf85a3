//! Holds the workspace's crates, and the modules within each, to their layers.

mod modules;

use std::path::Path;
use std::process::Command;

use modules::Source;
use serde_json::Value;

/// What each package may depend on within the workspace, apart from its own tests.
const LAYERS: [(&str, &str); 12] = [
    ("ucc-plan", ""),
    ("ucc-ucx-sys", ""),
    ("ucc-base", "ucc-plan"),
    ("ucc-proto", "ucc-plan ucc-base"),
    ("ucc-status", "ucc-base ucc-proto"),
    ("ucc-core", "ucc-plan ucc-base ucc-proto ucc-status"),
    ("ucc-gpu", "ucc-plan ucc-base ucc-proto ucc-core"),
    ("ucc-tl-shm", "ucc-base ucc-proto"),
    ("ucc-tl-ucp", "ucc-base ucc-proto ucc-ucx-sys"),
    ("ucc-tl-cuda", "ucc-base ucc-gpu"),
    ("ucc-cl-hier", "ucc-plan"),
    (
        FACADE,
        "ucc-plan ucc-base ucc-proto ucc-status ucc-core ucc-gpu ucc-tl-shm ucc-tl-cuda ucc-tl-ucp ucc-cl-hier",
    ),
];
/// Every other package is a client of this one.
const FACADE: &str = "ucc-rs";

fn packages() -> Vec<Value> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]);
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    assert!(packages.iter().any(|package| package["name"] == FACADE));
    packages.clone()
}

/// The root files of a package's library and programs.
fn roots(package: &Value) -> impl Iterator<Item = &Path> {
    let is_product = |target: &&Value| {
        !["test", "bench", "example", "custom-build"].iter().any(|kind| target["kind"][0] == *kind)
    };
    let targets = package["targets"].as_array().unwrap().iter().filter(is_product);
    targets.map(|target| Path::new(target["src_path"].as_str().unwrap()))
}

#[test]
fn crates_depend_only_on_the_layers_below() {
    for package in packages() {
        let name = package["name"].as_str().unwrap();
        assert!(name.starts_with("ucc-"), "{name}");
        let allowed = LAYERS.iter().find(|layer| layer.0 == name).map_or(FACADE, |layer| layer.1);
        let dependencies = package["dependencies"].as_array().unwrap();
        for dependency in
            dependencies.iter().filter(|it| it["path"].is_string() && it["kind"] != "dev")
        {
            let dependency = dependency["name"].as_str().unwrap();
            assert!(
                allowed.split(' ').any(|it| it == dependency),
                "{name} depends on {dependency}"
            );
        }
    }
}

#[test]
fn the_protocol_has_no_lock_clock_or_thread() {
    const BANNED: [&str; 12] = [
        "Mutex",
        "RwLock",
        "Condvar",
        "OnceLock",
        "LazyLock",
        "parking_lot",
        "Instant",
        "SystemTime",
        "coarse_clock",
        "libc",
        "thread",
        "thread_local",
    ];
    let package = packages().into_iter().find(|package| package["name"] == "ucc-proto").unwrap();
    let source = Source::of(roots(&package).next().unwrap());
    assert!(source.mentions.iter().any(|mention| mention.segments == ["Endpoint"]));
    for mention in source.mentions {
        let banned = mention.segments.iter().find(|name| BANNED.contains(&name.as_str()));
        assert_eq!(banned, None, "in ucc_proto::{}", mention.module.join("::"));
    }
}

#[test]
fn no_crate_has_a_cycle_between_its_modules() {
    let mut cycles = String::new();
    for root in packages().iter().flat_map(roots) {
        for cycle in Source::of(root).cycles() {
            cycles += &format!("\n{}: {cycle}", root.display());
        }
    }
    assert!(cycles.is_empty(), "{cycles}");
}

#[test]
fn a_planted_cycle_is_found_however_it_is_spelled() {
    let cycles = |root: &str, inner: &str| {
        let files = [
            ("lib.rs", &*format!("mod a; mod b; mod c; {root}")),
            ("a.rs", "use crate::{b::B, c};"),
            ("b/mod.rs", "mod inner; pub struct B;"),
            ("b/inner.rs", inner),
            ("c.rs", ""),
        ];
        let read = |path: &Path| Some(files.iter().find(|it| path == Path::new(it.0))?.1.into());
        Source::read(Path::new("lib.rs"), &read).cycles()
    };
    for (root, inner) in [
        ("", "use crate::a::A;"),
        ("", "use crate::{c, a::{self, A}};"),
        ("", "use crate::*;"),
        ("", "fn f() { g(super::super::a::f()) }"),
        ("", "macro_rules! m { () => { $crate::a::f() } }"),
        ("pub use a::A;", "use crate::A;"),
        ("pub use self::a::{deep::A as Other};", "fn f(_: crate::Other) {}"),
        ("pub use a::*;", "use crate::A;"),
    ] {
        assert_eq!(cycles(root, inner)[..1], ["a -> b -> a"], "{root} {inner}");
    }
    assert_eq!(cycles("fn f() { a::g() }", "use crate::f;"), ["a -> b -> crate -> a"]);
    for (root, inner) in [
        ("pub use a::A; pub use c::C;", "use crate::C; use super::a;"),
        ("pub use other::A;", "use crate::A;"),
        ("", "/// [`crate::a`]\nconst TEXT: &str = \"crate::a\";"),
        ("", "#[cfg(test)] mod tests { use crate::a; }"),
    ] {
        assert_eq!(cycles(root, inner), [""; 0], "{root} {inner}");
    }
}
