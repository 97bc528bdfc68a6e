//! The linker script that gathers the code which the reflex never runs into one section.
//!
//! The agent locks the rest of its code in memory when it starts. Code that is missing from this list
//! only costs memory, so list nothing that the reflex might call.

/// Crates and modules whose functions are read from disk when they are first used.
const ON_DEMAND: &str = "
    levee::cli levee::serve levee::platform::containers levee::platform::kubernetes levee::platform::yarn
    levee::record::flight::replay levee::record::flight::page levee::record::html
    levee_policies::capacity::trace levee_policies::capacity::backtest
    toml toml_parser toml_datetime winnow serde_path_to_error clap_builder clap_lex
    serde serde_core serde_json serde_saphyr granit_parser annotate_snippets csv csv_core
    jsonpath_rust pest regex regex_automata regex_syntax aho_corasick jiff jiff_core
    kube_client kube_core kube_runtime k8s_openapi tower tower_http futures_util tokio
    hyper hyper_util hyper_rustls http rustls rustls_pki_types tokio_rustls webpki ring
    ratatui_core ratatui_widgets crossterm comfy_table plotters plotters_svg rusqlite
    aya::bpf aya::programs aya_obj aya_log object gimli addr2line rustc_demangle miniz_oxide
    tracing_subscriber prometheus_client
";
/// Modules that stay locked even where [`ON_DEMAND`] matches them. The reflex calls the platforms' modules
/// to find the cgroups that an eviction kills. `core::ptr` holds destructors, which the compiler shares
/// between unrelated types.
const ALWAYS_LOCKED: &str =
    "levee::platform::kubernetes::layout levee::platform::yarn::survey core::ptr";
/// The libraries in C that are read on demand, by the names of their object files.
const ON_DEMAND_IN_C: [&str; 2] = ["*sqlite3*", "*libring*"];

pub fn linker_script() -> String {
    let of_c = |kind| ON_DEMAND_IN_C.map(|files| format!("{files}({kind} {kind}.*)")).join("\n");
    let (locked, code) = (functions_of(ALWAYS_LOCKED), functions_of(ON_DEMAND));
    let (c_code, c_constants) = (of_c(".text"), of_c(".rodata"));
    // A function goes into the first section that matches it.
    format!(
        "SECTIONS {{
            .text_for_reflex : {{ {locked} }}
            .text_on_demand : {{ {code} {c_code} }}
        }} INSERT AFTER .text;
        SECTIONS {{
            .rodata_on_demand : {{ *(.rodata_on_demand) {c_constants} }}
        }} INSERT AFTER .rodata;
        "
    )
}

/// Returns patterns for the functions of these crates and modules, and for any other function whose
/// name mentions one of their types or traits, as `<Type as Trait>::method` does.
fn functions_of(paths: &str) -> String {
    String::from_iter(paths.split_whitespace().map(|path| {
        let mangled = String::from_iter(path.split("::").map(|it| format!("{}{it}", it.len())));
        let mentioned = path.replace("::", "..");
        format!("*(.text._ZN{mangled}[0-9]* .text._ZN*${mentioned}..*)\n")
    }))
}
