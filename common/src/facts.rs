//! Offsets and constants that differ between kernels.
//!
//! Rust emits no CO-RE relocations, so the agent looks each fact up in the running kernel's BTF
//! and hands the probes a read-only table, which the verifier treats as constants.

/// Where in the kernel's BTF a fact is found.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The byte offset of a member of a struct. Dots lead into embedded structs.
    Offset(&'static str, &'static str),
    /// The value of a member of an enum.
    Value(&'static str, &'static str),
    /// 1 if the first argument of this tracepoint is a pointer, otherwise 0.
    TakesPointer(&'static str),
}

macro_rules! facts {
    ($($name:ident = $source:expr,)*) => {
        /// An index into the table of facts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fact { $($name,)* }

        impl Fact {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn source(self) -> Source {
                use Source::*;
                match self { $(Self::$name => $source,)* }
            }
        }
    };
}

facts! {
    TaskCgroups = Offset("task_struct", "cgroups"),
    CssSetCgroup = Offset("css_set", "dfl_cgrp"),
    CgroupNode = Offset("cgroup", "kn"),
    CgroupParentCss = Offset("cgroup", "self.parent"),
    CssCgroup = Offset("cgroup_subsys_state", "cgroup"),
    NodeId = Offset("kernfs_node", "id"),

    TaskFlags = Offset("task_struct", "flags"),
    TaskProcess = Offset("task_struct", "tgid"),
    TaskLeader = Offset("task_struct", "group_leader"),
    TaskStarted = Offset("task_struct", "start_boottime"),
    TaskParent = Offset("task_struct", "real_parent"),
    TaskSignals = Offset("task_struct", "signal"),
    SignalsOomScore = Offset("signal_struct", "oom_score_adj"),

    TypedTaskHelper = Value("bpf_func_id", "BPF_FUNC_get_current_task_btf"),
    CssSetSubsystems = Offset("css_set", "subsys"),
    MemorySubsystem = Value("cgroup_subsys_id", "memory_cgrp_id"),
    MemcgCss = Offset("mem_cgroup", "css"),
    MemcgCounter = Offset("mem_cgroup", "memory"),
    CounterUsage = Offset("page_counter", "usage"),
    CounterMax = Offset("page_counter", "max"),
    CounterParent = Offset("page_counter", "parent"),
    StatActiveAnon = Value("node_stat_item", "NR_ACTIVE_ANON"),
    StatInactiveAnon = Value("node_stat_item", "NR_INACTIVE_ANON"),
    StatUnevictable = Value("node_stat_item", "NR_UNEVICTABLE"),
    StatSlab = Value("node_stat_item", "NR_SLAB_UNRECLAIMABLE_B"),
    NumaNodeStats = Offset("pglist_data", "vm_stat"),

    TaskQueued = Offset("task_struct", "sched_info.last_queued"),
    TaskAllowedCpus = Offset("task_struct", "nr_cpus_allowed"),
    TaskCfsQueue = Offset("task_struct", "se.cfs_rq"),
    CfsRunQueue = Offset("cfs_rq", "rq"),
    RunQueueClock = Offset("rq", "clock"),

    RequestBio = Offset("request", "bio"),
    RequestFlags = Offset("request", "cmd_flags"),
    RequestRemaining = Offset("request", "__data_len"),
    RequestStarted = Offset("request", "start_time_ns"),
    RequestQueue = Offset("request", "q"),
    // Kernels have one of these two, or both.
    RequestDisk = Offset("request", "rq_disk"),
    QueueDisk = Offset("request_queue", "disk"),
    DiskMajor = Offset("gendisk", "major"),
    DiskMinor = Offset("gendisk", "first_minor"),
    BioGroup = Offset("bio", "bi_blkg"),
    GroupBlkcg = Offset("blkcg_gq", "blkcg"),
    BlkcgCgroup = Offset("blkcg", "css.cgroup"),

    OomMemcg = Offset("oom_control", "memcg"),
    OomOrder = Offset("oom_control", "order"),
    OomChosen = Offset("oom_control", "chosen"),
    OomConstraint = Offset("oom_control", "constraint"),
    VictimIsTask = TakesPointer("mark_victim"),
}

impl Fact {
    pub const COUNT: usize = Self::ALL.len();
    /// The value in the table for a fact that this kernel lacks.
    pub const MISSING: u32 = u32::MAX;
}
