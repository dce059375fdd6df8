# What containers find: their variables, files and identity. Each prints it.
{apiVersion: v1, kind: ConfigMap, metadata: {name: map}, data: {a: one, b.c: "two\nlines", 3d: ""}, binaryData: {raw: /wA=}}
---
{apiVersion: v1, kind: Secret, metadata: {name: secret}, data: {a: ZnJvbS1kYXRh, b: bG9zZXI=}, stringData: {b: wins}}
---
{apiVersion: v1, kind: Pod, metadata: {name: variables, labels: {l: v}, annotations: {note: "a \"b\""}}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [sh, -c, "env | grep -v ^KUBERNETES_ | sort"],
   envFrom: [{configMapRef: {name: map}}, {prefix: S_, secretRef: {name: secret}}, {secretRef: {name: none, optional: true}}],
   env: [
    {name: a, value: "over $(a)"},
    {name: EXPANDED, value: "$(a) $(S_b) $(LATER) $$(a) $$$(a) $a $() $(a $"},
    {name: LATER, valueFrom: {secretKeyRef: {name: secret, key: a}}},
    {name: ABSENT, valueFrom: {configMapKeyRef: {name: map, key: none, optional: true}}},
    {name: EMPTY},
    {name: LABEL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['l']"}}},
    {name: NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}},
    {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}},
    {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}},
    {name: ADDRESSES, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: arguments}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", workingDir: /var/www, env: [{name: A, value: "x y"}],
   args: [sh, -c, 'pwd; printf "[%s]" "$@"', --, $(A), $(B), $$(A), ""]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: guaranteed}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [echo, $(CPU), $(CORES), $(MEMORY)], resources: {limits: {cpu: 0.05, memory: 0.1Gi}},
   env: [
    {name: CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}},
    {name: CORES, valueFrom: {resourceFieldRef: {resource: limits.cpu}}},
    {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: burstable}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {cpu: 250m, memory: 128Mi}},
   command: [sh, -c, "cat /proc/self/oom_score_adj; cd /sys/fs/cgroup; cat cpu.max cpu.weight memory.max cpu/cpu.shares cpu/cpu.cfs_quota_us memory/memory.limit_in_bytes 2>/dev/null; true"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: missing-key, annotations: {settles: CreateContainerConfigError}}, spec: {containers: [
  {name: app, image: "busybox:1.36", env: [{name: A, valueFrom: {configMapKeyRef: {name: map, key: none}}}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: missing-volume, annotations: {settles: ContainerCreating}}, spec: {
  volumes: [{name: v, secret: {secretName: none}}], containers: [{name: app, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}]}]}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: tools}, data: {show: "#!/bin/sh
  \nfind -L \"$@\" -name '..*' -prune -o -print | sort | while read -r path; do
  \n  stat -L -c '%n %F %a %u:%g' \"$path\"; [ -d \"$path\" ] || od -c \"$path\"
  \ndone\n"}}
---
{apiVersion: v1, kind: Pod, metadata: {name: config-files}, spec: {restartPolicy: Never,
  volumes: [{name: tools, configMap: {name: tools, defaultMode: 0755}}, {name: all, configMap: {name: map}},
    {name: some, configMap: {name: map, defaultMode: 0600, items: [{key: a, path: x/y/z}, {key: raw, path: r, mode: 0444}]}},
    {name: none, configMap: {name: none, optional: true}}],
  containers: [{name: app, image: "busybox:1.36", command: [/t/show, /v], volumeMounts: [
    {name: tools, mountPath: /t}, {name: all, mountPath: /v/all}, {name: some, mountPath: /v/some}, {name: none, mountPath: /v/none}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: group-files}, spec: {restartPolicy: Never, securityContext: {runAsUser: 1000, fsGroup: 2000},
  volumes: [{name: tools, configMap: {name: tools, defaultMode: 0755}}, {name: s, secret: {secretName: secret, defaultMode: 0400}},
    {name: c, configMap: {name: map, items: [{key: a, path: x/a}]}}, {name: e, emptyDir: {}}],
  containers: [{name: app, image: "busybox:1.36", command: [sh, -c, "id; touch /v/e/new; /t/show /v/*"], volumeMounts: [
    {name: tools, mountPath: /t}, {name: s, mountPath: /v/s}, {name: c, mountPath: /v/c}, {name: e, mountPath: /v/e}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: projected-files, labels: {b: "2", a: "1"}}, spec: {restartPolicy: Never,
  volumes: [{name: tools, configMap: {name: tools, defaultMode: 0755}}, {name: p, projected: {defaultMode: 0640, sources: [
      {secret: {name: secret, items: [{key: b, path: s/b}]}}, {configMap: {name: map}},
      {downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}},
        {path: memory, resourceFieldRef: {containerName: app, resource: limits.memory, divisor: 1k}}]}}]}},
    {name: d, downwardAPI: {items: [{path: name, mode: 0400, fieldRef: {fieldPath: metadata.name}}]}}],
  containers: [{name: app, image: "busybox:1.36", command: [/t/show, /v], resources: {limits: {memory: 64Mi}}, volumeMounts: [
    {name: tools, mountPath: /t}, {name: p, mountPath: /v/p}, {name: d, mountPath: /v/d}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: sub-paths}, spec: {restartPolicy: Never,
  volumes: [{name: tools, configMap: {name: tools, defaultMode: 0755}}, {name: c, configMap: {name: map}}, {name: e, emptyDir: {}}],
  containers: [{name: app, image: "busybox:1.36", env: [{name: WHO, valueFrom: {fieldRef: {fieldPath: metadata.name}}}],
    command: [sh, -c, "echo hi > /v/part/f; touch /v/one /v/whole/x 2>&1; /t/show /v"], volumeMounts: [
    {name: tools, mountPath: /t}, {name: c, mountPath: /v/one, subPath: a}, {name: e, mountPath: /v/part, subPathExpr: deep/$(WHO)},
    {name: e, mountPath: /v/whole, readOnly: true}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: host-paths}, spec: {restartPolicy: Never,
  volumes: [{name: d, hostPath: {path: /run/compared/folder, type: DirectoryOrCreate}}, {name: r, hostPath: {path: /etc/os-release, type: File}}],
  containers: [{name: app, image: "busybox:1.36", command: [sh, -c, "stat -c '%F %a' /d; cat /r"],
    volumeMounts: [{name: d, mountPath: /d}, {name: r, mountPath: /r, readOnly: true}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: wrong-host-path, annotations: {settles: ContainerCreating}}, spec: {
  volumes: [{name: v, hostPath: {path: /etc, type: File}}], containers: [{name: app, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: names}, spec: {restartPolicy: Never, hostname: short, subdomain: sub,
  hostAliases: [{ip: 192.0.2.9, hostnames: [a, b.example]}],
  dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.53], searches: [example.org], options: [{name: ndots, value: "2"}]},
  containers: [{name: app, image: "busybox:1.36", command: [sh, -c, "hostname; cat /etc/hostname /etc/hosts /etc/resolv.conf"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: full-name}, spec: {restartPolicy: Never, subdomain: s, setHostnameAsFQDN: true,
  containers: [{name: app, image: "busybox:1.36", command: [hostname]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: on-the-host}, spec: {restartPolicy: Never, hostNetwork: true, hostPID: true, hostIPC: true,
  containers: [{name: app, image: "busybox:1.36", command: [sh, -c, "hostname; cat /etc/hosts /etc/resolv.conf; for n in net ipc pid; do readlink /proc/self/ns/$n; done"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: shared-processes}, spec: {restartPolicy: Never, shareProcessNamespace: true,
  containers: [{name: app, image: "busybox:1.36", command: [cat, /proc/1/cmdline]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: default-rights}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [sh, -c, "id; grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status; awk '$5 ~ \"^/(proc|sys)/\" && $5 !~ /cgroup|cpu/ {print $5}' /proc/self/mountinfo | sort"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: few-rights}, spec: {restartPolicy: Never,
  securityContext: {runAsUser: 1, runAsGroup: 2, supplementalGroups: [7], seccompProfile: {type: RuntimeDefault}, sysctls: [{name: net.ipv4.tcp_syncookies, value: "0"}]},
  containers: [{name: app, image: "busybox:1.36",
    securityContext: {runAsUser: 33, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}},
    command: [sh, -c, "id; echo $HOME; grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status; cat /proc/sys/net/ipv4/tcp_syncookies; touch /tmp/x 2>&1"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: privileged}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", securityContext: {privileged: true}, command: [sh, -c, "grep CapEff /proc/self/status; mount -t tmpfs none /tmp"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: image-user}, spec: {restartPolicy: Never, securityContext: {runAsGroup: 9}, containers: [
  {name: app, image: "gcr.io/k8s-staging-cri-tools/test-image-user-username", command: [id]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: must-not-be-root, annotations: {settles: CreateContainerConfigError}}, spec: {
  securityContext: {runAsNonRoot: true}, containers: [{name: app, image: "busybox:1.36"}]}}
