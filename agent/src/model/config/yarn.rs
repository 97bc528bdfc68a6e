//! The `[yarn]` table.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::str::FromStr;

use hyper::Uri;
use levee_policies::settings::{Conflict, parsed, parsed_some};
use levee_policies::units::{Bytes, Span};
use serde::{Deserialize, Serialize};

use crate::model::config::host::PathPattern;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The addresses of the ResourceManagers. Naming at least one turns the YARN platform on.
    pub resource_managers: Vec<Endpoint>,
    pub node_manager: Endpoint,
    /// The user name for Hadoop's simple authentication.
    pub user: String,
    pub keytab: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The parent of the containers' cgroups.
    #[serde(deserialize_with = "parsed")]
    pub cgroup: PathPattern,
    pub protect_masters: bool,
    pub plugin: bool,
    pub plugin_socket: PathBuf,
    /// How long the victim of a memory eviction stays held while the plug-in is told.
    #[serde(deserialize_with = "parsed")]
    pub patience: Span,
    /// The longest that a container stays parked.
    #[serde(deserialize_with = "parsed")]
    pub max_park: Span,
    /// The time between polls of the NodeManager.
    #[serde(deserialize_with = "parsed")]
    pub poll: Span,
    /// How long the ResourceManager's answer about an application is cached.
    #[serde(deserialize_with = "parsed")]
    pub cache_for: Span,
    /// The scheduler's minimum memory allocation, for a ResourceManager that does not show its settings.
    #[serde(deserialize_with = "parsed_some")]
    pub minimum_memory: Option<Bytes>,
    pub minimum_vcores: Option<u32>,
    /// Whether the scheduler takes vcores into account when it places containers.
    pub scheduler_counts_vcores: bool,
    /// The id of the node that stays large enough for any container during a plan.
    pub anchor_node: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            resource_managers: Vec::new(),
            node_manager: Endpoint("http://127.0.0.1:8042".into()),
            user: "yarn".into(),
            keytab: None,
            ca_file: None,
            cgroup: PathPattern::name("hadoop-yarn"),
            protect_masters: true,
            plugin: true,
            plugin_socket: "/run/hadoop-yarn/levee.sock".into(),
            patience: Span::secs(1),
            max_park: Span::secs(60),
            poll: Span::secs(5),
            cache_for: Span::secs(600),
            minimum_memory: None,
            minimum_vcores: None,
            scheduler_counts_vcores: false,
            anchor_node: None,
        }
    }
}

impl Settings {
    pub fn is_enabled(&self) -> bool {
        !self.resource_managers.is_empty()
    }

    pub fn describe(&self) -> Option<String> {
        self.is_enabled().then(|| format!("each YARN container in {}", self.cgroup))
    }

    pub fn conflict(&self) -> Option<Conflict> {
        let paths = [
            ("keytab", self.keytab.as_ref()),
            ("ca_file", self.ca_file.as_ref()),
            ("plugin_socket", Some(&self.plugin_socket)),
        ];
        let relative = paths.into_iter().find(|(_, path)| path.is_some_and(|it| it.is_relative()));
        let too_short = [("poll", self.poll), ("cache_for", self.cache_for)]
            .into_iter()
            .find(|(_, it)| it.0.as_secs() == 0);
        let lone = !self.is_enabled() && *self != Self::default();
        (relative.map(|(key, _)| (key, "the path must begin with /".into())))
            .or(too_short.map(|(key, _)| (key, "it must be a second or more".into())))
            .or(lone.then(|| {
                ("resource_managers", "name one, or the rest of [yarn] does nothing".into())
            }))
    }
}

/// The URL of a Hadoop daemon's web server, without a trailing slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint(String);

impl Endpoint {
    pub fn is_tls(&self) -> bool {
        self.0.starts_with("https:")
    }
}

impl FromStr for Endpoint {
    type Err = String;

    /// Parses an address. The scheme is optional, since Hadoop's own settings omit it.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let url = if lower.contains("://") { lower } else { format!("http://{lower}") };
        let is_bare = |uri: Uri| {
            let Some((scheme, server)) = uri.scheme_str().zip(uri.authority()) else {
                return false;
            };
            let has_bad_port = server.port().is_none() && server.as_str() != server.host();
            ["http", "https"].contains(&scheme)
                && url == format!("{scheme}://{server}")
                && !url.contains(['@', ','])
                && !has_bad_port
        };
        let wrong =
            || format!("{text:?} is not an address such as \"https://rm1.example.com:8090\"");
        url.parse().is_ok_and(is_bare).then(|| Self(url.clone())).ok_or_else(wrong)
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
