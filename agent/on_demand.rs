//! The linker script that gathers the code which the reflex never runs into one section.
//!
//! The agent locks the rest of its code in memory when it starts. Code that is missing from these lists
//! only costs memory, so list nothing that the reflex might call.

/// Crates and modules that an agent on a plain host uses seldom or never, once it has started.
const SELDOM_USED: &str = "
    levee::cli levee::platform::containers levee::platform::kubernetes levee::platform::yarn
    levee::record::flight::replay levee::record::flight::page levee::record::html levee::record::notify
    levee::observe::probes::attach levee::observe::probes::facts levee::serve::users
    levee_policies::capacity::trace levee_policies::capacity::backtest
    toml toml_parser toml_datetime winnow serde_path_to_error clap_builder clap_lex
    serde_saphyr granit_parser annotate_snippets csv csv_core
    jsonpath_rust pest regex regex_automata regex_syntax aho_corasick
    kube_client kube_core kube_runtime k8s_openapi tower tower_http futures_util
    hyper::client hyper_util::client hyper_rustls rustls rustls_pki_types tokio_rustls webpki ring
    ratatui_core ratatui_widgets kasuari crossterm comfy_table plotters plotters_svg rusqlite
    unicode_segmentation unicode_width tokio::process jiff::tz jiff_core::tz
    aya::bpf aya::programs aya_obj aya_log object gimli addr2line rustc_demangle miniz_oxide
    serde_json::value serde_json::de serde_json::lexical serde_core::de serde::private::de
";
/// Those that it uses all the time, though not in the reflex. They are kept together, because the kernel
/// maps 64 KiB around each page that is used.
const OFTEN_USED: &str = "
    levee::serve serde serde_core serde_json jiff jiff_core tokio hyper hyper_util http
    tracing_subscriber prometheus_client
";
/// Modules that stay locked even where those lists match them. `levee::cli::run` holds the control loop.
/// The reflex calls the platforms' modules to find the cgroups that an eviction kills. `core::ptr` holds
/// destructors, which the compiler shares between unrelated types.
const ALWAYS_LOCKED: &str =
    "levee::cli::run levee::platform::kubernetes::layout levee::platform::yarn::survey core::ptr";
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
    // A function goes into the first section that matches it.
    format!(
        "SECTIONS {{
            .text_for_reflex : {{ {locked} }}
            .text_on_demand : {{ {c_code} {seldom} {often} }}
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
        let mangled = String::from_iter(path.split("::").map(|it| format!("{}{it}", it.len())));
        let mentioned = path.replace("::", "..");
        format!("*({kind}._ZN{mangled}[0-9]* {kind}._ZN*${mentioned}..*)\n")
    }))
}
