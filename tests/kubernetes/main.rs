//! Scenarios that run the chart and the image in a real cluster: `cargo xtask test kubernetes`.
//!
//! Its one node has 2 GiB and two CPUs. Those in `cgroupfs` get a node with that cgroup driver,
//! a high threshold for the kubelet's evictions, and its static CPU policy. The rest get systemd's driver and the defaults.

mod cgroupfs;
mod classes;
mod dry_run;
mod eviction;
mod lifecycle;
mod resources;
mod scheduling;
mod sharing;
mod sidecar;
mod spark;
mod two_nodes;
mod watch;
