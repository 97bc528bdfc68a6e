//! Loading the probes, and the agent's side of their maps.

mod attach;
mod counters;
mod facts;
mod marks;
mod networks;
mod tail_watch;

use std::thread;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use levee_common::{
    Allocator, Allowance, Counters, Fact, FreezeRequest, Hold, MAX_WORKLOADS, NODE_LINE,
    StopSignals,
};

use self::attach::{Attacher, Link};
use self::facts::{Facts, Symbols};
use crate::cgroup::Cgroup;
use crate::model::config::{ProbeChoice, ProbeSettings};
use crate::model::status::{Mechanism, Probe, ProbeCost, ProbeState};
use crate::sys::MappedLines;

pub use attach::MissingHelper;
pub use counters::{CounterMaps, Totals};
pub use marks::{Marks, Permits};
pub(crate) use networks::NetworkMap;
pub(crate) use tail_watch::TailWatcher;

/// The compiled probes. They are read only at the start, so they are not locked in memory.
#[expect(unsafe_code, reason = "the linker's section is only data")]
#[unsafe(link_section = ".rodata_on_demand")]
static OBJECT: Aligned<[u8; OBJECT_BYTES.len()]> = Aligned(*OBJECT_BYTES.first_chunk().unwrap());
const OBJECT_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));

#[repr(C, align(32))]
struct Aligned<T>(T);

const LOG_BYTES: u32 = 16 << 10;

pub const SYMBOLS_LOSS: &str = "file readers may be held briefly, and the probe has no last resort";
pub const SYMBOLS_FIX: &str =
    "give Levee CAP_SYSLOG, with kernel.kptr_restrict below 2 and CONFIG_KALLSYMS_ALL";

/// The maps that the reflex owns.
pub struct ReflexMaps {
    pub alarms: RingBuf<MapData>,
    pub lines: MappedLines,
    pub freeze_requests: HashMap<MapData, u64, FreezeRequest>,
    pub holds: HashMap<MapData, u32, Hold>,
    pub stop_signals: HashMap<MapData, u32, StopSignals>,
    pub counters: HashMap<MapData, u64, Counters>,
}

/// The attached probes. Dropping this detaches them. The loader's copy of their code is not kept.
pub struct Loaded {
    _links: Vec<Link>,
    /// The maps that only the probes use. They stay open, so that tools show them as the agent's.
    _other_maps: Vec<Map>,
    pub marks: Marks,
    pub counters: CounterMaps,
}

pub type KernelLog = EbpfLogger<&'static dyn log::Log>;

#[derive(Default)]
pub struct Probes {
    pub states: Vec<ProbeState>,
    pub warnings: Vec<String>,
    /// Whether the memory probe runs but cannot read the kernel's own page counters.
    pub lacks_symbols: bool,
    pub missing_helpers: Vec<MissingHelper>,
    pub loaded: Option<Loaded>,
    pub reflex_maps: Option<ReflexMaps>,
    pub log: Option<KernelLog>,
    /// Whether the memory probe counts the pages that each workload frees.
    pub(crate) counts_frees: bool,
    /// The reflex's handle on the list of workloads that have lately allocated.
    pub(crate) allocators: Option<HashMap<MapData, u64, Allocator>>,
    pub(crate) tail_watcher: Option<TailWatcher>,
    pub(crate) networks: Option<NetworkMap>,
    pub(crate) allowances: Option<Array<MapData, Allowance>>,
}

impl Probes {
    /// Loads whatever this kernel allows. Unless `armed`, no probe can send a signal.
    pub fn load(settings: &ProbeSettings, root: &Cgroup, armed: bool) -> Self {
        let wanted = Probe::ALL.into_iter().any(|probe| probe.choice(settings) != ProbeChoice::Off);
        let loaded =
            if wanted { Self::try_load(settings, root, armed) } else { Err(anyhow!(TURNED_OFF)) };
        loaded.unwrap_or_else(|error| {
            let reason = explain(&error);
            let state = |probe| ProbeState {
                probe,
                mechanism: Mechanism::Files,
                reason: Some(reason.clone()),
            };
            let warning = format!("no probe runs: {reason}. Meanwhile {}", Probe::Memory.loss());
            Self {
                states: Probe::ALL.map(state).into(),
                warnings: vec![warning],
                ..Self::default()
            }
        })
    }

