//! The units that have a file, which tells a selector for an idle unit from a mistyped one.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::cgroup::systemd::slice_path;
use crate::model::config::host::Target;

const UNIT_DIRECTORIES: [&str; 6] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/transient",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];
const REREAD_AFTER: Duration = Duration::from_secs(10);

/// The names of the system's unit files, and when they were read.
#[derive(Default)]
pub struct InstalledUnits(Option<(Instant, Vec<String>)>);

impl InstalledUnits {
    /// Whether the target names a unit that is installed, and so will match once that unit runs.
    pub fn has(&mut self, target: &Target) -> bool {
        self.0.take_if(|(read_at, _)| read_at.elapsed() >= REREAD_AFTER);
        let (_, units) = self.0.get_or_insert_with(|| (Instant::now(), read()));
        units.iter().any(|unit| match target {
            Target::Unit(pattern) => pattern.could_be(unit),
            _ if unit.ends_with(".slice") => {
                let path = PathBuf::from_iter(slice_path(unit));
                target.is_root(&path) || target.names(&path)
            }
            _ => target.names(&Path::new("system.slice").join(unit)),
        })
    }
}

fn read() -> Vec<String> {
    let files = UNIT_DIRECTORIES.iter().flat_map(fs::read_dir).flatten().flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    // Units of other types, such as timers, never have a cgroup.
    names.filter(|name| name.ends_with(".service") || name.ends_with(".slice")).collect()
}
