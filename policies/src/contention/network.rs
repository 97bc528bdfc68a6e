//! The share of the node's link that offline work may use.
//!
//! In each direction all offline work shares one allowance: the link, less what online work uses
//! and a margin, between a floor and any fixed cap. A full link delays a service within
//! milliseconds, so the allowance is in force before anything reaches it. It is announced once it
//! holds offline work back. The rule evicts nothing.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::blame::{blame, offline_parts};
use super::{ContentionInput, ContentionRule, Resource, RuleInfo, WakeLevels};
use crate::decision::Figures;
use crate::interval::{Interval, Pair};
use crate::settings::{Mode, parsed, parsed_some};
use crate::snapshot::{
    BothWays, Limit, LinkTotals, NetworkAllowance, NetworkDirection, NodeNetwork,
};
use crate::throttle::{Lift, Notice, Outcome, Throttle};
use crate::units::{Amount, BitRate, Bytes, Moment, Percent, Quantity};

/// Once online work stops sending, what is set aside for it halves in this many seconds.
const ONLINE_HALF_LIFE: f64 = 2.0;
/// An allowance that has held nothing back for this long is reported as no longer needed.
const QUIET_FOR: Duration = Duration::from_secs(30);
/// An allowance has no effect if offline traffic stays at this multiple of it for `EXCEEDED_FOR`,
/// as an incoming UDP flood does.
const EXCESS: f64 = 1.5;
const EXCEEDED_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The interface of the link. By default it is that of the default route.
    pub interface: Option<String>,
    /// The link's speed in each direction. By default it is what the interface reports.
    #[serde(deserialize_with = "parsed_some")]
    pub link: Option<BitRate>,
    /// The most that offline work may use: a rate, or a share of the link.
    #[serde(deserialize_with = "parsed_some")]
    pub allowance: Option<Amount<BitRate>>,
    #[serde(deserialize_with = "parsed")]
    pub floor: Amount<BitRate>,
    #[serde(deserialize_with = "parsed")]
    pub margin: Amount<BitRate>,
    /// The networks that offline work may exchange any amount of traffic with.
    pub exempt: Vec<Network>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            interface: None,
            link: None,
            allowance: None,
            floor: Amount::Share(Percent(5.0)),
            margin: Amount::Share(Percent(10.0)),
            exempt: Vec::new(),
        }
    }
}

impl Settings {
    /// Returns the link's speed, if the settings or the interface give it.
    pub fn link_speed(&self, network: &NodeNetwork) -> Option<BitRate> {
        self.link.or(network.speed_bits_per_second)
    }
}

/// An IPv4 or IPv6 network, or a single address.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Network(pub IpNet);

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let single = || IpAddr::from_str(text.trim()).ok().map(IpNet::from);
        (IpNet::from_str(text.trim()).ok().or_else(single))
            .map(|network| Self(network.trunc()))
            .ok_or_else(|| {
                format!("{text:?} is not a network such as \"10.1.0.0/16\" or \"fd00::/64\"")
            })
    }
}

/// How the link is used in one direction, for the status and the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkUse {
    /// All traffic that is not subject to the allowance.
    pub online_bits_per_second: BitRate,
    pub offline_bits_per_second: BitRate,
    /// The allowance, or `None` while the rule only counts.
    pub allowance_bits_per_second: Option<BitRate>,
    /// Whether the allowance has lately held offline work back, or would have.
    pub is_limiting: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(BothWays<OneWay>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct OneWay {
    latest: LinkUse,
    /// The bits a second that are set aside for online work.
    online_peak: f64,
    /// The allowance as it was last announced, and when it last held offline work back.
    announced: Option<(Throttle, Moment)>,
    exceeded_since: Option<Moment>,
    is_reported_ineffective: bool,
}

impl ContentionRule for State {
    type Settings = Settings;
    const INFO: RuleInfo = RuleInfo {
        name: "network",
        resource: Resource::Network,
        controller: None,
        judges_idle_spells: true,
    };

    fn step(&mut self, settings: &Settings, input: &ContentionInput<'_>) -> Outcome {
        step(self, settings, input.interval, input.network_caps)
    }

    /// The kernel enforces the allowance while the agent rests, and offline traffic ends the rest.
    fn lower_wake_levels(_: &Settings, _: &mut WakeLevels) {}

    fn describe_harm(_: &str, figures: &Figures) -> Option<String> {
        let mut text = format!("offline work used {}", figures.offline_bits_per_second?);
        if let Some((link, online)) =
            figures.link_bits_per_second.zip(figures.online_bits_per_second)
        {
            text += &format!(" and online work {online} of a link of {link}");
        }
        text.extend(
            figures.cap_bits_per_second.map(|cap| format!(", with the allowance capped at {cap}")),
        );
        Some(text)
    }
}

impl State {
    pub fn link_use(&self) -> BothWays<LinkUse> {
        BothWays::from_fn(|direction| self.0[direction].latest)
    }
}

/// `planned_caps` are the caps of the capacity plans that are in force.
pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    planned_caps: &[Amount<BitRate>],
) -> Outcome {
    let mut outcome = Outcome::default();
    let Some(network) = interval.after.network.as_ref().filter(|_| settings.mode != Mode::Off)
    else {
        *state = State::default();
        return outcome;
    };
    let link = settings.link_speed(network);
    let caps = settings.allowance.iter().chain(planned_caps);
    let cap = caps.filter_map(|cap| rate_of(*cap, link)).min();
    for direction in NetworkDirection::ALL {
        let (way, traffic) = (&mut state.0[direction], Traffic::of(interval, direction));
        let remembered = way.online_peak * libm::exp2(-interval.seconds / ONLINE_HALF_LIFE);
        way.online_peak = traffic.online.max(remembered);
        let allowance = allowance(settings, (link, cap), way.online_peak, direction);
        let figures = Figures {
            link_bits_per_second: link,
            online_bits_per_second: Some(BitRate::of_value(traffic.online)),
            offline_bits_per_second: Some(BitRate::of_value(traffic.offline)),
            cap_bits_per_second: cap,
            ..Figures::default()
        };
        way.report(settings.mode, allowance, (&traffic, &figures), interval, &mut outcome.notices);
        way.latest = LinkUse {
            online_bits_per_second: BitRate::of_value(traffic.online),
            offline_bits_per_second: BitRate::of_value(traffic.offline),
            allowance_bits_per_second: allowance.map(|it| it.bits_per_second),
            is_limiting: way.announced.is_some(),
        };
        outcome.shared.extend(allowance.map(Limit::Network));
    }
    outcome
}

