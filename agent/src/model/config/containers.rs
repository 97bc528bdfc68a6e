//! The `[containers]` table: which of Docker's and Podman's containers are offline.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use glob::Pattern;
use levee_policies::snapshot::OfflinePolicy;
use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

/// The label that makes a container offline, or keeps it online.
pub const CLASS_LABEL: &str = "levee.sh/class";
/// The engines add these to an image name that has no registry.
const IMPLIED_REGISTRIES: [&str; 3] = ["docker.io/library/", "docker.io/", "localhost/"];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    pub builds: bool,
    pub offline: Vec<Selector>,
    /// The containers that are among the services that matter.
    pub online: Vec<Matcher>,
}

/// What the selectors need to know about a container. Recordings store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub name: String,
    pub image: String,
    /// Only the labels in [`Settings::label_keys`]. Others may hold secrets.
    pub labels: BTreeMap<String, String>,
    pub is_build_step: bool,
}

impl Settings {
    pub fn is_active(&self) -> bool {
        self.enabled || self.builds
    }

    /// The labels that can affect a container's class.
    pub fn label_keys(&self) -> BTreeSet<String> {
        let matchers = self.offline.iter().map(|selector| &selector.matcher).chain(&self.online);
        let named = matchers.flat_map(|matcher| matcher.labels.keys().cloned());
        named.chain([CLASS_LABEL.into()]).collect()
    }

    /// Returns the container's policy, or `None` if it is online.
    pub fn classify(&self, container: &Container) -> Option<Arc<OfflinePolicy>> {
        let entry = self.offline.iter().find(|selector| selector.matcher.matches(container));
        let is_offline = match container.is_labelled_offline() {
            Ok(Some(false)) | Err(_) => false,
            _ if container.is_build_step => self.builds,
            Ok(Some(true)) => self.enabled,
            Ok(None) => self.enabled && entry.is_some(),
        };
        is_offline.then(|| entry.map(|selector| selector.policy.clone()).unwrap_or_default())
    }

    /// Finds a setting that is invalid in combination with others, and returns its key and the reason.
    pub(super) fn conflict(&self) -> Option<(&'static str, String)> {
        (!self.offline.is_empty() && !self.is_active())
            .then(|| ("offline", "these entries do nothing without `enabled = true`".into()))
    }
}

impl Container {
    /// Reads the class label. The error is a value that names neither class.
    pub fn is_labelled_offline(&self) -> Result<Option<bool>, &str> {
        let Some(value) = self.labels.get(CLASS_LABEL) else { return Ok(None) };
        match value.trim().to_ascii_lowercase().as_str() {
            "offline" => Ok(Some(true)),
            "online" => Ok(Some(false)),
            _ => Err(value),
        }
    }
}

/// The patterns of one entry, all of which a container must match.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "MatcherKeys")]
pub struct Matcher {
    name: Option<Pattern>,
    image: Option<Pattern>,
    labels: BTreeMap<String, Pattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MatcherKeys {
    name: Option<String>,
    image: Option<String>,
    labels: BTreeMap<String, String>,
}

impl TryFrom<MatcherKeys> for Matcher {
    type Error = String;

    fn try_from(MatcherKeys { name, image, labels }: MatcherKeys) -> Result<Self, String> {
        if name.is_none() && image.is_none() && labels.is_empty() {
            return Err("an entry needs at least one of `name`, `image` and `labels`".into());
        }
        let pattern = |text: &str| {
            Pattern::new(text.trim())
                .map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
        };
        let labels = labels.into_iter().map(|(key, value)| Ok((key, pattern(&value)?)));
        Ok(Self {
            name: name.as_deref().map(pattern).transpose()?,
            image: image.as_deref().map(str::trim).map(short_image).map(pattern).transpose()?,
            labels: labels.collect::<Result<_, String>>()?,
        })
    }
}

impl Matcher {
    pub fn matches(&self, container: &Container) -> bool {
        let image = short_image(&container.image);
        let has_label = |(key, pattern): (&String, &Pattern)| {
            container.labels.get(key).is_some_and(|value| pattern.matches(value))
        };
        let matches_image = |pattern: &Pattern| {
            let is_latest =
                repository(image) == image && pattern.matches(&format!("{image}:latest"));
            pattern.matches(image) || pattern.matches(repository(image)) || is_latest
        };
        self.name.as_ref().is_none_or(|pattern| pattern.matches(&container.name))
            && self.image.as_ref().is_none_or(matches_image)
            && self.labels.iter().all(has_label)
    }
}

fn short_image(image: &str) -> &str {
    IMPLIED_REGISTRIES.iter().find_map(|registry| image.strip_prefix(registry)).unwrap_or(image)
}

/// Returns an image's name without its tag and digest. A `:` before a `/` is a registry's port.
fn repository(image: &str) -> &str {
    let tagged = image.split('@').next().unwrap_or(image);
    tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(name, _)| name)
}

impl Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.iter().map(|pattern| format!("the name {pattern}"));
        let image = self.image.iter().map(|pattern| format!("the image {pattern}"));
        let labels = self.labels.iter().map(|(key, pattern)| format!("the label {key}={pattern}"));
        let conditions = Vec::from_iter(name.chain(image).chain(labels)).join(" and ");
        write!(f, "containers with {}", Name::new(&conditions))
    }
}

/// One `[[containers.offline]]` entry.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Entry")]
pub struct Selector {
    pub matcher: Matcher,
    pub policy: Arc<OfflinePolicy>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    image: Option<String>,
    labels: BTreeMap<String, String>,
    priority: i32,
    queue: Option<String>,
    job: Option<Name>,
    protected: bool,
    never_hold: bool,
    never_kill: bool,
}

impl TryFrom<Entry> for Selector {
    type Error = String;

    fn try_from(entry: Entry) -> Result<Self, String> {
        let Entry { name, image, labels, priority, queue, job, protected, never_hold, never_kill } =
            entry;
        let policy = OfflinePolicy { priority, queue, job, protected, never_hold, never_kill };
        Ok(Self { matcher: MatcherKeys { name, image, labels }.try_into()?, policy: policy.into() })
    }
}
