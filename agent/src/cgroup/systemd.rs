//! How systemd names and nests cgroups.

use std::ffi::OsStr;
use std::path::Path;

/// The slice that holds the system's own services. It is never offline as a whole.
pub const SYSTEM_SLICE: &str = "system.slice";
const SLICE: &str = ".slice";

pub fn is_slice(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(SLICE.as_bytes())
}

/// Whether `path` is the root, or leads through systemd slices alone.
pub fn is_slice_path(path: &Path) -> bool {
    path.iter().all(is_slice)
}

/// Whether `name` is a user's own service manager, which has slices and units below it.
pub fn is_user_manager(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with("user@") && name.ends_with(".service"))
}

/// Returns the components of a slice's cgroup path. Each `-` in the name starts a level:
/// `a-b.slice` lies at `a.slice/a-b.slice`. A `-` inside a pattern's brackets does not. A name that
/// is not a slice's is returned as it is.
pub fn slice_path(name: &str) -> Vec<String> {
    let stem = name.strip_suffix(SLICE).unwrap_or_default();
    let is_level = |at: &usize| *at > 0 && stem[..*at].rfind('[') <= stem[..*at].rfind(']');
    let levels = stem.match_indices('-').map(|(at, _)| at).filter(is_level);
    levels.map(|at| format!("{}{SLICE}", &stem[..at])).chain([name.into()]).collect()
}

/// Returns the unit that a cgroup is named after. systemd puts a `_` before the cgroup of a unit
/// such as `memory.service`, whose name could clash with a kernel file.
pub fn unit_name(cgroup: &str) -> &str {
    cgroup.strip_prefix('_').filter(|unit| unit.contains('.')).unwrap_or(cgroup)
}
