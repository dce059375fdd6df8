//! The forms that manifests come in, and what is said about wrong ones.

use serde_json::json;

use crate::standalone::*;

const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  text: |\n    é\n    two\n";

/// A pod that is stored but never starts.
fn inert(spec: &str, more: &str) -> String {
    pod("p", &format!("nodeName: elsewhere, {spec}"), "true", more)
}

fn stored(manifest: impl AsRef<[u8]>) -> Value {
    let (code, stdout, stderr) = attempt("apply -f - -o json", manifest);
    assert_eq!(code, 0, "{stderr}");
    hull("delete pods,cm,secret --all");
    serde_json::from_str(&stdout).unwrap()
}

#[track_caller]
fn refuses(manifest: impl AsRef<[u8]>, message: &str) {
    assert_contains(&fails("apply -f -", manifest), message);
}

#[test]
fn encodings_and_layouts_are_read_as_kubectl_reads_them() {
    standalone(async |node| {
        let utf16 = |bom: &str, bytes: fn(u16) -> [u8; 2]| {
            format!("{bom}{MAP}").encode_utf16().flat_map(bytes).collect::<Vec<u8>>()
        };
        let as_json =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"text": "é\ntwo\n"}});
        let kyaml = "{\n  # a comment\n  apiVersion: \"v1\", kind: \"ConfigMap\", metadata: {name: \"a\",},\n  data: {text: \"é\\ntwo\\n\",},\n}\n";
        let forms: [Vec<u8>; 9] = [
            format!("\u{feff}{MAP}").into(),
            format!("# only a comment\n---\n---\n\u{feff}{MAP}---\n").into(),
            utf16("\u{feff}", u16::to_le_bytes),
            utf16("\u{feff}", u16::to_be_bytes),
            MAP.replace('\n', "\r\n").into(),
            format!("{as_json:#}").replace("  ", "\t").into(),
            json!({"apiVersion": "v1", "kind": "List", "items": [as_json]}).to_string().into(),
            kyaml.into(),
            format!("{MAP}status: {{x: 1}}\nimmutable: null\n")
                .replace("name: a", "name: a, creationTimestamp: null")
                .into(),
        ];
        for form in forms {
            let object = stored(&form);
            assert!(
                object["data"] == as_json["data"]
                    && object.get("status").is_none()
                    && object.get("immutable").is_none(),
                "{object}"
            );
        }
        assert_eq!(
            stored(format!("{as_json}{}", as_json.to_string().replace("\"a\"", "\"b\"")))["items"].items().len(),
            2
        );

        refuses([&MAP.as_bytes()[..MAP.len() - 1], b"\xff\n"].concat(), "stdin:7: invalid UTF-8");
        refuses(MAP.replace("  text", "\ttext"), "stdin:5: syntax error");
        refuses(utf16("", u16::to_le_bytes), "UTF-");
        refuses(format!("%YAML 1.2\n---\n{MAP}"), "syntax error");
        refuses("# nothing\n---\n", "no objects in stdin");
        refuses(format!("[{as_json}]"), "expected an object with apiVersion and kind, found a list");

        for (path, name) in [("a.yaml", "a"), ("b.yml", "b"), ("c.json", "c"), ("d.txt", "d"), ("inner/e.yaml", "e")] {
            file(node, &format!("folder/{path}"), object("ConfigMap", name, ""));
        }
        let names = |flag: &str| {
            hull(&format!("apply {flag} -o name -f {}/folder", node.scratch.display())).replace("configmap/", "")
        };
        assert_eq!((names(""), names("-R")), ("a\nb\nc".into(), "a\nb\nc\ne".into()));
    });
}

