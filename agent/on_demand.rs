//! The linker script that gathers the code which the reflex never runs into one section.
//!
//! The agent locks the rest of its code in memory when it starts. Code that is missing from this list
//! only costs memory, so list nothing that the reflex might call.

/// Crates and modules whose functions are read from disk when they are first used.
const ON_DEMAND: &str = "
    levee::cli levee::serve levee::platform::containers
    levee::record::flight::replay
    toml toml_parser toml_datetime winnow serde_path_to_error clap_builder clap_lex
    serde serde_core serde_json serde_saphyr granit_parser annotate_snippets csv csv_core
    jsonpath_rust pest regex regex_automata regex_syntax aho_corasick jiff jiff_core
    kube_client kube_core kube_runtime k8s_openapi tower tower_http futures_util tokio
    hyper hyper_util hyper_rustls http rustls rustls_pki_types tokio_rustls webpki ring
    ratatui_core ratatui_widgets crossterm comfy_table plotters plotters_svg rusqlite
    aya_obj aya_log object gimli addr2line rustc_demangle miniz_oxide
    tracing_subscriber prometheus_client
";
/// The same for libraries in C, by the names of their object files.
const ON_DEMAND_IN_C: [&str; 2] = ["*sqlite3*", "*libring*"];

pub fn linker_script() -> String {
    let of_rust = ON_DEMAND.split_whitespace().map(|path| {
        let mangled = String::from_iter(path.split("::").map(|it| format!("{}{it}", it.len())));
        // The second pattern is for the methods of traits, whose names begin with `<Type as`.
        let as_type = path.replace("::", "..");
        format!("*(.text._ZN{mangled}[0-9]* .text._ZN*_$LT${as_type}..*$u20$as$u20$*)")
    });
    let of_c = ON_DEMAND_IN_C.map(|files| format!("{files}(.text .text.*)"));
    let patterns = Vec::from_iter(of_rust.chain(of_c)).join("\n");
    format!("SECTIONS {{ .text_on_demand : {{\n{patterns}\n}} }} INSERT AFTER .text;\n")
}
