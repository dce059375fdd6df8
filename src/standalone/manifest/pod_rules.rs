//! The rules that relate one field of a pod to another.

use std::collections::HashSet;

use serde_json::Value;

use super::{Findings, join};
use crate::standalone::object::{Json, containers};
use crate::standalone::pod::resources;

/// Checks a pod, or a pod template, at `path`.
pub fn check(pod: &Value, path: &str, findings: &mut Findings) {
    let (spec, path) = (&pod["spec"], join(path, "spec"));
    let mut require = |holds: bool, field: &str, rule: &str| findings.require(holds, format!("{path}.{field}"), rule);
    require(spec["hostUsers"] != false, "hostUsers", "not supported: standalone pods have no user namespace");
    require(
        !(spec["hostPID"].flag() && spec["shareProcessNamespace"].flag()),
        "shareProcessNamespace",
        "cannot go with hostPID",
    );
    let servers = spec["dnsConfig"]["nameservers"].items().len();
    require(spec["dnsPolicy"] != "None" || servers > 0, "dnsConfig.nameservers", "required when dnsPolicy is None");
    require(servers <= 3, "dnsConfig.nameservers", "at most 3 are allowed");
    check_profiles(&spec["securityContext"], &format!("{path}.securityContext"), findings);
    check_budget(spec, &path, findings);
    check_containers(spec, &path, findings);
    check_downward_volumes(spec, &path, findings);
    check_annotations(pod, &path, findings);
}

fn check_budget(spec: &Value, path: &str, findings: &mut Findings) {
    check_amounts(&spec["resources"], &format!("{path}.resources"), findings);
    for resource in ["cpu", "memory"] {
        let needed = resources::containers_total(spec, "requests", resource);
        for side in ["requests", "limits"] {
            let enough = resources::amount(&spec["resources"][side], resource).is_none_or(|own| own >= needed);
            findings.require(
                enough,
                format!("{path}.resources.{side}.{resource}"),
                "is less than the containers' requests together",
            );
        }
    }
}

/// Some annotations once chose a security profile. Ignoring one would run the pod without it.
fn check_annotations(pod: &Value, path: &str, findings: &mut Findings) {
    for key in pod["metadata"]["annotations"].entries().keys() {
        let confines = key.starts_with("container.apparmor.security.beta.kubernetes.io/");
        let place = format!("{}metadata.annotations.{key}", path.trim_end_matches("spec"));
        findings.require(!confines, &place, "not supported: use securityContext.appArmorProfile");
        if key.contains("seccomp.security.alpha.kubernetes.io/") {
            findings.warn(place, "has no effect, as in Kubernetes: use securityContext.seccompProfile");
        }
    }
}

fn check_containers(spec: &Value, path: &str, findings: &mut Findings) {
    let (mut names, mut host_ports) = (HashSet::new(), HashSet::new());
    for list in ["initContainers", "containers"] {
        for (index, container) in spec[list].items().iter().enumerate() {
            let path = format!("{path}.{list}[{index}]");
            findings.require(
                names.insert(container["name"].text()),
                format!("{path}.name"),
                "an init container has this name too",
            );
            check_container(container, list == "initContainers", spec, &path, findings);
            for (index, port) in
                container["ports"].items().iter().enumerate().filter(|(_, port)| port["hostPort"].is_set())
            {
                let path = format!("{path}.ports[{index}].hostPort");
                let same = port["hostPort"] == port["containerPort"];
                findings.require(
                    same || !spec["hostNetwork"].flag(),
                    &path,
                    "must equal containerPort with hostNetwork",
                );
                let front = (port["hostPort"].int(), port["protocol"].text(), port["hostIP"].text());
                findings.require(list == "initContainers" || host_ports.insert(front), &path, "is used twice");
            }
        }
    }
}

fn check_container(container: &Value, is_init: bool, spec: &Value, path: &str, findings: &mut Findings) {
    let mut require = |holds: bool, field: &str, rule: &str| findings.require(holds, format!("{path}.{field}"), rule);
    check_life(container, is_init, spec, &mut require);
    let security = &container["securityContext"];
    let privileged = security["privileged"].flag();
    let contradicts = privileged && security["allowPrivilegeEscalation"] == false;
    require(!contradicts, "securityContext.allowPrivilegeEscalation", "cannot be false for a privileged container");
    require(security["procMount"] != "Unmasked", "securityContext.procMount", "Unmasked needs a user namespace");
    for (index, variable) in container["env"].items().iter().enumerate() {
        let (source, place) = (&variable["valueFrom"], format!("env[{index}].valueFrom"));
        require(source.is_null() || variable["value"].is_null(), &place, "cannot go with value");
        let whole_map = matches!(source["fieldRef"]["fieldPath"].text(), "metadata.labels" | "metadata.annotations");
        require(!whole_map, &place, "a variable takes one key, as in metadata.labels['app']");
    }
    for (index, mount) in container["volumeMounts"].items().iter().enumerate() {
        check_mount(mount, privileged, spec, |holds, field, rule| {
            require(holds, &format!("volumeMounts[{index}].{field}"), rule)
        });
    }
    for resource in ["cpu", "memory"] {
        let [own, pod] = [container, spec].map(|holder| resources::amount(&holder["resources"]["limits"], resource));
        require(pod.is_none() || own <= pod, &format!("resources.limits.{resource}"), "exceeds the pod's limit");
    }
    check_profiles(security, &format!("{path}.securityContext"), findings);
    check_amounts(&container["resources"], &format!("{path}.resources"), findings);
}