#[test]
fn scalars_anchors_and_quantities_mean_what_they_mean_to_kubernetes() {
    standalone(async |_| {
        let data = |entries: &str| stored(object("ConfigMap", "a", &format!("data: {{{entries}}}")))["data"].clone();
        assert_eq!(
            data("8080: a, on: b, 1.10: c, date: 2024-01-01, time: 12:30"),
            json!({"8080": "a", "true": "b", "1.1": "c", "date": "2024-01-01", "time": "12:30"})
        );
        let merged = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, labels: &l {a: base, b: base}}, data: {a: before, <<: *l, b: after}}";
        assert_eq!(stored(merged)["data"], json!({"a": "base", "b": "after"}));
        refuses(format!("{merged}\n---\n{}", merged.replace("&l ", "")), "stdin:3:");
        assert_eq!(data("k: first, k: last"), json!({"k": "last"}));
        assert_contains(
            &attempt("apply --dry-run -f -", object("ConfigMap", "a", "data: {k: a, k: b}")).2,
            "Warning: stdin:2: data.k: duplicate key",
        );

        let mode =
            |mode: &str| inert(&format!("volumes: [{{name: v, configMap: {{name: c, defaultMode: {mode}}}}}]"), "");
        for text in ["0644", "0o644", "420"] {
            assert_eq!(stored(mode(text))["spec"]["volumes"][0]["configMap"]["defaultMode"], 420);
        }
        ["644", "'0644'"].into_iter().for_each(|text| refuses(mode(text), "write a mode in octal"));
        for text in ["yes", "on", "8080", "1.10"] {
            refuses(inert("", &format!("env: [{{name: A, value: {text}}}]")), "env[0].value: expected text");
            refuses(inert("", "").replace("app: p", &format!("app: {text}")), "put it in quotes");
        }
        refuses(inert("", "ports: [{containerPort: '80'}]"), "write it without quotes");
        refuses(inert("hostNetwork: 'true'", ""), "write it without quotes");

        let limit = |resource: &str, text: &str| inert("", &format!("resources: {{limits: {{{resource}: {text}}}}}"));
        for (resource, text, canonical) in
            [("cpu", "0.5", "500m"), ("cpu", "0.0001", "1m"), ("memory", "1e3", "1k"), ("memory", "1.5Gi", "1536Mi")]
        {
            let both = json!({"limits": {resource: canonical}, "requests": {resource: canonical}});
            assert_eq!(stored(limit(resource, text))["spec"]["containers"][0]["resources"], both);
        }
        ["1gi", "1GB", "1K"].into_iter().for_each(|text| refuses(limit("memory", text), "is not a quantity"));
        for (name, memory) in [("tiny", "100m"), ("tenth", "0.1Gi")] {
            let manifest =
                pod(name, "restartPolicy: Never", "true", &format!("resources: {{limits: {{memory: {memory}}}}}"));
            let (code, _, stderr) = attempt("run -", manifest);
            assert!(stderr.contains("is not a whole number of bytes") && (code == 0) == (name == "tenth"), "{stderr}");
        }

        assert_eq!(
            stored(object("Secret", "s", "data: {a: \"aGVs\\nbG8=\", b: eA==}, stringData: {b: wins}"))["data"],
            json!({"a": "aGVsbG8=", "b": "d2lucw=="})
        );
        let message = fails("apply -f -", object("Secret", "s", "data: {a: aGVsbG8}"));
        assert!(message.contains("data.a: not padded base64") && !message.contains("aGVs"), "{message}");
    });
}

