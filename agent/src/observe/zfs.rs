//! ZFS's cache, which the kernel does not count as available although it shrinks.

use std::fs;

use levee_policies::memory::available::ZfsCache;
use levee_policies::units::Bytes;

const ARC_STATS: &str = "/proc/spl/kstat/zfs/arcstats";

/// Reads the sizes of ZFS's cache. Returns `None` unless ZFS is loaded.
pub fn cache() -> Option<ZfsCache> {
    parse(&fs::read_to_string(ARC_STATS).ok()?)
}

/// Parses `arcstats`, in which each line has a name, a type and a number.
pub fn parse(stats: &str) -> Option<ZfsCache> {
    let size = |name: &str| {
        let line = stats.lines().find(|line| line.split(' ').next() == Some(name))?;
        line.rsplit(' ').next()?.parse().ok().map(Bytes)
    };
    let evictable = [
        "mru_evictable_data",
        "mru_evictable_metadata",
        "mfu_evictable_data",
        "mfu_evictable_metadata",
    ];
    Some(ZfsCache {
        size: size("size")?,
        min_size: size("c_min")?,
        evictable: evictable.into_iter().map(size).sum::<Option<_>>()?,
    })
}
