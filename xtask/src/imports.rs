//! Checks that modules import one way.
//!
//! A crate's top-level modules may use only those that its `lib.rs` lists above them. Further down,
//! the folders that share a parent may not use one another in a cycle. `compat` is exempt: it keeps
//! the paths of earlier releases, wherever their items now live.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::shell::workspace;

const CRATES: [&str; 2] = ["policies/src", "agent/src"];
const EXEMPT: &str = "compat";

/// A module's or an item's path from the root of its crate.
type ModulePath = Vec<String>;
/// The source code of each module of a crate.
type Sources = BTreeMap<ModulePath, String>;

pub fn check() -> Result<()> {
    for root in CRATES {
        let mut sources = Sources::new();
        read_folder(&workspace().join(root), &[], &mut sources)?;
        let faults = faults(&sources)?;
        ensure!(faults.is_empty(), "in {root}:\n{}", Vec::from_iter(faults).join("\n"));
    }
    Ok(())
}

fn read_folder(folder: &Path, module: &[String], sources: &mut Sources) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_folders_own = name == "mod" || name == "lib";
        let own: Vec<_> = module.iter().cloned().chain((!is_folders_own).then_some(name)).collect();
        if path.is_dir() {
            read_folder(&path, &own, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(own, fs::read_to_string(&path)?);
        }
    }
    Ok(())
}

/// A sentence for each import that goes the wrong way.
fn faults(sources: &Sources) -> Result<BTreeSet<String>> {
    let root = sources.get(&Vec::new()).map_or("", String::as_str);
    let rank = |name: &String| root.find(&format!("mod {name};"));
    let is_folder =
        |path: &[String]| sources.keys().any(|it| it.len() > path.len() && it.starts_with(path));
    let (mut faults, mut between_folders) = (BTreeSet::new(), BTreeSet::new());
    for (module, source) in sources {
        let tokens = source.parse().map_err(|error| anyhow::anyhow!("{module:?}: {error}"))?;
        for target in paths_in(tokens, module) {
            let Some(fork) = module.iter().zip(&target).position(|(a, b)| a != b) else { continue };
            let (from, to) = (&module[..=fork], &target[..=fork]);
            if from[0] == EXEMPT || to[0] == EXEMPT {
                continue;
            }
            if fork == 0 && rank(&to[0]).is_none_or(|below| Some(below) > rank(&from[0])) {
                let (module, to) = (module.join("::"), &to[0]);
                faults.insert(format!("{module} uses {to}, which lib.rs does not list above it"));
            } else if fork > 0 && is_folder(from) && is_folder(to) {
                between_folders.insert((from.join("::"), to.join("::")));
            }
        }
    }
    let cycles = only_cycles(between_folders).into_iter();
    faults.extend(cycles.map(|(from, to)| format!("{from} uses {to}, in a cycle")));
    Ok(faults)
}

/// Removes the edges that start or end a chain, until only cycles are left.
fn only_cycles(mut edges: BTreeSet<(String, String)>) -> BTreeSet<(String, String)> {
    loop {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let count = edges.len();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
        if edges.len() == count {
            return edges;
        }
    }
}

/// Every path in the code of `module` that begins with `crate` or `super`, made absolute.
fn paths_in(tokens: TokenStream, module: &[String]) -> Vec<ModulePath> {
    let (tokens, mut paths) = (Vec::from_iter(tokens), Vec::new());
    for (index, token) in tokens.iter().enumerate() {
        let goes_on_a_path = index > 0
            && is_punctuation(&tokens[index - 1], ':')
            && index > 1
            && is_punctuation(&tokens[index - 2], ':');
        match token {
            TokenTree::Group(group) => paths.extend(paths_in(group.stream(), module)),
            TokenTree::Ident(name) if (name == "crate" || name == "super") && !goes_on_a_path => {
                follow(&tokens[index..], module.to_vec(), &mut paths);
            }
            _ => {}
        }
    }
    paths
}

/// Follows a path from `base`, into each branch of a `{a, b}`.
fn follow(tokens: &[TokenTree], mut base: ModulePath, paths: &mut Vec<ModulePath>) {
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let inner = Vec::from_iter(group.stream());
            for branch in inner.split(|token| is_punctuation(token, ',')) {
                follow(branch, base.clone(), paths);
            }
        }
        [TokenTree::Ident(name), rest @ ..] => {
            match name.to_string().as_str() {
                "crate" => base.clear(),
                "super" => drop(base.pop()),
                "self" => {}
                name => base.push(name.into()),
            }
            match rest {
                [a, b, rest @ ..] if is_punctuation(a, ':') && is_punctuation(b, ':') => {
                    follow(rest, base, paths);
                }
                _ => paths.push(base),
            }
        }
        _ => paths.push(base),
    }
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == character)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults_of(modules: &[(&str, &str)]) -> Vec<String> {
        let path = |name: &str| name.split_terminator("::").map(String::from).collect();
        let root = [("", "pub mod low; mod high; mod compat;")];
        let sources = root.iter().chain(modules).map(|(name, code)| (path(name), code.to_string()));
        faults(&sources.collect()).unwrap().into_iter().collect()
    }

    #[test]
    fn a_module_may_use_only_those_above_it() {
        let allowed = [
            ("high", "use crate::{low::A, compat::B}; pub(crate) fn f() {}"),
            ("low", "/// See [`crate::high`].\nconst A: &str = \"crate::high\";"),
            ("compat", "pub use crate::high::f;"),
        ];
        assert_eq!(faults_of(&allowed), [""; 0]);
        for code in [
            "use crate::high::f;",
            "use crate::{low, high::{self, f}};",
            "fn g(x: super::super::high::T) {}",
            "fn g() { println!(\"{}\", crate::high::f()); }",
        ] {
            let fault = "low::inner uses high, which lib.rs does not list above it";
            assert_eq!(faults_of(&[("low::inner", code)]), [fault], "{code}");
        }
    }

    #[test]
    fn folders_with_one_parent_may_not_use_each_other() {
        let (a, b) = (("high::a::x", "use crate::high::b::B;"), ("high::b::y", ""));
        assert_eq!(faults_of(&[a, b]), [""; 0]);
        let cycle = ["high::a uses high::b, in a cycle", "high::b uses high::a, in a cycle"];
        assert_eq!(faults_of(&[a, b, ("high::b", "use super::a;")]), cycle);
    }
}
