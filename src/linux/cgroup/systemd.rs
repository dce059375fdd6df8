//! Transient systemd scopes, over one D-Bus connection.

use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::Mutex;
use zbus::zvariant::{DynamicType, OwnedObjectPath, Value};
use zbus::{Connection, Message, MessageStream};

use super::limits::{cpu_weight, swap_allowance};
use super::{Cgroup, layout};
use crate::error::{Context, Result};
use crate::proto::v1::LinuxContainerResources as Resources;
use crate::{bail, ensure};

const SERVICE: &str = "org.freedesktop.systemd1";
const OBJECT: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a machine's shutdown waits for a pod that ignores SIGTERM.
const STOP_MICROSECONDS: u64 = 10_000_000;

type Properties = Vec<(&'static str, Value<'static>)>;

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The cgroup of a slice: `a-b.slice` lives in `a.slice`.
pub fn slice_cgroup(slice: &str) -> Result<Cgroup> {
    let Some(name) = slice.strip_suffix(".slice") else {
        bail!(Invalid, "cgroup parent {slice:?} is not a slice, which the systemd cgroup driver needs")
    };
    if name == "-" {
        return Cgroup::parse("/");
    }
    ensure!(!name.split('-').any(str::is_empty), Invalid, "{slice:?} is not a valid slice name");
    let ends = name.match_indices('-').map(|(at, _)| at).chain([name.len()]);
    Cgroup::parse(&ends.map(|end| format!("/{}.slice", &name[..end])).collect::<String>())
}

#[derive(Default)]
pub struct Systemd {
    connection: Mutex<Option<Connection>>,
}

impl Systemd {
    /// Moves `pid` to a new scope whose subtree is ours. The scope ends with its last process.
    pub async fn start_scope(&self, scope: &str, slice: &str, pid: i32, budget: Option<&Resources>) -> Result<()> {
        let mut properties: Properties = vec![
            ("Slice", slice.to_owned().into()),
            ("PIDs", vec![pid as u32].into()),
            ("Delegate", true.into()),
            ("TasksMax", u64::MAX.into()),
            ("TimeoutStopUSec", STOP_MICROSECONDS.into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        properties.extend(budget.map(budget_properties).unwrap_or_default());
        let start = async {
            let connection = self.connect().await?;
            // Each message is read while the call is under way, since a full stream holds up the connection.
            let mut messages = MessageStream::from(&connection);
            let arguments = (scope, "fail", properties, Vec::<(&str, Properties)>::new());
            let started = self.call(&connection, "StartTransientUnit", &arguments);
            let ((), outcome) = tokio::try_join!(started, job_outcome(&mut messages, scope))?;
            ensure!(outcome == "done", Failed, "systemd's job ended as {outcome:?}");
            Ok(())
        };
        let result = tokio::time::timeout(PATIENCE, start).await;
        result.unwrap_or_else(|_| bail!(Timeout, "no answer from systemd")).context(|| format!("start {scope}"))
    }

    /// Changes a scope's limits through systemd, which would otherwise restore the old ones on a reload.
    pub async fn set_budget(&self, scope: &str, budget: &Resources) -> Result<()> {
        let arguments = (scope, true, budget_properties(budget));
        self.call(&self.connect().await?, "SetUnitProperties", &arguments).await.context(|| format!("resize {scope}"))
    }

    async fn connect(&self) -> Result<Connection> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        let connection = Connection::system().await.context(|| "connect to the system D-Bus")?;
        let rule = format!("type='signal',sender='{SERVICE}',interface='{MANAGER}',member='JobRemoved'");
        let bus = Some("org.freedesktop.DBus");
        connection.call_method(bus, "/org/freedesktop/DBus", bus, "AddMatch", &rule).await?;
        Ok(slot.insert(connection).clone())
    }

    async fn call(
        &self,
        connection: &Connection,
        method: &str,
        arguments: &(impl serde::Serialize + DynamicType),
    ) -> Result<()> {
        let reply = connection.call_method(Some(SERVICE), OBJECT, Some(MANAGER), method, arguments).await;
        if let Err(zbus::Error::InputOutput(_)) = reply {
            // The bus was restarted: the next call connects again.
            self.connection.lock().await.take();
        }
        Ok(reply.map(drop)?)
    }
}

/// systemd tells the client that queued a job how it ended, with no subscription.
async fn job_outcome(messages: &mut MessageStream, unit: &str) -> Result<String> {
    let outcome = |message: Message| {
        message.header().member().filter(|member| member.as_str() == "JobRemoved")?;
        let (_, _, name, outcome): (u32, OwnedObjectPath, String, String) = message.body().deserialize().ok()?;
        (name == unit).then_some(outcome)
    };
    while let Some(Ok(message)) = messages.next().await {
        if let Some(outcome) = outcome(message) {
            return Ok(outcome);
        }
    }
    // The failed call reports the cause, and drops the connection.
    std::future::pending().await
}

fn budget_properties(budget: &Resources) -> Properties {
    let limit = |amount: i64| Value::from(u64::try_from(amount).unwrap_or(u64::MAX));
    let (v2, memory) = (layout().is_v2(), budget.memory_limit_in_bytes);
    let mut properties = Properties::new();
    if memory != 0 {
        properties.push((if v2 { "MemoryMax" } else { "MemoryLimit" }, limit(memory)));
    }
    if let Some(swap) = swap_allowance(budget).filter(|_| v2) {
        properties.push(("MemorySwapMax", limit(swap)));
    }
    match budget.cpu_shares {
        0 => {}
        shares if v2 => properties.push(("CPUWeight", cpu_weight(shares).into())),
        shares => properties.push(("CPUShares", limit(shares.clamp(2, 262_144)))),
    }
    if budget.cpu_quota != 0 {
        let period = if budget.cpu_period > 0 { budget.cpu_period } else { 100_000 };
        // systemd stores the quota in whole percent, so round up to what a reload would keep.
        let percent = u64::try_from(budget.cpu_quota).map(|quota| quota.saturating_mul(100).div_ceil(period as u64));
        properties.push(("CPUQuotaPerSecUSec", percent.map_or(u64::MAX, |p| p.saturating_mul(10_000)).into()));
    }
    if let Some(tasks) = budget.unified.get("pids.max") {
        properties.push(("TasksMax", limit(tasks.parse().unwrap_or(-1))));
    }
    properties
}
