//! The kinds of object that hull knows, and their names.

use super::object::Json;
use crate::error;
use crate::error::Result;

/// What hull does with objects of a kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Acts,
    /// Stored and listed, with a warning that it has no effect.
    Inert,
    /// Made only by hull.
    Internal,
}

pub struct Facts {
    pub name: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
    pub short: &'static str,
    pub namespaced: bool,
    pub support: Support,
}

macro_rules! kinds {
    ($($name:ident $api_version:literal $plural:literal $short:literal $namespaced:literal $support:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Kind { $($name),* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn facts(self) -> &'static Facts {
                match self {
                    $(Self::$name => &Facts {
                        name: stringify!($name),
                        api_version: $api_version,
                        plural: $plural,
                        short: $short,
                        namespaced: $namespaced,
                        support: Support::$support,
                    }),*
                }
            }
        }
    };
}

kinds! {
    Pod "v1" "pods" "po" true Acts,
    Service "v1" "services" "svc" true Acts,
    DaemonSet "apps/v1" "daemonsets" "ds" true Acts,
    Deployment "apps/v1" "deployments" "deploy" true Acts,
    ReplicaSet "apps/v1" "replicasets" "rs" true Acts,
    StatefulSet "apps/v1" "statefulsets" "sts" true Acts,
    CronJob "batch/v1" "cronjobs" "cj" true Acts,
    Job "batch/v1" "jobs" "" true Acts,
    Namespace "v1" "namespaces" "ns" false Acts,
    ConfigMap "v1" "configmaps" "cm" true Acts,
    Secret "v1" "secrets" "" true Acts,
    PersistentVolumeClaim "v1" "persistentvolumeclaims" "pvc" true Acts,
    PersistentVolume "v1" "persistentvolumes" "pv" false Acts,
    ControllerRevision "apps/v1" "controllerrevisions" "" true Internal,
    Event "v1" "events" "ev" true Internal,
    ServiceAccount "v1" "serviceaccounts" "sa" true Inert,
    StorageClass "storage.k8s.io/v1" "storageclasses" "sc" false Inert,
    HorizontalPodAutoscaler "autoscaling/v2" "horizontalpodautoscalers" "hpa" true Inert,
    Role "rbac.authorization.k8s.io/v1" "roles" "" true Inert,
    RoleBinding "rbac.authorization.k8s.io/v1" "rolebindings" "" true Inert,
    ClusterRole "rbac.authorization.k8s.io/v1" "clusterroles" "" false Inert,
    ClusterRoleBinding "rbac.authorization.k8s.io/v1" "clusterrolebindings" "" false Inert,
    Ingress "networking.k8s.io/v1" "ingresses" "ing" true Inert,
    PodDisruptionBudget "policy/v1" "poddisruptionbudgets" "pdb" true Inert,
}

impl Kind {
    /// What `get all` lists, in its order. These are also the kinds that run or serve something.
    pub const WORKLOADS: &[Self] = Self::ALL.split_at(8).0;

    /// The kind with exactly this name, as a manifest spells it.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.facts().name == name)
    }

    /// The kind of a stored object.
    pub fn of(object: &serde_json::Value) -> Self {
        Self::named(object["kind"].text()).expect("stored objects have known kinds")
    }

    /// The kind that a command line means by `pods`, `po`, `Pod` or `deployments.apps`.
    pub fn from_argument(argument: &str) -> Result<Self> {
        let lower = argument.to_lowercase();
        let (resource, group) = lower.split_once('.').unwrap_or((&lower, ""));
        let matches = |kind: &Self| {
            let Facts { name, plural, short, .. } = kind.facts();
            let named = resource.eq_ignore_ascii_case(name) || resource == *plural || resource == *short;
            named && !resource.is_empty() && (group.is_empty() || group.trim_start_matches("v1.") == kind.group())
        };
        let found = Self::ALL.iter().copied().find(matches);
        found.ok_or_else(|| error!(Invalid, "the server doesn't have a resource type {argument:?}"))
    }

    fn group(self) -> &'static str {
        self.facts().api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// As in `deployment.apps/web created`.
    pub fn singular(self) -> String {
        self.with_group(&self.facts().name.to_lowercase())
    }

    /// As in `deployments.apps "web" not found`.
    pub fn plural(self) -> String {
        self.with_group(self.facts().plural)
    }

    fn with_group(self, name: &str) -> String {
        [name, self.group()].join(".").trim_end_matches('.').to_owned()
    }

    /// The JSON pointer to the pod, or pod template, in an object of this kind.
    pub fn template_pointer(self) -> Option<&'static str> {
        match self {
            Self::Pod => Some(""),
            Self::DaemonSet | Self::Deployment | Self::ReplicaSet | Self::StatefulSet | Self::Job => {
                Some("/spec/template")
            }
            Self::CronJob => Some("/spec/jobTemplate/spec/template"),
            _ => None,
        }
    }

    pub fn not_found(self, name: &str) -> crate::error::Error {
        error!(NotFound, "{} {name:?} not found", self.plural())
    }
}
