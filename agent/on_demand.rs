//! The linker script that gathers the code which the reflex never runs into one section.
//!
//! The agent locks the rest of its code in memory when it starts. Code that is missing from these lists
//! only costs memory, so list nothing that the reflex might call.

/// Crates and modules that an agent on a plain host uses seldom or never, once it has started.
const SELDOM_USED: &str = "
    levee::cli levee::platform::containers levee::platform::kubernetes levee::platform::yarn
    levee::record::flight::files levee::record::flight::replay levee::record::flight::page
    levee::record::account levee::record::html levee::record::notify levee::model::config::file
    levee::observe::probes::attach levee::observe::probes::facts levee::serve::users
    levee_policies::capacity::trace levee_policies::capacity::backtest
    toml toml_parser toml_datetime winnow serde_path_to_error clap_builder clap_lex
    serde_saphyr granit_parser annotate_snippets csv csv_core
    jsonpath_rust pest regex regex_automata regex_syntax aho_corasick
    kube_client kube_core kube_runtime k8s_openapi tower tower_http futures_util
    hyper::client hyper_util::client hyper_rustls rustls rustls_pki_types tokio_rustls webpki ring
    ratatui_core ratatui_widgets kasuari crossterm comfy_table plotters plotters_svg rusqlite
    unicode_segmentation unicode_width tokio::process jiff::tz jiff_core::tz
    aya::bpf aya::programs aya_obj aya_log object
    serde_json::value serde_json::de serde_json::lexical serde_core::de serde::private::de
";
/// Crates and modules that the agent uses all the time, though not in the reflex. The kernel maps 64 KiB
/// around each page that is used, so these are kept apart from the seldom used code.
const OFTEN_USED: &str = "
    levee::serve serde serde_core serde_json jiff jiff_core tokio hyper hyper_util http
    tracing_subscriber prometheus_client
";
/// Modules that stay locked even if `SELDOM_USED` or `OFTEN_USED` matches them:
/// - `levee::cli::run` contains the control loop.
/// - The reflex calls the two platform modules to find the cgroups that an eviction kills.
/// - `core::ptr` contains destructors. The compiler merges identical ones, so the reflex may call a
///   destructor that is named after a type which it never uses.
const ALWAYS_LOCKED: &str =
    "levee::cli::run levee::platform::kubernetes::layout levee::platform::yarn::survey core::ptr";
/// The parts of the standard library that print a backtrace after a panic.
const BACKTRACES: &str = "std::backtrace_rs gimli addr2line rustc_demangle miniz_oxide";
/// The libraries in C that are read on demand, by the names of their object files.
const ON_DEMAND_IN_C: [&str; 2] = ["*sqlite3*", "*libring*"];

pub fn linker_script() -> String {
    let of_c = |kind| ON_DEMAND_IN_C.map(|files| format!("{files}({kind} {kind}.*)")).join("\n");
    let [locked, seldom, often] =
        [ALWAYS_LOCKED, SELDOM_USED, OFTEN_USED].map(|paths| sections_of(".text", paths));
    // These are the functions' jump tables, and their modules' statics.
    let [locked_tables, seldom_tables] =
        [ALWAYS_LOCKED, SELDOM_USED].map(|paths| sections_of(".rodata", paths));
    let (c_code, c_constants) = (of_c(".text"), of_c(".rodata"));
    let backtraces = precompiled_code_of(BACKTRACES);
    // A function goes into the first section that matches it.
    format!(
        "SECTIONS {{
            .text_for_reflex : {{ {locked} }}
            .text_on_demand : {{ {c_code} {backtraces} {seldom} {often} }}
        }} INSERT AFTER .text;
        SECTIONS {{
            .rodata_for_reflex : {{ {locked_tables} }}
            .rodata_on_demand : {{ *(.rodata_on_demand) {c_constants} {seldom_tables} }}
        }} INSERT AFTER .rodata;
        "
    )
}

/// Returns patterns for one `kind` of section of the functions of these crates and modules, and of any
/// other function whose name mentions one of their types or traits, as `<Type as Trait>::method` does.
fn sections_of(kind: &str, paths: &str) -> String {
    String::from_iter(paths.split_whitespace().map(|path| {
        let (mangled, mentioned) = (mangle(path), path.replace("::", ".."));
        format!("*({kind}._ZN{mangled}[0-9]* {kind}._ZN*${mentioned}..*)\n")
    }))
}

/// Returns patterns for the functions of these parts of the standard library, which comes compiled with
/// v0 symbol names. Such a name has a prefix of varying length, and then its own crate's hash and path.
/// Only that first crate may match. Any later one is a type argument, and the function may have been merged
/// with one that the reflex calls.
fn precompiled_code_of(paths: &str) -> String {
    const CRATE_HASH: &str = "Cs???????????_";
    // A longer prefix could contain another crate's hash.
    let prefixes = (2..CRATE_HASH.len()).map(|length| "?".repeat(length));
    String::from_iter(prefixes.flat_map(|prefix| {
        let pattern = move |path| format!("*(.text._R{prefix}{CRATE_HASH}{}*)\n", mangle(path));
        paths.split_whitespace().map(pattern)
    }))
}

/// Writes a path as symbol names have it, with each part's length in front of the part.
fn mangle(path: &str) -> String {
    String::from_iter(path.split("::").map(|it| format!("{}{it}", it.len())))
}
