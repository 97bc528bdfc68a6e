//! Finding the cgroups of containers and build steps, by the names that the engines give them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::engines::{Engine, Store};
use crate::cgroup::Cgroup;
use crate::cgroup::systemd::{is_slice, is_user_manager};
use crate::platform::host::Rules;
use crate::platform::walk::{CgroupWalk, controlling_user};

const MAX_DEPTH: usize = 16;
/// The most cgroups that are opened in root's part of the tree.
const MAX_OF_ROOT: usize = 4000;
/// The parents that the engines make when systemd does not manage their cgroups.
const PARENTS: [&str; 4] = ["docker", "libpod_parent", "buildx", BUILDKIT];
const BUILDKIT: &str = "buildkit";
const CONTAINER_ID_LENGTH: usize = 64;
const STEP_ID_LENGTH: usize = 25;

/// What a cgroup's name says that it holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Container {
        engine: Engine,
        id: String,
    },
    /// A step of BuildKit or Buildah, with the name that Levee shows for it.
    BuildStep(String),
}

impl Kind {
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let stem = name.strip_suffix(".scope").unwrap_or(name);
        let (prefix, id) = stem.rsplit_once(['-', ':']).unwrap_or(("", stem));
        let container = |engine| Some(Self::Container { engine, id: id.into() });
        let is_container_id =
            id.len() == CONTAINER_ID_LENGTH && id.bytes().all(|it| it.is_ascii_hexdigit());
        let is_step_id =
            id.len() == STEP_ID_LENGTH && id.bytes().all(|it| it.is_ascii_alphanumeric());
        // A rootless BuildKit names no cgroup, and runc then makes one beside the engine's own.
        let is_bare_step = prefix.is_empty()
            && stem == name
            && (path.parent()?.ends_with(BUILDKIT) || path.iter().any(is_user_manager));
        // BuildKit takes systemd's `slice:prefix:name` for the name of a directory.
        let is_dockers = prefix.ends_with(":docker");
        match prefix {
            "libpod" | "libpod-payload" if is_container_id => container(Engine::Podman),
            _ if is_container_id && (["docker", ""].contains(&prefix) || is_dockers) => {
                container(Engine::Docker)
            }
            _ if is_step_id && (is_dockers || is_bare_step) => {
                Some(Self::BuildStep(format!("buildkit-{id}")))
            }
            "buildah" | "crun-buildah" | "runc-buildah" => {
                let number = id.strip_prefix("buildah")?.parse::<u64>().ok()?;
                Some(Self::BuildStep(format!("buildah-{number}")))
            }
            _ => None,
        }
    }
}

pub struct Found {
    pub cgroup: Arc<Cgroup>,
    pub kind: Kind,
    /// The user whose engine made the cgroup.
    pub uid: u32,
}

impl Found {
    /// Where the container's description is kept, and its id there.
    pub fn address(&self) -> Option<(Store, &str)> {
        let Kind::Container { engine, id } = &self.kind else { return None };
        Some((Store { engine: *engine, uid: self.uid }, id))
    }
}

/// One walk of the cgroup tree.
pub struct Search<'a> {
    cgroups: &'a mut CgroupWalk,
    /// What these rules make offline stays with the host platform, containers included.
    host: &'a Rules,
    claimed: &'a [PathBuf],
    /// Tells whether a container runs BuildKit, and so has its build steps below it.
    is_builder: &'a dyn Fn(&Found) -> bool,
    pub found: Vec<Found>,
    pub builders: Vec<Found>,
    /// The cgroups below which a container or a build step may appear.
    pub parents: Vec<Arc<Cgroup>>,
}

impl<'a> Search<'a> {
    pub fn new(
        cgroups: &'a mut CgroupWalk,
        host: &'a Rules,
        claimed: &'a [PathBuf],
        is_builder: &'a dyn Fn(&Found) -> bool,
    ) -> Self {
        let (found, builders, parents) = Default::default();
        Self { cgroups, host, claimed, is_builder, found, builders, parents }
    }

    /// Searches below `parent`. `user_above` controls the cgroup above it.
    pub fn visit(&mut self, parent: Arc<Cgroup>, user_above: u32) {
        // A container's own cgroup may belong to a user inside it, so the parent's owner is used.
        let uid = controlling_user(&parent, user_above);
        for cgroup in self.cgroups.children_within_share(&parent, uid, MAX_OF_ROOT) {
            let path = cgroup.path();
            if self.claimed.iter().any(|it| it == path) || self.host.is_declared(path) {
                continue;
            }
            let has_room_below = path.iter().count() < MAX_DEPTH;
            match Kind::of(path).map(|kind| Found { cgroup: cgroup.clone(), kind, uid }) {
                Some(found) if !(self.is_builder)(&found) => self.found.push(found),
                Some(builder) if has_room_below => {
                    self.builders.push(builder);
                    self.visit(cgroup, uid);
                }
                None if has_room_below && may_hold_containers(path) => self.visit(cgroup, uid),
                _ => {}
            }
        }
        self.parents.push(parent);
    }
}

/// A service holds a container under Podman's `--cgroups=split`, as Quadlet's units do.
fn may_hold_containers(path: &Path) -> bool {
    path.file_name().is_some_and(|name| {
        is_slice(name) || is_user_manager(name) || PARENTS.iter().any(|parent| name == *parent)
    }) || path.extension().is_some_and(|suffix| suffix == "service")
}
