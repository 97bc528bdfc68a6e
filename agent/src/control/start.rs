//! Starting and stopping the agent. Whatever can refuse does so before anything is changed.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use levee_policies::settings::Mode;
use levee_policies::units::Bytes;
use sd_notify::NotifyState::{Ready, Stopping};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

use super::capacity::Offer;
use super::discovery::{Arming, Discovery};
use super::store::Store;
use super::taints::Taints;
use super::{Control, Source, supervisor};
use crate::audit::Record;
use crate::cgroup::Cgroup;
use crate::config::{Config, Origin};
use crate::flight::Flight;
use crate::journal::{self, Journal, Undone};
use crate::oom_priority::OomPriority;
use crate::platform::host::Host;
use crate::platform::{Outbox, Platform, Platforms};
use crate::probes::Probes;
use crate::reflex::Reflex;
use crate::sense::host::HostSensor;
use crate::sense::inspector::Inspector;
use crate::sense::machine::Attributes;
use crate::sense::scope::{Allowance, Scope};
use crate::sense::scratch::Scanner;
use crate::state_dir::{self, Lock, StateDir};
use crate::throttler::Throttler;
use crate::{privileges, serve};

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn run((config, origin): (Config, Origin), source: Source) -> Result<()> {
    // At once, since its default action would end the agent.
    let hangup = signal(SignalKind::hangup())?;
    if !config.dry_run {
        privileges::require_for_enforcing()?;
    }
    let root = Arc::new(Cgroup::node(config.scope.as_deref())?);
    let reserve = vet(&config, &root)?;

    let dir = StateDir::new(config.state_dir.as_deref());
    let _locks = lock(&config, &dir, &root)?;
    let ((news, pending_news), changed) = (mpsc::unbounded_channel(), Arc::<Notify>::default());
    let outbox = Outbox { news, changed: changed.clone() };
    let platforms = Platforms::start(&config, &dir, outbox).await?;
    let store = Store::start(&dir, config.dry_run)?;
    // A dry run changes nothing, so it leaves an earlier agent's journals to `levee reset`.
    let enforces = !config.dry_run;
    let mut leftovers = None;
    if enforces && let Err(error) = journal::inherit(&dir) {
        warn!("{error:#}");
        leftovers = audit(journal::undo(&dir), &store);
    }
    let started = async {
        let servers = (serve::http::bind(config.listen.0).await?, serve::socket::bind(&dir)?);
        anyhow::Ok((
            servers,
            arm((source, origin, config, platforms), root, &dir, store, changed.clone())?,
        ))
    };
    let started = started.await;
    let undone = enforces.then(|| journal::undo_inherited(&dir));
    let ((http, socket), mut control) = started?;
    control.restart_flight();
    control.leftovers = undone.and_then(|undone| audit(undone, &control.store)).or(leftovers);
    control.cover_with_oom_priority();

    let (status, latest) = watch::channel(control.status());
    let (orders, pending_orders) = mpsc::channel(4);
    let purpose = match control.config.memory.mode {
        _ if control.is_paused() => "paused by an operator, with",
        Mode::Enforce => "guarding",
        Mode::Observe | Mode::Off => "only observing, with",
    };
    info!("{purpose} a reserve of {reserve}; metrics are on http://{}/metrics", http.local_addr()?);
    let desk = serve::Desk { latest, orders };
    tokio::spawn(serve::http::serve(http, desk.clone()));
    tokio::spawn(serve::socket::serve(socket, desk));
    supervisor::tell(Ready);
    let outcome = control.serve(&status, pending_orders, (pending_news, changed), hangup).await;

    supervisor::tell(Stopping);
    serve::socket::unbind(&dir);
    disarm(control, &dir).and(outcome)
}

/// Refuses a configuration that is wrong for this host, and otherwise returns its reserve.
pub fn vet(config: &Config, root: &Arc<Cgroup>) -> Result<Bytes> {
    if let Some(refusal) = Host::new(&config.host).survey(root, &[]).refusals.first() {
        bail!("{refusal}: choose a cgroup that holds only batch work");
    }
    let scope = Scope::of(root, Allowance::default());
    ensure!(scope.is_none() || !config.kubernetes.enabled, "a scope is no Kubernetes node");
    let host = HostSensor::open()?.read(true).context("cannot understand /proc/zoneinfo")?.node;
    let node = scope.map_or(Some(host), |scope| scope.memory(host));
    let total = node.context("the scope has no memory controller")?.total;
    let reserve = config.memory.node_reserve(total);
    ensure!(
        reserve < total,
        "a reserve of {reserve} leaves nothing of the node's {total}: set a lower one"
    );
    Ok(reserve)
}