/// Restarts, probes and hooks.
fn check_life(container: &Value, is_init: bool, spec: &Value, mut require: impl FnMut(bool, &str, &str)) {
    let is_sidecar = is_init && container["restartPolicy"] == "Always";
    let misplaced = "belongs in the pod's spec; only an init container takes its own, and only Always";
    require(is_sidecar || container["restartPolicy"].is_null(), "restartPolicy", misplaced);
    for field in ["startupProbe", "livenessProbe", "readinessProbe", "lifecycle"] {
        require(
            !is_init || is_sidecar || container[field].is_null(),
            field,
            "an init container needs restartPolicy: Always for this",
        );
    }
    for probe in ["startupProbe", "livenessProbe"] {
        require(container[probe]["successThreshold"].int() <= 1, &format!("{probe}.successThreshold"), "must be 1");
    }
    let grace = "readinessProbe.terminationGracePeriodSeconds";
    require(container.at(grace).is_null(), grace, "a readiness probe stops nothing");
    for hook in ["postStart", "preStop"] {
        let fits =
            container["lifecycle"][hook]["sleep"]["seconds"].int() <= spec["terminationGracePeriodSeconds"].int();
        require(fits, &format!("lifecycle.{hook}.sleep.seconds"), "must not exceed terminationGracePeriodSeconds");
    }
}

fn check_mount(mount: &Value, privileged: bool, spec: &Value, mut require: impl FnMut(bool, &str, &str)) {
    let name = mount["name"].text();
    require(spec["volumes"].find("name", name).is_set(), "name", &format!("the pod has no volume named {name:?}"));
    require(mount["subPath"].is_null() || mount["subPathExpr"].is_null(), "subPathExpr", "cannot go with subPath");
    require(
        privileged || mount["mountPropagation"] != "Bidirectional",
        "mountPropagation",
        "Bidirectional needs privileged",
    );
    let whole = mount["subPath"].or(&mount["subPathExpr"]).is_null();
    require(
        whole || mount["mountPropagation"] != "Bidirectional",
        "mountPropagation",
        "Bidirectional cannot go with a subPath",
    );
    let private = matches!(mount["mountPropagation"].text(), "" | "None");
    let recursive = !matches!(mount["recursiveReadOnly"].text(), "" | "Disabled");
    require(
        !recursive || (mount["readOnly"].flag() && private),
        "recursiveReadOnly",
        "needs readOnly and no propagation",
    );
}

fn check_profiles(security: &Value, path: &str, findings: &mut Findings) {
    for field in ["seccompProfile", "appArmorProfile"] {
        let consistent = (security[field]["type"] == "Localhost") == security[field]["localhostProfile"].is_set();
        findings.require(
            consistent,
            format!("{path}.{field}"),
            "localhostProfile goes with type Localhost, and only with it",
        );
    }
}

fn check_amounts(amounts: &Value, path: &str, findings: &mut Findings) {
    for side in ["requests", "limits"] {
        for (resource, amount) in amounts[side].entries() {
            let path = format!("{path}.{side}.{resource}");
            let limit = resources::amount(&amounts["limits"], resource);
            let within = limit.is_none() || resources::amount(&amounts[side], resource) <= limit;
            findings.require(within, &path, "must not exceed the limit");
            if resource == "ephemeral-storage" {
                findings.warn(path, "accepted, but has no effect on one machine");
            } else if resource == "memory" && amount.quantity().is_some_and(|amount| !amount.is_whole()) {
                findings.warn(
                    path,
                    format!("{} is not a whole number of bytes; m means thousandths, Mi mebibytes", amount.text()),
                );
            }
        }
    }
}

fn check_downward_volumes(spec: &Value, path: &str, findings: &mut Findings) {
    for (index, volume) in spec["volumes"].items().iter().enumerate() {
        let sources = volume["projected"]["sources"].items().iter().chain([volume]);
        for item in sources.flat_map(|source| source["downwardAPI"]["items"].items()) {
            let (field, reference) = (item["fieldRef"]["fieldPath"].text(), &item["resourceFieldRef"]);
            let path = format!("{path}.volumes[{index}]");
            findings.require(
                field.is_empty() || field.starts_with("metadata."),
                &path,
                "a file can hold only metadata fields",
            );
            let named = containers(spec).any(|container| container["name"] == reference["containerName"]);
            findings.require(
                reference.is_null() || named,
                &path,
                "resourceFieldRef needs the containerName of one of the pod's containers",
            );
        }
    }
}
