//! Scenarios that run the chart and the image in a real cluster: `cargo xtask test kubernetes`.
//!
//! Its one node has 2 GiB and two CPUs. Those in `cgroupfs` get a node with that cgroup driver and
//! a high threshold for the kubelet's evictions. The rest get systemd's driver and the defaults.

mod cgroupfs;
mod classes;
mod eviction;
mod lifecycle;
mod scheduling;
