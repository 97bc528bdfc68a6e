//! `levee run`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use levee_policies::units::Amount;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use super::change;
use crate::daemon::control::{self, Source};
use crate::model::config::host::PathPattern;
use crate::model::config::{Config, Listen, LogFormat, Origin, Text, watch};
use crate::sys::privileges;
use crate::sys::state_dir::StateDir;

#[derive(Args, Default)]
pub struct Arguments {
    /// The configuration [default: /etc/levee/levee.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Treat each child of this cgroup, such as batch.slice, as an offline (batch) workload. May be repeated
    #[arg(long, value_name = "CGROUP")]
    offline: Vec<PathPattern>,
    /// Memory that offline work may never take, such as 512MiB or 5%
    #[arg(long, value_name = "SIZE")]
    memory_reserve: Option<Amount>,
    /// Guard the Kubernetes node named by NODE_NAME, using the pod's service account or KUBECONFIG
    #[arg(long)]
    kubernetes: bool,
    /// Treat this cgroup as the node, and touch nothing outside it; `..` is the agent's parent
    #[arg(long, value_name = "CGROUP")]
    scope: Option<PathBuf>,
    /// Reload the configuration whenever the file changes, as on SIGHUP
    #[arg(long, requires = "config")]
    watch_config: bool,
    /// Where to serve /metrics, /healthz and /readyz [default: 127.0.0.1:9631]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// One directory for the agent's files [default: /run/levee and /var/lib/levee]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Report what Levee would do, but never signal, freeze or throttle anything
    #[arg(long)]
    dry_run: bool,
    /// One of error, warn, info and debug. The last adds the eBPF probes' diagnostics [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<Level>,
    /// Either text, or json for one object on each line [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

// The linker finds the control loop by the name of this module.
#[inline(never)]
pub fn run(arguments: Arguments) -> Result<()> {
    // Before any warning, so that a bad file is the first thing that its author reads.
    let first = arguments.config();
    let (state_dir, dry_run) = match &first {
        Ok((config, _)) => (config.state_dir.clone(), config.dry_run),
        Err(_) => (arguments.state_dir.clone(), arguments.dry_run),
    };
    let outcome = first.and_then(|first| run_with(first, arguments));
    // A supervisor may only ever start the agent again, and each start would fail the same way.
    if outcome.is_err() && !dry_run {
        change::undo_if_stopped(&StateDir::new(state_dir.as_deref()));
    }
    outcome
}

fn run_with(first: (Config, Origin), arguments: Arguments) -> Result<()> {
    abort_on_panic();
    let weaknesses = privileges::harden();
    let _log = start_logging(arguments.log_level.unwrap_or(Level::INFO), first.0.log_format);
    weaknesses.iter().for_each(|warning| tracing::warn!("{warning}"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let changed = Arc::default();
    if let Some(file) = arguments.config.clone().filter(|_| arguments.watch_config) {
        watch::start(file, Arc::clone(&changed))?;
    }
    let read = Box::new(move || arguments.config());
    let outcome = runtime.block_on(control::run(first, Source { read, changed }));
    // A write to a hung disk must not keep the process.
    runtime.shutdown_timeout(Duration::from_secs(5));
    outcome
}

impl Arguments {
    fn config(&self) -> Result<(Config, Origin)> {
        let origin = Origin {
            text: Text::find(self.config.as_deref())?,
            offline: self.offline.iter().map(PathPattern::as_written).collect(),
            memory_reserve: self.memory_reserve,
        };
        let mut config = origin.config()?;
        config.log_format = self.log_format.unwrap_or(config.log_format);
        config.scope = self.scope.clone().or(config.scope);
        config.listen = self.listen.unwrap_or(config.listen);
        config.state_dir = self.state_dir.clone().or(config.state_dir);
        config.dry_run |= self.dry_run;
        config.kubernetes.enabled |= self.kubernetes;
        Ok((config, origin))
    }
}

/// A panic in any thread or task ends the agent, however it was built, and its supervisor clears up.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Lines go through a bounded queue, and are dropped rather than waited for.
fn start_logging(level: Level, format: LogFormat) -> WorkerGuard {
    let queue = NonBlockingBuilder::default().buffered_lines_limit(1024).lossy(true);
    let (writer, guard) = queue.finish(std::io::stderr());
    let log =
        tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    guard
}