#[test]
fn an_error_names_its_file_line_and_field_and_nothing_changes() {
    standalone(async |node| {
        let broken = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  containers:\n  - name: a\n    Image: x\n    comand: [y]\nrestartPolicy: Never\n";
        let path = file(node, "pod.yaml", format!("{MAP}---\n{broken}"));
        let message = fails(&format!("apply -f {path}"), "");
        for part in [
            r#"pod.yaml:16: Pod "web": spec.containers[0].Image: unknown field; did you mean "image"?"#,
            r#"pod.yaml:17: Pod "web": spec.containers[0].comand: unknown field; did you mean "command"?"#,
            r#"pod.yaml:18: Pod "web": restartPolicy: unknown field here; it belongs in"#,
        ] {
            assert_contains(&message, part);
        }
        let plain = inert("", "");
        for (manifest, message) in [
            (plain.replace("Pod", "pod"), r#"did you mean "Pod"?"#),
            (plain.replace("kind: Pod,", ""), "kind: required"),
            (plain.replace("v1", "apps/v1"), r#"apiVersion: must be "v1""#),
            (plain.replace("name: p,", "generateName: p,"), "metadata.generateName"),
            (plain.replace("name: p,", "name: p, namespace: none,"), r#"namespaces "none" not found"#),
            (plain.replace("name: p,", "name: ../p,"), "metadata.name"),
            (
                object("Pod", "p", "spec: {containers: {name: a, image: b}}"),
                "spec.containers: expected a list, found a map",
            ),
            (inert("restartPolicy: never", ""), "use Always, OnFailure, Never"),
            (inert("", "restartPolicy: Never"), "spec.containers[0].restartPolicy: belongs in the pod's spec"),
            (inert("", "volumeMounts: [{name: v, mountPath: /v}]"), r#"no volume named "v""#),
            (inert("volumes: [{name: v}]", "volumeMounts: [{name: v, mountPath: /v, subPath: ../x}]"), "without '..'"),
            (
                inert("volumes: [{name: v, secret: {secretName: s, items: [{key: k, path: ..data}]}}]", ""),
                "items[0].path",
            ),
            (inert("volumes: [{name: v, nfs: {server: a, path: /}}]", ""), "volumes[0].nfs: not supported"),
            (
                inert("volumes: [{name: v, projected: {sources: [{serviceAccountToken: {path: t}}]}}]", ""),
                "serviceAccountToken: not supported",
            ),
            (inert("", "resources: {limits: {nvidia.com/gpu: 1}}"), "nvidia.com/gpu: not supported"),
            (inert("hostUsers: false", ""), "hostUsers: not supported"),
            (inert("", "securityContext: {capabilities: {drop: [NET_RWA]}}"), "is not a capability"),
            (inert("hostAliases: [{ip: 192.0.2.1, hostnames: [\"a\\n1.1.1.1 b\"]}]", ""), "hostnames[0]"),
            (
                object("Service", "s", "spec: {ports: [{port: 80}], loadBalancerSourceRanges: [10.0.0.0/8]}"),
                "loadBalancerSourceRanges: not supported",
            ),
            (
                object(
                    "PersistentVolume",
                    "v",
                    "spec: {capacity: {storage: 1}, accessModes: [ReadWriteOnce], csi: {}}",
                ),
                "spec.csi: not supported",
            ),
            (object("ReplicationController", "r", ""), "use a Deployment"),
            (object("Kustomization", "k", ""), "kubectl kustomize"),
            (object("NetworkPolicy", "n", ""), "promises isolation"),
            (object("Endpoints", "e", ""), "not supported on one machine"),
            (workload("Deployment", "d", "replicas: 1001", "{name: a, image: b}"), "from 0 to 1000"),
            (
                workload("Deployment", "d", "", "{name: a, image: b}").replacen("app: d", "app: e", 1),
                "does not match the template's labels",
            ),
            ("---\na: [".into(), "syntax error"),
        ] {
            refuses(format!("{MAP}{}{manifest}", object("Service", "fine", "spec: {ports: [{port: 1}]}")), message);
        }
        assert_eq!(hull("get all,cm,pv -o name"), "");
        assert!(!sh("ip -brief link").contains("hull0"));
    });
}

#[test]
fn what_has_no_effect_is_stored_with_a_warning() {
    standalone(async |_| {
        let other = |version: &str, kind: &str, fields: &str| object(kind, "x", fields).replace("v1", version);
        let manifest = [
            inert(
                "serviceAccountName: x, tolerations: [{operator: Exists}], affinity: {podAntiAffinity: {}}",
                "resources: {limits: {ephemeral-storage: 1Gi}}",
            ),
            object("ServiceAccount", "x", ""),
            other("storage.k8s.io/v1", "StorageClass", "provisioner: a"),
            other("autoscaling/v2", "HorizontalPodAutoscaler", "spec: {maxReplicas: 2}"),
            other("rbac.authorization.k8s.io/v1", "ClusterRole", "rules: []"),
            other("rbac.authorization.k8s.io/v1", "RoleBinding", "roleRef: {name: x}"),
            other("networking.k8s.io/v1", "Ingress", "spec: {}"),
            other("policy/v1", "PodDisruptionBudget", "spec: {minAvailable: 1}"),
        ];
        let (code, _, warnings) = attempt("apply -f -", manifest.concat());
        assert_eq!(code, 0, "{warnings}");
        for subject in ["serviceAccountName", "tolerations", "affinity", "ephemeral-storage", "StorageClass", "Ingress"]
        {
            assert!(
                warnings.lines().any(|line| line.contains(subject) && line.contains("no effect")),
                "{subject}: {warnings}"
            );
        }
        assert_eq!(hull("get sa,sc,hpa,clusterroles,rolebindings,ing,pdb -o name").lines().count(), 7);
    });
}

#[test]
fn printed_objects_can_be_applied_again() {
    standalone(async |_| {
        let job = format!(
            "{{apiVersion: batch/v1, kind: Job, metadata: {{name: j}}, spec: {{suspend: true, template: {{spec: {{restartPolicy: Never, containers: [{}]}}}}}}}}",
            container("a", "true", "")
        );
        apply(
            pod("p", "", IDLE, "")
                + &object("Service", "s", "spec: {type: NodePort, selector: {a: b}, ports: [{port: 80}]}")
                + "---\n"
                + &job,
        );
        let before = ready("p");
        let [printed, printed_job] = ["pod/p svc/s", "job/j"].map(|what| hull(&format!("get {what} -o yaml")));
        assert_eq!(apply(&printed), "pod/p unchanged\nservice/s unchanged");
        hull("label pod p new=label");
        refuses(&printed, "metadata.resourceVersion: conflict");
        hull("delete pod/p svc/s job/j");
        apply(&printed);
        assert_ne!(ready("p").uid(), before.uid());
        refuses(printed_job, "spec.selector: is generated");
    });
}