/// Returns `None` for a share of a link whose speed is unknown.
fn rate_of(amount: Amount<BitRate>, link: Option<BitRate>) -> Option<BitRate> {
    match amount {
        Amount::Size(rate) => Some(rate),
        Amount::Share(_) => Some(amount.of(link?)),
    }
}

/// Returns `None` if there is neither a link speed nor a cap. A cap holds even below the floor.
fn allowance(
    settings: &Settings,
    (link, cap): (Option<BitRate>, Option<BitRate>),
    online: f64,
    direction: NetworkDirection,
) -> Option<NetworkAllowance> {
    let floor = rate_of(settings.floor, link).unwrap_or_default().max(BitRate::LEAST);
    let ceiling =
        link.map(|link| BitRate(link.0.saturating_sub(settings.margin.of(link).0)).max(floor));
    let spare = ceiling.map(|ceiling| BitRate::of_value(ceiling.value() - online).max(floor));
    let rate = spare.into_iter().chain(cap).min()?.max(BitRate::LEAST);
    Some(NetworkAllowance {
        direction,
        bits_per_second: rate,
        ceiling_bits_per_second: ceiling,
        floor_bits_per_second: floor.min(rate),
    })
}

/// The traffic of one interval in one direction, in bits a second.
#[derive(Default)]
struct Traffic {
    online: f64,
    offline: f64,
    has_drops: bool,
}

impl Traffic {
    fn of(interval: &Interval<'_>, direction: NetworkDirection) -> Self {
        let (Some(before), Some(after)) = (&interval.before.network, &interval.after.network)
        else {
            return Self::default();
        };
        let (then, now) = (before.totals[direction], after.totals[direction]);
        let rate = |bytes: fn(LinkTotals) -> Option<Bytes>| {
            Some(8.0 * (bytes(now)? - bytes(then)?).value() / interval.seconds)
        };
        let offline = rate(|it| Some(it.offline_bytes)).unwrap_or_default();
        let all = rate(|it| it.interface_bytes).filter(|_| before.interface == after.interface);
        let of_online_sockets = || interval.online().filter_map(|it| bits_of(it, direction)).sum();
        let online = all.map_or_else(of_online_sockets, |all| (all - offline).max(0.0));
        Self { online, offline, has_drops: now.dropped_packets > then.dropped_packets }
    }
}

fn bits_of(pair: &Pair<'_>, direction: NetworkDirection) -> Option<f64> {
    pair.rate(|it| Some(8.0 * it.signals.network_bytes?[direction].value()))
}

impl OneWay {
    /// Announces that the allowance has begun to hold offline work back, has stopped, or fails to.
    fn report(
        &mut self,
        mode: Mode,
        allowance: Option<NetworkAllowance>,
        (traffic, figures): (&Traffic, &Figures),
        interval: &Interval<'_>,
        notices: &mut Vec<Notice>,
    ) {
        let now = interval.now();
        let is_over = |factor: f64| {
            allowance.is_some_and(|it| traffic.offline > factor * it.bits_per_second.value())
        };
        // Only the kernel's drops show that a limit is really in force.
        let is_limiting = if mode == Mode::Enforce { traffic.has_drops } else { is_over(1.0) };
        match (allowance.filter(|_| is_limiting), &mut self.announced) {
            (Some(allowance), Some((throttle, at))) => {
                (throttle.limit, *at) = (Limit::Network(allowance), now)
            }
            (Some(allowance), None) => {
                let parts = offline_parts(interval, |pair| bits_of(pair, allowance.direction));
                if let Some((workload, case)) = blame(&parts, figures) {
                    let throttle = Throttle { workload, limit: Limit::Network(allowance) };
                    notices.push(Notice::Throttled(throttle.clone(), case));
                    (self.announced, self.is_reported_ineffective) = (Some((throttle, now)), false);
                }
            }
            (None, announced) => {
                let ended =
                    announced.take_if(|(_, at)| allowance.is_none() || now.since(*at) >= QUIET_FOR);
                notices
                    .extend(ended.map(|(throttle, _)| Notice::Lifted(throttle, Lift::NeedEnded)));
            }
        }

        let is_exceeded = mode == Mode::Enforce && is_over(EXCESS);
        self.exceeded_since = is_exceeded.then(|| self.exceeded_since.unwrap_or(now));
        if let Some((throttle, _)) = &self.announced
            && self.exceeded_since.is_some_and(|since| now.since(since) >= EXCEEDED_FOR)
            && !std::mem::replace(&mut self.is_reported_ineffective, true)
        {
            notices.push(Notice::NoEffect(throttle.clone(), figures.clone()));
        }
    }
}
