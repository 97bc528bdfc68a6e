//! The `[host]` table: the operator's declarations of which cgroups are offline, and which
//! services matter.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use glob::Pattern;
use levee_policies::settings::parsed_some;
use levee_policies::snapshot::OfflinePolicy;
use levee_policies::units::Name;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::cgroup::Cgroup;
use crate::cgroup::systemd::{SYSTEM_SLICE, is_slice_path, slice_path, unit_name};

/// The types of unit that can have a cgroup.
const UNIT_TYPES: [&str; 6] = ["service", "scope", "slice", "socket", "mount", "swap"];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub offline: Vec<Selector>,
    /// The services that matter. With none, all online work does.
    pub online: Vec<Target>,
    /// The offline roots that were given with `--offline`.
    #[serde(skip)]
    pub flags: Vec<PathPattern>,
}

/// A path below the cgroup root, each part of which may contain `*`, `?` and `[...]`. A slice may
/// be written by its systemd name alone, without the parent slices that the name implies.
#[derive(Clone, Debug, PartialEq)]
pub struct PathPattern {
    written: Vec<Pattern>,
    /// The path with the implied parent slices added.
    in_full: Vec<Pattern>,
}

impl PathPattern {
    pub fn name(name: &str) -> Self {
        let written = Vec::from_iter(Pattern::new(&Pattern::escape(name)));
        Self { in_full: written.clone(), written }
    }

    /// Returns text that parses as this pattern. Unlike `Display`, it escapes nothing.
    pub(crate) fn as_written(&self) -> String {
        joined(&self.written)
    }

    /// Returns the cgroups below `root` that match the pattern now.
    pub fn find(&self, root: &Cgroup) -> Vec<Cgroup> {
        let mut found = Vec::new();
        for (_, name) in root.children().unwrap_or_default() {
            let path = root.path().join(&name);
            if self.matches(&path) {
                found.extend(root.open(name));
            } else if self.leads_through(&path) {
                found.extend(root.open(name).into_iter().flat_map(|child| self.find(&child)));
            }
        }
        found
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.agreeing_with(path).any(|parts| path.iter().count() == parts.len())
    }

    /// Whether something below `path` could match.
    pub fn leads_through(&self, path: &Path) -> bool {
        self.agreeing_with(path).any(|parts| path.iter().count() < parts.len())
    }

    fn agreeing_with(&self, path: &Path) -> impl Iterator<Item = &Vec<Pattern>> {
        let agrees = |parts: &&Vec<Pattern>| {
            path.iter().zip(*parts).all(|(name, it)| matches_name(it, name))
        };
        [&self.written, &self.in_full].into_iter().filter(agrees)
    }
}

fn matches_name(pattern: &Pattern, cgroup: &OsStr) -> bool {
    let name = cgroup.to_string_lossy();
    pattern.matches(&name) || pattern.matches(unit_name(&name))
}

fn patterns(parts: &[impl AsRef<str>]) -> Result<Vec<Pattern>, String> {
    parts.iter().map(|part| name_pattern(part.as_ref())).collect()
}

/// Adds the slices above each slice, where they are not there already.
fn with_implied_slices(parts: &[&str]) -> Vec<String> {
    let mut path = Vec::<String>::new();
    for part in parts {
        let levels = slice_path(part);
        let known = levels.iter().position(|level| Some(level) == path.last());
        path.extend(levels.into_iter().skip(known.map_or(0, |index| index + 1)));
    }
    path
}

impl PathPattern {
    fn parse(text: &str) -> Result<Self, String> {
        let path = Path::new(text.trim());
        let path = path.strip_prefix("/sys/fs/cgroup").unwrap_or(path).to_string_lossy();
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") {
            return Err(format!("{text:?} must lie below the cgroup root, without `..`"));
        }
        Ok(Self { written: patterns(&parts)?, in_full: patterns(&with_implied_slices(&parts))? })
    }
}

/// Reads the path of offline work.
impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = Self::parse(text)?;
        match pattern.as_written().as_str() {
            "" => Err("the cgroup root holds everything, and cannot be offline".into()),
            SYSTEM_SLICE => {
                Err(format!("{SYSTEM_SLICE} holds the system's services, and cannot be offline"))
            }
            _ => Ok(pattern),
        }
    }
}

impl Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Name::new(&self.as_written()).fmt(f)
    }
}

fn joined(parts: &[Pattern]) -> String {
    Vec::from_iter(parts.iter().map(Pattern::as_str)).join("/")
}

