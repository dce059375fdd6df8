//! Invokes CNI plugins, as version 1.1 of the specification describes.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::program;
use crate::error::{Context, Result};
use crate::linux::files;
use crate::proto::v1;
use crate::quantity::Quantity;
use crate::{bail, ensure, error};

const INTERFACE: &str = "eth0";
/// Clients wait for STATUS, and crictl gives a whole call two seconds.
const STATUS_TIMEOUT: Duration = Duration::from_millis(1500);

/// The `[cni]` table of the settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CniSettings {
    /// Where plugins are looked for, in order.
    pub plugin_dirs: Vec<PathBuf>,
    /// The lexically first `.conf`, `.conflist` or `.json` here is used.
    pub config_dir: PathBuf,
    /// How long one plugin may run.
    pub timeout_seconds: u64,
}

impl Default for CniSettings {
    fn default() -> Self {
        Self { plugin_dirs: vec!["/opt/cni/bin".into()], config_dir: "/etc/cni/net.d".into(), timeout_seconds: 120 }
    }
}

impl CniSettings {
    fn find(&self, plugin: &Map<String, Value>) -> Result<PathBuf> {
        let name = plugin_name(plugin);
        ensure!(!name.is_empty() && !name.contains('/'), Invalid, "{name:?} is not a plugin's name");
        let found = self.plugin_dirs.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        found.ok_or_else(|| error!(Precondition, "CNI plugin {name:?} is not in {:?}", self.plugin_dirs))
    }
}

fn plugin_name(plugin: &Map<String, Value>) -> &str {
    plugin.get("type").and_then(Value::as_str).unwrap_or_default()
}

/// A network configuration: plugins to run in order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct List {
    name: String,
    #[serde(default)]
    cni_version: String,
    #[serde(default)]
    cni_versions: Vec<String>,
    #[serde(default, rename = "disableGC")]
    disable_gc: bool,
    plugins: Vec<Map<String, Value>>,
}

/// One run of one plugin.
struct Call<'a> {
    command: &'static str,
    environment: &'a [(&'static str, String)],
    /// Keys added to the plugin's configuration.
    extra: Map<String, Value>,
    timeout: Duration,
}

