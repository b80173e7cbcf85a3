//! Finds out which of a crate's top-level modules name each other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Stands for the items that the crate's root file defines itself.
const ROOT: &str = "crate";

/// A path that the source spells out, such as `super::a::B`. A `use` gives one for each leaf.
pub struct Mention {
    /// The module that it stands in, from the root down.
    pub module: Vec<String>,
    pub segments: Vec<String>,
    /// The name that a `use` gives it.
    imported_as: Option<String>,
}

/// A crate's source without its comments, strings and `#[cfg(test)]` items.
#[derive(Default)]
pub struct Source {
    pub mentions: Vec<Mention>,
    top_modules: BTreeSet<String>,
}

type Reader<'a> = &'a dyn Fn(&Path) -> Option<String>;

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|it| !matches!(it, TokenTree::Group(_)) && it.to_string() == text)
}

fn braced(token: Option<&TokenTree>) -> Option<TokenStream> {
    match token? {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group.stream()),
        _ => None,
    }
}

impl Source {
    pub fn of(root: &Path) -> Self {
        Self::read(root, &|path| std::fs::read_to_string(path).ok())
    }

    pub fn read(root: &Path, read: Reader) -> Self {
        let mut source = Self::default();
        let tokens = read(root).expect("the crate has a root").parse().unwrap();
        source.scan(tokens, &[], root.parent().unwrap(), read);
        source
    }

    fn scan(&mut self, tokens: TokenStream, module: &[String], folder: &Path, read: Reader) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let Some(first) = rest.first() {
            let item_end = || {
                let ends = |it: &TokenTree| is(Some(it), ";") || braced(Some(it)).is_some();
                rest.iter().position(ends).map_or(rest.len(), |at| at + 1)
            };
            let is_test = |it: &TokenTree| it.to_string().replace(' ', "") == "[cfg(test)]";
            let used = match first {
                _ if is(Some(first), "#") && rest.get(1).is_some_and(is_test) => item_end(),
                _ if is(Some(first), "mod") => {
                    let name = rest[1].to_string();
                    let (inner, folder) =
                        ([module, std::slice::from_ref(&name)].concat(), folder.join(&name));
                    let files: [PathBuf; 2] = [folder.with_extension("rs"), folder.join("mod.rs")];
                    let body = braced(rest.get(2))
                        .or_else(|| files.iter().find_map(|file| read(file)?.parse().ok()));
                    self.scan(
                        body.unwrap_or_else(|| panic!("no {files:?}")),
                        &inner,
                        &folder,
                        read,
                    );
                    self.top_modules.insert(inner[0].clone());
                    3
                }
                _ if is(Some(first), "use") => 1 + self.path(&rest[1..], module, Vec::new(), true),
                TokenTree::Ident(_) => self.path(rest, module, Vec::new(), false),
                TokenTree::Group(group) => {
                    self.scan(group.stream(), module, folder, read);
                    1
                }
                _ => 1,
            };
            rest = &rest[used..];
        }
    }

    /// Notes the path or tree of paths at the start of `tokens`, and returns how many it takes.
    fn path(
        &mut self,
        tokens: &[TokenTree],
        module: &[String],
        mut segments: Vec<String>,
        is_use: bool,
    ) -> usize {
        let mut at = usize::from(is(tokens.first(), "$"));
        while matches!(tokens.get(at), Some(TokenTree::Ident(_))) || is(tokens.get(at), "*") {
            segments.push(tokens[at].to_string());
            at += 1;
            if !(is(tokens.get(at), ":") && is(tokens.get(at + 1), ":")) {
                break;
            }
            at += 2;
        }
        if let Some(tree) = braced(tokens.get(at)).filter(|_| is_use) {
            for branch in Vec::from_iter(tree).split(|it| is(Some(it), ",")) {
                if !branch.is_empty() {
                    self.path(branch, module, segments.clone(), true);
                }
            }
            return at + 1;
        }
        let alias = is(tokens.get(at), "as").then(|| tokens[at + 1].to_string());
        let name = segments.iter().rfind(|it| *it != "self").cloned();
        let imported_as = alias.or(name).filter(|_| is_use);
        self.mentions.push(Mention { module: module.to_vec(), segments, imported_as });
        at
    }

    /// The top-level modules that a name in the crate's root leads to.
    fn homes(&self, name: &str) -> Vec<String> {
        if self.top_modules.contains(name) {
            return vec![name.into()];
        }
        let imports = self.mentions.iter().filter(|it| it.module.is_empty());
        let imports = Vec::from_iter(imports.filter_map(|it| Some((it.imported_as.as_ref()?, it))));
        let origins = |wanted: &str| {
            let named = imports.iter().filter(|(name, _)| *name == wanted);
            Vec::from_iter(named.filter_map(|(_, import)| import.name_in_root()))
        };
        let mut found = origins(name);
        if name == "*" {
            found.extend(self.top_modules.iter().map(String::as_str));
        } else if !found.is_empty() {
            found.retain(|origin| self.top_modules.contains(*origin));
            return found.into_iter().map(String::from).collect();
        }
        // It is the root's own, or came with a glob.
        found.extend(origins("*").into_iter().filter(|it| self.top_modules.contains(*it)));
        found.into_iter().chain([ROOT]).map(String::from).collect()
    }

    /// For each top-level module, the others that it names.
    fn edges(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut edges: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        let mut homes = BTreeMap::new();
        for mention in &self.mentions {
            let is_reexport = mention.module.is_empty() && mention.imported_as.is_some();
            if let Some(name) = mention.name_in_root().filter(|_| !is_reexport) {
                let from = mention.module.first().map_or(ROOT, String::as_str);
                let homes = homes.entry(name).or_insert_with(|| self.homes(name));
                let others = homes.iter().filter(|home| *home != from).cloned();
                edges.entry(from.into()).or_default().extend(others);
            }
        }
        edges
    }

    /// The shortest cycle through each module that is on one, as `a -> b -> a`, each once.
    pub fn cycles(&self) -> Vec<String> {
        let edges = self.edges();
        let mut cycles = BTreeSet::new();
        for start in edges.keys() {
            let (mut walks, mut seen) = (vec![vec![start.as_str()]], BTreeSet::new());
            let mut next = 0;
            while let Some(mut walk) = walks.get(next).cloned() {
                let targets = edges.get(walk[walk.len() - 1]).into_iter().flatten();
                if targets.clone().any(|target| target == start) {
                    let least = (0..walk.len()).min_by_key(|&at| walk[at]).unwrap();
                    walk.rotate_left(least);
                    cycles.insert(format!("{} -> {}", walk.join(" -> "), walk[0]));
                    break;
                }
                let unseen = targets.filter(|target| seen.insert(*target));
                walks.extend(unseen.map(|target| [&walk[..], &[target]].concat()));
                next += 1;
            }
        }
        cycles.into_iter().collect()
    }
}

impl Mention {
    /// The name that it looks up in the crate's root, if it gets there.
    fn name_in_root(&self) -> Option<&str> {
        let is_step = |it: &&String| ["crate", "self", "super"].contains(&it.as_str());
        let steps = Vec::from_iter(self.segments.iter().take_while(is_step));
        let ups = steps.iter().filter(|it| **it == "super").count();
        let reaches_root = ups >= self.module.len() || steps.iter().any(|it| *it == "crate");
        self.segments.get(steps.len()).filter(|_| reaches_root).map(String::as_str)
    }
}
