//! The lists of components, settings and algorithms.

use ucc::internals::config::AnySetting;
use ucc::{Collective, Component, Config, Result, internals};

use crate::table::table;

const PAGE_HEAD: &str = "\
# Settings

<!-- Written by: cargo run -p ucc-tools --bin ucc_info -- --markdown > docs/settings.md -->

Set these in the environment, in a [`ucc.conf`](tuning.md#the-configuration-file) or with `Config::set`.
`ucc_info -c` shows the values in effect. `<NAME>` stands for a transport: `SHM`, `UCP`, `CUDA` or your own.

- A setting marked *agreed* must be equal on all ranks. Otherwise making a team fails, and names it.
- A bad value is an error that names the setting. An unknown name gets one warning, with the nearest match.
- UCC's other settings are accepted and have no effect.
- `y`, `yes`, `on`, `true` and `1` are the same. Sizes count in powers of 1,024.
- The variables that start a job (`UCC_RANK`, `UCC_WORLD_SIZE`, `UCC_JOB_KEY`, `UCC_MASTER_ADDR`, `UCC_MASTER_PORT`)
  are read from the environment alone: see [Launching](launching.md#what-is-detected).
";

/// In the form of UCC's, which prints its `config.h`.
pub fn build() -> String {
    let facts = [
        ("PACKAGE_NAME", "ucc-rs"),
        ("PACKAGE_VERSION", env!("CARGO_PKG_VERSION")),
        ("COMPILER", env!("BUILD_COMPILER")),
        ("OPT_LEVEL", env!("BUILD_OPT_LEVEL")),
        ("TARGET", env!("BUILD_TARGET")),
        ("TARGET_FEATURES", env!("BUILD_CARGO_CFG_TARGET_FEATURE")),
    ];
    let facts = facts.map(|(name, value)| (name, format!("{value:?}")));
    // Every build has both, and loads their libraries when it runs.
    let parts = ["HAVE_CUDA", "HAVE_UCX"].map(|name| (name, "1".into()));
    let line = |(name, value)| format!("#define {name:<25} {value}\n");
    facts.into_iter().chain(parts).map(line).collect()
}

pub fn scores() -> String {
    let layers = internals::layers();
    let scores = layers.iter().map(|layer| format!(" {}={}", layer.name, layer.usual_score()));
    format!(
        "Default CLs scores:{}\nDefault TLs scores: none, since where two ranks are decides their transport\n",
        scores.collect::<String>()
    )
}

const AS_ABOVE: &str = "as above";

pub fn components(config: &Config) -> Result<String> {
    let row = |component: Component| {
        let (state, detail) = match component.status {
            Ok(detail) => ("usable", detail),
            Err(cause) => ("not usable", cause.to_string()),
        };
        let kind = if component.is_transport { "tl" } else { "cl" };
        vec![format!("{kind}/{}", component.name), state.into(), detail]
    };
    Ok(table(&ucc::components(config)?.into_iter().map(row).collect::<Vec<_>>(), 0..0))
}

/// The output is a valid configuration file.
pub fn settings(config: &Config) -> String {
    let entry = |setting: &dyn AnySetting| {
        let (name, default) = (setting.name(), setting.default());
        let agreed = if setting.is_agreed() { "; the same on all ranks" } else { "" };
        let mut text = format!("# {}\n# syntax: {}{agreed}\n", setting.help(), setting.syntax());
        let given: Vec<_> = config.given(setting).collect();
        if given.is_empty() && !name.contains('<') {
            return text + &format!("UCC_{name}={default}\n");
        }
        text += &format!("# UCC_{name}={default}\n");
        text.extend(given.iter().map(|(name, value)| format!("UCC_{name}={value}\n")));
        text
    };
    internals::settings().into_iter().map(entry).collect::<Vec<_>>().join("\n")
}

fn heading(setting: &dyn AnySetting) -> String {
    match setting.name().split('_').collect::<Vec<_>>()[..] {
        ["TL", "<NAME>", ..] | ["CL", ..] | ["TUNE"] => "Selection".into(),
        ["TL", transport, ..] => format!("tl/{}", transport.to_lowercase()),
        _ => "General".into(),
    }
}

pub fn settings_page() -> String {
    let mut settings = internals::settings();
    settings.sort_by_key(|setting| heading(*setting));
    let mut page = PAGE_HEAD.to_owned();
    for group in settings.chunk_by(|left, right| heading(*left) == heading(*right)) {
        page += &format!("\n## {}\n\n", heading(group[0]));
        page += "| Setting | Default | Values | Meaning |\n|---|---|---|---|\n";
        let mut above = String::new();
        for setting in group {
            let default = match setting.default() {
                "" => "empty".into(),
                default => format!("`{default}`"),
            };
            let agreed = if setting.is_agreed() { " *Agreed.*" } else { "" };
            let (name, syntax, help) = (setting.name(), setting.syntax(), setting.help());
            let repeats = syntax.len() > AS_ABOVE.len() && syntax == above;
            above = syntax;
            let [syntax, help] = [if repeats { AS_ABOVE } else { &above }, help]
                .map(|text| text.replace('|', "\\|").replace('<', "\\<"));
            page += &format!("| `UCC_{name}` | {default} | {syntax} | {help}{agreed} |\n");
        }
    }
    page
}

pub fn algorithms() -> String {
    let mut text = String::new();
    for layer in internals::layers() {
        text += &format!("cl/{} algorithms:\n", layer.name);
        for collective in Collective::ALL {
            let mut own: Vec<_> =
                layer.algorithms.iter().filter(|each| each.collective == collective).collect();
            own.sort_by_key(|algorithm| algorithm.ucc_number.unwrap_or(u32::MAX));
            if !own.is_empty() {
                text += &format!("  {collective}\n");
            }
            for algorithm in own {
                let number = algorithm.ucc_number.map_or("-".into(), |number| number.to_string());
                let alias = algorithm.alias.map(|alias| format!(" (also @{alias})"));
                let (name, summary) = (algorithm.name, algorithm.summary);
                text += &format!(
                    "    {number} : {name:>16} : {summary}{}\n",
                    alias.unwrap_or_default()
                );
            }
        }
    }
    text
}
