//! `levee attributes`. A NodeManager runs it as its own user, so it asks over HTTP.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result};
use clap::Args;

use super::block_on;
use crate::model::config::yarn::{Endpoint, Settings};
use crate::model::config::{Config, Listen};
use crate::platform::yarn::http::{Call, Http};

#[derive(Args)]
pub struct Arguments {
    /// The agent's HTTP address [default: as configured, or 127.0.0.1:9631]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { listen, json }: Arguments, out: &mut impl Write) -> Result<()> {
    let Listen(address) = listen.unwrap_or_else(|| Config::find(None).unwrap_or_default().listen);
    let agent: Endpoint = address.to_string().parse().map_err(anyhow::Error::msg)?;
    let http = Http::new((&Settings::default()).into())?;
    let reply = block_on(async {
        http.call(&agent, &Call::get("/attributes")).await.context("no agent answers")
    })?;
    if json {
        return Ok(writeln!(out, "{reply}")?);
    }
    let attributes: BTreeMap<String, String> = serde_json::from_value(reply)?;
    Ok(attributes
        .iter()
        .try_for_each(|(name, value)| writeln!(out, "NODE_ATTRIBUTE:{name},STRING,{value}"))?)
}
