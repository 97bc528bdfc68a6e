//! A container image of one program and its libraries, as an archive that Docker, Podman,
//! containerd and skopeo read.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::shell::{Run, command};

pub struct Image<'a> {
    /// With its registry and its tag.
    pub name: &'a str,
    pub program: &'a Path,
    /// The first is where the program goes.
    pub entrypoint: &'a [&'a str],
    /// Each with its place in the image.
    pub other_files: &'a [(&'a Path, &'a str)],
}

pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl Image<'_> {
    pub fn write(&self, file: &Path) -> Result<()> {
        let mut archive = Builder::new(File::create(file)?);
        let mut blob = |kind: &str, bytes: &[u8]| {
            let hash = format!("{:x}", Sha256::digest(bytes));
            let path = format!("blobs/sha256/{hash}");
            add(&mut archive, &path, bytes)?;
            let kind = format!("application/vnd.oci.image.{kind}");
            anyhow::Ok((
                json!({"mediaType": kind, "digest": format!("sha256:{hash}"), "size": bytes.len()}),
                path,
            ))
        };
        let text = |value: Value| value.to_string().into_bytes();

        let (layer, layer_path) = blob("layer.v1.tar", &self.layer()?)?;
        let config = json!({
            "architecture": architecture(), "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let (config, config_path) = blob("config.v1+json", &text(config))?;
        let manifest = json!({
            "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config, "layers": [layer],
        });
        let (mut manifest, _) = blob("manifest.v1+json", &text(manifest))?;
        manifest["annotations"] = json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});

        let for_docker =
            json!([{"Config": config_path, "RepoTags": [self.name], "Layers": [layer_path]}]);
        add(
            &mut archive,
            "index.json",
            &text(json!({"schemaVersion": 2, "manifests": [manifest]})),
        )?;
        add(&mut archive, "manifest.json", &text(for_docker))?;
        add(&mut archive, "oci-layout", &text(json!({"imageLayoutVersion": "1.0.0"})))?;
        Ok(archive.finish()?)
    }

    /// The libraries are this machine's, at the paths where its loader looks.
    fn layer(&self) -> Result<Vec<u8>> {
        let linked = command("ldd").arg(self.program).read()?;
        let libraries = linked.split_whitespace().filter(|word| word.starts_with('/'));
        let mut files: Vec<_> = libraries.map(|path| (Path::new(path), path)).collect();
        files.extend([(self.program, self.entrypoint[0])].iter().chain(self.other_files));

        let mut layer = Builder::new(Vec::new());
        for (source, place) in files {
            add(&mut layer, place.trim_start_matches('/'), &fs::read(source)?)?;
        }
        Ok(layer.into_inner()?)
    }
}

/// With no owner or time, so that the same files make the same image.
fn add(archive: &mut Builder<impl Write>, path: &str, bytes: &[u8]) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_size(bytes.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    Ok(archive.append_data(&mut header, path, bytes)?)
}