fn lock(config: &Config, dir: &StateDir, root: &Cgroup) -> Result<Vec<File>> {
    let ours = |lock: Lock, place: &str| match lock {
        Lock::Ours(file) => Ok(file),
        Lock::Theirs(pid) => bail!(
            "another Levee agent (process {pid}) is already running {place}: stop it first, or \
             watch beside it with --dry-run and a --state-dir and --listen of its own"
        ),
    };
    let mut locks = vec![ours(dir.try_lock()?, &format!("with {}", dir.runtime.display()))?];
    if !config.dry_run && root.is_scoped() {
        // The directory is all that agents in different containers are sure to share.
        let scope = File::open(root.handle_path())?;
        scope.try_lock().context("another Levee agent is already guarding this scope")?;
        locks.push(scope);
    } else if !config.dry_run {
        locks.push(ours(state_dir::try_lock_host()?, "on this host")?);
    }
    Ok(locks)
}

/// Returns a warning if anything is left.
fn audit(undone: Result<Undone>, store: &Store) -> Option<String> {
    let records =
        undone.map(|undone| Record::of_undo(undone).into_iter().for_each(|it| store.audit(it)));
    let warning = format!("work may have been left stopped or throttled: {:#}", records.err()?);
    warn!("{warning}");
    Some(warning)
}

fn arm(
    (source, origin, configured, mut platforms): (Source, Origin, Config, Platforms),
    root: Arc<Cgroup>,
    dir: &StateDir,
    store: Store,
    changed: Arc<Notify>,
) -> Result<Control> {
    let paused_by_platform = platforms.is_paused();
    let config = configured.in_effect(store.checkpoint.paused || paused_by_platform);
    platforms.configure(&config);
    // The probe reports process ids of the host's namespace, which mean nothing in another.
    let can_resume = privileges::in_host_pid_namespace();
    let armed = !config.dry_run && can_resume;
    let mut probes = Probes::load(&config.probes, &root, armed);
    if !can_resume {
        probes
            .warnings
            .push("allocators cannot be held: run the agent in the host's PID namespace".into());
    }
    probes.warnings.iter().for_each(|warning| warn!("{warning}"));
    privileges::shed_heap().context("cannot lock the agent's memory again")?;

    let journal = (!config.dry_run).then(|| Journal::new(dir.journal())).transpose()?;
    let arming = Arming { journal, memory: config.memory.clone() };
    let mut discovery = Discovery::new(root, platforms, arming)?;
    discovery
        .scan(store.checkpoint.allowance, probes.loaded.as_mut().map(|loaded| &mut loaded.marks));
    let reflex = Reflex::start(&config, &mut probes, can_resume, discovery.roster.clone())?;
    let link = reflex.link.clone();
    Ok(Control {
        inspector: Inspector::start(move |found| link.send_shared_memories(found), changed)?,
        growth: Default::default(),
        silence: Default::default(),
        oom_priority: OomPriority::start()?,
        leftovers: None,
        source,
        origin,
        flight: Flight::start(dir.recordings())?,
        recent: Default::default(),
        speed: Default::default(),
        attributes: Attributes::of_this_node(&config.node),
        scanner: Scanner::start()?,
        throttler: Throttler::start(dir.throttle_journal())?,
        taints: Taints::restore(&config.taints, &store.checkpoint),
        offer: Offer::restore(&store.checkpoint),
        report: reflex.link.new_report().unwrap_or_default(),
        configured,
        config,
        probes,
        discovery,
        reflex,
        store,
        reload_error: None,
        paused_by_platform,
        sampler: Default::default(),
        oom_counters: Default::default(),
        snapshot: Arc::default(),
        disks: Default::default(),
        silent_ticks: 0,
        surged: false,
        rest: Default::default(),
        scratch: Default::default(),
        rules: Default::default(),
        drain: Default::default(),
        throttles: Default::default(),
        evictions: Default::default(),
        tally: Default::default(),
    })
}

fn disarm(mut control: Control, dir: &StateDir) -> Result<()> {
    control.take_events();
    control.take_records();
    let Control {
        config, probes, reflex, throttler, oom_priority, discovery, store, flight, ..
    } = control;
    let released = reflex.stop(PATIENCE) & oom_priority.finish(PATIENCE);
    discovery.arming.journal.into_iter().for_each(|journal| journal.finish(PATIENCE));
    // Throttles first: detaching a probe waits until every runnable task has had a turn.
    throttler.finish(PATIENCE);
    drop(probes);
    let mut outcome = Ok(());
    if !config.dry_run {
        // With nothing held, resuming could only wake what somebody else has stopped.
        outcome = if released { state_dir::remove(&dir.journal()) } else { Ok(()) };
        audit(journal::undo(dir), &store);
    }
    store.finish(PATIENCE);
    flight.finish(PATIENCE);
    outcome
}
