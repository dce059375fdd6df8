//! `hull create`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::*;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::apply::Storing;
use super::client::Client;
use super::input::{Files, read_at_most};
use crate::error::{Context, Result};
use crate::linux::files;
use crate::proto::hull::control::v1 as api;
use crate::standalone::object::merge;
use crate::{ensure, error};

const MAX_DATA: usize = 1 << 20;

#[derive(Args)]
pub struct Create {
    #[command(subcommand)]
    what: Option<What>,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    storing: Storing,
}

#[derive(Subcommand)]
enum What {
    /// Create a namespace
    #[command(visible_alias = "ns")]
    Namespace { name: String },
    /// Create a ConfigMap from files and literal values
    #[command(visible_alias = "cm")]
    Configmap(Data),
    /// Create a Secret
    #[command(subcommand)]
    Secret(Secret),
}

#[derive(Subcommand)]
enum Secret {
    /// From files and literal values
    Generic {
        #[command(flatten)]
        data: Data,
        #[arg(long = "type", default_value = "Opaque")]
        kind: String,
    },
    /// A registry's login, for imagePullSecrets
    DockerRegistry {
        name: String,
        #[arg(long, default_value = "https://index.docker.io/v1/")]
        docker_server: String,
        #[arg(long)]
        docker_username: String,
        #[arg(long)]
        docker_password: String,
        #[arg(long)]
        docker_email: Option<String>,
    },
    /// A certificate and its key
    Tls {
        name: String,
        #[arg(long)]
        cert: PathBuf,
        #[arg(long)]
        key: PathBuf,
    },
}

#[derive(Args)]
struct Data {
    name: String,
    /// A key and its value
    #[arg(long, value_name = "KEY=VALUE")]
    from_literal: Vec<String>,
    /// A file under its own name or another key, or each file of a folder
    #[arg(long, value_name = "[KEY=]PATH", value_delimiter = ',')]
    from_file: Vec<String>,
    /// A file of KEY=VALUE lines
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    from_env_file: Vec<PathBuf>,
}

impl Create {
    pub async fn run(self, client: &Client) -> Result<()> {
        let namespace = self.storing.namespace.given.clone();
        let manifests = match self.what {
            None => self.files.read(namespace)?,
            Some(what) => api::Manifests {
                files: vec![api::File { name: String::new(), content: what.object()?.to_string().into() }],
                namespace,
            },
        };
        self.storing.store(client, manifests, true).await
    }
}

impl What {
    fn object(self) -> Result<Value> {
        let object = |kind: &str, name: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
        match self {
            Self::Namespace { name } => Ok(object("Namespace", &name)),
            Self::Configmap(data) => {
                let mut map = object("ConfigMap", &data.name);
                for (key, content) in data.read()? {
                    match String::from_utf8(content) {
                        Ok(text) => map["data"][key] = text.into(),
                        Err(binary) => map["binaryData"][key] = BASE64_STANDARD.encode(binary.as_bytes()).into(),
                    }
                }
                Ok(map)
            }
            Self::Secret(secret) => {
                let (name, kind, data) = secret.parts()?;
                let data: BTreeMap<_, _> =
                    data.into_iter().map(|(key, content)| (key, BASE64_STANDARD.encode(content))).collect();
                let mut secret = object("Secret", &name);
                merge(&mut secret, &json!({"type": kind, "data": data}));
                Ok(secret)
            }
        }
    }
}

type Contents = BTreeMap<String, Vec<u8>>;

impl Secret {
    /// Its name, type and data.
    fn parts(self) -> Result<(String, String, Contents)> {
        Ok(match self {
            Self::Generic { data, kind } => (data.name.clone(), kind, data.read()?),
            Self::DockerRegistry { name, docker_server, docker_username, docker_password, docker_email } => {
                let auth = BASE64_STANDARD.encode(format!("{docker_username}:{docker_password}"));
                let login = json!({"username": docker_username, "password": docker_password, "email": docker_email.unwrap_or_default(), "auth": auth});
                let config = json!({"auths": {docker_server: login}}).to_string();
                (name, "kubernetes.io/dockerconfigjson".into(), [(".dockerconfigjson".into(), config.into())].into())
            }
            Self::Tls { name, cert, key } => (
                name,
                "kubernetes.io/tls".into(),
                [("tls.crt".into(), read(&cert)?), ("tls.key".into(), read(&key)?)].into(),
            ),
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let content = read_at_most(path, MAX_DATA)?;
    ensure!(content.len() <= MAX_DATA, Invalid, "{} is larger than the limit of 1 MiB", path.display());
    Ok(content)
}

impl Data {
    fn read(&self) -> Result<Contents> {
        let mut contents = Contents::new();
        let mut add = |key: &str, content: Vec<u8>| {
            ensure!(contents.insert(key.into(), content).is_none(), Invalid, "the key {key:?} is given twice");
            Ok(())
        };
        for literal in &self.from_literal {
            let (key, value) =
                literal.split_once('=').ok_or_else(|| error!(Invalid, "write --from-literal as KEY=VALUE"))?;
            add(key, value.into())?;
        }
        for source in &self.from_file {
            let (key, path) =
                source.split_once('=').map_or((None, Path::new(source)), |(key, path)| (Some(key), Path::new(path)));
            let whole_folder = key.is_none() && path.is_dir();
            let paths = if whole_folder {
                files::list(path)?.into_iter().filter(|path| path.is_file()).collect()
            } else {
                vec![path.to_owned()]
            };
            for path in paths {
                add(key.unwrap_or(&path.file_name().unwrap_or_default().to_string_lossy()), read(&path)?)?;
            }
        }
        for path in &self.from_env_file {
            let text = String::from_utf8(read(path)?).context(|| format!("read {}", path.display()))?;
            for line in text
                .trim_start_matches('\u{feff}')
                .lines()
                .map(str::trim_start)
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
            {
                match line.split_once('=') {
                    Some((key, value)) => add(key, value.into())?,
                    None => add(line, std::env::var(line).unwrap_or_default().into())?,
                }
            }
        }
        Ok(contents)
    }
}
