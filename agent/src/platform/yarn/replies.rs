//! Reading Hadoop's JSON, in which a list or a number has several spellings.

use std::fmt::{self, Display};

use levee_policies::capacity::Resources;
use levee_policies::units::{Bytes, Millicores};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::http::Failure;

/// The size of a node or a container, in YARN's own units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub memory_mb: u32,
    pub vcores: u32,
}

impl Size {
    pub fn read(object: &Value, memory: &str, vcores: &str) -> Result<Self, Failure> {
        Ok(Self { memory_mb: number(object, memory)?, vcores: number(object, vcores)? })
    }

    /// Converts resources to YARN's units, rounding down.
    pub fn of(resources: Resources) -> Self {
        let fit = |number: u64| number.min(i32::MAX as u64) as u32;
        Self {
            memory_mb: fit(resources.memory_bytes.0 >> 20),
            vcores: fit(resources.cpu_millicores.0 / 1000),
        }
    }

    pub fn resources(self) -> Resources {
        Resources {
            cpu_millicores: Millicores(u64::from(self.vcores) * 1000),
            memory_bytes: Bytes::mib(self.memory_mb.into()),
        }
    }

    pub fn at_most(self, most: Self) -> Self {
        Self { memory_mb: self.memory_mb.min(most.memory_mb), vcores: self.vcores.min(most.vcores) }
    }

    pub fn at_least(self, least: Self) -> Self {
        Self {
            memory_mb: self.memory_mb.max(least.memory_mb),
            vcores: self.vcores.max(least.vcores),
        }
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MB and {} vcores", self.memory_mb, self.vcores)
    }
}

pub fn lacks(key: &str) -> Failure {
    Failure::Other(format!("the reply has no valid `{key}`"))
}

pub fn number<T: TryFrom<i64>>(object: &Value, key: &str) -> Result<T, Failure> {
    let number = object[key].as_i64().or_else(|| object[key].as_str()?.trim().parse().ok());
    number.and_then(|it| it.try_into().ok()).ok_or_else(|| lacks(key))
}

/// Reads a text field. Hadoop may write a name that looks like a number as a JSON number.
pub fn text(object: &Value, key: &str) -> Result<String, Failure> {
    match &object[key] {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(lacks(key)),
    }
}

/// Reads a list. An empty list may be missing, null, `""` or `{}`, and a list of one item may be
/// just that item.
pub fn list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Object(item) if !item.is_empty() => std::slice::from_ref(value),
        _ => &[],
    }
}
