//! A client for HTTP and HTTPS. It follows no redirect, and keeps no idle connection.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

pub type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// Which certificate authorities a client trusts.
pub enum Authorities<'a> {
    /// For a client that makes no TLS connection.
    None,
    System,
    File(&'a Path),
}

pub fn client(authorities: Authorities<'_>) -> Result<Client> {
    #[expect(deprecated, reason = "the Kubernetes client brings ring, and one provider will do")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let tls = match authorities {
        Authorities::None => tls.with_root_certificates(roots),
        Authorities::System => tls.with_native_roots()?,
        Authorities::File(file) => {
            let unreadable = || format!("cannot read the certificates in {}", file.display());
            for certificate in CertificateDer::pem_file_iter(file).with_context(unreadable)? {
                roots.add(certificate.with_context(unreadable)?).with_context(unreadable)?;
            }
            ensure!(!roots.is_empty(), "{} holds no certificate in PEM", file.display());
            tls.with_root_certificates(roots)
        }
    };
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    // Thousands of nodes must not each keep a connection to one server.
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    Ok(builder.pool_max_idle_per_host(0).build(connector.https_or_http().enable_http1().build()))
}
