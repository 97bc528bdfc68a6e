//! What the selectors, taken together, say about a path.

use std::path::Path;
use std::sync::Arc;

use levee_policies::snapshot::Traits;

use super::Settings;
use super::selector::{Selector, Target};

const DEFAULT_ROOT: &str = "offline.slice";

#[derive(Debug)]
pub struct Rules {
    /// Which cgroups are offline.
    declared: Vec<Target>,
    /// Nothing was declared, so `declared` is the default, which need not exist.
    is_default: bool,
    /// How they are treated.
    described: Vec<Selector>,
}

impl Rules {
    /// Roots from `--offline` replace the file's choice of what is offline. The file's priorities
    /// and protections still apply to the workloads that they match.
    pub fn new(settings: &Settings) -> Self {
        let mut declared: Vec<_> = settings.flags.iter().cloned().map(Target::ChildrenOf).collect();
        if declared.is_empty() {
            declared.extend(settings.offline.iter().map(|selector| selector.target.clone()));
        }
        let is_default = declared.is_empty();
        if is_default {
            declared.extend(DEFAULT_ROOT.parse().map(Target::ChildrenOf));
        }
        Self { declared, is_default, described: settings.offline.clone() }
    }

    pub fn declared(&self) -> &[Target] {
        &self.declared
    }

    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Whether the workload at `path` is declared offline.
    pub fn covers(&self, path: &Path) -> bool {
        let covers = |it: &Target| it.names(path) || path.parent().is_some_and(|up| it.is_root(up));
        self.declared.iter().any(covers)
    }

    /// The traits of the offline workload at `path`: those of the first entry that names it, or
    /// else of the first that names its parent.
    pub fn describe(&self, path: &Path) -> Arc<Traits> {
        let own = self.described.iter().find(|selector| selector.target.names(path));
        let entry = own.or_else(|| self.root_entry(path.parent()?));
        entry.map(|selector| selector.traits.clone()).unwrap_or_default()
    }

    /// The most careful treatment that a child of `root` could be due.
    pub fn newborn(&self, root: &Path) -> Traits {
        let exceptions = self.described.iter().filter(|it| it.target.could_name_below(root));
        let mut most = Traits::default();
        for Selector { traits, .. } in exceptions.chain(self.root_entry(root)) {
            most.never_hold |= traits.never_hold;
            most.never_kill |= traits.never_kill;
        }
        most
    }

    fn root_entry(&self, root: &Path) -> Option<&Selector> {
        self.described.iter().find(|selector| selector.target.is_root(root))
    }
}
