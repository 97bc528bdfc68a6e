//! How systemd names and nests cgroups.

use std::ffi::OsStr;
use std::path::Path;

/// Holds the system's own services, so it is never offline as a whole.
pub const SYSTEM_SLICE: &str = "system.slice";
const SLICE: &str = ".slice";

pub fn is_slice(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(SLICE.as_bytes())
}

/// Whether `path` is the root, or leads through systemd slices alone.
pub fn is_slice_path(path: &Path) -> bool {
    path.iter().all(is_slice)
}

/// A user's own service manager has slices and units below it.
pub fn is_user_manager(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with("user@") && name.ends_with(".service"))
}

/// Each `-` in a slice's name is a level: `a-b.slice` lies at `a.slice/a-b.slice`. Any other name
/// is its own path. A `-` in a pattern's brackets is no level.
pub fn slice_path(name: &str) -> Vec<String> {
    let stem = name.strip_suffix(SLICE).unwrap_or_default();
    let is_level = |at: &usize| *at > 0 && stem[..*at].rfind('[') <= stem[..*at].rfind(']');
    let levels = stem.match_indices('-').map(|(at, _)| at).filter(is_level);
    levels.map(|at| format!("{}{SLICE}", &stem[..at])).chain([name.into()]).collect()
}

/// systemd puts a `_` before the cgroup of a unit such as `memory.service`, whose name could be
/// that of a kernel file.
pub fn unit_name(cgroup: &str) -> &str {
    cgroup.strip_prefix('_').filter(|unit| unit.contains('.')).unwrap_or(cgroup)
}
