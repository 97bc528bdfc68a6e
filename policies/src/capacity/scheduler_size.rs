//! Turning capacity into a node's size, for a scheduler that ignores CPU, as YARN does by default.

use super::{Capacity, Resources};
use crate::units::{Bytes, Quantity};

/// Lowers the memory of `size` in proportion to its CPU, for a scheduler that places jobs by memory
/// alone. Each core stands for as much memory as in the configured size. From that size on it may
/// stand for as much as the machine has, so that spare memory can still be offered.
pub fn with_cpu_as_memory(
    size: Resources,
    Capacity { configured, physical, .. }: &Capacity,
) -> Resources {
    let per_core = |it: &Resources| it.memory_bytes.value() / it.cpu_millicores.value();
    let bytes_per_core = match size.cpu_millicores >= configured.cpu_millicores {
        true => per_core(configured).max(per_core(physical)),
        false => per_core(configured),
    };
    let most = Bytes((size.cpu_millicores.value() * bytes_per_core).round() as u64);
    Resources { memory_bytes: size.memory_bytes.min(most), ..size }
}
