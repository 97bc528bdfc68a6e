//! Following the link as routes and interfaces change.
//!
//! This has a thread of its own, because reading an interface's speed takes the kernel's lock on all
//! network configuration, which can be held for seconds.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use levee_common::MAX_NETWORKS;
use levee_policies::contention::network::Settings;
use levee_policies::snapshot::{BothWays, LinkTotals, NetworkDirection, NodeNetwork};
use levee_policies::units::{BitRate, Moment, Name};
use tokio::sync::watch;

use super::{LinkFinder, NetworkFiles};
use crate::observe::probes::NetworkMap;
use crate::sys::worker::Worker;

const REFRESH: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
struct Found {
    interface: Option<String>,
    speed: Option<BitRate>,
    warning: Option<String>,
}

pub(crate) struct LinkWatch {
    files: NetworkFiles,
    worker: Worker<Settings>,
    found: watch::Receiver<Found>,
    /// The settings with which the link was last looked for, and when.
    asked: (Settings, Moment),
}

impl LinkWatch {
    /// Looks for the link once before it returns, so that the first tick knows it.
    pub fn start(
        mut map: NetworkMap,
        files: NetworkFiles,
        settings: &Settings,
        now: Moment,
    ) -> Result<Self> {
        let mut finder = LinkFinder::new(files.clone());
        let (latest, found) = watch::channel(look(&mut finder, settings, &mut map));
        let worker = Worker::start("link", 1, move |requests: Receiver<Settings>, _| {
            for settings in requests {
                latest.send_replace(look(&mut finder, &settings, &mut map));
            }
        })?;
        Ok(Self { files, worker, found, asked: (settings.clone(), now) })
    }

    /// Has the link looked for again, if that is due or the settings have changed.
    pub fn refresh(&mut self, settings: &Settings, now: Moment) {
        let (earlier, at) = &self.asked;
        if (earlier != settings || now.since(*at) >= REFRESH) && self.worker.offer(settings.clone())
        {
            self.asked = (settings.clone(), now);
        }
    }

    /// Adds the interface and its own counts to the probe's totals.
    pub fn read(&self, mut totals: BothWays<LinkTotals>) -> NodeNetwork {
        let Found { interface, speed, .. } = self.found.borrow().clone();
        for direction in NetworkDirection::ALL {
            totals[direction].interface_bytes =
                interface.as_ref().and_then(|name| self.files.bytes(name, direction));
        }
        NodeNetwork { interface: interface.map(Name::from), speed_bits_per_second: speed, totals }
    }

    pub fn warning(&self) -> Option<String> {
        self.found.borrow().warning.clone()
    }
}

fn look(finder: &mut LinkFinder, settings: &Settings, map: &mut NetworkMap) -> Found {
    let link = finder.find(settings);
    let missing = settings.interface.as_ref().filter(|_| link.interface.is_none());
    let mut warning = missing
        .map(|name| format!("network.interface is {name:?}, but there is no such interface"));
    if let Err(error) = map.set(&link.networks) {
        warning = Some(format!(
            "some traffic that does not use the link counts as using it: the probe follows {MAX_NETWORKS} routes ({error})"
        ));
    }
    Found { interface: link.interface, speed: link.speed, warning }
}
