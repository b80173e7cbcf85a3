//! Holds the workspace's crates to their layers.

use std::process::Command;

/// What each package may depend on within the workspace, apart from its own tests.
const LAYERS: [(&str, &str); 11] = [
    ("ucc-plan", ""),
    ("ucc-ucx-sys", ""),
    ("ucc-base", "ucc-plan"),
    ("ucc-proto", "ucc-plan ucc-base"),
    ("ucc-core", "ucc-plan ucc-base ucc-proto"),
    ("ucc-tl-shm", "ucc-base ucc-proto"),
    ("ucc-gpu", "ucc-plan ucc-base ucc-proto ucc-core"),
    ("ucc-tl-cuda", "ucc-base ucc-gpu"),
    ("ucc-tl-ucp", "ucc-base ucc-proto ucc-ucx-sys"),
    ("ucc-cl-hier", "ucc-plan ucc-core"),
    ("ucc-rs", "ucc-plan ucc-core ucc-gpu ucc-tl-shm ucc-tl-cuda ucc-tl-ucp ucc-cl-hier"),
];
/// Every other package is a client of the facade.
const CLIENT: &str = "ucc-rs";

#[test]
fn crates_depend_only_on_the_layers_below() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]);
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    assert!(packages.iter().any(|package| package["name"] == CLIENT));
    for package in packages {
        let name = package["name"].as_str().unwrap();
        assert!(name.starts_with("ucc-"), "{name}");
        let allowed = LAYERS.iter().find(|layer| layer.0 == name).map_or(CLIENT, |layer| layer.1);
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