impl<'a> Call<'a> {
    fn new(command: &'static str, environment: &'a [(&'static str, String)], settings: &CniSettings) -> Self {
        Self { command, environment, extra: Map::new(), timeout: Duration::from_secs(settings.timeout_seconds) }
    }
}

impl List {
    /// The configuration in force, if any. A broken first file is an error, not a reason to use the
    /// second: it may be half written, and pods would get addresses of the wrong network.
    pub fn load(settings: &CniSettings) -> Result<Option<Self>> {
        let is_config =
            |path: &PathBuf| path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json");
        let Some(path) = files::list(&settings.config_dir)?.into_iter().filter(is_config).min() else {
            return Ok(None);
        };
        Self::read(&path, settings).map(Some).context(|| format!("load CNI configuration {}", path.display()))
    }

    fn read(path: &Path, settings: &CniSettings) -> Result<Self> {
        let mut document: Map<String, Value> = serde_json::from_slice(&fs::read(path)?)?;
        if !document.contains_key("plugins") {
            document.insert("plugins".into(), json!([document]));
        }
        let mut list: Self = serde_json::from_value(document.into())?;
        ensure!(!list.plugins.is_empty(), Invalid, "it lists no plugin");
        list.plugins.iter().try_for_each(|plugin| settings.find(plugin).map(drop))?;
        let offered = list.cni_versions.iter().chain([&list.cni_version]).filter(|text| version(text) <= (1, 1));
        if let Some(newest) = offered.max_by_key(|text| version(text)) {
            list.cni_version = newest.clone();
        }
        Ok(list)
    }

    /// Asks each plugin whether it could serve an ADD.
    pub async fn status(&self, settings: &CniSettings) -> Result<()> {
        if version(&self.cni_version) >= (1, 1) {
            for plugin in &self.plugins {
                self.invoke(settings, plugin, Call { timeout: STATUS_TIMEOUT, ..Call::new("STATUS", &[], settings) })
                    .await?;
            }
        }
        Ok(())
    }

    /// Tells every plugin which sandboxes still exist.
    pub async fn collect(&self, settings: &CniSettings, sandbox_ids: &[String]) -> Result<()> {
        let mut outcome = Ok(());
        if version(&self.cni_version) >= (1, 1) && !self.disable_gc {
            let valid: Value = sandbox_ids.iter().map(|id| json!({"containerID": id, "ifname": INTERFACE})).collect();
            for plugin in &self.plugins {
                let mut call = Call::new("GC", &[], settings);
                // The specification's first edition and its library spell the key differently.
                call.extra.extend(
                    ["cni.dev/valid-attachments", "cni.dev/attachments"].map(|key| (key.into(), valid.clone())),
                );
                outcome = outcome.and(self.invoke(settings, plugin, call).await.map(drop));
            }
        }
        outcome
    }

    async fn invoke(&self, settings: &CniSettings, plugin: &Map<String, Value>, call: Call<'_>) -> Result<Vec<u8>> {
        let run = async {
            let mut input = plugin.clone();
            input.extend([("name".into(), json!(self.name)), ("cniVersion".into(), json!(self.cni_version))]);
            input.extend(call.extra);
            let mut command = program::command(settings.find(plugin)?);
            command.envs(call.environment.iter().cloned()).env("CNI_COMMAND", call.command);
            command.env("CNI_PATH", std::env::join_paths(&settings.plugin_dirs)?);
            let output = program::run(&mut command, &serde_json::to_vec(&input)?, call.timeout).await?;
            if output.status.success() {
                return Ok(output.stdout);
            }
            let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            match (report["msg"].as_str(), report["details"].as_str()) {
                (Some(message), Some(details)) if !details.is_empty() => bail!(Failed, "{message}: {details}"),
                (Some(message), _) => bail!(Failed, "{message}"),
                (None, _) => bail!(Failed, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
            }
        };
        run.await
            .context(|| format!("CNI {} by plugin {:?} of network {:?}", call.command, plugin_name(plugin), self.name))
    }
}

fn version(text: &str) -> (u32, u32) {
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A sandbox's place in a network: all that ADD and DEL are given.
#[derive(Serialize, Deserialize)]
pub struct Attachment {
    list: List,
    sandbox_id: String,
    arguments: String,
    capabilities: Map<String, Value>,
}

impl Attachment {
    pub fn new(list: List, sandbox_id: &str, config: &v1::PodSandboxConfig) -> Result<Self> {
        let v1::PodSandboxMetadata { name, uid, namespace, .. } = config.metadata.clone().unwrap_or_default();
        for text in [&name, &uid, &namespace] {
            ensure!(
                !text.contains([';', '=', '\0']),
                Invalid,
                "{text:?} cannot be passed to CNI: it holds ';', '=' or NUL"
            );
        }
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};\
             K8S_POD_INFRA_CONTAINER_ID={sandbox_id};K8S_POD_UID={uid}"
        );
        let mut capabilities = capabilities(config)?;
        capabilities.retain(|name, _| list.plugins.iter().any(|plugin| declares(plugin, name)));
        Ok(Self { list, sandbox_id: sandbox_id.into(), arguments, capabilities })
    }

    /// Runs ADD down the list, and returns the last plugin's result.
    pub async fn add(&self, settings: &CniSettings, netns: &Path) -> Result<Value> {
        let environment = self.environment(Some(netns));
        let mut result = None;
        for plugin in &self.list.plugins {
            let call = Call { extra: self.extra(plugin, result), ..Call::new("ADD", &environment, settings) };
            let output = self.list.invoke(settings, plugin, call).await?;
            let parsed = serde_json::from_slice(&output);
            result = Some(parsed.context(|| format!("read the result of CNI plugin {:?}", plugin_name(plugin)))?);
        }
        Ok(result.unwrap_or_default())
    }

    /// Runs DEL up the list. It stops at a failure, so that an address is not given to another pod
    /// while a later plugin's rules still lead to it.
    pub async fn delete(&self, settings: &CniSettings, netns: Option<&Path>, result: Option<Value>) -> Result<()> {
        let environment = self.environment(netns);
        let result = result.filter(|_| version(&self.list.cni_version) >= (0, 4));
        for plugin in self.list.plugins.iter().rev() {
            let call = Call { extra: self.extra(plugin, result.clone()), ..Call::new("DEL", &environment, settings) };
            self.list.invoke(settings, plugin, call).await?;
        }
        Ok(())
    }

    fn environment(&self, netns: Option<&Path>) -> [(&'static str, String); 4] {
        [
            ("CNI_CONTAINERID", self.sandbox_id.clone()),
            ("CNI_NETNS", netns.map(|path| path.display().to_string()).unwrap_or_default()),
            ("CNI_IFNAME", INTERFACE.into()),
            ("CNI_ARGS", self.arguments.clone()),
        ]
    }

    fn extra(&self, plugin: &Map<String, Value>, previous: Option<Value>) -> Map<String, Value> {
        let mut declared = self.capabilities.clone();
        declared.retain(|name, _| declares(plugin, name));
        let runtime_config = (!declared.is_empty()).then(|| ("runtimeConfig".into(), declared.into()));
        runtime_config.into_iter().chain(previous.map(|result| ("prevResult".into(), result))).collect()
    }
}

fn declares(plugin: &Map<String, Value>, capability: &str) -> bool {
    plugin.get("capabilities").is_some_and(|declared| declared[capability] == true)
}

/// The value of each capability that the sandbox has one for.
fn capabilities(config: &v1::PodSandboxConfig) -> Result<Map<String, Value>> {
    let describe = |port: &v1::PortMapping| {
        let protocol = port.protocol().as_str_name().to_lowercase();
        json!({"hostPort": port.host_port, "containerPort": port.container_port, "protocol": protocol, "hostIP": port.host_ip})
    };
    let ports: Vec<Value> = config.port_mappings.iter().filter(|port| port.host_port > 0).map(describe).collect();
    let mut bandwidth = Map::new();
    for direction in ["ingress", "egress"] {
        let key = format!("kubernetes.io/{direction}-bandwidth");
        if let Some(text) = config.annotations.get(&key) {
            let rate = text.parse::<Quantity>().context(|| format!("read annotation {key}"))?.units();
            ensure!((1_000..=1_000_000_000_000_000).contains(&rate), Invalid, "annotation {key} must be from 1k to 1P");
            bandwidth
                .extend([(format!("{direction}Rate"), json!(rate)), (format!("{direction}Burst"), json!(u32::MAX))]);
        }
    }
    let dns = config.dns_config.as_ref();
    let cgroup = config.linux.as_ref().map(|linux| &linux.cgroup_parent).filter(|parent| !parent.is_empty());
    let values = [
        ("portMappings", (!ports.is_empty()).then(|| ports.into())),
        ("bandwidth", (!bandwidth.is_empty()).then(|| bandwidth.into())),
        ("dns", dns.map(|dns| json!({"servers": dns.servers, "searches": dns.searches, "options": dns.options}))),
        ("cgroupPath", cgroup.map(|parent| json!(parent))),
        ("io.kubernetes.cri.pod-annotations", Some(json!(config.annotations))),
    ];
    Ok(values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
}

/// The addresses that a result gives the pod's interface, with the first IPv4 one in front.
pub fn addresses(result: &Value) -> Result<Vec<IpAddr>> {
    let is_ours = |entry: &&Value| {
        let interface = entry["interface"].as_u64().and_then(|index| result["interfaces"].get(index as usize));
        interface.is_none_or(|interface| interface["name"] == INTERFACE)
    };
    let listed = result["ips"].as_array().into_iter().flatten().filter(is_ours).map(|entry| &entry["address"]);
    // Results before version 0.3 have one key for each family.
    let texts = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]).filter_map(Value::as_str);
    let parse =
        |text: &str| text.parse::<IpNet>().map(|net| net.addr()).context(|| format!("read CNI address {text:?}"));
    let mut addresses = texts.map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(!addresses.is_empty(), Failed, "the CNI plugins gave {INTERFACE} no address");
    let primary = addresses.iter().position(IpAddr::is_ipv4).unwrap_or(0);
    addresses[..=primary].rotate_right(1);
    Ok(addresses)
}
