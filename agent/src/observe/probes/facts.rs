//! Looking up, in the running kernel, what the probes need to know about it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result};
use levee_common::{Fact, Source};
use libbpf_rs::btf::types::{Composite, Enum, FuncProto, MemberAttr, Struct, Typedef};
use libbpf_rs::btf::{Btf, BtfKind, BtfType, ReferencesType};

use crate::cgroup::numa::NumaNodes;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// The table for the probes, indexed by [`Fact`].
pub struct Facts(pub [u32; Fact::COUNT]);

impl Facts {
    pub fn of_this_kernel() -> Result<Self> {
        let missing = || {
            format!(
                "the kernel's BTF ({KERNEL_BTF}) cannot be read: use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF=y, and in a container mount /sys/kernel/btf"
            )
        };
        File::open(KERNEL_BTF).with_context(missing)?;
        libbpf_rs::set_print(None);
        let btf = Btf::from_path(KERNEL_BTF).with_context(missing)?;
        // A lookup by name finds functions and typedefs too, so the structs are indexed separately.
        let mut structs = HashMap::new();
        for kind in btf.type_by_kind::<Struct<'_>>() {
            structs.entry(kind.name().unwrap_or_default()).or_insert(*kind);
        }
        let enums: Vec<_> = btf.type_by_kind().collect();
        let mut table = [Fact::MISSING; Fact::COUNT];
        for (slot, fact) in table.iter_mut().zip(Fact::ALL) {
            *slot = look_up(&btf, &structs, &enums, fact.source()).unwrap_or(Fact::MISSING);
        }
        Ok(Self(table))
    }

    pub fn has(&self, fact: Fact) -> bool {
        self.0[fact as usize] != Fact::MISSING
    }
}

fn look_up<'a>(
    btf: &'a Btf<'a>,
    structs: &HashMap<&OsStr, BtfType<'a>>,
    enums: &[Enum<'a>],
    source: Source,
) -> Option<u32> {
    match source {
        Source::Offset(name, path) => {
            let (mut within, mut bits) = (*structs.get(OsStr::new(name))?, 0);
            for part in path.split('.') {
                let (offset, inner) = member(btf, within, part)?;
                (within, bits) = (inner, bits + offset);
            }
            Some(bits / 8)
        }
        Source::Value(name, wanted) => {
            let values = enums.iter().find(|it| is_named(it.name(), name))?;
            values.iter().find(|value| is_named(value.name, wanted))?.value.try_into().ok()
        }
        Source::TakesPointer(tracepoint) => {
            let typedef: Typedef<'_> = btf.type_by_name(&format!("btf_trace_{tracepoint}"))?;
            let function = FuncProto::try_from(typedef.referenced_type().next_type()?).ok()?;
            // Parameter 0 is the tracepoint's own data, so its first argument is parameter 1.
            let first: BtfType<'_> = btf.type_by_id(function.get(1)?.ty)?;
            Some((first.skip_mods_and_typedefs().kind() == BtfKind::Ptr).into())
        }
    }
}

/// A member's offset in bits, and its type. It may lie in an anonymous struct or union.
fn member<'a>(btf: &'a Btf<'a>, within: BtfType<'a>, name: &str) -> Option<(u32, BtfType<'a>)> {
    Composite::try_from(within.skip_mods_and_typedefs()).ok()?.iter().find_map(|field| {
        let MemberAttr::Normal { offset } = field.attr else { return None };
        let kind = btf.type_by_id(field.ty)?;
        if field.name.is_none_or(OsStr::is_empty) {
            member(btf, kind, name).map(|(inner, kind)| (offset + inner, kind))
        } else {
            is_named(field.name, name).then_some((offset, kind))
        }
    })
}

fn is_named(name: Option<&OsStr>, wanted: &str) -> bool {
    name.is_some_and(|name| name == wanted)
}

/// The addresses of the kernel's page counters. Each is `None` if the kernel hides it.
#[derive(Clone, Copy, Default)]
pub struct Symbols {
    /// The address of `vm_node_stat`, the counters for the whole host.
    pub node_stats: Option<u64>,
    /// The address of `node_data`, the table of NUMA nodes, each of which has its own counters. It
    /// is looked up only on a host with several nodes.
    pub numa_nodes: Option<u64>,
}

pub fn symbols() -> Symbols {
    let (mut found, wants_numa) = (Symbols::default(), NumaNodes::of_this_host().is_some());
    let lines =
        File::open("/proc/kallsyms").into_iter().flat_map(|file| BufReader::new(file).lines());
    for line in lines.map_while(Result::ok) {
        let address =
            || u64::from_str_radix(line.split(' ').next()?, 16).ok().filter(|it| *it != 0);
        if line.ends_with(" vm_node_stat") {
            found.node_stats = address();
        } else if wants_numa && line.ends_with(" node_data") {
            found.numa_nodes = address();
        }
        if found.node_stats.is_some() && found.numa_nodes.is_some() == wants_numa {
            break;
        }
    }
    found
}
