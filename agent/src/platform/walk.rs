//! Walking down the cgroup tree, as every platform does to find its workloads.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use levee_policies::units::CgroupId;

use crate::cgroup::{Cgroup, is_gone};

/// The most cgroups that one walk opens in the part of the tree that an ordinary user controls.
const MAX_OF_A_USER: usize = 256;

/// Returns the user who controls `cgroup`, given the one who controls its parent. A user can hand
/// cgroups to thousands of subordinate ids, so only the first owner other than root counts.
pub fn controlling_user(cgroup: &Cgroup, of_parent: u32) -> u32 {
    if of_parent == 0 { cgroup.owner().unwrap_or_default() } else { of_parent }
}

/// A walk of the cgroup tree. It keeps its handles from one walk to the next, so that it opens only
/// new cgroups.
#[derive(Default)]
pub struct CgroupWalk {
    last_walk: HashMap<CgroupId, Arc<Cgroup>>,
    this_walk: HashMap<CgroupId, Arc<Cgroup>>,
    opened_by_user: HashMap<u32, usize>,
    warnings: Vec<String>,
    /// How many cgroups this walk has left out because there were too many.
    pub left_out: usize,
}

impl CgroupWalk {
    /// Opens the first `most` children of `parent`. A child that cannot be opened does not affect
    /// the others.
    pub fn children(&mut self, parent: &Cgroup, most: usize) -> Vec<Arc<Cgroup>> {
        let listed = self.warn_on_failure(parent.children(), parent).unwrap_or_default();
        self.left_out += listed.len().saturating_sub(most);
        let mut children = Vec::new();
        for (id, name) in listed.into_iter().take(most) {
            let known = self.last_walk.remove(&id);
            let open = || self.warn_on_failure(parent.open(name), parent).map(Arc::new);
            if let Some(child) = known.or_else(open) {
                self.this_walk.insert(child.id(), child.clone());
                children.push(child);
            }
        }
        children
    }

    /// Opens children of `parent`, as far as the share of the user who controls it allows.
    pub fn children_within_share(
        &mut self,
        parent: &Cgroup,
        uid: u32,
        roots_share: usize,
    ) -> Vec<Arc<Cgroup>> {
        let opened = self.opened_by_user.get(&uid).copied().unwrap_or_default();
        let share = if uid == 0 { roots_share } else { MAX_OF_A_USER };
        let children = self.children(parent, share - opened);
        self.opened_by_user.insert(uid, opened + children.len());
        children
    }

    /// Closes the handle of a cgroup for which there is no room.
    pub fn leave_out(&mut self, cgroup: &Cgroup) {
        self.this_walk.remove(&cgroup.id());
        self.left_out += 1;
    }

    /// Ends a walk, closes the handles of the cgroups that it did not visit, and returns its warnings.
    pub fn finish(&mut self) -> Vec<String> {
        (self.last_walk, self.left_out) = (std::mem::take(&mut self.this_walk), 0);
        self.opened_by_user.clear();
        std::mem::take(&mut self.warnings)
    }

    /// Turns a failure into a warning, unless the cgroup has just vanished, which happens all the time.
    fn warn_on_failure<T>(&mut self, result: io::Result<T>, parent: &Cgroup) -> Option<T> {
        let failure = result.as_ref().err().filter(|error| !is_gone(error));
        self.warnings
            .extend(failure.map(|error| format!("cannot read all of /{}: {error}", parent.name())));
        result.ok()
    }
}
