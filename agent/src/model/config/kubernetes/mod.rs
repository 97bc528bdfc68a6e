//! The `[kubernetes]` table.

pub(crate) mod selector;

use std::fmt::{self, Display};
use std::str::FromStr;

use levee_policies::settings::{Conflict, one_of, parsed, parsed_some};
use levee_policies::units::{Bytes, Span};
use serde::Deserialize;

use self::selector::{Marker, Selector, ServiceSelector, Word};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    /// Selectors that make the pods that they match offline.
    pub offline: Vec<Selector>,
    /// Selectors that only set the policy of the offline pods that they match.
    pub treat: Vec<Selector>,
    /// Selectors that name the online pods that matter.
    pub online: Vec<ServiceSelector>,
    /// The labels and annotations of other systems that also mark a pod as offline.
    pub markers: Vec<Word<Marker>>,
    /// The only namespaces in which pods can be offline. An empty list allows all namespaces.
    pub namespaces: Vec<String>,
    pub allow: Allow,
    #[serde(deserialize_with = "parsed")]
    pub taint_effect: Effect,
    /// How long the victim of a memory eviction stays held while the API server is told.
    #[serde(deserialize_with = "parsed")]
    pub eviction_deadline: Span,
    /// The longest that a pod stays parked.
    #[serde(deserialize_with = "parsed")]
    pub max_park: Span,
    /// The longest random delay before the Node object is updated.
    #[serde(deserialize_with = "parsed")]
    pub jitter: Span,
    /// The kubelet's eviction threshold for `memory.available`. By default it is worked out from the node.
    #[serde(deserialize_with = "parsed_some")]
    pub kubelet_threshold: Option<Bytes>,
    /// How far ahead of the kubelet's eviction threshold Levee acts.
    #[serde(deserialize_with = "parsed")]
    pub kubelet_margin: Bytes,
    pub capacity: Capacity,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enabled: false,
            offline: Vec::new(),
            treat: Vec::new(),
            online: Vec::new(),
            max_park: Span::secs(20),
            markers: Vec::new(),
            namespaces: Vec::new(),
            allow: Allow::default(),
            taint_effect: Effect::PreferNoSchedule,
            eviction_deadline: Span::secs(1),
            jitter: Span::secs(1),
            kubelet_threshold: None,
            kubelet_margin: Bytes::mib(128),
            capacity: Capacity::default(),
        }
    }
}

impl Settings {
    pub fn conflict(&self) -> Option<Conflict> {
        let Capacity { cpu_resource, memory_resource, .. } = &self.capacity;
        let why = "it must differ from `cpu_resource`";
        (cpu_resource == memory_resource).then(|| ("capacity.memory_resource", why.into()))
    }

    /// Describes in words what makes a pod offline. The list is empty if the table has only defaults.
    pub fn describe(&self) -> Vec<String> {
        if *self == Self::default() {
            return Vec::new();
        }
        let within = match &self.namespaces[..] {
            [] => String::new(),
            names => format!(" in {names:?}"),
        };
        let markers = self.markers().map(|marker| marker.to_string());
        let all = markers.chain(self.offline.iter().map(ToString::to_string));
        all.map(|what| format!("pods{within} with {what}")).collect()
    }

    pub fn markers(&self) -> impl Iterator<Item = Marker> {
        [Marker::LEVEE].into_iter().chain(self.markers.iter().map(|marker| marker.0))
    }
}

/// The kinds of pod that may be offline only if they are allowed here. Otherwise they stay online,
/// even if they are marked.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allow {
    pub daemon_sets: bool,
    pub stateful_sets: bool,
    /// Whether a pod may be offline if it was marked only after it had started.
    pub relabelled: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    pub advertise: bool,
    #[serde(deserialize_with = "parsed")]
    pub cpu_resource: ResourceName,
    #[serde(deserialize_with = "parsed")]
    pub memory_resource: ResourceName,
    /// Whether offline pods are limited to the amounts of `cpu_resource` and `memory_resource` that
    /// they request.
    pub write_limits: bool,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            advertise: false,
            cpu_resource: ResourceName("levee.sh/batch-cpu".into()),
            memory_resource: ResourceName("levee.sh/batch-memory".into()),
            write_limits: true,
        }
    }
}

/// The name of an extended resource. It has a domain, so it can never be one of the kubelet's own.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceName(pub String);

impl FromStr for ResourceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_part = |part: &str, most: usize| {
            let is_plain = |it: char| it.is_ascii_alphanumeric();
            part.len() <= most
                && part.starts_with(is_plain)
                && part.ends_with(is_plain)
                && part.chars().all(|it| is_plain(it) || "-_.".contains(it))
        };
        match text.trim().split_once('/') {
            Some((domain, name)) if is_part(domain, 253) && is_part(name, 63) => {
                Ok(Self(format!("{}/{name}", domain.to_ascii_lowercase())))
            }
            _ => Err(format!("{text:?} is not a resource name such as \"levee.sh/batch-cpu\"")),
        }
    }
}

/// The effect of Levee's taints. `NoExecute` is not offered, because it would evict online pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    PreferNoSchedule,
    NoSchedule,
}

impl Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for Effect {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::PreferNoSchedule, Self::NoSchedule], Self::to_string, text)
    }
}
