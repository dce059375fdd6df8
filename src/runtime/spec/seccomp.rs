//! Choosing a container's seccomp profile, and compiling each one once.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use caps::Capability;
use oci_spec::runtime::LinuxSeccomp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Profile, SecurityContext};
use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::seccomp::{self, Filter};

const DEFAULT: &str = include_str!("seccomp.json");
const MAX_CACHED: usize = 64;
/// This machine's architecture as `includes` and `archMap` name it.
const ARCHITECTURE: (&str, &str) =
    if cfg!(target_arch = "aarch64") { ("arm64", "SCMP_ARCH_AARCH64") } else { ("amd64", "SCMP_ARCH_X86_64") };

pub struct Compiled {
    pub profile: LinuxSeccomp,
    pub filter: Filter,
}

/// A file's text (`None` for the default profile), and the capabilities that its rules can depend on.
type Key = (Option<String>, u64);

#[derive(Default)]
pub struct Cache(Mutex<HashMap<Key, Arc<Compiled>>>);

impl Cache {
    pub fn resolve(&self, context: &SecurityContext, granted: &HashSet<Capability>) -> Result<Option<Arc<Compiled>>> {
        let (name, text) = match Profile::of(context.seccomp.as_ref(), &context.seccomp_profile_path)? {
            _ if context.privileged => return Ok(None),
            Profile::Unset | Profile::Unconfined => return Ok(None),
            Profile::RuntimeDefault => ("RuntimeDefault", None),
            Profile::Localhost(path) => {
                ensure!(Path::new(path).is_absolute(), Invalid, "the seccomp profile's path {path:?} is not absolute");
                (path, Some(std::fs::read_to_string(path).context(|| format!("read seccomp profile {path}"))?))
            }
        };
        let key = (text, granted.iter().map(Capability::bitmask).sum());
        let mut cache = self.0.lock();
        if let Some(compiled) = cache.get(&key) {
            return Ok(Some(compiled.clone()));
        }
        let compile = || {
            let profile = parse(key.0.as_deref().unwrap_or(DEFAULT), granted)?;
            Ok::<_, crate::error::Error>(Arc::new(Compiled { filter: seccomp::compile(&profile)?, profile }))
        };
        let compiled = compile().context(|| format!("compile seccomp profile {name}"))?;
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, compiled.clone());
        Ok(Some(compiled))
    }
}

/// Reads the OCI form, and Docker's additions to it. Ignoring those would allow calls that the
/// profile allows only with some capability.
fn parse(text: &str, granted: &HashSet<Capability>) -> Result<LinuxSeccomp> {
    let mut profile: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    if let Some(rules) = profile.get_mut("syscalls").and_then(Value::as_array_mut) {
        rules.retain(|rule| applies(rule, granted));
    }
    let mut maps = profile.get("archMap").and_then(Value::as_array).into_iter().flatten();
    if let Some(ours) = maps.find(|map| map["architecture"] == ARCHITECTURE.1) {
        profile["architectures"] = json!(words(&ours["subArchitectures"]).chain([ARCHITECTURE.1]).collect::<Vec<_>>());
    }
    Ok(serde_json::from_value(profile)?)
}

fn applies(rule: &Value, granted: &HashSet<Capability>) -> bool {
    let is_granted = |name: &str| name.parse().is_ok_and(|capability| granted.contains(&capability));
    let (includes, excludes) = (&rule["includes"], &rule["excludes"]);
    let names_us = |condition: &Value| words(&condition["arches"]).any(|name| name == ARCHITECTURE.0);
    words(&includes["caps"]).all(is_granted)
        && (words(&includes["arches"]).next().is_none() || names_us(includes))
        && !words(&excludes["caps"]).any(is_granted)
        && !names_us(excludes)
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
