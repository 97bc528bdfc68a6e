//! Giving the `network` probe its allowances.
//!
//! The probe honours an allowance for less than a second, and this thread keeps renewing it. So the
//! limit needs no journal: it ends by itself if the agent dies, stops or hangs.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{Array, MapData};
use levee_common::{Allowance, BYTE_TIME_SHIFT, EGRESS, INGRESS};
use levee_policies::snapshot::{NetworkAllowance, NetworkDirection};
use levee_policies::units::BitRate;
use tracing::warn;

use super::gate::Gate;
use super::throttler::EXPIRY;
use crate::sys;
use crate::sys::worker::Worker;

const LEASE: Duration = Duration::from_millis(800);
const RENEW_EVERY: Duration = Duration::from_millis(250);

pub struct Shaper(Worker<Vec<NetworkAllowance>>);

impl Shaper {
    pub fn start(gate: Gate, mut map: Array<MapData, Allowance>) -> Result<Self> {
        let worker =
            Worker::start("shaper", 8, move |orders: Receiver<Vec<NetworkAllowance>>, _| {
                let (mut wanted, mut wanted_at) = (Vec::new(), Instant::now());
                loop {
                    match orders.recv_timeout(if wanted.is_empty() {
                        Duration::MAX
                    } else {
                        RENEW_EVERY
                    }) {
                        Ok(newer) => (wanted, wanted_at) = (newer, Instant::now()),
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => return write(&mut map, &[]),
                    }
                    if !gate.is_open() || wanted_at.elapsed() >= EXPIRY {
                        wanted.clear();
                    }
                    write(&mut map, &wanted);
                }
            })?;
        Ok(Self(worker))
    }

    /// Makes `allowances` the only ones in force.
    pub fn order(&self, allowances: Vec<NetworkAllowance>) {
        let has_any = !allowances.is_empty();
        self.0.offer_unless_idle(allowances, has_any);
    }
}

fn write(map: &mut Array<MapData, Allowance>, wanted: &[NetworkAllowance]) {
    for (index, direction) in
        [(EGRESS, NetworkDirection::Egress), (INGRESS, NetworkDirection::Ingress)]
    {
        let allowance = wanted.iter().find(|it| it.direction == direction).map(|it| Allowance {
            until: sys::now().0 + LEASE.as_nanos() as u64,
            byte_time: byte_time(it.bits_per_second),
            ceiling_byte_time: it.ceiling_bits_per_second.map_or(0, byte_time),
            floor_byte_time: byte_time(it.floor_bits_per_second),
        });
        if let Err(error) = map.set(index, allowance.unwrap_or_default(), 0) {
            warn!("cannot set the network allowance: {error}");
        }
    }
}

fn byte_time(rate: BitRate) -> u64 {
    (8_000_000_000 << BYTE_TIME_SHIFT) / rate.0.max(1)
}
