//! Starting and stopping the agent. Whatever can refuse does so before anything is changed.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use super::Control;
use super::discovery::{Arming, Discovery};
use super::store::Store;
use super::taints::Taints;
use crate::audit::Record;
use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::journal::{self, Journal};
use crate::platform::Platform;
use crate::probes::Probes;
use crate::reflex::Reflex;
use crate::sense::node::NodeSensor;
use crate::state_dir::{self, Lock, StateDir};
use crate::{privileges, serve, sys};

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(config: Config, mut platform: Box<dyn Platform>) -> Result<()> {
    if config.enforces() {
        privileges::require_for_enforcing()?;
    }
    let root = Arc::new(Cgroup::root()?);
    if let Some(refusal) = platform.survey(&root).refusals.first() {
        bail!("{refusal}: choose a cgroup that holds only batch work");
    }
    let total = NodeSensor::open()?.read().context("cannot understand /proc/zoneinfo")?.total;
    let reserve = config.memory.node_reserve(total);
    ensure!(
        reserve < total,
        "a reserve of {reserve} leaves nothing of the node's {total}: set a lower one"
    );

    let dir = StateDir::new(config.state_dir.as_deref());
    let _locks = lock(&config, &dir)?;
    let store = Store::start(&dir)?;
    // A dry run signals nothing, so it leaves an earlier agent's journal to `levee reset`.
    if !config.dry_run {
        undo(&dir, &root, &store);
    }
    let http = serve::http::bind(config.listen.0).await?;
    let socket = serve::socket::bind(&dir)?;

    let mut control = arm(config, platform, root, &dir, store)?;
    let (status, watcher) = watch::channel(control.status());
    let (resets, reset_requests) = mpsc::channel(4);
    info!(
        "{} a reserve of {reserve}; metrics are on http://{}/metrics",
        purpose(&control.config),
        http.local_addr()?
    );
    tokio::spawn(serve::http::serve(http, watcher.clone()));
    tokio::spawn(serve::socket::serve(socket, watcher, resets));
    let outcome = control.serve(&status, reset_requests).await;

    serve::socket::unbind(&dir);
    disarm(control, &dir).and(outcome)
}

fn purpose(config: &Config) -> &'static str {
    if config.enforces() { "guarding" } else { "only observing, with" }
}

fn lock(config: &Config, dir: &StateDir) -> Result<Vec<File>> {
    let ours = |lock: Lock, place: &str| match lock {
        Lock::Ours(file) => Ok(file),
        Lock::Theirs(pid) => bail!(
            "another Levee agent (process {pid}) is already running {place}: stop it first, or \
             watch beside it with --dry-run and a --state-dir and --listen of its own"
        ),
    };
    let mut locks = vec![ours(dir.try_lock()?, &format!("with {}", dir.runtime.display()))?];
    if config.enforces() {
        locks.push(ours(state_dir::try_lock_host()?, "on this host")?);
    }
    Ok(locks)
}

fn undo(dir: &StateDir, root: &Cgroup, store: &Store) {
    match journal::undo(&dir.journal(), root) {
        Ok(0) => {}
        Ok(count) => store.audit(Record::of_undo(count)),
        Err(error) => warn!("processes may have been left stopped: {error:#}"),
    }
}

fn arm(
    config: Config,
    platform: Box<dyn Platform>,
    root: Arc<Cgroup>,
    dir: &StateDir,
    store: Store,
) -> Result<Control> {
    // The probe reports process ids of the host's namespace, which mean nothing in another.
    let can_resume = privileges::in_host_pid_namespace();
    let armed = config.enforces() && can_resume;
    let mut probes = Probes::load(&config.probes, armed);
    if !can_resume {
        probes
            .warnings
            .push("allocators cannot be held: run the agent in the host's PID namespace".into());
    }
    probes.warnings.iter().for_each(|warning| warn!("{warning}"));
    sys::trim_heap();

    let journal = armed.then(|| Journal::new(dir.journal())).transpose()?;
    let arming = Arming { journal, extreme_kill: config.memory.extreme_kill.mode };
    let mut discovery = Discovery::new(root, platform, arming)?;
    discovery.scan(probes.loaded.as_mut().map(|loaded| &mut loaded.marks));
    let reflex = Reflex::start(&config, &mut probes, can_resume, discovery.roster.clone())?;
    Ok(Control {
        taints: Taints::restore(config.taints.oom.clone(), &dir.checkpoint()),
        report: reflex.link.new_report().unwrap_or_default(),
        config,
        probes,
        discovery,
        reflex,
        store,
        recorder: Default::default(),
        stall: Default::default(),
        oom_counters: Default::default(),
        snapshot: Arc::default(),
        silent_ticks: 0,
    })
}

fn disarm(mut control: Control, dir: &StateDir) -> Result<()> {
    control.take_events();
    let Control { config, probes, discovery, reflex, store, .. } = control;
    let released = reflex.stop(PATIENCE);
    drop(probes);
    let mut outcome = Ok(());
    if config.enforces() && released {
        outcome = state_dir::remove(&dir.journal());
    } else if config.enforces() {
        undo(dir, &discovery.root, &store);
    }
    store.finish(PATIENCE);
    outcome
}
