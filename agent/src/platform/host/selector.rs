//! The operator's declarations of which cgroups are offline.

use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use glob::Pattern;
use levee_policies::settings::parsed_some;
use levee_policies::snapshot::Traits;
use levee_policies::units::Name;
use serde::Deserialize;

use crate::cgroup::Cgroup;

/// Holds the system's own services, so it is never offline as a whole.
pub const SYSTEM_SLICE: &str = "system.slice";

/// A path below the cgroup root, each part of which may hold `*`, `?` and `[...]`.
#[derive(Clone, Debug, PartialEq)]
pub struct PathPattern(Vec<Pattern>);

impl PathPattern {
    pub fn name(name: &str) -> Self {
        Self(Vec::from_iter(Pattern::new(&Pattern::escape(name))))
    }

    /// The cgroups that it matches now.
    pub fn find(&self, root: &Cgroup) -> Vec<Cgroup> {
        let matching = |parent: &Cgroup, pattern: &Pattern| -> Vec<Cgroup> {
            let names = parent.children().unwrap_or_default().into_iter().map(|(_, name)| name);
            names
                .filter(|name| pattern.matches(&name.to_string_lossy()))
                .flat_map(|name| parent.open(name))
                .collect()
        };
        let Some((first, rest)) = self.0.split_first() else { return Vec::new() };
        rest.iter().fold(matching(root, first), |found, pattern| {
            found.iter().flat_map(|it| matching(it, pattern)).collect()
        })
    }

    pub fn matches(&self, path: &Path) -> bool {
        path.iter().count() == self.0.len() && self.agrees_with(path)
    }

    /// Whether something below `path` could match.
    pub fn leads_through(&self, path: &Path) -> bool {
        path.iter().count() < self.0.len() && self.agrees_with(path)
    }

    fn agrees_with(&self, path: &Path) -> bool {
        path.iter().zip(&self.0).all(|(part, pattern)| pattern.matches(&part.to_string_lossy()))
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = Path::new(text.trim());
        let path = path.strip_prefix("/sys/fs/cgroup").unwrap_or(path).to_string_lossy();
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        match parts[..] {
            [] => Err("the cgroup root holds everything, and cannot be offline".into()),
            [SYSTEM_SLICE] => {
                Err(format!("{SYSTEM_SLICE} holds the system's services, and cannot be offline"))
            }
            _ if parts.contains(&"..") => {
                Err(format!("{text:?} must lie below the cgroup root, without `..`"))
            }
            _ => parts.into_iter().map(name_pattern).collect::<Result<_, _>>().map(Self),
        }
    }
}

impl Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.0.iter().map(Pattern::as_str).collect();
        Name::new(&parts.join("/")).fmt(f)
    }
}

fn name_pattern(text: &str) -> Result<Pattern, String> {
    if text.contains("**") {
        return Err(format!("{text:?}: `**` is not supported; write one `*` for each level"));
    }
    Pattern::new(text).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnitPattern(Pattern);

impl FromStr for UnitPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') || text.trim().is_empty() {
            return Err(format!("{text:?} is not a unit name such as \"backup-*.service\""));
        }
        name_pattern(text.trim()).map(Self)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// Each child of this cgroup is a workload.
    ChildrenOf(PathPattern),
    /// This cgroup is one workload.
    Cgroup(PathPattern),
    /// So is this systemd unit, in whichever slice.
    Unit(UnitPattern),
}

impl Target {
    /// Whether it names `path` itself as a workload.
    pub fn names(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match self {
            Self::ChildrenOf(_) => false,
            Self::Cgroup(pattern) => pattern.matches(path),
            // Only slices hold the system's units. Deeper names are a unit's own business.
            Self::Unit(unit) => unit.0.matches(&name) && path.parent().is_some_and(is_slice_path),
        }
    }

    pub fn is_root(&self, path: &Path) -> bool {
        matches!(self, Self::ChildrenOf(pattern) if pattern.matches(path))
    }

    /// The path of its offline root, if that is no pattern.
    pub fn literal_root(&self) -> Option<String> {
        let Self::ChildrenOf(PathPattern(parts)) = self else { return None };
        let path = parts.iter().map(Pattern::as_str).collect::<Vec<_>>().join("/");
        (Pattern::escape(&path) == path).then_some(path)
    }

    /// Whether it could name a cgroup below `path`.
    pub fn could_name_below(&self, path: &Path) -> bool {
        match self {
            Self::ChildrenOf(pattern) | Self::Cgroup(pattern) => pattern.leads_through(path),
            Self::Unit(_) => is_slice_path(path),
        }
    }
}

/// Whether `path` is the root, or leads through systemd slices alone.
pub fn is_slice_path(path: &Path) -> bool {
    path.iter().all(|part| part.as_encoded_bytes().ends_with(b".slice"))
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ChildrenOf(pattern) => write!(f, "each child of {pattern}"),
            Self::Cgroup(pattern) => write!(f, "the cgroup {pattern}"),
            Self::Unit(unit) => write!(f, "the unit {}", Name::new(unit.0.as_str())),
        }
    }
}

/// One `[[host.offline]]` entry.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Entry")]
pub struct Selector {
    pub target: Target,
    pub traits: Arc<Traits>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    #[serde(deserialize_with = "parsed_some")]
    children_of: Option<PathPattern>,
    #[serde(deserialize_with = "parsed_some")]
    cgroup: Option<PathPattern>,
    #[serde(deserialize_with = "parsed_some")]
    unit: Option<UnitPattern>,
    priority: i32,
    queue: Option<String>,
    job: Option<Name>,
    protected: bool,
    never_hold: bool,
    never_kill: bool,
}

impl TryFrom<Entry> for Selector {
    type Error = &'static str;

    fn try_from(entry: Entry) -> Result<Self, Self::Error> {
        let target = match (entry.children_of, entry.cgroup, entry.unit) {
            (Some(root), None, None) => Target::ChildrenOf(root),
            (None, Some(path), None) => Target::Cgroup(path),
            (None, None, Some(unit)) => Target::Unit(unit),
            _ => return Err("an entry needs exactly one of `children_of`, `cgroup` and `unit`"),
        };
        let Entry { priority, queue, job, protected, never_hold, never_kill, .. } = entry;
        let traits = Traits { priority, queue, job, protected, never_hold, never_kill };
        Ok(Self { target, traits: Arc::new(traits) })
    }
}
