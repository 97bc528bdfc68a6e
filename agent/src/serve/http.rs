//! The HTTP server, which serves `/metrics`, `/healthz`, `/readyz` and `/attributes`.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use super::socket::Command;
use super::{ACCEPT_PAUSE, ControlHandle, metrics};
use crate::model::status::Status;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Each connection serves one request, within this time.
const DEADLINE: Duration = Duration::from_secs(10);
const PAGE_LIFETIME: Duration = Duration::from_secs(1);

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address} (--listen chooses another address)"))
}

pub async fn serve(listener: TcpListener, control: ControlHandle) {
    let (mut clients, page) = (VecDeque::<JoinHandle<_>>::new(), Arc::<Page>::default());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // Drop the oldest connection, so that idle clients cannot keep a liveness probe out.
        clients.retain(|client| !client.is_finished());
        if clients.len() >= MAX_CONNECTIONS {
            clients.pop_front().inspect(|oldest| oldest.abort());
        }
        let (control, page) = (control.clone(), page.clone());
        let service = service_fn(move |request| respond(request, control.clone(), page.clone()));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        clients.push_back(tokio::spawn(timeout(DEADLINE, connection)));
        // Let this connection and the control loop run before the next connection is accepted.
        yield_now().await;
    }
}

/// The metrics, rendered once for each status however often they are scraped. They take hundreds of
/// kilobytes, so they are kept only for `PAGE_LIFETIME`.
#[derive(Default)]
struct Page(Mutex<(Weak<Status>, Bytes)>);

impl Page {
    fn of(self: &Arc<Self>, status: Arc<Status>) -> Result<Bytes, fmt::Error> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.0.as_ptr() != Arc::as_ptr(&status) {
            *kept = (Arc::downgrade(&status), metrics::render(status)?.into());
            let page = self.clone();
            tokio::spawn(async move {
                sleep(PAGE_LIFETIME).await;
                *page.0.lock().unwrap_or_else(PoisonError::into_inner) = Default::default();
            });
        }
        Ok(kept.1.clone())
    }
}

async fn respond(
    request: Request<Incoming>,
    control: ControlHandle,
    page: Arc<Page>,
) -> Result<Response<Full<Bytes>>> {
    let (method, path) = (request.method(), request.uri().path());
    let status =
        if path == "/metrics" { control.after(Command::Status).await? } else { control.last() };
    let (code, kind, body) = match (path, &status.not_ready) {
        _ if ![Method::GET, Method::HEAD].contains(method) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into())
        }
        ("/metrics", _) => match page.of(status.clone()) {
            Ok(text) => (StatusCode::OK, OPEN_METRICS, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n").into()),
        },
        ("/attributes", _) => {
            (StatusCode::OK, "application/json", json!(status.labels()).to_string().into())
        }
        ("/healthz", _) | ("/readyz", None) => (StatusCode::OK, TEXT, "ok\n".into()),
        ("/readyz", Some(reason)) => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reason}\n").into())
        }
        _ => {
            (StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz, /readyz or /attributes\n".into())
        }
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}
