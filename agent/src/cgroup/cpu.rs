//! A cgroup's CPU.

use levee_policies::snapshot::Cpu;
use levee_policies::units::Millicores;
use procfs::process::Process;

use super::{Cgroup, keyed, number_list};

/// This limit and `MAX_THREADS` bound the time spent on one workload.
const MAX_DESCENDANTS: usize = 32;
const MAX_THREADS: usize = 256;

impl Cgroup {
    /// Returns the cgroup's CPU totals, with its dedicated cores left unset. `throttled_above` is
    /// the number of periods in which an ancestor's quota ran out.
    pub fn cpu(&self, throttled_above: u64) -> Option<Cpu> {
        self.cpu_from(&self.read("cpu.stat").ok()?, throttled_above)
    }

    pub(super) fn cpu_from(&self, stat: &str, throttled_above: u64) -> Option<Cpu> {
        let own = keyed(stat, "nr_throttled");
        // If this cgroup lacks the `cpu` controller, so do all of its descendants.
        let below = own.map_or(0, |_| self.descendants().iter().map(Self::throttled_periods).sum());
        Some(Cpu {
            used_seconds: keyed(stat, "usage_usec")? as f64 / 1e6,
            throttled_periods: throttled_above + own.unwrap_or(0) + below,
            kernel_seconds: keyed(stat, "system_usec").unwrap_or(0) as f64 / 1e6,
            ..Cpu::default()
        })
    }

    pub(crate) fn used_seconds(&self) -> Option<f64> {
        Some(self.counter("cpu.stat", "usage_usec")? as f64 / 1e6)
    }

    pub fn kernel_seconds(&self) -> Option<f64> {
        Some(self.counter("cpu.stat", "system_usec")? as f64 / 1e6)
    }

    pub fn throttled_periods(&self) -> u64 {
        self.counter("cpu.stat", "nr_throttled").unwrap_or(0)
    }

    /// Counts the cgroup's threads in uninterruptible sleep. Returns zero unless it has an IO limit
    /// that may be the cause.
    pub fn blocked_by_limit(&self) -> usize {
        if self.read("io.max").unwrap_or_default().is_empty() {
            return 0;
        }
        let processes = self.pids().unwrap_or_default().into_iter().flat_map(Process::new);
        let threads = processes.flat_map(|process| process.tasks()).flatten().flatten();
        threads.take(MAX_THREADS).filter(|it| it.stat().is_ok_and(|it| it.state == 'D')).count()
    }

    /// Returns the cores that the cgroup may use: the lower of its quota and its cpuset, if it has either.
    pub fn cores(&self) -> Option<f64> {
        self.quota().into_iter().chain(self.cpuset_size().map(|it| it as f64)).reduce(f64::min)
    }

    /// Returns the cgroup's own CPU quota in cores, if it has one.
    pub(crate) fn quota(&self) -> Option<f64> {
        let text = self.read("cpu.max").ok()?;
        let (quota, period) = text.trim().split_once(' ')?;
        Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
    }

    /// Returns the cores of the cgroup's cpuset partition, which no other cgroup may use. Returns
    /// zero if it is not a partition.
    pub fn dedicated(&self) -> Millicores {
        let partition = self.read("cpuset.cpus.partition").unwrap_or_default();
        let cores = ["root", "isolated"].contains(&partition.trim()).then(|| self.cpuset_size());
        Millicores(cores.flatten().unwrap_or(0) * 1000)
    }

    fn cpuset_size(&self) -> Option<u64> {
        Some(number_list(&self.read("cpuset.cpus.effective").ok()?)?.len() as u64)
    }

    /// Lists the cgroup's descendants breadth first, stopping once `MAX_DESCENDANTS` have been found.
    fn descendants(&self) -> Vec<Self> {
        let children = |parent: &Self| Vec::from_iter(parent.open_children().take(MAX_DESCENDANTS));
        let (mut found, mut visited) = (children(self), 0);
        while visited < found.len() && found.len() < MAX_DESCENDANTS {
            found.extend(children(&found[visited]));
            visited += 1;
        }
        found
    }
}
