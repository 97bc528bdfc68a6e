//! What the selectors, taken together, say about a path.

use std::path::Path;
use std::sync::Arc;

use levee_policies::snapshot::OfflinePolicy;

use crate::cgroup::systemd::{is_slice, is_user_manager};
use crate::model::config::host::{Selector, Settings, Target};

pub const DEFAULT_ROOT: &str = "offline.slice";
pub const MAX_BRANCH_DEPTH: usize = 16;

#[derive(Debug)]
pub struct Rules {
    /// The targets that say which cgroups are offline.
    declared: Vec<Target>,
    /// Whether nothing was declared. `declared` is then the default root, which need not exist.
    is_default: bool,
    is_from_flags: bool,
    /// The selectors that give offline workloads their policy.
    described: Vec<Selector>,
    /// The targets that name the services that matter.
    pub(super) services: Vec<Target>,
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
        Self {
            declared,
            is_default,
            is_from_flags: !settings.flags.is_empty(),
            described: settings.offline.clone(),
            services: settings.online.clone(),
        }
    }

    pub fn declared(&self) -> &[Target] {
        &self.declared
    }

    pub fn is_default(&self) -> bool {
        self.is_default
    }

    pub fn is_from_flags(&self) -> bool {
        self.is_from_flags
    }

    /// Whether a cgroup below an offline root contains workloads, and so is not one itself. That is
    /// true of another root. It is also true of a slice or a user's service manager, unless an
    /// entry names it as one workload.
    pub fn is_nested_root(&self, path: &Path) -> bool {
        let targets = || self.declared.iter().chain(self.described.iter().map(|it| &it.target));
        let holds_units =
            path.file_name().is_some_and(|name| is_slice(name) || is_user_manager(name));
        path.iter().count() < MAX_BRANCH_DEPTH
            && ((holds_units && !targets().any(|target| target.names(path)))
                || targets().any(|target| target.is_root(path)))
    }

    /// Whether the workload at `path` is declared offline.
    pub fn covers(&self, path: &Path) -> bool {
        let is_root = |root: &Path| self.declared.iter().any(|target| target.is_root(root));
        self.declared.iter().any(|target| target.names(path))
            || path.parent().is_some_and(|parent| self.roots_from(parent).any(is_root))
    }

    /// Whether a selector makes the cgroup at `path` an offline workload or an offline root.
    pub(crate) fn is_declared(&self, path: &Path) -> bool {
        self.declared.iter().any(|target| target.names(path) || target.is_root(path))
    }

    /// Whether `[[host.online]]` names the cgroup at `path`, or one above it.
    pub(crate) fn names_service(&self, path: &Path) -> bool {
        self.services.iter().any(|target| target.includes(path))
    }

    /// Returns the policy of the offline workload at `path`. It comes from the first entry that
    /// names the workload, or else from the first that names the nearest root above it.
    pub fn describe(&self, path: &Path) -> Arc<OfflinePolicy> {
        let own = self.described.iter().find(|selector| selector.target.names(path));
        let entry = own.or_else(|| self.root_entry(path.parent()?));
        entry.map(|selector| selector.traits.clone()).unwrap_or_default()
    }

    /// Returns the most protective policy that a child of `root` could have.
    pub fn newborn(&self, root: &Path) -> OfflinePolicy {
        let exceptions = self.described.iter().filter(|it| it.target.could_name_below(root));
        let mut most = OfflinePolicy::default();
        for Selector { traits, .. } in exceptions.chain(self.root_entry(root)) {
            most.never_hold |= traits.never_hold;
            most.never_kill |= traits.never_kill;
        }
        most
    }

    fn root_entry(&self, root: &Path) -> Option<&Selector> {
        self.roots_from(root)
            .find_map(|root| self.described.iter().find(|it| it.target.is_root(root)))
    }

    /// Returns `root`, and each cgroup above it in which it would be a nested root.
    fn roots_from<'a>(&self, root: &'a Path) -> impl Iterator<Item = &'a Path> {
        std::iter::successors(Some(root), |it| it.parent().filter(|_| self.is_nested_root(it)))
    }
}
