use levee_policies::contention::network::{Network, Settings, State, step};
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Limit, NetworkDirection, NodeNetwork};
use levee_policies::throttle::{Notice, Outcome};
use levee_policies::units::{Amount, BitRate, Bytes, Percent};

use crate::fixtures::id;
use crate::world::World;

/// A node whose only traffic is incoming. Rates are Mbit/s.
struct Host {
    world: World,
    settings: Settings,
    state: State,
    planned_caps: Vec<Amount<BitRate>>,
}

impl Host {
    fn with_link(speed: Option<u64>) -> Self {
        let mut world = World::of(&["job"]);
        let mut network = NodeNetwork {
            speed_bits_per_second: speed.map(BitRate::mbit),
            ..NodeNetwork::default()
        };
        network.totals.ingress.interface_bytes = Some(Bytes::ZERO);
        world.now.network = Some(network);
        world.get("job").signals.network_bytes = Some(Default::default());
        Self {
            world,
            settings: Settings::default(),
            state: State::default(),
            planned_caps: Vec::new(),
        }
    }

    fn second(&mut self, online: u64, offline: u64, drops: u64) -> Outcome {
        self.world.tick();
        let bytes = |rate| Bytes(BitRate::mbit(rate).0 / 8);
        self.world
            .get("job")
            .signals
            .network_bytes
            .iter_mut()
            .for_each(|it| it.ingress = it.ingress + bytes(offline));
        for totals in self.world.now.network.iter_mut().map(|it| &mut it.totals.ingress) {
            totals.interface_bytes =
                totals.interface_bytes.map(|total| total + bytes(online + offline));
            totals.offline_bytes = totals.offline_bytes + bytes(offline);
            totals.dropped_packets += drops;
        }
        self.world.judge(|interval, _| {
            step(&mut self.state, &self.settings, interval, &self.planned_caps)
        })
    }

    fn allowance(&mut self, online: u64) -> Option<u64> {
        self.second(online, 0, 0).shared.iter().find_map(|limit| match limit {
            Limit::Network(it) if it.direction == NetworkDirection::Ingress => {
                Some(it.bits_per_second.0 / 1_000_000)
            }
            _ => None,
        })
    }
}

#[test]
fn the_allowance_is_the_link_less_online_use_and_the_margin_and_at_least_the_floor() {
    let mut host = Host::with_link(Some(1000));
    assert_eq!([0, 300, 990].map(|online| host.allowance(online)), [900, 600, 50].map(Some));
    assert_eq!([0; 4].map(|online| host.allowance(online)), [199, 405, 549, 652].map(Some));
    assert_eq!(host.state.link_use().egress.allowance_bits_per_second, Some(BitRate::mbit(900)));
}

#[test]
fn the_lowest_cap_holds_even_below_the_floor_and_the_configured_link_wins() {
    let mut host = Host::with_link(Some(10_000));
    host.settings.link = Some(BitRate::mbit(1000));
    host.settings.allowance = Some(Amount::Share(Percent(30.0)));
    assert_eq!(host.allowance(0), Some(300));
    host.planned_caps = vec![Amount::Size(BitRate::mbit(20)), Amount::Size(BitRate::mbit(400))];
    assert_eq!(host.allowance(0), Some(20));
}

#[test]
fn without_a_speed_only_a_fixed_rate_is_enforced() {
    let mut host = Host::with_link(None);
    assert_eq!(host.allowance(10), None);
    assert_eq!(host.state.link_use().ingress.online_bits_per_second, BitRate::mbit(10));
    host.settings.allowance = Some(Amount::Share(Percent(30.0)));
    assert_eq!(host.allowance(0), None);
    host.settings.allowance = Some(Amount::Size(BitRate::mbit(20)));
    assert_eq!(host.allowance(500), Some(20));
    host.settings.mode = Mode::Off;
    assert_eq!(host.allowance(0), None);
}

#[test]
fn it_is_announced_once_when_the_kernel_first_drops_and_again_when_that_has_long_stopped() {
    let mut host = Host::with_link(Some(100));
    assert!(host.second(10, 50, 0).notices.is_empty());
    assert!(matches!(&host.second(10, 80, 7).notices[..], [Notice::Throttled(it, case)]
        if it.workload.id == id("job") && case.figures.offline_bits_per_second == Some(BitRate::mbit(80))));
    assert!(host.second(10, 80, 7).notices.is_empty());
    assert!((0..29).all(|_| host.second(10, 0, 0).notices.is_empty()));

    let last = host.second(10, 0, 0);
    assert!(matches!(last.notices[..], [Notice::Lifted(..)]) && last.shared.len() == 2);
}

#[test]
fn an_observing_rule_reports_use_over_the_allowance() {
    let mut host = Host::with_link(Some(100));
    host.settings.mode = Mode::Observe;
    assert!(host.second(10, 70, 0).notices.is_empty());
    assert!(matches!(host.second(10, 89, 0).notices[..], [Notice::Throttled(..)]));
}

#[test]
fn a_flood_that_ignores_loss_is_reported_once_and_nothing_is_evicted() {
    let mut host = Host::with_link(Some(100));
    host.settings.allowance = Some(Amount::Size(BitRate::mbit(10)));
    let outcomes = Vec::from_iter((0..60).map(|_| host.second(0, 90, 1000)));
    let notices = Vec::from_iter(outcomes.iter().flat_map(|it| &it.notices));
    assert!(matches!(notices[..], [Notice::Throttled(..), Notice::NoEffect(..)]));
    assert!(outcomes.iter().all(|it| it.evictions.is_empty()));
}

#[test]
fn a_rate_means_the_same_in_each_spelling_and_an_ambiguous_one_is_refused() {
    for text in [
        "20 Mbit/s",
        "20mbit",
        " 20 MBIT/S ",
        "20 Mbps",
        "20Mbits/sec",
        "0.02 Gbit/s",
        "20000 kbit/s",
        "2.5 Mbyte/s",
    ] {
        assert_eq!(text.parse(), Ok(BitRate::mbit(20)), "{text}");
    }
    assert_eq!("1 MiB/s".parse(), Ok(BitRate(8 << 20)));
    for text in ["20", "20M", "20 MB/s", "20 Mb/s", "20 MBps"] {
        assert!(
            text.parse::<BitRate>().is_err_and(|error| error.contains("bits or bytes")),
            "{text}"
        );
    }
    for text in ["-1 Mbit/s", "0 Mbit/s", "1 kbit/s", "fast bit", "2,5 Mbit/s"] {
        assert!(text.parse::<BitRate>().is_err(), "{text}");
    }
}

#[test]
fn a_network_may_be_one_address_or_have_host_bits() {
    let read = |text: &str| Network::try_from(text.to_owned()).map(|it| it.0.to_string());
    assert_eq!(
        ["10.1.2.3/16", " FD00::53 "].map(read),
        ["10.1.0.0/16", "fd00::53/128"].map(|it| Ok(it.into()))
    );
    assert!(read("10.1.0.0/33").is_err());
}
