//! The ways in which a pod can be marked as offline.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use levee_policies::settings::{one_of, parsed};
use serde::{Deserialize, Serialize};

/// A pod's labels and annotations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// An item of a list, read through its `FromStr`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(transparent, bound = "T: FromStr<Err: Display>")]
pub struct Word<T>(#[serde(deserialize_with = "parsed")] pub T);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl FromStr for Qos {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::BestEffort, Self::Burstable, Self::Guaranteed], |it| format!("{it:?}"), text)
    }
}

/// One system's label or annotation for a pod's class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Marker {
    system: &'static str,
    is_label: bool,
    key: &'static str,
    offline: &'static str,
    online: &'static [&'static str],
}

impl Marker {
    pub const LEVEE: Self = Self::label("levee", "levee.sh/class", "offline", &["online"]);
    const OTHERS: [Self; 4] = [
        Self::label(
            "koordinator",
            "koordinator.sh/qosClass",
            "BE",
            &["LSE", "LSR", "LS", "SYSTEM"],
        ),
        Self::annotation("volcano", "volcano.sh/qos-level", "BE", &["LC", "HLS", "LS"]),
        Self::annotation(
            "katalyst",
            "katalyst.kubewharf.io/qos_level",
            "reclaimed_cores",
            &["shared_cores", "dedicated_cores", "system_cores"],
        ),
        Self::annotation("caelus", "mixer.kubernetes.io/app-class", "greedy", &[]),
    ];

    const fn label(
        system: &'static str,
        key: &'static str,
        offline: &'static str,
        online: &'static [&'static str],
    ) -> Self {
        Self { system, is_label: true, key, offline, online }
    }

    const fn annotation(
        system: &'static str,
        key: &'static str,
        offline: &'static str,
        online: &'static [&'static str],
    ) -> Self {
        Self { is_label: false, ..Self::label(system, key, offline, online) }
    }

    pub fn has_key(key: &str) -> bool {
        Self::OTHERS.iter().chain([&Self::LEVEE]).any(|marker| marker.key == key)
    }

    /// Reads the marker: `Some(true)` for offline, `Some(false)` for online, and `None` if it is
    /// absent. The error describes a value that is not recognised.
    pub fn read(&self, marks: &Marks) -> Result<Option<bool>, String> {
        let table = if self.is_label { &marks.labels } else { &marks.annotations };
        let Some(value) = table.get(self.key) else { return Ok(None) };
        let is = |word: &&str| value.trim().eq_ignore_ascii_case(word);
        if is(&self.offline) || self.online.iter().any(is) {
            return Ok(Some(is(&self.offline)));
        }
        Err(format!("its {} is {value:?}, and only {:?} means offline", self.key, self.offline))
    }
}

impl Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_label { "label" } else { "annotation" };
        write!(f, "the {kind} {}={}", self.key, self.offline)
    }
}

impl FromStr for Marker {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(Self::OTHERS, |marker| marker.system.into(), text)
    }
}

/// One `[[kubernetes.offline]]` or `[[kubernetes.treat]]` entry. A pod must pass all of its tests.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Entry")]
pub struct Selector(pub Entry);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) namespaces: Vec<String>,
    pub(crate) priority_classes: Vec<String>,
    pub(crate) qos_classes: Vec<Word<Qos>>,
    /// The priority to use instead of the pod's own.
    pub priority: Option<i32>,
    pub protected: bool,
    pub never_hold: bool,
    pub never_kill: bool,
}

impl TryFrom<Entry> for Selector {
    type Error = &'static str;

    fn try_from(entry: Entry) -> Result<Self, Self::Error> {
        let selector = Self(entry);
        if selector.to_string().is_empty() {
            return Err(
                "an entry needs `labels`, `annotations`, `namespaces`, `priority_classes` \
                        or `qos_classes`, or it would match every pod",
            );
        }
        Ok(selector)
    }
}

/// One `[[kubernetes.online]]` entry, which has only the tests of a [`Selector`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Tests")]
pub struct ServiceSelector(pub Selector);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tests {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    namespaces: Vec<String>,
    priority_classes: Vec<String>,
    qos_classes: Vec<Word<Qos>>,
}

impl TryFrom<Tests> for ServiceSelector {
    type Error = &'static str;

    fn try_from(tests: Tests) -> Result<Self, Self::Error> {
        let Tests { labels, annotations, namespaces, priority_classes, qos_classes } = tests;
        let entry = Entry {
            labels,
            annotations,
            namespaces,
            priority_classes,
            qos_classes,
            ..Entry::default()
        };
        entry.try_into().map(Self)
    }
}

impl Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { labels, annotations, namespaces, priority_classes, qos_classes, .. } = &self.0;
        let qos: Vec<_> = qos_classes.iter().map(|class| class.0).collect();
        let tests = [
            (labels.len(), format!("the labels {labels:?}")),
            (annotations.len(), format!("the annotations {annotations:?}")),
            (namespaces.len(), format!("a namespace of {namespaces:?}")),
            (priority_classes.len(), format!("a PriorityClass of {priority_classes:?}")),
            (qos.len(), format!("a QoS class of {qos:?}")),
        ];
        let tests: Vec<_> = tests.into_iter().filter(|it| it.0 > 0).map(|it| it.1).collect();
        f.write_str(&tests.join(" and "))
    }
}
