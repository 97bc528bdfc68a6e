//! The network rule, as the status shows it.

use levee_policies::contention::network::LinkUse;
use levee_policies::settings::Mode;
use levee_policies::snapshot::{BothWays, NetworkDirection};
use levee_policies::units::{BitRate, Name};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkStatus {
    pub mode: Mode,
    pub interface: Option<Name>,
    pub link_bits_per_second: Option<BitRate>,
    pub traffic: BothWays<LinkUse>,
}

impl NetworkStatus {
    /// Says why a link has no known speed, and what to do about it.
    pub fn why_no_speed(interface: Option<&str>) -> String {
        let cause = match interface {
            Some(name) => format!("{} reports no speed", Name::new(name)),
            None => "no interface was found for the link".into(),
        };
        format!("{cause}, and network.link is not set")
    }

    /// Describes each direction in a line, or says in one line why traffic is only counted.
    pub fn lines(&self) -> Vec<String> {
        let interface = self.interface.as_ref().map(Name::as_str);
        if self.link_bits_per_second.is_none()
            && self.traffic.egress.allowance_bits_per_second.is_none()
        {
            return vec![format!(
                "traffic is only counted, and not limited: {}",
                Self::why_no_speed(interface)
            )];
        }
        let speed =
            self.link_bits_per_second.map_or("speed unknown".into(), |speed| speed.to_string());
        let verb = if self.mode == Mode::Enforce { "is allowed" } else { "would be allowed" };
        let line = |direction: NetworkDirection| {
            let LinkUse {
                online_bits_per_second: online,
                offline_bits_per_second: offline,
                allowance_bits_per_second,
                ..
            } = self.traffic[direction];
            let allowed = allowance_bits_per_second.map(|rate| format!(" and {verb} {rate}"));
            format!(
                "{direction} of {} ({speed}): online work uses {online}; offline work uses {offline}{}",
                interface.unwrap_or("the link"),
                allowed.unwrap_or_default()
            )
        };
        NetworkDirection::ALL.map(line).into()
    }
}
