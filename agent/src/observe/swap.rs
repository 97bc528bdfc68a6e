//! The host's swap, and the RAM that zram takes to provide it.

use std::fs;

use levee_policies::memory::relief::Swap;
use levee_policies::units::Bytes;

pub fn read() -> Swap {
    let mut swap = Swap::default();
    for line in fs::read_to_string("/proc/swaps").unwrap_or_default().lines().skip(1) {
        let columns: Vec<_> = line.split_whitespace().collect();
        if let [path, _, size, used, ..] = columns[..] {
            let [size, used] =
                [size, used].map(|kib| Bytes(kib.parse::<u64>().unwrap_or(0) * 1024));
            (swap.used, swap.free) = (swap.used + used, swap.free + (size - used));
            swap.zram = swap.zram + zram_memory(path).unwrap_or_default();
        }
    }
    swap
}

/// Returns the RAM that a zram swap device uses, or `None` for any other kind of device.
fn zram_memory(path: &str) -> Option<Bytes> {
    let name = path.rsplit('/').next().filter(|name| name.starts_with("zram"))?;
    let stats = fs::read_to_string(format!("/sys/block/{name}/mm_stat")).ok()?;
    // The third column is `mem_used_total`.
    stats.split_whitespace().nth(2)?.parse().ok().map(Bytes)
}
