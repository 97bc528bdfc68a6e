//! The kernel's own record of every signal that is sent to some online work.

use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::{Workload, kernel, run};

const TRACING: &str = "/sys/kernel/tracing";
const EVENT: &str = "/sys/kernel/tracing/events/signal/signal_generate";

pub struct Witness<'a>(&'a Workload);

impl<'a> Witness<'a> {
    pub fn of(service: &'a Workload) -> Result<Self> {
        if !Path::new(EVENT).exists() {
            run(&format!("busybox mount -t tracefs tracefs {TRACING}"))?;
        }
        kernel::write(format!("{EVENT}/filter"), format!("pid == {}", service.pid()))?;
        kernel::write(format!("{TRACING}/trace"), "")?;
        kernel::write(format!("{EVENT}/enable"), 1)?;
        Ok(Self(service))
    }

    /// Fails if it has been signalled, or has a limit or a priority that is not its own.
    pub fn ensure_untouched(&self) -> Result<()> {
        let signals = signals()?;
        crate::expect!(signals.is_empty() && self.0.is_running(), "the service got {signals:?}");
        self.0.ensure_unthrottled()
    }

    /// The same, and shows that a signal would have been seen.
    pub fn finish(self) -> Result<()> {
        self.ensure_untouched()?;
        self.0.signal(Signal::SIGCONT)?;
        ensure!(signals()?.len() == 1, "the witness sees nothing");
        kernel::write(format!("{EVENT}/enable"), 0)
    }
}

fn signals() -> Result<Vec<String>> {
    let trace = kernel::read(format!("{TRACING}/trace"))?;
    Ok(trace.lines().filter(|line| !line.starts_with('#')).map(Into::into).collect())
}

impl Workload {
    /// Nor may any cgroup above it be.
    pub fn ensure_unthrottled(&self) -> Result<()> {
        let usual = [
            ("cpu.max", "max 100000"),
            ("cpu.idle", "0"),
            ("cpu.weight", "100"),
            ("memory.high", "max"),
            ("io.max", ""),
        ];
        for path in Path::new(&self.name).ancestors().filter(|it| it.parent().is_some()) {
            for (file, value) in usual {
                let found = kernel::read(kernel::cgroup("").join(path).join(file))?;
                crate::expect!(found == value, "{file} of {} is {found}", path.display());
            }
        }
        Ok(())
    }
}
