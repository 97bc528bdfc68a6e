//! Writing series whose values are known already.

use std::fmt;

use levee_policies::units::Bytes;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter};

pub type Labels = Vec<(&'static str, String)>;

/// A value. Whole numbers are written without a decimal point.
#[derive(Clone, Copy)]
pub enum Value {
    Whole(i64),
    Real(f64),
}

impl Value {
    fn encode(self, kind: MetricType, mut to: MetricEncoder<'_>) -> fmt::Result {
        match (kind, self) {
            (Counter, Self::Whole(it)) => {
                to.encode_counter::<NoLabelSet, _, u64>(&it.unsigned_abs(), None)
            }
            (Counter, Self::Real(it)) => to.encode_counter::<NoLabelSet, _, u64>(&it, None),
            (_, Self::Whole(it)) => to.encode_gauge(&it),
            (_, Self::Real(it)) => to.encode_gauge(&it),
        }
    }
}

pub fn whole(count: impl TryInto<i64>) -> Value {
    Value::Whole(count.try_into().unwrap_or(i64::MAX))
}

pub fn bytes(amount: Bytes) -> Value {
    whole(amount.0)
}

pub struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub fn family(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, Value)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in series {
            value.encode(kind, family.encode_family(&labels)?)?;
        }
        Ok(())
    }

    pub fn single(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        value: Value,
    ) -> fmt::Result {
        value.encode(kind, self.0.encode_descriptor(name, help, None, kind)?)
    }
}
