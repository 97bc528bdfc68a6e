//! Calling Hadoop's web servers: TLS, simple and Kerberos authentication, and bounded replies.
//!
//! No redirect is followed, so credentials and writes go only to addresses that the operator gave.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, COOKIE, HeaderName, LOCATION, SET_COOKIE, WWW_AUTHENTICATE,
};
use hyper::{Method, Request, Response, StatusCode, Uri};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use crate::model::config::yarn::{Endpoint, Settings};
use crate::sys::gssapi;
use crate::sys::https::{self, Authorities};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_QUOTED: usize = 200;

/// The addresses and credentials for the Hadoop daemons. They are stored in the checkpoint, so that
/// `levee uninstall` needs no configuration file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub resource_managers: Vec<Endpoint>,
    pub node_manager: Endpoint,
    user: String,
    keytab: Option<PathBuf>,
    ca_file: Option<PathBuf>,
}

impl From<&Settings> for Access {
    fn from(settings: &Settings) -> Self {
        let Settings { resource_managers, node_manager, user, keytab, ca_file, .. } =
            settings.clone();
        Self { resource_managers, node_manager, user, keytab, ca_file }
    }
}

#[derive(Debug)]
pub enum Failure {
    /// The daemon itself has answered that the object does not exist.
    Absent(String),
    Denied(String),
    Other(String),
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Absent(why) | Self::Denied(why) | Self::Other(why)) = self;
        f.write_str(why)
    }
}

impl std::error::Error for Failure {}

pub struct Call {
    pub method: Method,
    pub path: String,
    pub body: Option<Value>,
}

impl Call {
    pub fn get(path: impl Into<String>) -> Self {
        Self { method: Method::GET, path: path.into(), body: None }
    }
}

pub struct Http {
    pub access: Access,
    client: https::Client,
    /// The authentication cookie that each server gave in return for a Kerberos token.
    cookies: watch::Sender<HashMap<Endpoint, String>>,
    /// Allows one token request at a time, so that a KDC that hangs blocks only one thread.
    kerberos: Arc<Semaphore>,
}

impl Http {
    pub fn new(access: Access) -> Result<Self> {
        let uses_tls =
            access.resource_managers.iter().chain([&access.node_manager]).any(Endpoint::is_tls);
        let client = match &access.ca_file {
            Some(file) => https::client(Authorities::File(file))?,
            None if uses_tls => https::client(Authorities::System).context("set yarn.ca_file")?,
            None => https::client(Authorities::None)?,
        };
        Ok(Self { access, client, cookies: Default::default(), kerberos: Semaphore::new(1).into() })
    }

    /// Makes a request. It succeeds only if the reply is a JSON object, since a standby
    /// ResourceManager answers 200 with plain text.
    pub async fn call(&self, server: &Endpoint, call: &Call) -> Result<Value, Failure> {
        let reply = tokio::time::timeout(DEADLINE, self.exchange(server, call)).await;
        let reply = reply.unwrap_or_else(|_| Err(anyhow!("no answer in {DEADLINE:?}")));
        let reply = reply.map_err(|error| Failure::Other(format!("{server}: {error:#}")))?;
        let (status, json) =
            (reply.status(), serde_json::from_slice(reply.body()).unwrap_or(Value::Null));
        let exception = json.get("RemoteException");
        if status.is_success() && json.is_object() && exception.is_none() {
            return Ok(json);
        }
        let place = reply.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        let detail = match exception.unwrap_or(&json)["message"].as_str().or(place) {
            Some(text) => text.chars().take(MAX_QUOTED).collect(),
            None => "not the JSON that was asked for".to_owned(),
        };
        let why = format!("{server}: {status} ({detail})");
        Err(match status {
            StatusCode::NOT_FOUND if exception.is_some() => Failure::Absent(why),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Failure::Denied(why),
            _ => Failure::Other(why),
        })
    }

    async fn exchange(&self, server: &Endpoint, call: &Call) -> Result<Response<Bytes>> {
        let user: String = form_urlencoded::byte_serialize(self.access.user.as_bytes()).collect();
        let joint = if call.path.contains('?') { '&' } else { '?' };
        let uri: Uri = format!("{server}{}{joint}user.name={user}", call.path).parse()?;
        let cookie = self.cookies.borrow().get(server).cloned();
        let reply = self.send(&uri, call, cookie.map(|it| (COOKIE, it))).await?;
        let values = |reply: &Response<Bytes>, name| -> Vec<String> {
            let all = reply.headers().get_all(name).iter().flat_map(|it| it.to_str());
            all.filter_map(|it| it.split(';').next()).map(Into::into).collect()
        };
        let asks_for_kerberos =
            values(&reply, WWW_AUTHENTICATE).iter().any(|it| it.starts_with("Negotiate"));
        if reply.status() != StatusCode::UNAUTHORIZED || !asks_for_kerberos {
            return Ok(reply);
        }

        let (host, keytab) =
            (uri.host().unwrap_or_default().to_owned(), self.access.keytab.clone());
        let turn = self.kerberos.clone().acquire_owned().await?;
        let token =
            tokio::task::spawn_blocking(move || (gssapi::token(&host, keytab.as_deref()), turn).0);
        let proof = format!("Negotiate {}", BASE64_STANDARD.encode(token.await??));
        let reply = self.send(&uri, call, Some((AUTHORIZATION, proof))).await?;
        let cookie =
            values(&reply, SET_COOKIE).into_iter().rfind(|it| it.starts_with("hadoop.auth="));
        self.cookies.send_modify(|all| all.extend(cookie.map(|it| (server.clone(), it))));
        Ok(reply)
    }

    async fn send(
        &self,
        uri: &Uri,
        call: &Call,
        proof: Option<(HeaderName, String)>,
    ) -> Result<Response<Bytes>> {
        let mut request = (Request::builder().method(&call.method).uri(uri))
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/json")
            // Servers with Hadoop's CSRF filter require this header.
            .header("X-XSRF-Header", "levee");
        if let Some((name, value)) = proof {
            request = request.header(name, value);
        }
        let body = call.body.as_ref().map(Value::to_string).unwrap_or_default();
        let (head, body) = self.client.request(request.body(body.into())?).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
        Ok(Response::from_parts(
            head,
            body.map_err(|error| anyhow!("reading the reply: {error}"))?.to_bytes(),
        ))
    }
}
