# One of each kind of workload. Pods with generated names are compared by their label `case`.
{apiVersion: v1, kind: Service, metadata: {name: my-web}, spec: {selector: {case: deployment}, ports: [{name: http-alt, port: 80}, {name: d, port: 53, protocol: UDP}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {case: stateful}}}
---
{apiVersion: v1, kind: Service, metadata: {name: alias}, spec: {type: ExternalName, externalName: example.org}}
---
{apiVersion: v1, kind: Service, metadata: {name: open}, spec: {type: NodePort, selector: {case: deployment}, ports: [{port: 81, targetPort: 80, nodePort: 30081}]}}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: disk}, spec: {storageClassName: manual, capacity: {storage: 2Gi},
  accessModes: [ReadWriteOnce], hostPath: {path: /run/compared/disk}}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: deployment}, spec: {replicas: 2, selector: {matchLabels: {case: deployment}},
  template: {metadata: {labels: {case: deployment}, annotations: {settles: Running}}, spec: {containers: [
    {name: app, image: "nginx:1.25", command: [httpd, -f], readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}}]}}}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: stalled}, spec: {progressDeadlineSeconds: 5, strategy: {type: Recreate}, selector: {matchLabels: {case: stalled}},
  template: {metadata: {labels: {case: stalled}, annotations: {settles: ErrImageNeverPull}}, spec: {containers: [
    {name: app, image: "absent:3", imagePullPolicy: Never}]}}}}
---
{apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: replicas}, spec: {selector: {matchExpressions: [{key: case, operator: In, values: [replicas]}]},
  template: {metadata: {labels: {case: replicas}, annotations: {settles: Running}}, spec: {containers: [
    {name: app, image: "busybox:1.36", command: [sleep, "999"]}]}}}}
---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: stateful}, spec: {serviceName: headless, ordinals: {start: 3}, selector: {matchLabels: {case: stateful}},
  template: {metadata: {labels: {case: stateful}, annotations: {settles: Running}}, spec: {containers: [
    {name: app, image: "busybox:1.36", volumeMounts: [{name: data, mountPath: /data}], command: [sh, -c, "hostname -f; stat -c %a /data; sleep 999"]}]}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: manual, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]}}
---
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: daemon}, spec: {selector: {matchLabels: {case: daemon}},
  template: {metadata: {labels: {case: daemon}, annotations: {settles: Running}}, spec: {containers: [
    {name: app, image: "busybox:1.36", command: [sleep, "999"]}]}}}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: indexed}, spec: {completions: 3, parallelism: 2, completionMode: Indexed,
  template: {metadata: {labels: {case: indexed}}, spec: {restartPolicy: Never, containers: [
    {name: app, image: "busybox:1.36", command: [sh, -c, "env | grep -v ^KUBERNETES_ | sort"]}]}}}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: gives-up}, spec: {backoffLimit: 1,
  template: {metadata: {labels: {case: gives-up}}, spec: {restartPolicy: Never, containers: [
    {name: app, image: "busybox:1.36", command: ["false"]}]}}}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: fatal}, spec: {podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: NotIn, values: [1]}}]},
  template: {metadata: {labels: {case: fatal}}, spec: {restartPolicy: Never, containers: [
    {name: app, image: "busybox:1.36", command: [sh, -c, "exit 42"]}]}}}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: held}, spec: {suspend: true,
  template: {spec: {restartPolicy: Never, containers: [{name: app, image: busybox}]}}}}
---
{apiVersion: batch/v1, kind: CronJob, metadata: {name: cron}, spec: {schedule: "* * * * *", timeZone: Etc/UTC, concurrencyPolicy: Forbid,
  jobTemplate: {metadata: {labels: {case: cron}}, spec: {template: {metadata: {labels: {case: cron}, annotations: {settles: Running}},
    spec: {restartPolicy: Never, containers: [{name: app, image: "busybox:1.36", command: [sleep, "999"]}]}}}}}}
