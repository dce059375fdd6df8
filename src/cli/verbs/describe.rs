//! `hull describe`.

use base64::prelude::*;
use clap::Args;
use serde_json::Value;

use super::client::Client;
use super::targets::{Targets, query};
use crate::cli::print::{self, Table};
use crate::error::Result;
use crate::proto::hull::control::v1 as api;
use crate::standalone::columns::{age, or_none};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, container_statuses, take};
use crate::standalone::selector::Selector;
use crate::standalone::target_port;

/// Where values start, at every depth.
const VALUE_COLUMN: usize = 24;

#[derive(Args)]
pub struct Describe {
    /// TYPE [NAME…], or TYPE/NAME…
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
}

impl Describe {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut pages = Vec::new();
        for object in client.objects(self.targets.queries(&self.words)?).await? {
            let mut page = Page::default();
            page.object(&object);
            if object["kind"] == "Service" {
                page.endpoints(&object, &client.selected(&object, Kind::Pod).await?);
            }
            let about = api::Query {
                field_selector: format!("involvedObject.uid={}", object.uid()),
                ..query(Kind::Event, object.namespace(), None)
            };
            page.events(&client.objects([about]).await?);
            pages.push(page.0);
        }
        if pages.is_empty() {
            eprintln!("No resources found in {} namespace.", self.targets.namespace.name());
        }
        print::out(pages.join("\n\n"))
    }
}

pub fn template(template: &Value) -> String {
    let mut page = Page::default();
    page.template(template);
    page.0
}

#[derive(Default)]
struct Page(String);

/// `restartPolicy` as `Restart Policy`.
fn title(key: &str) -> String {
    let (mut title, mut previous) = (String::new(), ' ');
    for c in key.chars() {
        title.extend((c.is_uppercase() && previous.is_lowercase()).then_some(' '));
        title.push(if title.is_empty() { c.to_ascii_uppercase() } else { c });
        previous = c;
    }
    title
}

fn pairs(map: &Value, separator: &str) -> String {
    or_none(
        map.entries()
            .iter()
            .map(|(key, value)| format!("{key}{separator}{}", value.plain()))
            .collect::<Vec<_>>()
            .join("\n"),
    )
}

fn port_line(port: &Value) -> String {
    let host = port["hostPort"].as_i64().map(|host| format!(" (host port {host})")).unwrap_or_default();
    format!("{}/{}{host}", port["containerPort"], port["protocol"].text())
}

fn variable_line(variable: &Value) -> String {
    format!("{}: {}", variable["name"].text(), variable["value"].or(&variable["valueFrom"]).plain())
}

fn mount_line(mount: &Value) -> String {
    let part = mount["subPath"].or(&mount["subPathExpr"]).as_str().map(|path| format!(",path={path:?}"));
    let access = if mount["readOnly"].flag() { "ro" } else { "rw" };
    format!("{} from {} ({access}{})", mount["mountPath"].text(), mount["name"].text(), part.unwrap_or_default())
}

impl Page {
    /// One labelled value, whose further lines are put under its first.
    fn field(&mut self, depth: usize, label: &str, value: &str) {
        let lead = format!("{:VALUE_COLUMN$}", format!("{}{label}:  ", "  ".repeat(depth)));
        let value = value.trim_end().replace('\n', &format!("\n{}", " ".repeat(lead.len())));
        self.0 += print::inert(&(lead + &value)).trim_end();
        self.0.push('\n');
    }

    fn table(&mut self, label: &str, headings: Vec<String>, rows: Vec<Vec<String>>) {
        self.field(0, label, if rows.is_empty() { "<none>" } else { "" });
        if !rows.is_empty() {
            self.0.extend(
                Table::default().render([headings].into_iter().chain(rows)).lines().map(|line| format!("  {line}\n")),
            );
        }
    }

    /// Any part of an object, field by field.
    fn tree(&mut self, depth: usize, label: &str, value: &Value) {
        match value {
            Value::Null => {}
            Value::Object(fields) if fields.is_empty() => {}
            Value::Object(fields) => {
                self.field(depth, label, "");
                let are_names = matches!(label, "Limits" | "Requests" | "Capacity" | "Node Selector" | "Parameters");
                fields.iter().for_each(|(key, value)| {
                    self.tree(depth + 1, &if are_names { key.clone() } else { title(key) }, value)
                });
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                items.iter().for_each(|item| self.tree(depth, label, item))
            }
            Value::Array(items) => {
                self.field(depth, label, &items.iter().map(Json::plain).collect::<Vec<_>>().join("\n"))
            }
            scalar => self.field(depth, label, &scalar.plain()),
        }
    }

    /// The fields of `map` but those that are shown in some other way.
    fn rest(&mut self, depth: usize, map: &Value, shown: &str) {
        let rest = map.entries().iter().filter(|(key, _)| !shown.split_whitespace().any(|shown| shown == *key));
        rest.for_each(|(key, value)| self.tree(depth, &title(key), value));
    }

