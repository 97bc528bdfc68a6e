//! The `[notify]` table: where to send a notice of Levee's actions.

use std::str::FromStr;

use clap::ValueEnum;
use hyper::Uri;
use levee_policies::settings::parsed_some;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::model::audit::Action;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A program and its arguments. With none, no command is run.
    #[serde(deserialize_with = "words")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "parsed_some")]
    pub webhook: Option<Webhook>,
    #[serde(deserialize_with = "actions")]
    pub actions: Vec<Action>,
}

impl Default for Settings {
    fn default() -> Self {
        use Action::{Evict, ExtremeKill, KernelOom, NoRelief, Stuck};
        let actions = vec![Evict, ExtremeKill, KernelOom, NoRelief, Stuck];
        Self { command: Vec::new(), webhook: None, actions }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook(pub Uri);

impl FromStr for Webhook {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        let uri = text.trim().parse().ok().filter(is_web);
        let uri: Uri = uri.ok_or("write a URL that begins with http:// or https://")?;
        match uri.authority().is_some_and(|server| server.as_str().contains('@')) {
            true => Err("a user name in the URL is not supported: use `command` with curl".into()),
            false => Ok(Self(uri)),
        }
    }
}

/// Reads a list of words, or one string that is split as a shell would split it.
fn words<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "write a list of strings, such as [\"logger\", \"-t\", \"levee\"]"
    )]
    enum Written {
        Words(Vec<String>),
        Line(String),
    }
    match Written::deserialize(deserializer)? {
        Written::Words(words) => Ok(words),
        Written::Line(line) => {
            let words = shlex::split(&line).ok_or(D::Error::custom("a quote is not closed"))?;
            match words.iter().find(|word| ["|", ">", ">>", "&&", ";"].contains(&word.as_str())) {
                Some(word) => Err(D::Error::custom(format!(
                    "`{word}` needs a shell, and none is run: write [\"sh\", \"-c\", \"...\"]"
                ))),
                None => Ok(words),
            }
        }
    }
}

fn actions<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Action>, D::Error> {
    let action = |name: &String| {
        Action::from_str(&name.trim().replace('_', "-"), true).map_err(|_| {
            let known = Vec::from_iter(Action::value_variants().iter().map(Action::to_string));
            D::Error::custom(format!("{name:?} is not one of {}", known.join(", ")))
        })
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(action).collect()
}