    fn try_load(settings: &ProbeSettings, root: &Cgroup, armed: bool) -> Result<Self> {
        // Listing the kernel's symbols takes as long as all the rest.
        // The host's counters say nothing about a scope.
        let wants_stats = settings.memory != ProbeChoice::Off && !root.is_scoped();
        let symbols = wants_stats.then(|| thread::spawn(facts::symbols));
        let facts = Facts::of_this_kernel()?;
        let btf = Btf::from_sys_fs()?;
        let Symbols { node_stats, numa_nodes } =
            symbols.and_then(|search| search.join().ok()).unwrap_or_default();
        let numa_nodes = numa_nodes.filter(|_| facts.has(Fact::NumaNodeStats));
        let mut ebpf = EbpfLoader::new()
            // The probes have no relocations, so the loader needs no BTF.
            .btf(None)
            .override_global("FACTS", &facts.0, true)
            .override_global("PAGE_SIZE", &procfs::page_size(), true)
            .override_global("NODE_STATS", &node_stats.unwrap_or(0), true)
            .override_global("NUMA_NODES", &numa_nodes.unwrap_or(0), true)
            .override_global("LEGACY", &u32::from(root.is_legacy()), true)
            .override_global("UNMARKED_LINES", &(u32::from(!root.is_scoped()) << NODE_LINE), true)
            .override_global("ARMED", &u32::from(armed), true)
            .override_global("AGENT_PID", &std::process::id(), true)
            .map_max_entries("IO_TWINS", if root.is_legacy() { MAX_WORKLOADS } else { 1 })
            // Diagnostics are rare, and the ring buffer counts twice as resident memory.
            .map_max_entries("AYA_LOGS", LOG_BYTES)
            .load(&OBJECT.0)?;

        let mut probes = Self::default();
        let mut attacher =
            Attacher { ebpf: &mut ebpf, btf: &btf, facts: &facts, root, links: Vec::new() };
        for probe in Probe::ALL {
            let attached = match probe.choice(settings) {
                ProbeChoice::Off => Err(anyhow!(TURNED_OFF)),
                choice => attacher.attach(probe, choice),
            };
            let reason = attached.as_ref().err().map(explain);
            let warn = |reason| format!("no {probe} probe, so {}: {reason}", probe.loss());
            probes.warnings.extend(reason.as_ref().map(warn));
            probes.states.push(ProbeState {
                probe,
                mechanism: attached.unwrap_or(Mechanism::Files),
                reason,
            });
        }
        if probes.runs(Probe::Memory) {
            probes.counts_frees = (probes.states.iter())
                .any(|it| it.probe == Probe::Memory && attacher.attach_uncharge(it.mechanism));
            probes.missing_helpers = attacher.attach_helpers();
            let warn = |it: &MissingHelper| format!("{}: {}", it.loss, it.reason);
            probes.warnings.extend(probes.missing_helpers.iter().map(warn));
        }
        let links = attacher.links;
        probes.lacks_symbols = probes.runs(Probe::Memory) && wants_stats && node_stats.is_none();
        if probes.lacks_symbols {
            let cause = "the address of vm_node_stat is hidden";
            probes.warnings.push(format!("{cause}, so {SYMBOLS_LOSS}: {SYMBOLS_FIX}"));
        }

        probes.log = Some(EbpfLogger::init(&mut ebpf)?);
        let counters = take(&mut ebpf, "COUNTERS")?;
        let allocators = take(&mut ebpf, "ALLOCATORS")?;
        probes.allocators = Some(Map::HashMap(duplicate(data(&allocators)?)?).try_into()?);
        probes.reflex_maps = Some(ReflexMaps {
            alarms: take(&mut ebpf, "ALARMS")?.try_into()?,
            lines: MappedLines::new(data(&take(&mut ebpf, "LINES")?)?.fd())?,
            freeze_requests: take(&mut ebpf, "FREEZE_REQUESTS")?.try_into()?,
            holds: take(&mut ebpf, "HOLDS")?.try_into()?,
            stop_signals: take(&mut ebpf, "STOP_SIGNALS")?.try_into()?,
            counters: Map::HashMap(duplicate(data(&counters)?)?).try_into()?,
        });
        if probes.runs(Probe::Load) {
            probes.tail_watcher = Some(TailWatcher::new(&mut ebpf)?);
        }
        if probes.runs(Probe::Network) {
            probes.networks = Some(NetworkMap::new(take(&mut ebpf, "NETWORKS")?.try_into()?));
            probes.allowances = Some(take(&mut ebpf, "ALLOWANCES")?.try_into()?);
        }
        probes.loaded = Some(Loaded {
            marks: Marks::new(
                take(&mut ebpf, "MARKS")?.try_into()?,
                take(&mut ebpf, "IO_TWINS")?.try_into()?,
            ),
            counters: CounterMaps::new(counters, allocators, &mut ebpf)?,
            _links: links,
            _other_maps: take_all(ebpf),
        });
        Ok(probes)
    }

    /// Returns the cost of each probe that is running.
    pub fn costs(&self) -> Vec<ProbeCost> {
        let running = Probe::ALL.into_iter().filter(|probe| self.runs(*probe));
        running.filter_map(|probe| self.loaded.as_ref()?.counters.cost(probe)).collect()
    }

    pub fn runs(&self, probe: Probe) -> bool {
        self.states.iter().any(|state| state.probe == probe && state.mechanism != Mechanism::Files)
    }
}

const TURNED_OFF: &str = "turned off in the configuration";

fn explain(error: &anyhow::Error) -> String {
    let denied = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    let hint = match denied.last().and_then(std::io::Error::raw_os_error) {
        Some(nix::libc::EPERM) => {
            " (loading probes needs root, or CAP_BPF and CAP_PERFMON, and a kernel that allows it; the network probe also needs CAP_NET_ADMIN)"
        }
        _ => "",
    };
    format!("{error:#}{hint}")
}

fn take(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("the probes have no map {name}"))
}

fn take_all(mut ebpf: Ebpf) -> Vec<Map> {
    let names = Vec::from_iter(ebpf.maps().map(|(name, _)| name.to_owned()));
    names.iter().filter_map(|name| ebpf.take_map(name)).collect()
}

fn data(map: &Map) -> Result<&MapData> {
    match map {
        Map::Array(data) | Map::HashMap(data) => Ok(data),
        _ => Err(anyhow!("unexpected kind of map")),
    }
}

/// Opens a second handle on a map, so that two threads can use it without sharing a lock.
fn duplicate(map: &MapData) -> Result<MapData, MapError> {
    MapData::from_fd(std::os::fd::AsFd::as_fd(map.fd()).try_clone_to_owned()?)
}