    fn object(&mut self, object: &Value) {
        let (kind, spec, owner) = (Kind::of(object), &object["spec"], object.controller());
        self.field(0, "Name", object.name());
        self.tree(0, "Namespace", &object["metadata"]["namespace"]);
        self.tree(0, "Created", &object["metadata"]["creationTimestamp"]);
        self.field(0, "Labels", &pairs(object.labels(), "="));
        self.field(0, "Annotations", &pairs(&object["metadata"]["annotations"], ": "));
        if owner.is_set() {
            self.field(0, "Controlled By", &format!("{}/{}", owner["kind"].text(), owner["name"].text()));
        }
        match kind {
            Kind::Pod => self.pod(object),
            Kind::ConfigMap | Kind::Secret => self.data(object),
            _ => {
                if spec["selector"].is_set() {
                    self.field(0, "Selector", &Selector::of(object).to_string());
                }
                self.rest(0, object, "apiVersion kind metadata spec status");
                self.rest(0, spec, "selector template jobTemplate clusterIPs");
                self.rest(0, &spec["jobTemplate"]["spec"], "template");
                let mut status = object["status"].clone();
                take(&mut status, "conditions");
                self.tree(0, "Status", &status);
                kind.template_pointer()
                    .and_then(|pointer| object.pointer(pointer))
                    .into_iter()
                    .for_each(|template| self.template(template));
            }
        }
        if let Some(conditions) = object["status"]["conditions"].as_array() {
            let row = |condition: &Value| print::row(["type", "status", "reason"].map(|field| condition[field].text()));
            self.table("Conditions", print::row(["Type", "Status", "Reason"]), conditions.iter().map(row).collect());
        }
    }

    fn pod(&mut self, pod: &Value) {
        let status = &pod["status"];
        self.field(
            0,
            "Node",
            &or_none([pod["spec"]["nodeName"].text(), status["hostIP"].text()].join("/").trim_matches('/').into()),
        );
        self.field(0, "Status", if pod.is_deleting() { "Terminating" } else { status["phase"].text() });
        for (label, field) in [
            ("Reason", "reason"),
            ("Message", "message"),
            ("Start Time", "startTime"),
            ("IP", "podIP"),
            ("QoS Class", "qosClass"),
        ] {
            self.tree(0, label, &status[field]);
        }
        self.pod_spec(0, pod);
    }

    fn template(&mut self, template: &Value) {
        self.field(0, "Pod Template", "");
        self.field(1, "Labels", &pairs(template.labels(), "="));
        if let Some(annotations) = template["metadata"].get("annotations") {
            self.field(1, "Annotations", &pairs(annotations, ": "));
        }
        self.pod_spec(1, template);
    }

    fn pod_spec(&mut self, depth: usize, pod: &Value) {
        let spec = &pod["spec"];
        for list in ["initContainers", "containers", "volumes"].into_iter().filter(|list| spec[list].is_set()) {
            self.field(depth, &title(list), "");
            for item in spec[list].items() {
                self.field(depth + 1, item["name"].text(), "");
                match list {
                    "volumes" if item["emptyDir"].as_object().is_some_and(|fields| fields.is_empty()) => {
                        self.field(depth + 2, "Type", "EmptyDir")
                    }
                    "volumes" => self.rest(depth + 2, item, "name"),
                    _ => self.container(
                        depth + 2,
                        item,
                        container_statuses(pod).find(|status| status["name"] == item["name"]),
                    ),
                }
            }
        }
        self.rest(depth, spec, "initContainers containers volumes nodeName enableServiceLinks");
    }

    fn container(&mut self, depth: usize, container: &Value, status: Option<&Value>) {
        self.tree(depth, "Image", &container["image"]);
        if let Some(status) = status {
            self.rest(depth, status, "name image state lastState started");
            for field in ["state", "lastState"] {
                for (state, details) in status[field].entries() {
                    self.field(depth, &title(field), &title(state));
                    self.rest(depth + 1, details, "containerID");
                }
            }
        }
        let lines = |list: &str, line: fn(&Value) -> String| {
            or_none(container[list].items().iter().map(line).collect::<Vec<_>>().join("\n"))
        };
        self.field(depth, "Ports", &lines("ports", port_line));
        self.field(depth, "Environment", &lines("env", variable_line));
        self.field(depth, "Mounts", &lines("volumeMounts", mount_line));
        self.rest(depth, &container["resources"], "");
        self.rest(
            depth,
            container,
            "name image ports env volumeMounts resources terminationMessagePath terminationMessagePolicy",
        );
    }

    /// A Secret's values, and binary ones, show only their size.
    fn data(&mut self, object: &Value) {
        self.rest(0, object, "apiVersion kind metadata data binaryData");
        self.field(0, "Data", "");
        for (list, is_hidden) in [("data", object["kind"] == "Secret"), ("binaryData", true)] {
            for (key, value) in object[list].entries() {
                let size = || format!("{} bytes", BASE64_STANDARD.decode(value.text()).unwrap_or_default().len());
                self.field(1, key, &if is_hidden { size() } else { value.plain() });
            }
        }
    }

    fn endpoints(&mut self, service: &Value, pods: &[Value]) {
        let ready = pods.iter().filter(|pod| pod.has_condition("Ready") && !pod.is_deleting());
        let targets = ready.flat_map(|pod| {
            service["spec"]["ports"]
                .items()
                .iter()
                .filter_map(move |port| Some(format!("{}:{}", pod["status"]["podIP"].text(), target_port(port, pod)?)))
        });
        self.field(0, "Endpoints", &or_none(targets.collect::<Vec<_>>().join(",")));
    }

    fn events(&mut self, events: &[Value]) {
        let row = |event: &Value| {
            let seen = match event["count"].int() {
                1 => age(&event["lastTimestamp"]),
                count => format!("{} (x{count} over {})", age(&event["lastTimestamp"]), age(&event["firstTimestamp"])),
            };
            print::row([
                event["type"].text(),
                event["reason"].text(),
                &seen,
                event["source"]["component"].text(),
                event["message"].text(),
            ])
        };
        self.table(
            "Events",
            print::row(["Type", "Reason", "Age", "From", "Message"]),
            events.iter().map(row).collect(),
        );
    }
}
