//! Reading a configuration file, with errors that name the file, the line and the key.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use levee_policies::capacity::Model;
use levee_policies::units::{Bytes, Name};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::{Config, DEFAULT_FILE};

const MAX_SIZE: Bytes = Bytes::mib(1);

/// What is wrong, and where in the text.
struct Fault {
    span: Range<usize>,
    message: String,
}

/// The text of a configuration file, and the file's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Text {
    pub file: String,
    pub text: String,
}

impl Text {
    /// Reads `file`, or else the default file if there is one.
    pub fn find(file: Option<&Path>) -> Result<Self> {
        let default =
            Some(Path::new(DEFAULT_FILE)).filter(|file| file.try_exists().unwrap_or(true));
        file.or(default).map_or(Ok(Self::default()), Self::read)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let file = path.display().to_string();
        let text = File::open(path)
            .and_then(|file| io::read_to_string(file.take(MAX_SIZE.0 + 1)))
            .with_context(|| format!("cannot read {file} as UTF-8 text"))?;
        ensure!(text.len() as u64 <= MAX_SIZE.0, "{file} is larger than {MAX_SIZE}");
        Ok(Self { file, text })
    }

    pub fn parse(&self) -> Result<Config> {
        let Self { file, text } = self;
        parse(text).map_err(|Fault { span, message }| {
            let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
            let source: String =
                text.lines().nth(line).unwrap_or("").trim().chars().take(120).collect();
            let (message, source) = (Name::new(&message), Name::new(&source));
            anyhow!("{file}:{}: {message}\n    {source}", line + 1)
        })
    }
}

fn parse(text: &str) -> Result<Config, Fault> {
    let fault = |error: &toml::de::Error, key: &str| Fault {
        span: error.span().unwrap_or_default(),
        message: format!("{key}{}", error.message()),
    };
    let mut table = DeTable::parse(text).map_err(|error| fault(&error, ""))?;
    fold_keys(table.get_mut())?;
    let mut config: Config = serde_path_to_error::deserialize(Deserializer::from(table.clone()))
        .map_err(|error| fault(error.inner(), &format!("{}: ", error.path())))?;
    let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    let value = |key: &str| key.split('.').try_fold(&root, |value, part| value.get_ref().get(part));
    if config.yarn.is_enabled() && value("capacity.model").is_none() {
        config.capacity.model = Model::Ratio;
    }
    let Some((key, why)) = config.conflict() else { return Ok(config) };
    Err(Fault { span: value(&key).unwrap_or(&root).span(), message: format!("{key}: {why}") })
}

/// Lets keys be written in any letter case, and with `-` for `_`.
fn fold_keys(table: &mut DeTable<'_>) -> Result<(), Fault> {
    for (key, mut value) in std::mem::take(table) {
        let folded = key.get_ref().to_ascii_lowercase().replace('-', "_");
        // The keys of these tables are a pod's label and annotation names, and must stay as written.
        if !["labels", "annotations"].contains(&folded.as_str()) {
            fold_keys_within(value.get_mut())?;
        }
        let message = format!("{folded}: set twice, in different spellings");
        if table.insert(Spanned::new(key.span(), folded.into()), value).is_some() {
            return Err(Fault { span: key.span(), message });
        }
    }
    Ok(())
}

fn fold_keys_within(value: &mut DeValue<'_>) -> Result<(), Fault> {
    match value {
        DeValue::Table(table) => fold_keys(table),
        DeValue::Array(items) => items.iter_mut().try_for_each(|it| fold_keys_within(it.get_mut())),
        // Treat a date or a time as a string, so that it may be written with or without quotes.
        DeValue::Datetime(time) => {
            *value = DeValue::String(time.to_string().into());
            Ok(())
        }
        _ => Ok(()),
    }
}