fn name_pattern(text: &str) -> Result<Pattern, String> {
    if text.contains("**") {
        return Err(format!("{text:?}: `**` is not supported; write one `*` for each level"));
    }
    Pattern::new(text).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnitPattern(Pattern);

impl UnitPattern {
    /// Whether the cgroup at `path` is this unit. As with `systemctl`, a name without a suffix
    /// means a service.
    fn matches(&self, path: &Path) -> bool {
        let suffix = self.0.as_str().rsplit_once('.').map(|(_, suffix)| suffix);
        let is_bare = !self.0.as_str().contains(['*', '?', '['])
            && suffix.is_none_or(|suffix| !UNIT_TYPES.contains(&suffix));
        let service =
            path.file_stem().filter(|_| is_bare && path.extension() == Some("service".as_ref()));
        path.file_name().into_iter().chain(service).any(|name| matches_name(&self.0, name))
    }

    /// Whether the unit file of this name, which may be a template's, gives a unit that matches.
    pub(crate) fn could_be(&self, file: &str) -> bool {
        let template = self.0.as_str().split_once('@').map(|(name, _)| format!("{name}@.service"));
        self.matches(Path::new(file)) || template.is_some_and(|template| template == file)
    }
}

impl FromStr for UnitPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') || text.trim().is_empty() {
            return Err(format!("{text:?} is not a unit name such as \"backup-*.service\""));
        }
        name_pattern(text.trim()).map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "TargetKeys")]
pub enum Target {
    /// Each child of this cgroup is a workload.
    ChildrenOf(PathPattern),
    /// This cgroup is one workload.
    Cgroup(PathPattern),
    /// This systemd unit is one workload, whichever slice it is in.
    Unit(UnitPattern),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TargetKeys {
    #[serde(deserialize_with = "any_path")]
    children_of: Option<PathPattern>,
    #[serde(deserialize_with = "any_path")]
    cgroup: Option<PathPattern>,
    #[serde(deserialize_with = "parsed_some")]
    unit: Option<UnitPattern>,
}

/// Reads a path that need not be fit to be offline, so that it may be `system.slice`.
fn any_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathPattern>, D::Error> {
    PathPattern::parse(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

impl TryFrom<TargetKeys> for Target {
    type Error = &'static str;

    fn try_from(keys: TargetKeys) -> Result<Self, Self::Error> {
        match (keys.children_of, keys.cgroup, keys.unit) {
            (Some(root), None, None) => Ok(Self::ChildrenOf(root)),
            (None, Some(path), None) => Ok(Self::Cgroup(path)),
            (None, None, Some(unit)) => Ok(Self::Unit(unit)),
            _ => Err("an entry needs exactly one of `children_of`, `cgroup` and `unit`"),
        }
    }
}

impl Target {
    /// Whether the target names `path`, or a cgroup above it.
    pub(crate) fn includes(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.names(above) || (above != path && self.is_root(above)))
    }

    /// Whether the target names `path` itself as a workload.
    pub fn names(&self, path: &Path) -> bool {
        match self {
            Self::ChildrenOf(_) => false,
            Self::Cgroup(pattern) => pattern.matches(path),
            // The system's units are directly in slices. Deeper cgroups belong to a unit, and may
            // have any name.
            Self::Unit(unit) => path.parent().is_some_and(is_slice_path) && unit.matches(path),
        }
    }

    pub fn is_root(&self, path: &Path) -> bool {
        matches!(self, Self::ChildrenOf(pattern) if pattern.matches(path))
    }

    /// Returns the path of the target's offline root, if it has one and the path has no wildcards.
    pub fn literal_root(&self) -> Option<String> {
        let Self::ChildrenOf(pattern) = self else { return None };
        let path = joined(&pattern.in_full);
        (Pattern::escape(&path) == path).then_some(path)
    }

    /// Whether the target could name a cgroup below `path`.
    pub fn could_name_below(&self, path: &Path) -> bool {
        match self {
            Self::ChildrenOf(pattern) | Self::Cgroup(pattern) => pattern.leads_through(path),
            Self::Unit(_) => is_slice_path(path),
        }
    }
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
    pub traits: Arc<OfflinePolicy>,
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
        let Entry {
            children_of,
            cgroup,
            unit,
            priority,
            queue,
            job,
            protected,
            never_hold,
            never_kill,
        } = entry;
        let target = TargetKeys { children_of, cgroup, unit }.try_into()?;
        let traits = OfflinePolicy { priority, queue, job, protected, never_hold, never_kill };
        Ok(Self { target, traits: Arc::new(traits) })
    }
}
